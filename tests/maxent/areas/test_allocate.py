"""Allocations against `calibrate` on the expanded rows, a linear program, and their own targets."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from expfam_jax import InfeasibleError, maxent
from tests import shared

RNG, N = np.random.default_rng(0), 120
SAMPLE = pd.DataFrame(
    {
        "id": RNG.permutation(N) + 1000,
        "size": RNG.integers(1, 4, N),
        "tenure": RNG.choice(["own", "rent"], N),
        "cars": RNG.integers(0, 3, N),
        "income": RNG.lognormal(10, 0.5, N),
        "side": RNG.choice(["east", "west"], N),
        "w": RNG.uniform(5, 30, N),
    }
)
PERSONS = pd.DataFrame({"id": SAMPLE["id"].repeat(SAMPLE["size"]).to_numpy()}).sample(
    frac=1, random_state=0
)
PERSONS = PERSONS.assign(
    sex=RNG.choice(["f", "m"], len(PERSONS)), age=RNG.integers(0, 90, len(PERSONS))
)
AREAS = pd.DataFrame({"zone": list("fedcba"), "tract": [2, 2, 1, 1, 1, 1]})
AREAS["side"] = ["east", "west"] * 3
TRUTH = RNG.gamma(1, 1, (6, N)) * RNG.uniform(0.3, 3, (6, 1))


def feature(variable, level):
    table = SAMPLE if variable in SAMPLE else PERSONS
    values = table[variable] if level is None else table[variable] == level
    return values.groupby(table["id"]).sum()[SAMPLE["id"]].to_numpy(float)


def member(geography, area):
    return np.ones(len(AREAS), bool) if geography is None else (AREAS[geography] == area).to_numpy()


def controls(geography, *variables, truth=TRUTH):
    lines = []
    for area in [None] if geography is None else AREAS[geography].unique():
        for name in variables:
            levels = (
                [None]
                if name in ("income", "age")
                else np.unique(pd.concat([SAMPLE, PERSONS])[name].dropna())
            )
            weights = member(geography, area) @ truth
            lines += [(area, name, level, weights @ feature(name, level)) for level in levels]
    table = pd.DataFrame(
        lines, columns=[geography or "", "variable", "level", "value"], dtype=object
    )
    return table.astype({"value": float}).drop(columns="", errors="ignore")


TARGETS = {
    "zone": controls("zone", "size", "tenure"),
    "tract": controls("tract", "cars", "sex"),
    None: controls(None, "income", "age"),
}


def allocate(targets=TARGETS, sample=SAMPLE, areas=AREAS, **options):
    people = {"persons": PERSONS, "household": "id"}
    return maxent.allocate(sample, targets, areas=areas, prior="w", **people, **options)


def matrix(a):
    return np.array([a.weights(zone) for zone in AREAS["zone"]])


def expanded(targets):
    """A column for each target, with a row for each pair of a zone and a household."""
    lines = [(g, line) for g, table in targets.items() for line in table.to_dict("records")]
    columns = [
        np.kron(member(g, line.get(g)), feature(line["variable"], line["level"]))
        for g, line in lines
    ]
    return np.column_stack(columns), pd.DataFrame([line for _, line in lines])


def by_calibrate(targets, truth=TRUTH, allowed=1, **options):
    (x, lines), total = expanded(targets), truth.sum()
    prior = SAMPLE["w"].to_numpy() * allowed * np.ones((6, 1))
    prior *= truth.sum(axis=1, keepdims=True) / prior.sum(axis=1, keepdims=True)
    wanted = []
    for line in lines.to_dict("records"):
        if np.isnan(line["value"]):
            wanted.append(maxent.Interval(line["lower"] / total, line["upper"] / total))
        else:  # `calibrate` measures the divergence of shares, and `allocate` that of counts
            error = np.nan_to_num(line.get("standard_error", 0))
            wanted.append(maxent.Soft(line["value"] / total, error / total**0.5))
    found = maxent.calibrate(x, wanted, prior=prior.ravel(), **options)
    return found.population_weights.reshape(6, N)


@pytest.mark.parametrize("options", [{}, {"ratio_bounds": (0.65, 1.5)}])
def test_nested_targets_of_households_and_persons(options):
    a = allocate(**options)
    assert_allclose(matrix(a), by_calibrate(TARGETS, **options), rtol=1e-6)
    assert_allclose(a.weights(1, level="tract"), matrix(a)[2:].sum(axis=0))
    table = a.balance_table()
    assert len(table["miss"]) == sum(map(len, TARGETS.values()))
    assert_allclose(table["fitted"], table["target"], rtol=1e-7)


def test_soft_targets_and_intervals():
    tracts, nation = TARGETS["tract"].copy(), TARGETS[None].copy()
    tracts["standard_error"], tracts["value"] = 5.0, tracts["value"] * 1.1
    ends = {"lower": nation["value"] * [1.03, 0.5], "upper": nation["value"] * [1.1, 2]}
    targets = TARGETS | {"tract": tracts, None: nation.assign(value=np.nan, **ends)}
    assert_allclose(matrix(allocate(targets)), by_calibrate(targets), rtol=1e-5)


def test_an_area_keeps_to_its_part_of_the_sample():
    allowed = AREAS[["side"]].to_numpy() == SAMPLE["side"].to_numpy()
    truth = TRUTH * allowed
    targets = {
        "zone": controls("zone", "size", truth=truth),
        "tract": controls("tract", "income", truth=truth),
    }
    found = matrix(allocate(targets, within="side"))
    assert_allclose(found, by_calibrate(targets, truth, allowed), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"ratio_bounds": (0.01, 50)}])
def test_empty_areas_and_counts_of_zero(options):
    truth = TRUTH.copy()
    truth[1], truth[3, SAMPLE["size"] > 1], truth[:2, SAMPLE["cars"] == 0] = 0, 0, 0
    targets = {
        "zone": controls("zone", "size", truth=truth),
        "tract": controls("tract", "cars", truth=truth),
    }
    a = allocate(targets, **options)
    assert np.array_equal(matrix(a) == 0, truth == 0)
    x, lines = expanded(targets)
    assert_allclose(matrix(a).ravel() @ x, lines["value"], rtol=1e-7)
    assert np.isnan(a.mean("income").to_frame().set_index("zone")["mean"]["e"])
    short = {level: table[table["value"] > 0] for level, table in targets.items()}
    with pytest.raises(ValueError, match='absent="zero"'):
        allocate(short)
    assert_allclose(matrix(allocate(short, absent="zero", **options)), matrix(a), rtol=1e-6)


def test_sizes_come_from_a_column_or_are_left_to_the_weights():
    targets, sizes = {"tract": TARGETS["tract"]}, TRUTH.sum(axis=1)
    found = matrix(allocate(targets, areas=AREAS.assign(homes=sizes), size="homes"))
    assert_allclose(found.sum(axis=1), sizes)
    targets["zone"] = controls("zone", "age")
    x, lines = expanded(targets)
    assert_allclose(matrix(allocate(targets)).ravel() @ x, lines["value"], rtol=1e-7)
    with pytest.raises(ValueError, match="how many households zone 'a'"):
        allocate({"zone": targets["zone"]})


@pytest.mark.parametrize("seed", range(4))
def test_the_nearest_weights_miss_as_little_as_a_linear_program(seed):
    rng = np.random.default_rng(seed)
    truth = rng.poisson(0.03, (6, N)) + np.eye(6, N)
    zones, tracts = (
        controls("zone", "size", "tenure", truth=truth),
        controls("tract", "cars", "sex", truth=truth),
    )
    tracts["value"] = (tracts["value"] + rng.integers(-6, 7, len(tracts))).clip(0)
    targets = {"zone": zones, "tract": tracts}
    a, (x, lines) = allocate(targets, conflicts="nearest"), expanded(targets)
    slack, sizes = np.eye(len(lines)), np.kron(np.eye(6), np.ones(N))
    least = optimize.linprog(
        np.append(np.zeros(6 * N), np.ones(2 * len(lines))),
        A_eq=np.block([[x.T, slack, -slack], [sizes, np.zeros((6, 2 * len(lines)))]]),
        b_eq=np.append(lines["value"], truth.sum(axis=1)),
    ).fun
    misses = matrix(a).ravel() @ x - lines["value"]
    assert_allclose([abs(misses).sum(), abs(a.misses()["miss"]).sum()], least, rtol=1e-3)
    assert_allclose(matrix(a).sum(axis=1), truth.sum(axis=1))
    with pytest.raises(InfeasibleError, match=r"in tract \d") as caught:
        allocate(targets)
    assert len(caught.value.constraints) == len(a.misses()["miss"])


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_a_columns_units_do_not_matter(scale, shift):
    nation = TARGETS[None].copy()
    nation.loc[0, "value"] = scale * nation["value"][0] + shift * TRUTH.sum()
    found = allocate(
        TARGETS | {None: nation}, SAMPLE.assign(income=scale * SAMPLE["income"] + shift)
    )
    assert_allclose(matrix(found), matrix(allocate()), rtol=1e-6)


def test_a_total_near_the_least_that_is_possible_is_no_conflict():
    zones = controls("zone", "income")
    zones["value"] = np.sort(SAMPLE["income"])[:2] @ [0.99, 0.01]
    a = allocate({"zone": zones}, areas=AREAS.assign(homes=1), size="homes")
    assert_allclose(matrix(a) @ SAMPLE["income"], zones["value"], rtol=1e-8)


def test_estimates_by_area():
    a = pickle.loads(pickle.dumps(allocate()))
    weights = matrix(a)[::-1]
    assert_allclose(a.total("cars")["total"], weights @ SAMPLE["cars"])
    assert_allclose(
        a.mean("age")["mean"], weights @ feature("age", None) / (weights @ SAMPLE["size"])
    )
    counts = a.counts("side", level="tract").to_frame().set_index(["tract", "level"])
    assert_allclose(counts["count"][2, "west"], weights[4:].sum(axis=0) @ feature("side", "west"))
    assert_allclose(a.mean(SAMPLE["cars"] > 0)["mean"], 1 - a.counts("cars")["share"][::3])


def test_tables_as_people_save_them():
    zones = TARGETS["zone"].astype({"level": str}).sample(frac=1, random_state=0)
    zones = zones.assign(
        level=" " + zones["level"].str.upper(), variable=zones["variable"].str.title()
    )
    zones = pd.concat([zones, pd.DataFrame([{}])]).rename(columns=str.upper)
    tracts = pl.read_csv(TARGETS["tract"].astype({"tract": float}).to_csv(index=False).encode())
    found = allocate(TARGETS | {"zone": zones, "tract": tracts}, pl.from_pandas(SAMPLE))
    assert_allclose(matrix(found), matrix(allocate()), rtol=1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda z: z.replace({"rent": "let"}), "levels with no row .* 'rent'"),
        (lambda z: pd.concat([z, z[:1].assign(level="Total")]), "the sum of the others"),
        (lambda z: z.replace({"tenure": "tenur"}), "Did you mean 'tenure'"),
        (lambda z: z.replace({"zone": {"a": "g"}}), "zone 'g', which `areas` lacks"),
        (lambda z: pd.concat([z, z[:1]]), "size=1 in zone 'f' more than once"),
        (lambda z: z.assign(value=-z["value"]), "negative count"),
        (
            lambda z: z.assign(value=z["value"].shift()),
            "size=1 in zone 'f' a blank value",
        ),
        (lambda z: z.rename(columns={"value": "count"}), "must be a long table"),
    ],
)
def test_bad_targets_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        allocate({"zone": change(TARGETS["zone"])})


def test_levels_must_be_nested():
    with pytest.raises(ValueError, match="lies in more than one"):
        allocate({"side": controls("side", "cars"), "tract": TARGETS["tract"]})


def test_whole_households_and_their_persons():
    truth = np.random.default_rng(1).poisson(TRUTH)
    targets = {
        "zone": controls("zone", "size", "tenure", truth=truth),
        "tract": controls("tract", "cars", "sex", truth=truth),
    }
    a, (x, lines) = allocate(targets), expanded(targets)
    population = a.synthesize(jax.random.key(0))
    homes = population.to_frame()
    counts = pd.crosstab(homes["zone"], homes["row"]).reindex(
        AREAS["zone"], columns=range(N), fill_value=0
    )
    assert counts.sum(axis=1).tolist() == truth.sum(axis=1).tolist()
    assert_allclose(counts.to_numpy().ravel() @ x, lines["value"])
    assert not population.balance_table()["miss"].any()
    assert homes["tract"].tolist() == AREAS.set_index("zone")["tract"][homes["zone"]].tolist()
    assert homes.equals(a.synthesize(jax.random.key(0)).to_frame())
    assert not homes.equals(a.synthesize(jax.random.key(1)).to_frame())
    # What was no target lies much nearer to the weights than a random sample's would.
    west, weights = feature("side", "west"), matrix(a)
    assert abs((counts.to_numpy() - weights).sum(axis=0) @ west) < 0.5 * (weights.sum() / 4) ** 0.5
    persons = population.persons()
    assert (
        PERSONS["id"].to_numpy()[persons["row"]].tolist()
        == SAMPLE["id"][homes["row"][persons["household"]]].tolist()
    )
    assert (
        persons.groupby("household")["row"].nunique().tolist()
        == SAMPLE["size"][homes["row"]].tolist()
    )


def test_a_region_of_oregon():
    names = "households", "zones", "tracts", "areas"
    homes, zones, tracts, areas = (pd.read_csv(shared.path(f"data/calm_{n}.csv")) for n in names)
    targets = {"zone": zones, "tract": tracts}
    a = maxent.allocate(homes, targets, areas=areas, prior="weight", conflicts="nearest")
    assert abs(a.misses()["miss"]).sum() == pytest.approx(6)  # the least, by a linear program
    drawn = a.synthesize(jax.random.key(0)).to_frame().join(homes, on="row")
    missed = 0
    for level, table in targets.items():
        for variable, own in table.groupby("variable"):
            counts = drawn.groupby([level, variable]).size()
            missed += (
                own.set_index([level, "level"])["value"]
                .rename_axis(counts.index.names)
                .sub(counts, fill_value=0)
                .abs()
                .sum()
            )
    assert missed < 60
    cells = homes[["size", "age", "income", "workers", "building"]].astype(str).sum(axis=1)
    wanted = a.counts(cells, level="tract").to_frame().groupby("level")["count"].sum()
    found = cells[drawn["row"]].value_counts()
    assert wanted.sub(found, fill_value=0).abs().sum() < 0.03 * len(drawn)


def test_a_zero_that_the_upper_bound_rules_out_is_a_conflict():
    truth = TRUTH.copy()
    truth[3, SAMPLE["size"] > 1] = 0
    targets = {
        "zone": controls("zone", "size", truth=truth),
        "tract": controls("tract", "cars", truth=truth),
    }
    a = allocate(targets, ratio_bounds=(0.01, 2), conflicts="nearest")
    most = 2 * truth[3].sum() * np.average(SAMPLE["size"] == 1, weights=SAMPLE["w"])
    assert_allclose(a.weights("c") @ feature("size", 1), most)
    assert set(a.misses()["area"]) == {"c"}
    assert_allclose(
        a.total("cars", level="side")["total"].sum(), matrix(a).sum(axis=0) @ SAMPLE["cars"]
    )


def test_misspelt_levels_are_no_absent_ones():
    zones = TARGETS["zone"].replace({"level": {3: "3+"}})
    with pytest.raises(ValueError, match=r"'3\+'"):
        allocate({"zone": zones}, absent="zero")
    sample = SAMPLE.assign(tenure=SAMPLE["tenure"].mask(SAMPLE["cars"] == 0, "OWN"))
    with pytest.raises(ValueError, match="'OWN' beside 'own'"):
        allocate(sample=sample, absent="zero")
