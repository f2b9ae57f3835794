"""The terms that `balance` makes of its covariates: powers, levels and products."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expfam_jax._core.memory import require_room
from expfam_jax._tables.tables import Levels, Table, some
from expfam_jax._tables.terms import Term

# Higher powers are collinear in float64.
_MOST_MOMENTS = 20


def expand(
    table: Table, covariates: list[Any], categorical: list[Any], moments: Any, interactions: Any
) -> tuple[list[Term], dict[Any, Levels]]:
    """The terms to balance, and the factors that were read to find their levels."""
    powers = _powers(moments, covariates)
    if interactions is True:
        _require_few(len(covariates) * (len(covariates) + 1) // 2, table.rows)
    if strays := [name for name in categorical if name not in covariates]:
        raise ValueError(f"`categorical` names {some(strays)}. Add them to `covariates`.")
    known: dict[Any, Levels] = {}

    def is_factor(name: Any) -> bool:
        return name in categorical or not table.is_numeric(name)

    def term(names: Sequence[Any], label: Any) -> Term:
        factors = tuple(dict.fromkeys(filter(is_factor, names)))
        numeric = tuple(name for name in names if name not in factors)
        if not factors:
            return Term(label, numeric)
        key = factors[0] if len(factors) == 1 else factors
        if key not in known:
            known[key] = table.levels(key)
        return Term(label, numeric, key, tuple(known[key].names))

    terms = [term([name], name) for name in covariates]
    for name in (name for name in covariates if powers[name] > 1):
        if is_factor(name) and isinstance(moments, Mapping):
            raise ValueError(f"`moments` names {name!r}, which is a factor and has no powers.")
        if not is_factor(name):
            values = table.numbers(name)
            # The powers of a column with two values say nothing that its mean does not.
            if np.any((values != values.min()) & (values != values.max())):
                terms += [term([name] * p, f"{name}^{p}") for p in range(2, powers[name] + 1)]
    products = itertools.combinations(covariates, 2) if interactions is True else interactions or ()
    for names in products:
        if not isinstance(names, tuple | list) or len(names) < 2:
            raise ValueError(
                f"`interactions` must be True or a list of tuples of columns, but holds {names!r}."
            )
        terms.append(term(names, "*".join(map(str, names))))
    _require_few(len(terms), table.rows)
    return terms, known


def crossed(terms: list[Term], table: Table, by: Any) -> list[Term]:
    """The levels of `by`, and each term within each of them."""
    groups, out = table.crossing(by) or (by,), []
    for term in [Term(by), *terms]:
        own = () if term.factor is None else table.crossing(term.factor) or (term.factor,)
        factors = tuple(dict.fromkeys((*groups, *own)))
        key = factors[0] if len(factors) == 1 else factors
        out.append(term._replace(factor=key, levels=tuple(table.levels(key).names)))
    _require_few(sum(len(term.levels) for term in out), table.rows)
    return out


def _powers(moments: Any, covariates: list[Any]) -> dict[Any, int]:
    chosen = moments if isinstance(moments, Mapping) else dict.fromkeys(covariates, moments)
    if strays := [name for name in chosen if name not in covariates]:
        raise ValueError(f"`moments` names {some(strays)}. Add them to `covariates`.")
    for power in chosen.values():
        if not isinstance(power, int | np.integer) or power < 1:
            raise ValueError(f"`moments` must be a positive integer, but it is {power!r}.")
        if power > _MOST_MOMENTS:
            raise ValueError(
                f"`moments` is {power:,}, but can be at most {_MOST_MOMENTS}. To balance a whole "
                "distribution, pass kernel=True."
            )
    return dict.fromkeys(covariates, 1) | dict(chosen)


def _require_few(terms: int, rows: int) -> None:
    cure = "Use fewer `covariates` or `moments`, or list only some `interactions`."
    if terms > max(rows, 1000):
        raise ValueError(f"{terms:,} terms cannot be balanced with {rows:,} rows. {cure}")
    require_room("The terms' covariance", (terms, terms), np.float64, cure, copies=4, host=True)


def require_overlap(
    factors: dict[Any, Levels], arms: dict[Any, np.ndarray], reference: np.ndarray
) -> None:
    """Refuse a factor that is more like an identifier, before the solver spends long on it."""
    for key, (codes, names) in factors.items():
        if len(names) < min(len(codes), 100):
            continue
        wanted = np.bincount(codes, reference, len(names)) > 0
        for arm, rows in arms.items():
            lacking = np.sum(wanted & (np.bincount(codes[rows], minlength=len(names)) == 0))
            if lacking > wanted.sum() / 2:
                raise ValueError(
                    f"The factor {key!r} has {len(names):,} levels in {len(codes):,} rows, and arm "
                    f"{arm!r} lacks {lacking:,} of those to balance. Drop it from `covariates`, "
                    "merge its levels, or convert it to numbers."
                )


def centred(terms: list[Term], table: Table, weights: np.ndarray) -> list[Term]:
    """Form powers and products about the means under `weights`; those of a year would cancel.

    That poses the same problem only if the term's lower-order terms are all there, so a product
    that lacks them stays raw.
    """

    def key(term: Term, numeric: Sequence[Any]) -> Any:
        factors = term.factor if isinstance(term.factor, tuple) else (term.factor,)
        return frozenset(factors), frozenset(Counter(numeric).items())

    present = {key(term, term.numeric) for term in terms} | {key(Term(None), ())}

    def is_complete(term: Term) -> bool:
        powers = Counter(term.numeric)
        lower = itertools.product(*(range(power + 1) for power in powers.values()))
        parts = (list(Counter(dict(zip(powers, p, strict=True))).elements()) for p in lower)
        return all(key(term, part) in present for part in parts)

    chosen = [len(t.numeric) + (t.factor is not None) > 1 and is_complete(t) for t in terms]
    names = {name for term in itertools.compress(terms, chosen) for name in term.numeric}
    means = {name: float(weights @ table.numbers(name)) for name in names}
    return [
        term._replace(origins=tuple(means[name] for name in term.numeric)) if centre else term
        for term, centre in zip(terms, chosen, strict=True)
    ]
