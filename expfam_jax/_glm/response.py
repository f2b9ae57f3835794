"""What a family contributes to a GLM: the terms of one row, given its linear predictor η."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax import families
from expfam_jax._core.arrays import dot
from expfam_jax._core.errors import Status
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._special.functions.differences import deviance, itakura_saito
from expfam_jax._special.functions.logistic import count_deviance, log_softmax, softplus
from expfam_jax.families import Distribution, Family
from expfam_jax.families._catalogue.multinomial import with_last
from expfam_jax.optimize._drivers import Traced
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation
from expfam_jax.optimize._stopping import Stopping


class Response(Pytree):
    """Any family, with all of η linear in the columns. The methods take one row."""

    family: Family
    shared: tuple[int, ...] = static(default=())
    """The entries of η that have only an intercept."""
    has_likelihood: ClassVar[bool] = True
    dispersed: ClassVar[bool] = False
    quadratic: ClassVar[bool] = False

    @property
    def core(self) -> Family:
        """The family whose natural parameter is the linear predictor."""
        return self.family

    @property
    def canonical(self) -> "Response":
        """The same with the canonical link, whose η is `natural` of this one's."""
        return self

    @property
    def bounded(self) -> bool:
        """Whether the loss may be finite where η is not `inside`."""
        return "domain" in self.core._functions

    def natural(self, eta: Array) -> Array:
        return eta

    def predictor(self, theta: Array) -> Array:
        """The inverse of `natural`."""
        return theta

    def inside(self, eta: Array) -> Array:
        return self.core._in_domain(eta)

    def supports(self, y: Array, dtype: Any) -> Array:
        return self.family._in_support(y, dtype)

    def knowing(self, known: dict[str, Any]) -> "Response":
        return self._replace(family=self.family._replace(_known=self.family._known | known))

    def loss(self, eta: Array, y: Array) -> Array:
        """The negative log-likelihood at unit dispersion, up to a term in y alone."""
        return self.core._a(eta) - jnp.sum(eta * self.core._phi(y, eta.dtype))

    def slope(self, eta: Array, y: Array) -> Array:
        return jax.grad(self.core._a)(eta) - self.core._phi(y, eta.dtype)

    def curvature(self, eta: Array) -> Array:
        return jax.hessian(self.core._a)(eta)

    def half_deviance(self, eta: Array, y: Array) -> Array:
        """By how much the loss exceeds its least value for this y; NaN if it has none."""
        best, found = _saturate(*jax.lax.stop_gradient((self, eta, y)))
        return (self.loss(eta, y) - self.loss(best, y)) * jnp.where(found, 1, jnp.nan)

    def member(self, eta: Array, dispersion: Array) -> Distribution:
        return self.family._member._from_natural(self.family, eta)

    def mean(self, eta: Array) -> Array:
        """What `predict` gives."""
        if self.family._member._mean is not Distribution._mean:
            return self.member(eta, jnp.ones((), eta.dtype))._mean()
        mean = jax.grad(self.core._a)(eta)
        return mean[0] if mean.size == 1 else mean

    def ridge_metric(self) -> np.ndarray:
        """M, for the penalty wᵀMw on the coefficients w of one column."""
        return np.eye(self.core._size)


class _Poisson(Response):
    def half_deviance(self, eta: Array, y: Array) -> Array:
        return _counts_deviance(y, eta[0])


class _Bernoulli(Response):
    def half_deviance(self, eta: Array, y: Array) -> Array:
        return softplus((1 - 2 * y) * eta[0])


class _Binomial(Response):
    def half_deviance(self, eta: Array, y: Array) -> Array:
        n = self.family._known["total_count"]
        successes = _counts_deviance(y, -softplus(-eta[0]), n)
        return successes + _counts_deviance(n - y, -softplus(eta[0]), n)


class _NegativeBinomial(Response):
    def half_deviance(self, eta: Array, y: Array) -> Array:
        r = self.family._known["total_count"]
        # For a large r the failures' term is a small difference, which its step keeps.
        failures = (r + y) * -jnp.expm1(eta[0])
        step = y - (r + y) * jnp.exp(eta[0])
        return _counts_deviance(y, eta[0], r + y) + deviance(r + 0 * y, failures, step)


class _Multinomial(Response):
    def half_deviance(self, eta: Array, y: Array) -> Array:
        n = self.family._known["total_count"]
        return jnp.sum(_counts_deviance(y, log_softmax(with_last(eta)), n))

    def ridge_metric(self) -> np.ndarray:
        """Penalise the spread over all classes, so that it does not matter which is last.

        Two classes have one log odds, which is penalised as a Bernoulli's is.
        """
        size = self.core._size
        return np.eye(size) - (size > 1) / (size + 1)


class _Categorical(_Multinomial):
    def half_deviance(self, eta: Array, y: Array) -> Array:
        return self.loss(eta, y)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(log_softmax(with_last(eta)))


class _Dispersed(Response):
    """A family whose second parameter all rows share. η has the sign and scale of R's links."""

    dispersed: ClassVar = True

    def loss(self, eta: Array, y: Array) -> Array:
        return self.half_deviance(eta, y)  # A − ηφ would lose a small residual beside a large y


class _Normal(_Dispersed):
    quadratic: ClassVar = True

    @property
    def core(self) -> Family:
        return _unit_families()[0]

    def half_deviance(self, eta: Array, y: Array) -> Array:
        return (y - eta[0]) ** 2 / 2

    def member(self, eta: Array, dispersion: Array) -> Distribution:
        return families.Normal._unchecked(loc=eta[0], scale=jnp.sqrt(dispersion))


class _Gamma(_Dispersed):
    @property
    def core(self) -> Family:
        return _unit_families()[1]

    def half_deviance(self, eta: Array, y: Array) -> Array:
        return itakura_saito(y * eta[0], jnp.ones_like(y))

    def member(self, eta: Array, dispersion: Array) -> Distribution:
        return families.Gamma._unchecked(concentration=1 / dispersion, rate=eta[0] / dispersion)


class _InverseGaussian(_Dispersed):
    @property
    def core(self) -> Family:
        return _unit_families()[2]

    def half_deviance(self, eta: Array, y: Array) -> Array:
        return (y * jnp.sqrt(eta[0]) - 1) ** 2 / (2 * y)

    def member(self, eta: Array, dispersion: Array) -> Distribution:
        loc = jax.lax.rsqrt(eta[0])
        return families.InverseGaussian._unchecked(loc=loc, concentration=1 / dispersion)


_KINDS: dict[type, type[Response]] = {
    families.Poisson: _Poisson,
    families.Bernoulli: _Bernoulli,
    families.Binomial: _Binomial,
    families.NegativeBinomial: _NegativeBinomial,
    families.Multinomial: _Multinomial,
    families.Categorical: _Categorical,
    families.Normal: _Normal,
    families.Gamma: _Gamma,
    families.InverseGaussian: _InverseGaussian,
}


def response_of(family: Family) -> Response:
    return _KINDS.get(family._member, Response)(family)


@functools.cache
def _unit_families() -> tuple[Family, Family, Family]:
    """Normal, Gamma and InverseGaussian at dispersion 1, with η = μ, 1/μ and 1/μ²."""

    def unit(a: Any, phi: Any, inverse: Any, **domain: Any) -> Family:
        functions = {"log_partition": a, "statistic": phi, "inverse": inverse} | domain
        return Family._of(Distribution, init=[1.0], **functions)

    positive = {"domain": lambda eta: eta > 0}
    return (
        unit(lambda eta: eta**2 / 2, lambda y: y, lambda m: m),
        unit(lambda eta: -jnp.log(eta), lambda y: -y, lambda m: -1 / m, **positive),
        unit(lambda eta: -jnp.sqrt(eta), lambda y: -y / 2, lambda m: 0.25 / m**2, **positive),
    )


def _counts_deviance(count: Array, log_rate: Array, trials: Any = 1.0) -> Array:
    """Of a count from its mean, trials·exp(log_rate)."""
    some = count > 0
    log_ratio = jnp.log(jnp.where(some, count, 1) / jnp.where(some, trials, 1)) - log_rate
    return count_deviance(count, trials * jnp.exp(log_rate) - count, log_ratio)


def _saturate(response: Response, eta: Array, y: Array) -> tuple[Array, Array]:
    """The η that suits one y best, and whether the loss has a least value that the dtype resolves.

    It often lies at infinity, as for a count of zero, where `Family._invert` reports failure. Only
    the value is needed, so the search ends once no more than its rounding is left to gain.
    """
    core, eps = response.core, jnp.finfo(eta.dtype).eps
    phi = core._phi(y, eta.dtype)
    noise = 64 * eps * abs(phi)
    if core._size == 1 and "inverse" in core._functions:  # then few rows are left with a search
        known, status = core._invert(phi, noise)
        eta = jnp.where(status == Status.OK, known, eta)

    def rounding(eta: Array) -> Array:
        return 8 * eps * (1 + abs(core._a(eta)) + jnp.sum(abs(eta * phi)))

    def evaluate(eta: Array, _: bool) -> Evaluation:
        value = jnp.where(core._in_domain(eta), response.loss(eta, y), jnp.inf)
        slope = response.slope(eta, y)
        slope = jnp.where(abs(slope) <= noise, 0, slope)
        # On a tail, where the curvature falls as fast as the slope, Newton's step gains only a
        # factor e. A curvature that is understated there makes the step longer.
        along = slope / jnp.diagonal(response.curvature(eta))
        hessian, change = jax.jvp(response.curvature, (eta,), (along,))
        bend, fall = (dot(along, dot(matrix, along)) for matrix in (hessian, change))
        on_tail = (dot(slope, along) / bend) * (fall / bend) > 0.9
        return Evaluation(value, slope, hessian / jnp.where(on_tail, 16, 1))

    tolerance = rounding(eta) ** 0.5
    stopping = Stopping(tolerance=tolerance, gradient_noise=noise, checked_elsewhere=True)
    best, status, *_ = minimize(Traced(), evaluate, eta, stopping)
    # Where the loss falls for ever, the search ends when its curvature underflows.
    resolved = (rounding(best) < 1e-3) & jnp.all(abs(best) < jnp.finfo(eta.dtype).max ** 0.45)
    return best, (status == Status.OK) & resolved
