"""Finding a model's term by the name that a user gives it."""

import re
from itertools import permutations
from typing import Any

from expfam_jax._tables.tables import near_match, some

Piece = tuple[str, list[Any], bool]
"""One of the things that a term multiplies: its text, its columns, and whether it is a factor."""

_TOKEN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|\*\*|.""", re.DOTALL)
_MOST_REORDERED = 6


def find_term(name: Any, terms: dict[Any, list[Piece]]) -> Any:
    """By its own text, with the pieces in any order, or failing that by their columns' names."""
    if name in terms:
        return name
    for spellings in (_written, _by_column):
        for given in ([_plain(str(name))], _pieces(str(name))):
            found = [term for term, own in terms.items() if _match(given, [*map(spellings, own)])]
            if len(found) > 1:
                raise ValueError(f"{name!r} could be any of the terms {some(found)}. Name one.")
            if found:
                return found[0]
    raise ValueError(f"The fit has no term {name!r}. {near_match(name, terms)}".rstrip())


def _written(piece: Piece) -> set[str]:
    return {_plain(piece[0])}


def _by_column(piece: Piece) -> set[str]:
    _, columns, is_factor = piece
    forms = ("{}", "C({})", "factor({})") if is_factor else ("{}",)
    return _written(piece) | {_plain(f.format(columns[0])) for f in forms if len(columns) == 1}


def _match(given: list[str], spellings: list[set[str]]) -> bool:
    orders = permutations(given) if len(given) <= _MOST_REORDERED else [tuple(given)]
    return len(given) == len(spellings) and any(
        all(text in each for text, each in zip(order, spellings, strict=True)) for order in orders
    )


def _plain(text: str) -> str:
    return re.sub(r"[\s`]", "", text).replace("'", '"').replace("^", "**")


def _pieces(text: str) -> list[str]:
    """What stands between the signs `:` and `*`, outside parentheses."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "{")) - (token in (")", "}"))
        if token in (":", "*") and not depth:
            pieces.append("")
        elif token not in ("{", "}"):
            pieces[-1] += token
    return list(map(_plain, pieces))
