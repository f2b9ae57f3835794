"""The Fisher kernel, whose features are a member's whitened scores."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, dot, is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import PrecisionWarning, RoundedError, nan_unless, warn
from expfam_jax._special.functions.matrices import cholesky, invert_lower
from expfam_jax.families._base.introspection import accepts
from expfam_jax.families._catalogue.diagonal_normal import _Independent
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.normal import Normal
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.kernels._catalogue.dot_product import Linear
from expfam_jax.kernels._kernel import Unary

# For these, x − loc gives the same kernel, without the cancellation in x² − E[x²].
_NORMALS = Normal, MultivariateNormal, _Independent
# The relative errors of the features at which to warn, and to refuse.
_WARN_ERROR, _MAX_ERROR = 1e-3, 0.1


class Fisher(Unary):
    """k(x, y) = (φ(x) − μ)ᵀ F⁻¹ (φ(y) − μ), where μ and F are the mean and covariance of φ.

    It is the linear kernel on k features, so a Gram matrix is one matrix product. A point that is
    a matrix is given flattened.

    Args:
        member: One member of any family, such as that fitted to the data. Its arguments are the
            kernel's leaves.

    Raises:
        ValueError: On use, if a point is outside the support or F is singular within rounding.
            Traced, these give NaN.
    """

    member: Distribution
    # These follow from the member, and are made afresh for each use.
    _mean: Any
    _whitener: Any

    def __init__(self, member: Distribution) -> None:
        _require_one(member)
        self._set(kernel=Linear(), member=member, _mean=None, _whitener=None)

    def __repr__(self) -> str:
        return f"Fisher({self.member!r})"

    def _before(self, point: Array) -> Array:
        family, point = self.member._own_family(), point.reshape(self._event(point.size))
        moved = point - self.member.loc if isinstance(self.member, _NORMALS) else point
        score = family._phi(moved, point.dtype) - self._mean
        return nan_unless(family._in_support(point, point.dtype), dot(self._whitener, score))

    def _event(self, features: int) -> Shape:
        """The shape of the family's point that a row stands for."""
        family = self.member._own_family()
        event, phi = family._event_shape, family._functions["statistic"]
        if event is None:
            shapes: list[Shape] = [(), (1,)] if features == 1 else [(features,)]
            event = next(
                (s for s in shapes if accepts(phi, family._size, s, family._dtype())), None
            )
        if event is None or math.prod(event) != features:
            shape = "" if event is None else f", of shape {event}"
            raise ValueError(
                f"Each row must be one point of {family}{shape}, but the rows have {features} "
                "features. Give one point per row, flattened if it is a matrix."
            )
        return event

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        _require_one(self.member)
        self._event(math.prod(shape))
        member, mean, whitener, error = _whiten(self.member, np.dtype(dtype))
        if not is_traced(error):
            cure = "Centre and rescale the data, drop redundant statistics, or use float64."
            must = f"have a Fisher matrix that can be inverted in {np.dtype(dtype)}"
            if dtype == np.float32 and not has_x64() and not float(error) <= _WARN_ERROR:
                raise RoundedError(f"`member` must {must}. Rescale, or turn on jax_enable_x64.")
            if not float(error) < _MAX_ERROR:
                raise ValueError(f"`member` must {must}, but {self.member!r} does not. {cure}")
            if float(error) > _WARN_ERROR:
                lost = f"In {np.dtype(dtype)} the Fisher kernel may be off by {float(error):.1%}."
                warn(f"{lost} {cure}", PrecisionWarning)
        else:
            whitener = nan_unless(error <= _WARN_ERROR, whitener)  # it cannot be warned of
        return self._replace(member=member, _mean=mean, _whitener=whitener)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        if not is_traced(as_numbers(name, points)):
            x = as_float(name, points, dtype, advice=None)
            cure = "Drop such points, or choose another family."
            require(name, _supported(self, x), "lie in the family's support", x, cure)
            self.member._check_cast(name, points, dtype)

    def _in_domain(self) -> Array:
        return self.member._valid()


def _require_one(member: Any) -> None:
    require_member("member", member)
    if member.batch_shape:
        raise ValueError(
            f"`member` must be one member, but has batch shape {member.batch_shape}. Index it, or "
            "add the kernels of several."
        )


@compiled(static_argnums=1)
def _whiten(member: Distribution, dtype: np.dtype) -> tuple[Distribution, Array, Array, Array]:
    """The member in `dtype`, μ, a W with WᵀW = F⁻¹, and the relative error of W(φ − μ)."""
    centred = member = member._cast(dtype)
    if isinstance(member, _NORMALS):
        centred = member._replace(loc=jnp.zeros_like(member.loc))
    family, eta = centred._own_family(), centred._natural()
    mean, fisher = jax.grad(family._a)(eta), jax.hessian(family._a)(eta)
    whitener = invert_lower(cholesky(fisher))
    # One rounding of each entry of F, and one of μ and η.
    spread = jnp.sum(whitener**2 * jnp.diagonal(fisher))
    offset = jnp.max(dot(abs(whitener), abs(mean)) + dot(abs(dot(whitener, fisher)), abs(eta)))
    error = nan_unless(member._valid(), jnp.finfo(dtype).eps * (spread + offset))
    error = jax.lax.stop_gradient(error)
    return member, mean, nan_unless(error < _MAX_ERROR, whitener), error


@compiled
def _supported(kernel: Fisher, x: Array) -> Array:
    family, x = kernel.member._own_family(), x.reshape(len(x), *kernel._event(x.size // len(x)))
    return jax.vmap(lambda point: family._in_support(point, x.dtype))(x)
