"""Problems with known answers, and solvers that share no code with ours."""

import numpy as np
from scipy.optimize import LinearConstraint, linprog, minimize
from scipy.special import softmax, xlogy

FACES = np.arange(1.0, 7.0)
# Jaynes (1978), for a mean of 4.5.
JAYNES = [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749]


def tilted(seed=0, n=40, k=3, strength=0.5):
    """Features, targets, a prior, and the weights and multipliers that solve them."""
    rng = np.random.default_rng(seed)
    x, prior = rng.normal(size=(n, k)), rng.uniform(0.5, 2, n)
    multipliers = strength * rng.normal(size=k)
    weights = softmax(x @ multipliers + np.log(prior))
    return x, weights @ x, prior, weights, multipliers


def primal(x, lower, upper, prior, errors=None, ratios=(1e-9, np.inf)):
    """Minimise the divergence over the weights themselves, with SLSQP."""
    q, lower, upper = prior / prior.sum(), np.array(lower, float), np.array(upper, float)
    soft = np.zeros(x.shape[1], bool) if errors is None else np.array(errors) > 0
    precision = 1 / np.array(errors)[soft] ** 2 if soft.any() else 0

    def objective(ratio):
        miss = (q * ratio) @ x[:, soft] - lower[soft]
        value = q @ xlogy(ratio, ratio) + np.sum(precision * miss**2) / 2
        return value, q * (np.log(ratio) + 1 + x[:, soft] @ (precision * miss))

    constraints = [LinearConstraint(q, 1, 1)]
    constraints += [
        LinearConstraint(q * x[:, j], lower[j], upper[j]) for j in np.flatnonzero(~soft)
    ]
    fit = minimize(
        objective,
        np.ones(len(q)),
        jac=True,
        method="SLSQP",
        bounds=[ratios] * len(q),
        constraints=constraints,
        options={"ftol": 1e-15, "maxiter": 1000},
    )
    assert fit.success, fit.message
    return q * fit.x


def feasible(x, lower, upper, limits=(0, None)):
    """Whether HiGHS finds weights, within `limits`, whose moments lie between the bounds."""
    centre, spread = x.mean(axis=0), np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    z = ((x - centre) / spread).T
    bound = np.r_[(upper - centre) / spread, (centre - lower) / spread]
    finite = np.isfinite(bound)
    fit = linprog(
        np.zeros(len(x)),
        A_ub=np.vstack([z, -z])[finite],
        b_ub=bound[finite],
        A_eq=np.ones((1, len(x))),
        b_eq=[1],
        bounds=limits,
    )
    assert fit.status in (0, 2), fit.message
    return fit.status == 0


def proportional_fitting(codes, shares, prior, sweeps=2000):
    weights = prior / prior.sum()
    for _ in range(sweeps):
        for code, share in zip(codes, shares, strict=True):
            weights = weights * (share / np.bincount(code, weights))[code]
    return weights
