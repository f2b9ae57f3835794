"""Kernel principal component analysis."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_jax, on_host, require
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import Status, warn
from expfam_jax._core.labels import (
    Labels,
    columns_by_name,
    columns_of,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.outcome import error_of, fail
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.pytree import static
from expfam_jax._core.rounding import computes_as_given, fits_as_given
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._expanded import Expanded
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.matvec import padded_matvec
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.kernels._points import centre_of
from expfam_jax.models._pca.lanczos import basis_size, largest_eigenpairs
from expfam_jax.models._shared.checks import repeat_in_float64, require_choice, require_positive
from expfam_jax.models._shared.expansion import expansion, is_staged
from expfam_jax.models._shared.gram_rows import NOT_FINITE, checked_gram
from expfam_jax.models._shared.shifted import Shifted, is_affine

# "auto" is dense up to this many points, or if Lanczos would hold over a third as many vectors.
_DENSE_POINTS = 1000


class PCAFit(Expanded):
    """The principal components of the points' images, centred on their mean.

    Attributes:
        kernel: The kernel.
        x: The training points.
        eigenvalues: Of the centred Gram matrix, falling; n times the variances. One that is
            negative or mere rounding is 0, and so is its component.
        eigenvectors: Unit columns, shape (n, components), whose largest entry is positive.
        scores: The training points' coordinates, shape (n, components).
        min_eigenvalue: The least eigenvalue; from "lanczos", an upper bound on it.
        indefinite: Whether that is negative beyond rounding.
        status: A `Status`.
        steps: The steps of "lanczos"; 0 for "dense".
        solver: "dense" or "lanczos".
    """

    kernel: Kernel
    x: Array
    eigenvalues: Array
    eigenvectors: Array
    scores: Array
    min_eigenvalue: Array
    indefinite: Array
    status: Array
    steps: Array
    _coefficients: Array
    _offset: Array
    solver: str = static()
    _columns: Labels = static(default=None)
    _origin: Array | None = None

    @property
    def ok(self) -> Array:
        """Whether the solver converged and the kernel did not prove indefinite."""
        return on_host(lambda a, b: (a == Status.OK) & ~b, self.status, self.indefinite)

    @computes_as_given
    @on_any_mesh
    def transform(self, x: Any) -> Array:
        """The coordinates of each row of `x`, in memory linear in the points."""
        x = columns_by_name("x", x, self._columns)
        kernel, points, coefficients = self._terms()
        return as_jax(expansion(kernel, x, points, coefficients, self._offset))

    def _terms(self) -> tuple[Kernel, Any, Any]:
        kernel = self.kernel if self._origin is None else Shifted(self.kernel, self._origin)
        return kernel, self.x, self._coefficients

    def _size_of(self, sums: np.ndarray) -> Any:
        """The components share their units, and the last ones are next to nothing."""
        return np.abs(np.asarray(self.scores)).max(initial=0)


@fits_as_given
@on_any_mesh
def kernel_pca(
    k: Callable[[Array, Array], Any],
    x: Any,
    *,
    components: int | None = None,
    solver: str = "auto",
    tol: float | None = None,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> PCAFit:
    """Find the directions of most variance in the kernel's feature space.

    Each component's sign makes its largest training score, in size, positive; among scores that
    tie, the first row decides. It warns, and `ok` is False, if the kernel proves indefinite or
    the steps run out.

    Args:
        k: A kernel, or any symmetric function of two points.
        x: Points, of shape (n, d) or (n,). The result is in their dtype.
        components: How many; by default all with a positive eigenvalue, or n if traced.
        solver: "dense"; "lanczos", which never forms the Gram matrix and cannot be traced; or
            "auto", by size.
        tol: For "lanczos", the residual of an eigenpair as a share of its eigenvalue; by default
            1e-5 in float32 and 1e-9 in float64.
        max_steps: The most steps of "lanczos". Each is one `matvec`.
        progress: Report an eager fit on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.

    Raises:
        ValueError: An argument is misshapen, not finite or out of range.
        MemoryError: "dense" needs more memory than there is.
    """
    fit, warning = fit_pca(k, x, components, solver, tol, max_steps, progress, may_repeat=True)
    if warning and fit.ok:
        warn(warning, RuntimeWarning)
    elif warning:
        fail(error_of(int(fit.status) or Status.STALLED, fit.steps, warning), throw, usable=True)
    return fit._replace(_columns=columns_of(x))


def fit_pca(
    k: Any,
    x: Any,
    components: int | None,
    solver: str,
    tol: float | None,
    max_steps: int,
    progress: ProgressOption,
    may_repeat: bool = False,
) -> tuple[PCAFit, str]:
    """`kernel_pca`, which returns its warning for the caller to issue."""
    kernel, x, _ = prepare(k, x)
    if is_affine(kernel):  # centring undoes a shift, and without one it cancels the digits
        kernel = Shifted(kernel, centre_of(x))
    n, staged = len(x), is_staged(kernel, x)
    if components is not None and not (isinstance(components, Integral) and 1 <= components <= n):
        raise ValueError(
            f"`components` must be an integer from 1 to the {n} points, but it is {components!r}."
        )
    require_choice("solver", solver, ("auto", "dense", "lanczos"))
    require_positive("tol", 1 if tol is None else tol)
    max_steps = as_count("max_steps", max_steps)
    if solver == "lanczos" and (staged or components is None):
        raise ValueError('solver="lanczos" needs `components` and cannot be traced. Use "dense".')
    count = n if components is None else int(components)
    small = n <= _DENSE_POINTS or n < 3 * basis_size(count)
    dense = staged or solver == "dense" or n <= basis_size(count) or (solver == "auto" and small)
    if dense:
        cure = 'Ask for a few `components` with solver="lanczos", which does not form it.'
        require_room("The Gram matrix", (n, n), x.dtype if staged else np.float64, cure, copies=5)
    else:
        cure = "Ask for fewer `components`."
        require_room(
            "The Lanczos basis", (n, basis_size(count)), np.float64, cure, copies=4, host=True
        )
    if staged:
        matrix = _gram(kernel, x, None)
        means, values, vectors = _decompose(matrix, jnp)
        status: Any = jnp.where(jnp.isfinite(matrix).all(), Status.OK, Status.INVALID_INPUT)
        return _assemble(kernel, x, (means, values, vectors[:, :count]), status, 0, jnp), ""

    with Progress("kernel_pca", progress) as line:
        if dense:
            line.update(f"decomposing {n:,} points")
            matrix = np.asarray(checked_gram(kernel, x), np.float64)
            means, values, vectors = _decompose(matrix, np)
            steps, converged = 0, True
        else:
            means, values, vectors, steps, converged = _iterate(
                kernel, x, count, tol, max_steps, line
            )
    positive = np.count_nonzero(values > _rounding(means, values, x.dtype, np))
    if not positive and n > 1 and may_repeat:
        repeat_in_float64(x.dtype, "The points' images do not vary beyond rounding")
    vectors = vectors[:, : positive if components is None else count]
    status = Status.OK if converged else Status.MAX_STEPS
    fit = _assemble(kernel, x, (means, values, vectors), status, steps, np)
    warnings = {
        f"Lanczos did not converge in {steps} steps. Raise the step limit or `tol`.": not converged,
        f"The kernel is indefinite on these points: the centred Gram matrix has an eigenvalue of "
        f"{values[-1]:.3g}, against a largest of {values[0]:.3g}. Only the components with a "
        "positive eigenvalue are found, and they are not variances.": fit.indefinite,
        f"The points' images do not vary beyond rounding in {x.dtype}, so there is no component. "
        "Centre and rescale the points, or change the kernel.": n > 1 and not positive,
    }
    return jax.device_put(fit), " ".join(text for text, found in warnings.items() if found)


def _decompose(matrix: Any, xp: Any) -> tuple[Any, Any, Any]:
    means = matrix.mean(axis=0)
    values, vectors = xp.linalg.eigh(matrix - means - (means - means.mean())[:, None])
    return means, values[::-1], vectors[:, ::-1]


def _iterate(
    kernel: Kernel, x: Array, count: int, tol: float | None, max_steps: int, line: Progress
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, bool]:
    n, means = len(x), np.empty(len(x))
    tol = tol or (1e-5 if x.dtype == np.float32 else 1e-9)

    def apply(block: np.ndarray) -> np.ndarray:
        # An extra, constant column spares the means a pass and a compilation.
        columns = np.column_stack([block - block.mean(axis=0), np.full(n, 1 / n)])
        image = np.asarray(padded_matvec(kernel, x, columns.astype(x.dtype), None), np.float64)[:n]
        require("K @ v", np.isfinite(image).all(axis=1), "be finite", cure=NOT_FINITE)
        means[:] = image[:, -1]
        return image[:, :-1] - image[:, :-1].mean(axis=0)

    def allowed(values: np.ndarray) -> np.ndarray:
        return tol * np.abs(values) + _rounding(means, values, x.dtype, np)

    return means, *largest_eigenpairs(apply, n, count, allowed, max_steps, line)


def _rounding(means: Any, values: Any, dtype: Any, xp: Any) -> Any:
    """The error of an eigenvalue, which follows the norm of the matrix before centring."""
    return 8 * float(np.finfo(dtype).eps) * (xp.abs(means).sum() + xp.abs(values).max())


def _assemble(kernel: Kernel, x: Array, spectrum: Any, status: Any, steps: int, xp: Any) -> PCAFit:
    means, values, vectors = spectrum
    rounding, least = _rounding(means, values, x.dtype, xp), values[-1]
    values, size = values[: vectors.shape[1]], xp.abs(vectors)
    tie, margin = (1e-3, 1e2) if x.dtype == np.float32 else (1e-6, 1e4)
    leaders = xp.argmax(size >= (1 - tie) * size.max(axis=0), axis=0)
    vectors = vectors * xp.sign(vectors[leaders, xp.arange(len(values))])
    null = values <= rounding
    roots = xp.sqrt(xp.where(null, 1, values))
    # With columns that sum to zero, a new point's row of the Gram matrix needs no centring.
    coefficients = xp.where(null, 0, (vectors - vectors.mean(axis=0)) / roots)
    floats = {
        "eigenvalues": xp.where(null, 0, values),
        "eigenvectors": vectors,
        "scores": xp.where(null, 0, vectors * roots),
        "min_eigenvalue": least,
        "_coefficients": coefficients,
        "_offset": -(means[:, None] * coefficients).sum(axis=0),
    }
    kernel, origin = (
        (kernel.kernel, kernel.origin) if isinstance(kernel, Shifted) else (kernel, None)
    )
    return PCAFit(
        kernel=kernel,
        _origin=origin,
        x=x,
        indefinite=least < -margin * rounding,
        status=xp.asarray(status, np.int32),
        steps=xp.asarray(steps, np.int32),
        solver="lanczos" if steps else "dense",
        **{name: xp.asarray(value, x.dtype) for name, value in floats.items()},
    )
