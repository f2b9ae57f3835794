"""The exponential family over the rows in which a maximum-entropy solution lies."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import dot, float_dtype
from expfam_jax._core.casts import require_spread
from expfam_jax._core.errors import RoundedError
from expfam_jax._core.names import stored_as
from expfam_jax._core.rounding import fits_as_given, is_widened
from expfam_jax.families import Family
from expfam_jax.families._custom.table import row_logits, sum_over_rows
from expfam_jax.families._family import NaturalMember
from expfam_jax.maxent._arrays import (
    log_shares_of,
    read_log_prior,
    read_rows,
    require_same_order,
    shares_of,
)
from expfam_jax.maxent._log_prior import require_one


@fits_as_given
def family(features: Any, *, prior: Any = None, log_prior: Any = None) -> Family:
    """The family p(i) = qᵢ exp(ηᵀfᵢ − A(η)) over row numbers i, with q the prior's shares.

    `family(features, prior=prior).from_natural(solution.multipliers)` is a solution of `solve` as
    a member: its probabilities are the weights, and its A is the solution's `log_partition`. That
    does not hold under `ratio_bounds`, whose clipped weights lie outside the family. `log_prior` is
    as for `solve`.
    """
    require_one(prior, log_prior)
    require_same_order(features, None, prior, log_prior)
    features, prior = read_rows(features, prior, float_dtype(features, prior, log_prior))
    if features.shape[1] == 0:
        raise ValueError("`features` must have at least one column to make a family.")
    if log_prior is None:
        data = features, jnp.log(shares_of(prior, features))
    else:
        data = features, log_shares_of(read_log_prior(log_prior, len(features), features.dtype))
    return _family(*(map(np.asarray, data) if is_widened() else data))


def _family(features: Any, log_prior: Any) -> Family:
    rows = _RowFamily._of(
        _RowMember,
        log_partition=Partial(sum_over_rows, features, log_prior),
        statistic=Partial(_entry, features),
        init=[0.0] * features.shape[1],
        log_base=Partial(_entry, log_prior),
        support=Partial(_is_allowed, log_prior),
        sampler=Partial(_draw, features, log_prior),
        expected_log_base=Partial(_expected_log_prior, features, log_prior),
    )
    return rows._replace(_indexed=True, _data=(features, log_prior))


class _RowFamily(Family):
    def _is_held(self) -> bool:
        try:
            require_spread("features", np.asarray(self._data[0]), np.float32)
        except RoundedError:
            return False
        return True


class _RowMember(NaturalMember):
    """Works on centred features: an offset changes no probability, but cancels in ηᵀφ − A."""

    def _centred(self) -> NaturalMember:
        features, log_prior = self._family._data
        centred = _family(features - features[jnp.argmax(log_prior)], log_prior)
        return NaturalMember._from_natural(centred, self._eta)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return self._centred()._log_prob(x, supported)

    def _entropy(self) -> Array:
        return self._centred()._entropy()

    def _kl(self, other: Self) -> Array:
        return self._centred()._kl(other)


@stored_as("row_entry")
def _entry(values: Array, row: Array) -> Array:
    return values[row]


def _is_allowed(log_prior: Array, row: Array) -> Array:
    return (row >= 0) & (row < len(log_prior)) & (log_prior[row] > -jnp.inf)


@stored_as("row_draw")
def _draw(features: Array, log_prior: Array, key: Array, eta: Array) -> Array:
    weights = jnp.exp(row_logits(features, log_prior, eta)[0])
    return jax.random.choice(key, len(weights), p=weights)


def _expected_log_prior(features: Array, log_prior: Array, eta: Array) -> Array:
    weights = jax.nn.softmax(row_logits(features, log_prior, eta)[0])
    return dot(weights, jnp.where(log_prior > -jnp.inf, log_prior, 0))
