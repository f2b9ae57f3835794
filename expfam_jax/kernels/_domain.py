"""The values that a hyperparameter may take."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import is_traced, require


class Domain(NamedTuple):
    """By default, one positive number."""

    name: str
    zero: bool = False
    per_feature: bool = False
    signed: bool = False

    def limits(self, dtype: Any) -> tuple[float, float]:
        # XLA flushes subnormal numbers to zero; inside these limits that costs less than eps.
        info = np.finfo(dtype)
        least = float(info.tiny / info.eps)
        return -1 / least if self.signed else 0.0 if self.zero else least, 1 / least

    def contains(self, value: Any, dtype: Any) -> Any:
        low, high = self.limits(dtype)
        return (value >= low) & (value <= high)

    def check(self, value: Any, dtype: Any, features: int | None = None) -> None:
        """Refuse a wrong shape, and a concrete value that `dtype` cannot compute with."""
        name, shape = self.name, np.shape(value)
        if shape and not (self.per_feature and len(shape) == 1 and shape[0] > 0):
            form = "a number, or a vector with one per feature" if self.per_feature else "a number"
            raise ValueError(
                f"`{name}` must be {form}, but has shape {shape}. Use `jax.vmap` to try several."
            )
        if shape and features not in (None, shape[0]):
            raise ValueError(
                f"`{name}` has {shape[0]} entries, but the points have {features} features. "
                "Give one per feature, or a single number."
            )
        if is_traced(value):
            return
        wide = np.asarray(value, np.float64)
        if not self.signed:
            good = np.isfinite(wide) & (wide >= 0 if self.zero else wide > 0)
            must = "be finite and not negative" if self.zero else "be finite and positive"
            require(name, good, must, value, "If it is being trained, train its logarithm.")
        low, high = self.limits(dtype)
        must = f"lie between {low:.3g} and {high:.3g} in {np.dtype(dtype)}"
        require(name, self.contains(wide, dtype), must, value, "Rescale the points.")
