"""Whether float32 can hold a member: rounding must move it by little of its own spread.

That is a rough Fisher metric. It is written in NumPy, so that passing a member to `jit` compiles
nothing more.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from expfam_jax._core.arrays import X64_ADVICE, is_traced, require
from expfam_jax._core.casts import (
    VISIBLE,
    as_read,
    narrowed_by,
    require_resolved,
    rounding_of,
    spoil_if,
)
from expfam_jax.families._base.batching import batch_of, trailing
from expfam_jax.families._base.parameters import Constraint

Arguments = dict[str, np.ndarray]

# A member's relative spread falls as the root of these.
_SHAPES = ("concentration", "alpha", "beta", "df", "total_count")
# A class whose logit is so far below the largest has no chance worth resolving.
_NEGLIGIBLE = 100


def require_range(constraints: dict[str, Constraint], arguments: Arguments) -> None:
    """Refuse an argument that would read as infinite, or as a zero that is not allowed."""
    for name, exact in arguments.items():
        rounded = as_read(exact)
        fits = np.isfinite(rounded) | ~np.isfinite(exact)
        if not constraints[name].ndim and not rounded.all():
            holds = constraints[name].holds
            fits &= (rounded != 0) | holds(rounded) | ~holds(exact)
        require(name, fits, "fit in float32", exact, X64_ADVICE)


def checked_casts(
    given: dict[str, Any], arrays: dict[str, Any], spreads: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """The `arrays` of a constructor that cast its arguments, judged by a class's own spreads."""
    dtype = next(iter(arrays.values())).dtype
    wide = [name for name, value in given.items() if narrowed_by(name, value, dtype) is not None]
    if not wide:
        return arrays
    with np.errstate(all="ignore"):
        units = spreads(**{n: a if is_traced(a) else np.asarray(a) for n, a in arrays.items()})
    moved = {
        name: require_resolved(name, given[name], dtype, "the scale", unit, centre=name == "loc")
        for name, unit in units.items()
        if name in wide
    }
    return {name: spoil_if(moved.get(name), array) for name, array in arrays.items()}


def is_held(
    constraints: dict[str, Constraint], arguments: Arguments, spreads: Callable[..., dict[str, Any]]
) -> bool:
    with np.errstate(all="ignore"):
        moves = {name: rounding_of(v, centre=name == "loc") for name, v in arguments.items()}
        moves = {name: move for name, move in moves.items() if (move > 0).any()}
        if not moves or not _is_member(constraints, arguments):
            return True
        units = usual_spreads(constraints, arguments) | spreads(**arguments)
        return not any((move > VISIBLE * units[name]).any() for name, move in moves.items())


def usual_spreads(constraints: dict[str, Constraint], arguments: Arguments) -> dict[str, Any]:
    """Most arguments matter by their ratio, and the more so the sharper the member is."""
    sharpness: Any = np.ones(())
    for name in arguments.keys() & _SHAPES:
        total = arguments[name].sum(axis=-1) if constraints[name].ndim else arguments[name]
        sharpness = np.maximum(sharpness, np.sqrt(total))

    def unit(name: str, value: np.ndarray) -> np.ndarray:
        if name in ("logits", "unary", "pairwise") and constraints[name].ndim:
            return np.where(value > value.max(axis=-1, keepdims=True) - _NEGLIGIBLE, 1, np.inf)
        if name in ("logits", "fields", "couplings"):
            return np.maximum(abs(value), 1)
        if name == "probs" and not constraints[name].ndim:
            return np.minimum(value, 1 - value)
        return _matrix_unit(name, value) if constraints[name].ndim == 2 else abs(value)

    return {n: unit(n, v) / trailing(sharpness, v.ndim) for n, v in arguments.items()}


def conditional_deviations(name: str, matrix: np.ndarray) -> np.ndarray:
    """Of each coordinate of a normal given the others, from any of its three matrices."""
    if name == "precision_matrix":
        return np.diagonal(matrix, axis1=-2, axis2=-1) ** -0.5
    covariance = matrix @ matrix.mT if name == "scale_tril" else matrix
    sizes, correlations = _standardised(covariance)
    values, vectors = np.linalg.eigh(correlations)
    return sizes / np.sqrt((vectors**2 / np.maximum(values, 1e-32)[..., None, :]).sum(axis=-1))


def _matrix_unit(name: str, matrix: np.ndarray) -> np.ndarray:
    """An entry's error counts against the thinnest direction."""
    factor = name == "scale_tril"
    sizes, correlations = _standardised(matrix @ matrix.mT if factor else matrix)
    least = np.maximum(np.linalg.eigvalsh(correlations)[..., :1, None], 0)
    return sizes[..., None] * (np.sqrt(least) if factor else least * sizes[..., None, :])


def _standardised(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1))
    return sizes, np.nan_to_num(matrix / sizes[..., None] / sizes[..., None, :], posinf=0, neginf=0)


def _is_member(constraints: dict[str, Constraint], arguments: Arguments) -> bool:
    """A tree map may have put anything in the leaves, such as their sums."""
    if any(value.ndim < constraints[name].ndim for name, value in arguments.items()):
        return False
    batches = sorted((batch_of(v, constraints[n].ndim) for n, v in arguments.items()), key=len)
    return all(batch[: len(batches[0])] == batches[0] for batch in batches)
