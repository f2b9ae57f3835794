"""Kernels as functions of two points, their Gram matrices, and a check of definiteness."""

from expfam_jax.kernels._dot_product import Linear, Polynomial
from expfam_jax.kernels._gram import gram
from expfam_jax.kernels._matvec import matvec
from expfam_jax.kernels._psd import PSDReport, check_psd
from expfam_jax.kernels._stationary import RBF, Matern12, Matern32, Matern52, RationalQuadratic

__all__ = [
    "RBF",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "PSDReport",
    "Polynomial",
    "RationalQuadratic",
    "check_psd",
    "gram",
    "matvec",
]
