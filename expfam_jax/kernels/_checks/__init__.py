"""Whether a matrix or a function is positive semidefinite."""
