"""Learners on families and kernels, as pure functions that return pytrees."""

from expfam_jax._core.public import publish as _publish
from expfam_jax.families._glm.fit import glm
from expfam_jax.families._glm.path import GLMPath, glm_path
from expfam_jax.families._glm.problem import DesignWarning
from expfam_jax.families._glm.result import GLMFit
from expfam_jax.models._crf.fit import CRFFit, crf
from expfam_jax.models._gaussian_process.fit import gaussian_process
from expfam_jax.models._gaussian_process.result import GaussianProcessFit
from expfam_jax.models._hmm.fit import hmm
from expfam_jax.models._hmm.result import HMMFit
from expfam_jax.models._kernel_family.fit import KernelFamilyFit, kernel_family
from expfam_jax.models._mixture.fit import mixture
from expfam_jax.models._mixture.result import MixtureFit
from expfam_jax.models._pca.fit import PCAFit, kernel_pca
from expfam_jax.models._perceptron.fit import PerceptronFit, perceptron
from expfam_jax.models._permutation.statistics import PermutationTest, hsic, mmd
from expfam_jax.models._ridge.fit import RidgeFit, kernel_ridge
from expfam_jax.models._spins.fit import SpinFit, ising, potts
from expfam_jax.models._svm.fit import SVMFit, svm
from expfam_jax.models._svm.regression import SVRFit, svr

__all__: list[str] = [
    "CRFFit",
    "DesignWarning",
    "GLMFit",
    "GLMPath",
    "GaussianProcessFit",
    "HMMFit",
    "KernelFamilyFit",
    "MixtureFit",
    "PCAFit",
    "PerceptronFit",
    "PermutationTest",
    "RidgeFit",
    "SVMFit",
    "SVRFit",
    "SpinFit",
    "crf",
    "gaussian_process",
    "glm",
    "glm_path",
    "hmm",
    "hsic",
    "ising",
    "kernel_family",
    "kernel_pca",
    "kernel_ridge",
    "mixture",
    "mmd",
    "perceptron",
    "potts",
    "svm",
    "svr",
]
_publish(globals())
