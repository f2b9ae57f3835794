"""A column's units change a result only as they must."""

import numpy as np
import pytest

from tests.laws.call import assert_same, size_of
from tests.laws.table import each


def assert_follows(call, a, b, tolerance, dtype):
    wanted, slack = {}, {}
    for use, arrays in call.run().items():
        change = call.in_units.get(use, lambda value, a, b: value)
        wanted[use], slack[use] = [], []
        for array in map(np.asarray, arrays):
            if array.dtype.kind != "f":
                wanted[use].append(array)
                slack[use].append(0)
                continue
            exact = array.astype(float)
            moved, nearby = change(exact, a, b), change(exact + tolerance * size_of(exact), a, b)
            wanted[use].append(moved)
            with np.errstate(invalid="ignore"):
                slack[use].append(abs(nearby - moved) + 4 * np.finfo(dtype).eps * abs(moved))
    assert_same(call.run(call.in_other_units(a, b)), wanted, tolerance, slack=slack)


@pytest.mark.parametrize("factor", [1e9, 1e-9])
@each("units", where=lambda call: call.units and call.scales)
def test_a_column_may_be_scaled(call, factor, dtype):
    assert_follows(call, factor, 0, 10 * call.allowed(), dtype)


@each("units", where=lambda call: call.units and call.shifts)
def test_a_column_may_be_shifted(call, dtype):
    """Adding 1e9 itself moves a float64 by 1e-7."""
    assert_follows(call, 1, 1e9, max(10 * call.allowed(), 1e-5), dtype)
