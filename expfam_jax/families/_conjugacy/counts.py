"""Posteriors and evidence for counts.

At large counts, Σ log h and the log normalisers are huge and cancel. So the evidence is put
together from the likelihood at its maximum, less what the data and the prior's pseudo-counts lose
by sharing one set of rates. Nothing in that is larger than the result.
"""

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import small_rise
from expfam_jax._special.functions.logistic import total
from expfam_jax.families._catalogue.beta import Beta
from expfam_jax.families._catalogue.dirichlet import Dirichlet
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._catalogue.multinomial import Categorical
from expfam_jax.families._fitting import Mean, Tally


def dirichlet_posterior(prior: Dirichlet, n: Array, data: Tally) -> dict[str, Array]:
    return {"concentration": prior.concentration + n * data.counts.value}


def beta_posterior(prior: Beta, n: Array, data: Tally) -> dict[str, Array]:
    successes, failures = jnp.unstack(n * data.counts.value, axis=-1)
    return {"alpha": prior.alpha + successes, "beta": prior.beta + failures}


def gamma_posterior(prior: Gamma, n: Array, data: Tally) -> dict[str, Array]:
    events = n * data.counts.value[..., 0]
    return {"concentration": prior.concentration + events, "rate": prior.rate + n}


def dirichlet_evidence(prior: Beta | Dirichlet, n: Array, data: Tally) -> Array:
    a = prior._natural()
    return _evidence(a, total(a), n, data) - small_rise(total(a), n * data.exposure.value)[..., 0]


def gamma_evidence(prior: Gamma, n: Array, data: Tally) -> Array:
    return _evidence(prior.concentration[..., None], prior.rate[..., None], n, data)


def categorical_predictive(prior: Dirichlet, x: Array) -> Array:
    """A look-up, where a tally would cost a logarithm for each class and point."""
    member = Categorical._unchecked(_logits=None, _probs=prior._mean())
    return member._log_prob(x, jnp.ones(x.shape, bool))


def _evidence(counts: Array, exposure: Array, n: Array, data: Tally) -> Array:
    prior = Tally(Mean.plain(counts), Mean.plain(exposure), jnp.zeros_like(n))
    rises = jnp.sum(small_rise(counts, n * data.counts.value), axis=-1)
    return n * data.best - prior.loss(1.0, data, n) + rises
