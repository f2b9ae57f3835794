"""A response's terms for a block of rows: the GLM's loss, and the sums that describe a fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from expfam_jax import families
from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_accelerated
from expfam_jax._core.pytree import static
from expfam_jax._glm.response import Response
from expfam_jax._glm.weights import Size
from expfam_jax._rows.losses import Loss
from expfam_jax.families._base.batching import trailing

# With more entries in η, a row's Hessian may take megabytes, so few rows are formed at a time.
_MANY_ENTRIES, _FEW_ROWS = 16, 4
# A row at the edge of its domain has endless curvature. It may count as this many typical rows.
_CAP = 100.0


class Cases(NamedTuple):
    """All that a row has besides its columns."""

    y: Array | None
    shares: Array
    """The weights, as shares of their total."""
    offset: Array | None
    """Of shape (rows, k), or None."""
    known: dict[str, Array]
    """The family's known parameters that differ from row to row."""

    def times(self, factors: Array) -> "Cases":
        return self._replace(shares=self.shares * factors)


class Survey(NamedTuple):
    """Weighted means, from which the solver takes its start and its scale."""

    unsupported: jax.Array
    """How many responses cannot occur."""
    statistic: jax.Array
    square: jax.Array
    offset: jax.Array
    known: dict[str, jax.Array]


class Likelihood(Loss):
    """The mean of A(η) − ηᵀφ(y), over `spread`. A row's η is `whitener` times its scores."""

    response: Response
    whitener: Array
    spread: Array
    information: str = static(default="expected")
    """What `curvatures` gives: that, the same "capped", the "observed" Hessian, its "convex" part,
    or the square of the "scores"."""

    def __call__(self, scores: jax.Array, data: Cases, mask: jax.Array) -> jax.Array:
        def one(response: Response, eta: jax.Array, y: jax.Array) -> jax.Array:
            loss = response.loss(eta, y)
            return jnp.where(response.inside(eta), loss, jnp.inf) if response.bounded else loss

        eta = _guarded(self.eta(scores), data.shares * mask)
        return _total(data, mask, over_rows(one, self.response, data, eta)) / self.spread

    def curvatures(self, scores: jax.Array, data: Cases, mask: jax.Array) -> Array:
        each = over_rows(_INFORMATION[self.information], self.response, data, self.eta(scores))
        s = self.whitener
        if self.information == "capped":
            each = jnp.minimum(each, _CAP * self.spread / s[0, 0] ** 2)
        each = _weighted(data.shares * mask, each) / self.spread
        if len(s) == 1:
            each = each if self.information == "observed" else jnp.maximum(each, 0)
            return each[:, 0, 0] * s[0, 0] ** 2
        return dot(s.T, dot(each, s))

    def eta(self, scores: Array) -> Array:
        """Less the offset."""
        return scores[:, None] * self.whitener if scores.ndim == 1 else dot(scores, self.whitener.T)


_INFORMATION: dict[str, Callable[[Response, jax.Array, jax.Array], jax.Array]] = {
    "expected": lambda r, eta, y: r.curvature(eta),
    "capped": lambda r, eta, y: r.curvature(eta),
    "observed": lambda r, eta, y: jax.jacfwd(r.slope)(eta, y),
    "convex": lambda r, eta, y: jax.jacfwd(r.slope)(eta, y),
    "scores": lambda r, eta, y: jnp.outer(r.slope(eta, y), r.slope(eta, y)),
}


@jax.custom_vjp
def _guarded(eta: jax.Array, shares: jax.Array) -> jax.Array:
    """A row without weight may lie outside the domain, and must not spoil the gradient."""
    return eta


_guarded.defvjp(
    lambda eta, shares: (eta, shares), lambda shares, slopes: (_finite(shares, slopes), None)
)


def over_rows(fn: Callable[..., Any], response: Response, cases: Cases, eta: Any = None) -> Any:
    """Map `fn(response, eta, y)`, with the offset added and the row's known parameters set."""
    if eta is not None and cases.offset is not None:
        eta = eta + cases.offset

    def one(row: Any) -> Any:
        return fn(response.knowing(row[0]), *row[1:])

    rows = cases.known, eta, cases.y
    if type(response) is Response and response.core._size > _MANY_ENTRIES and not is_accelerated():
        return jax.lax.map(one, rows, batch_size=_FEW_ROWS)
    return jax.vmap(one)(rows)


def _finite(shares: Array, values: jax.Array) -> jax.Array:
    return jnp.where(trailing(shares == 0, values.ndim) & ~jnp.isfinite(values), 0, values)


def _weighted(shares: Array, values: jax.Array) -> jax.Array:
    return trailing(shares, values.ndim) * _finite(shares, values)


def _total(cases: Cases, mask: jax.Array, values: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.sum(_weighted(cases.shares * mask, leaf), axis=0), values)


# The rest are passes for `Rows.fold` that need no columns.


def unsupported(
    _: Any, cases: Cases, mask: jax.Array, response: Response
) -> tuple[None, jax.Array]:
    dtype = cases.shares.dtype
    return None, mask & ~over_rows(lambda r, _, y: r.supports(y, dtype), response, cases)


def survey(_: Any, cases: Cases, mask: jax.Array, response: Response) -> tuple[Survey, None]:
    phi = over_rows(lambda r, _, y: r.core._phi(y, cases.shares.dtype), response, cases)
    offset = jnp.zeros_like(phi) if cases.offset is None else cases.offset
    values = phi, phi[:, :, None] * phi[:, None, :], offset, cases.known
    impossible = unsupported(_, cases, mask, response)[1].sum()
    return Survey(impossible, *_total(cases, mask, values)), None


def is_counted(response: Response) -> bool:
    """Whether the responses are counts, whose variance the family fixes."""
    counts = families.Poisson, families.Binomial, families.NegativeBinomial, families.Geometric
    return not response.dispersed and response.family._member in counts


def _pearson(response: Response, eta: jax.Array, y: jax.Array) -> jax.Array:
    """Pearson's residual at unit dispersion, up to its sign."""
    base, theta = response.canonical, response.natural(eta)
    slope, variance = base.slope(theta, y)[0], base.curvature(theta)[0, 0]
    return slope * jax.lax.rsqrt(jnp.where(slope == 0, 1, variance))


def misfit(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array, loss: Likelihood
) -> tuple[Any, None]:
    """The means of the deviance, of Pearson's statistic, and if not dispersed of log p(y)."""

    def one(
        response: Response, eta: jax.Array, y: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        deviance, zero = 2 * response.half_deviance(eta, y), jnp.zeros((), eta.dtype)
        if response.dispersed:
            return deviance, _pearson(response, eta, y) ** 2, zero
        pearson = _pearson(response, eta, y) ** 2 if is_counted(response) else zero
        return deviance, pearson, response.member(eta, zero + 1)._log_prob(y, jnp.array(True))

    # Padding is no point of the family, and the search for its best η might not end early.
    cases, scores = jax.tree.map(lambda a: jnp.where(trailing(mask, a.ndim), a, a[0]), data)
    return _total(cases, mask, over_rows(one, loss.response, cases, loss.eta(scores))), None


def peak(
    _: Any, cases: Cases, mask: jax.Array, response: Response, deviance: jax.Array, size: Size
) -> Any:
    """The mean over the observations of log p(y) if each one's mean were its y.

    The dispersion is the mean `deviance`, over a row's relative precision if it has one.
    """

    def one(response: Response, dispersion: jax.Array, y: jax.Array) -> jax.Array:
        eta = response.core._call("inverse", response.core._phi(y, y.dtype))
        return response.canonical.member(eta, dispersion)._log_prob(y, jnp.array(True))

    cases, precision = cases._replace(offset=None), jnp.ones_like(cases.shares)
    if not size.repeats:
        precision = jnp.where(cases.shares > 0, cases.shares * size.count, 1)
        cases = cases._replace(shares=(cases.shares > 0) / size.count)
    return _total(cases, mask, over_rows(one, response, cases, deviance / precision)), None


@compiled
def means(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array | None, response: Response
) -> tuple[None, Any]:
    """Each row's prediction from its η, and whether that lies in the domain."""
    return None, over_rows(lambda r, eta, _: (r.mean(eta), r.inside(eta)), response, *data)


def derivatives(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array | None, response: Response
) -> Any:
    """Each row's gradient and curvature of its loss in its η."""
    return None, over_rows(lambda r, eta, y: (r.slope(eta, y), r.curvature(eta)), response, *data)


def observed(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array | None, response: Response
) -> Any:
    """Each row's Hessian itself, which differs for a link that is not canonical."""
    return None, over_rows(_INFORMATION["observed"], response, *data)


def gaps(_: Any, data: tuple[Cases, jax.Array], mask: jax.Array | None, response: Response) -> Any:
    """For a `Barrier`, how far each row's η is from the edge on which its y lies."""
    return None, over_rows(lambda r, eta, y: r.gap(eta, y), response, *data)


def residuals(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array | None, response: Response
) -> Any:
    """Each row's y less its mean, and the sizes of Pearson's and of the deviance residual."""

    def one(response: Response, eta: jax.Array, y: jax.Array) -> Any:
        deviance = jnp.sqrt(jnp.maximum(2 * response.half_deviance(eta, y), 0))
        return y - response.mean(eta), abs(_pearson(response, eta, y)), deviance

    cases, eta = jax.tree.map(lambda a: jnp.where(trailing(mask, a.ndim), a, a[0]), data)
    return None, over_rows(one, response, cases, eta)


def deviance(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array, response: Response, rounding: jax.Array
) -> tuple[Any, None]:
    """The weighted sum of the deviances, and how far it may be off if each η is by `rounding`."""

    def one(response: Response, eta: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        eps, value = 64 * jnp.finfo(eta.dtype).eps, response.half_deviance(eta, y)
        step = rounding + eps * abs(eta)
        moved = abs(response.slope(eta, y)) + dot(abs(response.curvature(eta)), step)
        return 2 * value, 2 * dot(moved, step) + eps * (1 + abs(response.loss(eta, y)))

    cases, eta = jax.tree.map(lambda a: jnp.where(trailing(mask, a.ndim), a, a[0]), data)
    return _total(cases, mask, over_rows(one, response, cases, eta)), None


def curvatures(
    _: Any, data: tuple[Cases, jax.Array], mask: jax.Array | None, response: Response
) -> Any:
    """Each row's Fisher information in its η."""
    return None, over_rows(_INFORMATION["expected"], response, *data)
