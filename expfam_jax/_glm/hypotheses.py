"""Joint tests in a GLM: Wald's of some terms, and the likelihood ratio of two nested fits."""

from typing import Any

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._glm import summary, terms
from expfam_jax._glm.delta import covariance_root
from expfam_jax._glm.kept import kept_by
from expfam_jax._glm.links import link_of
from expfam_jax._glm.population import own_rows
from expfam_jax._glm.predictors import Predictors
from expfam_jax._inference.hypotheses import HypothesisTest, f_test, rao_scott_test
from expfam_jax._rows import passes
from expfam_jax._rows.fold import add
from expfam_jax._rows.regression import LeastSquares
from expfam_jax._rows.sources import as_array
from expfam_jax._rows.streamed import Streamed
from expfam_jax._tables.tables import some

_ENTRIES = 2**20


def wald(fit: Any, given: Any, method: str | None) -> HypothesisTest:
    plain = method is not None and as_choice("method", method, ("wald",))
    names, size = given if isinstance(given, list) else [given], fit._response.core._size
    if not names:
        raise ValueError("`term` must name at least one term of the model.")
    if fit.covariance is None:
        raise ValueError(
            "A Wald test needs the coefficients' covariance, which a fit lacks under an L1 "
            "penalty, or with over 2,000 levels in a factor. For the latter, use `compare`."
        )
    columns = {j for name in names for j in fit._named_layout.group(name, fit._has_intercept)}
    places = ((np.array(sorted(columns))[:, None] + 1) * size + np.arange(size)).ravel()
    errors, count = np.sqrt(np.diagonal(np.asarray(fit.covariance, float)))[places], len(places)
    if (unknown := ~(np.isfinite(errors) & (errors > 0))).any():
        loose = dict.fromkeys(fit.terms[j // size - 1] for j in places[unknown])
        raise ValueError(f"{some(list(loose))} has no standard error, so there is no test.")
    axes, lengths, _ = np.linalg.svd(covariance_root(fit)[0][places] / errors[:, None], False)
    freedom, clustered = summary.freedom_of(fit), bool(fit._by_design or fit._clusters)
    if len(lengths) < count or (clustered and lengths[-1] < 1e-7 * lengths[0]):
        raise ValueError(
            f"There are too few sampling units to test {count} coefficients at once, since their "
            "covariance is singular. Test fewer, or use `compare`."
        )
    scaled = np.asarray(fit._stacked(np), float).ravel()[places] / errors
    statistic = np.mean((scaled @ axes / lengths) ** 2)
    name = f"Wald's test of {some(names)}"
    if plain or not clustered:
        return f_test(name, statistic, count, freedom)
    if fit._widened is not None:
        each = np.take(summary.wald_of(fit, None).freedom, places)
        return f_test(name, statistic, count, float(1 / np.mean(1 / each)))
    # Hotelling's T², since the covariance is itself estimated from few units.
    return f_test(name, statistic * (freedom - count + 1) / freedom, count, freedom - count + 1)


def likelihood_ratio(one: Any, other: Any) -> HypothesisTest:
    _require_alike(one, other)
    full, reduced = sorted((one, other), key=_parameters, reverse=True)
    (x, cases), (smaller, others) = (own_rows(fit, needed=True) for fit in (full, reduced))  # type: ignore[misc]
    weights = _require_same_rows(full, cases, others)
    count = round(_parameters(full) - _parameters(reduced))
    offsets = [0 if each.offset is None else each.offset for each in (others, cases)]
    if count < 1 or not _spans(
        full, x, weights, reduced._eta_on_host(smaller) + offsets[0] - offsets[1]
    ):
        raise ValueError(
            "The fits are not nested: one must have fewer parameters, and be a special case of the "
            "other. Compare each with a model that has the terms of both."
        )
    gain = max(float(reduced.deviance - full.deviance), 0)
    if full._fits_count or reduced._fits_count or np.isnan(full.deviance):
        gain = max(2 * float(full.log_likelihood - reduced.log_likelihood), 0)
    name, freedom = "The likelihood-ratio test", summary.freedom_of(full)
    if not full._by_design and full._clusters is None:
        return f_test(name, gain / count / float(full.dispersion), count, freedom)
    effects = _design_effects(full, x, reduced, smaller, cases, weights)[-count:]
    return rao_scott_test(f"{name}, with Rao and Scott's correction", gain, effects, freedom)


def _parameters(fit: Any) -> float:
    if fit._by_design:
        return fit._cached("whitening", lambda: fit._basis).shape[1]
    return float(fit.count - fit.degrees_of_freedom)


def _require_alike(one: Any, other: Any) -> None:
    if type(other) is not type(one):
        raise TypeError(f"`other` must be the fit of another GLM, but is a {type(other).__name__}.")
    for fit in (one, other):
        fit._require_kind("Tests depend")
        errors = np.append(fit.standard_errors, fit.intercept_error if fit._has_intercept else [])
        if (
            abs(_parameters(fit) - round(_parameters(fit))) > 1e-3
            or np.isnan(errors).all()
            or not fit.ok
        ):
            raise ValueError(
                "A likelihood-ratio test needs two fits that are `ok`, with no penalty."
            )
        if kept_by(fit) is None:
            raise ValueError(
                "`compare` checks that the fits are nested, for which it needs their rows. A copy "
                "or a pickle of a fit has none, so fit again, or use `test`."
            )

    def kind(fit: Any) -> Any:
        response = fit._response
        known = {} if one._fits_count and other._fits_count else response.family._known
        family = type(response.canonical), response.family._member, link_of(response)
        return family, {name: float(value) for name, value in known.items()}

    if kind(one) != kind(other) or (
        one._fits_count and (one._by_design or one._clusters is not None)
    ):
        raise ValueError(
            "Both fits must have the same family, link and known parameters. With robust or survey "
            "errors, give both negative binomials the larger fit's `total_count`."
        )
    if len({(fit._by_design, fit._clusters, fit._weight_kind) for fit in (one, other)}) > 1:
        raise ValueError("Both fits must have the same kind of weights and of errors.")


def _require_same_rows(fit: Any, cases: terms.Cases, others: terms.Cases) -> np.ndarray:
    """The weights, on the scale of the deviance."""
    pairs: dict[str, Any] = {
        "responses": (cases.y, others.y),
        "weights": (cases.shares, others.shares),
    }
    pairs |= {f"`{name}`": (value, others.known.get(name)) for name, value in cases.known.items()}
    for what, (ours, theirs) in pairs.items():
        if np.shape(ours) != np.shape(theirs) or not (
            ours is None or np.allclose(ours, theirs, 1e-9, 0)
        ):
            raise ValueError(
                f"The fits have different rows or {what}. If values are missing, select the rows "
                "that are complete for the larger model, and fit both to those."
            )
    weights = (
        np.ones(round(float(fit.count)))
        if cases.shares is None
        else np.asarray(cases.shares, float)
    )
    return weights * (float(fit.count) / weights.sum() if fit._weight_kind == "sampling" else 1)


def _spans(fit: Any, x: Predictors, weights: np.ndarray, eta: np.ndarray) -> bool:
    """Whether a fit's columns can give this η."""
    shares, fitted = weights / weights.sum(), x.fitted(fit._has_intercept)
    squares = LeastSquares(x.source, shares, fitted, np.zeros(len(fitted)))
    for values in eta.T:
        slopes, mean = squares.slopes(values), shares @ values
        residuals = values - mean - passes.scores(x.source, squares.mean, slopes)
        if shares @ residuals**2 > 1e-12 * (shares @ (values - mean) ** 2) + 1e-26 * mean**2:
            return False
        has_constant = fit._has_intercept or any(x.variables.values())
        if not has_constant and abs(mean - squares.mean @ slopes) > 1e-6 * abs(values).max():
            return False
    return True


def _design_effects(
    full: Any,
    x: Predictors,
    reduced: Any,
    smaller: Predictors,
    cases: terms.Cases,
    weights: np.ndarray,
) -> np.ndarray:
    """The robust covariance over the model's, along what only the full fit can move; ascending."""
    if full.covariance is None or not np.isfinite(full.covariance).all():
        raise ValueError("Some terms of the larger fit have no robust error, so there is no test.")
    bases = covariance_root(full)[0], reduced._cached("whitening", lambda: reduced._basis)
    data = cases._replace(y=None), full._eta_on_host(x)
    curvatures = Streamed(x.source).bare().fold(terms.curvatures, add, data, full._response)[1]
    size, split = curvatures.shape[1], bases[0].shape[1]
    gram, step = 0, max(_ENTRIES // (size * len(bases[0])), 1)
    for part in (slice(start, start + step) for start in range(0, len(weights), step)):
        moves = []
        for fit, own, basis in zip((full, reduced), (x, smaller), bases, strict=True):
            rows = as_array(own.source.take(part))[:, own.fitted(fit._has_intercept)]
            basis = np.asarray(basis, float).reshape(rows.shape[1] + 1, size, -1)
            moves.append(np.tensordot(rows, basis[1:], 1) + basis[0])
        both = np.concatenate(moves, axis=-1)
        pulled = np.einsum("i,iab,ibp->iap", weights[part], curvatures[part], both)
        gram = gram + np.tensordot(both, pulled, ((0, 1), (0, 1)))
    own, across, rest = gram[:split, :split], gram[:split, split:], gram[split:, split:]  # type: ignore[index]
    return np.linalg.eigvalsh(own - across @ np.linalg.pinv(rest, 1e-12, hermitian=True) @ across.T)
