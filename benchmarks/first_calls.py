"""Each public fit's first call in a new process, beside its steady call.

The machine has run the same script before, with 2% fewer rows. A first call's time includes
whatever it imports, but not `import expfam_jax`.
"""

import json
import tempfile
from collections.abc import Iterator

from benchmarks.processes import run_python
from benchmarks.race import Entry, Race

# The most that a first call may take beyond a steady one, in seconds.
ALLOWED = 0.2

SETUP = """
import jax, numpy as np
from expfam_jax import families, kernels, maxent, models

rng, key, k = np.random.default_rng(0), jax.random.key(0), kernels.RBF(2.0)
x, positive = rng.normal(size=(n, 4)), rng.gamma(3.0, size=n)
y = np.sin(x[:, 0]) + x[:, 1] / 2 + 0.3 * rng.normal(size=n)
labels, counts, spins = (y > 0).astype(int), rng.poisson(np.exp(y / 2)), np.sign(x + y[:, None])
regimes = rng.normal(size=n) + 4 * (np.arange(n) // 50 % 2)
table = {"a": x[:, 0], "b": x[:, 1], "y": y, "treated": (x[:, 2] > x[:, 0] / 3).astype(int),
         "region": rng.choice(["N", "S", "W"], n), "sex": rng.choice(["f", "m"], n)}
margins = {"region": {"N": 0.3, "S": 0.3, "W": 0.4}, "sex": {"f": 0.52, "m": 0.48}}
"""
# By title, the rows and the call.
JOBS = {
    "Normal.fit": (1000, "families.Normal.fit(y)"),
    "Gamma.fit": (100_000, "families.Gamma.fit(positive)"),
    "Gamma.fit_with_errors": (1000, "families.Gamma.fit_with_errors(positive)"),
    "MultivariateNormal.fit": (1000, "families.MultivariateNormal.fit(x)"),
    "A censored fit": (1000, "families.Gamma.fit(positive, right_censored=x[:, 3] > 1)"),
    "A conjugate update": (
        1000,
        "families.Conjugate(families.Poisson, families.Gamma(1.0, 1.0)).posterior(counts)",
    ),
    "log_prob": (1000, "families.Gamma(2.0, 3.0).log_prob(positive)"),
    "quantile": (1000, "families.Gamma(2.0, 3.0).quantile(1 / (1 + positive))"),
    "solve": (1000, "maxent.solve(x, np.full(4, 0.1))"),
    "calibrate": (1000, "maxent.calibrate(x, np.full(4, 0.1))"),
    "Raking, and a mean": (2000, "maxent.calibrate(table, margins).mean('y')"),
    "balance, and an effect": (
        2000,
        "maxent.balance(table, treatment='treated', covariates=['a', 'b', 'sex']).effect('y')",
    ),
    "balance_dose": (2000, "maxent.balance_dose(table, treatment='y', covariates=['sex'])"),
    "density": (
        1000,
        "maxent.density(2, [positive.mean(), (positive**2).mean()], support=(0, np.inf))",
    ),
    "network": (1000, "maxent.network(counts + 1)"),
    "glm": (1000, "models.glm('poisson', x, counts)"),
    "glm_path": (1000, "models.glm_path('bernoulli', x, labels, alphas=10)"),
    "mixture": (1000, "models.mixture(families.Normal, regimes, 2, key=key).predict(regimes)"),
    "hmm": (1000, "models.hmm(families.Normal, regimes, 2, key=key).predict(regimes)"),
    "crf": (1000, "models.crf(x, labels).predict(x)"),
    "ising": (1000, "models.ising(spins)"),
    "potts": (1000, "models.potts(np.digitize(x + y[:, None], [-0.5, 0.5]))"),
    "gram": (1000, "kernels.gram(k, x)"),
    "matvec": (5000, "kernels.matvec(k, x, y)"),
    "nystrom": (2000, "kernels.nystrom(k, x, key, rank=64).transform(x)"),
    "gaussian_process": (100, "models.gaussian_process(k, x, y).variance(x)"),
    "kernel_ridge": (1000, "models.kernel_ridge(k, x, y).predict(x)"),
    "kernel_ridge by conjugate gradients": (5000, "models.kernel_ridge(k, x, y).predict(x)"),
    "kernel_pca": (500, "models.kernel_pca(k, x, components=2).transform(x)"),
    "kernel_pca by Lanczos": (2000, "models.kernel_pca(k, x, components=2).transform(x)"),
    "svm": (1000, "models.svm(k, x, labels).predict(x)"),
    "svr": (1000, "models.svr(k, x, y).predict(x)"),
    "perceptron": (500, "models.perceptron(kernels.RBF(0.5), x, labels).predict(x)"),
    "kernel_family": (1000, "models.kernel_family(k, y, key=key)"),
    "mmd": (500, "models.mmd(k, x, x[::2] + 0.1, key=key)"),
    "hsic": (500, "models.hsic(k, x, y, key=key)"),
}
_TIMING = """
import json, time
times = []
for _ in range(3):
    start = time.perf_counter()
    jax.block_until_ready({call})
    times.append(time.perf_counter() - start)
print(json.dumps(times))
"""


def races(scale: float) -> Iterator[Race]:
    for title, (rows, call) in JOBS.items():
        script = SETUP + _TIMING.format(call=call)
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (
                json.loads(run_python(f"n = {n}\n{script}", cache).output)
                for n in (rows * 49 // 50, rows, rows, rows)
            )
        first, steady = min(times[0] for times in warm), min(min(times) for times in warm)
        entry = Entry("expfam_jax", True, first, [steady], very_first=cold[0])
        outcome = "met" if first - steady <= ALLOWED else "MISSED"
        note = f"the first call takes {first - steady:.2f} s more; target {ALLOWED} s: {outcome}"
        yield Race(f"{title}, {rows:,} rows", [entry], None, [note])
