"""A search for points on which a function fails to be a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import warn
from expfam_jax._core.pytree import Pytree, static
from expfam_jax.kernels._kernel import Kernel, as_kernel, checked_block

# A fault must pass this share of the largest entry: far above float64's rounding, since a user's
# formula may cancel digits.
_MARGIN = 1e-6
_SET_SIZE = 32


class Counterexample(Pytree):
    """Points whose Gram matrix K is not symmetric and positive semidefinite.

    Attributes:
        reason: "indefinite" or "asymmetric".
        points: The offending points, as rows.
        matrix: K, in float64.
        min_eigenvalue: The least eigenvalue of (K + Kᵀ) / 2.
        witness: Its unit eigenvector v. If K is indefinite, vᵀKv < 0.
    """

    reason: str = static()
    points: np.ndarray
    matrix: np.ndarray
    min_eigenvalue: float
    witness: np.ndarray


def find_counterexample(
    k: Callable[[jax.Array, jax.Array], Any],
    features: int | None,
    *,
    bounds: tuple[Any, Any] = (-np.inf, np.inf),
    trials: int = 256,
    seed: int = 0,
) -> Counterexample | None:
    """Look for points that prove that `k` is not a positive semidefinite kernel.

    It tries clouds, lines, lattices and spheres at scales from 1e-3 to 1e3, in float64 whatever
    `jax_enable_x64` says, and thins the worst set. None means that nothing was found, and is no
    proof. Sets on which `k` is not finite are left out, with a warning.

    Args:
        k: A kernel, or any function of two points.
        features: The length of a point, or None for points that are numbers.
        bounds: The least and greatest coordinate, each a number or one per feature.
        trials: The number of sets, each of 32 points.
        seed: The same seed gives the same sets.

    Raises:
        ValueError: An argument is outside its domain, or `k` is finite on no set.
    """
    kernel, trials = as_kernel(k), as_count("trials", trials)
    if is_traced(kernel):
        raise TypeError("`k` cannot be traced here. Search outside `jit`, `vmap` and `grad`.")
    d = 1 if features is None else as_count("features", features)
    rng, (low, high) = np.random.default_rng(seed), _limits(bounds, d)
    sets = _folded(np.stack([_draw(rng, trial, d) for trial in range(trials)]), low, high)
    sets = sets[..., 0] if features is None else sets
    with jax.enable_x64(True):
        matrices = np.asarray(_matrices(kernel._prepared(sets.shape[2:], np.float64), sets))
    finite = np.isfinite(matrices).all(axis=(1, 2))
    if not finite.all():
        message = (
            f"`k` is not finite on {np.count_nonzero(~finite)} of the {trials} sets of points, "
            "which were left out. Give its domain as `bounds`."
        )
        if not finite.any():
            raise ValueError(message)
        warn(message)
    sets, matrices = sets[finite], matrices[finite]
    largest = abs(matrices).max(axis=(1, 2), keepdims=True)
    scaled = matrices / np.maximum(largest, 1e-250)  # below which entries may have been flushed
    for reason, fault in (("asymmetric", _asymmetry), ("indefinite", _negativity)):
        worst = np.argmax(faults := fault(scaled))
        if faults[worst] > _MARGIN:
            kept = _thinned(scaled[worst], fault, max(_MARGIN, faults[worst] / 32))
            matrix = matrices[worst][np.ix_(kept, kept)]
            values, vectors = np.linalg.eigh(matrix / 2 + matrix.T / 2)
            return Counterexample(
                reason, sets[worst, kept], matrix, float(values[0]), vectors[:, 0]
            )
    return None


@compiled
def _matrices(kernel: Kernel, sets: Any) -> jax.Array:
    return jax.lax.map(lambda x: checked_block(kernel, x, x), sets)


def _asymmetry(matrices: np.ndarray) -> np.ndarray:
    return abs(matrices - matrices.swapaxes(-1, -2)).max(axis=(-1, -2))


def _negativity(matrices: np.ndarray) -> np.ndarray:
    return -np.linalg.eigvalsh(matrices)[..., 0]


def _thinned(matrix: np.ndarray, fault: Callable[..., np.ndarray], floor: float) -> np.ndarray:
    """Drop the point that matters least, for as long as the fault stays above `floor`."""
    kept = np.arange(len(matrix))
    while len(kept) > 1:
        options = np.stack([np.delete(kept, i) for i in range(len(kept))])
        faults = fault(matrix[options[:, :, None], options[:, None]])
        if faults.max() <= floor:
            break
        kept = options[faults.argmax()]
    return kept


def _draw(rng: np.random.Generator, trial: int, d: int) -> np.ndarray:
    points = rng.standard_normal((_SET_SIZE, d))
    match trial % 5:
        case 1:
            points = np.linspace(-2, 2, _SET_SIZE)[:, None] * points[0] + points[1]
        case 2:  # a lattice in up to three directions
            axes = rng.permutation(d)[: rng.integers(2, 4)]
            side = int(np.ceil(_SET_SIZE ** (1 / len(axes))))
            points = np.zeros_like(points)
            points[:, axes] = np.arange(_SET_SIZE)[:, None] // side ** np.arange(len(axes)) % side
        case 3:
            points /= np.linalg.norm(points, axis=1, keepdims=True)
        case 4:
            points = abs(points) * 10 ** rng.uniform(-1, 1, (_SET_SIZE, 1))
    # Half of the sets are near the unit scale, where most functions have their shape.
    scale = 10 ** (rng.uniform(-1, 1) * (3 if trial % 2 else 1))
    return scale * points


def _limits(bounds: Any, d: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (np.broadcast_to(as_numbers("bounds", b), d).astype(float) for b in bounds)
        if (low < high).all():
            return low, high
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "`bounds` must be (low, high) with low < high, each a number or one per feature, but it "
        f"is {bounds!r}."
    )


def _folded(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Reflect points into the box, and round them to float32 where that keeps them inside."""
    with np.errstate(invalid="ignore", over="ignore"):
        width = high - low
        inside = np.select(
            [np.isfinite(width), np.isfinite(low), np.isfinite(high)],
            [high - width * abs(points % 2 - 1), low + abs(points), high - abs(points)],
            points,
        )
        rounded = inside.astype(np.float32)
    return np.where((low < rounded) & (rounded < high), rounded, np.clip(inside, low, high))
