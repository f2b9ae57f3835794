"""A plugin for mypy, which otherwise takes `abs` of a JAX or NumPy array for an `object`."""

from collections.abc import Callable

from mypy.plugin import FunctionContext, Plugin
from mypy.types import Type, UnionType, get_proper_type


def _keep_union(call: FunctionContext) -> Type:
    given = get_proper_type(call.arg_types[0][0])
    lost = isinstance(given, UnionType) and str(call.default_return_type).endswith("object")
    return given if lost else call.default_return_type


class Abs(Plugin):
    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        return _keep_union if fullname == "builtins.abs" else None


def plugin(version: str) -> type[Plugin]:
    return Abs
