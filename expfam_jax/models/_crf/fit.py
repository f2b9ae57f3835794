"""`crf`, and the fit that it returns."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_limits
from expfam_jax._core.devices import in_float64
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._core.labels import require_same_rows
from expfam_jax._core.memory import require_room
from expfam_jax._core.outcome import Outcome, fail
from expfam_jax._core.padding import padded, size_for
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._rows.streamed import MANY_COLUMNS
from expfam_jax._tables.tables import Levels, Table, is_name, is_table, near_match
from expfam_jax._tables.terms import Term
from expfam_jax.families import Chain
from expfam_jax.families._structured import recursion
from expfam_jax.models._crf import features
from expfam_jax.models._crf.objective import Objective
from expfam_jax.models._shared.sequences import as_lengths, first_steps
from expfam_jax.optimize._products import minimize_by_products
from expfam_jax.optimize._stopping import Stopping

_MOST_LABELS = 1000


class CRFFit(Pytree, Outcome):
    """A chain of labels whose unary potentials are `x @ weights`. Its arrays are NumPy's.

    The methods take one sequence, or several end to end with their `lengths`.

    Attributes:
        labels: The values of `y`, in the order of the other arrays' axes.
        weights: Of shape (features, labels). See `feature_names` for a table's.
        transitions: Entry [a, b] is added to the score wherever label b follows label a.
        log_likelihood: Of the training labels, without the penalty.
        steps: Those of Newton's method.
        status: A `Status`. Unless it is OK, the figures are NaN and the methods raise an error.
    """

    weights: np.ndarray
    transitions: np.ndarray
    log_likelihood: float
    steps: int
    labels: tuple[Any, ...] = static()
    _terms: tuple[Term, ...] | None = static()
    status: Status = Status.OK

    @property
    def feature_names(self) -> list[str] | None:
        """For a table, the name of each row of `weights`, such as "word=the"."""
        return None if self._terms is None else [n for term in self._terms for n in term.labels]

    def predict(self, x: Any, *, lengths: Any = None) -> np.ndarray:
        """The likeliest sequence of labels."""
        return np.array(self.labels)[self._run(_best_path, x, lengths)]

    def marginals(self, x: Any, *, lengths: Any = None) -> np.ndarray:
        """The chance of each label at each token, of shape (tokens, labels)."""
        return self._run(_marginals, x, lengths)

    def log_prob(self, x: Any, y: Any, *, lengths: Any = None) -> np.ndarray:
        """The log chance of the labels `y` given `x`, or with `lengths` that of each sequence."""
        unary = self._unary(x)
        found, first = _labels(x, y, len(unary)), first_steps(as_lengths(lengths, len(unary)))
        if new := [name for name in found.names if name not in self.labels]:
            raise ValueError(
                f"`y` has the label {new[0]!r}, which the fit did not see. "
                f"{near_match(new[0], self.labels)}"
            )
        y = np.array([self.labels.index(name) for name in found.names])[found.codes]
        terms = unary[np.arange(len(y)), y] + self.transitions[np.roll(y, 1), y] * ~first
        sums = np.add.reduceat(terms - self._run(_added, x, lengths), np.flatnonzero(first))
        return sums[0] if lengths is None else sums

    def posterior(self, x: Any) -> Chain:
        """The law of one sequence's labels, numbered as in `labels`, for draws and entropy."""
        return Chain(self._unary(x), self.transitions)

    def _unary(self, x: Any) -> np.ndarray:
        self._require_ok()
        if is_table(x) and self._terms is None:
            x = np.asarray(x)
        values = features.read(x, self._terms).values
        if values.shape[1] != len(self.weights):
            raise ValueError(
                f"`x` must have the {len(self.weights):,} features of the fit, but has "
                f"{values.shape[1]:,}."
            )
        return values @ self.weights

    def _run(self, fn: Callable[..., Any], x: Any, lengths: Any) -> np.ndarray:
        """Padded, so that a new sentence seldom waits for the compiler."""
        unary = self._unary(x)
        first, size = first_steps(as_lengths(lengths, len(unary))), size_for(unary)
        with in_float64():
            out = fn(padded(unary, size, 0), self.transitions, padded(first, size, True))
        return np.array(out)[: len(unary)]


_best_path = compiled(recursion.best_path)
_marginals = compiled(lambda *chain: jax.grad(recursion.log_partition)(*chain))
_added = compiled(lambda *chain: recursion.messages(*chain)[1])


def crf(
    x: Any,
    y: Any,
    *,
    lengths: Any = None,
    alpha: float = 1.0,
    tolerance: float = 1e-3,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool = True,
) -> CRFFit:
    """Fit a linear-chain conditional random field, in float64.

    Each label has a weight for each feature, and each pair of labels one for following each other.

    Args:
        x: The features of each token: an array or a SciPy sparse matrix of shape
            (tokens, features), or a table. In a table, each level of a text or categorical column
            is a feature. Later, a level that was not in training has a weight of zero.
        y: The label of each token, as numbers or text, or the name of a column of `x`.
        lengths: Those of the sequences, which lie end to end. By default there is one.
        alpha: Adds alpha/2 times the sum of all squared weights to the negative log-likelihood of
            all sequences. It must be positive, or a rare feature's weight would be infinite.
        tolerance: About how many standard errors a weight may lie from the optimum.
        max_steps: Of the solver.
        progress: Report each step on stderr, or to a function of the step's number and error.
        throw: If False, a failure gives a result that is not `ok`, with NaN figures, and no error.

    Raises:
        ValueError: An argument is misshapen or not finite.
        ConvergenceError: The solver stopped short of the minimum.
    """
    tolerance, max_steps = as_limits(tolerance, max_steps)
    penalty = as_numbers("alpha", alpha)
    _require_alpha(penalty)
    name = y if is_name(y) else getattr(y, "name", None)
    values, terms = features.read(x, without=name)
    (tokens, width), found = values.shape, _labels(x, y, values.shape[0])
    lengths, count = as_lengths(lengths, tokens), len(found.names)
    if not 2 <= count <= _MOST_LABELS:
        raise ValueError(f"`y` must have 2 to {_MOST_LABELS:,} labels, but has {count:,}.")
    require_room(
        "The scores", (tokens + width, count), float, "Use fewer labels or tokens.", 24, host=True
    )
    # Uncorrelated columns suit the solver's preconditioner, and a rotation keeps the penalty.
    rotation = None
    if isinstance(values, np.ndarray) and width <= MANY_COLUMNS:
        rotation = np.linalg.eigh(values.T @ values)[1]
        values = values @ rotation
    with reporting(progress) as on_step:
        objective = Objective(values, found.codes.astype(int), lengths, float(penalty))
        start = np.zeros(objective.observed.size)
        noise = 8 * np.finfo(float).eps * (abs(objective.observed) + 1)
        stopping = Stopping(tolerance, gradient_noise=noise, max_steps=max_steps)
        result = minimize_by_products(objective, start, stopping, on_step, tokens)
    status, steps = Status(int(result.status)), int(result.steps)
    weights, transitions = objective.split(result.x)
    figures = (
        weights if rotation is None else rotation @ weights,
        transitions,
        -float(result.aux),
    )
    if status != Status.OK:
        message = (
            f"The CRF stopped short of its minimum after {steps} steps ({status.name}). Raise "
            "`alpha` or `max_steps`, or rescale `x`."
        )
        fail(ConvergenceError(message, status=status, steps=steps), throw)
        figures = jax.tree.map(lambda figure: figure * np.nan, figures)
    return CRFFit(*figures, steps, tuple(found.names), terms, status)


def _require_alpha(alpha: Any) -> None:
    if alpha.ndim or not 0 < alpha < np.inf:
        raise ValueError(f"`alpha` must be one positive number, but it is {alpha}.")


def _labels(x: Any, y: Any, tokens: int) -> Levels:
    if is_name(y):
        return Table(x, "x").levels(y, "y")
    require_same_rows(x=x, y=y, renumbered=True)
    return Table({}, "x", tokens).levels(y, "y")
