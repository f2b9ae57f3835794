"""The catalogue, fits, summaries, divergences, conjugate priors, chains and spins."""

import io
import pickle
from inspect import Parameter, Signature

import jax
import numpy as np

import expfam_jax
from expfam_jax import families as F
from tests.laws.call import Call, first_column

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
SPD, LOC = np.array([[2.1, 0.4], [0.4, 1.3]]), np.array([0.3, -1.2])
POINTS, MATRIX = RNG.normal(size=(3, 2)), np.array([[1.7, -0.3], [-0.3, 0.9]])
POSITIVE, SHARES, COUNTS = np.array([0.7, 1.9]), np.array([0.2, 0.7]), np.array([1, 3])
ROWS, WEIGHTS = RNG.normal(size=(12, 2)), RNG.uniform(1, 2, 12)


def less_log(value, a, b):
    return value - np.log(a)


def plus_log(value, a, b):
    return value + np.log(a)


def affine(value, a, b):
    return a * value + b


def scaled(value, a, b):
    return a * value


USUAL = {
    "log_prob": lambda d, x: d.log_prob(x),
    "mean": lambda d: d.mean(),
    "variance": lambda d: d.variance(),
    "entropy": lambda d: d.entropy(),
    "natural": lambda d: d.natural,
}
TAILS = {
    "cdf": lambda d, x: d.cdf(x),
    "survival": lambda d, x: d.survival(x),
    "log_cdf": lambda d, x: d.log_cdf(x),
    "log_survival": lambda d, x: d.log_survival(x),
    "quantile": lambda d, share: d.quantile(share),
}


def member(name, x, /, *, uses=None, options=None, **arguments):
    uses, options = USUAL | (uses or {}), dict(options or {})
    options["in_units"] = {n: fn for n, fn in options.get("in_units", {}).items() if n in uses}

    def make(**given):
        return getattr(F, name)(**given)

    make.__signature__ = Signature([Parameter(n, Parameter.KEYWORD_ONLY) for n in arguments])
    return Call(
        f"families.{name}",
        make,
        {"x": x} | arguments | ({"share": SHARES} if "quantile" in uses else {}),
        of="families.Distribution",
        uses=uses,
        **options,
    )


def located(*, scale):
    """The options of a member that moves and stretches with its points."""
    return {
        "units": lambda given, a, b: {
            "loc": a * given["loc"] + b,
            scale: a * given[scale],
            "x": a * given["x"] + b,
        },
        "in_units": {
            "log_prob": less_log,
            "entropy": plus_log,
            "mean": affine,
            "quantile": affine,
            "variance": lambda value, a, b: a * a * value,
        },
        "exempt": {"units": ("natural",)},
    }


def stretched(**powers):
    """The same, for a member on the positive numbers. Its arguments go as powers of the unit."""
    return located(scale=None) | {
        "units": lambda given, a, b: {n: given[n] * a**p for n, p in (powers | {"x": 1}).items()},
        "shifts": False,
    }


def covariance(name):
    return {f"families.{name}.covariance": lambda d: d.covariance()}


def joined(name, mean, precision):
    cls = getattr(F, name)
    return Call(
        f"families.{name}.join",
        lambda mean, precision: cls.join(mean, precision),
        {"mean": mean, "precision": precision},
        uses={f"families.{name}.split": lambda x: cls.split(x)},
    )


CDF = {"cdf": TAILS["cdf"]}
CATALOGUE = [
    member("Normal", LOC, loc=0.4, scale=1.3, uses=TAILS, options=located(scale="scale")),
    member("Laplace", LOC, loc=0.4, scale=1.3, uses=TAILS, options=located(scale="scale")),
    member("LogNormal", POSITIVE, loc=0.4, scale=0.6, uses=TAILS),
    member("Exponential", POSITIVE, rate=1.3, uses=TAILS, options=stretched(rate=-1)),
    member("Gamma", POSITIVE, concentration=2.3, rate=1.3, uses=TAILS, options=stretched(rate=-1)),
    member("InverseGamma", POSITIVE, concentration=4.3, scale=1.3, options=stretched(scale=1)),
    member("Chi", POSITIVE, df=3.3),
    member("ChiSquare", POSITIVE, df=3.3),
    member("Rayleigh", POSITIVE, scale=1.3, uses=TAILS, options=stretched(scale=1)),
    member(
        "Weibull", POSITIVE, scale=1.3, concentration=1.7, uses=TAILS, options=stretched(scale=1)
    ),
    member("Pareto", POSITIVE, scale=0.3, alpha=3.7, uses=TAILS, options=stretched(scale=1)),
    member(
        "InverseGaussian",
        POSITIVE,
        loc=1.1,
        concentration=2.3,
        uses=CDF,
        options=stretched(loc=1, concentration=1),
    ),
    member(
        "GeneralizedInverseGaussian", POSITIVE, p=0.7, a=1.1, b=2.3, options=stretched(a=-1, b=1)
    ),
    member("Beta", SHARES, alpha=2.3, beta=1.4, uses=CDF),
    member("ContinuousBernoulli", SHARES, probs=0.3, uses=TAILS),
    member("VonMises", LOC, loc=0.4, concentration=2.3),
    member("Bernoulli", np.array([0, 1]), probs=0.3, uses=CDF),
    member("Binomial", COUNTS, total_count=5, logits=0.3, uses=CDF),
    member("Geometric", COUNTS, probs=0.3, uses=CDF),
    member("NegativeBinomial", COUNTS, total_count=2.3, probs=0.4, uses=CDF),
    member("Logarithmic", COUNTS, probs=0.4),
    member("Poisson", COUNTS, rate=2.3, uses=CDF),
    member("ConwayMaxwellPoisson", COUNTS, rate=2.3, decay=1.4),
    member("Categorical", np.array([0, 1]), logits=np.array([0.3, -0.4, 1.1])),
    member("Multinomial", np.array([1, 2, 1]), total_count=4, logits=np.array([0.3, -0.4, 1.1])),
    member("Dirichlet", np.array([0.25, 0.75]), concentration=POSITIVE, options={"fixed": ("x",)}),
    member(
        "MultivariateNormal",
        POINTS,
        loc=LOC,
        covariance_matrix=SPD,
        uses=covariance("MultivariateNormal"),
    ),
    member(
        "MultivariateNormalDiag",
        POINTS,
        loc=LOC,
        scale_diag=POSITIVE,
        uses=covariance("MultivariateNormalDiag"),
    ),
    member(
        "MultivariateNormalIsotropic",
        POINTS,
        loc=LOC,
        scale=1.3,
        uses=covariance("MultivariateNormalIsotropic"),
    ),
    member("Wishart", MATRIX, concentration=4.3, scale_matrix=SPD),
    member("InverseWishart", MATRIX, concentration=7.3, scale_matrix=SPD),
    member("NormalGamma", POSITIVE, loc=0.4, precision_scale=1.3, concentration=3.1, rate=0.9),
    member(
        "NormalWishart",
        np.vstack([POSITIVE, MATRIX]),
        loc=LOC,
        precision_scale=1.3,
        concentration=6.1,
        scale_matrix=SPD,
        options={"fixed": ("x",)},
    ),
    joined("NormalGamma", LOC, POSITIVE),
    joined("NormalWishart", LOC, SPD),
    Call(
        "families.VonMisesFisher",
        lambda v, concentration: F.VonMisesFisher(v / (v @ v) ** 0.5, concentration),
        {"v": np.array([0.3, -1.1, 0.6]), "concentration": 2.3, "x": np.array([0, 1, 0])},
        of="families.Distribution",
        uses=USUAL,
    ),
    Call(
        "families.Normal in a batch",
        lambda loc, scale: F.Normal(loc, scale),
        {"loc": LOC, "scale": POSITIVE},
        of="families.Distribution",
        uses={
            "__getitem__": lambda d: d[1].mean(),
            "__iter__": lambda d: [each.std() for each in d],
            "std": lambda d: d.std(),
            "mode": lambda d: d.mode(),
            "sample": lambda d: d.sample(KEY, 2),
            "estimate_entropy": lambda d: d.estimate_entropy(KEY, num_samples=10),
        },
        draws=("sample", "estimate_entropy"),
    ),
    Call(
        "families.Product",
        lambda loc, rate: F.Product(F.Normal(loc, 1.3), F.Exponential(rate)),
        {"loc": 0.4, "rate": 1.3, "x": abs(POINTS)},
        of="families.Distribution",
        uses={
            "log_prob": USUAL["log_prob"],
            "families.Product.split": lambda d, x: [
                m.log_prob(part) for m, part in zip(d.members, d.split(x), strict=True)
            ],
        },
        units=first_column("loc", "x"),
        scales=False,
    ),
]

WEIGHTED = {"rows": ("x", "w"), "weights": "w", "repeats": True}
SAMPLE = {"x": ROWS[:, 0], "w": WEIGHTS, "new": LOC}
CONSTANT = ({"x": np.ones(12)}, {"w": np.eye(12)[0]}, {"x": 1e30 * ROWS[:, 0]})


def fitted(cls, x, **options):
    return Call(
        f"families.Distribution.fit {cls.__name__}",
        lambda x, w: cls.fit(x, w),
        {"x": x, "w": WEIGHTS, "new": x[:3].copy()},
        of="families.Distribution",
        uses={"log_prob": lambda d, new: d.log_prob(new), "entropy": USUAL["entropy"]},
        units=first_column("x", "new"),
        in_units={"log_prob": less_log, "entropy": plus_log},
        rescales=True,
        **WEIGHTED,
        **options,
    )


FITS = [
    fitted(F.MultivariateNormal, ROWS, columns=("x", "new")),
    fitted(F.MultivariateNormalDiag, ROWS, columns=("x", "new")),
    fitted(F.Gamma, np.exp(ROWS[:, 0]), shifts=False),
    Call(
        "families.Distribution.fit_with_errors",
        lambda x, w: F.Normal.fit_with_errors(x, w),
        SAMPLE,
        of="families.FitResult",
        uses={
            "member": lambda fit, new: fit.member.log_prob(new),
            "standard_errors": lambda fit: fit.standard_errors,
            "count": lambda fit: fit.count,
        },
        units=first_column("x", "new"),
        in_units={"member": less_log, "standard_errors": scaled},
        hard=CONSTANT,
        **WEIGHTED,
    ),
    Call(
        "families.Distribution.summarize",
        lambda x, w: F.Normal.summarize(x, w),
        SAMPLE,
        of="families.Summary",
        uses={
            "count": lambda s: s.count,
            "fit": lambda s, new: s.fit().log_prob(new),
            "merge": lambda s, new: s.merge(F.Normal.summarize(new)).fit().log_prob(new),
            "fit_with_errors": lambda s: s.fit_with_errors().standard_errors,
        },
        units=first_column("x", "new"),
        in_units={"fit": less_log, "merge": less_log, "fit_with_errors": scaled},
        **WEIGHTED,
    ),
    Call(
        "families.Distribution.family",
        lambda loc: F.Laplace(loc, 1.0).family,
        SAMPLE | {"loc": 0.4},
        uses={"families.Family.fit": lambda f, x, new: f.fit(x).log_prob(new)},
        units=first_column("loc", "x", "new"),
        in_units={"families.Family.fit": less_log},
    ),
]


def divergences(name, make, inputs, **options):
    return Call(
        f"families.{name} in pairs",
        make,
        inputs | {"order": 0.7},
        uses={
            "families.kl": lambda pair: F.kl(*pair),
            "families.jeffreys": lambda pair: F.jeffreys(*pair),
            "families.renyi": lambda pair, order: F.renyi(*pair, order),
            "families.bhattacharyya": lambda pair: F.bhattacharyya(*pair),
            "families.hellinger": lambda pair: F.hellinger(*pair),
        },
        **options,
    )


DIVERGENCES = [
    divergences(
        "Normal",
        lambda loc, scale: tuple(F.Normal(loc[i], scale[i]) for i in range(2)),
        {"loc": LOC, "scale": POSITIVE},
        units=lambda given, a, b: {"loc": a * given["loc"] + b, "scale": a * given["scale"]},
    ),
    divergences(
        "Gamma",
        lambda shape, rate: tuple(F.Gamma(shape[i], rate[i]) for i in range(2)),
        {"shape": np.array([2.3, 1.4]), "rate": POSITIVE},
        units=lambda given, a, b: {"rate": given["rate"] / a},
        shifts=False,
    ),
]

CONJUGATE = {
    "posterior": lambda model, x, w: model.posterior(x, w).entropy(),
    "update": lambda model, x, w, new: model.update(x, w).log_predictive(new),
    "log_marginal_likelihood": lambda model, x, w: model.log_marginal_likelihood(x, w),
    "log_predictive": lambda model, new: model.log_predictive(new),
    "expected_log_likelihood": lambda model, new: model.expected_log_likelihood(new),
}
PRIORS = [
    Call(
        "families.Conjugate with a known scale",
        lambda loc, spread, scale: F.Conjugate(F.Normal, F.Normal(loc, spread), scale=scale),
        SAMPLE | {"loc": 0.4, "spread": 2.1, "scale": 1.3},
        of="families.Conjugate",
        uses=CONJUGATE,
        units=first_column("loc", "x", "new"),
        scales=False,
        **WEIGHTED,
    ),
    Call(
        "families.Conjugate of vectors",
        lambda loc, matrix: F.Conjugate(
            F.MultivariateNormal, F.NormalWishart(loc, 1.3, 4.1, matrix)
        ),
        {"loc": LOC, "matrix": SPD, "x": ROWS, "w": WEIGHTS, "new": POINTS},
        of="families.Conjugate",
        uses={name: CONJUGATE[name] for name in ("update", "log_marginal_likelihood")},
        units=lambda given, a, b: {name: given[name] + b for name in ("loc", "x", "new")},
        scales=False,
        columns=("x", "new"),
        **WEIGHTED,
    ),
    Call(
        "families.Conjugate with responsibilities",
        lambda loc, matrix: F.Conjugate(
            F.MultivariateNormal, F.MultivariateNormal(loc, SPD), covariance_matrix=matrix
        ),
        {"loc": LOC, "matrix": MATRIX, "x": ROWS, "r": np.exp(ROWS[::-1]), "new": POINTS},
        of="families.Conjugate",
        uses={"update": lambda m, x, r, new: m.update(x, r).expected_log_likelihood(new[:, None])},
        units=lambda given, a, b: {name: given[name] + b for name in ("loc", "x", "new")},
        scales=False,
        rows=("x", "r"),
    ),
    Call(
        "families.Conjugate of counts",
        lambda shape, rate: F.Conjugate(F.Poisson, F.Gamma(shape, rate)),
        {"shape": 2.3, "rate": 1.1, "x": RNG.poisson(3, 12), "w": WEIGHTS, "new": COUNTS},
        of="families.Conjugate",
        uses=CONJUGATE,
        **WEIGHTED,
    ),
    Call(
        "families.ConjugatePrior",
        lambda mean, count: F.ConjugatePrior(F.Poisson, mean=mean, count=count),
        {"mean": 2.3, "count": 3.1, "x": RNG.poisson(3, 12), "w": WEIGHTS},
        of="families.ConjugatePrior",
        uses={
            "mode": lambda prior: prior.mode().rate,
            "update": lambda prior, x, w: prior.update(x, w).mean,
            "laplace_log_evidence": lambda prior, x, w: prior.laplace_log_evidence(x, w),
        },
        **WEIGHTED,
    ),
]


def spins(name, fields, couplings, x, **more):
    cls = getattr(F, name)
    return [
        Call(
            f"families.{name}",
            lambda fields, strength: cls(fields, strength * couplings),
            {"fields": fields, "strength": 0.4, "x": x[:2]},
            of=f"families.{name}",
            uses={
                "families.Distribution.log_prob": USUAL["log_prob"],
                "log_partition": lambda d: d.log_partition(),
                "marginals": lambda d: d.marginals(),
                "estimate_log_partition": lambda d: d.estimate_log_partition(
                    KEY, chains=32, steps=5
                ),
                "gibbs": lambda d: d.gibbs(KEY, 8, chains=4, burn_in=2, throw=False).draws,
                **more,
            },
            draws=("estimate_log_partition", "gibbs"),
        ),
        Call(
            f"families.{name}.fit",
            lambda x, w: cls.fit(x, w),
            {"x": x, "w": RNG.uniform(1, 2, len(x)), "new": x[:4].copy()},
            uses={"families.Distribution.log_prob": lambda d, new: d.log_prob(new)},
            columns=("x", "new"),
            rescales=True,
            tolerance=1e-8,
            **WEIGHTED,
        ),
    ]


PAIRS = np.tile([[0, 0], [0, 1], [1, 0], [1, 1], [0, 1]], (2, 1))
STRUCTURED = [
    Call(
        "families.Chain",
        lambda unary, pairwise: F.Chain(unary, pairwise),
        {"unary": POINTS, "pairwise": ROWS[:2], "x": np.array([0, 1, 1])},
        of="families.Chain",
        uses={
            "families.Distribution.log_prob": USUAL["log_prob"],
            "families.Distribution.entropy": USUAL["entropy"],
            "log_partition": lambda d: d.log_partition(),
            "marginals": lambda d: d.marginals(),
            "pair_marginals": lambda d: d.pair_marginals(),
        },
    ),
    *spins("Ising", LOC, 1 - np.eye(2), 2 * PAIRS - 1, correlations=lambda d: d.correlations()),
    *spins("Potts", POINTS[:2], np.multiply.outer(1 - np.eye(2), np.eye(2)), PAIRS),
]

STORED = Call(
    "load",
    lambda loc: expfam_jax.load(io.BytesIO(pickle.dumps(F.Normal(loc, 1.3)))),
    {"loc": 0.4, "x": LOC},
    uses={"families.Distribution.log_prob": USUAL["log_prob"]},
    covers=("restore",),
    traced=False,
    units=first_column("loc", "x"),
    scales=False,
)

CALLS = [STORED, *CATALOGUE, *FITS, *DIVERGENCES, *PRIORS, *STRUCTURED]
