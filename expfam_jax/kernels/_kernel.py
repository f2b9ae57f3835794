"""What a kernel is: a pytree that scores two points and knows its hyperparameters' domain."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, require
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.pytree import Pytree
from expfam_jax.kernels._points import as_point_pair, finite_rows


class Domain(NamedTuple):
    """The values that one hyperparameter may take."""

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


class Kernel(Pytree):
    """The type of every kernel. To make your own, use `from_function` or `from_features`.

    `+` and `*` join a kernel to another, to a plain function of two points, or to a number that
    is not negative, which becomes a trainable `Constant`. `**` raises it to a whole power.
    """

    # A subclass defines `_pair` and lists its `_domains`. It may replace `_block` with a faster
    # form, for which `_pair` stays the definition.
    _domains: ClassVar[tuple[Domain, ...]] = ()
    __array_ufunc__: ClassVar = None  # so that NumPy leaves `array * kernel` to the kernel

    def __call__(self, x: Any, y: Any) -> jax.Array:
        """Score two points, each a number or a vector of features, or a member of a family.

        Raises:
            ValueError: The shapes differ, a coordinate is not finite, or a hyperparameter is
                outside its domain. A bad value that is traced gives NaN instead.
        """
        from expfam_jax.kernels._members import read_member_pair  # late, as `_algebra` is

        kernel, x, y = read_member_pair(self, x, y)
        given, (x, y) = {"x": x, "y": y}, as_point_pair(x, y)
        kernel = kernel._prepared(x.size, x.dtype)
        for name, point in given.items():
            if not is_traced(point):
                kernel._check_cast(name, np.asarray(point)[None], x.dtype)
        return _score(kernel, x, y)

    def __add__(self, other: Any) -> "Kernel":
        return _algebra().Sum(self, other)

    def __radd__(self, other: Any) -> "Kernel":
        # The zero that `sum` starts from must not become a leaf, which training would push below 0.
        return self if type(other) is int and other == 0 else _algebra().Sum(other, self)

    def __mul__(self, other: Any) -> "Kernel":
        return _algebra().Product(self, other)

    def __rmul__(self, other: Any) -> "Kernel":
        return _algebra().Product(other, self)

    def __pow__(self, exponent: int) -> "Kernel":
        return _algebra().Power(self, exponent)

    def on_columns(self, columns: Any) -> "Kernel":
        """The kernel k(x[columns], y[columns]), for one index or a sequence of them."""
        return _algebra().Columns(self, columns)

    def on_transformed(self, transform: Callable[[jax.Array], Any]) -> "Kernel":
        """The kernel k(transform(x), transform(y)).

        Args:
            transform: Takes one point to a number or a vector, and can be traced by JAX. If it is
                a pytree, its arrays and floats are leaves of the new kernel.
        """
        return _algebra().Transformed(self, transform)

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """k(x, y), unchecked, for two points of shape () or (d,)."""
        raise NotImplementedError("To make a kernel of your own, use `kernels.from_function`.")

    def _block(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """k(x[i], y[j]) for every i and j."""
        return jax.vmap(jax.vmap(self._pair, (None, 0)), (0, None))(x, y)

    def _diagonal(self, x: jax.Array) -> jax.Array:
        """k(x[i], x[i]) for every i."""
        return jax.vmap(self._pair)(x, x)

    @property
    def _lean(self) -> bool:
        """Whether the memory that `_block` needs does not grow with the features."""
        return False

    @property
    def _symmetric(self) -> bool:
        """Whether k(x, y) = k(y, x) is known, so that half of a Gram matrix will do."""
        return True

    def _store(self, **hyperparameters: Any) -> None:
        """Check and set the hyperparameters; for constructors."""
        for domain in self._domains:
            value = as_numbers(domain.name, hyperparameters[domain.name])
            domain.check(value, np.float64)
            if isinstance(value, jax.Array):
                value = as_float(domain.name, value)
            else:
                # A float64 copy: a kernel built with x64 off may be used with it on.
                value = value.astype(np.float64)
            self._set(**{domain.name: value})

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        """Refuse points outside this kernel's domain, and warn if a cast to `dtype` blurs them."""

    def _prepared(self, features: int | None, dtype: Any) -> Self:
        """This kernel in the points' dtype, checked again since an optimiser skips `__init__`."""
        cast = {}
        for domain in self._domains:
            value = getattr(self, domain.name)
            domain.check(value, dtype, features)
            cast[domain.name] = as_float(domain.name, value, dtype, advice=None)
        return self._replace(**cast)

    def _in_domain(self) -> jax.Array:
        """The traced counterpart of the checks in `_prepared`."""
        ok = jnp.asarray(True)
        for domain in self._domains:
            value = getattr(self, domain.name)
            ok &= domain.contains(value, value.dtype).all()
        return ok


def _algebra() -> Any:
    from expfam_jax.kernels import _algebra as module  # late, since its classes are kernels

    return module


def checked_block(kernel: Kernel, x: jax.Array, y: jax.Array) -> jax.Array:
    """`kernel._block`, with NaN wherever a point or a hyperparameter is not allowed."""
    rows, columns = finite_rows(x), finite_rows(y)
    return nan_unless((rows & kernel._in_domain())[:, None] & columns, kernel._block(x, y))


def checked_diagonal(kernel: Kernel, x: jax.Array) -> jax.Array:
    """As `checked_block`, for `kernel._diagonal`."""
    return nan_unless(finite_rows(x) & kernel._in_domain(), kernel._diagonal(x))


@jax.jit
def _score(kernel: Kernel, x: jax.Array, y: jax.Array) -> jax.Array:
    ok = jnp.isfinite(x).all() & jnp.isfinite(y).all() & kernel._in_domain()
    return nan_unless(ok, kernel._pair(x, y))
