"""Rows and columns are paired by their labels, or refused, and their order does not matter."""

import contextlib
import re

import numpy as np
import pandas as pd
import polars as pl

from tests.laws.call import assert_same, rebuilt, take
from tests.laws.table import each


def order_of(call):
    return np.random.default_rng(0).permutation(len(call.inputs[call.rows[0]]))


def in_pandas(call, index):
    """Each input that runs over the rows, and that pandas can hold."""
    held = {}
    for name in call.rows:
        if np.ndim(value := call.inputs[name]) <= 2:
            kind = pd.DataFrame if np.ndim(value) == 2 else pd.Series
            held[name] = kind(value).set_axis(index)
    return held


@contextlib.contextmanager
def refused_for_labels():
    try:
        yield
    except ValueError as error:
        if not re.search("index|label|order|names", str(error)):
            raise


@each("rows", where=lambda call: call.rows)
def test_rows_may_be_reordered(call, dtype):
    order, wanted = order_of(call), call.run()
    for use in set(call.per_row) & set(wanted):
        wanted[use] = [np.asarray(array)[order] for array in wanted[use]]
    shuffled = {name: take(call.inputs[name], order) for name in call.rows}
    assert_same(call.run(call.inputs | shuffled), wanted, 10 * call.allowed())


@each("rows", where=lambda call: call.rows)
def test_an_index_pairs_rows_or_is_refused(call, dtype):
    order, wanted = order_of(call), call.run()
    for index in (order, np.arange(len(order))):
        labelled = call.inputs | in_pandas(call, index)
        assert_same(call.run(labelled), wanted, call.allowed())
        for name in list(in_pandas(call, index))[1:]:
            with refused_for_labels():
                got = call.run(labelled | {name: labelled[name].iloc[order]})
                assert_same(got, wanted, 10 * call.allowed())


@each("columns", where=lambda call: call.columns)
def test_columns_go_by_name_or_are_refused(call, dtype):
    wanted = call.run()
    for kind in (pd.DataFrame, pl.DataFrame):
        columns = {name: list(enumerate(call.inputs[name].T)) for name in call.columns}
        frames = {name: kind({f"c{j}": v for j, v in pairs}) for name, pairs in columns.items()}
        assert_same(call.run(call.inputs | frames), wanted, call.allowed())
        for name in call.columns[1:]:
            inputs = (
                call.inputs | frames | {name: kind({f"c{j}": v for j, v in columns[name][::-1]})}
            )
            with refused_for_labels():
                assert_same(call.run(inputs), wanted, call.allowed())
            if call.pytree:
                with refused_for_labels():
                    assert_same(
                        call.use(rebuilt(call.build(inputs)), inputs), wanted, call.allowed()
                    )


@each("columns", where=lambda call: call.named)
def test_a_column_may_be_a_name_a_series_or_an_array(call, dtype):
    wanted = call.run()
    for name, home in call.named.items():
        table, column = call.inputs[home], call.inputs[name]
        assert_same(call.run(call.inputs | {name: table[column]}), wanted, call.allowed())
        apart = {name: table[column].to_numpy(), home: table.drop(columns=column)}
        assert_same(call.run(call.inputs | apart), wanted, call.allowed())
        with refused_for_labels():
            got = call.run(call.inputs | {name: table[column].sample(frac=1, random_state=0)})
            assert_same(got, wanted, call.allowed())
    for home in set(call.named.values()):
        in_polars = pl.DataFrame(call.inputs[home].to_dict("list"))
        assert_same(call.run(call.inputs | {home: in_polars}), wanted, call.allowed())
