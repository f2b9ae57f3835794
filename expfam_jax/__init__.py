"""Exponential families, maximum entropy and kernels in JAX."""

import importlib as _importlib
import typing as _typing

from expfam_jax._core.errors import ConvergenceError, InfeasibleError, PrecisionWarning, Status
from expfam_jax._core.pickling import restore
from expfam_jax._core.public import publish as _publish
from expfam_jax._load import load

if _typing.TYPE_CHECKING:
    from expfam_jax import families, kernels, maxent, models, optimize

__all__ = [
    "ConvergenceError",
    "InfeasibleError",
    "PrecisionWarning",
    "Status",
    "families",
    "kernels",
    "load",
    "maxent",
    "models",
    "optimize",
    "restore",
]
_publish(globals())


def __getattr__(name: str) -> _typing.Any:
    """Each part is loaded when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
