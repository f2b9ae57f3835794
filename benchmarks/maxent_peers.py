"""The solvers that people write for themselves, each written with care.

All start from uniform weights and stop when every moment is within `TOLERANCE` standard deviations
of its target.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import minimize

TOLERANCE = 1e-9


def standardised(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    z = x - targets
    z /= np.sqrt(np.einsum("ij,ij->j", z, z) / len(z) - z.mean(axis=0) ** 2)
    return z


def _softmax(scores: np.ndarray) -> tuple[float, np.ndarray]:
    peak = scores.max()
    weights = np.exp(scores - peak)
    mass = weights.sum()
    return peak + np.log(mass), weights / mass


def numpy_newton(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Backtracking Newton, with a symmetric product for the Hessian and one reused buffer."""
    z = standardised(x, targets)
    scores, root = np.zeros(len(z)), np.empty_like(z)
    value, weights = _softmax(scores)
    for _ in range(200):
        grad = weights @ z
        if np.abs(grad).max() <= TOLERANCE:
            break
        np.multiply(z, np.sqrt(weights)[:, None], out=root)
        direction = -np.linalg.solve(root.T @ root - np.outer(grad, grad), grad)
        change, step = z @ direction, 1.0
        while True:
            trial, weights = _softmax(scores + step * change)
            if trial <= value + 1e-4 * step * (grad @ direction) + 1e-14 or step < 1e-10:
                break
            step /= 2
        scores, value = scores + step * change, trial
    return weights


NUMPY_NEWTON = f"TOLERANCE = {TOLERANCE}\n" + "".join(
    map(inspect.getsource, (standardised, _softmax, numpy_newton))
)
"""As a script's text, which imports nothing but NumPy."""


def scipy_lbfgsb(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    z = standardised(x, targets)

    def dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        value, weights = _softmax(z @ multipliers)
        return value, weights @ z

    options = {"gtol": TOLERANCE, "ftol": 0, "maxiter": 5000, "maxcor": 30}
    fit = minimize(dual, np.zeros(z.shape[1]), jac=True, method="L-BFGS-B", options=options)
    return _softmax(z @ fit.x)[1]


@jax.jit
def optax_lbfgs(x: jax.Array, targets: jax.Array) -> jax.Array:
    z = (x - targets) / x.std(axis=0)
    optimizer = optax.lbfgs(memory_size=30)

    def dual(multipliers: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(z @ multipliers)

    def step(carry: tuple) -> tuple:
        multipliers, state = carry
        value, grad = optax.value_and_grad_from_state(dual)(multipliers, state=state)
        updates, state = optimizer.update(
            grad, state, multipliers, value=value, grad=grad, value_fn=dual
        )
        return multipliers + updates, state

    def unmet(carry: tuple) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 5000) & (jnp.abs(grad).max() > TOLERANCE))

    start = jnp.zeros_like(targets)
    multipliers, _ = jax.lax.while_loop(unmet, step, (start, optimizer.init(start)))
    return jax.nn.softmax(z @ multipliers)


def proportional_fitting(codes: list[np.ndarray], shares: list[np.ndarray]) -> np.ndarray:
    """Sweep in place until every margin is met, judged on the sums that the sweep needs anyway."""
    weights, factor = np.full(len(codes[0]), 1 / len(codes[0])), np.empty(len(codes[0]))
    met = 0
    for _ in range(10_000):
        for code, share in zip(codes, shares, strict=True):
            sums = np.bincount(code, weights)
            close = np.max(np.abs(sums - share) / np.sqrt(share - share**2)) <= TOLERANCE
            met = met + 1 if close else 0
            if met == len(codes):
                return weights
            if not close:
                weights *= (share / sums).take(code, out=factor, mode="wrap")
    return weights
