"""One way to call each library's distributions, with the argument names of the catalogue."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from expfam_jax import families

Arguments = dict[str, Any]


class Library(NamedTuple):
    builders: dict[str, Callable[..., Any]]
    kl: Callable[[Any, Any], Any]
    methods: dict[str, str]
    """Its name for each operation, where that differs."""

    def evaluate(self, op: str, member: Any, argument: Any = None) -> Any:
        """`argument` is the point for log_prob, and the other member for kl."""
        if op == "kl":
            return self.kl(member, argument)
        found = getattr(member, self.methods.get(op, op))
        return found(argument) if op == "log_prob" else found() if callable(found) else found


def ours() -> Library:
    return Library({name: getattr(families, name) for name in families.__all__}, families.kl, {})


def numpyro() -> Library:
    import numpyro.distributions as d

    d.Distribution.set_default_validate_args(False)  # its checks would only slow it down
    same = "Normal LogNormal Bernoulli Categorical Geometric Poisson Exponential Gamma Dirichlet"
    more = "Binomial Multinomial VonMises"
    builders = {name: getattr(d, name) for name in f"{same} {more}".split()} | {
        "Beta": lambda alpha, beta: d.Beta(alpha, beta),
        "ChiSquare": d.Chi2,
        "InverseGamma": lambda concentration, scale: d.InverseGamma(concentration, scale),
        "NegativeBinomial": d.NegativeBinomialLogits,
    }
    return Library(builders, d.kl_divergence, {})


def distrax() -> Library:
    import distrax as d

    same = "Normal Bernoulli Categorical Gamma Beta Dirichlet Multinomial VonMises"
    builders = {name: getattr(d, name) for name in same.split()}
    return Library(builders, lambda p, q: p.kl_divergence(q), {})


def tfp() -> Library:
    from tensorflow_probability.substrates.jax import distributions as d

    same = (
        "Normal LogNormal Bernoulli Categorical Geometric Poisson Exponential Gamma InverseGamma "
        "InverseGaussian Dirichlet Binomial NegativeBinomial Multinomial VonMises Chi "
        "ContinuousBernoulli"
    )
    builders = {name: getattr(d, name) for name in same.split()} | {
        "Beta": lambda alpha, beta: d.Beta(alpha, beta),
        "ChiSquare": d.Chi2,
        "VonMisesFisher": lambda direction, concentration: d.VonMisesFisher(
            direction, concentration
        ),
    }
    return Library(builders, d.kl_divergence, {})


def efax() -> Library:
    """Its members are built from natural parameters."""
    import efax as e

    builders = {
        "Normal": lambda loc, scale: e.NormalNP(loc / scale**2, -0.5 / scale**2),
        "LogNormal": lambda loc, scale: e.LogNormalNP(loc / scale**2, -0.5 / scale**2),
        "Bernoulli": lambda logits: e.BernoulliNP(logits),
        "Geometric": lambda logits: e.GeometricNP(-jax.nn.softplus(logits)),
        "Poisson": lambda rate: e.PoissonNP(jnp.log(rate)),
        "Exponential": lambda rate: e.ExponentialNP(-rate),
        "Gamma": lambda concentration, rate: e.GammaNP(-rate, concentration - 1),
        "InverseGamma": lambda concentration, scale: e.InverseGammaNP(-scale, concentration - 1),
        "InverseGaussian": lambda loc, concentration: e.InverseGaussianNP(
            -concentration / (2 * loc**2), -concentration / 2
        ),
        "Chi": lambda df: e.ChiNP(df / 2 - 1),
        "ChiSquare": lambda df: e.ChiSquareNP(df / 2 - 1),
        "Beta": lambda alpha, beta: e.BetaNP(jnp.stack([alpha, beta], axis=-1) - 1),
        "Dirichlet": lambda concentration: e.DirichletNP(concentration - 1),
        "NegativeBinomial": lambda total_count, logits: e.NegativeBinomialNP(
            log_not_p=-jax.nn.softplus(-logits), failures=total_count
        ),
        "VonMisesFisher": lambda direction, concentration: e.VonMisesFisherNP(
            direction * concentration[..., None]
        ),
    }
    return Library(builders, lambda p, q: p.kl_divergence(q), {"log_prob": "log_pdf"})


def scipy() -> Library:
    """For log_prob alone: its entropy is a Python loop over the members, and it has no KL."""

    def mass(frozen: Any) -> Any:
        frozen.logpdf = frozen.logpmf
        return frozen

    builders = {
        "Normal": stats.norm,
        "LogNormal": lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
        "Exponential": lambda rate: stats.expon(scale=1 / rate),
        "Gamma": lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
        "InverseGamma": lambda concentration, scale: stats.invgamma(concentration, scale=scale),
        "Chi": stats.chi,
        "ChiSquare": stats.chi2,
        "Beta": lambda alpha, beta: stats.beta(alpha, beta),
        "VonMises": lambda loc, concentration: stats.vonmises(concentration, loc),
        "Poisson": lambda rate: mass(stats.poisson(rate)),
        "Binomial": lambda total_count, logits: mass(
            stats.binom(total_count, special.expit(logits))
        ),
        "NegativeBinomial": lambda total_count, logits: mass(
            stats.nbinom(total_count, special.expit(-logits))
        ),
    }
    return Library(builders, NotImplemented, {"log_prob": "logpdf"})


def has_efax() -> bool:
    if sys.version_info < (3, 12):
        print("\nefax is left out: it does not import on Python 3.11.")
    return sys.version_info >= (3, 12)


def on_jax() -> dict[str, Library]:
    others = {"NumPyro": numpyro(), "distrax": distrax(), "TFP": tfp()}
    return {"efax": efax(), **others} if has_efax() else others
