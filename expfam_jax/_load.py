"""Opening older pickles, which name private files and fields that have changed."""

import functools
import importlib
import os
import pickle
from collections.abc import Callable
from typing import IO, Any

from expfam_jax._core.pytree import unpickled_array

MOVED: dict[str, str] = {
    **{f"_rows.{n}": f"_tables.{n}" for n in ("tables", "columns", "levels", "spelling", "terms")},
    **{f"families._glm.{n}": f"_glm.{n}" for n in ("links", "predictors", "response", "result")},
    **{f"maxent._inference.{n}": f"_inference.{n}" for n in ("design", "estimate", "regression")},
    "families._catalogue.power_mean": "families._catalogue.weibull",
    "families._evaluation": "families._base.evaluation",
    "families._moments": "families._fitting.moments",
    "families._natural_member": "families._family",
    "families._product": "families._custom.product",
    "families._table": "families._custom.table",
    "kernels._algebra": "kernels._kernel",
    "kernels._centring": "kernels._matrices.centring",
    "kernels._features": "kernels._features.maps",
    "kernels._function.Function": "kernels._kernel.Function",
    "kernels._nystrom": "kernels._features.nystrom",
    "maxent._boundary": "maxent._feasibility.boundary",
    "maxent._calibrate._new_rows": "maxent._survey.part.new_rows",
    "maxent._coded": "_rows.sources",
    "maxent._coded.Mixed": "_rows.sources.Joined",
    "maxent._density_input": "maxent._density.input",
    "maxent._density_tilt": "maxent._density.tilt",
    "maxent._effects.Arm": "maxent._balance.means.Arm",
    "maxent._features": "_rows.sources",
    "maxent._penalty": "maxent._dual.penalty",
    "maxent._problem.Fit": "maxent._dual.rounds.Fit",
    "maxent._problem.Problem": "maxent._dual.problem.Problem",
    "maxent._quadrature": "maxent._density.quadrature",
    "maxent._report.BalanceTable": "_core.report.Report",
    "maxent._tables": "_tables.tables",
    "maxent._terms": "_tables.terms",
    "maxent._terms._Product": "_rows.sources.Product",
    "models._glm.response": "_glm.response",
}
"""Where a private module, or one name in it, is now. Public names are found without an entry."""

CHANGED: dict[str, Callable[..., Any]] = {
    "maxent._coded._Joint": lambda *_: None,
    "maxent._coded.Coded": lambda factors, joints: restored("_rows.sources.Coded", factors=factors),
    "maxent._features.Subset": lambda features, index: _find("_rows.sources.subset")(
        features, index
    ),
    "maxent._estimates.Regression": lambda **_: restored("_load._Outdated"),
}
"""By its old path, what builds today's object from a class whose fields changed, or that is gone.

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
    for thing in unpickler.memo.copy().values():  # type: ignore[attr-defined]
        if type(thing).__module__.startswith("expfam_jax.families"):
            _complete_family(thing)
        elif type(thing).__name__ in ("Calibration", "Balance"):
            for cached in ("_regression", "_regressions"):
                vars(thing).pop(cached, None)
            _complete_calibration(thing)
    return result


def restored(path: str, /, **fields: Any) -> Any:
    """An instance with these fields of the class at a path below the package."""
    thing = object.__new__(_find(path))
    vars(thing).update(fields)
    return thing


class _Outdated:
    """Stands in for a cache, which is dropped and made anew when it is needed."""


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
        naming = _find("maxent._feasibility.failure.Naming")(labels, labels)
        population, prior_total = fields["population"], read_rows.args[3]
        sizes = population, population != prior_total, prior_total
        part = _find("maxent._survey.part.Part")(
            fields.pop("_weighting"), naming, read_rows, *sizes
        )
        fields["_parts"] = [part]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        top, _, below = module.partition(".")
        if (top, name) == ("jax", "_reconstruct_array"):  # which would round float64
            return functools.partial(unpickled_array, super().find_class(module, name))
        if top != "expfam_jax" or "._" not in module:
            return super().find_class(module, name)
        path, package = f"{below}.{name}", below.partition(".")[0]
        if path in CHANGED:
            return _stand_in(CHANGED[path])
        if path in MOVED:
            return _find(MOVED[path])
        package = {"_glm": "models", "_inference": "maxent"}.get(package, package)
        public = importlib.import_module(top if package == "_core" else f"{top}.{package}")
        if name in getattr(public, "__all__", ()):
            return getattr(public, name)
        return super().find_class(f"{top}.{MOVED.get(below, below)}", name)


def _find(path: str) -> Any:
    module, _, name = f"expfam_jax.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def _stand_in(convert: Callable[..., Any]) -> type:
    class StandIn:
        def __new__(cls, *fields: Any) -> Any:
            return convert(*fields) if fields else super().__new__(cls)

        def __setstate__(self, fields: dict[str, Any]) -> None:
            # Others may refer to this object already, so it becomes the new one in place.
            new = convert(**fields)
            self.__dict__, self.__class__ = vars(new), type(new)

    return StandIn
