"""Kernels made of other kernels. Each hands whole blocks to its parts, to keep their fast paths."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, require
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.pytree import static
from expfam_jax.kernels._catalogue.dot_product import Linear
from expfam_jax.kernels._function import Holder, as_kernel, name_of
from expfam_jax.kernels._kernel import Domain, Kernel


class Constant(Kernel):
    """k(x, y) = value, which is not negative."""

    value: Any

    _domains: ClassVar = (Domain("value", zero=True),)

    def __init__(self, value: Any = 1.0) -> None:
        self._store(value=value)

    @property
    def _lean(self) -> bool:
        return True

    def _pair(self, x: Array, y: Array) -> Array:
        return self.value


class Binary(Kernel):
    """Two kernels, joined entry by entry."""

    left: Kernel
    right: Kernel

    def __init__(self, left: Any, right: Any) -> None:
        self._set(left=_operand(left), right=_operand(right))

    def _join(self, left: Array, right: Array) -> Array:
        raise NotImplementedError

    def _pair(self, x: Array, y: Array) -> Array:
        return self._join(self.left._pair(x, y), self.right._pair(x, y))

    def _block(self, x: Array, y: Array) -> Array:
        return self._join(self.left._block(x, y), self.right._block(x, y))

    def _diagonal(self, x: Array) -> Array:
        return self._join(self.left._diagonal(x), self.right._diagonal(x))

    @property
    def _lean(self) -> bool:
        return self.left._lean and self.right._lean

    @property
    def _symmetric(self) -> bool:
        return self.left._symmetric and self.right._symmetric

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        self.left._check_cast(name, points, dtype)
        self.right._check_cast(name, points, dtype)

    def _prepared(self, features: int | None, dtype: Any) -> Self:
        return self._replace(
            left=_operand(self.left)._prepared(features, dtype),
            right=_operand(self.right)._prepared(features, dtype),
        )

    def _in_domain(self) -> Array:
        return self.left._in_domain() & self.right._in_domain()


class Sum(Binary):
    """left + right."""

    def __init__(self, left: Any, right: Any) -> None:
        super().__init__(left, right)

    def _join(self, left: Array, right: Array) -> Array:
        return left + right


class Product(Binary):
    """left · right."""

    def __init__(self, left: Any, right: Any) -> None:
        super().__init__(left, right)

    def _join(self, left: Array, right: Array) -> Array:
        return left * right


class Unary(Kernel):
    """One kernel, with `_before` applied to each point and `_after` to each value."""

    kernel: Kernel

    def _before(self, point: Array) -> Array:
        return point

    def _after(self, values: Array) -> Array:
        return values

    def _pair(self, x: Array, y: Array) -> Array:
        return self._after(self.kernel._pair(self._before(x), self._before(y)))

    def _block(self, x: Array, y: Array) -> Array:
        before = jax.vmap(self._before)
        return self._after(self.kernel._block(before(x), before(y)))

    def _diagonal(self, x: Array) -> Array:
        return self._after(self.kernel._diagonal(jax.vmap(self._before)(x)))

    @property
    def _lean(self) -> bool:
        return self.kernel._lean

    @property
    def _symmetric(self) -> bool:
        return self.kernel._symmetric

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        self.kernel._check_cast(name, points, dtype)

    def _prepared(self, features: int | None, dtype: Any) -> Self:
        return self._replace(kernel=as_kernel(self.kernel)._prepared(features, dtype))

    def _in_domain(self) -> Array:
        return self.kernel._in_domain()


class Power(Unary):
    """kernel ** exponent. Only whole powers keep every kernel positive semidefinite."""

    exponent: int = static()

    def __init__(self, kernel: Any, exponent: int) -> None:
        self._set(kernel=as_kernel(kernel), exponent=as_count("exponent", exponent))

    def _after(self, values: Array) -> Array:
        return values**self.exponent


class Columns(Unary):
    """A kernel that sees only some of the features."""

    columns: tuple[int, ...] = static()

    def __init__(self, kernel: Any, columns: Any) -> None:
        if is_traced(columns):
            raise TypeError("`columns` cannot be traced. Pass Python integers.")
        indices = np.atleast_1d(columns)
        if indices.ndim > 1 or not indices.size or indices.dtype.kind not in "iu":
            raise ValueError(
                f"`columns` must be one or more integer positions, but it is {columns!r}. Use "
                "`range` in place of a slice, and `np.flatnonzero` on a mask."
            )
        self._set(kernel=as_kernel(kernel), columns=tuple(indices.tolist()))

    def _before(self, point: Array) -> Array:
        return point.reshape(-1)[np.array(self.columns, np.int32)]

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        array, columns = as_numbers(name, points), list(self.columns)
        if not is_traced(array):
            chosen = np.asarray(array).reshape(len(array), -1)[:, columns]
            self.kernel._check_cast(f"{name}[:, {columns}]", chosen, dtype)

    def _prepared(self, features: int | None, dtype: Any) -> Self:
        if features is not None:
            columns = np.array(self.columns)
            inside = (-features <= columns) & (columns < features)
            must = f"index the points' {features} features"
            require("columns", inside, must, columns, "Positions count from zero.")
        return super()._prepared(len(self.columns), dtype)


class Transformed(Unary, Holder):
    """A kernel on the images of the points."""

    def __init__(self, kernel: Any, transform: Callable[[Array], Any]) -> None:
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(
                f"The transform must be a function of one point, but it is {transform!r}."
            )
        self._set(kernel=as_kernel(kernel))
        self._hold(transform)

    def __repr__(self) -> str:
        return f"{self.kernel!r}.on_transformed({name_of(self.function)})"

    def _image(self, point: Array) -> Array:
        image = self._evaluate("transform", "number or vector", point)
        if image.ndim > 1 or not image.size:
            raise ValueError(
                f"`transform` must return a number or a vector, but returned shape {image.shape} "
                f"for a point of shape {point.shape}. Flatten it with `ravel`."
            )
        self.kernel._prepared(image.size, image.dtype)  # only now are its features known
        return image

    def _before(self, point: Array) -> Array:
        image = self._image(point)
        return nan_unless(jnp.isfinite(image).all(), image)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        if is_traced(self, as_numbers(name, points)):
            return
        images = _images(self, as_float(name, points, dtype, advice=None))
        if not is_traced(images):
            name, cure = f"transform({name})", "Keep the points within the transform's domain."
            require(name, np.isfinite(images), "be finite", images, cure)
            self.kernel._check_cast(name, images, dtype)

    def _prepared(self, features: int | None, dtype: Any) -> Self:
        return Holder._prepared(super()._prepared(None, dtype), features, dtype)


def from_features(phi: Callable[[Array], Any]) -> Kernel:
    """The kernel φ(x)ᵀφ(y), which is `Linear().on_transformed(phi)`.

    Args:
        phi: Takes one point to a number or a vector, and can be traced by JAX. If it is a pytree,
            its arrays and floats are the kernel's leaves.
    """
    return Transformed(Linear(), phi)


@jax.jit
def _images(kernel: Transformed, x: Array) -> Array:
    return jax.lax.map(kernel._image, x, batch_size=1024)


def _operand(value: Any) -> Kernel:
    if callable(value):
        return as_kernel(value)
    name = "A number joined to a kernel"
    try:
        number = as_numbers("value", value)
    except (TypeError, ValueError):
        raise TypeError(
            "A kernel can be joined to a kernel, a function of two points or a number, but not to "
            f"{type(value).__name__}."
        ) from None
    if not is_traced(number) and not number.ndim and float(number) < 0:
        raise ValueError(
            f"{name} must not be negative, but it is {value}: the result would not be positive "
            "semidefinite. If you mean that, write it as a plain function."
        )
    return Constant(value)
