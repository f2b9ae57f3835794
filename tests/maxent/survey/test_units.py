"""Whether a margin holds shares, percentages or counts, and what is no part of it."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose

from expfam_jax import InfeasibleError, maxent
from expfam_jax.maxent import Interval, Total, Within

ROWS = np.arange(200)
DATA = {"sex": np.where(ROWS < 120, "f", "m"), "band": ROWS % 3, "w": np.full(200, 31.0)}
FEW = {name: column[::4] for name, column in DATA.items()}


def calibrate(targets, data=DATA, **options):
    return maxent.calibrate(data, targets, prior="w", **options)


def women(c):
    return c.counts("sex")["f"].estimate


def named(name, f, m):
    return pd.Series({"f": f, "m": m}, name=name)


def long(header, *rows):
    return pd.DataFrame(rows, columns=["variable", "level", *header.split(",")])


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


COUNTS = {
    "pandas": lambda sex: {"sex": pd.Series(sex).value_counts()},
    "pandas alone": lambda sex: pd.Series(sex, name="sex").value_counts(),
    "pandas frame": lambda sex: pd.DataFrame({"sex": sex}).value_counts().reset_index(),
    "polars": lambda sex: pl.Series("sex", sex).value_counts(),
    "polars len": lambda sex: [pl.DataFrame({"sex": sex}).group_by("sex").len()],
    "arrow": lambda sex: {"sex": pa.array(sex).value_counts()},
    "R": lambda sex: {"sex": pd.Series(sex).value_counts().rename("Freq").reset_index()},
    "within": lambda sex: {"sex": Within(pd.Series(sex).value_counts(), 0)},
    "total": lambda sex: {"sex": Total(pd.Series(sex).value_counts().to_dict())},
    "long": lambda sex: long("N", *(("sex", s, sex.count(s)) for s in "fm")),
    "long series": lambda sex: pd.concat({"sex": pd.Series(sex).value_counts()}),
    "units": lambda sex: long("value,unit", *(("sex", s, sex.count(s), "count") for s in "fm")),
}


@pytest.mark.parametrize("total", [99, 100, 101, 137])
@pytest.mark.parametrize("form", COUNTS)
def test_counts_are_counts_whatever_their_total(form, total):
    c = calibrate(COUNTS[form](["f"] * 40 + ["m"] * (total - 40)))
    assert (c.population, women(c)) == pytest.approx((total, 40))


def test_counts_by_group_beside_others_and_crossed():
    rows = [(b, "sex", s, n + b) for b in range(3) for s, n in (("f", 39), ("m", 59))]
    c = calibrate(pd.DataFrame(rows, columns=["band", "variable", "level", "count"]), by="band")
    assert (c.population, women(c)) == pytest.approx((300, 120))
    c = calibrate({"sex": named("count", 60, 77), "band": {0: 40, 1: 47, 2: 50}})
    assert c.counts("band")[1].estimate == pytest.approx(47)
    cells = pd.DataFrame(rows, columns=["band", "_", "sex", "n"]).assign(n=[40, 60] * 3)
    assert women(calibrate(cells.drop(columns="_"))) == pytest.approx(120)
    assert calibrate({"sex": named("count", 60.5, 77)}).population == 137.5


@pytest.mark.parametrize(
    "margin",
    [
        {"f": 40, "m": 60},
        named("proportion", 40.0, 60.0),
        named("% of total", 40, 60),
        named("popShare", 0.4, 0.6),
        named("count", 0.4, 0.6),
        named("count", "40%", "60%"),
    ],
)
def test_shares_and_percentages_leave_the_size_to_the_prior(margin):
    assert women(calibrate({"sex": margin})) == pytest.approx(0.4 * 6200)


def test_a_header_that_may_be_stale():
    assert calibrate({"sex": named("population", 40.5, 59.5)}).population == 6200
    with pytest.warns(UserWarning, match='rename it "percent"'):
        assert calibrate({"sex": named("count", 40.5, 59.5)}).population == 100
    data = {"size": DATA["sex"], "w": DATA["w"]}
    assert calibrate({"size": named("size", 40, 60)}, data).population == 6200


@pytest.mark.parametrize("name", ["percent", "share"])
def test_percentages_are_never_counts(name):
    with pytest.raises(ValueError, match=r"adds up to 1000.*is labelled as"):
        calibrate({"sex": named(name, 400, 600)})
    assert calibrate({"sex": named(name, 400, 600)}, rescale_margins=True).population == 6200
    assert calibrate({"band": pd.Series([33] * 3, name=name)}, FEW).population == 1550


def test_what_may_be_counts_or_percentages_gives_weights_and_no_totals():
    thirds = {"band": dict.fromkeys(range(3), 33)}
    c = pickle.loads(pickle.dumps(calibrate(thirds, FEW)))
    assert_allclose(c.proportions("band").estimate, 1 / 3)
    for use in (
        lambda: women(c),
        lambda: c.population_weights,
        lambda: c.replicates("jackknife").total("w"),
        lambda: calibrate(thirds, FEW, ratio_bounds=(0.01, 2)),
        lambda: calibrate(thirds | {"w": Total(3069)}, FEW),
        lambda: calibrate(dict.fromkeys("fm", thirds), FEW, by="sex"),
    ):
        with pytest.raises(ValueError, match="in doubt, since 'band' adds up to 99"):
            use()
    assert calibrate(thirds, FEW | {"w": np.full(50, 1.98)}).population == 99
    assert calibrate(thirds).population == 6200


def test_a_column_of_another_meaning_is_no_unit():
    table = long("value,area", ("sex", "f", 40, "N"), ("sex", "m", 60, "N"))
    assert calibrate(table).population == 6200


@pytest.mark.parametrize("form", [lambda column: column.name, pd.Series, np.asarray])
def test_weights_are_no_target_however_they_are_given(form):
    data = pd.DataFrame(DATA).assign(w=ROWS + 1.0)
    other = data[80:160]
    c = maxent.calibrate(data, maxent.Sample(other, weights=form(other["w"])))
    assert c.balance_table()["term"] == ["sex=f", "sex=m", "band"]
    with pytest.raises(ValueError, match="weights of its own"):
        maxent.calibrate(data, other, prior=form(data["w"]))


def test_rescaled_counts_give_one_population_in_any_order():
    margins = [("sex", {"f": 400, "m": 590}), ("band", {0: 300, 1: 300, 2: 400})]
    for each in (margins, margins[::-1]):
        assert calibrate(dict(each), rescale_margins=True).population == 1000


def test_the_nearest_counts_are_still_counts():
    targets = {"sex": named("count", 40, 60), "band": 2.5}
    with pytest.raises(InfeasibleError) as caught:
        calibrate(targets)
    assert calibrate(caught.value.nearest).population == pytest.approx(100)


@pytest.mark.parametrize("others", [{}, {0: 0.3, 1: 0.3, 2: 0.4}, {0: 30, 1: 30, 2: 40}, "counts"])
@pytest.mark.parametrize("population", [None, 5000])
@pytest.mark.parametrize("whole", [1, 100])
def test_intervals_in_shares_or_percent(whole, population, others):
    others = {0: 1500, 1: 1500, 2: 2000} if others == "counts" else others
    for f, m in [((0.4, 0.45), (0.5, 0.7)), ((0, 0.45), (0, 0.9))]:
        margin = {"f": Interval(*np.multiply(f, whole)), "m": Interval(*np.multiply(m, whole))}
        c = calibrate({"sex": margin} | ({"band": others} if others else {}), population=population)
        assert c.proportions("sex")["f"].estimate == pytest.approx(0.45)


def test_intervals_that_suit_two_units_must_state_theirs():
    least, band = {"f": 0, "m": 55}, {0: 300, 1: 300, 2: 400}
    with pytest.raises(ValueError, match=r"any of 100\.0, 1000\.0"):
        calibrate({"sex": Interval(least), "band": band})
    assert women(calibrate({"sex": Interval(least)})) == pytest.approx(0.45 * 6200)
    stated = Interval(pd.Series(least, name="percent"))
    assert women(calibrate({"sex": stated, "band": band})) == pytest.approx(450)
    c = calibrate({"sex": Total(Interval(least)), "band": band})
    assert women(c) == pytest.approx(women(calibrate({"band": band})))
    most = {"sex": Interval(upper={"f": 450, "m": 900}), "band": dict.fromkeys(range(3), 1 / 3)}
    assert women(calibrate(most, population=1000)) == pytest.approx(450)
    with pytest.raises(ValueError, match="total is unknown"):
        calibrate(most)


LINES = ["variable,level,value", "sex,f,400", "sex,m,600", "band,0,300", "band,1,300", "band,2,400"]
READERS = {
    "pandas": csv,
    "polars": lambda text: pl.read_csv(text.encode()),
    "arrow": lambda text: pyarrow.csv.read_csv(io.BytesIO(text.encode())),
}


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "lines",
    [
        [f"{line},," for line in LINES],
        [f"{LINES[0]},note", *(f"{line}, " for line in LINES[1:])],
        [f",{line}" for line in LINES],
        [line.replace(",", ",,", 1) for line in LINES],
        *([*LINES, last] for last in ("Total,,2000", "TOTAL,,1000", ",Total,2000", ",,2000")),
        *([*LINES, last] for last in ("Grand total:,All,2000", "Total,,", ",Total,1000")),
        [*LINES[:3], "sex Total,,1000", *LINES[3:], "Total band,,1000", "Grand Total,,2000"],
        [*LINES[:3], ",Subtotal,1000", *LINES[3:], "band,Total,"],
    ],
)
def test_empty_columns_and_rows_of_totals(lines, read):
    c = calibrate(READERS[read]("\n".join(lines)))
    assert_allclose(c.population_weights, calibrate(csv("\n".join(LINES))).population_weights)


def test_an_empty_column_beside_rows_or_an_index():
    rows = pd.DataFrame(FEW).assign(**{"Unnamed: 3": np.nan})
    assert_allclose(calibrate(rows).weights, calibrate(rows.iloc[:, :2]).weights)
    margin = pd.DataFrame({"n": [300, 300, 400], "Unnamed: 2": np.nan})
    assert_allclose(calibrate({"band": margin}).counts("band").estimate, margin["n"])


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("above", ["Census 2020,,", "Census 2020,,\n,,", ",Census 2020,"])
def test_a_title_is_named(above, read):
    frame = READERS[read]("\n".join([above, *LINES]))
    for targets in (frame, {"sex": frame}):
        with pytest.raises(ValueError, match="title 'Census 2020' above its header"):
            calibrate(targets)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (csv("\n".join(["Census", *LINES])), "title 'Census' above"),
        (csv("\n".join(["Census,,", *LINES]), header=None), "title 'Census' above"),
        (csv("\n".join(LINES), header=None), "in a row of its own"),
        ({("sex", "band"): csv("Census,,,\nsex,0,1,2\nf,1,2,3\nm,4,5,6")}, "title 'Census'"),
        (csv("\n".join([*LINES, "Total,,1700"])), "'Total' of 1700, which is the sum neither"),
        *(
            (csv("\n".join(LINES)).assign(**{name: None}), f"'{name}' of `targets` is empty")
            for name in LINES[0].split(",")
        ),
        (long("value,unit", ("sex", "f", 40, "%"), ("sex", "m", 6, "n")), "more than one unit"),
        (pd.DataFrame(DATA).assign(w=ROWS + 1), "weights of its own in 'w'"),
        (pd.Series(ROWS % 3, name="band").value_counts().reset_index(), "could be rows"),
        (pd.Series(ROWS % 3, name="band").value_counts().to_frame(), "could be rows"),
    ],
)
def test_what_is_unclear_is_named(targets, message):
    with pytest.raises(ValueError, match=message):
        calibrate(targets, DATA | {"count": ROWS})


@pytest.mark.parametrize(
    ("text", "message"),
    [("Survey,\nx,w\n1,2", "title 'Survey'"), ("Survey\nx,w\n1,2", "title"), ("x;w\n1;2", "separ")],
)
def test_a_sample_that_was_misread_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        calibrate({}, csv(text))


def test_a_mean_with_a_percent_sign_is_refused():
    with pytest.raises(ValueError, match="without the %"):
        maxent.calibrate({"kid": [0, 1, 40]}, long("value", ("kid", None, "30%")))
