import functools
import types

import mpmath as mp
import numpy as np
from scipy import stats

from tests.families.registry import Entry, log_uniform, nudge

D = 2


def matrices(rng, n, d=D, span=2.0):
    """Moderate correlations, on axes whose scales differ by up to span²."""
    root = rng.normal(size=(n, d, 2 * d))
    scales = log_uniform(rng, 1 / span, span, (n, d, 1))
    return scales * (root @ root.mT / (2 * d) + 0.3 * np.eye(d)) * scales.mT


def near_matrix(rng, matrix):
    move = np.eye(matrix.shape[-1]) + 0.1 * nudge(rng, matrix)
    lower = np.linalg.cholesky(matrix) @ move
    return lower @ lower.mT


def spread(matrix):
    return np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1))


def eliminated(matrix):
    """The inverse and the log determinant. mpmath's own routines are many times slower."""
    rows, det = np.hstack([matrix, np.eye(len(matrix), dtype=int)]), 1
    for i in range(len(rows)):
        det, row = det * rows[i, i], rows[i] / rows[i, i]
        rows = rows - np.outer(rows[:, i], row)
        rows[i] = row
    return rows[:, len(rows) :], mp.log(det)


def inv(matrix):
    return eliminated(matrix)[0]


def log_det(matrix):
    return eliminated(matrix)[1]


def tri(matrix):
    return list(matrix[np.tril_indices(len(matrix))])


def pack(matrix):
    return tri(matrix * (np.eye(len(matrix)) / 2 - 1))


def unpack(flat):
    d = int(np.sqrt(2 * len(flat)))
    lower = np.zeros((d, d), object)
    lower[np.tril_indices(d)] = flat
    return -lower - lower.T


def normal_natural(loc, precision):
    return [*(precision @ loc), *pack(precision)]


def normal_a(eta):
    d = int(np.sqrt(2 * len(eta) + 2.25) - 1.5)
    covariance, log_det = eliminated(unpack(eta[d:]))
    return (eta[:d] @ covariance @ eta[:d] - log_det + d * mp.log(2 * mp.pi)) / 2


def scipy_normal(loc, covariance):
    r = stats.multivariate_normal(loc, covariance)
    return types.SimpleNamespace(
        logpdf=r.logpdf, entropy=r.entropy, mean=loc, var=np.diagonal(covariance)
    )


def normal_uniforms(x, loc, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), (x - loc).T)
    return [*stats.norm.cdf(white), stats.chi2(len(loc)).cdf(np.sum(white**2, axis=0))]


def multivariate_normal(form, d):
    """The covariance is given in float64 and the precision in mpmath."""
    covariance, precision, given = {
        "covariance_matrix": (lambda m: m, inv, lambda s: s),
        "precision_matrix": (np.linalg.inv, lambda m: m, np.linalg.inv),
        "scale_tril": (lambda m: m @ m.mT, lambda m: inv(m @ m.T), np.linalg.cholesky),
    }[form]

    def members(rng, n, span, offset):
        matrix = matrices(rng, n, d, span)
        loc = spread(matrix) * rng.normal(size=(n, d)) * log_uniform(rng, 0.1, offset, (n, 1))
        return {"loc": loc, form: given(matrix)}

    def near(rng, arguments):
        loc, matrix = arguments["loc"], covariance(arguments[form])
        return {
            "loc": loc + spread(matrix) * nudge(rng, loc),
            form: given(near_matrix(rng, matrix)),
        }

    return Entry(
        f"MultivariateNormal-{form}",
        ordinary=functools.partial(members, span=2, offset=2),
        hard=functools.partial(members, span=1e4, offset=1e4),
        near=near,
        scipy=lambda loc, **m: scipy_normal(loc, covariance(m[form])),
        natural=lambda loc, **m: normal_natural(loc, precision(m[form])),
        log_partition=normal_a,
        statistic=lambda x: [*x, *tri(np.outer(x, x))],
        uniforms=lambda x, loc, **m: normal_uniforms(x, loc, covariance(m[form])),
    )


def independent_normal(name, scale_name, groups, d=3):
    def members(rng, n, span, offset):
        scale = log_uniform(rng, 1 / span, span, (n, groups))
        loc = scale * rng.normal(size=(n, d)) * log_uniform(rng, 0.1, offset, (n, 1))
        return {"loc": loc, scale_name: scale if groups > 1 else scale[:, 0]}

    def near(rng, arguments):
        loc, scale = arguments["loc"], arguments[scale_name]
        loc = loc + scale.reshape(len(loc), -1) * nudge(rng, loc)
        return {"loc": loc, scale_name: scale * np.exp(nudge(rng, scale))}

    def natural(loc, **scale):
        variance = np.atleast_1d(scale[scale_name]) ** 2
        return [*(loc / variance), *(-0.5 / variance)]

    def log_partition(eta):
        pairs = zip(eta[:d], list(eta[d:]) * (d // groups), strict=True)
        return sum(-(a**2) / (4 * b) + mp.log(-mp.pi / b) / 2 for a, b in pairs)

    def covariance(scale):
        return np.eye(d) * scale[scale_name] ** 2

    return Entry(
        name,
        ordinary=functools.partial(members, span=2, offset=2),
        hard=functools.partial(members, span=1e5, offset=1e4),
        near=near,
        scipy=lambda loc, **scale: scipy_normal(loc, covariance(scale)),
        natural=natural,
        log_partition=log_partition,
        statistic=lambda x: [*x, *(x * x).reshape(groups, -1).sum(axis=1)],
        uniforms=lambda x, loc, **scale: normal_uniforms(x, loc, covariance(scale)),
    )


def ordinary_wishart(rng, n):
    return {"concentration": D + log_uniform(rng, 4, 20, n), "scale_matrix": matrices(rng, n)}


def hard_wishart(rng, n):
    """Below d + 2 degrees of freedom, a draw is often too ill-conditioned to fix its density."""
    concentration = D + log_uniform(rng, 2, 1e6, n)
    return {"concentration": concentration, "scale_matrix": matrices(rng, n, span=1e3)}


def near_wishart(rng, arguments, power=-1):
    """Half of them along the ridge of equal means."""
    n, matrix = arguments["concentration"], arguments["scale_matrix"]
    moved = D - 1 + (n - D + 1) * np.exp(nudge(rng, n))
    ridge = (moved / n) ** (power * rng.integers(2, size=len(n)))
    return {"concentration": moved, "scale_matrix": near_matrix(rng, matrix) * ridge[:, None, None]}


def wishart_a(eta):
    rate = unpack(eta[1:])
    d = len(rate)
    gammas = sum(mp.loggamma(eta[0] - j / 2) for j in range(d))
    return gammas + d * (d - 1) / 4 * mp.log(mp.pi) - eta[0] * log_det(rate / 2)


def expected_log_det(n, scale):
    return sum(mp.digamma((n - j) / 2) for j in range(len(scale))) + log_det(2 * scale)


def wishart_entropy(n, scale, power):
    """That of a Wishart W, if h is (det W)^−power."""
    a = wishart_a([n / 2, *pack(inv(scale))])
    return a + n * len(scale) / 2 + (power - n / 2) * expected_log_det(n, scale)


def wishart_uniforms(x, concentration, scale_matrix):
    """Along any direction it is a chi-square, and so is its inverse's reciprocal."""
    v = np.linspace(1, -2, len(scale_matrix))
    along = (x @ v @ v) / (v @ scale_matrix @ v)
    across = (v @ np.linalg.inv(scale_matrix) @ v) / (np.linalg.inv(x) @ v @ v)
    return [
        stats.chi2(concentration).cdf(along),
        stats.chi2(concentration - len(v) + 1).cdf(across),
    ]


def scipy_inverse_wishart(concentration, scale_matrix):
    r = stats.invwishart(concentration, scale_matrix)
    # Its entropy is left out: some versions have the wrong multiple of log 2.
    return types.SimpleNamespace(logpdf=r.logpdf, mean=r.mean, var=r.var)


def with_mean(rng, arguments, spreads, span):
    n = len(spreads)
    weight = log_uniform(rng, 1 / span, span, n)
    loc = (
        rng.normal(size=spreads.shape).T * spreads.T * log_uniform(rng, 0.1, 2, n) / weight**0.5
    ).T
    return {"loc": loc, "precision_scale": weight} | arguments


def near_mean(rng, arguments):
    loc, weight = arguments["loc"], arguments["precision_scale"]
    return {
        "loc": loc * np.exp(nudge(rng, loc)),
        "precision_scale": weight * np.exp(nudge(rng, weight)),
    }


def normal_wishart(rng, n, wishart, span):
    arguments = wishart(rng, n)
    return with_mean(rng, arguments, 1 / spread(arguments["scale_matrix"]), span)


def normal_wishart_natural(loc, precision_scale, concentration, scale_matrix):
    matrix = inv(scale_matrix) + np.outer(loc, loc) * precision_scale
    return [concentration / 2, *pack(matrix), *(loc * precision_scale), -precision_scale / 2]


def normal_wishart_a(eta, d=D):
    linear, weight = np.array(eta[-d - 1 : -1]), -2 * eta[-1]
    rate = unpack(eta[1 : -d - 1]) - np.outer(linear, linear) / weight
    return wishart_a([eta[0], *pack(rate)]) + d * mp.log(2 * mp.pi / weight) / 2


def normal_wishart_statistic(x):
    return [log_det(x[1:]), *tri(x[1:]), *(x[1:] @ x[0]), x[0] @ x[1:] @ x[0]]


def normal_wishart_entropy(loc, precision_scale, concentration, scale_matrix):
    d = len(loc)
    normal = d * mp.log(2 * mp.pi * mp.e / precision_scale) / 2
    return wishart_entropy(concentration, scale_matrix, d / 2) + normal


def scipy_normal_wishart(loc, precision_scale, concentration, scale_matrix):
    r, d = stats.wishart(concentration, scale_matrix), len(loc)
    freedom = concentration - d + 1
    t = stats.t(freedom, loc, spread(np.linalg.inv(scale_matrix) / (precision_scale * freedom)))

    def logpdf(x):
        normal = stats.multivariate_normal(loc, np.linalg.inv(precision_scale * x[1:]))
        return r.logpdf(x[1:]) + normal.logpdf(x[0])

    mean, var = np.vstack([t.mean(), r.mean()]), np.vstack([t.var(), r.var()])
    return types.SimpleNamespace(logpdf=logpdf, mean=mean, var=var)


def normal_wishart_uniforms(x, loc, precision_scale, **wishart):
    white = np.einsum("ni,nij->jn", x[:, 0] - loc, np.linalg.cholesky(precision_scale * x[:, 1:]))
    return [*stats.norm.cdf(white), *wishart_uniforms(x[:, 1:], **wishart)]


def normal_gamma(rng, n, shapes, span):
    rate = log_uniform(rng, 1 / span, span, n)
    return with_mean(
        rng, {"concentration": log_uniform(rng, *shapes, n), "rate": rate}, rate**0.5, span
    )


def near_normal_gamma(rng, arguments):
    a, b = arguments["concentration"], arguments["rate"]
    shared, apart = np.exp(nudge(rng, a)), np.exp(nudge(rng, a) * rng.integers(2, size=len(a)))
    return near_mean(rng, arguments) | {"concentration": a * shared, "rate": b * shared * apart}


def as_normal_wishart(loc, precision_scale, concentration, rate):
    return {
        "loc": np.array([loc]),
        "precision_scale": precision_scale,
        "concentration": 2 * concentration,
        "scale_matrix": np.array([[0.5 / rate]]),
    }


def scipy_normal_gamma(**arguments):
    r = scipy_normal_wishart(**as_normal_wishart(**arguments))
    return types.SimpleNamespace(
        logpdf=lambda x: r.logpdf(x[:, None]), mean=r.mean[:, 0], var=r.var[:, 0]
    )


INDEFINITE = (1.0, 2.0), (2.0, 1.0)

ENTRIES = [
    multivariate_normal("covariance_matrix", D),
    independent_normal("MultivariateNormalDiag", "scale_diag", 3),
    independent_normal("MultivariateNormalIsotropic", "scale", 1),
    Entry(
        "Wishart",
        ordinary=ordinary_wishart,
        hard=hard_wishart,
        near=near_wishart,
        scipy=lambda concentration, scale_matrix: stats.wishart(concentration, scale_matrix),
        natural=lambda concentration, scale_matrix: [concentration / 2, *pack(inv(scale_matrix))],
        log_partition=wishart_a,
        statistic=lambda x: [log_det(x), *tri(x)],
        log_base=lambda x: -(len(x) + 1) / 2 * log_det(x),
        entropy=lambda concentration, scale_matrix: wishart_entropy(
            concentration, scale_matrix, (len(scale_matrix) + 1) / 2
        ),
        uniforms=wishart_uniforms,
        outside=INDEFINITE,
    ),
    Entry(
        "InverseWishart",
        ordinary=ordinary_wishart,
        hard=hard_wishart,
        near=functools.partial(near_wishart, power=1),
        scipy=scipy_inverse_wishart,
        natural=lambda concentration, scale_matrix: [concentration / 2, *pack(scale_matrix)],
        log_partition=wishart_a,
        statistic=lambda x: [-log_det(x), *tri(inv(x))],
        log_base=lambda x: -(len(x) + 1) / 2 * log_det(x),
        entropy=lambda concentration, scale_matrix: wishart_entropy(
            concentration, inv(scale_matrix), -(len(scale_matrix) + 1) / 2
        ),
        uniforms=lambda x, concentration, scale_matrix: wishart_uniforms(
            np.linalg.inv(x), concentration, np.linalg.inv(scale_matrix)
        ),
        outside=((2.0, 1.0), (0.0, 2.0)),
    ),
    Entry(
        "NormalGamma",
        ordinary=functools.partial(normal_gamma, shapes=(1.5, 12), span=3),
        hard=functools.partial(normal_gamma, shapes=(1e-3, 1e7), span=1e5),
        near=near_normal_gamma,
        scipy=scipy_normal_gamma,
        natural=lambda **arguments: normal_wishart_natural(**as_normal_wishart(**arguments)),
        log_partition=functools.partial(normal_wishart_a, d=1),
        statistic=lambda x: [mp.log(x[1]), x[1], x[1] * x[0], x[1] * x[0] ** 2],
        log_base=lambda x: -mp.log(x[1]) / 2,
        entropy=lambda **arguments: normal_wishart_entropy(**as_normal_wishart(**arguments)),
        uniforms=lambda x, **arguments: normal_wishart_uniforms(
            x[..., None], **as_normal_wishart(**arguments)
        ),
        outside=(1.0, -1.0),
    ),
    Entry(
        "NormalWishart",
        ordinary=functools.partial(normal_wishart, wishart=ordinary_wishart, span=3),
        hard=functools.partial(normal_wishart, wishart=hard_wishart, span=1e5),
        near=lambda rng, arguments: near_mean(rng, arguments) | near_wishart(rng, arguments),
        scipy=scipy_normal_wishart,
        natural=normal_wishart_natural,
        log_partition=normal_wishart_a,
        statistic=normal_wishart_statistic,
        log_base=lambda x: -len(x[0]) / 2 * log_det(x[1:]),
        entropy=normal_wishart_entropy,
        uniforms=normal_wishart_uniforms,
        outside=((0.0, 0.0), *INDEFINITE),
    ),
]
