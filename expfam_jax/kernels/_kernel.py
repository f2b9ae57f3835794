"""What a kernel is, and the kernels that its operators and methods make of others."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_staging, is_traced, require
from expfam_jax._core.casts import narrowed_by, require_spread
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.labels import (
    Labels,
    by_name,
    common_labels,
    labels_of,
)
from expfam_jax._core.names import stored_as
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.kernels._function import Holder
from expfam_jax.kernels._members import read_member_pair
from expfam_jax.kernels._points import Domain, as_point_pair, finite_rows


class Kernel(Pytree):
    """The type of every kernel. To make your own, use `from_function` or `from_features`.

    `+` and `*` join a kernel to another, to a plain function of two points, or to a number that
    is not negative, which becomes a trainable `Constant`. `**` raises it to a whole power.
    """

    # A subclass defines `_pair` and lists its `_domains`. It may replace `_block` with a faster
    # form, for which `_pair` stays the definition.
    _domains: ClassVar[tuple[Domain, ...]] = ()
    _lean: ClassVar[Any] = False
    """Whether the memory that `_block` needs does not grow with the features."""
    _symmetric: ClassVar[Any] = True
    """Whether k(x, y) = k(y, x) is known, so that half of a Gram matrix will do."""
    __array_ufunc__: ClassVar = None  # so that NumPy leaves `array * kernel` to the kernel

    @computes_as_given
    def __call__(self, x: Any, y: Any) -> Array:
        """Score two points, each a number or a vector of features, or a member of a family.

        Raises:
            ValueError: The shapes differ, a coordinate is not finite, or a hyperparameter is
                outside its domain. A bad value that is traced gives NaN instead.
        """
        kernel, x, y = read_member_pair(self, x, y)
        y = by_name("y", y, labels_of(x))
        kernel._check_labels(labels_of(x) or labels_of(y))
        given, (x, y) = {"x": x, "y": y}, as_point_pair(x, y)
        kernel = kernel._prepared(x.shape, x.dtype)
        for name, point in given.items():
            if not is_traced(point):
                kernel._check_cast(name, np.asarray(point)[None], x.dtype)
        if (
            not is_traced(given)
            and narrowed_by("x", pair := np.array([*given.values()]), x.dtype) is not None
        ):
            kernel._check_cast("x", pair, x.dtype)  # two points have a spread
        return _score(kernel, x, y)

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, other)

    def __radd__(self, other: Any) -> "Kernel":
        # The zero that `sum` starts from must not become a leaf, which training would push below 0.
        return self if type(other) is int and other == 0 else Sum(other, self)

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, other)

    def __rmul__(self, other: Any) -> "Kernel":
        return Product(other, self)

    def __pow__(self, exponent: int) -> "Kernel":
        return Power(self, exponent)

    def on_columns(self, columns: Any) -> "Kernel":
        """The kernel k(x[columns], y[columns]), for one index or a sequence of them."""
        return Columns(self, columns)

    def on_transformed(self, transform: Callable[[Array], Any]) -> "Kernel":
        """The kernel k(transform(x), transform(y)).

        Args:
            transform: Takes one point to a number or a vector, and can be traced by JAX. If it is
                a pytree, its arrays and floats are leaves of the new kernel.
        """
        return Transformed(self, transform)

    def _pair(self, x: Array, y: Array) -> Array:
        """k(x, y), unchecked, for two points of shape () or (d,)."""
        raise NotImplementedError("To make a kernel of your own, use `kernels.from_function`.")

    def _block(self, x: Array, y: Array) -> Array:
        """k(x[i], y[j]) for every i and j."""
        return jax.vmap(jax.vmap(self._pair, (None, 0)), (0, None))(x, y)

    def _diagonal(self, x: Array) -> Array:
        """k(x[i], x[i]) for every i."""
        return jax.vmap(self._pair)(x, x)

    def _map_terms(self, fn: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Apply `fn` to each kernel in a sum, product or power, except the constants."""
        return fn(self)

    def _store(self, **hyperparameters: Any) -> None:
        """Check and set the hyperparameters; for constructors."""
        if labels := common_labels(*((n, labels_of(v)) for n, v in hyperparameters.items())):
            self._set(_labels=labels)
        for domain in self._domains:
            value = as_numbers(domain.name, hyperparameters[domain.name])
            domain.check(value, np.float64)
            if isinstance(value, Array):
                value = as_float(domain.name, value, advice=None)
            else:
                # A float64 copy: a kernel built with x64 off may be used with it on.
                value = value.astype(np.float64)
            self._set(**{domain.name: value})

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        """Refuse points outside this kernel's domain, and a cast to `dtype` that moves them."""

    def _check_labels(self, columns: Labels) -> None:
        """Refuse points whose columns are not those that the hyperparameters name."""
        common_labels((type(self).__name__, self._labels), ("x", columns))

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        """This kernel in the points' dtype, checked again since an optimiser skips `__init__`."""
        cast = {}
        for domain in self._domains:
            value = getattr(self, domain.name)
            domain.check(value, dtype, math.prod(shape))
            cast[domain.name] = as_float(domain.name, value, dtype, advice=None)
        return self._replace(**cast)

    def _in_domain(self) -> Array:
        """The traced counterpart of the checks in `_prepared`."""
        ok = jnp.asarray(True)
        for domain in self._domains:
            value = getattr(self, domain.name)
            ok &= domain.contains(value, value.dtype).all()
        return ok


class Function(Kernel, Holder):
    """Any callable of two points."""

    _symmetric: ClassVar = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._hold(function)

    def __repr__(self) -> str:
        return f"from_function({self._name})"

    def _pair(self, x: Array, y: Array) -> Array:
        return self._evaluate("k", x, y)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        _require_fine(self, name, points, dtype)

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        traced, result = self._traced("k", [shape, shape], dtype)
        if result:
            raise ValueError(
                f"`k` must return a scalar, but returned shape {result} for two points "
                f"of shape {shape}. Reduce over the features, for example with `jnp.sum`."
            )
        return traced


def from_function(k: Callable[[Array, Array], Any]) -> Kernel:
    """Make a `Kernel` of a function of two points, so that it has the operators and methods.

    Args:
        k: Returns a real scalar, and can be traced by JAX. If it is a pytree, such as a
            `jax.tree_util.Partial`, its arrays and floats are the kernel's leaves.
    """
    return as_kernel(k)


def as_kernel(k: Any) -> Kernel:
    if isinstance(k, Kernel):
        return k
    if isinstance(k, type):
        raise TypeError(f"`k` is the class {k.__name__}. Pass an instance: `{k.__name__}()`.")
    if not callable(k):
        raise TypeError(
            f"`k` must be a kernel or a function of two points, but it is {type(k).__name__}. "
            "Pass, for example, `RBF(1.0)`."
        )
    return Function(k)


class Constant(Kernel):
    """k(x, y) = value, which is not negative."""

    value: Any

    _domains: ClassVar = (Domain("value", zero=True),)
    _lean: ClassVar = True

    def __init__(self, value: Any = 1.0) -> None:
        self._store(value=value)

    def _pair(self, x: Array, y: Array) -> Array:
        return self.value

    def _map_terms(self, fn: Callable[[Kernel], Kernel]) -> Kernel:
        return self


class Composite(Kernel):
    """Made of other kernels, to which it hands whole blocks, to keep their fast paths."""

    def _parts(self) -> tuple[Kernel, ...]:
        raise NotImplementedError

    @property
    def _lean(self) -> bool:
        return all(part._lean for part in self._parts())

    @property
    def _symmetric(self) -> bool:
        return all(part._symmetric for part in self._parts())

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        for part in self._parts():
            part._check_cast(name, points, dtype)

    def _check_labels(self, columns: Labels) -> None:
        super()._check_labels(columns)
        for part in self._parts():
            if isinstance(part, Kernel):
                part._check_labels(columns)

    def _in_domain(self) -> Array:
        return functools.reduce(operator.and_, (part._in_domain() for part in self._parts()))


class Binary(Composite):
    """Two kernels, joined entry by entry."""

    left: Kernel
    right: Kernel

    _join: ClassVar[Any]

    def _parts(self) -> tuple[Kernel, ...]:
        return self.left, self.right

    def _pair(self, x: Array, y: Array) -> Array:
        return self._join(self.left._pair(x, y), self.right._pair(x, y))

    def _block(self, x: Array, y: Array) -> Array:
        return self._join(self.left._block(x, y), self.right._block(x, y))

    def _diagonal(self, x: Array) -> Array:
        return self._join(self.left._diagonal(x), self.right._diagonal(x))

    def _map_terms(self, fn: Callable[[Kernel], Kernel]) -> Kernel:
        return self._replace(left=self.left._map_terms(fn), right=self.right._map_terms(fn))

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        left, right = (_operand(part)._prepared(shape, dtype) for part in self._parts())
        return self._replace(left=left, right=right)


class Sum(Binary):
    """left + right."""

    _join: ClassVar = operator.add

    def __init__(self, left: Any, right: Any) -> None:
        self._set(left=_operand(left), right=_operand(right))


@stored_as("ProductKernel")
class Product(Binary):
    """left · right."""

    _join: ClassVar = operator.mul

    def __init__(self, left: Any, right: Any) -> None:
        self._set(left=_operand(left), right=_operand(right))


class Unary(Composite):
    """One kernel, with `_before` applied to each point and `_after` to each value."""

    kernel: Kernel

    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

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

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        return self._replace(kernel=as_kernel(self.kernel)._prepared(shape, dtype))


class Power(Unary):
    """kernel ** exponent. Only whole powers keep every kernel positive semidefinite."""

    exponent: int = static()

    def __init__(self, kernel: Any, exponent: int) -> None:
        self._set(kernel=as_kernel(kernel), exponent=as_count("exponent", exponent))

    def _after(self, values: Array) -> Array:
        return values**self.exponent

    def _map_terms(self, fn: Callable[[Kernel], Kernel]) -> Kernel:
        return self._replace(kernel=self.kernel._map_terms(fn))


@stored_as("ColumnsKernel")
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

    def _check_labels(self, columns: Labels) -> None:
        if columns and all(-len(columns) <= i < len(columns) for i in self.columns):
            super()._check_labels(tuple(columns[i] for i in self.columns))

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        columns, features = np.array(self.columns), math.prod(shape)
        inside = (-features <= columns) & (columns < features)
        must = f"index the points' {features} features"
        require("columns", inside, must, columns, "Positions count from zero.")
        return super()._prepared(columns.shape, dtype)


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
        return f"{self.kernel!r}.on_transformed({self._name})"

    def _before(self, point: Array) -> Array:
        image = self._evaluate("transform", point)
        return nan_unless(jnp.isfinite(image).all(), image)

    def _check_labels(self, columns: Labels) -> None:
        """The images have no names."""

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        if is_traced(self, as_numbers(name, points)):
            return
        _require_fine(self, name, points, dtype)
        images = _images(self, as_float(name, points, dtype, advice=None))
        if not is_traced(images):
            name, cure = f"transform({name})", "Keep the points within the transform's domain."
            require(name, np.isfinite(images), "be finite", images, cure)
            self.kernel._check_cast(name, images, dtype)

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        traced, image = self._traced("transform", [shape], dtype)
        if len(image) > 1 or 0 in image:
            raise ValueError(
                f"`transform` must return a number or a vector, but returned shape {image} "
                f"for a point of shape {shape}. Flatten it with `ravel`."
            )
        return traced._replace(kernel=as_kernel(self.kernel)._prepared(image, dtype))


def _require_fine(kernel: Kernel, name: str, points: Any, dtype: Any) -> None:
    """A function's own scale is unknown, so an eager call allows for one far below the spread."""
    if not is_traced(kernel, points) and not is_staging():
        require_spread(name, points, dtype, 1e-3)


@compiled
def _images(kernel: Transformed, x: Array) -> Array:
    return jax.lax.map(functools.partial(kernel._evaluate, "transform"), x, batch_size=1024)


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


def checked_block(kernel: Kernel, x: Array, y: Array) -> Array:
    """`kernel._block`, with NaN wherever a point or a hyperparameter is not allowed."""
    rows, columns = finite_rows(x), finite_rows(y)
    return nan_unless((rows & kernel._in_domain())[:, None] & columns, kernel._block(x, y))


def checked_diagonal(kernel: Kernel, x: Array) -> Array:
    """As `checked_block`, for `kernel._diagonal`."""
    return nan_unless(finite_rows(x) & kernel._in_domain(), kernel._diagonal(x))


@compiled
def _score(kernel: Kernel, x: Array, y: Array) -> Array:
    ok = jnp.isfinite(x).all() & jnp.isfinite(y).all() & kernel._in_domain()
    return nan_unless(ok, kernel._pair(x, y))
