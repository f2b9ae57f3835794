"""Ridge regression and Gaussian processes on many rows, against scikit-learn, GPJax and GPyTorch.

The data are Friedman's first function of five of eight uniform columns, with standard normal noise.
"""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from benchmarks.race import Entry, Race, in_fresh_process, peak_memory, race
from expfam_jax import kernels, models

LENGTHSCALE, ALPHA, KEY = 1.0, 0.01, 0


def races(scale: float) -> Iterator[Race]:
    yield _ridge(int(100_000 * scale), int(3000 * scale**0.5))
    yield _bound(int(100_000 * scale), int(500 * scale**0.5))
    yield _default(int(50_000 * scale))
    yield in_fresh_process(_mapped, int(10_000_000 * scale), 500)


def friedman(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 8))
    a, b, c, d, e = x.T[:5]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e - 14.4
    return x, y + rng.standard_normal(rows)


def _test_error(predict: Callable[[np.ndarray], Any]) -> float:
    x, y = friedman(5000, 1)
    return float(np.sqrt(np.mean((predict(x) - y) ** 2)))


def _fit_ridge(x: np.ndarray, y: np.ndarray, centres: int) -> float:
    k, key = kernels.RBF(LENGTHSCALE), jax.random.key(KEY)
    return _test_error(models.kernel_ridge(k, x, y, alpha=ALPHA, inducing=centres, key=key).predict)


def _ridge(rows: int, centres: int) -> Race:
    x, y = friedman(rows)

    def theirs() -> float:
        features = Nystroem(gamma=0.5 / LENGTHSCALE**2, n_components=centres, random_state=KEY)
        model = make_pipeline(features, Ridge(ALPHA, fit_intercept=False, copy_X=False))
        return _test_error(model.fit(x, y).predict)

    def judge(error: float, ours: float) -> tuple[float, str]:
        if ours > 1.002 * error:
            raise SystemExit(f"Ridge: our test error is {ours:.4f}, and theirs {error:.4f}")
        return error, ""

    ours = {"models.kernel_ridge": lambda: _fit_ridge(x, y, centres)}
    title = f"Kernel ridge: {rows:,} rows of 8 columns, {centres:,} centres"
    return race(
        title, ours, {"scikit-learn's Nystroem and Ridge": theirs}, judge, target=3, rounds=1
    )


def _bound(rows: int, centres: int) -> Race:
    """The gradient is in the lengthscales, the amplitude, the noise and the centres."""
    x, y = friedman(rows)
    start = np.full(8, LENGTHSCALE), 25.0, 1.0, x[:centres]

    def bound(given: Any, x: Any, y: Any) -> Any:
        lengthscales, amplitude, noise, z = given
        k, options = amplitude * kernels.RBF(lengthscales), {"mean": 0.0, "optimize": False}
        return models.gaussian_process(
            k, x, y, noise=noise, inducing=z, **options
        ).log_marginal_likelihood

    ours, data = jax.jit(jax.value_and_grad(bound)), jax.device_put((x, y))

    def judge(answer: Any, reference: Any) -> tuple[float, str]:
        error = abs(float(answer[0]) / float(reference[0]) - 1)
        return error, "" if error < 1e-4 else "has another bound"

    peers = {"GPJax": _gpjax(x, y, *start), "GPyTorch": _gpytorch(x, y, *start)}
    title = f"A sparse Gaussian process's bound and gradient: {rows:,} × 8, {centres:,} centres"
    ours_call = {"models.gaussian_process": lambda: ours(start, *data)}
    return race(title, ours_call, peers, judge, target=2, rounds=2)


def _gpjax(x: Any, y: Any, lengthscales: Any, amplitude: float, noise: float, z: Any) -> Callable:
    import equinox
    import gpjax
    import paramax

    kernel = gpjax.kernels.RBF(lengthscale=jax.device_put(lengthscales), variance=amplitude)
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)
    model = prior * gpjax.likelihoods.Gaussian(obs_stddev=noise)
    family = gpjax.variational_families.CollapsedVariationalGaussian(model, jax.device_put(z))
    data = gpjax.Dataset(*jax.device_put((x, y[:, None])))

    @equinox.filter_jit
    @equinox.filter_value_and_grad
    def run(family: Any, data: Any) -> Any:
        return gpjax.objectives.collapsed_elbo(paramax.unwrap(family), data)

    return lambda: run(family, data)


def _gpytorch(
    x: Any, y: Any, lengthscales: Any, amplitude: float, noise: float, z: Any
) -> Callable:
    import gpytorch
    import torch

    x, y, z = map(torch.tensor, (x, y, z))
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    base = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=8)).double()
    base.base_kernel.lengthscale, base.outputscale = torch.tensor(lengthscales), amplitude
    likelihood.noise = noise**2

    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, likelihood)
            self.kernel = gpytorch.kernels.InducingPointKernel(base, z, likelihood)

        def forward(self, points: Any) -> Any:
            zero = torch.zeros(len(points), dtype=points.dtype)
            return gpytorch.distributions.MultivariateNormal(zero, self.kernel(points))

    model = Model().double()
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def run() -> Any:
        model.zero_grad()
        value = len(y) * objective(model(x), y)
        value.backward()
        return value.item(), None

    return run


def _default(rows: int) -> Race:
    """One call, with its compiling."""
    (x, y), start = friedman(rows), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        g = models.gaussian_process(kernels.RBF(), x, y)
    entry = Entry("models.gaussian_process", True, time.perf_counter() - start)
    entry.error = _test_error(g.predict)
    note = f"solver {g.solver}, error {g.error:.2g}, noise {g.noise:.3f}; target 120 s"
    return Race(f"A default Gaussian process: {rows:,} rows of 8 columns", [entry], None, [note])


def _mapped(rows: int, centres: int) -> Race:
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "x.npy"
        x = np.lib.format.open_memmap(file, "w+", float, (rows, 8))
        y, step = np.empty(rows), 100_000
        for first in range(0, rows, step):
            x[first : first + step], y[first : first + step] = friedman(
                min(step, rows - first), first + 2
            )
        start = time.perf_counter()
        error = _fit_ridge(x, y, centres)
        entry = Entry("models.kernel_ridge", True, time.perf_counter() - start, error=error)
    title = f"Kernel ridge from a mapped file: {rows:,} × 8, {centres:,} centres, peak memory"
    return Race(f"{title} {(peak_memory() - x.nbytes) / 1e6:,.0f} MB", [entry], None)
