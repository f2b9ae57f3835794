import numpy as np

from expfam_jax import estimators, kernels
from tests.laws.call import Call, first_column

RNG = np.random.default_rng(0)
X, NEW, W = RNG.normal(size=(24, 2)), RNG.normal(size=(4, 2)), RNG.uniform(1, 2, 24)
VALUES = np.sin(X[:, 0]) + X[:, 1] + RNG.normal(size=24) / 2
CLASSES, COUNTS = (VALUES > 0) * 1, RNG.poisson(3 * W)


def on_new(*methods):
    return {name: lambda fit, new, name=name: getattr(fit, name)(new) for name in methods}


def entry(name, make, y, uses, *, weighted=True, **laws):
    """An estimator is no pytree. A kernel has a lengthscale, so only shifts leave it the same."""
    owner, inputs = f"estimators.{name.split()[0]}", {"x": X, "y": y, "w": W}
    inputs = {n: v for n, v in inputs.items() if v is not None and (weighted or n != "w")}
    if y is not None:
        uses |= {"score": lambda fit, x, y: fit.score(x, y)}
    kernel = not name.startswith("GLM")
    defaults = {"rows": tuple(inputs), "scales": not kernel, "tolerance": 1e-7}
    if weighted:
        defaults |= {"weights": "w", "repeats": True, "exempt": {"repeats": ("score",)}}
    return Call(
        f"estimators.{name}",
        make,
        inputs | {"new": NEW},
        of=owner,
        uses=uses,
        covers=tuple(f"{owner}.{m}" for m in ["fit"] + ["get_params", "set_params"] * kernel),
        traced=False,
        pytree=False,
        units=first_column("x", "new"),
        columns=("x", "new"),
        **defaults | laws,
    )


def with_kernel(kind, **options):
    given = kind(kernel=kernels.RBF(1.0), **options)
    return given.set_params(kernel__lengthscale=2 * given.get_params()["kernel__lengthscale"])


CALLS = [
    entry(
        "GLM",
        lambda x, y, w: estimators.GLM("bernoulli", weight_kind="frequency").fit(x, y, w),
        CLASSES,
        on_new("predict", "predict_proba")
        | {"standard_errors_": lambda fit: fit.standard_errors_[1]},
    ),
    entry(
        "GLM with sampling weights",
        lambda x, y, w: estimators.GLM("poisson", weight_kind="sampling").fit(x, y, w),
        COUNTS,
        on_new("predict") | {"standard_errors_": lambda fit: fit.standard_errors_[1]},
        repeats=False,
        rescales=True,
    ),
    entry(
        "SVC",
        lambda x, y, w: with_kernel(estimators.SVC, tol=1e-10).fit(x, y, w),
        CLASSES,
        on_new("predict", "decision_function"),
    ),
    # Its folds follow the order of the rows, and would part a row from its copy.
    entry(
        "SVC with probabilities",
        lambda x, y, w: with_kernel(estimators.SVC, tol=1e-10, probability=True).fit(x, y, w),
        CLASSES,
        on_new("predict_proba", "predict_log_proba"),
        rows=(),
        weights=None,
        repeats=False,
    ),
    entry(
        "SVR",
        lambda x, y, w: with_kernel(estimators.SVR, tol=1e-10).fit(x, y, w),
        VALUES,
        on_new("predict"),
    ),
    entry(
        "KernelRidge",
        lambda x, y, w: with_kernel(estimators.KernelRidge, fit_intercept=True).fit(x, y, w),
        VALUES,
        on_new("predict"),
    ),
    # Its mistakes depend on the order of the rows.
    entry(
        "KernelPerceptron",
        lambda x, y: with_kernel(estimators.KernelPerceptron).fit(x, y),
        (X[:, 0] > 0) * 1,
        on_new("predict", "decision_function"),
        weighted=False,
        rows=(),
    ),
    entry(
        "KernelPCA",
        lambda x: with_kernel(estimators.KernelPCA, n_components=2, fit_inverse_transform=True).fit(
            x
        ),
        None,
        on_new("transform")
        | {
            "fit_transform": lambda fit, x: fit.fit_transform(x),
            "inverse_transform": lambda fit, new: fit.inverse_transform(fit.transform(new)),
        },
        weighted=False,
        per_row=("fit_transform",),
        exempt={"units": ("inverse_transform",)},  # scikit-learn's ridge, which shrinks towards 0
    ),
]
