"""Families that users build, truncation and censoring, products, NumPyro and the optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro import distributions

from expfam_jax import families as F
from expfam_jax import interop, optimize
from tests.laws.call import Call, first_column

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
MEMBER = "families.Distribution"
POSITIVE, WEIGHTS = RNG.gamma(3.0, 0.5, 12), RNG.uniform(1, 2, 12)
ROWS = {"rows": ("x", "w"), "weights": "w", "repeats": True, "rescales": True}


def moved(value, a, b):
    return a * value + b


def scaled(value, a, b):
    return a * value


def per_unit(value, a, b):
    return value - np.log(a)


def in_units(points, scales=()):
    return lambda inputs, a, b: (
        {name: a * inputs[name] + b for name in points} | {s: a * inputs[s] for s in scales}
    )


# At the top level, so that they can be pickled.
def log_partition(eta):
    return -jnp.log(-2 * eta[0])


def square(x):
    return x**2


def log(x):
    return jnp.log(x)


def powers(x):
    return jnp.stack([x, x**2])


def sampler(key, eta):
    return jnp.sqrt(jax.random.exponential(key, dtype=eta.dtype) / -eta[0])


def rayleigh():
    functions = {"log_partition": log_partition, "statistic": square, "log_base": log}
    return F.Family(**functions, init=[-1.0], sampler=sampler)


def on_a_support(name, make, x, **options):
    return Call(
        name,
        make,
        {"support": options.pop("support"), "eta": np.array([0.7, -0.4]), "x": x},
        of="families.Family",
        uses={
            "log_partition": lambda family, eta: family.log_partition(eta),
            f"{MEMBER}.log_prob": lambda family, eta, x: family.from_natural(eta).log_prob(x),
            f"{MEMBER}.variance": lambda family, eta: family.from_natural(eta).variance(),
        },
        traced=False,
        fixed=("support",),
        **options,
    )


def product(name, combine):
    def make(loc, scale):
        return combine(F.Normal(loc[0], scale[0]), F.Normal(loc[1], scale[1]))

    return Call(
        f"families.{name}",
        make,
        {"loc": np.array([0.5, -1.0]), "scale": np.array([1.0, 2.0]), "x": np.array([0.25, 1.5])},
        uses={f"{MEMBER}.log_prob": lambda r, x: r[0].log_prob(x), "constant": lambda r: r[1]},
        units=in_units(["loc", "x"], ["scale"]),
        in_units={
            f"{MEMBER}.log_prob": per_unit,
            "constant": lambda value, a, b: value + CONSTANTS[name] * np.log(a),
        },
        hard=({"scale": np.array([2.0, 1.0])},),
    )


CONSTANTS = {"multiply": -1, "divide": 1, "power": 0.5}


def step_of(build):
    """A gradient of NaN gives an update of NaN, as optax expects, so only the use takes it."""
    return {
        "make": lambda eta: (build(1.0).init(eta), jnp.array(eta)),
        "inputs": {"eta": np.array([2.0, -1.5]), "gradient": np.array([0.3, -0.2]), "rate": 10.0},
        "uses": {"update": lambda r, gradient, rate: build(rate).update(gradient, *r)[0]},
    }


def clipped_descent(rate):
    return optax.chain(optax.scale(-rate), optimize.keep_in_domain(GAMMA))


def newton_step(state, x, target):
    def loss(x):
        return jnp.sum(jnp.exp(x) - target * x)

    value, gradient = jax.value_and_grad(loss)(jnp.asarray(x))
    return optimize.newton().update(gradient, state, jnp.asarray(x), value=value, value_fn=loss)[0]


GAMMA = F.Gamma(1.0, 1.0).family

CALLS = [
    Call(
        "families.truncate",
        lambda loc, scale, lower, upper: F.truncate(F.Normal(loc, scale), lower, upper),
        {
            "loc": np.array([0.5, 30.0]),
            "scale": 1.5,
            "lower": -0.25,
            "upper": 2.0,
            "x": np.array([0.3, 1.9]),
            "p": 0.3,
        },
        of=MEMBER,
        uses={
            "mean": lambda d: d.mean(),
            "log_prob": lambda d, x: d.log_prob(x),
            "cdf": lambda d, x: d.cdf(x),
            "quantile": lambda d, p: d.quantile(p),
        },
        units=in_units(["loc", "lower", "upper", "x"], ["scale"]),
        in_units={"mean": moved, "quantile": moved, "log_prob": per_unit},
    ),
    Call(
        "families.Family.fit truncated",
        lambda x, w, lower: F.truncate(F.Normal(lower, 1.0), lower).family.fit(x, w).base,
        {"x": POSITIVE, "w": WEIGHTS, "lower": 0.125},
        of=MEMBER,
        uses={"mean": lambda d: d.mean(), "std": lambda d: d.std()},
        units=in_units(["x", "lower"]),
        in_units={"mean": moved, "std": scaled},
        **ROWS,
    ),
    Call(
        "families.Distribution.fit censored",
        lambda x, w, right: F.Normal.fit(x, w, right_censored=right),
        {"x": POSITIVE, "w": WEIGHTS, "right": np.arange(12) % 3 == 0},
        of=MEMBER,
        uses={"mean": lambda d: d.mean(), "std": lambda d: d.std()},
        units=first_column("x"),
        in_units={"mean": moved, "std": scaled},
        **ROWS | {"rows": ("x", "w", "right")},
    ),
    Call(
        "families.Distribution.fit_with_errors of a censored Weibull",
        lambda x, w, right: F.Weibull.fit_with_errors(x, w, right_censored=right),
        {"x": POSITIVE, "w": WEIGHTS, "right": np.arange(12) % 3 == 0},
        of="families.FitResult",
        uses={
            "member": lambda fit: (fit.member.scale, fit.standard_errors["scale"]),
            "standard_errors": lambda fit: fit.standard_errors["concentration"],
        },
        units=first_column("x"),
        shifts=False,
        in_units={"member": scaled},
        hard=({"x": np.ones(12)}, {"right": np.ones(12, bool)}),
        **ROWS | {"rows": ("x", "w", "right"), "rescales": False},
    ),
    Call(
        "families.Family",
        rayleigh,
        {"eta": np.array([[-0.7], [-2.0]]), "mu": np.array([1.3]), "x": POSITIVE[:3]},
        of="families.Family",
        uses={
            "log_partition": lambda family, eta: family.log_partition(eta),
            "mean_parameters": lambda family, eta: family.mean_parameters(eta),
            "fisher": lambda family, eta: family.fisher(eta),
            "from_natural": lambda family, eta: family.from_natural(eta).log_prob(1.5),
            "natural_parameters": lambda family, mu: family.natural_parameters(mu),
            "statistic": lambda family, x: family.statistic(x),
            "log_base": lambda family, x: family.log_base(x),
        },
    ),
    Call(
        "families.Family.fit_with_errors",
        lambda x, w: rayleigh().fit_with_errors(x, w),
        {"x": POSITIVE, "w": WEIGHTS},
        uses={"estimate": lambda r: r.member.natural, "errors": lambda r: r.standard_errors},
        units=first_column("x"),
        shifts=False,
        in_units=dict.fromkeys(["estimate", "errors"], lambda value, a, b: value / a**2),
        hard=({"x": 1e-30 * POSITIVE},),
        **ROWS | {"rescales": False},
    ),
    Call(
        "families.Family.summarize",
        lambda x, w: F.Weibull(1.0, 1.5).family.summarize(x, w),
        {"x": POSITIVE, "w": WEIGHTS},
        uses={"families.Summary.fit": lambda summary: summary.fit().scale},
        units=first_column("x"),
        shifts=False,
        in_units={"families.Summary.fit": scaled},
        **ROWS,
    ),
    on_a_support(
        "families.on_points",
        lambda support: F.on_points(powers, support),
        np.array([0, 3]),
        support=np.array([0.0, 0.5, 1.0, 3.0]),
    ),
    on_a_support(
        "families.on_interval",
        lambda support: F.on_interval(powers, support, nodes=256),
        np.array([0.3, 1.2]),
        support=np.array([-1.0, 2.0]),
    ),
    Call(
        "families.Product",
        lambda loc, rate: F.Product(F.Normal(loc, 2.0), F.Exponential(rate)),
        {"loc": 0.5, "rate": 1.5, "x": POSITIVE[:6].reshape(3, 2)},
        uses={
            f"{MEMBER}.log_prob": lambda d, x: d.log_prob(x),
            f"{MEMBER}.entropy": lambda d: d.entropy(),
            "families.Product.split": lambda d, x: d.split(x)[1],
        },
        units=lambda inputs, a, b: first_column("x")(inputs, a, b) | {"loc": inputs["loc"] + b},
        scales=False,
    ),
    product("multiply", F.multiply),
    product("divide", F.divide),
    product("power", lambda p, _: F.power(p, 0.5)),
    Call(
        "families.check_moments",
        lambda rate: F.check_moments(F.Exponential(rate), KEY, 20_000),
        {"rate": 1.5},
        uses={"moments": lambda report: report.autodiff, "draws": lambda report: report.z},
        draws=("draws",),
        exempt={"derivatives": ("*",)},
    ),
    Call(
        "interop.to_numpyro",
        lambda loc, scale: interop.to_numpyro(F.Normal(loc, scale)),
        {"loc": np.array([0.5, -1.0]), "scale": 1.5, "x": np.array([0.3, 1.9])},
        uses={
            "log_prob": lambda d, x: d.log_prob(x),
            "cdf": lambda d, x: d.cdf(x),
            "mean": lambda d: d.mean,
        },
        units=in_units(["loc", "x"], ["scale"]),
        in_units={"log_prob": per_unit, "mean": moved},
    ),
    Call(
        "interop.from_numpyro",
        lambda a, rate: interop.from_numpyro(distributions.Gamma(a, rate, validate_args=False)),
        {"a": np.array([0.5, 3.0]), "rate": 1.5, "x": np.array([0.3, 1.9])},
        uses={f"{MEMBER}.log_prob": lambda d, x: d.log_prob(x)},
    ),
    Call("optimize.natural_gradient", **step_of(lambda r: optimize.natural_gradient(GAMMA, r))),
    Call("optimize.keep_in_domain", **step_of(clipped_descent)),
    Call(
        "optimize.newton",
        lambda: optimize.newton().init(jnp.zeros(2)),
        {"x": np.array([0.3, -0.2]), "target": np.array([1.5, 0.7])},
        uses={"update": newton_step},
        # Its line search is a loop, and its state has the precision of the parameters.
        exempt={"derivatives": ("*",), "storage": ("*",)},
    ),
]
