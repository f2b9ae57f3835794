"""The models as scikit-learn estimators. They need the `estimators` extra."""

from expfam_jax._core.public import publish as _publish
from expfam_jax.estimators._glm import GLM
from expfam_jax.estimators._pca import KernelPCA
from expfam_jax.estimators._perceptron import KernelPerceptron
from expfam_jax.estimators._ridge import KernelRidge
from expfam_jax.estimators._svc import SVC
from expfam_jax.estimators._svr import SVR

__all__: list[str] = [
    "GLM",
    "SVC",
    "SVR",
    "KernelPCA",
    "KernelPerceptron",
    "KernelRidge",
]
_publish(globals())
