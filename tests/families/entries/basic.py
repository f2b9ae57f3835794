import mpmath as mp
import numpy as np
from scipy import stats

from tests.families import user
from tests.families.registry import Entry, log_uniform, nudge


def hard_normal(rng, n):
    scale = log_uniform(rng, 1e-4, 1e6, n)
    return {"loc": scale * log_uniform(rng, 1e-2, 1e4, n), "scale": scale}


def near_normal(rng, arguments):
    loc, scale = arguments["loc"], arguments["scale"]
    return {"loc": loc + scale * nudge(rng, loc), "scale": scale * np.exp(nudge(rng, loc))}


def near_gamma(rng, arguments):
    """Half of them along the ridge of equal means."""
    a, b = arguments["concentration"], arguments["rate"]
    shared, apart = np.exp(nudge(rng, a)), np.exp(nudge(rng, a) * rng.integers(2, size=len(a)))
    return {"concentration": a * shared, "rate": b * shared * apart}


def poisson_entropy(rate):
    # The mass is so smooth that every (σ/3)-th term stands for its neighbours.
    sigma, stride = mp.sqrt(rate), max(1, int(mp.sqrt(rate) / 3))
    with mp.workdps(55):
        counts = range(max(0, int(rate - 9 * sigma)), int(rate + 9 * sigma + 16), stride)
        logs = [n * mp.log(rate) - rate - mp.loggamma(n + 1) for n in counts]
        return -stride * sum(mp.exp(v) * v for v in logs)


ENTRIES = [
    Entry(
        "Normal",
        ordinary=lambda rng, n: {
            "loc": rng.uniform(-3, 3, n),
            "scale": log_uniform(rng, 0.4, 3, n),
        },
        hard=hard_normal,
        near=near_normal,
        scipy=stats.norm,
        natural=lambda loc, scale: [loc / scale**2, -0.5 / scale**2],
        log_partition=lambda eta: -(eta[0] ** 2) / (4 * eta[1]) + mp.log(-mp.pi / eta[1]) / 2,
        statistic=lambda x: [x, x**2],
    ),
    Entry(
        "Poisson",
        ordinary=lambda rng, n: {"rate": log_uniform(rng, 0.4, 60, n)},
        hard=lambda rng, n: {"rate": log_uniform(rng, 1e-6, 1e7, n)},
        scipy=lambda rate: stats.poisson(rate),
        natural=lambda rate: [mp.log(rate)],
        log_partition=lambda eta: mp.exp(eta[0]),
        statistic=lambda x: [x],
        log_base=lambda x: -mp.loggamma(x + 1),
        entropy=poisson_entropy,
        outside=2.5,
    ),
    Entry(
        "Exponential",
        ordinary=lambda rng, n: {"rate": log_uniform(rng, 0.1, 10, n)},
        hard=lambda rng, n: {"rate": log_uniform(rng, 1e-12, 1e12, n)},
        scipy=lambda rate: stats.expon(scale=1 / rate),
        natural=lambda rate: [-rate],
        log_partition=lambda eta: -mp.log(-eta[0]),
        statistic=lambda x: [x],
        outside=-1.0,
    ),
    Entry(
        "Gamma",
        ordinary=lambda rng, n: {
            "concentration": log_uniform(rng, 0.5, 16, n),
            "rate": log_uniform(rng, 0.1, 10, n),
        },
        hard=lambda rng, n: {
            "concentration": log_uniform(rng, 1e-4, 1e7, n),
            "rate": log_uniform(rng, 1e-6, 1e6, n),
        },
        near=near_gamma,
        scipy=lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
        natural=lambda concentration, rate: [concentration, -rate],
        log_partition=lambda eta: mp.loggamma(eta[0]) - eta[0] * mp.log(-eta[1]),
        statistic=lambda x: [mp.log(x), x],
        log_base=lambda x: -mp.log(x),
        entropy=lambda concentration, rate: (
            concentration
            - mp.log(rate)
            + mp.loggamma(concentration)
            + (1 - concentration) * mp.digamma(concentration)
        ),
        outside=-1.0,
    ),
    Entry(
        "UserRayleigh",
        make=lambda eta: user.rayleigh().from_natural(eta[..., None]),
        ordinary=lambda rng, n: {"eta": -log_uniform(rng, 0.02, 20, n)},
        hard=lambda rng, n: {"eta": -log_uniform(rng, 1e-3, 1e3, n)},
        scipy=lambda eta: stats.rayleigh(scale=np.sqrt(-0.5 / eta)),
        natural=lambda eta: [eta],
        log_partition=lambda eta: -mp.log(-2 * eta[0]),
        statistic=lambda x: [x**2],
        log_base=mp.log,
        outside=-1.0,
    ),
]
