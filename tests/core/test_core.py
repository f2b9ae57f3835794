import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax import InfeasibleError
from expfam_jax._core.arrays import as_float, float_dtype
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.sums import heaviest_row, row_products, weighted_sum

pytestmark = pytest.mark.quick


class Double(Pytree):
    x: float

    def value(self):
        return 2 * self.x


class Triple(Pytree):
    x: float

    def value(self):
        return 3 * self.x


def test_jit_tells_apart_classes_with_the_same_fields():
    value = jax.jit(lambda node: node.value())
    assert (value(Double(1.0)), value(Triple(1.0))) == (2, 3)


def test_failure_reaches_the_gradient():
    assert np.isnan(jax.grad(lambda x: nan_unless(False, x))(1.0))


def test_only_floating_arrays_choose_the_dtype(x64):
    single = np.ones(2, np.float32)
    assert float_dtype(single, [1.0, 2.0], 3.0, np.arange(2), True) == np.float32
    assert float_dtype(single, np.ones(2)) == float_dtype([1, 2]) == np.float64


def test_a_cast_that_loses_a_spread_is_refused():
    with pytest.raises(ValueError, match="column 1 of `x`"):
        as_float("x", np.c_[np.arange(10.0), 1.7e9 + np.arange(10.0)])


def test_float32_sums_over_many_rows_keep_their_digits():
    rows = 1_000_003
    total = weighted_sum(jnp.full(rows, 0.0321), jnp.full((rows, 2), 0.1234))
    np.testing.assert_allclose(total, rows * 0.0321 * 0.1234, rtol=3e-6)


@pytest.mark.parametrize("rows", [100, 1000])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_float32_products_with_a_vector_ask_for_precision_only_off_a_cpu(rows, platform):
    def both(w, x):
        return jax.value_and_grad(lambda w: row_products(x, weighted_sum(w, x)).sum())(w)

    given = np.ones(rows, np.float32), np.ones((rows, 3), np.float32)
    text = jax.export.export(jax.jit(both), platforms=[platform])(*given).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {platform == "cuda"}


@pytest.mark.parametrize("rows", [100, 1000])
def test_heaviest_row_is_the_first_of_those_that_tie(rows):
    weights = np.random.default_rng(0).integers(0, 30, (20, rows)).astype(np.float32)
    weights[0], weights[1, -1] = 0, 30
    found = jax.vmap(heaviest_row, (0, None))(weights, jnp.arange(rows))
    np.testing.assert_array_equal(found, weights.argmax(axis=1))


def test_infeasible_error_crosses_processes():
    error = pickle.loads(
        pickle.dumps(InfeasibleError("no", certificate=np.ones(1), constraints=[0]))
    )
    assert (str(error), error.certificate[0], error.constraints) == ("no", 1, [0])
