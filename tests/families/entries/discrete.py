import functools

import mpmath as mp
import numpy as np
from scipy import special, stats

from tests.families.registry import Entry, log_uniform, nudge


def signed(rng, n, high):
    return log_uniform(rng, 1e-2, high, n) * rng.choice([-1, 1], n)


def class_logits(rng, n):
    logits = rng.uniform(-1, 1, (n, 4)) * log_uniform(rng, 1e-2, 30, (n, 1))
    return logits + rng.choice([0, 1e4], (n, 1))


def near(rng, arguments):
    logits = arguments["logits"]
    moved = (logits + 5 * nudge(rng, logits)).astype(np.float32)
    first = moved if moved.ndim == 1 else moved[:, 0]
    first[:] = np.nextafter(first, np.inf)  # or at an offset of 1e4 they might round to equal
    return arguments | {"logits": moved}


def against_last(logits, **known):
    return list(logits[:-1] - logits[-1])


def log_sum(eta, total_count=1):
    return total_count * mp.log1p(sum(map(mp.exp, eta)))


def log_coefficient(x, total_count):
    return mp.loggamma(total_count + 1) - sum(mp.loggamma(k + 1) for k in x)


@functools.cache
def log_factorial(k):
    return mp.loggamma(k + 1)


@functools.cache
def mean_log_factorial(n, p, q):
    """E log x! for binomial x. Away from the ends, terms 2σ/3 apart stand for their neighbours."""
    n, sigma, log_odds = int(n), mp.sqrt(n * p * q), mp.log(p / q)
    stride, reach = int(sigma / 1.5) if sigma > 6.5 else 1, int(9 * sigma) + 16
    counts = range(max(0, int(n * p) - reach), min(n, int(n * p) + reach) + 1, stride)
    masses = [mp.exp(k * log_odds - log_factorial(k) - log_factorial(n - k)) for k in counts]
    return mp.fdot(masses, map(log_factorial, counts)) / sum(masses)


def multinomial_entropy(total_count, logits):
    with mp.workdps(60):
        weights = [mp.exp(v) for v in logits]
        value = -mp.loggamma(total_count + 1)
        for i, weight in enumerate(weights):
            p, q = weight / sum(weights), sum(weights[:i] + weights[i + 1 :]) / sum(weights)
            value += mean_log_factorial(total_count, p, q) - total_count * p * mp.log(p)
        return value


def multinomial_uniforms(x, total_count, logits):
    """Each count is binomial given those before it."""
    rng, p, found = np.random.default_rng(0), special.softmax(logits), []
    for i in range(len(p) - 1):
        r = stats.binom(total_count - x[:, :i].sum(axis=1), p[i] / p[i:].sum())
        found.append(r.cdf(x[:, i]) - rng.random(len(x)) * r.pmf(x[:, i]))
    return found


ENTRIES = [
    Entry(
        "Bernoulli",
        ordinary=lambda rng, n: {"logits": rng.uniform(-2, 2, n)},
        hard=lambda rng, n: {"logits": signed(rng, n, 60)},
        near=near,
        scipy=lambda logits: stats.bernoulli(special.expit(logits)),
        natural=lambda logits: [logits],
        log_partition=log_sum,
        statistic=lambda x: [x],
        outside=0.5,
    ),
    Entry(
        "Binomial",
        ordinary=lambda rng, n: {
            "total_count": rng.integers(2, 120, n),
            "logits": rng.uniform(-2, 2, n),
        },
        hard=lambda rng, n: {
            "total_count": np.round(log_uniform(rng, 1, 1e8, n)),
            "logits": signed(rng, n, 60),
        },
        near=near,
        known=("total_count",),
        scipy=lambda total_count, logits: stats.binom(int(total_count), special.expit(logits)),
        natural=lambda total_count, logits: [logits],
        log_partition=log_sum,
        statistic=lambda x, total_count: [x],
        log_base=lambda x, total_count: log_coefficient([x, total_count - x], total_count),
        entropy=lambda total_count, logits: multinomial_entropy(total_count, [logits, 0]),
        outside=2e8,
    ),
    Entry(
        "Categorical",
        ordinary=lambda rng, n: {"logits": rng.uniform(-1, 1, (n, 4))},
        hard=lambda rng, n: {"logits": class_logits(rng, n)},
        near=near,
        scipy=lambda logits: stats.rv_discrete(values=(range(4), special.softmax(logits))),
        natural=against_last,
        log_partition=log_sum,
        statistic=lambda x: [int(x == k) for k in range(3)],
        outside=4,
    ),
    Entry(
        "Multinomial",
        ordinary=lambda rng, n: {
            "total_count": rng.integers(2, 120, n),
            "logits": rng.uniform(-1, 1, (n, 4)),
        },
        hard=lambda rng, n: {
            "total_count": np.round(log_uniform(rng, 1, 1.6e7, n)),
            "logits": class_logits(rng, n),
        },
        near=near,
        known=("total_count",),
        scipy=lambda total_count, logits: stats.multinomial(
            int(total_count), special.softmax(logits)
        ),
        natural=against_last,
        log_partition=log_sum,
        statistic=lambda x, total_count: list(x[:-1]),
        log_base=log_coefficient,
        entropy=multinomial_entropy,
        uniforms=multinomial_uniforms,
        outside=(2e7, 0, 0, 0),
    ),
    Entry(
        "Geometric",
        ordinary=lambda rng, n: {"logits": rng.uniform(-3, 2, n)},
        hard=lambda rng, n: {"logits": signed(rng, n, 40)},
        near=near,
        scipy=lambda logits: stats.geom(special.expit(logits), loc=-1),
        natural=lambda logits: [-mp.log1p(mp.exp(logits))],
        log_partition=lambda eta: -mp.log(-mp.expm1(eta[0])),
        statistic=lambda x: [x],
        outside=-1.0,
    ),
]
