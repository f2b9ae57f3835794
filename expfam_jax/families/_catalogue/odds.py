"""Members that take either `logits` or `probs`, and keep the one that was given."""

from typing import Any, ClassVar, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.casts import require_clear_of, require_resolved
from expfam_jax._core.errors import RoundedError, nan_unless
from expfam_jax._core.rounding import is_widened
from expfam_jax._core.xla import is_finite
from expfam_jax._special import log1p, log_or_minus_inf, softplus
from expfam_jax._special.functions import logistic
from expfam_jax.families._base.parameters import POSITIVE, REAL, Constraint
from expfam_jax.families._catalogue import Definition
from expfam_jax.families._distribution import Distribution, roundings
from expfam_jax.families._fitting import Mean

OPEN_PROBABILITY = Constraint("lie strictly between 0 and 1", lambda v: POSITIVE.holds(v) & (v < 1))
_PROBABILITY = Constraint("lie in [0, 1]", lambda v: (v >= 0) & (v <= 1))
COUNT = Constraint(
    "be a whole number, at least 0", lambda v: (v >= 0) & is_finite(v) & (v == v.round())
)


class LogitsOrProbs(Distribution):
    """Exactly one of the two leaves is None, which is part of the tree's structure."""

    _logits: Array | None
    _probs: Array | None

    _block: ClassVar = Mean.of

    @classmethod
    def _from_logits(cls, logits: Array, **others: Array) -> Self:
        return cls._unchecked(_logits=logits, _probs=None, **others)

    def _assign(self, *, logits: Any = None, probs: Any = None, **others: Any) -> None:
        if (logits is None) == (probs is None):
            raise TypeError(
                f"{type(self).__name__} takes exactly one of `logits` and `probs`, but got "
                f"{'neither' if logits is None else 'both'}."
            )
        odds = {"probs": probs} if logits is None else {"logits": logits}
        arrays = self._read(others | odds)
        dtype = arrays[next(iter(odds))].dtype
        if self._constraints.get("total_count") is COUNT:
            require_resolved("total_count", others["total_count"], dtype, "one trial", 1)
        read_as = np.dtype(np.float32) if is_widened() else dtype
        if logits is None and (kept := self._resolving_logits(probs, read_as)) is not None:
            arrays = self._read(others | {"logits": kept.astype(dtype)})
        self._set(_logits=arrays.pop("logits", None), _probs=arrays.pop("probs", None), **arrays)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"total_count": 1} if cls._constraints.get("total_count") is COUNT else {}

    @classmethod
    def _resolving_logits(cls, probs: Any, dtype: np.dtype) -> np.ndarray | None:
        """The logits, if they keep a chance next to 0 or 1 that `probs` would lose in `dtype`."""
        classes = cls._constraints["probs"].ndim
        try:
            for edge in (0,) if classes else (0, 1):
                require_clear_of("probs", probs, dtype, edge)
        except RoundedError:
            exact = np.asarray(probs, np.float64)
            with np.errstate(divide="ignore", invalid="ignore"):
                logits = np.log(exact) - (0 if classes else np.log1p(-exact))
            if cls._constraints["logits"].holds(logits).all():
                return logits
            if not is_widened():
                raise
        return None

    def _check_cast(self, name: str, points: Any, dtype: np.dtype) -> None:
        if self._constraints.get("total_count") is COUNT:
            require_resolved(name, points, dtype, "one trial", 1)

    def _arguments(self) -> dict[str, Array]:
        absent = "probs" if self._probs is None else "logits"
        return {name: getattr(self, name) for name in self._constraints if name != absent}

    def _kept_form(self) -> str | None:
        """Logits hold more, so `probs` are kept only by a member that may be a carry."""
        return "probs" if is_traced(self._probs) else None

    def _in_form(self, form: str) -> Self:
        probs = self.probs  # type: ignore[attr-defined]
        held = (1 - probs > 100 * np.finfo(probs.dtype).eps) | bool(self._constraints[form].ndim)
        return self._replace(_logits=None, _probs=nan_unless(held, probs))

    def _perturbed(self) -> Self:
        """For a member with logits, whose rounding near zero is that of a probability."""
        logits = cast(Array, self._logits)
        size = 1 + jnp.where(jnp.isfinite(logits), abs(logits), 0)
        return self._replace(_logits=logits - size * roundings(logits, self.batch_shape, 0))


class Odds(LogitsOrProbs):
    """A member set by one probability p, with q = 1 − p. By default η is its logit."""

    _constraints: ClassVar = {"logits": REAL, "probs": _PROBABILITY}

    @property
    def logits(self) -> Array:
        """log(p / (1 − p)), which is infinite where `probs` is 0 or 1."""
        if self._logits is not None:
            return self._logits
        p = self.probs
        middle = abs(p - 0.5) < 0.25  # where the two logarithms would cancel
        centred = jnp.where(middle, p, 0.5)
        log_p, log_q = self._log_chances()
        return jnp.where(middle, log1p((2 * centred - 1) / (1 - centred)), log_p - log_q)

    @property
    def probs(self) -> Array:
        """p."""
        return logistic.sigmoid(self.logits) if self._probs is None else self._probs

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._from_logits(eta[..., 0], **family._known)

    def _natural(self) -> Array:
        return self.logits[..., None]

    def _chances(self) -> tuple[Array, Array]:
        """p and q, each to its own relative accuracy."""
        return self.probs, logistic.sigmoid(
            -self.logits
        ) if self._probs is None else 1 - self._probs

    def _log_chances(self) -> tuple[Array, Array]:
        """log p and log q. Where one is −inf its gradient is zero."""
        if self._probs is None:
            return -softplus(-self.logits), -softplus(self.logits)
        p = self._probs
        return log_or_minus_inf(p), jnp.where(p < 1, log1p(-jnp.where(p < 1, p, 0)), -jnp.inf)

    def _logit_step(self, other: Self) -> Array:
        """other.logits − self.logits for finite logits, relatively accurate if given alike."""
        if self._probs is None or other._probs is None:
            return other.logits - self.logits
        step, scale = other._probs - self._probs, self._probs * (1 - other._probs)
        near = abs(step) < 0.5 * scale
        excess = logistic.quotient(jnp.where(near, step, 0), jnp.where(near, scale, 1))
        return jnp.where(near, log1p(excess), other.logits - self.logits)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        """A sure outcome has no η. It prevails in a mix, where the other member allows it."""
        ours, theirs = self.logits, other.logits
        sure = jnp.isinf(ours) | jnp.isinf(theirs)
        p, q = (self._with_logits(jnp.where(sure, 0, logits)) for logits in (ours, theirs))
        member, outside = super(Odds, p)._mixed(q, weight)
        limit = jnp.where(jnp.isinf(ours) | (weight >= 1), ours, theirs)
        return self._with_logits(jnp.where(sure, limit, member.logits)), outside

    def _with_logits(self, logits: Array) -> Self:
        return self._replace(_logits=logits, _probs=None)

    def _trial_kl(self, other: Self, trials: Array | float = 1.0) -> Array:
        """`trials` times the KL divergence of one trial, which alone might underflow."""
        if self._probs is None and other._probs is None:
            return logistic.logistic_kl(finite_logits(self.logits), other.logits, trials)
        if self._probs is None or other._probs is None:
            value = logistic.softmax_kl(
                *(jnp.stack(d._log_chances(), axis=-1) for d in (self, other))
            )
            return jnp.where(trials > 0, value, 0) * trials
        p, r = self._probs, other._probs
        return logistic.relative_entropy(p, r, r - p, trials) + logistic.relative_entropy(
            1 - p, 1 - r, p - r, trials
        )


def finite_logits(logits: Array) -> Array:
    """The logits of a mixed member may be infinite. These give the same chances."""
    return jnp.where(is_finite(logits), logits, jnp.sign(logits) * 1e30)
