"""Results as a table of columns."""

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
        return nw.from_dict(dict(self), backend=backend).to_native()  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return format_table(self)


def format_table(columns: Mapping[str, Any]) -> str:
    padded = []
    for name, values in columns.items():
        numeric = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
        cells = [name, *(f"{v:.6g}" if numeric else str(v) for v in values[:_SHOWN_ROWS])]
        width = max(map(len, cells))
        padded.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    hidden = len(next(iter(columns.values()))) - _SHOWN_ROWS
    return "\n".join(lines + [f"... and {hidden} more rows"] * (hidden > 0))
