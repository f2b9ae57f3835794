"""EM steps of a normal mixture with full covariances, against scikit-learn's GaussianMixture.

Both take the same steps from the same start. The times are of whole calls, input checks included.
"""

import warnings
from collections.abc import Iterator

import numpy as np
from sklearn.mixture import GaussianMixture

from benchmarks.limits import Work
from benchmarks.race import Race, race
from expfam_jax import families, models

COLUMNS, COMPONENTS, STEPS = 10, 10, 3

Answer = tuple[np.ndarray, np.ndarray, np.ndarray]


def races(scale: float) -> Iterator[Race]:
    rows, rng = int(1_000_000 * scale), np.random.default_rng(0)
    centres = rng.normal(size=(COMPONENTS, COLUMNS))
    labels, x = rng.integers(COMPONENTS, size=rows), rng.normal(size=(rows, COLUMNS))
    for k, centre in enumerate(centres):
        shear = np.eye(COLUMNS) + 0.2 * rng.normal(size=(COLUMNS, COLUMNS))
        x[labels == k] = centre + x[labels == k] @ shear
    start = centres + 0.5 * rng.normal(size=centres.shape)
    for dtype, allowed in ((np.float64, 1e-9), (np.float32, 1e-3)):
        yield _race(x.astype(dtype), start.astype(dtype), allowed)


def _race(x: np.ndarray, means: np.ndarray, allowed: float) -> Race:
    identities = np.tile(np.eye(COLUMNS, dtype=x.dtype), (COMPONENTS, 1, 1))

    def ours() -> Answer:
        init = families.MultivariateNormal(means, identities)
        fit = models.mixture(
            families.MultivariateNormal, x, COMPONENTS, init=init, tolerance=0, max_steps=STEPS
        )
        return fit.weights, fit.components.loc, fit.components.covariance_matrix

    def theirs() -> Answer:
        fit = GaussianMixture(
            COMPONENTS,
            tol=0,
            reg_covar=0,
            max_iter=STEPS,
            init_params="random_from_data",  # the cheapest, and the given start replaces it
            weights_init=np.full(COMPONENTS, 1 / COMPONENTS),
            means_init=means,
            precisions_init=identities,
        ).fit(x)
        return fit.weights_, fit.means_, fit.covariances_

    def judge(answer: Answer, reference: Answer) -> tuple[float, str]:
        error = max(float(abs(a - b).max()) for a, b in zip(answer, reference, strict=True))
        if not error <= allowed:
            raise SystemExit(f"Mixture in {x.dtype}: the parameters differ by {error:.1e}")
        return error, ""

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*did not converge")
        return race(
            f"Normal mixture, {x.dtype}: {STEPS} EM steps, {len(x):,} × {COLUMNS}, "
            f"{COMPONENTS} components",
            {"models.mixture": ours},
            {"scikit-learn": theirs},
            judge,
            target=10,
            rounds=3,
            # For each row and component, a triangular and a symmetric product.
            work=Work(STEPS * x.nbytes, STEPS * 2 * x.size * COLUMNS * COMPONENTS, x.dtype),
        )
