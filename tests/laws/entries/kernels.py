"""Kernels, their algebra, matrices, checks and feature maps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from expfam_jax import families as F
from expfam_jax import kernels as K
from tests.laws.call import Call, first_column

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW, V = RNG.normal(size=(7, 2)), RNG.normal(size=(3, 2)), RNG.normal(size=7)
LENGTHS = np.array([0.9, 1.7])
POINTS = {"x": X, "new": NEW}


def with_lengths(*names, lengths=("lengthscale",)):
    """`units` for points, whose lengthscales change with them."""

    def change(inputs, a, b):
        rows = {name: np.atleast_2d(inputs[name]) for name in lengths}
        scaled = {n: v[0] for n, v in first_column(*lengths)(rows, a, 0).items()}
        return first_column(*names)(inputs, a, b) | scaled

    return change


def kernel(name, make, inputs=None, **options):
    uses = {
        "kernels.gram": lambda k, x, new: K.gram(k, new, x),
        "kernels.Kernel.__call__": lambda k, x, new: k(new[0], x[0]),
    }
    return Call(f"kernels.{name}", make, POINTS | (inputs or {}), uses, **options)


def stationary(name):
    cls, units = getattr(K, name), with_lengths("x", "new")
    return kernel(name, lambda lengthscale: cls(lengthscale), {"lengthscale": LENGTHS}, units=units)


def cauchy(lengthscale, a, b):
    return 1 / (1 + jnp.sum(((a - b) / lengthscale) ** 2))


def waves(frequency, point):
    return jnp.sin(frequency * point)


def algebra(lengthscale, weight):
    smooth = K.RBF(lengthscale)
    return weight + (weight * smooth + K.Matern32().on_columns(1) * smooth) ** 2


def on_points(name, make, uses=None, inputs=None, **options):
    """For a call that takes an RBF and the points."""
    given = POINTS | {"lengthscale": LENGTHS} | (inputs or {})
    options = {"units": with_lengths("x", "new"), "columns": ("x", "new")} | options
    return Call(f"kernels.{name}", make, given, **({"uses": uses} if uses else {}), **options)


def products(phi, new):
    return phi.transform(new) @ phi.transform(new).T


MAPPED = {"kernels.FeatureMap.transform": lambda phi, new: phi.transform(new)}
OPERATORS = "__add__", "__radd__", "__mul__", "__rmul__", "__pow__", "on_columns"

CALLS = [
    *map(stationary, ["RBF", "Matern12", "Matern32", "Matern52", "Laplacian"]),
    kernel(
        "RationalQuadratic",
        lambda lengthscale, alpha: K.RationalQuadratic(lengthscale, alpha=alpha),
        {"lengthscale": LENGTHS, "alpha": 1.3},
        units=with_lengths("x", "new"),
    ),
    kernel(
        "Periodic",
        lambda lengthscale, period: K.Periodic(lengthscale, period=period),
        {"lengthscale": 1.2, "period": 3 * LENGTHS},
        units=with_lengths("x", "new", lengths=["period"]),
    ),
    kernel(
        "ChiSquared", lambda gamma: K.ChiSquared(gamma), {"gamma": 0.7, "x": X**2, "new": NEW**2}
    ),
    kernel("Constant", lambda value: K.Constant(value), {"value": 0.7}),
    kernel("Linear", lambda: K.Linear()),
    kernel("Cosine", lambda: K.Cosine()),
    kernel(
        "Polynomial",
        lambda scale, offset: K.Polynomial(3, scale=scale, offset=offset),
        {"scale": 0.7, "offset": 1.2},
    ),
    kernel(
        "Sigmoid",
        lambda scale, offset: K.Sigmoid(scale=scale, offset=offset),
        {"scale": 0.7, "offset": -0.2},
    ),
    kernel(
        "Kernel.__add__",
        algebra,
        {"lengthscale": LENGTHS, "weight": 0.6},
        covers=tuple(f"kernels.Kernel.{name}" for name in OPERATORS),
        units=with_lengths("x", "new"),
    ),
    kernel(
        "from_function",
        lambda lengthscale: K.from_function(Partial(cauchy, lengthscale)),
        {"lengthscale": LENGTHS},
        units=with_lengths("x", "new"),
    ),
    kernel(
        "from_features",
        lambda frequency: K.from_features(Partial(waves, frequency)),
        {"frequency": LENGTHS},
    ),
    kernel(
        "Kernel.on_transformed",
        lambda frequency: K.RBF().on_transformed(Partial(waves, frequency)),
        {"frequency": LENGTHS},
    ),
    kernel(
        "Fisher",
        lambda loc, scale: K.Fisher(F.MultivariateNormalDiag(loc[0], scale)),
        {"loc": np.array([[0.3, -0.4]]), "scale": LENGTHS},
        units=with_lengths("x", "new", "loc", lengths=["scale"]),
    ),
    Call(
        "kernels.Bhattacharyya",
        lambda: K.Bhattacharyya(),
        {"loc": V, "scale": 1 + X[:, 0] ** 2},
        {"kernels.gram": lambda k, loc, scale: K.gram(k, F.Normal(loc, scale))},
        units=lambda given, a, b: {"loc": a * given["loc"] + b, "scale": a * given["scale"]},
    ),
    on_points("gram", lambda lengthscale, x, new: K.gram(K.RBF(lengthscale), x, new), pytree=False),
    on_points(
        "matvec",
        lambda lengthscale, x, v, new: K.matvec(K.RBF(lengthscale), new, v, x),
        inputs={"v": V},
        rows=("x", "v"),
        columns=("new", "x"),
        pytree=False,
    ),
    on_points(
        "gram_centred_on_feature_mean",
        lambda lengthscale, x, new: K.gram_centred_on_feature_mean(K.RBF(lengthscale), x, new),
        pytree=False,
    ),
    on_points(
        "kernel_centred_on_point",
        lambda lengthscale, x: K.kernel_centred_on_point(K.RBF(lengthscale), x),
        {"kernels.gram": lambda k, new: K.gram(k, new)},
        rows=("x",),
    ),
    Call(
        "kernels.median_lengthscale",
        lambda x: K.median_lengthscale(x),
        {"x": V},
        pytree=False,
        exempt={"derivatives": ("*",)},  # a heuristic, which is documented to have none
        units=first_column("x"),
        in_units={"result": lambda value, a, b: a * value},
        rows=("x",),
    ),
    Call(
        "kernels.polynomial_features",
        lambda scale, offset: K.polynomial_features(K.Polynomial(scale=scale, offset=offset)),
        {"scale": 0.7, "offset": 1.2, "new": NEW},
        MAPPED | {"kernels.FeatureMap.__call__": lambda phi, new: phi(new[0])},
    ),
    on_points(
        "sample_features",
        lambda lengthscale, x: K.sample_features(K.RBF(lengthscale), x),
        MAPPED,
        traced=False,
        rows=("x",),
    ),
    on_points(
        "random_fourier_features",
        lambda lengthscale, x: K.random_fourier_features(K.RBF(lengthscale), x, KEY, size=8),
        {"kernels.FeatureMap.transform": products},
        draws=("kernels.FeatureMap.transform",),
    ),
    on_points(
        "nystrom",
        lambda lengthscale, x: K.nystrom(K.RBF(lengthscale), x, KEY, rank=7),
        {"kernels.FeatureMap.transform": products},  # at full rank, the same for any landmarks
        rows=("x",),
    ),
    Call(
        "kernels.check_psd",
        lambda matrix: K.check_psd(matrix),
        {"matrix": X.T @ X},
        {"min_eigenvalue": lambda r: r.min_eigenvalue, "ok": lambda r: r.ok},
        of="kernels.PSDReport",
        covers=("kernels.PSDReport.__bool__",),
        hard=({"matrix": np.array([[1.0, np.inf], [np.inf, 1.0]])},),
    ),
    Call(
        "kernels.find_counterexample",
        lambda offset: K.find_counterexample(K.Sigmoid(offset=offset), 2, trials=4),
        {"offset": -0.5},
        {"kernels.Counterexample.matrix": lambda c: (c.matrix, c.points, c.min_eigenvalue)},
        traced=False,
    ),
]
