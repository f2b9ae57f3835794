"""Columns of every type that a table can hold."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.dtypes import StringDType

from expfam_jax import maxent
from expfam_jax._tables.tables import Table

DAYS = [dt.datetime(2020, 1, day) for day in (2, 1, 2)]
SIZES, ORDER = ["high", "low", "mid", "low"], ["low", "mid", "high"]


def table(column):
    return Table({"x": column}, "data")


def test_a_series_must_not_contradict_the_index():
    x = pd.Series([1.0, 2.0, 3.0], [10, 20, 30])
    for other in (x[::-1], x.set_axis([20, 30, 40])):
        with pytest.raises(ValueError, match=r"'y' of `data` has the index of column 'x'"):
            Table({"list": [0, 0, 0], "x": x, "y": other}, "data")
        for data in ({"x": x}, x.to_frame()):
            with pytest.raises(ValueError, match=r"`prior` has the index.*another order"):
                Table(data, "data").numbers(other, "prior")
    assert table(x).numbers(pd.Series([4, 5, 6]), "prior").tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    "column",
    [
        *(
            form([Decimal("1.5"), Decimal("0.0"), Decimal("2.0")])
            for form in (list, pd.Series, pl.Series, pa.array)
        ),
        pd.Series([1.5, 0, 2], dtype=pd.SparseDtype(float, 0)),
        pd.arrays.SparseArray([1.5, 0, 2]),
    ],
)
def test_decimals_and_sparse_columns_are_numbers(column):
    assert table(column).is_numeric("x")
    assert table(column).numbers("x").tolist() == [1.5, 0, 2]


@pytest.mark.parametrize(
    "form", [list, pd.Series, pl.Series, pa.array, lambda v: pd.Index(v).values]
)
@pytest.mark.parametrize("values", [DAYS, [d.date() for d in DAYS], [d - DAYS[1] for d in DAYS]])
def test_times_are_no_factor_unasked(form, values):
    data = {"x": form(values), "treated": [0, 1, 0]}
    with pytest.raises(TypeError, match=r"'x'.*dates or times"):
        maxent.balance(data, treatment="treated", covariates=["x"])


def test_a_duration_among_numbers():
    with pytest.raises(TypeError, match="dates or times"):
        table(np.array([1.0, np.timedelta64(2, "D")], object)).numbers("x")


def with_null(values):
    return pa.DictionaryArray.from_arrays([0, 1, 0], values)


@pytest.mark.parametrize(
    "column",
    [
        np.array(["2020-01-01", "NaT", "2020-01-02"], "M8[ns]"),
        np.array([1, "NaT", 2], "m8[D]"),
        pd.Series(pd.to_timedelta([1, None, 2], "D")),
        *(np.array(["a", na, "b"], StringDType(na_object=na)) for na in (None, np.nan, pd.NA, "?")),
        pl.Series([1, np.nan, 2], dtype=pl.Float16, strict=False),
        [DAYS[0], pd.NaT, DAYS[1]],
        pd.Series([1.0, np.nan, 2.0], dtype="Sparse[float]"),
        with_null(["a", None]),
        with_null([1.0, np.nan]),
        pa.chunked_array([with_null(["a", None])[:2], with_null(["b", "a"])[2:]]),
        pd.Series(pd.arrays.ArrowExtensionArray(with_null(["a", None]))),
    ],
)
def test_hidden_nulls_are_missing(column):
    for read in (table(column).levels, table(column).numbers):
        with pytest.raises(ValueError, match=r"'x'.*missing.*row 1\."):
            read("x")


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(SIZES, ORDER, ordered=True),
        pd.Series(pd.Categorical(SIZES, ORDER, ordered=True)),
        pl.Series(SIZES, dtype=pl.Enum(ORDER)),
        pa.array(pd.Categorical(SIZES, ORDER, ordered=True)),
    ],
)
def test_ordered_levels_keep_their_order(column):
    codes, names = table(column).levels("x")
    assert names == ORDER and codes.tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize(
    "column",
    [pl.Series(DAYS, dtype=pl.Datetime("ns")), np.array(DAYS, "M8[ns]"), pd.Series(DAYS)],
)
def test_times_as_levels(column):
    codes, names = table(column).levels("x")
    assert names == [DAYS[1], DAYS[0]] and codes.tolist() == [1, 0, 1]


@pytest.mark.parametrize("null", [None, np.nan, pd.NA, "?"])
def test_null_strings_can_be_omitted(null):
    data = {"x": np.array(["b", null, "a", "a"], StringDType(na_object=null))}
    c = maxent.calibrate(data, {"x": {"a": 0.5, "b": 0.5}}, missing="omit")
    np.testing.assert_allclose(c.weights[0], c.weights[2:].sum(), rtol=1e-8)
    assert c.proportions("x", missing="omit").groups == ("a", "b")


def test_a_dok_array_is_a_matrix():
    c = maxent.calibrate(scipy.sparse.dok_array(np.array([[0.0], [1.0]])), [0.25])
    np.testing.assert_allclose(c.weights, [0.75, 0.25], rtol=1e-8)


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_solve_refuses_targets_in_another_order(form):
    columns = {"a": [0.0, 1.0, 0.0], "b": [0.0, 0.0, 1.0]}
    means = pd.Series({"b": 0.2, "a": 0.3})
    rows = maxent.Sample(form(dict(reversed(columns.items()))))
    for targets in (means, maxent.Within(means, 0.1), maxent.Interval(upper=means), rows):
        with pytest.raises(ValueError, match="one order"):
            maxent.solve(form(columns), targets)
