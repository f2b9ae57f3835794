"""A user's function is never stale, and is compiled again only when it has changed."""

import dataclasses
import pickle
import types

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from expfam_jax import models
from expfam_jax.kernels import RBF, from_features, from_function, gram, matvec
from expfam_jax.kernels._matrices import tiles as gram_module

SLOPE = 1.0
X = np.arange(4, dtype=np.float32)


@pytest.fixture
def programs(monkeypatch):
    """Has an entry for each time that `gram` builds a program for a user's function."""
    built, build = [], gram_module._accumulated
    monkeypatch.setattr(gram_module, "_accumulated", lambda *a: built.append(0) or build(*a))
    return built


@pytest.mark.quick
def test_a_change_to_what_a_function_reads_is_noticed(monkeypatch, programs, dtype):
    shift, options, weights, module = 0, {"gain": 1.0}, np.ones(1), types.ModuleType("settings")
    module.deep = [[[[[[1.0]]]]]]

    def k(a, b):
        gain = SLOPE * options["gain"] * module.deep[0][0][0][0][0][0]
        return gain * (weights * a * b).sum() + shift

    def value():
        return gram(k, [1.0]).item()

    assert (value(), value(), len(programs)) == (1, 1, 1)
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    assert value() == 2
    options["gain"] = 3.0
    assert value() == 6
    weights[0] = 5
    assert value() == 30
    module.deep[0][0][0][0][0][0] = 2.0
    assert value() == 60
    shift = 1
    assert (value(), value(), len(programs)) == (61, 61, 6)


@dataclasses.dataclass
class Scaled:
    """Unhashable, and with an `==` that raises."""

    gains: np.ndarray

    def __call__(self, a, b):
        return (self.gains * a * b).sum()


@pytest.mark.parametrize("method", [False, True])
def test_a_change_to_an_objects_attribute_is_noticed(method, programs):
    for k in (Scaled(np.ones(2)), Scaled(np.ones(2))):
        for gain in (2, 2, 3):
            k.gains = np.array([gain, 0.0])
            assert gram(k.__call__ if method else k, [1.0]).item() == gain
    assert len(programs) == 4


def test_a_pytree_function_takes_new_parameters_without_a_new_program(programs):
    def k(gain, power, a, b):
        return SLOPE * gain * jnp.linalg.matrix_power(jnp.outer(a, b), power).sum()

    for gain in (2.0, 3.0):
        assert gram(Partial(k, gain, 2), [[2.0]]).item() == 16 * gain
    assert len(programs) == 1


def test_functions_inside_functions_and_transforms_are_traced_too(programs):
    gain = 1.0
    inner = from_function(lambda a, b: gain * RBF()(a, b))
    k = from_function(lambda a, b: inner(a, b)) + from_features(Partial(lambda a: gain * a))
    for gain in (1.0, 1.0, 2.0):
        assert gram(k, [1.0]).item() == matvec(k, [1.0], [1.0]).item() == gain + gain**2
    assert len(programs) == 2


def test_a_fit_with_a_function_pickles():
    fit = models.kernel_ridge(Scaled(np.ones(1)), X, X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))
