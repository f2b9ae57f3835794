"""Learners on families and kernels, as pure functions that return pytrees."""

import typing as _typing

from expfam_jax._core.public import publish_late as _publish_late

if _typing.TYPE_CHECKING:
    from expfam_jax._glm.fit import glm
    from expfam_jax._glm.path import GLMPath, glm_path
    from expfam_jax._glm.problem import DesignWarning
    from expfam_jax._glm.result import GLMFit
    from expfam_jax.models._crf.fit import CRFFit, crf
    from expfam_jax.models._gaussian_process.fit import gaussian_process
    from expfam_jax.models._gaussian_process.result import GaussianProcessFit
    from expfam_jax.models._hmm.fit import hmm
    from expfam_jax.models._hmm.forecast import Forecast
    from expfam_jax.models._hmm.result import HMMFit
    from expfam_jax.models._kernel_family.fit import KernelFamilyFit, kernel_family
    from expfam_jax.models._mixture.fit import mixture
    from expfam_jax.models._mixture.result import MixtureFit
    from expfam_jax.models._pca.fit import PCAFit, kernel_pca
    from expfam_jax.models._perceptron.fit import PerceptronFit, perceptron
    from expfam_jax.models._permutation.statistics import PermutationTest, hsic, mmd
    from expfam_jax.models._ridge.fit import kernel_ridge
    from expfam_jax.models._ridge.result import RidgeFit
    from expfam_jax.models._spins.fit import SpinFit, ising, potts
    from expfam_jax.models._svm.fit import SVMFit, svm
    from expfam_jax.models._svm.regression import SVRFit, svr

__all__: list[str] = [
    "CRFFit",
    "DesignWarning",
    "Forecast",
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

__getattr__, __dir__ = _publish_late(
    __name__,
    {
        "expfam_jax._glm.fit": "glm",
        "expfam_jax._glm.path": "GLMPath glm_path",
        "expfam_jax._glm.problem": "DesignWarning",
        "expfam_jax._glm.result": "GLMFit",
        "_crf.fit": "CRFFit crf",
        "_gaussian_process.fit": "gaussian_process",
        "_gaussian_process.result": "GaussianProcessFit",
        "_hmm.fit": "hmm",
        "_hmm.forecast": "Forecast",
        "_hmm.result": "HMMFit",
        "_kernel_family.fit": "KernelFamilyFit kernel_family",
        "_mixture.fit": "mixture",
        "_mixture.result": "MixtureFit",
        "_pca.fit": "PCAFit kernel_pca",
        "_perceptron.fit": "PerceptronFit perceptron",
        "_permutation.statistics": "PermutationTest hsic mmd",
        "_ridge.fit": "kernel_ridge",
        "_ridge.result": "RidgeFit",
        "_spins.fit": "SpinFit ising potts",
        "_svm.fit": "SVMFit svm",
        "_svm.regression": "SVRFit svr",
    },
)
