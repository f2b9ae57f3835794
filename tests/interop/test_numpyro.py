"""Members inside NumPyro's NUTS and SVI, against exact posteriors, and conversions both ways."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions as dist
from numpyro import infer
from numpyro.contrib.control_flow import scan

from expfam_jax import families as f
from expfam_jax import interop
from tests.families.scalar.test_quadrature import own_gamma

KEY, COUNTS = jax.random.key(0), np.array([3, 5, 4, 8])
pytestmark = pytest.mark.usefixtures("x64")


def model(prior):
    rate = numpyro.sample("rate", interop.to_numpyro(prior))
    with numpyro.plate("rows", len(COUNTS)):
        numpyro.sample("counts", interop.to_numpyro(f.Poisson(rate)), obs=COUNTS)


@pytest.mark.parametrize("own", [False, pytest.param(True, marks=pytest.mark.long)])
def test_nuts_finds_the_conjugate_posterior(own):
    chain = infer.MCMC(infer.NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    chain.run(KEY, own_gamma().from_natural([2.0, -1.0]) if own else f.Gamma(2.0, 1.0))
    draws = chain.get_samples()["rate"]
    assert_allclose([draws.mean(), draws.std()], [22 / 5, 22**0.5 / 5], atol=0.12)


@pytest.mark.long
@pytest.mark.parametrize("loss", [infer.Trace_ELBO, infer.TraceMeanField_ELBO])
def test_svi_finds_it_too(loss):
    def guide(prior):
        a, mean = jnp.exp(numpyro.param("logs", jnp.ones(2)))
        numpyro.sample("rate", interop.to_numpyro(f.Gamma(a, a / mean)))

    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.01), loss(32))
    found = svi.run(KEY, 2000, f.Gamma(2.0, 1.0), progress_bar=False).params["logs"]
    assert_allclose(np.exp(found), [22, 22 / 5], rtol=0.1)


THEIRS = {
    "InverseGamma": lambda: dist.InverseGamma(3.0, 2.0),
    "Beta": lambda: dist.Beta(2.0, 5.0),
    "TruncatedNormal": lambda: dist.TruncatedNormal(1.0, 2.0, low=0.0),
    "Independent": lambda: dist.Normal(1.0, 2.0).expand([3]).to_event(1),
    "NegativeBinomial2": lambda: dist.NegativeBinomial2(4.0, 2.0),
    "NegativeBinomial": lambda: dist.NegativeBinomial(4.0, logits=0.3),
    "Geometric": lambda: dist.Geometric(logits=0.3),
    "Binomial": lambda: dist.Binomial(7, probs=0.3),
    "Multinomial": lambda: dist.Multinomial(7, logits=jnp.arange(3.0)),
    "Pareto": lambda: dist.Pareto(2.0, 3.0),
    "Weibull": lambda: dist.Weibull(2.0, 3.0),
    "HalfNormal": lambda: dist.HalfNormal(2.0),
    "Chi2": lambda: dist.Chi2(3.0),
    "Wishart": lambda: dist.Wishart(4.0, jnp.array([[2.0, 0.5], [0.5, 1.0]])),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (i > 3)) for i, n in enumerate(THEIRS)]
)
def test_a_round_trip_keeps_the_density_and_the_support(name):
    theirs = THEIRS[name]()
    member, x = interop.from_numpyro(theirs), theirs.sample(KEY, (5,))
    back = interop.to_numpyro(member)
    assert_allclose(back.log_prob(x), theirs.log_prob(x), rtol=1e-6)
    assert (back.batch_shape, back.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert back.support(x).all()
    assert not back.support(-x - 1).any() or name == "Independent"
    assert interop.from_numpyro(back) is member


def test_what_is_no_exponential_family_is_refused():
    with pytest.raises(TypeError, match="it is Cauchy"):
        interop.from_numpyro(dist.Cauchy())


DIE = f.on_points(lambda x: x, [0.0, 0.5, 2.0])
STEPS = {
    "Normal": lambda c: f.Normal(c, 1.0),
    "truncated": lambda c: f.truncate(f.Normal(c, 1.0), -1.0),
    "on_points": lambda c: DIE.from_natural(c[..., None]),
    "MultivariateNormalDiag": lambda c: f.MultivariateNormalDiag(c[..., None], jnp.ones(1)),
}


@pytest.mark.parametrize("rows", [3, 2])
@pytest.mark.parametrize("name", STEPS)
def test_a_plate_within_a_scan_pairs_each_step_with_its_rows(name, rows):
    centres = jnp.array([0.0, 0.5, 2.0])
    event = STEPS[name](centres[0]).event_shape
    x = jnp.broadcast_to(centres[:, None], (3, rows)).reshape(3, rows, *event)

    def steps():
        def step(_, given):
            with numpyro.plate("rows", rows):
                numpyro.sample("x", interop.to_numpyro(STEPS[name](given[0])), obs=given[1])
            return None, None

        scan(step, None, (centres, x))

    wanted = rows * STEPS[name](centres).log_prob(x[:, 0]).sum()
    assert_allclose(infer.util.log_density(steps, (), {}, {})[0], wanted, rtol=1e-12)


def test_listed_points_are_drawn_as_they_are():
    d = interop.to_numpyro(DIE.from_natural([0.0]))
    assert set(d.sample(KEY, (50,)).tolist()) == {0, 0.5, 2}
    assert d.support.is_discrete


def by_rejection():
    """Exponential draws, of which `jax.grad` can see nothing."""
    return f.Family(
        log_partition=lambda eta: -jnp.log(-eta[0]),
        statistic=lambda x: x,
        init=[-1.0],
        support=lambda x: x > 0,
        sampler=lambda key, eta: jax.lax.stop_gradient(jax.random.exponential(key) / -eta[0]),
    )


@pytest.mark.long
def test_has_rsample_promises_the_derivative_of_a_draw():
    own = by_rejection()
    scaled = (
        lambda s: f.GeneralizedInverseGaussian(1.5, 2 / s, 3 * s),
        lambda s: own.from_natural(jnp.stack([-1 / s])),
        lambda s: f.truncate(f.Gamma(2.0, 1 / s), s, 3 * s),
    )
    for build in scaled:
        assert interop.to_numpyro(build(2.0)).has_rsample
        draw = lambda s, build=build: interop.to_numpyro(build(s)).rsample(KEY, (4,))  # noqa: E731
        x, slope = jax.jvp(jax.jit(draw), (2.0,), (1.0,))
        assert_allclose(slope, x / 2, rtol=1e-8)


def test_has_rsample_is_false_without_a_derivative():
    members = (
        f.Poisson(2.0),
        f.truncate(f.Poisson(2.0), 1),
        f.Product(f.Normal(0.0, 1.0), f.Poisson(2.0)),
        f.on_points(lambda x: x, np.eye(3)[:, :2]).from_natural([0.0, 0.0]),
        f.Product(by_rejection().from_natural([-1.0])),
    )
    assert not any(interop.to_numpyro(d).has_rsample for d in members)
