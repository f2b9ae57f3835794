import types

import mpmath as mp
import numpy as np
from scipy import special, stats

from tests.families.registry import Entry, log_uniform, nudge


def log_beta(eta):
    return mp.fsum(mp.loggamma(a) for a in eta) - mp.loggamma(mp.fsum(eta))


def dirichlet_entropy(concentration):
    whole = mp.digamma(mp.fsum(concentration))
    return log_beta(concentration) - mp.fsum(
        (a - 1) * (mp.digamma(a) - whole) for a in concentration
    )


def hard_concentrations(rng, n, size):
    """Half of them lopsided, and half of one magnitude."""
    alike = log_uniform(rng, 2e-3, 5e6, (n, 1)) * log_uniform(rng, 0.5, 2, (n, size))
    return np.where(rng.random((n, 1)) < 0.5, alike, log_uniform(rng, 1e-3, 1e7, (n, size)))


def near_concentrations(rng, a):
    """Some along the ridge of equal means, and some with a single entry changed."""
    shared = nudge(rng, a[:, :1]) * rng.integers(2, size=(len(a), 1))
    chance = rng.random(a.shape)
    moved = (chance < 0.4) | (chance == chance.min(axis=1, keepdims=True))
    return a * np.exp(shared + nudge(rng, a) * moved)


def pair(a):
    return {"alpha": a[:, 0], "beta": a[:, 1]}


def scipy_dirichlet(concentration):
    d = stats.dirichlet(concentration)
    return types.SimpleNamespace(logpdf=d.logpdf, mean=d.mean, var=d.var, entropy=d.entropy)


def broken_stick(x, concentration):
    """Each entry's share of what is left is an independent beta draw."""
    left, weight = np.cumsum(x[:, ::-1], axis=1)[:, ::-1], np.cumsum(concentration[::-1])[::-1]
    return list(stats.beta.cdf(x[:, :-1] / left[:, :-1], concentration[:-1], weight[1:]).T)


def negative_binomial_entropy(total_count, logits):
    """The sum of the first terms, and beyond them an integral with Euler and Maclaurin's ends."""
    with mp.workdps(50):
        r, odds = total_count, mp.exp(logits)
        log_p, constant = -mp.log1p(1 / odds), -r * mp.log1p(odds) - mp.loggamma(r)
        mean, sigma = r * odds, mp.sqrt(r * odds * (1 + odds))

        def term(x):
            value = mp.loggamma(x + r) - mp.loggamma(x + 1) + x * log_p + constant
            return -value * mp.exp(value)

        # Where the terms are taken must not move with the smallest change of an argument.
        mean, sigma, odds = float(mean), float(sigma), float(odds)
        last = mean + 10 * sigma + 40 * odds + 20
        if mean > 12 * sigma:  # so smooth that every (σ/2)-th term stands for its neighbours
            stride = int(sigma / 2)
            return stride * mp.fsum(
                map(term, range(int(mean - 10 * sigma), int(mean + 14 * sigma), stride))
            )
        if last < 400:
            return mp.fsum(map(term, range(int(last))))
        # A smooth step hands the terms over from the sum to the trapezoid rule in log x.
        step = min(0.04, 0.5 * sigma / mean)
        points = [6 * mp.exp(mp.mpf(step) * k) for k in range(int(np.log(last / 6) / step) + 2)]
        tail = mp.fsum(term(x) * x * step * handed_over(x) for x in points)
        return tail + mp.fsum(term(x) * (1 - handed_over(x)) for x in range(1, 100)) + term(0)


def handed_over(x):
    return float(special.ndtr(np.log(float(x) / 28) / 0.16))


def negative_binomials(low, high, least, most):
    def draw(rng, n):
        count = log_uniform(rng, low, high, n)
        odds = np.minimum(log_uniform(rng, least, most, n), 1e7 / count)
        return {"total_count": count, "logits": np.log(odds)}

    return draw


ENTRIES = [
    Entry(
        "Beta",
        ordinary=lambda rng, n: pair(log_uniform(rng, 0.6, 8, (n, 2))),
        hard=lambda rng, n: pair(hard_concentrations(rng, n, 2)),
        near=lambda rng, a: pair(near_concentrations(rng, np.stack([a["alpha"], a["beta"]], 1))),
        scipy=lambda alpha, beta: stats.beta(alpha, beta),
        natural=lambda alpha, beta: [alpha, beta],
        log_partition=log_beta,
        statistic=lambda x: [mp.log(x), mp.log1p(-x)],
        log_base=lambda x: -mp.log(x * (1 - x)),
        entropy=lambda alpha, beta: dirichlet_entropy([alpha, beta]),
        outside=1.5,
    ),
    Entry(
        "Dirichlet",
        ordinary=lambda rng, n: {"concentration": log_uniform(rng, 0.6, 8, (n, 4))},
        hard=lambda rng, n: {"concentration": hard_concentrations(rng, n, 4)},
        near=lambda rng, a: {"concentration": near_concentrations(rng, a["concentration"])},
        scipy=scipy_dirichlet,
        natural=lambda concentration: list(concentration),
        log_partition=log_beta,
        statistic=lambda x: [mp.log(v / mp.fsum(x)) for v in x],
        log_base=lambda x: -mp.fsum(mp.log(v / mp.fsum(x)) for v in x),
        entropy=dirichlet_entropy,
        uniforms=broken_stick,
        outside=(0.3, 0.3, 0.3, 0.3),
    ),
    Entry(
        "NegativeBinomial",
        ordinary=negative_binomials(0.5, 20, 0.2, 5),
        hard=negative_binomials(1e-3, 1e7, 1e-7, 1e5),
        scipy=lambda total_count, logits: stats.nbinom(total_count, special.expit(-logits)),
        natural=lambda total_count, logits: [-mp.log1p(mp.exp(-logits))],
        log_partition=lambda eta, total_count: -total_count * mp.log(-mp.expm1(eta[0])),
        statistic=lambda x, total_count: [x],
        log_base=lambda x, total_count: mp.log(mp.binomial(x + total_count - 1, x)),
        entropy=negative_binomial_entropy,
        outside=2.5,
        known=("total_count",),
    ),
]
