"""`solve`, densities, networks and plots. Surveys and balancing are in `surveys.py`."""

import jax
import numpy as np
from matplotlib.figure import Figure

from expfam_jax import families, maxent, plot
from tests.laws.call import Call, first_column

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
ROWS = {"x": RNG.normal(size=(24, 2)), "w": RNG.uniform(1, 2, 24)}
OTHER = RNG.normal(0.2, 1, (9, 2))
MEANS = np.array([0.3, -0.2])


def scaled(*names):
    """`units` for widths, which take no shift."""
    return lambda inputs, a, b: first_column(*names)(inputs, a, 0)


def both(*changes):
    return lambda inputs, a, b: {k: v for f in changes for k, v in f(inputs, a, b).items()}


def solution(name, make, inputs, units, **options):
    return Call(
        name,
        make,
        ROWS | inputs,
        of="maxent.Solution",
        uses={
            "weights": lambda s: s.weights,
            "log_weights": lambda s: np.e**s.log_weights,
            "multipliers": lambda s: s.multipliers,
            "log_partition": lambda s: s.log_partition,
            "entropy": lambda s: s.entropy,
            "kl": lambda s: s.kl,
        },
        tolerance=1e-8,
        units=units,
        in_units={"multipliers": lambda value, a, b: value / [a, 1]},
        rows=("x", "w"),
        per_row=("weights", "log_weights"),
        weights="w",
        repeats=True,
        rescales=True,
        exempt={"units": ("log_partition",), "repeats": ("entropy",)},
        **options,
    )


def sharpened(weights, x):
    xp = jax.numpy if any(isinstance(a, jax.Array) for a in (weights, x)) else np
    with np.errstate(divide="ignore"):
        return xp.log(weights) - 9 * (xp.asarray(x)[:, 1] - 1) ** 2


def density(name, make, inputs, uses, **options):
    return Call(
        name, make, inputs, uses, "maxent.Density", traced=False, pytree=False, tolerance=1e-7,
        **options,
    )  # fmt: skip


def nodes(degrees):
    labels = getattr(degrees, "index", np.arange(len(degrees)))
    return np.ix_(labels, labels)


def network(name, make, inputs, **options):
    graph = 1 - np.eye(6)
    return Call(
        f"maxent.network {name}",
        make,
        inputs | {"graph": graph * (np.add.outer(range(6), range(6)) % 2)},
        of="maxent.Network",
        uses={
            "probability": lambda m, degrees: m.probability(*nodes(degrees)).sum(axis=1),
            "mean": lambda m, degrees: m.mean(*nodes(degrees)).sum(axis=1),
            "entropy": lambda m: m.entropy(),
            "kl": lambda m: m.kl(make(**{n: np.full(6, 2.5) for n in inputs})),
            "log_prob": lambda m, graph: m.log_prob(graph),
            "sample": lambda m: m.sample(KEY).toarray(),
        },
        tolerance=1e-8,
        traced=False,
        pytree=False,
        rows=tuple(inputs),
        per_row=("probability", "mean"),
        exempt={
            "rows": ("log_prob", "sample"),
            "units": ("probability", "kl", "log_prob", "sample"),
        },
        **options,
    )


def drawn(name, draw, make, inputs, **options):
    """A plot of a result gives the coordinates of its lines and bars."""

    def coordinates(result):
        ax = draw(result, ax=Figure().subplots())
        return [line.get_xydata() for line in ax.lines], [p.get_data()[:2] for p in ax.patches]

    return Call(name, make, inputs, {name: coordinates}, traced=False, pytree=False, **options)


def calibrated(x, w, means):
    return maxent.calibrate(x, means, prior=w)


POINTS = {"x": RNG.normal(size=30), "w": RNG.uniform(1, 2, 30), "at": np.array([-0.5, 0.2, 1.0])}
DEGREES = np.array([1.5, 2.0, 2.0, 3.5, 2.5, 1.0])
WEIGHTED = {"rows": ("x", "w"), "weights": "w", "rescales": True}

CALLS = [
    solution(
        "maxent.solve",
        lambda x, w, means: maxent.solve(x, means, prior=w),
        {"means": MEANS},
        lambda inputs, a, b: first_column("x")(inputs, a, b) | {"means": MEANS * [a, 1] + [b, 0]},
        hard=({"means": np.array([9.0, 0.0])}, {"x": np.ones((24, 2))}, {"w": np.eye(24)[0]}),
    ),
    solution(
        "maxent.solve with a log prior",
        lambda x, w, means: maxent.solve(x, means, log_prior=sharpened(w, x)),
        {"means": MEANS},
        lambda inputs, a, b: first_column("x")(inputs, a, b) | {"means": MEANS * [a, 1] + [b, 0]},
        hard=({"means": np.array([9.0, 0.0])}, {"w": np.eye(24)[0]}),
    ),
    solution(
        "maxent.solve to a sample, within bounds",
        lambda x, w, other, v, limits: maxent.solve(
            x, maxent.Sample(other, weights=v), prior=w, ratio_bounds=limits
        ),
        {"other": OTHER, "v": RNG.uniform(1, 2, 9), "limits": np.array([0.5, 1.9])},
        first_column("x", "other"),
        covers=("maxent.Sample",),
        columns=("x", "other"),
        hard=({"limits": np.array([0.999, 1.001])},),
    ),
    solution(
        "maxent.solve with intervals",
        lambda x, w, mean, room, most: maxent.solve(
            x, [maxent.Within(mean, room), maxent.Interval(upper=most)], prior=w
        ),
        {"mean": 0.4, "room": 0.1, "most": -0.2},
        both(first_column("x", "mean"), scaled("room")),
        covers=("maxent.Interval", "maxent.Within"),
        hard=({"mean": 9.0},),
    ),
    solution(
        "maxent.solve softly",
        lambda x, w, mean, error: maxent.solve(x, [maxent.Soft(mean, error), -0.2], prior=w),
        {"mean": 0.4, "error": 0.5},
        both(first_column("x", "mean"), scaled("error")),
        covers=("maxent.Soft",),
        hard=({"mean": 1e4, "error": 1e-4},),
    ),
    Call(
        "maxent.family",
        lambda x, w, eta: maxent.family(x, prior=w).from_natural(eta),
        ROWS | {"eta": MEANS},
        of="families.Distribution",
        uses={
            "log_prob": lambda d: d.log_prob(np.arange(24)),
            "entropy": lambda d: d.entropy(),
            "sample": lambda d: d.sample(KEY, (5,)),
        },
        draws=("sample",),
        units=lambda inputs, a, b: first_column("x")(inputs, a, b) | {"eta": MEANS / [a, 1]},
        per_row=("log_prob",),
        **WEIGHTED,
    ),
    density(
        "maxent.density",
        lambda x, w: maxent.density(2, maxent.Sample(x, weights=w), support=(-np.inf, np.inf)),
        POINTS,
        {
            "log_prob": lambda d, at: d.log_prob(at),
            "cdf": lambda d, at: d.cdf(at),
            "quantile": lambda d: d.quantile([0.1, 0.7]),
            "entropy": lambda d: d.entropy(),
            "sample": lambda d: d.sample(KEY, 3),
        },
        draws=("sample",),
        units=first_column("x", "at"),
        in_units={
            "log_prob": lambda value, a, b: value - np.log(a),
            "quantile": lambda value, a, b: a * value + b,
            "entropy": lambda value, a, b: value + np.log(a),
        },
        repeats=True,
        **WEIGHTED,
    ),
    density(
        "maxent.density from a mean",
        lambda mean, support: maxent.density(1, mean, support=support),
        {"mean": 0.7, "support": np.array([-1.0, 2.0]), "at": POINTS["at"]},
        {"cdf": lambda d, at: d.cdf(at)},
        units=first_column("mean", "support", "at"),
    ),
    density(
        "maxent.density in a box",
        lambda x, box: maxent.density(2, maxent.Sample(x), support=box.T),
        {"x": ROWS["x"], "box": np.array([[-4.0, -4.0], [4.0, 4.0]]), "at": OTHER[:3]},
        {"log_prob": lambda d, at: d.log_prob(at)},
        units=first_column("x", "box", "at"),
        in_units={"log_prob": lambda value, a, b: value - np.log(a)},
        rows=("x",),
        columns=("x", "at"),
    ),
    network("undirected", lambda degrees: maxent.network(degrees), {"degrees": DEGREES}),
    network(
        "directed",
        lambda degrees, into: maxent.network(degrees, in_degrees=into, edges="integer"),
        {"degrees": DEGREES, "into": DEGREES[::-1].copy()},
    ),
    network(
        "real",
        lambda degrees: maxent.network(degrees, edges="real"),
        {"degrees": DEGREES},
        units=first_column("degrees"),
        shifts=False,
        in_units={
            "mean": lambda value, a, b: a * value,
            "entropy": lambda value, a, b: value + 15 * np.log(a),
        },
    ),
    drawn(
        "plot.love",
        plot.love,
        calibrated,
        ROWS | {"means": MEANS},
        units=lambda inputs, a, b: (
            first_column("x")(inputs, a, b) | {"means": MEANS * [a, 1] + [b, 0]}
        ),
        **WEIGHTED,
    ),
    drawn("plot.weights", plot.weights, calibrated, ROWS | {"means": MEANS}, **WEIGHTED),
    drawn(
        "plot.density",
        lambda d, ax: plot.density(d, POINTS["x"], ax=ax),
        lambda means: maxent.density(2, means, support=(-5, 5)),
        {"means": np.array([0.1, 1.0])},
    ),
    drawn(
        "plot.moment_check",
        plot.moment_check,
        lambda rate: families.check_moments(families.Exponential(rate), KEY),
        {"rate": 2.0},
    ),
]
