"""Conjugate priors: exact for the classic pairs, and by Laplace's method for any family."""
