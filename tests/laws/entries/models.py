"""Every model but the GLM."""

import jax
import numpy as np

from expfam_jax import families as F
from expfam_jax import kernels as K
from expfam_jax import models as M
from tests.laws.call import Call, first_column
from tests.laws.entries.kernels import LENGTHS, with_lengths

RNG, KEY = np.random.default_rng(1), jax.random.key(0)
X, NEW, WEIGHTS = RNG.normal(size=(16, 2)), RNG.normal(size=(3, 2)), RNG.uniform(1, 2, 16)
Y = np.sin(X[:, 0]) + 0.4 * X[:, 1] + 0.2 * RNG.normal(size=16)
CLASSES = np.digitize(Y, [-0.3, 0.4])
CLUSTERED = RNG.normal(size=16) + 5.0 * (np.arange(16) // 3 % 3 == 0)
SPINS = RNG.integers(0, 3, (120, 3))


def methods(*names):
    def method(name):
        return lambda fit, new: getattr(fit, name)(new)

    return {name: method(name) for name in names}


def field(name):
    return {name: lambda fit: getattr(fit, name)}


def less_log(value, a, b):
    return value - np.log(a)


def on_points(name, of, make, uses, inputs=None, **options):
    """For a model of an RBF on the points."""
    given = {"lengthscale": LENGTHS, "x": X, "new": NEW} | (inputs or {})
    rows = tuple(name for name in ("x", "y", "weights") if name in given)
    usual = {"units": with_lengths("x", "new"), "columns": ("x", "new"), "rows": rows}
    return Call(f"models.{name}", make, given, uses, of=f"models.{of}", **(usual | options))


def ridge(name, *, sparse=False, **options):
    def make(lengthscale, x, y, alpha, weights, new):
        k, centres = K.RBF(lengthscale), new if sparse else None
        return M.kernel_ridge(k, x, y, alpha=alpha, weights=weights, inducing=centres, **options)

    return on_points(
        name,
        "RidgeFit",
        make,
        methods("predict"),
        {"y": Y, "alpha": 0.3, "weights": WEIGHTS},
        weights="weights",
        repeats=True,
        hard=({"alpha": 0.0, "x": X[[0, 1] * 8]},),
    )


def fixed_process(lengthscale, x, y, noise, mean):
    return M.gaussian_process(K.RBF(lengthscale), x, y, noise=noise, mean=mean, optimize=False)


def sparse_process(lengthscale, x, y, noise, new):
    return M.gaussian_process(K.RBF(lengthscale), x, y, noise=noise, optimize=False, inducing=new)


def growing_process(lengthscale, x, y):
    return M.gaussian_process(K.RBF(lengthscale), x, y, noise=0.2, optimize=False, capacity=40)


def latent(name, of, make, more, **options):
    """Of two normal clusters."""
    return Call(
        f"models.{name}",
        make,
        {"x": CLUSTERED, "new": np.array([0.4, 2.9, 4.8])} | options.pop("inputs", {}),
        methods("log_prob", "responsibilities", "predict") | more,
        of=f"models.{of}",
        traced=False,  # it cannot be differentiated; its own tests trace it
        tolerance=1e-5,
        draws=("sample",),
        units=first_column("x", "new"),
        hard=({"x": np.repeat([0.0, 1.0], 8)},),
        **options,
    )


def spins(name, make, values):
    return Call(
        f"models.{name}",
        make,
        {"spins": values, "weights": RNG.uniform(1, 2, len(values)), "new": values[:4]},
        {"member": lambda fit, new: fit.member.log_prob(new)},
        of="models.SpinFit",
        traced=False,
        tolerance=1e-7,
        rows=("spins", "weights"),
        columns=("spins", "new"),
        weights="weights",
        repeats=True,
        rescales=True,
    )


POSTERIOR = methods("predict", "variance", "covariance") | field("log_marginal_likelihood")
SCORED = methods("decision_function", "predict")
TESTED = {"statistic": lambda t: t.statistic, "p_value": lambda t: (t.p_value, t.null)}

CALLS = [
    ridge("kernel_ridge"),
    ridge("kernel_ridge by cg", intercept=True, solver="cg", tol=1e-11),
    ridge("kernel_ridge on centres", sparse=True, intercept=True),
    on_points(
        "gaussian_process on centres",
        "GaussianProcessFit",
        sparse_process,
        methods("predict", "variance") | field("log_marginal_likelihood"),
        {"y": Y, "noise": 0.2},
        hard=({"new": NEW[[0, 0, 1]]},),
    ),
    on_points(
        "gaussian_process with room",
        "GaussianProcessFit",
        growing_process,
        {
            "update": lambda fit, new, seen: fit.update(new, seen).predict(new),
            "sample": lambda fit, new: fit.sample(KEY, new, features=8),
        },
        {"y": Y, "seen": Y[:3]},
        exempt={"rows": ("sample",), "columns": ("sample",)},
    ),
    on_points(
        "gaussian_process",
        "GaussianProcessFit",
        fixed_process,
        POSTERIOR,
        {"y": Y, "noise": 0.2, "mean": 0.1},
        hard=({"noise": 0.0, "x": X[[0, 1] * 8]},),
    ),
    on_points(
        "gaussian_process optimised",
        "GaussianProcessFit",
        lambda x, y: M.gaussian_process(K.Matern52(np.ones(2)), x, y),
        POSTERIOR,
        {"y": Y},
        traced=False,
        tolerance=1e-5,
        hard=({"y": np.ones(16)}, {"y": X[:, 0]}),
    ),
    on_points(
        "kernel_pca",
        "PCAFit",
        lambda lengthscale, x: M.kernel_pca(K.RBF(lengthscale), x, components=2),
        methods("transform") | field("eigenvalues") | field("scores"),
        per_row=("scores",),
        hard=({"x": X[[0] * 16]},),
    ),
    on_points(
        "svm",
        "SVMFit",
        lambda lengthscale, x, y, weights: M.svm(
            K.RBF(lengthscale), x, y, sample_weight=weights, tol=1e-5
        ),
        SCORED,
        {"y": CLASSES, "weights": WEIGHTS},
        traced=False,
        tolerance=1e-5,
        weights="weights",
        repeats=True,
    ),
    on_points(
        "svr",
        "SVRFit",
        lambda lengthscale, x, y, weights: M.svr(
            K.RBF(lengthscale), x, y, weights=weights, tolerance=1e-5
        ),
        methods("predict"),
        {"y": Y, "weights": WEIGHTS},
        traced=False,
        tolerance=1e-5,
        weights="weights",
        repeats=True,
    ),
    on_points(
        "perceptron",
        "PerceptronFit",
        lambda lengthscale, x, y: M.perceptron(K.RBF(lengthscale), x, y),
        SCORED,
        {"y": CLASSES},
        traced=False,
        rows=(),  # it visits them in order
    ),
    on_points(
        "mmd",
        "PermutationTest",
        lambda lengthscale, x, new: M.mmd(K.RBF(lengthscale), x, new, key=KEY, permutations=9),
        TESTED,
        draws=("p_value",),
    ),
    on_points(
        "hsic",
        "PermutationTest",
        lambda lengthscale, x, y: M.hsic(
            K.RBF(lengthscale), x, y, k_y=K.RBF(), key=KEY, permutations=9
        ),
        TESTED,
        {"y": Y},
        draws=("p_value",),
        columns=(),
    ),
    Call(
        "models.kernel_family",
        lambda lengthscale, x, alpha: M.kernel_family(
            K.RBF(lengthscale), x, key=KEY, alpha=alpha, rank=5, nodes=2048
        ),
        {"lengthscale": np.array([1.3]), "x": Y[:5] * 3, "alpha": 0.8, "new": NEW[:, 0]},
        methods("log_prob")
        | {
            "member": lambda fit, new: fit.member.log_prob(new),
            "sample": lambda fit: fit.sample(KEY, 3),
        },
        of="models.KernelFamilyFit",
        tolerance=1e-5,
        draws=("sample",),
        units=with_lengths("x", "new"),
        in_units={"log_prob": less_log, "member": less_log},
        rows=("x",),
    ),
    latent(
        "mixture",
        "MixtureFit",
        lambda x, weights: M.mixture(F.Normal, x, 2, key=KEY, weights=weights),
        {"sample": lambda fit: fit.sample(KEY, 3)},
        inputs={"weights": WEIGHTS},
        in_units={"log_prob": less_log},
        rows=("x", "weights"),
        weights="weights",
        repeats=True,
        rescales=True,
    ),
    latent(
        "hmm",
        "HMMFit",
        lambda x: M.hmm(F.Normal, x, 2, key=KEY),
        {
            "posterior": lambda fit, new: fit.posterior(new).marginals(),
            "sample": lambda fit: fit.sample(KEY, 3),
        },
        in_units={"log_prob": lambda value, a, b: value - 3 * np.log(a)},
    ),
    Call(
        "models.crf",
        lambda x, y, alpha: M.crf(x, y, alpha=alpha, tolerance=1e-7),
        {"x": X, "y": CLASSES, "alpha": 0.7, "new": NEW},
        methods("predict", "marginals")
        | {
            "log_prob": lambda fit, new: fit.log_prob(new, [0, 2, 1]),
            "posterior": lambda fit, new: fit.posterior(new).marginals(),
        },
        of="models.CRFFit",
        traced=False,
        tolerance=1e-6,
        exempt={"transforms": ("*",)},
        columns=("x", "new"),
    ),
    spins("ising", lambda spins, weights: M.ising(spins, weights=weights), 2 * (SPINS % 2) - 1),
    spins("potts", lambda spins, weights: M.potts(spins, weights=weights), SPINS),
]
