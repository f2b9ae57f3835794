"""Responses with another link than the canonical one, and those with no likelihood."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax import families
from expfam_jax._core.pytree import static
from expfam_jax._glm.response import Response, _Binomial, _Poisson
from expfam_jax._special import log1p, softplus
from expfam_jax._special.functions.normal_tails import log_complement, normal_quantile, normal_tails
from expfam_jax._tables.tables import near_match
from expfam_jax.families import Distribution, Family
from expfam_jax.families._scalar.formulas import by_log_hazard

Function = Callable[..., Any]

_OF_MEANS: dict[str, tuple[Function, Function]] = {
    "log": (jnp.exp, jnp.log),
    "identity": (lambda eta: eta, lambda mu: mu),
    "inverse": (jnp.reciprocal, jnp.reciprocal),
    "inverse_squared": (jax.lax.rsqrt, lambda mu: mu**-2),
    "sqrt": (lambda eta: eta * abs(eta), jnp.sqrt),
}
"""The mean at η, and η at the mean."""

_OF_CHANCES: dict[str, tuple[Function, Function]] = {
    "probit": (normal_tails, normal_quantile),
    "cloglog": (by_log_hazard(lambda t: t, None).inner, lambda p, q: jnp.log(-q)),
    "log": (lambda eta: (eta, log_complement(eta)), lambda p, q: p),
    "identity": (lambda eta: (jnp.log(eta), log1p(-eta)), lambda p, q: jnp.exp(p)),
}
"""The logarithms of both outcomes' chances at η, and η at those."""

_CANONICAL: dict[type, str | None] = {
    families.Bernoulli: "logit",
    families.Binomial: "logit",
    families.Normal: "identity",
    families.Poisson: "log",
    families.Gamma: "inverse",
    families.InverseGaussian: "inverse_squared",
    families.Exponential: None,
    families.Geometric: None,
    families.NegativeBinomial: None,
    Distribution: None,
}
"""The families that take a link. The last stands for Tweedie's."""


class Linked(Response):
    """The loss of the canonical response, at the θ that a link makes of η.

    Its curvature is Fisher's information, which unlike the Hessian is never negative.
    """

    kind: Any = static(default=Response)
    name: str = static(default="")

    @property
    def canonical(self) -> Response:
        return self.kind(self.family)

    @property
    def dispersed(self) -> bool:  # type: ignore[override]
        return self.kind.dispersed

    @property
    def has_likelihood(self) -> bool:  # type: ignore[override]
        return self.kind.has_likelihood

    @property
    def core(self) -> Family:
        return self.canonical.core

    @property
    def bounded(self) -> bool:
        return True

    def natural(self, eta: Array) -> Array:
        if self._binary:
            return jnp.subtract(*_OF_CHANCES[self.name][0](eta))
        mean = _OF_MEANS[self.name][0](eta[0])
        if self.family._member is not families.Normal:
            mean = jnp.where(mean > 0, mean, np.nan)
        return self.core._call("inverse", self.core._phi(mean, eta.dtype)).reshape(1)

    def predictor(self, theta: Array) -> Array:
        if self._binary:
            return _OF_CHANCES[self.name][1](-softplus(-theta), -softplus(theta))
        eta = _OF_MEANS[self.name][1](self.canonical.mean(theta)).reshape(1)
        return jnp.where(jnp.isfinite(eta), eta, 1)

    def inside(self, eta: Array) -> Array:
        return self.core._in_domain(self.natural(eta))

    def supports(self, y: Array, dtype: Any) -> Array:
        return self.canonical.supports(y, dtype)

    def loss(self, eta: Array, y: Array) -> Array:
        return self.canonical.loss(self.natural(eta), y)

    def slope(self, eta: Array, y: Array) -> Array:
        return jax.grad(self.loss)(eta, y)

    def curvature(self, eta: Array) -> Array:
        theta, rate = jax.jvp(self.natural, (eta,), (jnp.ones_like(eta),))
        return rate * self.canonical.curvature(theta) * rate

    def half_deviance(self, eta: Array, y: Array) -> Array:
        return self.canonical.half_deviance(self.natural(eta), y)

    def member(self, eta: Array, dispersion: Array) -> Distribution:
        return self.canonical.member(self.natural(eta), dispersion)

    def mean(self, eta: Array) -> Array:
        return self.canonical.mean(self.natural(eta))

    @property
    def _binary(self) -> bool:
        return _CANONICAL[self.family._member] == "logit"


def search_information(response: Response) -> str:
    """The Hessian itself where the loss is convex, since Fisher's scoring may then crawl."""
    if not isinstance(response, Linked) or Barrier.around(response) is not None:
        return "expected"
    curved = response.family._member in (families.Normal, families.InverseGaussian)
    return "convex" if response.name in ("log", "probit", "cloglog") and not curved else "expected"


class Barrier(Linked):
    """For a link that reaches the edge of the family's means at a finite η, such as a rate of 0.

    Nothing in the loss of a y on that edge keeps its η inside, so a logarithmic barrier does.
    """

    height: Any = 0.0

    @classmethod
    def around(cls, response: Response) -> "Barrier | None":
        """None if the link has no such edge."""
        if not isinstance(response, Linked) or response.family._member is families.Normal:
            return None
        edged = ("identity", "log") if response._binary else ("identity", "sqrt")
        return cls._unchecked(**vars(response)) if response.name in edged else None

    def gap(self, eta: Array, y: Array) -> Array:
        """From η to the edge on which y lies; inf if it lies on none."""
        lower = jnp.where((y == 0) & (self.name != "log"), eta[0], jnp.inf)
        if not self._binary:
            return lower
        full = y == self.family._known.get("total_count", 1)
        return jnp.where(full, (self.name != "log") - eta[0], lower)

    def loss(self, eta: Array, y: Array) -> Array:
        gap = self.gap(eta, y)
        return super().loss(eta, y) - self.height * jnp.log(jnp.where(gap < jnp.inf, gap, 1))


def with_link(response: Response, link: Any) -> Response:
    member = response.family._member
    if link is None or link == "canonical" or link == _CANONICAL.get(member):
        return response
    if member not in _CANONICAL:
        raise ValueError(
            f"`link` applies to families whose one parameter is a mean, and {response.family} is "
            "not one. Leave it out, and all of its η is linear in the columns."
        )
    known = _OF_CHANCES if _CANONICAL[member] == "logit" else _OF_MEANS
    if not isinstance(link, str) or link not in known:
        names = {_CANONICAL[member] or "canonical": None} | known
        raise ValueError(f"`link` cannot be {link!r} for this family. {near_match(link, names)}")
    return Linked(response.family, kind=type(response), name=link)


def link_of(response: Response) -> str | None:
    canonical = _CANONICAL.get(response.family._member)
    return response.name if isinstance(response, Linked) else canonical


class QuasiPoisson(_Poisson):
    dispersed: ClassVar = True
    has_likelihood: ClassVar = False

    def supports(self, y: Array, dtype: Any) -> Array:
        return y >= 0


class QuasiBinomial(_Binomial):
    dispersed: ClassVar = True
    has_likelihood: ClassVar = False

    def supports(self, y: Array, dtype: Any) -> Array:
        return (y >= 0) & (y <= self.family._known["total_count"])


class Tweedie(Response):
    """The variance is a dispersion times μ to a `power`. Only A is needed, and not the density."""

    dispersed: ClassVar = True
    has_likelihood: ClassVar = False

    @staticmethod
    def family_of(power: Any) -> Family:
        parts: Any = {"log_partition": _a, "statistic": _y, "inverse": _theta, "support": _occurs}
        family = Family._of(Distribution, init=[-1.0], domain=_is_negative, **parts)
        return family._replace(_known={"power": power})

    def half_deviance(self, eta: Array, y: Array) -> Array:
        p = self.family._known["power"]
        return self.loss(eta, y) + y ** (2 - p) / ((1 - p) * (2 - p))


def _a(theta: Array, power: Array) -> Array:
    return ((1 - power) * theta[0]) ** ((2 - power) / (1 - power)) / (2 - power)


def _y(y: Array, power: Array) -> Array:
    return y


def _theta(mu: Array, power: Array) -> Array:
    return mu ** (1 - power) / (1 - power)


def _occurs(y: Array, power: Array) -> Array:
    return (y > 0) | ((y == 0) & (power < 2))


def _is_negative(theta: Array, power: Array) -> Array:
    return theta < 0
