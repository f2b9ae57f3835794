"""The perceptron in its dual form, which keeps a count of each point's mistakes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.errors import Status
from expfam_jax._core.labels import (
    require_same_rows,
)
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.rounding import fits_as_given
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._shared.checks import encode, require_concrete, require_positive
from expfam_jax.models._shared.gram_rows import Stored, Streamed, fits, room_for, whole_gram
from expfam_jax.models._shared.supported import Classifier

# The points between two updates of every score.
_BLOCK = 256


class PerceptronFit(Classifier):
    """A fitted kernel perceptron: one machine for two classes, else one for each against the rest.

    The class with the highest score is predicted.

    Attributes:
        kernel: The kernel.
        classes: The labels, sorted.
        support: The rows of the training points on which a machine ever erred.
        support_vectors: Those points.
        coefficients: Their signed counts of mistakes, of shape (support vectors, machines).
        intercept: Each machine's bias.
        errors: The training points that each machine does not put strictly on their side.
        epochs: The passes over the data.
        status: `Status.OK` if no errors are left, else `Status.MAX_STEPS`.
    """

    errors: Any
    epochs: Any
    status: Any

    @property
    def steps(self) -> Any:
        """The `epochs`."""
        return self.epochs

    def _winners(self, sums: Any) -> Any:
        return (sums[:, 0] > 0).astype(np.int32) if len(self.classes) == 2 else sums.argmax(axis=1)


@fits_as_given
def perceptron(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    fit_intercept: bool = True,
    max_epochs: int = 1000,
    cache_size: float = 200,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> PerceptronFit:
    """Fit a kernel perceptron, visiting the points in the order given.

    If it has not separated the classes after `max_epochs`, it warns, `ok` is False, and each
    machine is the one that ended an epoch with the fewest errors. The fit cannot be traced, but
    the result's methods can.

    Args:
        k: A kernel, or a symmetric function of two points.
        x: Points, of shape (n, d) or (n,).
        y: Their labels, as whole numbers.
        fit_intercept: Learn a bias, which is the same as adding 1 to the kernel.
        max_epochs: The limit on passes over the data.
        cache_size: The largest Gram matrix to store, in MiB. A larger one is never formed.
        progress: Report each epoch on stderr, or to a function of its number and its errors.
        throw: True makes every failure an error. With False none is, and none warns.

    Raises:
        ValueError: An argument is outside its domain, there is only one class, or the kernel is
            not finite on the points.
    """
    require_concrete("perceptron", k, x, y)
    require_same_rows(x=x, y=y)
    kernel, points, _ = prepare(k, x)
    classes, codes = encode(y, len(points))
    model = fit_perceptron(
        kernel, np.asarray(points), classes, codes, fit_intercept, max_epochs, cache_size, progress
    )
    return model._concluded(x, perceptron_failure(model, "max_epochs"), throw)


def fit_perceptron(
    kernel: Kernel,
    x: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    fit_intercept: bool,
    max_epochs: int,
    cache_size: float,
    progress: ProgressOption,
) -> PerceptronFit:
    """`perceptron` for checked data, with NumPy arrays in the result and no warning."""
    require_positive("max_epochs", max_epochs, whole=True)
    require_positive("cache_size", cache_size)
    n, offset = len(x), float(bool(fit_intercept))
    gram: Stored | Streamed
    if fits(x, cache_size):
        gram = Stored(whole_gram(kernel, x))
    else:
        gram = Streamed(kernel, x, room_for(n), _BLOCK)
    positive = np.arange(len(classes)) if len(classes) > 2 else np.array([1])
    y = np.where(codes[:, None] == positive, 1.0, -1.0)
    counts, scores, best = np.zeros((3, *y.shape))
    fewest, epoch = np.full(len(positive), n + 1), 0
    with Progress("Perceptron", progress) as line:
        while epoch < max_epochs and fewest.any():
            for start in range(0, n, _BLOCK):
                rows = np.arange(start, min(start + _BLOCK, n))
                if np.all(y[rows] * scores[rows] > 0):
                    continue
                updates = _sweep(gram.block(rows), offset, y[rows], scores[rows])
                changed = updates.any(axis=1)
                counts[rows] += updates
                scores += gram.product(rows[changed], updates[changed])
                scores += offset * updates.sum(axis=0)
            epoch, errors = epoch + 1, np.sum(~(y * scores > 0), axis=0)
            better = errors < fewest
            best[:, better], fewest[better] = counts[:, better], errors[better]
            line.step(errors.sum())
    support = np.flatnonzero(best.any(axis=1))
    return PerceptronFit(
        kernel=kernel,
        classes=classes,
        support=support.astype(np.int32),
        support_vectors=x[support],
        coefficients=best[support].astype(x.dtype),
        intercept=(offset * best.sum(axis=0)).astype(x.dtype),
        errors=fewest.astype(np.int32),
        epochs=np.int32(epoch),
        status=np.int32(Status.MAX_STEPS if fewest.any() else Status.OK),
    )


def perceptron_failure(model: PerceptronFit, limit_name: str) -> str:
    return (
        f"The perceptron did not converge: its best of {model.epochs:,} epochs left "
        f"{model.errors.sum():,} errors. The classes may not be separable with this kernel. "
        f"Raise `{limit_name}`, change the kernel, or use an SVM."
    )


def _sweep(gram: np.ndarray, offset: float, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """One pass over a block, skipping from mistake to mistake; returns the signed mistakes."""
    updates = np.zeros_like(y)
    for signs, score, update in zip(y.T.copy(), scores.T.copy(), updates.T, strict=True):
        i = 0
        while i < len(signs):
            wrong = signs[i:] * score[i:] <= 0
            ahead = int(wrong.argmax())
            if not wrong[ahead]:
                break
            i += ahead
            update[i] = signs[i]
            score += signs[i] * (gram[i] + np.float64(offset))
            i += 1
    return updates
