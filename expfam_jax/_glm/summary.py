"""A `GLMFit`'s table of tests, and its printed summary."""

from typing import Any

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.errors import Status
from expfam_jax._core.report import Report
from expfam_jax._glm.links import link_of
from expfam_jax._glm.weights import UNSTATED
from expfam_jax._inference.wald import Wald
from expfam_jax.families import (
    Bernoulli,
    Binomial,
    Categorical,
    Distribution,
    Geometric,
    Multinomial,
    NegativeBinomial,
    Poisson,
)


def freedom_of(fit: Any) -> float:
    """Of the Student's t of its tests and intervals."""
    if fit._clusters:
        return fit._clusters - 1.0
    if fit._clusters is None and not (fit._response.dispersed or fit._by_design):
        return np.inf
    return float(fit.degrees_of_freedom)


def wald_of(fit: Any, method: str | None) -> Wald:
    """Of the intercept, even if there is none, and of each coefficient."""
    errors = np.append(fit.intercept_error, fit.standard_errors).astype(float)
    estimates = np.asarray(fit._stacked(np), float).ravel()
    wald = Wald(estimates, errors, np.full(len(errors), freedom_of(fit)))
    if (method is not None and as_choice("method", method, ("wald",))) or fit._widened is None:
        return wald
    spread, freedom = np.asarray(fit._widened, float)
    with np.errstate(all="ignore"):
        return wald._replace(freedom=freedom).allowing_for(spread)


def table(fit: Any, level: float, method: str | None) -> Report:
    columns, skip = _estimates(fit), 0 if fit._has_intercept else fit._response.core._size
    wald = Wald._make(each[skip:] for each in wald_of(fit, method))  # type: ignore[index]
    with np.errstate(all="ignore"):
        (statistic, p_value), (lower, upper) = wald.test(), wald.interval(level)
    columns |= {"standard_error": wald.standard_error, "statistic": statistic}
    if fit._by_design or fit._clusters is not None:
        columns["degrees_of_freedom"] = wald.freedom
    return Report(columns, p_value=p_value, lower=lower, upper=upper)


def ratios(fit: Any, level: float, method: str | None) -> Report:
    link, member = link_of(fit._response), fit._response.family._member
    if link == "logit" or member in (Categorical, Multinomial):
        name = "odds_ratio"
    elif link == "cloglog":
        name = "hazard_ratio"
    elif link == "log":
        counts = issubclass(member, Poisson | NegativeBinomial | Geometric)
        name = (
            "risk_ratio"
            if member in (Bernoulli, Binomial)
            else "rate_ratio"
            if counts
            else "mean_ratio"
        )
    else:
        raise ValueError(
            'A coefficient gives a ratio only under the link "logit", "log" or "cloglog". Use '
            "`table` or `marginal_effects`."
        )
    whole, skip = table(fit, level, method), fit._has_intercept * fit._response.core._size
    logs = {name: whole["estimate"], "lower": whole["lower"], "upper": whole["upper"]}
    with np.errstate(over="ignore"):
        found = {heading: np.exp(values[skip:]) for heading, values in logs.items()}
    return Report(term=whole["term"][skip:], **found, p_value=whole["p_value"][skip:])


def _estimates(fit: Any) -> Report:
    k, skip = fit._response.core._size, int(not fit._has_intercept)
    names = ["intercept", *fit.terms][skip:]
    terms = names if k == 1 else [f"{name}[{j}]" for name in names for j in range(k)]
    return Report(term=terms, estimate=np.asarray(fit._stacked(np), float)[skip:].ravel())


def parts(fit: Any) -> list[str | Report]:
    """The lines and the table of its summary."""
    response, status = fit._response, Status(int(fit.status))
    member = response.family._member
    title = "GLM" if member._mean is Distribution._mean else f"{member.__name__} GLM"
    if not response.has_likelihood:
        title = f"{type(response.canonical).__name__} GLM"
    if response.canonical is not response:
        title += f" with the {link_of(response)} link"
    ending = "separated, no maximum" if status == Status.INFEASIBLE else status.name
    deviance = "undefined" if np.isnan(fit.deviance) else f"{fit.deviance:.6g}"
    if fit._weight_kind == UNSTATED:
        cure = 'For errors and tests, pass a `weight_kind`: "frequency", "precision" or "sampling".'
        return [
            f"{title} on weighted rows: {ending}",
            _estimates(fit),
            f"deviance {deviance}",
            cure,
        ]
    if fit._by_design:
        return [f"{title} on {fit.count:,.10g} rows: {ending}", fit.table(), "design-based errors"]
    kind = f", with {fit._weight_kind} weights" * (fit._weight_kind != "frequency")
    residual = "residual " * bool(fit._clusters)
    lines: list[str | Report] = [
        f"{title} on {fit.count:,.10g} observations{kind}: {ending}",
        fit.table(),
        f"deviance {deviance} on {fit.degrees_of_freedom:,.7g} {residual}degrees of freedom"
        + f", dispersion {fit.dispersion:.6g}" * response.dispersed,
    ]
    if not np.isnan(fit.log_likelihood):
        lines.append(f"log-likelihood {fit.log_likelihood:.6g}, AIC {fit.aic:.6g}")
    return [*lines, *_notes(fit)]


def _notes(fit: Any) -> list[str]:
    notes, excess = [], fit.overdispersion
    if fit._fits_count:
        notes.append(f"total_count {fit.total_count:.6g}")
    if fit._clusters is not None:
        notes.append("robust errors" + f", on {fit._clusters:,} clusters" * bool(fit._clusters))
    if excess is not None and np.isfinite(excess):
        notes.append(
            f"overdispersion {excess:.3g} (Pearson's statistic over its degrees of freedom)"
        )
        if fit._clusters is None and excess > 1.1 + 3 * (2 / fit.degrees_of_freedom) ** 0.5:
            notes.append(
                "The counts vary more than this family allows, so the errors should be about "
                f'{excess**0.5:.1f} times as large. Pass errors="robust".'
            )
    return notes
