"""The columns of a table that are no predictors, since another argument gives them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from expfam_jax._core.labels import require_same_rows
from expfam_jax._glm.predictors import as_table, names_column
from expfam_jax._tables.tables import Table, is_name


def taken_from(x: Any, others: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """Their names, and any warnings.

    A table that holds `y` is the whole data, so one of its Series stands for its name. A table
    without `y` may be a choice of predictors. Arithmetic keeps a Series' name, so that is a hint.
    """
    taken, doubts = [v for name, v in others.items() if names_column(name, v)], list[str]()
    labels = {name: _label_of(name, value, x) for name, value in others.items()}
    if all(label is None for label in labels.values()) or (table := as_table(x)) is None:
        return taken, doubts
    require_same_rows(x=x, **others, renumbered=True)
    whole = names_column("y", others["y"]) or labels["y"] in table.names
    found = {n: label for n, label in labels.items() if label is not None and label in table.names}
    same = {name: _is_column(table, label, others[name], name) for name, label in found.items()}
    named, taken = set(taken), taken + [found[name] for name in found if whole and same[name]]
    for name, label in found.items():
        said = f"`{name}` is {'named after ' * (not same[name])}column {label!r}"
        said += ", which is a predictor too."
        cure = f"Drop that column from `x`{f', or pass {name}={label!r}' * same[name]}."
        keep = f"To keep it as a predictor, pass `{name}` with no name, as `numpy.array(...)`."
        if name == "y" and label not in named:
            doubts.append(f"{said}{' It was left out.' * same[name]} {cure}")
        elif label in taken or (name == "cluster" and not whole and not table.is_numeric(label)):
            continue  # the latter is a chosen factor, with errors clustered on it
        elif same[name] or name not in ("weights", "cluster"):
            raise ValueError(f"{said} {cure} {keep}")
        elif whole:  # these two are often a function of a predictor
            doubts.append(f"{said} {cure} {keep}")
    return taken, doubts


def _label_of(argument: str, value: Any, x: Any) -> Any:
    """The name of a pandas, Polars or Arrow column, or the key of this very array in a dict."""
    if value is None or np.isscalar(value):
        return None
    # A plain array is the way to cluster on a predictor.
    if isinstance(x, Mapping) and (argument != "cluster" or hasattr(value, "name")):
        for key, column in x.items():
            if column is value:
                return key
    label = getattr(value, "name", getattr(value, "_name", None))
    return label if is_name(label) else None


def _is_column(table: Table, label: Any, value: Any, argument: str) -> bool:
    if np.ndim(value) != 1 or len(value) != table.rows:
        return False
    return np.array_equal(table.column(value, argument), table.column(label))
