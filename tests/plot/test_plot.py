"""What is drawn is read back from the axes."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from expfam_jax import families, maxent, plot

RNG = np.random.default_rng(0)
TABLE = {"x": RNG.normal(size=300), "pay $": RNG.normal(size=300), "arm": np.arange(300) % 3}


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()


def drawn(ax):
    return {line.get_label(): line.get_xdata() for line in ax.lines}


def test_love_shows_standardised_misses_worst_first(ax):
    c = maxent.calibrate(TABLE, {"x": 0.1, "pay $": maxent.Interval(0.5)})
    lines = drawn(plot.love(c, ax=ax))
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"pay \$", "x"]
    expected = [(TABLE[n].mean() - t) / TABLE[n].std() for n, t in [("pay $", 0.5), ("x", 0.1)]]
    np.testing.assert_allclose(lines["before"], expected)
    np.testing.assert_allclose(lines["after"], 0, atol=1e-8)


def test_each_arm_is_drawn(ax):
    b = maxent.balance(TABLE, treatment="arm", covariates=["x"], treated=1)
    assert {"before, arm 0", "after, arm 2"} <= set(drawn(plot.love(b, ax=ax)))
    ax.clear()
    histograms = [patch.get_data() for patch in plot.weights(b, ax=ax).patches]
    assert [h.values.sum() for h in histograms] == [100] * 3
    counts, edges, _ = histograms[1]  # the treated all have the mean weight
    assert edges[counts.argmax()] <= 1 <= edges[counts.argmax() + 1]


def test_zero_weights_are_counted_in_the_legend(ax):
    plot.weights(maxent.calibrate(TABLE, {"arm": {0: 0, 1: 0.5, 2: 0.5}}), ax=ax)
    assert ax.get_legend().get_texts()[0].get_text() == "effective size 200 of 300, 100 zeros"


def test_a_density_lies_over_its_data(ax):
    x = TABLE["x"]
    gaussian = maxent.density(
        [lambda x: x, lambda x: x**2], maxent.Sample(x), support=(-np.inf, np.inf)
    )
    grid, curve = plot.density(gaussian, x, ax=ax).lines[0].get_data()
    np.testing.assert_allclose(curve, stats.norm(x.mean(), x.std()).pdf(grid), rtol=1e-6)
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)
    with pytest.raises(ValueError, match="`data` must have shape"):
        plot.density(gaussian, np.ones((3, 2)), ax=ax)


def test_heavy_tails_leave_the_peak_in_sight(ax):
    cauchy = maxent.density(lambda x: np.log1p(x * x), [np.log(4)], support=(-np.inf, np.inf))
    plot.density(cauchy, [-1, 0, 1, 500], ax=ax)
    assert ax.lines[0].get_ydata().max() == pytest.approx(1 / np.pi, rel=1e-2)
    assert "1 beyond the axis" in ax.get_legend().get_texts()[0].get_text()


def test_a_wrong_sampler_shows_in_the_moment_check(ax):
    off = families.Family(
        log_partition=lambda eta: eta[0] ** 2 / 2,
        statistic=lambda x: x[None],
        init=[0.0],
        sampler=lambda key, eta: eta[0] + 0.1 + jax.random.normal(key),
    )
    report = families.check_moments(off.from_natural([0.0]), jax.random.key(0))
    lines = drawn(plot.moment_check(report, ax=ax))
    assert lines["disagrees"][0] == pytest.approx(0.1 * 100_000**0.5, abs=4)
    assert len(lines["disagrees"]) + len(lines.get("agrees", [])) == 2


def test_the_wrong_kind_of_result_is_refused():
    with pytest.raises(TypeError, match="Calibration or a Balance"):
        plot.love(np.ones(3))


def test_love_names_each_group():
    table = {"x": [0, 1, 0, 1], "wave": list("aabb")}
    c = maxent.calibrate(table, {"a": {"x": 0.6}, "b": {"x": 0.9}}, by="wave")
    labels = plot.love(c, ax=Figure().subplots()).get_yticklabels()
    assert [label.get_text() for label in labels] == ["b: x", "a: x"]


def test_misses_shows_the_worst_term_first(ax):
    zones = {
        "zone": [0, 0, 0, 0],
        "variable": ["arm"] * 4,
        "level": ["0", "1", "2", "$3"],
        "value": [1, 2, 3, 6],
    }
    a = maxent.allocate(TABLE, {"zone": zones}, conflicts="nearest")
    plot.misses(a, ax=ax)
    assert ax.get_yticklabels()[0].get_text() == r"zone: arm=\$3 (1 of 1)"
    np.testing.assert_allclose(ax.lines[1].get_xdata(), [-6])
