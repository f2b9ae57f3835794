"""Weights mean what their argument says, whatever their values."""

import dataclasses

import numpy as np

from tests.laws.call import assert_same, take
from tests.laws.table import each


def whole_weights(call):
    return np.random.default_rng(0).integers(1, 4, len(call.inputs[call.weights])).astype(float)


@each("repeats", where=lambda call: call.repeats)
def test_a_weight_is_a_number_of_copies(call, dtype):
    uses = {name: use for name, use in call.uses.items() if name not in call.per_row}
    call, weights = dataclasses.replace(call, uses=uses), whole_weights(call)
    weights[3] = 0
    copies = np.repeat(np.arange(len(weights)), weights.astype(int))
    repeated = {name: take(call.inputs[name], copies) for name in call.rows}
    repeated |= {n: v.reset_index(drop=True) for n, v in repeated.items() if hasattr(v, "iloc")}
    wanted = call.run(call.inputs | repeated | {call.weights: np.ones(len(copies))})
    assert_same(call.run(call.inputs | {call.weights: weights}), wanted, 10 * call.allowed())


@each("rescales", where=lambda call: call.rescales)
def test_relative_weights_may_be_rescaled_or_whole(call, dtype):
    weights = whole_weights(call)
    wanted = call.run(call.inputs | {call.weights: np.pi * weights})
    for given in (weights, weights.astype(int), 1000 * weights, weights / weights.sum()):
        assert_same(call.run(call.inputs | {call.weights: given}), wanted, 10 * call.allowed())
