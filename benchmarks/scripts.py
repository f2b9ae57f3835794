"""Whole scripts, each a new process that imports, reads its data from a file, fits and answers.

Every script has run before on this machine, with 2% fewer rows. That run is its "very first",
for which we had no stored program. Both sides have their default options, in float64. A peer whose
defaults give fewer digits than ours is also timed with a tolerance that gives as many.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import maxent_peers
from benchmarks.processes import run_python
from benchmarks.race import Entry, Race

Data = tuple[np.ndarray, np.ndarray]
_ROUNDS = 7


class Script(NamedTuple):
    """Each side's code finds `x` and `y`, and sets `answer`. The two must agree `within` this."""

    title: str
    shape: tuple[int, int]
    data: Callable[[np.random.Generator, int, int], Data]
    ours: str
    peer: str
    theirs: str
    within: float
    target: float
    precise: str = ""
    """Where the peer's defaults stop well short of ours, the options with which it does not."""


def _labelled(rng: np.random.Generator, n: int, k: int) -> Data:
    x = rng.standard_normal((n, k))
    return x, 1.0 * (rng.logistic(size=n) < x @ rng.standard_normal(k) / k**0.5)


def _tilted(rng: np.random.Generator, n: int, k: int) -> Data:
    """The targets lie a twentieth of a standard deviation from the means."""
    return rng.standard_normal((n, k)), 0.05 * rng.choice([-1.0, 1.0], k)


def _clusters(rng: np.random.Generator, n: int, k: int) -> Data:
    centres, labels = 2 * rng.standard_normal((5, k)), rng.integers(5, size=n)
    return centres[labels] + rng.standard_normal((n, k)), labels


def _surface(rng: np.random.Generator, n: int, k: int) -> Data:
    x = rng.uniform(-3, 3, (n, k))
    return x, np.sin(x[:, 0]) * np.cos(x[:, 1] / 2) + 0.1 * rng.standard_normal(n)


def _curved(rng: np.random.Generator, n: int, k: int) -> Data:
    x = rng.standard_normal((n, k))
    return x, 1 * (x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + rng.normal(0, 0.5, n) > 0)


_X64 = "import jax; jax.config.update('jax_enable_x64', True)\n"
_GLM = """
from expfam_jax import models
fit = models.glm("bernoulli", x, y)
answer = np.append(fit.coefficients, {})
"""
SCRIPTS = [
    Script(
        "Logistic GLM with errors", (5000, 10), _labelled, _GLM.format("fit.standard_errors"),
        "statsmodels", """
import statsmodels.api as sm
fit = sm.Logit(y, sm.add_constant(x)).fit(disp=0)
answer = np.append(fit.params[1:], fit.bse[1:])
""", 1e-6, 1.5,
    ),
    Script(
        "Logistic GLM", (1_000_000, 50), _labelled, _GLM.format("[]"),
        "scikit-learn", """
from sklearn.linear_model import LogisticRegression
answer = LogisticRegression(alpha=0, **options).fit(x, y).coef_
""", 2e-3, 1.2, "tol=1e-7",
    ),
    Script(
        "calibrate, a mild tilt", (1_000_000, 50), _tilted, """
from expfam_jax import maxent
answer = maxent.calibrate(x, y).weights[:100] * len(x)
""", "NumPy Newton", maxent_peers.NUMPY_NEWTON + """
answer = numpy_newton(x, y)[:100] * len(x)
""", 1e-6, 0.6,
    ),
    Script(
        "Mixture of 5 normals", (100_000, 5), _clusters, _X64 + """
from expfam_jax import families, models
fit = models.mixture(families.MultivariateNormal, x, 5, key=jax.random.key(0))
answer = float(fit.log_likelihood) / len(x)
""", "scikit-learn", """
from sklearn.mixture import GaussianMixture
answer = GaussianMixture(5, random_state=0, **options).fit(x).lower_bound_
""", 2e-3, 1.0, "tol=1e-10, max_iter=1000",
    ),
    Script(
        "Gaussian process", (500, 2), _surface, """
from expfam_jax import kernels, models
answer = models.gaussian_process(kernels.RBF(), x, y).predict(x[:100] + 0.1)
""", "scikit-learn", """
from sklearn.gaussian_process import GaussianProcessRegressor, kernels as k
fit = GaussianProcessRegressor(k.ConstantKernel() * k.RBF() + k.WhiteKernel(), normalize_y=True)
answer = fit.fit(x, y).predict(x[:100] + 0.1)
""", 1e-2, 1.0,
    ),
    Script(
        "SVM", (10_000, 10), _curved, _X64 + """
from expfam_jax import kernels, models
answer = models.svm(kernels.RBF(5**0.5), x, y).decision_function(x[:100] + 0.1)
""", "scikit-learn", """
from sklearn.svm import SVC
answer = SVC(gamma=0.1).fit(x, y).decision_function(x[:100] + 0.1)
""", 1e-2, 1.5,
    ),
]  # fmt: skip
_FRAME = """
import numpy as np
x, y = (np.load({folder!r} + "/" + name) for name in ("x.npy", "y.npy"))
options = dict({options})
{code}
print(np.ravel(answer).tolist())
"""


def races(scale: float) -> Iterator[Race]:
    for script in SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            yield _race(script, max(int(script.shape[0] * scale), 200), Path(folder), scale == 1)


def _race(script: Script, rows: int, folder: Path, whole: bool) -> Race:
    sides = {"expfam_jax": (script.ours, ""), script.peer: (script.theirs, "")}
    if script.precise:
        sides[f"{script.peer}, as precise"] = script.theirs, script.precise
    codes = [_FRAME.format(folder=str(folder), code=c, options=o) for c, o in sides.values()]
    x, y = script.data(np.random.default_rng(0), rows, script.shape[1])

    def save(count: int) -> None:
        np.save(folder / "x.npy", x[:count])
        np.save(folder / "y.npy", y[:count] if len(y) == rows else y)

    save(rows * 49 // 50)
    for code in codes:  # this writes the modules' bytecode, as installing them does
        run_python(code, "off")
    cache = str(folder / "programs")
    very_first = [run_python(code, cache).seconds for code in codes]
    save(rows)
    title, entries, reference = f"{script.title}, {rows:,} × {script.shape[1]}", [], None
    for name, code, cold in zip(sides, codes, very_first, strict=True):
        runs = [run_python(code, cache) for _ in range(_ROUNDS)]
        times, answer = [run.seconds for run in runs], np.array(json.loads(runs[0].output))
        reference = answer if reference is None else reference
        entry = Entry(name, not entries, times[0], times[1:], rival=name == script.peer)
        entry.error, entry.very_first = float(abs(answer - reference).max()), cold
        entry.system = min(runs, key=lambda run: run.seconds).system
        if not entry.error <= script.within:
            raise SystemExit(f"{title}: the answer of {name} differs by {entry.error:.1e}")
        entries.append(entry)
    return Race(title, entries, script.target if whole else None)
