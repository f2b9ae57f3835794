"""Kernel tests by permutation."""
