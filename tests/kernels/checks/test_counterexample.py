"""The search that refutes a kernel function."""

import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax import kernels
from expfam_jax.kernels import find_counterexample


def triangle(a, b):
    return jnp.maximum(1 - jnp.linalg.norm(a - b), 0)


@pytest.mark.parametrize(
    ("k", "features"),
    [
        (kernels.Sigmoid(), None),
        (triangle, 2),
        (lambda a, b: jnp.exp(-(abs(a - b) ** 2.05)), None),
    ],
)
def test_the_points_are_a_proof(k, features):
    found = find_counterexample(k, features)
    assert found.reason == "indefinite"
    assert found.witness @ np.asarray(kernels.gram(k, found.points)) @ found.witness < 0
    np.testing.assert_array_equal(found.points, find_counterexample(k, features).points)


@pytest.mark.parametrize(
    ("k", "features"),
    [
        (triangle, 1),
        (kernels.Polynomial(7), 2),
        (kernels.kernel_centred_on_point(kernels.RBF(), point=[0, 0]), 2),
        (lambda a, b: jnp.exp(2 * a @ b - a @ a - b @ b), 3),
    ],
)
def test_a_true_kernel_is_not_refuted(k, features):
    assert find_counterexample(k, features) is None


def test_asymmetry_takes_two_points():
    found = find_counterexample(lambda a, b: a * b + a, None)
    assert (found.reason, found.points.shape) == ("asymmetric", (2,))


def test_bounds():
    assert find_counterexample(jnp.minimum, None) is not None
    assert find_counterexample(jnp.minimum, None, bounds=(0, np.inf)) is None
    assert find_counterexample(kernels.ChiSquared(), 2, bounds=(0, [1, 2])) is None
    with pytest.warns(UserWarning, match="left out"):
        find_counterexample(kernels.ChiSquared(), 2)
    with pytest.raises(ValueError, match="256 of the 256"):
        find_counterexample(kernels.ChiSquared(), 2, bounds=(-2, -1))
    with pytest.raises(ValueError, match="low < high"):
        find_counterexample(triangle, 2, bounds=(1, 0))
