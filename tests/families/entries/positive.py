import functools

import mpmath as mp
import numpy as np
from scipy import special, stats

from tests.families.registry import Entry, log_uniform, nudge


def spread(**ranges):
    return lambda rng, n: {name: log_uniform(rng, *ends, n) for name, ends in ranges.items()}


def hard_log_normal(rng, n):
    scale = log_uniform(rng, 1e-4, 5, n)
    return {"loc": rng.uniform(-1, 1, n) * np.minimum(25, 1e3 * scale), "scale": scale}


def near_log_normal(rng, arguments):
    loc, scale = arguments["loc"], arguments["scale"]
    return {"loc": loc + scale * nudge(rng, loc), "scale": scale * np.exp(nudge(rng, loc))}


def hard_weibull(rng, n):
    """η, which is a power of the scale, stays in range."""
    k = log_uniform(rng, 0.3, 1e3, n)
    return {"scale": log_uniform(rng, 1e-4, 1e4, n) ** (1 / k), "concentration": k}


def apart(value, moved):
    """Where float32 would round the move away, take one of a few roundings."""
    return np.where(abs(moved / value - 1) < 2e-7, value * (1 - 2e-7), moved)


def near_probs(rng, arguments):
    p = arguments["probs"]
    return {"probs": apart(p, special.expit(special.logit(p) + nudge(rng, p)))}


def near_weibull(rng, arguments):
    scale, k = arguments["scale"], arguments["concentration"]
    return {"scale": apart(scale, scale * np.exp(nudge(rng, k) / k)), "concentration": k}


def hard_laplace(rng, n):
    scale = log_uniform(rng, 1e-6, 1e6, n)
    return {"loc": scale * rng.uniform(-100, 100, n), "scale": scale}


def inverse_gaussian_entropy(loc, concentration):
    z = 2 * concentration / loc
    mean_log = mp.log(loc) - mp.exp(z) * mp.e1(z)
    return (1 + mp.log(2 * mp.pi / concentration)) / 2 + 1.5 * mean_log


@functools.cache
def decays():
    """exp(−t) at the nodes of the trapezoid rule in log t, with step ¼."""
    with mp.workdps(60):
        return [mp.exp(-mp.exp(mp.mpf(j) / 4)) for j in range(-220, 16)]


def log_series_entropy(p):
    # Frullani's log k = ∫ (exp(−t) − exp(−kt)) dt/t, summed over k under the integral.
    total = -mp.log1p(-p)
    with mp.workdps(60):
        mean_log = sum(e * total + mp.log(1 - p * e) for e in decays()) / (4 * total)
    return mp.log(total) - p / ((1 - p) * total) * mp.log(p) + mean_log


def logarithmic(name, argument, chance, scipy_chance, **draws):
    return Entry(
        name,
        scipy=lambda **given: stats.logser(scipy_chance(given[argument])),
        natural=lambda **given: [mp.log(chance(given[argument]))],
        log_partition=lambda eta: mp.log(-mp.log(-mp.expm1(eta[0]))),
        statistic=lambda x: [x],
        log_base=lambda x: -mp.log(x),
        entropy=lambda **given: log_series_entropy(chance(given[argument])),
        outside=0.0,
        **draws,
    )


ENTRIES = [
    Entry(
        "ChiSquare",
        ordinary=spread(df=(1, 30)),
        hard=spread(df=(1e-4, 1e7)),
        scipy=lambda df: stats.chi2(df),
        natural=lambda df: [df / 2],
        log_partition=lambda eta: mp.loggamma(eta[0]) + eta[0] * mp.log(2),
        statistic=lambda x: [mp.log(x)],
        log_base=lambda x: -x / 2 - mp.log(x),
        entropy=lambda df: (
            df / 2 + mp.log(2) + mp.loggamma(df / 2) + (1 - df / 2) * mp.digamma(df / 2)
        ),
        outside=-1.0,
    ),
    Entry(
        "Chi",
        ordinary=spread(df=(1, 30)),
        hard=spread(df=(1e-4, 1e7)),
        scipy=lambda df: stats.chi(df),
        natural=lambda df: [df],
        log_partition=lambda eta: mp.loggamma(eta[0] / 2) + (eta[0] / 2 - 1) * mp.log(2),
        statistic=lambda x: [mp.log(x)],
        log_base=lambda x: -(x**2) / 2 - mp.log(x),
        entropy=lambda df: (
            mp.loggamma(df / 2) + (df - mp.log(2) - (df - 1) * mp.digamma(df / 2)) / 2
        ),
        outside=-1.0,
    ),
    Entry(
        "InverseGamma",
        ordinary=spread(concentration=(2.5, 16), scale=(0.1, 10)),
        hard=spread(concentration=(1e-3, 1e7), scale=(1e-6, 1e6)),
        scipy=lambda concentration, scale: stats.invgamma(concentration, scale=scale),
        natural=lambda concentration, scale: [concentration, -scale],
        log_partition=lambda eta: mp.loggamma(eta[0]) - eta[0] * mp.log(-eta[1]),
        statistic=lambda x: [-mp.log(x), 1 / x],
        log_base=lambda x: -mp.log(x),
        entropy=lambda concentration, scale: (
            concentration
            + mp.log(scale)
            + mp.loggamma(concentration)
            - (1 + concentration) * mp.digamma(concentration)
        ),
        outside=-1.0,
    ),
    Entry(
        "InverseGaussian",
        ordinary=spread(loc=(0.4, 3), concentration=(1, 10)),
        hard=spread(loc=(1e-3, 1e4), concentration=(1e-3, 1e6)),
        scipy=lambda loc, concentration: stats.invgauss(loc / concentration, scale=concentration),
        natural=lambda loc, concentration: [-concentration / (2 * loc**2), -concentration / 2],
        log_partition=lambda eta: -2 * mp.sqrt(eta[0] * eta[1]) - mp.log(-2 * eta[1]) / 2,
        statistic=lambda x: [x, 1 / x],
        log_base=lambda x: -mp.log(2 * mp.pi * x**3) / 2,
        entropy=inverse_gaussian_entropy,
        outside=0.0,
    ),
    Entry(
        "LogNormal",
        ordinary=lambda rng, n: {
            "loc": rng.uniform(-2, 2, n),
            "scale": log_uniform(rng, 0.2, 1, n),
        },
        hard=hard_log_normal,
        near=near_log_normal,
        scipy=lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
        natural=lambda loc, scale: [loc / scale**2, -0.5 / scale**2],
        log_partition=lambda eta: -(eta[0] ** 2) / (4 * eta[1]) + mp.log(-mp.pi / eta[1]) / 2,
        statistic=lambda x: [mp.log(x), mp.log(x) ** 2],
        log_base=lambda x: -mp.log(x),
        entropy=lambda loc, scale: loc + mp.log(2 * mp.pi * mp.e * scale**2) / 2,
        outside=0.0,
    ),
    Entry(
        "Rayleigh",
        ordinary=spread(scale=(0.1, 10)),
        hard=spread(scale=(1e-6, 1e6)),
        scipy=lambda scale: stats.rayleigh(scale=scale),
        natural=lambda scale: [-0.5 / scale**2],
        log_partition=lambda eta: -mp.log(-2 * eta[0]),
        statistic=lambda x: [x**2],
        log_base=mp.log,
        entropy=lambda scale: 1 + mp.log(scale / mp.sqrt(2)) + mp.euler / 2,
        outside=-1.0,
    ),
    Entry(
        "Weibull",
        ordinary=spread(scale=(0.4, 3), concentration=(0.7, 4)),
        hard=hard_weibull,
        near=near_weibull,
        known=("concentration",),
        scipy=lambda scale, concentration: stats.weibull_min(concentration, scale=scale),
        natural=lambda scale, concentration: [-(scale**-concentration)],
        log_partition=lambda eta, concentration: -mp.log(-eta[0]),
        statistic=lambda x, concentration: [x**concentration],
        log_base=lambda x, concentration: mp.log(concentration * x ** (concentration - 1)),
        entropy=lambda scale, concentration: (
            mp.euler * (1 - 1 / concentration) + mp.log(scale / concentration) + 1
        ),
        outside=-1.0,
    ),
    Entry(
        "Pareto",
        ordinary=spread(scale=(0.4, 3), alpha=(2.5, 10)),
        hard=spread(scale=(1e-6, 1e6), alpha=(1e-2, 1e6)),
        known=("scale",),
        scipy=lambda scale, alpha: stats.pareto(alpha, scale=scale),
        natural=lambda scale, alpha: [-alpha],
        log_partition=lambda eta, scale: -mp.log(-eta[0]),
        statistic=lambda x, scale: [mp.log(x / scale)],
        log_base=lambda x, scale: -mp.log(x),
        entropy=lambda scale, alpha: mp.log(scale / alpha) + 1 + 1 / alpha,
        outside=1e-7,
    ),
    Entry(
        "Laplace",
        ordinary=lambda rng, n: {
            "loc": rng.uniform(-3, 3, n),
            "scale": log_uniform(rng, 0.4, 3, n),
        },
        hard=hard_laplace,
        known=("loc",),
        scipy=stats.laplace,
        natural=lambda loc, scale: [-1 / scale],
        log_partition=lambda eta, loc: mp.log(-2 / eta[0]),
        statistic=lambda x, loc: [abs(x - loc)],
    ),
    logarithmic(
        "Logarithmic",
        "logits",
        lambda logits: 1 / (1 + mp.exp(-logits)),
        special.expit,
        ordinary=lambda rng, n: {"logits": rng.uniform(-1, 3, n)},
        hard=lambda rng, n: {"logits": rng.uniform(-19, 19, n)},
        near=lambda rng, given: {"logits": given["logits"] + 3 * nudge(rng, given["logits"])},
    ),
    logarithmic(
        "Logarithmic-probs",
        "probs",
        lambda probs: probs,
        lambda probs: probs,
        ordinary=lambda rng, n: {"probs": rng.uniform(0.25, 0.95, n)},
        hard=lambda rng, n: {"probs": special.expit(rng.uniform(-19, 13, n))},
        near=near_probs,
    ),
]
