"""What the plots share."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0}


def new_axes(height: float = 4.0) -> Axes:
    from matplotlib import pyplot  # only here: with axes of their own, users need no back end

    return pyplot.subplots(figsize=(6.5, height), layout="constrained")[1]


def one_line_each(ax: Axes | None, labels: Sequence[str]) -> Axes:
    """Axes with the labels from the top down, at heights 0, 1, 2 and so on."""
    ax = ax or new_axes(min(1.4 + 0.22 * len(labels), 150))
    # A dollar sign in a column's name would start mathematics.
    ax.set_yticks(range(len(labels)), [label.replace("$", r"\$") for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.axvline(0, **GUIDE)
    return ax


def require_kind(name: str, value: Any, kinds: tuple[type, ...]) -> None:
    if not isinstance(value, kinds):
        wanted = " or a ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"`{name}` must be a {wanted}, but it is {type(value).__name__}.")
