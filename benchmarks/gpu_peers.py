"""What people write for a GPU, once for PyTorch, CuPy and plain JAX, whose arrays are shared."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Library(NamedTuple):
    name: str
    xp: Any
    wait: Callable[[], Any]
    release: Callable[[], Any]

    def bind(self, fn: Callable[..., Any], *arrays: jax.Array, whole: bool = True) -> Any:
        """`fn(xp, *arrays)`, run to its end. JAX compiles it if it has no loop of its own."""
        if self.xp is jnp and whole:
            compiled = jax.jit(lambda *arrays: fn(jnp, *arrays))
            return lambda: compiled(*arrays)
        ours = arrays if self.xp is jnp else [self.xp.from_dlpack(array) for array in arrays]

        def run() -> Any:
            result = fn(self.xp, *ours)
            self.wait()
            return result

        return run


def libraries() -> Iterator[Library]:
    """Those that are installed."""
    yield Library("plain JAX", jnp, lambda: None, lambda: None)
    with contextlib.suppress(ImportError):
        torch = importlib.import_module("torch")
        yield Library("PyTorch", torch, torch.cuda.synchronize, torch.cuda.empty_cache)
    with contextlib.suppress(ImportError):
        cupy = importlib.import_module("cupy")
        pool = cupy.get_default_memory_pool()
        yield Library("CuPy", cupy, cupy.cuda.Device().synchronize, pool.free_all_blocks)


def dual_pass(xp: Any, x: Any, base: Any, theta: Any) -> Any:
    scores = x @ theta + base
    weights = xp.exp(scores - scores.max())
    return weights @ x / weights.sum()


def _maxent_step(xp: Any, z: Any, multipliers: Any) -> tuple[Any, Any, Any]:
    scores = z @ multipliers
    weights = xp.exp(scores - scores.max())
    weights = weights / weights.sum()
    grad = weights @ z
    hessian = (z * weights[:, None]).T @ z - grad[:, None] * grad
    return multipliers - xp.linalg.solve(hessian, grad), abs(grad).max(), weights


def _logistic_step(xp: Any, x: Any, y: Any, coefficients: Any) -> tuple[Any, Any]:
    chance = 1 / (1 + xp.exp(-(x @ coefficients)))
    step = xp.linalg.solve((x * (chance * (1 - chance))[:, None]).T @ x, (chance - y) @ x)
    return coefficients - step, abs(step).max()


_COMPILED = {fn: jax.jit(fn, static_argnums=0) for fn in (_maxent_step, _logistic_step)}


def maxent_newton(xp: Any, x: Any, targets: Any) -> Any:
    """Full Newton steps, with no line search and no whitening: the quickest way when it works."""
    step = _COMPILED[_maxent_step] if xp is jnp else _maxent_step
    z, multipliers = x - targets, 0 * targets
    for _ in range(50):
        multipliers, error, weights = step(xp, z, multipliers)
        if error < 1e-8:
            break
    return weights


def logistic_newton(xp: Any, x: Any, y: Any) -> Any:
    step = _COMPILED[_logistic_step] if xp is jnp else _logistic_step
    coefficients = 0 * x[0]
    for _ in range(50):
        coefficients, change = step(xp, x, y, coefficients)
        if change < 1e-4:  # the error is about its square
            break
    return coefficients


def rbf(xp: Any, x: Any, y: Any) -> Any:
    """By the product form, at lengthscale 1."""
    return xp.exp(x @ y.T - (x * x).sum(1)[:, None] / 2 - (y * y).sum(1) / 2)


def rbf_matvec(xp: Any, x: Any, v: Any) -> Any:
    if xp is jnp and x.shape[1] <= 8:  # XLA fuses all of this into one loop
        squared = sum((column[:, None] - column) ** 2 for column in x.T)
        return jnp.sum(jnp.exp(-squared / 2) * v, axis=1)
    return xp.concatenate([rbf(xp, x[i : i + 5000], x) @ v for i in range(0, len(x), 5000)])


def gpytorch_rbf(torch: Any, x: Any, v: Any = None) -> Any:
    kernel = importlib.import_module("gpytorch").kernels.RBFKernel().cuda()
    kernel.lengthscale = 1.0
    with torch.no_grad():
        if v is None:
            return kernel(x).to_dense()
        return torch.cat([kernel(block, x).to_dense() @ v for block in x.split(5000)])


def gamma_draws(xp: Any, concentration: Any) -> Any:
    if xp is jnp:
        return jax.random.gamma(jax.random.key(0), concentration)
    if xp.__name__ == "cupy":
        return xp.random.standard_gamma(concentration, dtype=concentration.dtype)
    return xp.distributions.Gamma(concentration, 1.0, validate_args=False).sample()


def gamma_log_prob(xp: Any, concentration: Any, x: Any) -> Any:
    if xp.__name__ == "torch":
        return xp.distributions.Gamma(concentration, 1.0, validate_args=False).log_prob(x)
    special = jax.scipy.special if xp is jnp else importlib.import_module("cupyx.scipy.special")
    return (concentration - 1) * xp.log(x) - x - special.gammaln(concentration)
