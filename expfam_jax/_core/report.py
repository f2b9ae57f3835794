"""Results as a table of columns."""

import html
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from expfam_jax._core.pickling import versioned
from expfam_jax._core.public import Late

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
else:
    nw = Late("narwhals.stable.v2")

_SHOWN_ROWS = 60


@versioned
class Report(dict[str, Any]):
    """A dict of columns that prints as a table, and that any data frame can be built from."""

    def to_frame(self, backend: str = "pandas") -> Any:
        """As a data frame of "pandas", "polars" or "pyarrow"."""
        columns = self if backend == "pandas" else {n: _storable(v) for n, v in self.items()}
        return nw.from_dict(dict(columns), backend=backend).to_native()  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return format_table(self)

    def _repr_html_(self) -> str:
        columns, more = _cells(self)
        sides = ["right" if numeric else "left" for numeric, _ in columns]

        def line(tag: str, cells: Any) -> str:
            pairs = zip(sides, map(escaped, cells), strict=True)
            return "".join(f'<{tag} style="text-align: {s}">{cell}</{tag}>' for s, cell in pairs)

        head, *rows = zip(*(cells for _, cells in columns), strict=True)
        body = "".join(f"<tr>{line('td', cells)}</tr>" for cells in rows)
        table = f"<table><thead><tr>{line('th', head)}</tr></thead><tbody>{body}</tbody></table>"
        return table + as_html(*more)


def _storable(column: Any) -> Any:
    """Labels that are pandas' intervals, or of several types, become text."""
    kinds = set(map(type, column)) - {type(None)} if isinstance(column, list) else set()
    if kinds <= {int, float} or (len(kinds) == 1 and "pandas" not in kinds.pop().__module__):
        return column
    return [None if label is None else str(label) for label in column]


def format_table(columns: Mapping[str, Any]) -> str:
    padded, (shown, more) = [], _cells(columns)
    for numeric, cells in shown:
        width = max(map(len, cells))
        padded.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return "\n".join(["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)] + more)


def as_html(*parts: "str | Report") -> str:
    """Paragraphs and tables, for a notebook."""
    return "".join(f"<p>{escaped(p)}</p>" if isinstance(p, str) else p._repr_html_() for p in parts)


def escaped(text: str) -> str:
    """A notebook would also set "$10 to $20" as mathematics, unless a tag breaks it up."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _cells(columns: Mapping[str, Any]) -> tuple[list[tuple[bool, list[str]]], list[str]]:
    """Whether each column holds numbers, and its heading and cells; and a note of any others."""
    found = []
    for name, values in columns.items():
        kind = values.dtype.kind if isinstance(values, np.ndarray) else "O"
        cells = [f"{v:.6g}" if kind == "f" else str(v) for v in values[:_SHOWN_ROWS]]
        printable = [c if c.isprintable() else repr(c)[1:-1] for c in (str(name), *cells)]
        found.append((kind in "iuf", printable))
    hidden = len(next(iter(columns.values()))) - _SHOWN_ROWS
    return found, [f"... and {hidden} more rows"] * (hidden > 0)
