"""Testing the derivatives of A against the moments of a sampler's draws."""

import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced, on_host, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import warn
from expfam_jax._core.pytree import Pytree, static
from expfam_jax.families._base import require_key, spoil_unless
from expfam_jax.families._base.evaluation import plan_blocks, stream_mean
from expfam_jax.families._distribution import Distribution, require_member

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
        """Whether the draws bear A out. With too few of them it is False, though nothing failed.

        Each member needs a judged mean, and every entry, judged or not, must be within the
        threshold. `conclusive` says whether all were judged.
        """

        def verdict(judged: Array, failed: Array, z: Array) -> Array:
            tested = judged[..., : self.size].any(axis=-1).all()
            return tested & ~failed.any() & (abs(z) <= self.threshold).all()

        return on_host(verdict, self.judged, self.failed, self.z)

    @property
    def conclusive(self) -> Array:
        """Whether the verdict stands without more draws: an entry failed, or all were judged."""
        return on_host(lambda failed, judged: failed.any() | judged.all(), self.failed, self.judged)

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
            start = "No disagreement, but" if self.ok else "NOT VERIFIED:"
            finding = f"{start} too few draws to judge {unjudged} of {entries} entries"
        else:
            finding = f"OK: all {entries} entries agree"
        return (
            f"{finding} ({self.num_samples:,} draws, false-alarm rate {self.false_alarm_rate:g}, "
            f"limit |z| = {self.threshold:.2f})."
        )


# Beyond these, for an average's skewness and kurtosis / n, the corrected z is not normal enough.
_MOST_SKEW, _MOST_KURTOSIS = 0.15, 0.02


def check_moments(
    distribution: Distribution,
    key: Array,
    num_samples: int = 100_000,
    *,
    false_alarm_rate: float = 1e-3,
) -> MomentReport:
    """Compare the gradient and Hessian of A with the Monte Carlo mean and covariance of φ(x).

    Each entry gets a z-test, corrected for skew and for the number of entries. One with too few
    draws for that fails only if it is beyond a bound that holds for any distribution. If that is
    so of every entry, `ok` is False and an eager call warns.
    Memory does not grow with `num_samples`.

    Args:
        distribution: A member that can draw, or a batch, which gets one verdict.
        key: A random key.
        num_samples: Draws per member.
        false_alarm_rate: The most often that a right A and sampler may be failed.
    """
    require_member("distribution", distribution)
    require_key(key)
    num_samples = as_count("num_samples", num_samples, 2)
    if not 0 < false_alarm_rate < 1:
        raise ValueError(f"`false_alarm_rate` must lie in (0, 1), but it is {false_alarm_rate}.")
    size = distribution.family._size
    distribution.family._require_room(distribution.batch_shape, copies=16)
    entries = math.prod(distribution.batch_shape) * (size + size * (size + 1) // 2)
    rate = false_alarm_rate / (2 * entries)  # half for the z-test and half for the bound
    threshold = -statistics.NormalDist().inv_cdf(rate / 2)
    counts, block = plan_blocks(num_samples, 4 * entries)
    columns, inside = _compare(distribution, key, counts, rate, threshold, block)
    require("distribution", inside, "have finite natural parameters in its family's domain")
    report = MomentReport(
        **columns,
        size=size,
        num_samples=num_samples,
        false_alarm_rate=float(false_alarm_rate),
        threshold=threshold,
    )
    if not is_traced(report) and not any(
        np.asarray(a).any() for a in (report.failed, report.judged)
    ):
        warn(f"{num_samples:,} draws are too few to judge any moment. Raise `num_samples`.")
    return report


@compiled(static_argnums=5)
def _compare(
    member: Distribution, key: Array, counts: Array, rate: Array, threshold: Array, block: int
) -> tuple[dict[str, Any], Array]:
    member = jax.lax.stop_gradient(member._cast(member._dtype()))
    family, eta = member.family, member.natural
    mu, fisher = family.mean_parameters(eta), family.fisher(eta)
    inside = jnp.all(jnp.isfinite(eta), axis=-1)
    k, eps = family._size, jnp.finfo(eta.dtype).eps
    n = counts[0].astype(eta.dtype) * block + counts[1].astype(eta.dtype)
    i, j = np.triu_indices(k)

    def with_pairs(single: Array, pair: Array) -> Array:
        return jnp.concatenate([single, pair], axis=-1)

    # Work in units of the claimed standard deviations, so that high powers stay in range.
    variance = jnp.diagonal(fisher, axis1=-2, axis2=-1)
    unit = jnp.sqrt(jnp.where(variance > 0, variance, 1))
    units = with_pairs(unit, unit[..., i] * unit[..., j])
    correlation = fisher[..., i, j] / units[..., k:]

    def powers(key: Array) -> Array:
        z = (member._sample_statistic(key, (block, *member.batch_shape)) - mu) / unit
        y = with_pairs(z, z[..., i] * z[..., j] - correlation)  # of mean zero, if A is right
        return jnp.stack([y, y**2, y**3, y**4], axis=-1)

    m1, m2, m3, m4 = jnp.unstack(stream_mean(powers, key, counts), axis=-1)
    shift = m1[..., :k]
    gap = with_pairs(shift, m1[..., k:] - shift[..., i] * shift[..., j])
    spread = jnp.maximum(m2 - m1**2, 0)
    skew = (m3 - 3 * m1 * m2 + 2 * m1**3) / spread**1.5 / jnp.sqrt(n)
    kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / spread**2 / n

    # Rounding, of φ and through η, is an error that no number of draws averages away.
    mean_rounding = eps * (abs(mu) + jnp.sum(abs(fisher * eta[..., None, :]), axis=-1)) / unit
    rounding = 8 * eps + with_pairs(mean_rounding, mean_rounding[..., i] * mean_rounding[..., j])
    # Centring at the sample mean moves a covariance by up to threshold² / n.
    slack = rounding + jnp.where(np.arange(gap.shape[-1]) < k, 0, threshold / n)
    error = jnp.sqrt(spread / (n - 1) + slack**2)

    normal = (abs(skew) <= _MOST_SKEW) & (kurtosis <= _MOST_KURTOSIS)
    usable = normal[..., :k] & (mean_rounding < 0.1)
    constant = spread[..., k:] / n <= slack[..., k:] ** 2  # as is (x − ½)² for a fair coin
    judged = with_pairs(usable, usable[..., i] & usable[..., j] & (normal[..., k:] | constant))
    z = _remove_skew(gap / error, jnp.where(normal, skew, 0))

    # Chebyshev's inequality for a mean and Markov's for a covariance.
    bound = with_pairs(
        jnp.broadcast_to(1 / jnp.sqrt(n * rate), shift.shape),
        jnp.broadcast_to(1 + 1 / rate, correlation.shape),
    )
    failed = (judged & ~(abs(z) <= threshold)) | ~(abs(gap) <= bound + threshold * rounding)
    autodiff = with_pairs(mu, fisher[..., i, j])
    columns = {
        "autodiff": autodiff,
        "monte_carlo": autodiff + gap * units,
        "standard_error": error * units,
        "z": spoil_unless(inside, z),
        "judged": judged,
        "failed": failed,
    }
    return columns, inside


def _remove_skew(t: Array, skew: Array) -> Array:
    """Hall's monotone transformation of a studentised mean, given that mean's skewness."""
    return t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6
