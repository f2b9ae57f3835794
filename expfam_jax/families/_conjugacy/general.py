"""The conjugate prior that every family has, in terms of A alone."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import X64_ADVICE, as_numbers, is_traced, require
from expfam_jax._core.casts import VISIBLE, as_read
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import PrecisionWarning, Status, nan_unless, warn
from expfam_jax._core.labels import require_same_rows
from expfam_jax._core.padding import with_weights
from expfam_jax._core.rounding import Unrounded, keeps_arguments, prefers_float64
from expfam_jax._special import log_growth
from expfam_jax._special.functions.matrices import Definite, diagonal, is_resolved
from expfam_jax.families._base import broadcast_batches, same_values, spoil_unless
from expfam_jax.families._base.bregman import bregman
from expfam_jax.families._base.parameters import POSITIVE, REAL, as_parameters
from expfam_jax.families._conjugacy.data import (
    as_rows,
    cast,
    in_order,
    labels_after,
    require_held,
    require_summary,
)
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family, _natural_parameters, as_family
from expfam_jax.families._fitting import require_solved
from expfam_jax.families._fitting.summary import Summary, require_rows, summarize

_CONSTRAINTS = {"mean": REAL._replace(ndim=1), "count": POSITIVE}
# Rounding is worth a warning when it may pass both these nats and this share of the evidence.
_NATS, _SHARE = 0.01, 1e-4


class ConjugatePrior(Unrounded):
    """The prior on η with density proportional to exp(count · (ηᵀmean − A(η))), for any family.

    It stands for `count` imagined rows whose statistic φ averages `mean`. Its normaliser has no
    closed form in general; where `Conjugate` has the pair, that is exact and keeps more digits.

    The data `x` are rows as for `Family.fit`, or a `Summary` of them. A weight is the number of
    times that its row was seen. The batch axes of the prior and of the data broadcast. Failure is
    NaN under a transform.

    Args:
        family: A `Family`, or a class of the catalogue that has no size or known parameter.
        mean: Mean parameters of shape (..., k), such as `family.mean_parameters(member.natural)`.
        count: A positive weight.

    Raises:
        InfeasibleError: No member has this `mean`, so the prior has no finite integral.
    """

    family: Family
    mean: Array
    count: Array

    @keeps_arguments
    def __init__(self, family: Family | type[Distribution], *, mean: Any, count: Any) -> None:
        family = as_family("family", family)
        if family._size == 1 and as_numbers("mean", mean).ndim == 0:
            mean = [mean]
        family._as_vectors("mean", mean)
        self._set(family=family, **as_parameters(_CONSTRAINTS, {"mean": mean, "count": count}))
        self._require_batches()
        if not is_traced(self.mean, family):
            self._natural()

    @prefers_float64
    def update(self, x: Any, weights: Any = None) -> Self:
        """The posterior, which is exact: a prior of the same form that has taken in the rows."""
        summary, dtype = self._read(x, weights)
        (mean, count), held, same = _update(self, summary, dtype)
        _require_same(same)
        require_held(held, dtype)
        return self._replace(mean=mean, count=count, _labels=labels_after(self, x))

    @prefers_float64
    def mode(self) -> Distribution:
        """The member whose η has the highest density. Its mean parameters are `mean`."""
        return self.family.from_natural(self._natural())._named(self._labels)

    @prefers_float64
    def laplace_log_evidence(self, x: Any, weights: Any = None) -> Array:
        """An approximation of the log marginal likelihood of all rows together.

        The normalisers of the prior and of the posterior are each taken by Laplace's method in η.
        The error falls as 1/`count`, and more data do not remove the prior's share of it: for
        Poisson counts that is 1/(12 · count · mean) nats.

        Warns:
            PrecisionWarning: The terms of η·φ − A + log h are so large that their rounding shows.
        """
        summary, dtype = self._read(x, weights)
        value, rounding, status, regular, same = _laplace(self, summary, dtype)
        _require_same(same)
        _require_mode(self.family, dtype, status, "The prior or the posterior{} has no mode")
        require(
            "family",
            regular,
            "have a Fisher matrix that is positive definite beyond rounding at both modes",
            cure=f"Drop redundant entries of φ, or subtract any offset from `x`, or in {dtype} "
            "choose a `mean` further from the boundary.",
        )
        if not is_traced(value, rounding):
            worst = np.where(rounding > _SHARE * abs(np.asarray(value)), rounding, 0).max()
            if worst > _NATS:
                cure = X64_ADVICE if dtype == np.float32 else "Subtract the offset and rescale."
                warn(
                    f"Rounding in {dtype} may move the evidence by {worst:.2g} nats. {cure} If "
                    "Conjugate has this pair, use that.",
                    PrecisionWarning,
                )
        return value

    def _is_held(self) -> bool:
        """Rounding the mean of φ may move the mode far, as it does a normal's far from zero."""
        mean = np.asarray(self.mean)
        if mean.shape[:-1] != np.shape(self.count) or np.array_equal(as_read(mean), mean):
            return True
        exact, rounded = (
            np.asarray(_mode(self._replace(mean=m))[0]) for m in (mean, as_read(mean).astype(float))
        )
        # The product is the symmetrised KL divergence between the two modes.
        moved = abs(((rounded - exact) * (as_read(mean) - mean)).sum(axis=-1))
        return bool(np.all((moved <= VISIBLE**2) | np.isnan(exact).any(axis=-1)))

    def _dtype(self, *values: Any) -> np.dtype:
        return self.family._dtype(self.mean, *values)

    def _valid(self) -> Array:
        return POSITIVE.holds(self.count) & jnp.all(REAL.holds(self.mean), axis=-1)

    def _natural(self) -> Array:
        eta, status = _mode(self)
        _require_mode(self.family, eta.dtype, status, "No member has the mean parameters `mean{}`")
        return eta

    def _require_batches(self, **others: tuple[int, ...]) -> None:
        known = {name: value.shape for name, value in self.family._known.items()}
        broadcast_batches(prior=self.count.shape, **known, **others)

    def _read(self, x: Any, weights: Any) -> tuple[Summary, np.dtype]:
        require_same_rows(x=x, weights=weights)
        x = in_order(self, x, {})
        if isinstance(x, Summary):
            require_summary(self.family, x, weights)
            summary, dtype = x, self._dtype(x._weight)
        else:
            dtype = self._dtype(x, weights)
            rows, weights = as_rows(self.family, x, weights, dtype)
            summary, supported = summarize(self.family, *with_weights(rows, weights, self), dtype)
            require_rows(rows, supported)
            summary = summary._replace(family=self.family)
        self._require_batches(x=summary._usable.shape)
        return summary, dtype


def _require_same(same: Array) -> None:
    require("x", same, "be a summary by a family with the same known parameters and arrays")


def _require_mode(family: Family, dtype: np.dtype, status: Array, claim: str) -> None:
    reason = "The mean of φ lies outside the family's means, or within rounding of their boundary."
    require_solved(family, dtype, status, claim, reason)


@compiled
def _mode(prior: ConjugatePrior) -> tuple[Array, Array]:
    mean = spoil_unless(prior._valid(), jnp.asarray(prior.mean, prior._dtype()))
    return _natural_parameters(prior.family, mean)


@compiled(static_argnums=2)
def _update(
    prior: ConjugatePrior, summary: Summary, dtype: np.dtype
) -> tuple[tuple[Array, Array], Array, Array]:
    same = same_values(prior.family, summary.family)
    ok = prior._valid() & summary._usable & same
    mean, weight, phi, n = cast(
        (prior.mean, prior.count, summary._evidence[0].value, summary._weight), dtype
    )
    count = jnp.broadcast_to(weight + n, ok.shape)
    mean = (weight / count)[..., None] * mean + (n / count)[..., None] * phi
    held = prior._replace(mean=mean, count=count)._valid()
    return (spoil_unless(ok & held, mean), nan_unless(ok & held, count)), held | ~ok, same


@compiled(static_argnums=2)
def _laplace(prior: ConjugatePrior, summary: Summary, dtype: np.dtype) -> tuple[Array, ...]:
    """Each normaliser is about exp(count (ηᵀmean − A(η))) / √det(count F(η) / 2π), at its mode.

    The ratio of the exponentials is the likelihood at the new mode, less count times a KL
    divergence between the modes. In that form a large count cancels nothing.
    """
    (mean, count), _, same = _update(prior, summary, dtype)
    old, weight, n, (phi, log_h) = cast(
        (prior.mean, prior.count, summary._weight, [m.value for m in summary._evidence[:2]]), dtype
    )
    family = prior.family
    modes, statuses = _natural_parameters(family, jnp.stack(jnp.broadcast_arrays(old, mean)))

    def at_modes(family: Family, before: Array, after: Array) -> tuple[Array, ...]:
        fishers = jax.vmap(jax.hessian(family._a))(jnp.stack([before, after]))
        log_dets = Definite(fishers).log_det()
        regular = jnp.all(is_resolved(fishers, diagonal(fishers)))
        kl = bregman(family._a, after, before)
        return family._a(after), kl, log_dets[1] - log_dets[0], regular

    a, kl, stretch, regular = family._over(at_modes, (modes[0], 1), (modes[1], 1))
    terms = modes[1] * phi
    likelihood = n * (jnp.sum(terms, axis=-1) - a + log_h)
    value = likelihood - weight * kl - 0.5 * (stretch + family._size * log_growth(weight, n))
    rounding = jnp.finfo(dtype).eps * n * (jnp.sum(abs(terms), axis=-1) + abs(a) + abs(log_h))
    status = jnp.max(statuses, axis=0)
    ok = regular & (status == Status.OK) & (count > 0)
    return nan_unless(ok, value), jax.lax.stop_gradient(rounding), status, regular, same
