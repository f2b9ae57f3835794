"""Opening older pickles, which name private files and fields that have changed."""

import functools
import importlib
import os
import pickle
from collections.abc import Callable
from typing import IO, Any, Self

from expfam_jax._core.names import find
from expfam_jax._core.pickling import jax_array

RENAMED: dict[str, str] = {
    **{
        f"{file}.{n}": f"{n}Source"
        for file in ("coded", "features", "sources", "terms")
        for n in ("Coded", "Columns", "Dense", "Joined", "Product", "Sparse")
    },
    **{
        f"{file}.{n}": f"{n}Kernel"
        for file in ("algebra", "kernel")
        for n in ("Columns", "Product")
    },
    **{
        f"product.{n}": f"product_{n}"
        for n in ("domain", "log_base", "log_partition", "statistic", "support")
    },
    **{
        f"member.{n}": f"kernel_{n}"
        for n in ("expected_log_base", "is_resolved", "log_base", "statistic")
    },
    "coded.Mixed": "JoinedSource",
    "design.Design": "SurveyDesign",
    "evaluation.Estimate": "MonteCarloEstimate",
    "family.draw": "row_draw",
    "family.entry": "row_entry",
    "input.evaluate": "given_features",
    "input.products": "monomial_features",
    "input.standardised": "standardised_features",
    "margins.Request": "MarginsRequest",
    "nodes.Rule": "KernelRule",
    "nodes.Space": "KernelSpace",
    "pairs.Side": "NetworkSide",
    "problem.Problem": "DualProblem",
    "quadrature.Cells": "DensityCells",
    "report.BalanceTable": "Report",
    "rounding.Source": "Float64Recipe",
    "rounding.on_host": "float64_on_host",
    "table.Table": "PointTable",
    "table.log_partition": "table_log_partition",
    "tables.Gathered": "GatheredColumn",
    "tables.Table": "DataTable",
    "to_numpyro.Member": "NumPyroMember",
    "truncated.Open": "OpenEnds",
    "truncated.a": "truncated_log_partition",
    "truncated.domain": "truncated_domain",
    "truncated.log_h": "truncated_log_base",
    "truncated.phi": "truncated_statistic",
    "truncated.support": "truncated_support",
}
"""By the file that held it then and its name there, a stored name that differs from that name."""

_IN_CACHES = """
    _rows.blocks.ColumnMajor _rows.losses.Squares _rows.objective.Coordinates
    _rows.objective.Objective _rows.regression.LeastSquares _rows.regression._Ridge
    _rows.sources.Room _rows.streamed.Streamed maxent._estimates.Regression
    maxent._inference.regression.Leverage maxent._inference.regression.Regression
"""

CHANGED: dict[str, Any] = {
    "maxent._coded._Joint": lambda *_: None,
    "maxent._coded.Coded": lambda factors, joints: restored("CodedSource", factors=factors),
    "maxent._features.Subset": lambda features, index: find("subset")(features, index),
}
"""By its old path, a function that builds today's object from a class that changed or is gone.

It gets the stored fields, already converted: by position from a named tuple, and else by keyword.
From keywords it must return an instance of a plain class; `restored` makes one.
"""


def load(file: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Read a pickle, even one written by an earlier version of this library.

    As with `pickle.load`, a file can run any code, so open only those that you trust.

    Args:
        file: A path, or a file that is open for reading bytes.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return load(opened)
    unpickler = _Unpickler(file)
    result = unpickler.load()
    for thing in unpickler.memo.copy().values():
        if type(thing).__module__.startswith("expfam_jax.families"):
            _complete_family(thing)
        elif type(thing).__name__ in ("Calibration", "Balance", "DoseResponse"):
            for cached in ("_regression", "_regressions"):
                vars(thing).pop(cached, None)
        if type(thing).__name__ == "Calibration":
            _complete_calibration(thing)
    return result


def restored(name: str, /, **fields: Any) -> Any:
    """An instance with these fields of the class that has this stored name."""
    thing = object.__new__(find(name))
    vars(thing).update(fields)
    return thing


class _Outdated:
    """Stands in for a cache, which is dropped and made anew when it is needed."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls)


def _complete_family(thing: Any) -> None:
    """A family's table or parts were held only in the arguments of its functions.

    `CHANGED` cannot serve, since old and new pickles give `Family` the same path.
    """
    fields = getattr(thing, "__dict__", {})
    if "_functions" in fields and "_data" not in fields and "_counted" not in fields:
        given, statistic = (fields["_functions"][n].args for n in ("log_partition", "statistic"))
        fields["_data"] = {
            "TableMember": given[:1],
            "_RowMember": given,
            "KernelMember": statistic + given,
            "Product": next(iter(given), None),
        }.get(fields["_member"].__name__)


def _complete_calibration(thing: Any) -> None:
    """A calibration had no groups, and held its one problem itself."""
    fields = vars(thing)
    if "_weighting" in fields:
        labels, read_rows = fields.pop("_labels"), fields.pop("_read_rows")
        naming = find("Naming")(labels, labels)
        population, prior_total = fields["population"], read_rows.args[3]
        sizes = population, population != prior_total, prior_total
        part = find("Part")(fields.pop("_weighting"), naming, read_rows, *sizes)
        fields["_parts"] = [part]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        top, _, below = module.partition(".")
        if (top, name) == ("jax", "_reconstruct_array"):  # which would round float64
            return _old_array
        if top != "expfam_jax" or "._" not in module:
            return super().find_class(module, name)
        if (path := f"{below}.{name}") in CHANGED:
            return _stand_in(CHANGED[path])
        if path in _IN_CACHES.split():
            return _Outdated
        package = below.partition(".")[0]
        public = importlib.import_module(top if package[0] == "_" else f"{top}.{package}")
        if name in public.__all__:
            return getattr(public, name)
        own, *inner = name.lstrip("_").split(".")
        file = module.rpartition(".")[2].lstrip("_")
        try:
            return functools.reduce(getattr, inner, find(RENAMED.get(f"{file}.{own}", own)))
        except LookupError:
            return super().find_class(module, name)


def _old_array(build: Callable[..., Any], arguments: Any, state: Any, kind: dict[str, Any]) -> Any:
    values = build(*arguments)
    values.__setstate__(state)
    return jax_array(values, kind["weak_type"])


def _stand_in(convert: Callable[..., Any]) -> type:
    class StandIn:
        def __new__(cls, *fields: Any) -> Any:
            return convert(*fields) if fields else super().__new__(cls)

        def __setstate__(self, fields: dict[str, Any]) -> None:
            # Others may refer to this object already, so it becomes the new one in place.
            new = convert(**fields)
            self.__dict__, self.__class__ = vars(new), type(new)

    return StandIn
