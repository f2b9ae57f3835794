"""Learners on kernels, as pure functions that return pytrees."""

__all__: list[str] = [
]
