"""Kernels as functions of two points, their Gram matrices, and their feature maps."""

import typing as _typing

from expfam_jax._core.public import publish_late as _publish_late

if _typing.TYPE_CHECKING:
    from expfam_jax.kernels._catalogue.bhattacharyya import Bhattacharyya
    from expfam_jax.kernels._catalogue.dot_product import (
        Cosine,
        Linear,
        Polynomial,
        Sigmoid,
        from_features,
    )
    from expfam_jax.kernels._catalogue.featurewise import ChiSquared, Laplacian, Periodic
    from expfam_jax.kernels._catalogue.fisher import Fisher
    from expfam_jax.kernels._catalogue.median import median_lengthscale
    from expfam_jax.kernels._catalogue.stationary import (
        RBF,
        Matern12,
        Matern32,
        Matern52,
        RationalQuadratic,
    )
    from expfam_jax.kernels._checks.counterexample import Counterexample, find_counterexample
    from expfam_jax.kernels._checks.psd import PSDReport, check_psd
    from expfam_jax.kernels._features.maps import (
        FeatureMap,
        polynomial_features,
        random_fourier_features,
        sample_features,
    )
    from expfam_jax.kernels._features.nystrom import nystrom
    from expfam_jax.kernels._kernel import Constant, Kernel, from_function
    from expfam_jax.kernels._matrices.centring import (
        gram_centred_on_feature_mean,
        kernel_centred_on_point,
    )
    from expfam_jax.kernels._matrices.gram import gram
    from expfam_jax.kernels._matrices.matvec import matvec

__all__ = [
    "RBF",
    "Bhattacharyya",
    "ChiSquared",
    "Constant",
    "Cosine",
    "Counterexample",
    "FeatureMap",
    "Fisher",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "PSDReport",
    "Periodic",
    "Polynomial",
    "RationalQuadratic",
    "Sigmoid",
    "check_psd",
    "find_counterexample",
    "from_features",
    "from_function",
    "gram",
    "gram_centred_on_feature_mean",
    "kernel_centred_on_point",
    "matvec",
    "median_lengthscale",
    "nystrom",
    "polynomial_features",
    "random_fourier_features",
    "sample_features",
]

__getattr__, __dir__ = _publish_late(
    __name__,
    {
        "_catalogue.bhattacharyya": "Bhattacharyya",
        "_catalogue.dot_product": "Cosine Linear Polynomial Sigmoid from_features",
        "_catalogue.featurewise": "ChiSquared Laplacian Periodic",
        "_catalogue.fisher": "Fisher",
        "_catalogue.median": "median_lengthscale",
        "_catalogue.stationary": "RBF Matern12 Matern32 Matern52 RationalQuadratic",
        "_checks.counterexample": "Counterexample find_counterexample",
        "_checks.psd": "PSDReport check_psd",
        "_features.maps": "FeatureMap polynomial_features random_fourier_features sample_features",
        "_features.nystrom": "nystrom",
        "_kernel": "Constant Kernel from_function",
        "_matrices.centring": "gram_centred_on_feature_mean kernel_centred_on_point",
        "_matrices.gram": "gram",
        "_matrices.matvec": "matvec",
    },
)
