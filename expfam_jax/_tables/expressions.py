"""What may stand inside a formula's term, and its values in the rows of a table.

An expression is a tree of plain tuples, so that a fit can be hashed and pickled:

    ("column", name)
    ("value", constant)
    ("call", function, arguments, options)
    ("basis", x, name, arguments)       a spline or the like, with what it learnt from the rows
    ("among", name, levels)             whether a column of text holds one of these
"""

import ast
import inspect
from typing import Any

import numpy as np

from expfam_jax._core.errors import warn
from expfam_jax._tables.bases import BASES, LEARNERS
from expfam_jax._tables.factors import level_named, require_seen
from expfam_jax._tables.tables import Levels, Table, near_match

Tree = tuple[Any, ...]


def call(function: str, /, *arguments: Tree, **options: Tree) -> Tree:
    return "call", function, arguments, tuple(options.items())


OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%",
    ast.FloorDiv: "//", ast.USub: "negative", ast.UAdd: "I", ast.Eq: "==", ast.NotEq: "!=",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.In: "in", ast.NotIn: "not in",
    ast.BitAnd: "&", ast.And: "&", ast.BitOr: "|", ast.Or: "|", ast.Not: "not",
}  # fmt: skip
CONSTANTS: dict[str, Tree] = {
    **dict.fromkeys(["True", "TRUE"], ("value", True)),
    **dict.fromkeys(["False", "FALSE"], ("value", False)),
    **dict.fromkeys(["pi", "np.pi"], ("value", np.pi)),
    "None": ("value", None),
    "Treatment": call("Treatment"),
}
_COMPARISONS: dict[str, Any] = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater,
    ">=": np.greater_equal, "in": np.isin, "not in": lambda x, among: ~np.isin(x, among),
}  # fmt: skip
_LOGIC: dict[str, Any] = {"&": np.logical_and, "|": np.logical_or, "not": np.logical_not}
_OF_NUMPY = (
    "log log2 log10 log1p exp exp2 expm1 sqrt cbrt square power abs sign negative floor ceil sin "
    "cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh asin acos atan asinh atanh "
    "minimum maximum"
)
_BY_ROW: dict[str, Any] = {name: getattr(np, name) for name in _OF_NUMPY.split()} | {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "%": np.mod,
    "//": np.floor_divide, "pmin": np.minimum, "pmax": np.maximum,
    "log": lambda x, base=np.e: np.log(x) / np.log(base),
    "round": lambda x, digits=0: np.round(x, int(digits)),
    "clip": lambda x, low, high: np.clip(x, low, high),
    "where": lambda test, yes, no: np.where(test, yes, no),
    "ifelse": lambda test, yes, no: np.where(test, yes, no),
}  # fmt: skip
_SUMMARIES: dict[str, Any] = {
    "mean": np.mean, "median": np.median, "min": np.min, "max": np.max, "std": np.std,
    "sd": lambda x: np.std(x, ddof=1),
}  # fmt: skip
_FUNCTIONS = _BY_ROW | _COMPARISONS | _LOGIC
OUTERMOST = "C", "factor", "as.factor", "relevel", "offset"


def columns_in(*trees: Tree) -> list[Any]:
    found = []
    for kind, first, *rest in trees:
        if kind in ("column", "among"):
            found.append(first)
        elif kind == "basis":
            found += columns_in(first)
        elif kind == "call":
            found += columns_in(*rest[0], *(tree for _, tree in rest[1]))
    return list(dict.fromkeys(found))


def bound(function: Any, arguments: Any, options: Any) -> Any:
    """The call's result, where a wrong argument is the formula's fault."""
    _require_signature(function, arguments, options)
    return function(*arguments, **dict(options))


def _require_signature(function: Any, arguments: Any, options: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **dict(options))
    except TypeError as error:
        names = ", ".join(inspect.signature(function).parameters)
        raise ValueError(f"It takes ({names}), but the call is wrong: {error}.") from None


def constant(tree: Tree) -> Any:
    if tree[0] != "value":
        raise ValueError("Its options must be written out, as numbers or as text in quotes.")
    return tree[1]


class Reader:
    """Evaluates expressions on a table. `seen` has the levels that a fit found in its factors."""

    def __init__(self, table: Table, seen: Any = (), quiet: bool = False) -> None:
        self.table, self._seen, self._quiet = table, dict(seen), quiet
        self.factors: dict[Any, Levels] = {}
        self._numbers: dict[Any, np.ndarray] = {}

    def levels(self, name: Any) -> Levels:
        if name not in self.factors:
            self.factors[name] = found = self.table.levels(name)
            if name in self._seen:
                require_seen(found, self._seen[name], f"Column {name!r} of `{self.table.argument}`")
        return self.factors[name]

    def settled(self, tree: Tree) -> Tree:
        """With all that depends on the rows as a whole, such as knots and means, filled in."""
        if tree[0] != "call":
            return tree
        name = tree[1].removeprefix("np.").removeprefix("splines.")
        arguments = tuple(map(self.settled, tree[2]))
        options = {key: self.settled(value) for key, value in tree[3]}
        if name in LEARNERS:
            return self._learnt(LEARNERS[name], arguments, options)
        if name == "c" and not options:
            return "value", tuple(map(constant, arguments))
        if name == "I":
            return bound(lambda x: x, arguments, options)
        if name in _SUMMARIES:
            x = bound(lambda x: x, arguments, options)
            return "value", float(_SUMMARIES[name](self._column(x)))
        if name not in _FUNCTIONS:
            raise ValueError(_no_function(name))
        if name in ("==", "!=", "in", "not in") and (among := self._among(*arguments)):
            return among if name in ("==", "in") else call("not", among)
        _require_arguments(name, arguments, options)
        tree = call(name, *arguments, **options)
        is_constant = all(each[0] == "value" for each in (*arguments, *options.values()))
        return ("value", self._values(tree).item()) if is_constant else tree

    def values(self, tree: Tree) -> np.ndarray:
        """Finite numbers or text: an entry for each row, or a row of them."""
        values = np.asarray(self._values(tree))
        if values.shape[:1] != (self.table.rows,) or tree[0] == "value":
            raise ValueError("It is a constant. If it is a column's name, put it in backticks.")
        if values.dtype.kind == "f" and tree[0] != "column":
            self._refuse(~np.isfinite(values), tree, "not finite")
        return values

    def _values(self, tree: Tree) -> Any:
        kind, first, *rest = tree
        if kind == "value":
            return first
        if kind == "column":
            if first not in self._numbers:
                self._numbers[first] = self.table.numbers(first)
            return self._numbers[first]
        if kind == "among":
            codes, names = self.levels(first)
            return np.array([name in rest[0] for name in names])[codes]
        with np.errstate(all="ignore"):
            return self._basis(first, *rest) if kind == "basis" else self._call(first, *rest)

    def _call(self, name: str, trees: tuple[Tree, ...], options: Any) -> Any:
        arguments = list(map(self._values, trees))
        for i, (tree, value) in enumerate(zip(trees, map(np.asarray, arguments), strict=True)):
            is_choice = name in ("where", "ifelse") and i > 0
            if value.ndim > 1:
                raise ValueError("A spline or polynomial must stand alone. Multiply it with `:`.")
            if name in _LOGIC and value.dtype != bool:
                raise ValueError("Put each comparison in parentheses, as in (a > 1) & (b < 2).")
            if value.dtype.kind == "f" and tree[0] == "call" and not is_choice:
                self._refuse(np.isnan(value), tree, "undefined")  # a comparison would hide it
            if value.dtype.kind not in "biuf":
                if not is_choice and name != "clip":
                    raise ValueError(f"`{name}` takes numbers, but is given {arguments[i]!r}.")
            elif name in _BY_ROW:
                arguments[i] = value.astype(float, copy=False)  # integers would overflow
        return _FUNCTIONS[name](*arguments, **{key: self._values(v) for key, v in options})

    def _basis(self, tree: Tree, name: str, arguments: tuple[Any, ...]) -> np.ndarray:
        x = self._column(tree)
        if name == "b_spline" and not self._quiet:
            low, *_, high = arguments[0]
            if (out := (x < low) | (x > high)).any():
                warn(
                    f"A spline is extrapolated beyond its bounds, {low:g} and {high:g}, in "
                    f"{out.sum():,} of the rows, first in {self._row(tree, out)}. It may swing "
                    "widely there; `ns` goes on in a straight line."
                )
        return np.asfortranarray(BASES[name](x, *arguments))

    def _column(self, tree: Tree) -> np.ndarray:
        if (values := self.values(tree)).ndim > 1 or values.dtype.kind not in "biuf":
            raise ValueError("Its first argument must be one column of numbers.")
        return values.astype(float, copy=False)

    def _learnt(self, learner: Any, arguments: Any, options: dict[str, Tree]) -> Tree:
        if not arguments:
            raise ValueError("Its first argument must be a column.")
        given = {key: constant(value) for key, value in options.items()}
        if "intercept" in given:  # R's names
            given["include_intercept"] = given.pop("intercept")
        if "Boundary.knots" in given:
            given["lower_bound"], given["upper_bound"] = sorted(given.pop("Boundary.knots"))
        x, *rest = arguments
        name, *learnt = bound(learner, [self._column(x), *map(constant, rest)], given)
        return "basis", x, name, tuple(learnt)

    def _among(self, left: Tree, right: Tree) -> Tree | None:
        """A comparison of a column with text."""
        column, value = (left, right) if left[0] == "column" else (right, left)
        if column[0] != "column" or value[0] != "value":
            return None
        chosen = value[1] if isinstance(value[1], tuple) else (value[1],)
        if not any(isinstance(level, str) for level in chosen):
            return None
        names = self.levels(column[1]).names
        return "among", column[1], tuple(level_named(level, names) for level in chosen)

    def _refuse(self, bad: np.ndarray, tree: Tree, what: str) -> None:
        if bad.any():
            row = self._row(tree, np.asarray(bad.reshape(len(bad), -1).any(axis=1)))
            raise ValueError(f"It is {what} in {row}. Drop such rows, or change the term.")

    def _row(self, tree: Tree, marked: np.ndarray) -> str:
        row, names = np.argmax(marked), [n for n in columns_in(tree) if n in self._numbers]
        cells = (f"column {name!r} is {self._numbers[name][row]:g}" for name in names)
        return f"row {row}, where {' and '.join(cells)}"


def _require_arguments(name: str, arguments: tuple[Tree, ...], options: dict[str, Tree]) -> None:
    function = _FUNCTIONS[name]
    if isinstance(function, np.ufunc):  # a further argument would be written to
        if options or len(arguments) != function.nin:
            raise ValueError(f"`{name}` takes {('one argument', 'two')[function.nin - 1]}.")
    else:
        _require_signature(function, arguments, options)
    lists = [t for t in (*arguments, *options.values()) if t[0] == "value" and np.ndim(t[1])]
    if lists != ([arguments[1]] if name in ("in", "not in") else []):
        raise ValueError("A list goes after `in`, as in I(x in [1, 2]), or in a function's option.")


def _no_function(name: str) -> str:
    if name in OUTERMOST:
        return f"`{name}` must stand alone in a term, outside any other function."
    if name == "cbind":
        return "For a binomial, write the successes before `~`, and pass `total_count`."
    known = [*filter(str.isidentifier, _BY_ROW), *LEARNERS, *_SUMMARIES, *OUTERMOST, "I"]
    advice = near_match(name.rpartition(".")[2], known)
    return f"A formula has no function `{name}`. {advice} Or add the values as a column."
