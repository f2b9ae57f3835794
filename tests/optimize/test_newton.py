import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize as scipy_minimize
from scipy.special import expit

from expfam_jax import Status, optimize
from expfam_jax.optimize._drivers import Eager, Traced
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._loop import Guess, minimize
from expfam_jax.optimize._objective import Evaluation, by_autodiff
from expfam_jax.optimize._stopping import Stopping

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)) * [1, 10, 0.1]
Y = RNG.random(200) < expit(X @ [1, -0.2, 5])


class Logistic:
    """In NumPy, with a count of what it was asked for."""

    def __init__(self):
        self.points, self.hessians = [], 0

    def value_and_grad(self, beta):
        scores = X @ beta
        return np.mean(np.logaddexp(0, scores) - Y * scores), (expit(scores) - Y) @ X / len(X)

    def hessian(self, beta):
        p = expit(X @ beta)
        return X.T * (p * (1 - p)) @ X / len(X)

    def evaluate(self, beta, hessian):
        self.points.append(tuple(beta))
        self.hessians += hessian
        return Evaluation(*self.value_and_grad(beta), self.hessian(beta) if hessian else None)

    def minimize(self, start, **options):
        return minimize(Eager(), self.evaluate, start, Stopping(), **options)


def loss(beta):
    scores = X @ beta
    return jnp.mean(jnp.logaddexp(0, scores) - Y * scores)


@pytest.fixture(scope="module")
def optimum():
    fn = Logistic()
    options = {"jac": True, "hess": fn.hessian, "method": "trust-exact", "tol": 1e-12}
    return scipy_minimize(fn.value_and_grad, np.zeros(3), **options).x


@pytest.mark.quick
def test_newton_is_an_ordinary_optax_optimiser_over_pytrees(optimum, x64):
    optimizer = optax.chain(optimize.newton(), optax.identity())

    def objective(params):
        return loss(jnp.append(params["first"], params["last"]))

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(objective)(params)
        updates, state = optimizer.update(grad, state, params, value=value, value_fn=objective)
        return optax.apply_updates(params, updates), state

    params = {"first": jnp.zeros(2), "last": jnp.zeros(())}
    state = optimizer.init(params)
    for _ in range(10):
        params, state = step(params, state)
    np.testing.assert_allclose(np.append(params["first"], params["last"]), optimum, rtol=1e-7)


@pytest.mark.quick
@pytest.mark.parametrize("far", [0.0, 3.0])
def test_both_drivers_take_the_same_steps(far, optimum, x64):
    """From far away the unit step fails, and the line search is needed."""
    objective, start = Logistic(), np.full(3, far)
    host = objective.minimize(start)
    device = jax.jit(lambda x: minimize(Traced(), by_autodiff(loss), x, Stopping()))(start)
    assert host.status == device.status == Status.OK
    assert host.steps == device.steps
    np.testing.assert_allclose(host.x, device.x, rtol=1e-10)
    np.testing.assert_allclose(host.x, optimum, rtol=1e-7)
    assert len(set(objective.points)) == len(objective.points), "a point was evaluated twice"


def test_the_step_is_an_optax_transformation_that_calls_no_objective(optimum, x64):
    objective, optimizer, beta, refused = Logistic(), optimize.newton(), np.full(3, 3.0), 0
    state, update = optimizer.init(beta), jax.jit(optimizer.update)
    for _ in range(25):
        value, grad, hessian, _ = objective.evaluate(np.asarray(beta), True)
        updates, state = update(grad, state, beta, value=value, hessian=hessian)
        beta, refused = optax.apply_updates(beta, updates), refused + (not state.accepted)
    np.testing.assert_allclose(beta, optimum, rtol=1e-7)
    assert refused, "from so far away it must backtrack"


@pytest.mark.parametrize("far", [1e3, np.nan])
def test_a_poor_guess_is_given_up(far, optimum):
    guess = Guess(np.full(3, far), np.eye(3), np.True_)
    plain, guessed = (Logistic().minimize(np.zeros(3), reuse=0.5, guess=g) for g in (None, guess))
    np.testing.assert_allclose(guessed.x, optimum, rtol=1e-7)
    assert guessed.steps == plain.steps


def test_reuse_trades_hessians_for_steps(optimum):
    exact, recycled = Logistic(), Logistic()
    exact.minimize(np.zeros(3))
    result = recycled.minimize(np.zeros(3), reuse=0.7)
    np.testing.assert_allclose(result.x, optimum, rtol=1e-7)
    assert recycled.hessians < exact.hessians / 2


def test_the_line_search_keeps_inside_a_domain_over_many_scales(x64):
    means = jnp.array([1e-8, 1.0, 1e8, 1e20])

    def rate(mean):
        evaluate = by_autodiff(lambda x: x[0] * mean - jnp.log(x[0]))
        return minimize(Traced(), evaluate, jnp.ones(1), Stopping())

    result = jax.jit(jax.vmap(rate))(means)
    np.testing.assert_array_equal(result.status, Status.OK)
    np.testing.assert_allclose(result.x[:, 0], 1 / means, rtol=1e-8)


@pytest.mark.parametrize("k", [5, 70])
def test_inverse_factor_of_a_badly_scaled_singular_matrix(k, x64):
    rows = np.random.default_rng(k).normal(size=(k - 2, k))
    unit = np.logspace(-8, 8, k)
    matrix = rows.T @ rows * np.outer(unit, unit)
    factor = np.asarray(jax.jit(inverse_factor)(matrix))
    rhs = matrix @ (1 / unit)
    np.testing.assert_allclose(matrix @ factor @ (rhs @ factor) / unit, rhs / unit, atol=1e-9)


def test_reuse_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="`reuse` must be"):
        optimize.newton(reuse=1.0)


def test_inverse_factor_survives_a_diagonal_entry_lost_in_rounding(x64):
    assert np.isfinite(inverse_factor(np.array([[1, -7e-10], [-7e-10, 3e-73]]))).all()


@pytest.mark.parametrize("chained", [False, True])
def test_further_keywords_reach_the_function(chained, x64):
    optimizer = optimize.newton()
    optimizer = optax.chain(optimizer, optax.scale(0.9)) if chained else optimizer

    def fn(x, c):
        return jnp.sum(jnp.exp(x) - c * x)

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(fn)(x, 3.0)
        if not chained:
            value, grad = optax.value_and_grad_from_state(fn)(x, c=3.0, state=state)
        given = {"value": value, "grad": grad, "value_fn": fn, "c": 3.0}
        updates, state = optimizer.update(grad, state, x, **given)
        return x + updates, state

    x = jnp.array([-1.0, 2.0])
    state = optimizer.init(x)
    for _ in range(15):
        x, state = step(x, state)
    np.testing.assert_allclose(x, np.log(3), rtol=1e-9)


def test_the_state_serves_value_and_grad_from_state_over_pytrees(x64):
    optimizer, params = optimize.newton(), {"a": jnp.zeros(2), "b": jnp.zeros(())}

    def fn(params):
        return loss(jnp.append(params["a"], params["b"]))

    state = optimizer.init(params)
    for _ in range(2):
        value, grad = optax.value_and_grad_from_state(fn)(params, state=state)
        np.testing.assert_allclose(value, fn(params))
        np.testing.assert_allclose(grad["a"], jax.grad(fn)(params)["a"])
        updates, state = optimizer.update(grad, state, params, value=value, value_fn=fn)
        params = optax.apply_updates(params, updates)
