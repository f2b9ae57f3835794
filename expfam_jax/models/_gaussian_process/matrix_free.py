"""The same without the Gram matrix: conjugate gradients, and random probes for the determinant."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless
from expfam_jax._core.padding import padded
from expfam_jax._special import HALF_LOG_TWO_PI
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._gaussian_process.exact import Posterior
from expfam_jax.models._ridge import cg
from expfam_jax.models._ridge.system import System

PROBES = 30
_TOLERANCE, _MOST_STEPS = 1e-6, 1000


class Operator:
    """K + noise² I, with its Nyström preconditioner M. Its methods take and give no padding."""

    def __init__(self, kernel: Kernel, x: Array, noise: Any) -> None:
        self.count, ones = len(x), np.ones(len(x), x.dtype)
        self.system = System(kernel, x, ones, ones, np.asarray(noise) ** 2).padded()  # type: ignore[arg-type]
        self.preconditioner = cg.precondition(self.system, len(x), cg.default_rank(len(x)))

    def padded(self, columns: Any) -> Any:
        return padded(columns, len(self.system.x), 0)

    def solve(self, columns: Any, on_step: Callable[..., Any] | None = None) -> np.ndarray:
        given = self.system, self.preconditioner, self.padded(columns), _TOLERANCE, _MOST_STEPS
        solved, (status, steps) = cg.solve(cg.InPlace(), *given, on_step)
        if int(status) != Status.OK:
            raise ConvergenceError(
                f"Conjugate gradients stopped after {steps} steps ({Status(int(status)).name}). "
                'Raise `noise`, test the kernel with `check_psd`, or pass solver="cholesky".',
                status=status,
                steps=steps,
            )
        return np.asarray(solved)[: self.count]

    def explain(self, new: Any, fn: Callable[..., Array]) -> Array:
        """`fn` of the kernel, the new points, their covariances with the old, and those solved."""
        kernel, x = self.system[:2]
        cross = np.asarray(_gram(kernel, x, new))[: self.count]
        return compiled(fn)(kernel, new, self.padded(cross), self.padded(self.solve(cross)))

    def condition(self, y: Any, mean: Any) -> tuple[Posterior, np.ndarray, np.ndarray]:
        """Also K⁻¹z and M⁻¹z for probes z with the covariance M, whose product estimates K⁻¹."""
        y, (factor, values, _, shift) = np.asarray(y), map(np.asarray, self.preconditioner)
        factor = factor[: cg.default_rank(len(y)), : len(y)]
        # A fixed seed, so that a call always gives the same answer.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(y) + len(factor), PROBES))
        probes = np.sqrt(shift) * signs[: len(y)] + factor.T @ signs[len(y) :]
        centre, history = y.mean() if mean is None else float(mean), []
        columns = np.column_stack([y - centre, np.ones_like(y), probes])
        solved = self.solve(columns, lambda old, new: history.append((new.length, old.product)))
        own, ones = solved[:, :2].T
        moved = own.sum() / ones.sum() if mean is None else 0
        smoothed = np.asarray(_smooth(self.preconditioner, self.padded(probes)))[: len(y)] / shift
        coefficients = own - moved * ones
        lengths, products = np.array(history)[..., 2:].transpose(1, 2, 0)
        logs = np.array([*map(_mean_log, lengths, products)]) - np.log(shift)
        samples = np.sum(probes * smoothed, axis=0) * logs
        log_det = np.log1p(values / shift).sum() + len(y) * np.log(shift) + samples.mean()
        value = -((y - centre - moved) @ coefficients + log_det) / 2 - len(y) * HALF_LOG_TWO_PI
        error = samples.std(ddof=1) / (2 * PROBES**0.5)
        figures: Any = centre + moved, coefficients, value, error
        found = *map(np.asarray, figures), None, None, np.asarray(_TOLERANCE * y.std())
        return Posterior._make(found), solved[:, 2:], smoothed


_smooth = compiled(cg._Preconditioner.__call__)


def explain(kernel: Kernel, x: Array, noise: Any, new: Array, fn: Callable[..., Array]) -> Array:
    """`Operator.explain` under a transform."""
    cross = _gram(kernel, x, new)
    return fn(kernel, new, cross, solve_traced(kernel, x, noise, cross, np.ones(len(x), bool)))


def solve_traced(kernel: Kernel, x: Array, noise: Any, columns: Array, used: Any) -> Array:
    """`Operator.solve` within a program, for the `used` points. It is NaN if that fails."""
    system = System(kernel, x, columns, used.astype(x.dtype), noise**2)
    found, status, *_ = cg.by_traced_cg(system, cg.default_rank(len(x)), _TOLERANCE, _MOST_STEPS)
    return nan_unless(status == Status.OK, found)


def scoring_step(unpack: Any, u: Array, x: Array, y: Array, mean: Any) -> tuple[np.ndarray, float]:
    """A step up the likelihood by the average information, and its length in standard errors."""
    kernel, noise = unpack(u)
    operator = Operator(kernel, x, noise)
    posterior, solved, smoothed = operator.condition(y, mean)
    vectors = map(operator.padded, (posterior.coefficients, solved, smoothed))
    images, grad = map(np.asarray, _derivatives(unpack, u, operator.system.x, *vectors))
    information = images[: len(y)].T @ operator.solve(images[: len(y)]) / 2
    # The ridge holds directions that the data leave open, such as two factors of one amplitude.
    step = np.linalg.solve(information + np.eye(len(u)), grad)
    return step / max(abs(step).max(), 1), float(step @ grad) ** 0.5


@compiled
def _derivatives(
    unpack: Any, u: Array, x: Array, own: Array, solved: Array, smoothed: Array
) -> Any:
    def times(u: Array, v: Array) -> Array:
        kernel, noise = unpack(u)
        return _matvec(kernel, x, v, None) + noise**2 * v

    images = jax.lax.map(
        lambda t: jax.jvp(lambda u: times(u, own), (u,), (t,))[1], jnp.eye(len(u))
    ).T
    trace = jax.grad(lambda u: jnp.sum(solved * times(u, smoothed)))(u) / PROBES
    return images, (dot(own, images) - trace) / 2


def _mean_log(lengths: np.ndarray, products: np.ndarray) -> float:
    """Gauss's rule for the logarithm of the operator, from the Lanczos matrix that CG implies."""
    used = lengths > 0
    lengths, ratios = lengths[used], products[used][1:] / products[used][:-1]
    diagonal = 1 / lengths + np.append(0, ratios / lengths[:-1])
    values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(ratios**0.5 / lengths[:-1], -1))
    return float(vectors[0] ** 2 @ np.log(values))
