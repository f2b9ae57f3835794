"""Jobs that fill a GPU, against the peers that run there, with the share of its limits reached."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from benchmarks import gpu_peers as peers
from benchmarks.limits import Work
from benchmarks.race import Race, race
from expfam_jax import families, kernels, maxent, models
from expfam_jax._rows.losses import sums_of
from expfam_jax._rows.resident import Resident
from expfam_jax.maxent._dual.links import Link

_HEAD = 32
# One read for each of the four steps that Newton's method needs here, and one to end on.
_NEWTON_PASSES = 5


def races(scale: float) -> Iterator[Race]:
    for double, job, rows, option in JOBS:
        yield run(double, job, int(rows * scale), option)


def run(double: bool, job: Callable[[int, Any], Race], rows: int, option: Any) -> Race:
    # By default JAX multiplies float32 with ten bits, which would fail every judge.
    with jax.enable_x64(double), jax.default_matmul_precision("highest"):
        result = job(rows, option)
    for library in peers.libraries():
        library.release()
    return result


def _race(
    title: str,
    ours: Callable[[], Any],
    theirs: dict[str, Callable[[], Any]],
    error: Callable[[np.ndarray, np.ndarray], float],
    bound: float,
    *,
    moved: float = 0,
    flops: float = 0,
    head: int = _HEAD,
) -> Race:
    def fetch(answer: Any) -> np.ndarray:
        part = answer[:head]
        return np.asarray(
            part.cpu() if hasattr(part, "cpu") else getattr(part, "get", lambda: part)()
        )

    def judge(answer: Any, first: Any) -> tuple[float, str]:
        found = float(error(fetch(answer), fetch(first)))
        return found, "" if found <= bound else "is inexact"

    work = Work(moved, flops, jnp.result_type(float))
    return race(title, {"expfam_jax": ours}, theirs, judge, rounds=4, pause=0, work=work)


def _each(fn: Callable[..., Any], *arrays: jax.Array, whole: bool = True) -> dict[str, Any]:
    return {library.name: library.bind(fn, *arrays, whole=whole) for library in peers.libraries()}


def _with_gpytorch(*arrays: jax.Array) -> dict[str, Any]:
    torch = next((library for library in peers.libraries() if library.name == "PyTorch"), None)
    return {} if torch is None else {"GPyTorch": torch.bind(peers.gpytorch_rbf, *arrays)}


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape)


def _relative(answer: np.ndarray, exact: np.ndarray) -> float:
    return abs(answer - exact).max() / abs(exact).max()


def _dual_pass(n: int, k: int) -> Race:
    x, base = _normal(n, k), _normal(n) / 4
    theta = jnp.full(k, k**-0.5, x.dtype)

    @jax.jit
    def ours(x: jax.Array, base: jax.Array, theta: jax.Array) -> jax.Array:
        return sums_of(Resident(x), Link(), (base, 0 * base), (0 * theta[0], theta))[0].grad[1]

    return _race(
        f"One pass of the dual, {n:,} × {k}, {x.dtype}",
        lambda: ours(x, base, theta),
        _each(peers.dual_pass, x, base, theta),
        _relative,
        1e-4 if x.dtype == np.float32 else 1e-11,
        moved=x.nbytes + base.nbytes,
    )


def _points(n: int, d: int) -> tuple[jax.Array, np.ndarray]:
    """Points, and the first rows of their exact matrix."""
    x = _normal(n, d) * (2 / d) ** 0.5
    return x, np.exp(-cdist(x[:_HEAD], x, "sqeuclidean") / 2)


def _matvec(n: int, d: int) -> Race:
    (x, exact), v, kernel = _points(n, d), _normal(n), kernels.RBF()
    return _race(
        f"RBF matvec, {n:,} × {d}, float32",
        lambda: kernels.matvec(kernel, x, v),
        _each(peers.rbf_matvec, x, v) | _with_gpytorch(x, v),
        lambda answer, _: _relative(answer, exact @ np.asarray(v)),
        1e-5,
        flops=n * n * (3 * d + 3),
    )


def _gram(n: int, d: int) -> Race:
    (x, exact), kernel = _points(n, d), kernels.RBF()
    return _race(
        f"RBF Gram matrix, {n:,} × {d}, float32",
        lambda: kernels.gram(kernel, x),
        _each(peers.rbf, x, x) | _with_gpytorch(x),
        lambda answer, _: _relative(answer, exact),
        1e-5,
        moved=4 * n * n,
    )


def _gamma(n: int, draws: bool) -> Race:
    a, key, head = jnp.exp(_normal(n) / 2), jax.random.key(0), 100_000
    member, shapes = families.Gamma(a, 1.0), np.asarray(a[:head], float)
    if draws:
        return _race(
            f"Gamma draws, {n:,}, float32",
            lambda: member.sample(key),
            _each(peers.gamma_draws, a),
            lambda answer, _: stats.kstest(stats.gamma.cdf(answer, shapes), "uniform").statistic,
            0.01,
            moved=8 * n,
            head=head,
        )
    x = a[::-1]
    exact = stats.gamma.logpdf(np.asarray(x[:head], float), shapes)
    return _race(
        f"Gamma log_prob, {n:,}, float32",
        functools.partial(jax.jit(lambda a, x: families.Gamma(a, 1.0).log_prob(x)), a, x),
        _each(peers.gamma_log_prob, a, x),
        lambda answer, _: _relative(answer, exact),
        1e-5,
        moved=12 * n,
        head=head,
    )


def _solve(n: int, k: int) -> Race:
    x, targets = _normal(n, k), jnp.full(k, k**-0.5)
    return _race(
        f"Maximum entropy, {n:,} × {k}, float64",
        lambda: maxent.solve(x, targets).weights,
        _each(peers.maxent_newton, x, targets, whole=False),
        _relative,
        1e-6,
        moved=_NEWTON_PASSES * x.nbytes,
    )


def _glm(n: int, k: int) -> Race:
    x = _normal(n, k)
    y = 1.0 * jax.random.bernoulli(jax.random.key(9), jax.nn.sigmoid(x.sum(axis=1) * k**-0.5))
    return _race(
        f"Logistic regression, {n:,} × {k}, float64",
        lambda: models.glm("bernoulli", x, y, intercept=False).coefficients,
        _each(peers.logistic_newton, x, y, whole=False),
        _relative,
        1e-6,
        moved=_NEWTON_PASSES * x.nbytes,
    )


# Whether in float64, the job, its rows, and its columns or option.
JOBS: list[tuple[bool, Callable[[int, Any], Race], int, Any]] = [
    (False, _dual_pass, 20_000_000, 50),
    (False, _dual_pass, 5_000_000, 200),
    (True, _dual_pass, 10_000_000, 50),
    (False, _matvec, 100_000, 3),
    (False, _matvec, 100_000, 32),
    (False, _gram, 40_000, 3),
    (False, _gram, 40_000, 64),
    (False, _gamma, 100_000_000, True),
    (False, _gamma, 200_000_000, False),
    (True, _solve, 10_000_000, 50),
    (True, _glm, 10_000_000, 50),
]
