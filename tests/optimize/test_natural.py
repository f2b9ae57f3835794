import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from expfam_jax import families, optimize
from tests.families import user

GAMMA = families.Gamma(1.0, 1.0).family
COUNTS = np.array([3, 0, 7, 4, 2])


def step(optimizer, grad, eta):
    update, _ = jax.jit(optimizer.update)(grad, optimizer.init(eta), eta)
    return optax.apply_updates(eta, update)


def descend(optimizer, loss, eta, steps):
    """Every η on the way."""

    def one(carry, _):
        eta, state = carry
        update, state = optimizer.update(jax.grad(loss)(eta), state, eta)
        eta = optax.apply_updates(eta, update)
        return (eta, state), eta

    return jax.lax.scan(one, (eta, optimizer.init(eta)), length=steps)[1]


def poisson_loss(eta):
    """−ELBO of Poisson counts whose rate has a Gamma(2, 0.5) prior, in textbook form."""
    a, b = eta[0], -eta[1]
    log_rate, rate = jax.scipy.special.digamma(a) - jnp.log(b), a / b
    entropy = a - jnp.log(b) + jax.lax.lgamma(a) + (1 - a) * jax.scipy.special.digamma(a)
    return -((COUNTS.sum() + 1) * log_rate - (len(COUNTS) + 0.5) * rate + entropy)


@pytest.mark.quick
@pytest.mark.parametrize("start", [(1.0, 1.0), (0.3, 20.0), (40.0, 0.1)])
def test_one_full_step_gives_the_gamma_posterior(dtype, start):
    eta = families.Gamma(*np.array(start, dtype)).natural
    new = step(optimize.natural_gradient(GAMMA), jax.jit(jax.grad(poisson_loss))(eta), eta)
    assert new.dtype == dtype
    posterior = GAMMA.from_natural(new)
    # The textbook gradient cancels, and the Fisher matrix's condition number magnifies that.
    np.testing.assert_allclose(
        [posterior.concentration, posterior.rate], [2 + 16, 0.5 + 5], rtol=2e4 * np.finfo(dtype).eps
    )


def test_one_full_step_gives_the_posterior_in_a_users_family(x64):
    """y ~ N(θ, 2²) and θ ~ N(1, 3²), from a batch of starts, one far narrower than the answer."""
    family, y = user.normal(), np.array([4.1, 2.7, 6.0])

    def loss(eta):
        variance = -0.5 / eta[:, 1]
        mean = eta[:, 0] * variance
        misfit = ((y - mean[:, None]) ** 2 + variance[:, None]).sum(axis=1) / 8
        return (misfit + ((mean - 1) ** 2 + variance) / 18 - jnp.log(variance) / 2).sum()

    eta = jnp.array([[0.0, -0.5], [-3.0, -0.01], [10.0, -500.0]])
    precision = 1 / 9 + 3 / 4
    exact = [1 / 9 + y.sum() / 4, -precision / 2]
    new = step(optimize.natural_gradient(family), jax.jit(jax.grad(loss))(eta), eta)
    # The second start has a mean of −150, where the gradient is 1e6 times the step that it gives.
    np.testing.assert_allclose(new, [exact] * 3, rtol=1e6 * np.finfo(float).eps)


def test_update_solves_with_the_fisher_matrix_and_follows_a_schedule(x64):
    a, b, grad = 3.0, 2.0, jnp.array([0.01, -0.02])
    fisher = [[special.polygamma(1, a), 1 / b], [1 / b, a / b**2]]
    optimizer = optimize.natural_gradient(GAMMA, lambda count: 0.5**count)
    eta = jnp.array([a, -b])
    state = optimizer.init(eta)
    for rate in (1, 0.5, 0.25):
        update, state = optimizer.update(grad, state, eta)
        np.testing.assert_allclose(update, -rate * np.linalg.solve(fisher, grad), rtol=1e-12)


def structured(d):
    """Members in a batch of two."""
    rng = np.random.default_rng(0)
    loc, positive = rng.normal(size=(2, d)), rng.uniform(0.3, 3, (2, d))
    yield families.Product(
        families.MultivariateNormalDiag(loc, positive),
        families.MultivariateNormalIsotropic(loc, positive[:, 0]),
        families.Dirichlet(positive),
        families.Categorical(loc),
        families.Multinomial([4, 9], loc),
        families.Gamma(2.0, positive[:, 0]),
    )
    unit = loc / np.linalg.norm(loc, axis=1, keepdims=True)
    yield families.VonMisesFisher(unit, np.array([0.0, 7.0]))
    root = rng.normal(size=(2, d, 2 * d))
    matrix = root @ root.mT / d
    yield families.MultivariateNormal(loc, matrix)
    yield families.InverseWishart(d + positive[:, 0], matrix)
    yield families.NormalWishart(loc, positive[:, 1], d + positive[:, 0], matrix)


@pytest.mark.parametrize("which", range(5))
def test_a_structured_solve_equals_the_dense_one(x64, which):
    member = next(itertools.islice(structured(3), which, None))
    eta, family = member.natural, member.family
    grad = 1e-4 * np.random.default_rng(1).normal(size=eta.shape)
    optimizer = optimize.natural_gradient(family)
    update, _ = optimizer.update(grad, optimizer.init(eta), eta)
    wanted = np.linalg.solve(family.fisher(eta), -grad[..., None])[..., 0]
    np.testing.assert_allclose(update, wanted, rtol=1e-9)


def test_a_structured_solve_forms_no_fisher_matrix():
    d = 40
    for member in structured(d):
        eta, optimizer = member.natural, optimize.natural_gradient(member.family)
        program = jax.make_jaxpr(optimizer.update)(eta, optimizer.init(eta), eta)
        sizes = re.findall(r"\[2,(\d+),\1\]", str(program))
        assert all(int(size) <= d * (member.family._size > d * d / 2) + 2 for size in sizes)


def test_the_rounding_of_a_gradient_does_not_move_a_class_with_no_chance():
    family = families.Categorical(np.zeros(4, np.float32)).family
    eta, costs = jnp.float32([40.3, 41.1, -200]), jnp.float32([1.3, -0.7, 0.2])
    grad = jax.grad(lambda eta: family.mean_parameters(eta) @ costs)(eta)
    moved = step(optimize.natural_gradient(family), grad + jnp.float32([3e-8, 0, 0]), eta) - eta
    assert abs(moved).max() < 3 and np.isclose(moved[0] - moved[1], -2, atol=1e-4)


def test_only_a_step_that_would_leave_is_shortened(dtype):
    """This family has F = 1/η², and the domain η < 0."""
    wanted = np.array([-5.0, 0.999, 1.001, 3.0, 1e6, 1e30], dtype)[:, None]
    new = step(optimize.natural_gradient(user.rayleigh()), -wanted, -jnp.ones_like(wanted))
    np.testing.assert_allclose(new[:2] + 1, wanted[:2], rtol=1e-5)
    assert np.all((new[2:] >= -0.75) & (new[2:] <= -0.5))


def test_a_covariance_stays_definite_and_a_rate_finite():
    members = {
        "z": families.MultivariateNormal(np.zeros((200, 2), np.float32), np.eye(2, dtype="f4")),
        "n": families.Poisson(np.ones(200, np.float32)),
    }
    tree = {name: member.family for name, member in members.items()}
    eta, rng = {name: member.natural for name, member in members.items()}, np.random.default_rng(0)
    grad = {name: 1e3 * rng.standard_normal(v.shape, np.float32) for name, v in eta.items()}
    new = step(optimize.natural_gradient(tree), grad, eta)
    a, b, c = np.asarray(new["z"])[:, 2:].T
    assert np.all((a < 0) & (4 * a * c > b * b))
    assert np.all(np.isfinite(np.exp(new["n"])))
    assert all(np.all(new[name] != eta[name]) for name in eta)


@pytest.mark.parametrize(
    "links",
    [
        lambda natural: [optax.clip_by_global_norm(1.0), natural],
        lambda natural: [
            natural,
            optax.clip(0.5),
            optax.trace(0.8),
            optimize.keep_in_domain(GAMMA),
        ],
    ],
    ids=["clipping first", "momentum after"],
)
def test_a_chain_stays_inside_and_converges(x64, links):
    optimizer = optax.chain(*links(optimize.natural_gradient(GAMMA, 0.5)))
    path = descend(optimizer, poisson_loss, jnp.array([1.0, -0.05]), 300)
    assert np.all((path[:, 0] > 0) & (path[:, 1] < 0))
    np.testing.assert_allclose(path[-1], [18, -5.5], rtol=1e-8)


def test_momentum_crosses_the_edge_unless_the_chain_ends_in_the_guard():
    family = user.rayleigh()
    bare = optax.chain(optimize.natural_gradient(family, 10.0), optax.trace(0.9))
    unguarded, guarded = (
        descend(optimizer, lambda eta: -eta[0], jnp.array([-1.0]), 50)[:, 0]
        for optimizer in (bare, optax.chain(bare, optimize.keep_in_domain(family)))
    )
    assert np.isnan(unguarded[-1])
    assert np.all(guarded < 0) and np.all(np.diff(guarded) > 0)


def test_the_guard_passes_a_safe_update_unchanged_and_hides_no_fault():
    guard = optimize.keep_in_domain(user.rayleigh())
    eta, wanted = jnp.array([[-1.0], [-1.0], [1.0]]), jnp.array([[0.7], [np.inf], [-0.1]])
    update, _ = jax.jit(guard.update)(wanted, optax.EmptyState(), eta)
    np.testing.assert_array_equal(update[:, 0], np.float32([0.7, np.nan, np.nan]))


def test_multi_transform_with_a_tree_of_families(x64):
    params = {"rate": jnp.array([1.0, -1.0]), "sizes": [-jnp.ones(1)] * 2, "w": jnp.ones(3)}
    natural = optimize.natural_gradient({"rate": GAMMA, "sizes": user.rayleigh()})
    labels = {"rate": "natural", "sizes": "natural", "w": "plain"}
    optimizer = optax.multi_transform({"natural": natural, "plain": optax.sgd(0.1)}, labels)
    grad = jax.tree.map(jnp.ones_like, params) | {"rate": jax.grad(poisson_loss)(params["rate"])}
    new = step(optimizer, grad, params)
    np.testing.assert_allclose(new["rate"], [18, -5.5])
    np.testing.assert_allclose(new["sizes"], -2)
    np.testing.assert_allclose(new["w"], 0.9)


def test_known_parameters_with_batch_axes():
    family = families.Binomial(total_count=np.array([4, 10]), probs=0.5).family
    optimizer = optimize.natural_gradient(family)
    new = step(optimizer, jnp.ones((2, 1)), jnp.zeros((2, 1)))
    np.testing.assert_allclose(new[:, 0], [-4 / 4, -4 / 10], rtol=1e-5)
    with pytest.raises(ValueError, match="one η for each"):
        optimizer.init(jnp.zeros(1))


def test_vmap_and_grad_in_the_learning_rate_and_eta(x64):
    def after(rate, eta):
        return step(optimize.natural_gradient(user.rayleigh(), rate), jnp.ones(1), eta)[0]

    slopes = jax.jit(jax.vmap(jax.grad(after, (0, 1)), (0, None)))
    by_rate, by_eta = slopes(jnp.array([0.1, 0.3]), jnp.array([-2.0]))  # of η − rate · η²
    np.testing.assert_allclose(by_rate, -4)
    np.testing.assert_allclose(by_eta[:, 0], [1.4, 2.2])


def test_a_bad_gradient_or_eta_spoils_its_own_member():
    optimizer = optimize.natural_gradient(GAMMA)
    grad = jnp.array([[np.nan, 0], [0, np.inf], [0.1, 0.1], [0.1, 0.1]])
    eta = jnp.array([[1.0, -1.0]] * 4)
    state = optimizer.init(eta)
    update, _ = optimizer.update(grad, state, eta)
    assert np.isnan(update[:2]).all() and np.isfinite(update[2:]).all()
    outside = eta.at[2, 1].set(1)
    update, _ = jax.jit(optimizer.update)(grad, state, outside)
    assert np.isnan(update[:3]).all() and np.isfinite(update[3]).all()
    with pytest.raises(ValueError, match="domain"):
        optimizer.update(grad, state, outside)


def test_bad_arguments_are_named():
    eta, optimizer = jnp.array([1.0, -1.0]), optimize.natural_gradient({"a": GAMMA})
    for family in (families.Gamma, families.Gamma(1.0, 1.0), None):
        with pytest.raises(TypeError, match=r"d\.family"):
            optimize.natural_gradient(family)
    for rate in (-1.0, np.nan, [1.0, 2.0]):
        with pytest.raises(ValueError, match="learning_rate"):
            optimize.natural_gradient(GAMMA, rate)
    with pytest.raises(ValueError, match=r"no entry for `params\['b'\]`"):
        optimizer.init({"a": eta, "b": eta})
    with pytest.raises(ValueError, match=r"params\['a'\].*\(\.\.\., 2\)"):
        optimizer.init({"a": jnp.ones(3)})
    for bad in ([1.0, -1.0], jnp.array([1, -1])):
        with pytest.raises(TypeError, match="floating array"):
            optimizer.init({"a": bad})
    state = optimizer.init({"a": eta})
    with pytest.raises(ValueError, match="needs η"):
        optimizer.update({"a": eta}, state)
    with pytest.raises(ValueError, match="must have its shape"):
        optimizer.update({"a": eta[None]}, state, {"a": eta})
