"""Learners on kernels, as pure functions that return pytrees."""

from expfam_jax.models._kernel_family import KernelFamilyFit, kernel_family
from expfam_jax.models._pca import PCAFit, kernel_pca
from expfam_jax.models._perceptron import PerceptronFit, perceptron
from expfam_jax.models._permutation import PermutationTest, hsic, mmd
from expfam_jax.models._ridge import RidgeFit, kernel_ridge
from expfam_jax.models._svm import SVMFit, svm

__all__: list[str] = [
    "KernelFamilyFit",
    "PCAFit",
    "PerceptronFit",
    "PermutationTest",
    "RidgeFit",
    "SVMFit",
    "hsic",
    "kernel_family",
    "kernel_pca",
    "kernel_ridge",
    "mmd",
    "perceptron",
    "svm",
]
