"""A fitted GLM: its figures, its predictions and its printed summary."""

from operator import truediv
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import (
    Array,
    as_float,
    dot,
    float_dtype,
    is_ok,
    is_traced,
    on_host,
    require,
    require_finite,
)
from expfam_jax._core.choices import as_choice
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import host_float64
from expfam_jax._core.errors import PrecisionWarning, RoundedError, Status, warn
from expfam_jax._core.labels import require_same_rows
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.pytree import Pytree, holds_float64, static
from expfam_jax._core.report import Report, as_html
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._glm import effects, hypotheses, inputs, intervals, summary, terms
from expfam_jax._glm.predictors import Factors, Predictors
from expfam_jax._glm.response import Response
from expfam_jax._glm.terms import Cases, means, over_rows
from expfam_jax._glm.weights import UNSTATED, unstated
from expfam_jax._inference.estimate import Estimate
from expfam_jax._inference.hypotheses import HypothesisTest
from expfam_jax._inference.wald import critical
from expfam_jax._rows import passes
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Sparse
from expfam_jax._rows.streamed import Streamed
from expfam_jax._tables.terms import Term
from expfam_jax.families import Distribution
from expfam_jax.families._base.batching import spoil_unless
from expfam_jax.families._base.parameters import as_parameters
from expfam_jax.families._base.rows import over_rows as padded_rows

# The share of the spread of y by which rounding may move a prediction.
_VISIBLE = 3e-3
_OUTSIDE = "give an η in the family's domain"
_OUTSIDE_CURE = "The model does not reach so far beyond the rows that it was fitted to."


def _if_stated(name: str) -> Any:
    """A figure that only the kind of the weights settles."""

    def read(fit: "GLMFit") -> Array:
        fit._require_kind(f"`{name}` depends")
        return getattr(fit, f"_{name}")

    return property(read)


class GLMFit(Pytree):
    """The result of `glm`; it prints as a summary. It holds JAX arrays only if it was given them.

    Where η has k > 1 entries, coefficients and errors have a last axis of that length. With
    weights of no `weight_kind`, the errors, `covariance`, `overdispersion`, `count` and
    `degrees_of_freedom` raise a ValueError, and the other figures are those of frequency weights.

    Attributes:
        coefficients: One per column, and per level of a factor but its reference. See `terms`.
        intercept: Zero if none was fitted.
        standard_errors: Of the coefficients. NaN for collinear columns, inf for separating ones,
            and NaN under an L1 penalty or where robust errors cannot see the variance.
        intercept_error: The intercept's standard error.
        covariance: Of the intercept and then the coefficients, flattened. None under an L1
            penalty, and with a factor of more than 2,000 levels.
        dispersion: Pearson's estimate where the family has one, and else 1.
        overdispersion: For counts, Pearson's statistic over its degrees of freedom, which is near 1
            if the family's variance is right. Else None.
        deviance: Twice the log-likelihood short of a perfect fit, at dispersion 1. It is NaN for
            a family in which one observation can have any likelihood.
        log_likelihood: With a dispersion, at deviance / count. NaN for a quasi-likelihood and for
            sampling weights.
        count: Of the observations: the rows with weight and trials, or their total frequency.
        degrees_of_freedom: `count` less the parameters, or their effective number under a ridge.
        status: A `Status`; INFEASIBLE stands for separation.
        steps: Of the solver, over all rows.
    """

    coefficients: Array
    intercept: Array
    _standard_errors: Array
    _intercept_error: Array
    _covariance: Array
    dispersion: Array
    deviance: Array
    log_likelihood: Array
    _count: Array
    _degrees_of_freedom: Array
    status: Array
    steps: Array
    _cancellation: Array
    """The size of the terms of η, in changes of η that move y by its spread."""
    _response: Response
    _names: tuple[Any, ...] | None = static()
    _has_intercept: bool = static()
    _has_offset: bool = static()
    _factors: Factors = static(default=())
    _by_design: bool = static(default=False)
    """Whether the errors are those of a survey's design, which has no likelihood."""
    _widened: Array | None = None
    """For tests and intervals: each error corrected for leverage, and its degrees of freedom."""
    _overdispersion: Array | None = None
    _interactions: tuple[Term, ...] = static(default=())
    _has_exposure: bool = static(default=False)
    _fits_count: bool = static(default=False)
    _clusters: int | None = static(default=None)
    """Their number for clustered errors, and zero for other robust ones."""
    _weight_kind: str = static(default="frequency")
    _basis: Array | None = None
    _white: Array | None = None
    """The covariance is basis·white·basisᵀ. Its own entries cancel for columns far from zero."""
    _formula: Any = static(default=None)

    standard_errors = _if_stated("standard_errors")
    intercept_error = _if_stated("intercept_error")
    covariance = _if_stated("covariance")
    count = _if_stated("count")
    degrees_of_freedom = _if_stated("degrees_of_freedom")
    overdispersion = _if_stated("overdispersion")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle holds those figures under their public names."""
        moved = {name for name in state if isinstance(vars(GLMFit).get(name), property)}
        super().__setstate__({"_" * (name in moved) + name: v for name, v in state.items()})

    @property
    def total_count(self) -> Array | None:
        """A negative binomial's r, with variance μ + μ²/r, or a binomial's trials; else None."""
        return self._response.family._known.get("total_count")

    @property
    def ok(self) -> Array:
        return is_ok(self.status)

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each coefficient: its column's, or "column=level"."""
        return tuple(map(str, self._named_layout.labels(self._has_intercept)))

    @property
    def _layout(self) -> Predictors:
        """How the columns are made from a table."""
        return Predictors(None, None, self._names, self._factors, self._interactions, self._formula)

    @property
    def _named_layout(self) -> Predictors:
        numbered = (f"x{j}" for j in range(len(self.coefficients)))
        return self._layout._replace(names=self._names or tuple(numbered))

    @property
    def aic(self) -> Array:
        """Akaike's criterion. A dispersion counts as a parameter, as in R."""
        more = self._response.dispersed + self._fits_count
        figures = self._count, self._degrees_of_freedom, self.log_likelihood
        return on_host(lambda count, freedom, value: 2 * (count - freedom + more - value), *figures)

    @on_any_mesh
    def predict(self, x: Any, *, offset: Any = None, exposure: Any = None, **known: Any) -> Array:
        """The mean response at each row: for Categorical the chance of each class, and for a
        family of your own the mean of φ(y).

        A table's columns go by name. An `offset`, an `exposure`, or a known parameter that varied
        by row must be given if the fit had one.
        """
        predictors, response, cases = self._read(x, offset, known, exposure)
        if isinstance(predictors.values, jax.Array) or is_traced(self, cases):
            return self._on_device(_means, predictors, response, cases)
        return self._means(predictors, response, cases)

    def residuals(
        self,
        x: Any,
        y: Any,
        kind: str = "deviance",
        *,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        **known: Any,
    ) -> np.ndarray:
        """Of the `kind` "deviance", "pearson" or "response", at unit dispersion.

        The first two are multiplied by the root of `weights`, the rows' precisions, which a fit
        with precision weights needs. The other arguments are those of `predict`.
        """
        kinds = "response", "pearson", "deviance"
        kind = as_choice("kind", kind, kinds)
        self._require_one_predictor("Residuals")
        require_same_rows(x=x, y=y, weights=weights, renumbered=True)
        predictors, response, cases = self._read(x, offset, known, exposure)
        precisions = 1 if kind == "response" else self._precisions(predictors, weights, zero=True)
        y, rows = np.asarray(predictors.response(y)), Streamed(predictors.source).bare()
        inputs.require_one_point_per_row(response.family, y, rows.count)
        cases = cases._replace(y=y, shares=rows.full(1))
        unsupported = rows.fold(terms.unsupported, add, cases, response)[1]
        require("y", ~unsupported, "lie in the family's support", y)
        found = rows.fold(terms.residuals, add, [cases, self._eta_on_host(predictors)], response)[1]
        require("x", np.isfinite(found[0]), _OUTSIDE, cure=_OUTSIDE_CURE)
        return np.sqrt(precisions) * np.copysign(found[kinds.index(kind)], found[0])

    def interval(
        self,
        x: Any,
        level: float = 0.95,
        *,
        observation: bool = False,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        **known: Any,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper end of a confidence interval for the mean at each row.

        With `observation`, the interval is for a new y there, and allows for the error of the
        coefficients as well as for y's own spread. `weights` are then as for `distribution`. The
        other arguments are those of `predict`.
        """
        self._require_one_predictor("Intervals")
        self._require_kind("Intervals depend")
        if self.covariance is None:
            raise ValueError(
                "Intervals need the coefficients' covariance, which a fit lacks under an L1 "
                "penalty, or with over 2,000 levels in a factor."
            )
        if weights is not None and not observation:
            raise ValueError("`weights` are those of new observations, so pass `observation=True`.")
        require_same_rows(x=x, weights=weights, renumbered=True)
        predictors, response, cases = self._read(x, offset, known, exposure)
        eta, rows = self._eta_on_host(predictors), Streamed(predictors.source).bare()
        parts = self.covariance, self._basis, self._white
        error = intervals.errors_of_eta(predictors, self._has_intercept, *parts)
        must = "involve only terms with a finite standard error"
        require("x", np.isfinite(error), must, cure="The fit's DesignWarning names the others.")
        reach = critical(summary.freedom_of(self), level)
        if observation and response.quadratic:
            error = np.sqrt(error**2 + np.asarray(self._dispersions(predictors, weights), float))
        elif observation:
            self._require_likelihood()
            self._means(predictors, response, cases)
            # Student's t has heavier tails than the normal error that is mixed over.
            stretch = reach / critical(np.inf, level)
            spread = np.asarray(self._dispersions(predictors, weights), float) * stretch**2
            data = [cases, eta, error * stretch, spread + 0 * error]
            options = response, np.float64((1 - level) / 2)
            ends = rows.fold(intervals.of_observations, add, data, *options)[1]
            return ends[:, 0], ends[:, 1]
        ends = (eta + sign * reach * error[:, None] for sign in (-1, 1))
        low, high = (self._means(predictors, response, cases, end) for end in ends)
        return np.minimum(low, high), np.maximum(low, high)

    def predicted_means(
        self,
        x: Any = None,
        *,
        at: Any = None,
        by: Any = None,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        **known: Any,
    ) -> Estimate:
        """The average of `predict` over the rows, with its error: a predictive margin.

        Args:
            x: Other rows than the fitted ones. A copy or a pickle of the fit needs them.
            at: Values to give columns in all rows, as in {"age": [30, 60], "region": "West"}.
                Each combination of the listed ones gets a group. An array's columns are "x0", "x1"
                and so on.
            by: A column, several, or a label for each row. Each group of rows gets its average.
            weights: Of the rows in the average. The fitted rows have their frequency or sampling
                weights by default, and other rows count equally.
            offset: As for `predict`, like `exposure` and `known`. The fitted rows have their own
                by default.
        """
        rows = effects.read_population(self, x, by, weights, offset, exposure, known)
        return effects.predicted_means(rows, at)

    def marginal_effects(
        self,
        x: Any = None,
        *,
        variables: Any = None,
        at: Any = None,
        by: Any = None,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        **known: Any,
    ) -> Estimate:
        """How the mean changes with each of the `variables`, averaged over the rows.

        A numeric column gets the slope, through all its terms. A boolean one gets the difference
        of True from False, and a factor that of each level from the reference, as "region=West".
        The default is all variables. The other arguments are those of `predicted_means`.
        """
        rows = effects.read_population(self, x, by, weights, offset, exposure, known)
        return effects.marginal_effects(rows, variables, at)

    def _require_one_predictor(self, what: str) -> None:
        if self._response.core._size > 1:
            raise NotImplementedError(
                f"{what} need a family with one linear predictor. Use `distribution`."
            )

    def _require_likelihood(self) -> None:
        if not self._response.has_likelihood:
            raise NotImplementedError(
                "Tweedie and quasi-likelihood fits give a mean and a variance, but no distribution."
            )

    def _require_kind(self, what: str) -> None:
        if self._weight_kind == UNSTATED:
            raise unstated(what)

    def _precisions(self, x: Predictors, weights: Any, *, zero: bool = False) -> Any:
        """Those of some rows, which may be `zero` if that is set."""
        if weights is None and self._weight_kind == "precision":
            raise ValueError(
                "The fit had precision weights, so pass `weights`; 1 stands for a row of weight 1."
            )
        return 1.0 if weights is None else inputs.read_precisions(weights, x, zero=zero)

    def _dispersions(self, x: Predictors, weights: Any) -> Array:
        """One for all rows, or one for each."""
        if not self._response.dispersed:
            if weights is not None:
                raise ValueError("`weights` divide the dispersion, and this family has none.")
            return self.dispersion
        if not is_traced(self.dispersion) and np.isnan(self.dispersion):
            self._require_kind("The dispersion depends")
        precisions = self._precisions(x, weights)
        return self.dispersion if weights is None else on_host(truediv, self.dispersion, precisions)

    def _means(
        self, x: Predictors, response: Response, cases: Cases, eta: Any = None
    ) -> np.ndarray:
        data = [cases, self._eta_on_host(x) if eta is None else eta]
        found = Streamed(x.source).bare().fold(means, add, data, response)[1]
        mean, inside = map(np.array, found)
        require("x", inside, _OUTSIDE, cure=_OUTSIDE_CURE)
        return mean

    @on_any_mesh
    @computes_as_given
    def distribution(
        self, x: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None, **known: Any
    ) -> Distribution:
        """The fitted distribution of y at each row, as a batch of members. See `predict`.

        `weights` are the rows' precisions, which divide the dispersion. A fit with precision
        weights needs them if its family has one.
        """
        self._require_likelihood()
        require_same_rows(x=x, weights=weights, renumbered=True)
        predictors, response, cases = self._read(x, offset, known, exposure)
        dispersion = self._dispersions(predictors, weights)
        cases = cases._replace(y=None if weights is None else dispersion)
        member = self._on_device(_members, predictors, response, cases)
        return member._attach(response.family)

    def table(self, level: float = 0.95, *, method: str | None = None) -> Report:
        """A dict of columns with each term's estimate, Wald test and interval at this `level`.

        They use Student's t where the dispersion is estimated, and else the normal distribution.
        With robust errors or a survey's, they use t on the column `degrees_of_freedom`. A survey's
        has fewer for a term that rests on few units, unless method="wald" asks for R's figures.
        """
        self._require_kind("Tests depend")
        return summary.table(self, level, method)

    def to_frame(
        self, backend: str = "pandas", *, level: float = 0.95, method: str | None = None
    ) -> Any:
        """The `table` as a data frame of "pandas", "polars" or "pyarrow"."""
        return self.table(level, method=method).to_frame(backend)

    def ratios(self, level: float = 0.95, *, method: str | None = None) -> Report:
        """Each coefficient's exponential, with its interval and p-value. See `table`.

        By the link and the family, the column is `odds_ratio`, `rate_ratio`, `risk_ratio`,
        `hazard_ratio` or `mean_ratio`.
        """
        self._require_kind("Tests depend")
        return summary.ratios(self, level, method)

    def test(self, term: Any, *, method: str | None = None) -> HypothesisTest:
        """Wald's test that all the coefficients of a term, or of a list of terms, are zero.

        Args:
            term: As the formula has it, such as "C(region)"; or a column, or "age*region".
            method: With clusters or a survey's design, the default allows for how few units the
                covariance rests on. "wald" does not, and is R's `regTermTest`.
        """
        self._require_kind("Tests depend")
        return hypotheses.wald(self, term, method)

    def compare(self, other: "GLMFit") -> HypothesisTest:
        """The likelihood-ratio test of two nested fits to the same rows, in either order.

        It is an F test if the dispersion is estimated. With robust errors or a survey's, it has Rao
        and Scott's correction.
        """
        return hypotheses.likelihood_ratio(self, other)

    def __repr__(self) -> str:
        return "\n".join(map(str, self._summary()))

    def _repr_html_(self) -> str:
        return as_html(*self._summary())

    def _summary(self) -> list[str | Report]:
        if is_traced(self) or getattr(self.status, "shape", None) != ():
            return [super().__repr__()]
        return summary.parts(self)

    def _is_held(self) -> bool:
        return not np.any(np.finfo(np.float32).eps * np.asarray(self._cancellation) > _VISIBLE)

    def _require_unrounded(self, x: Any) -> None:
        rounded = not holds_float64(self.coefficients) or (is_traced(x) and not holds_float64(x))
        if self._needs_float64() and rounded:
            raise RoundedError(
                "The terms of this GLM's η cancel, so float32 cannot hold it, and a transform or "
                "`jax.device_put` casts to that. Use the fit eagerly and as it was made, centre "
                "the columns and `y` first, or use float64 with jax_enable_x64."
            )

    def _warn_if_cancelling(self, dtype: np.dtype) -> None:
        status = self.status
        if is_traced(status, self._cancellation) or np.ndim(status) or status.item() != Status.OK:
            return
        error = float(np.finfo(dtype).eps) * self._cancellation.item()
        if error > _VISIBLE:
            warn(
                f"The terms of η cancel, so in {dtype} a prediction may be off by "
                f"{error:.2g} times the spread of `y`. Centre the columns, or pass NumPy arrays, "
                "which are computed in float64.",
                PrecisionWarning,
            )

    def _eta_on_host(self, x: Predictors) -> np.ndarray:
        stacked, fitted = self._stacked(np).astype(float), x.fitted(self._has_intercept)
        slopes = np.zeros((len(fitted), stacked.shape[1]))
        slopes[fitted] = stacked[1:]
        return passes.scores(x.source, np.zeros(len(fitted)), slopes) + stacked[0]

    def _stacked(self, xp: Any) -> Array:
        return xp.append(self.intercept, self.coefficients).reshape(-1, self._response.core._size)

    def _read(
        self, x: Any, offset: Any, known: dict[str, Any], exposure: Any = None
    ) -> tuple[Predictors, Response, Cases]:
        others = {"offset": offset, "exposure": exposure} | known
        predictors = self._layout.at(x, others)
        self._require_unrounded((predictors.values, others))
        rows, family = predictors.values.shape[0], self._response.family
        columns = np.count_nonzero(predictors.fitted(self._has_intercept))
        if columns != len(self.coefficients):
            raise ValueError(
                f"`x` must have the {len(self.coefficients)} columns of the fit, but has shape "
                f"{predictors.values.shape}."
            )
        if predictors.table is None:
            sparse = isinstance(predictors.values, Sparse)
            require_finite("x", predictors.values.values.data if sparse else predictors.values)
        if self._has_offset and offset is None:
            raise ValueError("The fit had an offset, so pass `offset`; zeros will leave it out.")
        if self._has_exposure and exposure is None:
            raise ValueError("The fit had an exposure, so pass `exposure`; 1 gives the rate.")
        for name in {*known, *family._member._known}:
            if name not in family._member._known:
                raise TypeError(f"`{name}` is no known parameter of this family.")
            if name not in known and name not in family._known:
                raise ValueError(f"`{name}` varied by row in the fit, so pass it here too.")
        known = {name: predictors.vector(name, value) for name, value in known.items()}
        if known and not is_traced(known):
            with host_float64():
                as_parameters(family._member._constraints, known)
        shared, varying = inputs.split_known(known, rows)
        offset = inputs.read_offset(offset, exposure, predictors, self._response)
        shared = {name: value * 1.0 for name, value in shared.items()}
        return predictors, self._response.knowing(shared), Cases(None, None, offset, varying)  # type: ignore[arg-type]

    def _on_device(self, fn: Any, predictors: Predictors, response: Response, cases: Cases) -> Any:
        """`_means` or `_members`, as JAX arrays."""
        values = predictors.values
        dtype = float_dtype(values if hasattr(values, "dtype") else np.zeros(0), self.coefficients)
        if isinstance(values, jax.Array) or is_traced(self):
            self._warn_if_cancelling(dtype)
            x = as_float("x", predictors.array(self._has_intercept), dtype)
            linear = self.intercept, self.coefficients
        else:  # the product may cancel, so it is cast only afterwards
            x, linear = as_float("x", self._eta_on_host(predictors), dtype, advice=None), None
        leaves, tree = jax.tree.flatten((x, cases))

        def core(*padded: Array) -> Any:
            rows = jax.tree.unflatten(tree, padded)
            return _at_rows(fn, response, linear, self.dispersion, *rows)

        found, inside = padded_rows(core, *((a, a.ndim - 1) for a in leaves))
        require("x", inside, _OUTSIDE, cure=_OUTSIDE_CURE)
        return found


@compiled(static_argnums=0)
def _at_rows(
    fn: Any, response: Response, linear: Any, dispersion: Any, x: Array, cases: Cases
) -> Any:
    """x is η itself, unless there are an intercept and coefficients."""
    given = linear, dispersion, response.family._known, cases
    linear, dispersion, shared, cases = jax.tree.map(lambda a: jnp.asarray(a, x.dtype), given)
    if linear is not None:
        intercept, coefficients = linear
        x = dot(x, coefficients.reshape(-1, intercept.size)) + intercept.ravel()
    return fn(response.knowing(shared), cases._replace(shares=x[:, 0]), x, dispersion)


def _means(response: Response, cases: Cases, eta: Array, _: Array) -> tuple[Array, Array]:
    mean, inside = means(None, [cases, eta], None, response)[1]
    return spoil_unless(inside, mean), inside


def _members(
    response: Response, cases: Cases, eta: jax.Array, dispersion: jax.Array
) -> tuple[Any, jax.Array]:
    """`cases.y` holds each row's own dispersion, if they differ."""

    def one(response: Response, eta: jax.Array, own: jax.Array) -> tuple[Distribution, jax.Array]:
        inside = response.inside(eta)
        member = response.member(spoil_unless(inside, eta), dispersion if own is None else own)
        return member._attach(None), inside

    return over_rows(one, response, cases, eta)
