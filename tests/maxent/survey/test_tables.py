"""Raking tables."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import softmax

from expfam_jax import maxent
from tests.maxent.reference import proportional_fitting

RNG = np.random.default_rng(0)
N = 600
COLUMNS = {
    "region": RNG.choice(["N", "S", "W"], N),
    "band": RNG.integers(3, 7, N),
    "owner": RNG.random(N) < 0.4,
    "age": RNG.integers(18, 90, N),
    "pay": RNG.lognormal(10, 0.5, N),
    "q": RNG.uniform(5, 20, N),
}
MARGINS = {
    "region": {"W": 0.2, "N": 0.3, "S": 0.5},
    "band": {3: 0.1, 4: 0.2, 5: 0.3, 6: 0.4},
    "owner": {True: 0.5, False: 0.5},
}
FORMS = {
    "dict": dict,
    "lists": lambda c: {name: values.tolist() for name, values in c.items()},
    "series": lambda c: dict(pd.DataFrame(c).items()),
    "pandas": lambda c: pd.DataFrame(c, index=np.arange(N)[::-1]),
    "pandas categories": lambda c: pd.DataFrame(c).astype(
        {"region": pd.CategoricalDtype(["S", "unused", "W", "N"]), "band": "category"}
    ),
    "pandas nullable": lambda c: pd.DataFrame(c).convert_dtypes(),
    "pandas arrow": lambda c: pd.DataFrame(c).convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.DataFrame,
    "polars categories": lambda c: pl.DataFrame(c).cast({"region": pl.Categorical}),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "strings": lambda c: c | {"region": c["region"].astype("T")},
    "arrow chunks": lambda c: pa.concat_tables(
        pa.table(c | {"region": pa.array(c["region"]).dictionary_encode()}).slice(i, 300)
        for i in (0, 300)
    ),
}


def raked(prior=COLUMNS["q"]):
    codes = [np.array([list(m).index(v) for v in COLUMNS[name]]) for name, m in MARGINS.items()]
    shares = [np.array(list(m.values())) for m in MARGINS.values()]
    return proportional_fitting(codes, shares, prior, sweeps=100)


def scaled(total):
    return {name: {k: v * total for k, v in m.items()} for name, m in MARGINS.items()}


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_table_rakes_like_proportional_fitting(form):
    table = FORMS[form](COLUMNS)
    c = maxent.calibrate(table, MARGINS, prior="q")
    np.testing.assert_allclose(c.weights, raked(), rtol=1e-8)
    c = maxent.calibrate(table, {"age": 50, "owner": 0.5, "pay": 25_000})
    moments = [c.weights @ COLUMNS[name] for name in ("age", "owner", "pay")]
    np.testing.assert_allclose(moments, [50, 0.5, 25_000], rtol=1e-9)


@pytest.mark.parametrize(("total", "population"), [(1, None), (100, None), (5000, 5000)])
def test_shares_percentages_and_counts(total, population):
    c = maxent.calibrate(COLUMNS, scaled(total), prior="q")
    np.testing.assert_allclose(c.weights, raked(), rtol=1e-8)
    np.testing.assert_allclose(c.population_weights.sum(), population or COLUMNS["q"].sum())


def test_a_small_case_by_hand():
    c = maxent.calibrate({"g": list("aab")}, {"g": {"a": 0.6, "b": 0.4}}, prior=[1, 3, 4])
    np.testing.assert_allclose(c.weights, [0.15, 0.45, 0.4], rtol=1e-9)


def test_crossed_margins_means_and_totals_together_match_the_dense_problem():
    cells = [(r, o) for r in "NSW" for o in (False, True)]
    crossed = [(COLUMNS["region"] == r) & (COLUMNS["owner"] == o) for r, o in cells]
    bands = [COLUMNS["band"] == b for b in range(3, 7)]
    x = np.array([COLUMNS["age"], *crossed, COLUMNS["pay"], *bands], float).T
    weights = softmax(x @ (RNG.normal(0, 0.2, 12) / x.std(axis=0)))
    t = weights @ x
    targets = {
        "age": t[0],
        ("region", "owner"): dict(zip(cells, t[1:7], strict=True)),
        "pay": maxent.Total(t[7] * 9000),
        "band": pd.Series(t[8:], range(3, 7)),
    }
    c = maxent.calibrate(pd.DataFrame(COLUMNS), targets, population=9000)
    np.testing.assert_allclose(c.population_weights, 9000 * weights, rtol=1e-8)
    table = pd.DataFrame(c.balance_table())
    assert table["term"].tolist()[:2] == ["age", "region=N*owner=False"]
    expected = np.c_[x.mean(axis=0), t, t, x.std(axis=0)]
    np.testing.assert_allclose(table[["before", "after", "target", "scale"]], expected, rtol=1e-8)


def test_targets_from_another_tables_rows():
    frame = pd.DataFrame(COLUMNS)
    other = frame[frame["age"] > 30]
    c = maxent.calibrate(frame, other[["region", "age"]])
    np.testing.assert_allclose(c.weights @ frame["age"], other["age"].mean())
    np.testing.assert_allclose(
        c.weights @ (frame["region"] == "N"), (other["region"] == "N").mean()
    )
    c = maxent.calibrate(
        frame, maxent.Sample(pl.from_pandas(other), weights="q", columns=[("band",)])
    )
    share = np.average(other["band"] == 4, weights=other["q"])
    np.testing.assert_allclose(c.weights @ (frame["band"] == 4), share)


def test_many_levels_some_with_one_row():
    rng = np.random.default_rng(1)
    odds = np.arange(1, 49) ** -2.0
    codes = [rng.permutation(np.r_[:48, rng.choice(48, 1500, p=odds / odds.sum())]) for _ in "ab"]
    assert all(np.bincount(code).min() == 1 for code in codes)
    weights = softmax(sum(rng.normal(size=48)[code] for code in codes))
    targets = {
        n: dict(enumerate(np.bincount(c, weights))) for n, c in zip("ab", codes, strict=True)
    }
    c = maxent.calibrate(dict(zip("ab", codes, strict=True)), targets)
    np.testing.assert_allclose(c.weights, weights, rtol=1e-6)


def test_nested_factors_over_many_rows():
    rng = np.random.default_rng(2)
    town, sex, age = (rng.integers(0, m, 400_000) for m in (60, 2, 9))
    table = {"town": town, "county": town // 10, "sex": sex, "age": age}
    weights = softmax(rng.normal(size=60)[town] + 0.3 * sex - 0.1 * age)
    targets = {name: dict(enumerate(np.bincount(code, weights))) for name, code in table.items()}
    np.testing.assert_allclose(maxent.calibrate(table, targets).weights, weights, rtol=1e-7)


def test_unequal_totals_are_rescaled_only_on_request():
    targets = {"owner": {True: 40, False: 60}, "region": {"N": 50, "S": 31, "W": 22}}
    with pytest.raises(ValueError, match=r"'owner' adds up to 100, 'region' adds up to 103"):
        maxent.calibrate(COLUMNS, targets)
    c = maxent.calibrate(COLUMNS, targets, rescale_margins=True)
    np.testing.assert_allclose(c.weights @ (COLUMNS["region"] == "S"), 31 / 103)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({"agee": 40}, "no column 'agee'. Did you mean 'age'"),
        ({"region": {"N": 0.3, "S": 0.5, "Wt": 0.2}}, "no row has: 'Wt'. Did you mean 'W'"),
        ({"region": {"N": 0.5, "S": 0.5}}, "'region'.*no target: 'W'"),
        ({"region": MARGINS["region"] | {"N": 0.2, "E": 0.1}}, "no row has: 'E'"),
        ({"region": dict.fromkeys("NSW", 0.332)}, "adds up to 0.996"),
        ({"region": dict.fromkeys("NSW", 33.2)}, "adds up to 99.6"),
        ({"region": {"N": -0.1, "S": 0.6, "W": 0.5}}, r"\['N'\]` must not be negative"),
        ({"region": {"N": np.nan, "S": 0.6, "W": 0.5}}, r"\['N'\]` must be finite"),
        ({("region", "owner"): {"N": 1.0}}, "tuples of 2"),
        ({"region": dict.fromkeys("NSW", 32)}, "adds up to 96"),
        ({"region": pd.Series([70, 70, 350, 210], list("NNSW"))}, "'N' more than once"),
        ({("region", "owner"): {(True, "N"): 1.0}}, "order of the columns"),
        ({"region": 0.5}, "'region'.*must hold numbers"),
        ({"pay": maxent.Total(1e9)}, "`population`"),
        ({"age": [40, 50]}, "must be one number"),
    ],
)
def test_bad_targets_are_named(targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        maxent.calibrate(COLUMNS, targets)


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("values", "target"),
    [([1.0, np.nan, 3.0], 2), ([1, None, 3], 2), (["a", None, "b"], {"a": 0.5, "b": 0.5})],
)
def test_a_missing_value_names_its_column_and_row(form, values, target):
    with pytest.raises(ValueError, match=r"Column 'x'.* row 1"):
        maxent.calibrate(form({"x": values}), {"x": target})


def test_new_rows_get_the_fitted_rule():
    frame = pd.DataFrame(COLUMNS)
    targets = MARGINS | {"age": 50, "region": {"N": 0.5, "S": 0.5, "W": 0}}
    c = maxent.calibrate(frame, targets, prior="q")
    c = pickle.loads(pickle.dumps(c))
    np.testing.assert_allclose(c.weigh(frame[5:8]), c.weights[5:8], rtol=1e-10)
    np.testing.assert_allclose(c.weigh(frame, prior=2 * frame["q"]), 2 * c.weights, rtol=1e-10)
    with pytest.raises(ValueError, match="no target: 'E'"):
        c.weigh(frame[:2].assign(region="E"))


def test_the_summary_and_the_warning():
    c = maxent.calibrate(COLUMNS, MARGINS, prior="q")
    weights = raked()
    size = 1 / np.sum(weights**2)
    observed = [c.effective_sample_size, c.design_effect, c.max_weight]
    np.testing.assert_allclose(observed, [size, N / size, weights.max()], rtol=1e-7)
    assert f"{size:.1f}" in repr(c) and "region=W" in repr(c.balance_table())
    with pytest.warns(maxent.WeightWarning, match=f"row {COLUMNS['pay'].argmax()} has the most"):
        maxent.calibrate(COLUMNS, {"pay": 0.97 * COLUMNS["pay"].max()})


@pytest.mark.parametrize("kind", ["independent", "entangled", "zero share", "hidden zero"])
@pytest.mark.long
def test_the_short_cut_for_margins_agrees_with_newton(kind):
    """An interval of no consequence keeps the same problem off the short cut."""
    rng, n = np.random.default_rng(3), 12_000
    a, b, c = (rng.integers(0, m, n) for m in (5, 40, 60))
    if kind in ("entangled", "hidden zero"):
        c = np.where((rng.random(n) < 0.98) | (b == 0), b, c)
    scores = rng.normal(size=5)[a] + rng.normal(size=40)[b] + rng.normal(size=60)[c]
    out = {"zero share": b == 7, "hidden zero": (c == 0) & (b != 0)}.get(kind, np.zeros(n, bool))
    table, prior = {"a": a, "b": b, "c": c}, rng.uniform(1, 2, n)
    weights = softmax(np.where(out, -np.inf, scores / 3 + np.log(prior)))
    targets = {name: dict(enumerate(np.bincount(code, weights))) for name, code in table.items()}
    swept = maxent.calibrate(table, targets, prior=prior)
    newton = maxent.calibrate(
        table | {"q": prior}, targets | {"q": maxent.Interval(0)}, prior=prior
    )
    for result in (swept, newton):
        np.testing.assert_allclose(result.weights, weights, rtol=1e-6)
        assert result.excluded.tolist() == np.flatnonzero(out).tolist()
    np.testing.assert_allclose(swept.weigh(table, prior=prior), weights, rtol=1e-6)
    report = swept.balance_table()
    np.testing.assert_allclose(report["after"], report["target"], atol=1e-9)


@pytest.mark.long
def test_a_timestamp_beside_factors_leaves_them_sparse(monkeypatch):
    seconds = 1.7e9 + 10.0 * COLUMNS["age"]
    table = {name: np.tile(column, 30) for name, column in (COLUMNS | {"t": seconds}).items()}
    expected = maxent.calibrate(table, MARGINS | {"age": 50}).weights
    monkeypatch.delattr("expfam_jax._rows.streamed.Streamed.project")
    c = maxent.calibrate(table, MARGINS | {"t": 1.7e9 + 500})
    np.testing.assert_allclose(c.weights, expected, rtol=1e-8)
    assert c.mean("age").standard_error < 1e-7
