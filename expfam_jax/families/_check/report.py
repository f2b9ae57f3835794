"""The result of `check_moments`, and its table."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.pytree import Pytree, static

_MOST_ROWS = 30


class MomentReport(Pytree):
    """What `check_moments` found. It prints as a table with a verdict.

    The arrays have the member's batch axes, then one axis over the entries: the k means of φ,
    followed by the upper triangle of its covariance, row by row.

    Attributes:
        autodiff: From the gradient and the Hessian of A.
        monte_carlo: From the draws.
        standard_error: Of the difference, with the dtype's rounding included.
        z: The difference in standard errors, corrected for skew where the entry is judged.
        judged: Whether the draws were enough for a z-test.
        failed: Whether the entry disagrees.
        size: k.
        threshold: The |z| above which a judged entry fails.
    """

    autodiff: Array
    monte_carlo: Array
    standard_error: Array
    z: Array
    judged: Array
    failed: Array
    size: int = static()
    num_samples: int = static()
    false_alarm_rate: float = static()
    threshold: float = static()

    @property
    def ok(self) -> Array:
        """Whether no entry disagrees."""
        return ~jnp.any(self.failed)

    @property
    def conclusive(self) -> Array:
        """Whether the verdict stands without more draws: an entry failed, or all were judged."""
        return jnp.any(self.failed) | jnp.all(self.judged)

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.z, Array | np.ndarray):
            return super().__repr__()
        return "\n".join([*self._table(), self._verdict()])

    def _names(self) -> list[str]:
        pairs = zip(*np.triu_indices(self.size), strict=True)
        return [f"mean[{i}]" for i in range(self.size)] + [f"cov[{i},{j}]" for i, j in pairs]

    def _table(self) -> list[str]:
        names = self._names()
        z, judged, failed = map(np.asarray, (self.z, self.judged, self.failed))
        ours, drawn, error = map(np.asarray, (self.autodiff, self.monte_carlo, self.standard_error))
        worst = np.lexsort((abs(z).ravel(), judged.ravel(), failed.ravel()))[-_MOST_ROWS:]
        rows = [("entry", "autodiff", "Monte Carlo", "standard error", "z", "")]
        for at in zip(*np.unravel_index(np.sort(worst), z.shape), strict=True):
            member = f"member {','.join(map(str, at[:-1]))} " if at[:-1] else ""
            note = "FAILED" if failed[at] else "" if judged[at] else "too few draws to judge"
            numbers = f"{ours[at]:.6g}", f"{drawn[at]:.6g}", f"{error[at]:.2g}", f"{z[at]:.2f}"
            rows.append((member + names[at[-1]], *numbers, note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(map(str.__format__, row, map("{}{}".format, "<>>>><", widths))).rstrip()
            for row in rows
        ]
        hidden = z.size - len(worst)
        return lines + [f"... and {hidden:,} more entries"] * (hidden > 0)

    def _verdict(self) -> str:
        entries, failed = self.z.size, np.count_nonzero(self.failed)
        unjudged = entries - np.count_nonzero(self.judged)
        if failed:
            finding = f"FAILED: {failed} of {entries} entries disagree"
        elif unjudged:
            finding = f"No disagreement, but too few draws to judge {unjudged} of {entries} entries"
        else:
            finding = f"OK: all {entries} entries agree"
        return (
            f"{finding} ({self.num_samples:,} draws, false-alarm rate {self.false_alarm_rate:g}, "
            f"limit |z| = {self.threshold:.2f})."
        )
