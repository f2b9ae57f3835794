"""Marginal effects and predicted means."""

from typing import Any


def remember(fit: Any, problem: Any) -> None:
    """Let a fit find its own rows again. No copy or pickle of it has them."""
    fit._cached("rows", lambda: problem)
