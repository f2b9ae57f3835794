"""Arguments that are vectors or positive definite matrices, and the members that hold them."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, is_traced, require, require_finite
from expfam_jax._core.pytree import static
from expfam_jax._core.rounding import prefers_float64
from expfam_jax._special.functions.matrices import Definite, diagonal, is_definite, mirrors
from expfam_jax.families._base import evaluate
from expfam_jax.families._base.parameters import POSITIVE, REAL, Constraint
from expfam_jax.families._catalogue import Distribution, Shape


def _definite(a: Any) -> Any:
    if isinstance(a, jax.Array):
        return is_definite(a)
    # NumPy's factorisation could round the other way, and accept what later gives NaN.
    with jax.ensure_compile_time_eval():
        return np.asarray(is_definite(a))


def _triangular(a: Any) -> Any:
    eye, lower = np.eye(a.shape[-1], dtype=bool), np.tri(a.shape[-1], dtype=bool)
    return REAL.holds(a) & (lower | (a == 0)) & (~eye | POSITIVE.holds(a))


VECTOR = REAL._replace(ndim=1)
DEFINITE = Constraint(
    "be positive definite, beyond rounding (if it is singular, add to its diagonal)", _definite, 2
)
TRIANGULAR = Constraint("be finite and lower triangular, with a positive diagonal", _triangular, 2)


def require_square(name: str, value: Any, *, symmetric: bool = True) -> int:
    """Check what can be said of single entries, and return the number of rows."""
    a = as_numbers(name, value)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"`{name}` must have shape (..., d, d), but has shape {a.shape}.")
    if symmetric and not is_traced(a):
        host = np.asarray(a)
        require_finite(name, host)
        cure = "Its mirror image differs. If rounding is the cause, pass (m + m.mT) / 2."
        require(name, mirrors(host.astype(float)), "be symmetric", host, cure)
    return int(a.shape[-1])


def require_length(name: str, value: Any, size: int, other: str) -> None:
    shape = as_numbers(name, value).shape
    if shape[-1:] != (size,):
        raise ValueError(
            f"`{name}` must have shape (..., {size}) to match `{other}`, but has shape {shape}."
        )


def entry_errors(matrix: Array) -> Array:
    """√(sᵢᵢsⱼⱼ + sᵢⱼ²), the standard deviation of xᵢxⱼ for a centred normal x."""
    root = jnp.sqrt(diagonal(matrix))
    return jnp.hypot(root[..., :, None] * root[..., None, :], matrix)


_converted = prefers_float64(evaluate)


class MatrixMember(Distribution):
    """A member that keeps one matrix as it was given: itself, its inverse or its factor."""

    _matrix: Array
    _form: str = static()
    _forms: ClassVar[tuple[str, str, str]]

    @property
    def scale_tril(self) -> Array:
        return self._as_form(2, "_lower")

    def _assign_matrix(self, forms: tuple[Any, Any, Any], **others: Any) -> None:
        given = {name: m for name, m in zip(self._forms, forms, strict=True) if m is not None}
        if len(given) != 1:
            choices, names = ("`" + "`, `".join(group) + "`" for group in (self._forms, given))
            raise TypeError(f"Give exactly one of {choices}, not {names if given else 'none'}.")
        ((form, matrix),) = given.items()
        size = require_square(form, matrix, symmetric=form != "scale_tril")
        if "loc" in others:
            require_length("loc", others["loc"], size, form)
        arrays = self._read(others | given)
        self._set(_form=form, _matrix=arrays.pop(form), **arrays)

    def _arguments(self) -> dict[str, Array]:
        others = (name for name in self._constraints if name not in self._forms)
        return {name: getattr(self, name) for name in others} | {self._form: self._matrix}

    def _kept_form(self) -> str | None:
        return None if self._form == self._forms[0] else self._form

    def _in_form(self, form: str) -> Self:
        index = self._forms.index(form)
        matrix = self._as_form(index, ("_dense", "_dense_inverse", "_lower")[index])
        return self._replace(_form=form, _matrix=matrix)

    def _scale(self) -> Definite:
        return Definite(self._matrix, *(self._form == form for form in self._forms[1:]))

    def _as_form(self, index: int, hook: str) -> Array:
        return self._matrix if self._form == self._forms[index] else _converted(self, hook)

    def _dense(self) -> Array:
        return self._scale().dense()

    def _dense_inverse(self) -> Array:
        return self._scale().inverse().dense()

    def _lower(self) -> Array:
        return self._scale().lower()

    @property
    def event_shape(self) -> Shape:
        return self._matrix.shape[-self._event_ndim :]
