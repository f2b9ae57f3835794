"""Checks on the data that a prior is given: rows with weights, or a summary."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_counts,
    as_float,
    as_numbers,
    is_traced,
    readable,
    require,
    require_finite,
)
from expfam_jax._core.labels import (
    Labels,
    columns_by_name,
    columns_of,
    common_labels,
    require_same_rows,
)
from expfam_jax._core.pytree import Pytree
from expfam_jax.families._base import same_definition
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import Summary


def as_rows(family: Family, x: Any, weights: Any, dtype: np.dtype) -> tuple[Array, Array | None]:
    x = family._as_rows(x, dtype)
    return x, None if weights is None else as_counts("weights", weights, dtype, len(x))


def as_weight_columns(weights: Any, dtype: np.dtype, rows: int) -> Array:
    """Weights with batch axes. A column may be zero, or nearly so, as responsibilities can be."""
    weights = as_numbers("weights", weights)
    if len(weights) != rows or not weights.size:
        raise ValueError(
            f"`weights` must have a row for each row of `x`, shape ({rows}, ...), and at least one "
            f"column, but has shape {weights.shape}."
        )
    if not is_traced(weights):
        host = readable(weights)
        require_finite("weights", host)
        require("weights", host >= 0, "not be negative", host, "Use zero to leave a row out.")
    return as_float("weights", weights, dtype, advice=None)


def in_order(model: Any, x: Any, known: dict[str, Any]) -> Any:
    """The data, with their columns in the order of those that the model has seen."""
    if isinstance(x, Summary):
        labels_after(model, x)
        return x
    if (
        known and columns_of(x) is None and not ("loc" in known and model._likelihood._event_ndim)
    ):  # a known parameter then goes with the rows
        require_same_rows(x=x, **known)
    return columns_by_name("x", x, model._labels)


def labels_after(model: Pytree, x: Any) -> Labels:
    if isinstance(x, Summary):
        return common_labels(("the prior", model._labels), ("x", x._labels))
    return model._labels or columns_of(x)


def require_summary(family: Family, summary: Summary, weights: Any) -> None:
    if weights is not None:
        raise TypeError("`weights` cannot be applied to a Summary. Pass them to `summarize`.")
    if not same_definition(family, summary.family):
        raise TypeError(
            f"`x` must be a summary by {family}, but is one by another, {summary.family}. "
            "Summarise by the likelihood's family, with its `num_classes=` if it takes that."
        )


def require_held(held: Array, dtype: np.dtype) -> None:
    if not is_traced(held) and not readable(held).all():
        where = f" of batch entry {np.argwhere(~np.asarray(held))[0].tolist()}" if held.ndim else ""
        raise ValueError(
            f"The posterior{where} does not fit in {dtype}: a parameter overflows, or a matrix is "
            "singular within rounding. Rescale `x`, or give the prior a location and scale nearer "
            f"those of `x`{', or use float64' * (dtype == np.float32)}."
        )


def cast(tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)
