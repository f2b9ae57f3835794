"""From the text of a formula to its terms. No part of it is ever run as Python.

Each name and each quoted text is first replaced by a placeholder. So formulaic, which expands the
terms, and `ast`, which parses what stands inside them, see nothing that came from the data.
"""

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from expfam_jax._tables.expressions import CONSTANTS, OPERATORS, Tree, call, columns_in
from expfam_jax._tables.tables import Table

_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKEN = re.compile(
    rf"""(?P<kept>%in%|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])|\.(?![\w.]))
    |`(?P<ticked>[^`]*)`|Q\(\s*(?P<q>{_QUOTED})\s*\)|(?P<text>{_QUOTED})
    |(?P<word>[\w.]+)(?=(?P<use>\s*(?:\(|=(?!=)))?)""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"\bv\d+\b")
_KEYWORDS = "and", "or", "not", "in"


class Operand(NamedTuple):
    """The response, or one of the things that a term multiplies."""

    text: str
    tree: Tree


class Parsed(NamedTuple):
    response: Operand
    terms: list[tuple[Operand, ...]]
    """In R's order: main effects, then interactions of two, and so on."""
    intercept: bool


def is_formula(y: Any, table: Table | None) -> bool:
    return isinstance(y, str) and "~" in y and (table is None or y not in table.names)


def columns_used(text: str, table: Table, taken: Iterable[Any] = ()) -> list[Any]:
    """Those of the response and then of the terms. A `.` leaves out the columns `taken`."""
    parsed = parse(text, table, lambda: taken)
    parts = [parsed.response, *(part for term in parsed.terms for part in term)]
    return columns_in(*(part.tree for part in parts))


def parse(
    text: str, table: Table, taken: Callable[[], Iterable[Any]], intercept: bool = True
) -> Parsed:
    """`taken` gives the columns that a `.` leaves out, and `intercept` says if one is implied."""
    try:
        from formulaic.errors import FormulaicError
        from formulaic.parser import DefaultFormulaParser
    except ImportError as error:
        raise ImportError(
            "A formula needs formulaic: pip install formulaic. Or pass the name of the "
            "response as `y`, and list the other columns in `predictors`."
        ) from error
    words = _Words(table)
    try:
        left, _, right = " ".join(_TOKEN.sub(words.mask, text).split()).partition("~")
        if not left.strip() or not right.strip() or "~" in right:
            raise ValueError(f'A formula must read "response ~ terms", but it is {text!r}.')
        response, has_dot = words.part(left), bool(re.search(r"(?<!\d)\.(?!\d)", right))
        used = {*taken(), *columns_in(response.tree)} if has_dot else set(table.names)
        others = [words.column(name) for name in table.names if name not in used]
        context = {
            "__formulaic_variables_available__": others,
            "__formulaic_variables_used_lhs__": [],
        }
        parser = DefaultFormulaParser(include_intercept=intercept, feature_flags=set())
        found: Any = parser.get_terms(right.replace("^", "**"), context=context)
        masked = [[factor.expr for factor in term.factors] for term in found.root]
        terms = [tuple(map(words.part, term)) for term in masked if term != ["1"]]
    except (FormulaicError, SyntaxError) as error:
        reason = words.shown(str(error.args[0]).splitlines()[0]).rstrip(".")
        cure = "Put a name with spaces or signs in backticks, and arithmetic in I(...)."
        if "|" in text:
            cure += " There are no random effects; for errors by group, pass `cluster`."
        raise ValueError(f"The formula {text!r} cannot be read: {reason}. {cure}") from None
    if ["1"] in masked and not intercept:
        raise ValueError(f"The formula {text!r} asks for an intercept, but `intercept` is False.")
    return Parsed(response, sorted(terms, key=len), ["1"] in masked)


class _Words:
    """The placeholders of one formula, and what they stand for."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names = {str(n): n for n in table.names} | {n: n for n in table.names}
        self._placeholders: dict[Tree, str] = {}
        self._parts: dict[str, Operand] = {}

    def mask(self, match: re.Match[str]) -> str:
        written, word = match[0], match["word"]
        if match["kept"] or (word in _KEYWORDS and word not in self._names):
            return written
        if match["text"]:
            return self._add(written, ("value", ast.literal_eval(written)))
        if match["use"]:
            return self._add(written, ("word", word))
        if word in CONSTANTS and word not in self._names:
            return self._add(written, CONSTANTS[word])
        name = word or (ast.literal_eval(match["q"]) if match["q"] else match["ticked"])
        if name not in self._names:
            if str(word).startswith("contr.") or word in ("Sum", "Helmert", "Poly", "Diff"):
                return self._add(written, call(word))
            try:
                self._table.column(name)
            except ValueError as error:
                cure = "A formula sees only columns; put a name with spaces or signs in backticks."
                raise ValueError(f"{error} {cure}") from None
        return self.column(self._names[name])

    def column(self, name: Any) -> str:
        bare = re.fullmatch(r"[^\W\d][\w.]*", str(name))
        return self._add(str(name) if bare else f"`{name}`", ("column", name))

    def shown(self, masked: str) -> str:
        return _PLACEHOLDER.sub(lambda m: self._parts[m[0]].text, masked)

    def part(self, masked: str) -> Operand:
        # R's power has the precedence of Python's, which `^` lacks.
        node = ast.parse(masked.strip().replace("^", "**"), mode="eval").body
        return Operand(self.shown(ast.unparse(node)), self._tree(node))

    def _add(self, text: str, tree: Tree) -> str:
        placeholder = self._placeholders.setdefault(tree, f"v{len(self._placeholders)}")
        self._parts.setdefault(placeholder, Operand(text, tree))
        return placeholder

    def _tree(self, node: ast.AST) -> Tree:
        match node:
            case ast.Name(id=placeholder) if placeholder in self._parts:
                return self._parts[placeholder].tree
            case ast.Constant(value=value):
                return "value", value
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return call("c", *map(self._tree, items))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], self._tree(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], self._tree(left), self._tree(right))
            case ast.BoolOp(op=op, values=values):
                return _joined(OPERATORS[type(op)], list(map(self._tree, values)))
            case ast.Compare(left=left, ops=ops, comparators=rest) if {*map(type, ops)} <= {
                *OPERATORS
            }:
                sides = list(map(self._tree, [left, *rest]))
                each = [call(OPERATORS[type(op)], *sides[i : i + 2]) for i, op in enumerate(ops)]
                return _joined("&", each)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=named) if all(
                keyword.arg for keyword in named
            ):
                options = {self.shown(str(k.arg)): self._tree(k.value) for k in named}
                return call(self.shown(name), *map(self._tree, args), **options)
        raise ValueError(
            f"A formula cannot hold {self.shown(ast.unparse(node))}. Add it to the table as a "
            "column of its own."
        )


def _joined(operator: str, trees: list[Tree]) -> Tree:
    return trees[0] if len(trees) == 1 else call(operator, trees[0], _joined(operator, trees[1:]))
