import types

import mpmath as mp
import numpy as np
from scipy import integrate, special, stats

from tests.families.registry import Entry, log_uniform, nudge


def unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def exact_unit(v):
    return list(v / mp.sqrt(mp.fdot(v, v)))


def spherical_log_partition(eta):
    half = mp.mpf(len(eta)) / 2
    mean = mp.hyp0f1(half, mp.fdot(eta, eta) / 4, maxterms=10**6)
    return mp.log(2 * mp.pi**half / mp.gamma(half) * mean)


def scipy_von_mises(loc, concentration):
    """SciPy's moments are not circular."""
    d = stats.vonmises(concentration, loc)
    return types.SimpleNamespace(
        logpdf=d.logpdf,
        entropy=d.entropy,
        mean=lambda: loc,
        var=lambda: 1 - special.i1e(concentration) / special.i0e(concentration),
    )


def polar_cdf(angles, d, concentration):
    """By the trapezoid rule over where the mass is."""
    scale = np.sqrt(concentration + 1)
    grid = np.linspace(0, min(np.pi, 2 * (np.sqrt(d) + 8) / scale), 40_001)
    log = special.xlogy(d - 2, np.sin(grid)) - 2 * concentration * np.sin(grid / 2) ** 2
    mass = integrate.cumulative_trapezoid(np.exp(log - log.max()), grid, initial=0)
    return np.interp(angles, grid, mass / mass[-1])


def circle_uniforms(x, loc, concentration):
    angles = np.angle(np.exp(1j * (np.asarray(x, float) - loc)))
    return [0.5 + np.sign(angles) * polar_cdf(abs(angles), 2, float(concentration)) / 2]


def sphere_uniforms(x, direction, concentration):
    """The angle from the mode, and one coordinate of the direction across it."""
    x, mode = np.asarray(x, float), unit(np.asarray(direction, float))
    d, along = len(mode), x @ mode
    across = x - along[:, None] * mode
    angles = np.arctan2(np.linalg.norm(across, axis=-1), along)
    uniforms = [polar_cdf(angles, d, float(concentration))]
    if d > 2:
        probe = np.arange(1.0, d + 1)
        cosines = unit(across) @ unit(probe - (probe @ mode) * mode)
        uniforms.append(stats.beta.cdf((cosines + 1) / 2, d / 2 - 1, d / 2 - 1))
    return uniforms


def near_concentration(rng, arguments):
    kappa = arguments["concentration"]
    return kappa * np.exp(nudge(rng, kappa))


def near_von_mises(rng, arguments):
    loc, kappa = arguments["loc"], arguments["concentration"]
    moved = loc + nudge(rng, loc) / np.sqrt(1 + kappa)
    return {"loc": moved, "concentration": near_concentration(rng, arguments)}


def near_von_mises_fisher(rng, arguments):
    direction, kappa = arguments["direction"], arguments["concentration"]
    moved = unit(direction + nudge(rng, direction) / np.sqrt(1 + kappa[:, None]))
    return {"direction": moved, "concentration": near_concentration(rng, arguments)}


def von_mises_fisher(d):
    def members(low, high):
        return lambda rng, n: {
            "direction": unit(rng.normal(size=(n, d))),
            "concentration": log_uniform(rng, low, high, n),
        }

    return Entry(
        f"VonMisesFisher-{d}",
        ordinary=members(0.5, 20),
        hard=members(1e-5, 1e8),
        near=near_von_mises_fisher,
        scipy=scipy_von_mises_fisher,
        natural=lambda direction, concentration: [concentration * v for v in exact_unit(direction)],
        log_partition=spherical_log_partition,
        statistic=exact_unit,
        uniforms=sphere_uniforms,
        outside=(1.0,) * d,
    )


def scipy_von_mises_fisher(direction, concentration):
    d = stats.vonmises_fisher(unit(np.asarray(direction, float)), float(concentration))
    ratio = np.divide(*special.ive(len(direction) / 2 - np.arange(2), concentration))
    return types.SimpleNamespace(
        logpdf=lambda x: d.logpdf(unit(np.asarray(x, float))),
        entropy=d.entropy,
        mean=lambda: ratio * d.mu,
    )


def scipy_continuous_bernoulli(logits):
    """An exponential cut off at one, and mirrored if the logits are positive."""
    d, sign = stats.truncexpon(abs(logits), scale=1 / abs(logits)), -np.sign(logits)
    start = float(logits > 0)
    return types.SimpleNamespace(
        logpdf=lambda x: d.logpdf(sign * (x - start)),
        cdf=lambda x: start + sign * d.cdf(sign * (x - start)),
        entropy=d.entropy,
        mean=lambda: start + sign * d.mean(),
        var=d.var,
    )


def signed(rng, low, high, n):
    return rng.choice([-1, 1], n) * log_uniform(rng, low, high, n)


ENTRIES = [
    Entry(
        "VonMises",
        ordinary=lambda rng, n: {
            "loc": rng.uniform(-3, 3, n),
            "concentration": log_uniform(rng, 0.5, 20, n),
        },
        hard=lambda rng, n: {
            "loc": rng.uniform(-7, 7, n),
            "concentration": log_uniform(rng, 1e-5, 1e8, n),
        },
        near=near_von_mises,
        scipy=scipy_von_mises,
        natural=lambda loc, concentration: [concentration * f(loc) for f in (mp.cos, mp.sin)],
        log_partition=spherical_log_partition,
        statistic=lambda x: [mp.cos(x), mp.sin(x)],
        uniforms=circle_uniforms,
    ),
    von_mises_fisher(5),
    Entry(
        "ContinuousBernoulli",
        ordinary=lambda rng, n: {"logits": signed(rng, 0.3, 6, n)},
        hard=lambda rng, n: {"logits": signed(rng, 1e-7, 1e5, n)},
        scipy=scipy_continuous_bernoulli,
        natural=lambda logits: [logits],
        log_partition=lambda eta: mp.log(mp.expm1(eta[0]) / eta[0]),
        statistic=lambda x: [x],
        outside=1.5,
    ),
]
