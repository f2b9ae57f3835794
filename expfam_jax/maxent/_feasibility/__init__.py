"""Targets on or beyond the edge of what is possible: searches that sit above the solver."""
