"""`ok` comes only with finite numbers, and a test's columns agree with each other."""

import warnings

import jax
import numpy as np
import pytest

from expfam_jax import ConvergenceError, Status
from tests.laws.call import taken_by
from tests.laws.table import each


def judged(call, inputs):
    result = call.build(inputs)
    return getattr(result, "ok", None), getattr(result, "status", None), call.use(result, inputs)


def is_finite(results):
    arrays = map(np.asarray, jax.tree.leaves(results))
    return all(np.isfinite(a).all() for a in arrays if a.dtype.kind == "f")


def assert_honest(ok, status, results):
    if ok is not None:
        assert status is None or np.array_equal(ok, np.asarray(status) == Status.OK)
        assert is_finite(results) or not np.all(ok), results


@each()
@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=pytest.mark.quick), "float64"], indirect=True
)
def test_a_valid_input_is_ok_and_finite(call, dtype):
    ok, status, results = judged(call, call.inputs)
    assert ok is None or np.all(ok)
    assert_honest(ok, status, results)
    arrays = map(np.asarray, jax.tree.leaves(results))
    assert not any(np.isnan(a).any() for a in arrays if a.dtype.kind == "f")


@each(where=lambda call: call.hard)
def test_a_hard_input_is_not_ok_without_finite_numbers(call, dtype):
    def jitted(inputs):
        return jax.jit(lambda v: judged(call.under("transforms"), inputs | v))

    shared = jitted(call.inputs)
    for changes in call.hard:
        inputs = call.inputs | changes
        ways = [lambda inputs=inputs: judged(call, inputs)]
        if call.traced:
            traced = shared if changes.keys() <= call.floats(inputs).keys() else jitted(inputs)
            ways.append(lambda traced=traced, inputs=inputs: traced(call.floats(inputs)))
        for way in ways:
            with warnings.catch_warnings(action="ignore"):
                try:
                    verdict = way()
                except (ValueError, ConvergenceError):
                    continue
            assert_honest(*verdict)


@each(where=lambda call: taken_by(call.make, call.floats()))
def test_nan_is_refused(call, dtype):
    """By the call, or by a use of its result."""
    for name, value in taken_by(call.make, call.floats()).items():
        spoilt = np.array(value)
        spoilt.flat[0] = np.nan
        with pytest.raises(ValueError):
            call.run(call.inputs | {name: spoilt if spoilt.ndim else float(spoilt)})


@each(where=lambda call: call.tests)
def test_a_statistic_gives_its_p_value(call, dtype):
    tests = list(call.tests(call.build(call.inputs)))
    assert tests
    for statistic, p_value, distribution, sides in tests:
        tail = distribution.sf(np.abs(statistic) if sides == 2 else statistic)
        np.testing.assert_allclose(p_value, sides * tail, rtol=10 * call.allowed())
