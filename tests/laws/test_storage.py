"""An object keeps its answers through a pickle, and whatever the caller does to their arrays."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

from tests.laws.call import assert_same
from tests.laws.table import each
from tests.stored.format import assert_in_format, results_of


@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
@each("storage")
def test_a_pickle_opens_in_the_other_precision(call, x64):
    for inputs in call.near_and_far():
        with jax.enable_x64(x64):
            result = call.build(inputs)
            wanted, stored = (
                jax.tree.map(np.asarray, call.use(result, inputs)),
                pickle.dumps(result),
            )
        with jax.enable_x64(not x64):
            got = call.use(pickle.loads(stored), inputs)
        # A draw's random bits depend on its dtype.
        assert_same(
            *({u: r[u] for u in r if u not in call.draws} for r in (got, wanted)),
            call.allowed(float32=True),
        )


@each("storage")
def test_a_pickle_is_in_the_pinned_format(call, x64):
    for result in results_of(call):
        assert_in_format(pickle.dumps(result))


def overwrite(value):
    if isinstance(value, np.ndarray) and value.ndim:
        value[...] = value[::-1] * 2 if value.dtype.kind == "f" else value[::-1].copy()
    elif isinstance(value, pd.DataFrame):
        for j in range(value.shape[1]):
            value.iloc[:, j] = value.iloc[::-1, j].to_numpy(copy=True)


@each()
def test_the_callers_arrays_stay_their_own(call, dtype):
    given = {
        name: copy.deepcopy(value) if isinstance(value, np.ndarray | pd.DataFrame) else value
        for name, value in call.inputs.items()
    }
    wanted = call.run(given)
    result = call.build(given)
    for name, value in given.items():
        if isinstance(value, np.ndarray | pd.DataFrame):
            assert repr(np.asarray(value).tolist()) == repr(np.asarray(call.inputs[name]).tolist())
        overwrite(value)
    try:
        got = call.use(result, call.inputs)
    except ValueError as error:
        assert "in place" in str(error)  # too large to copy, so an edit is noticed and refused
    else:
        assert_same(got, wanted, call.allowed())
