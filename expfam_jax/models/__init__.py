"""Learners on kernels, as pure functions that return pytrees."""

from expfam_jax.models._mixture import MixtureFit, mixture
from expfam_jax.models._pca import PCAFit, kernel_pca
from expfam_jax.models._perceptron import PerceptronFit, perceptron
from expfam_jax.models._permutation import PermutationTest, hsic, mmd
from expfam_jax.models._ridge import RidgeFit, kernel_ridge
from expfam_jax.models._svm import SVMFit, svm

__all__: list[str] = [
    "MixtureFit",
    "PCAFit",
    "PerceptronFit",
    "PermutationTest",
    "RidgeFit",
    "SVMFit",
    "hsic",
    "kernel_pca",
    "kernel_ridge",
    "mixture",
    "mmd",
    "perceptron",
    "svm",
]
