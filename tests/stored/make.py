"""Pickles written by each release, with the results that they gave then.

f777d1c could not pickle densities, nor families from `on_interval`. To write a release's archive
again, with the oldest supported JAX:

    mkdir ../release && git archive f777d1c expfam_jax | tar -xC ../release
    PYTHONPATH=../release:. python -P -m tests.stored.make f777d1c
"""

import pickle
import sys
import warnings
import zipfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import expfam_jax
from expfam_jax import estimators, kernels, maxent, models
from expfam_jax import families as F
from tests.stored import user

SAMPLES = {}
"""By name, a function that builds the object, and one that uses it and returns a list."""

rng = np.random.RandomState(0)  # whose stream never changes
N = 60
X, NEW = rng.normal(size=(N, 2)), rng.normal(size=(4, 2)) / 2
Y = X @ [1.0, -0.5] + rng.normal(size=N)
CLASSES, COUNTS = np.digitize(Y, [-0.6, 0.6]), rng.poisson(np.exp(X[:, 0] / 2))
THIRDS = np.digitize(X[:, 0], [-0.5, 0.5])
TABLE = {
    "age": 40 + 10 * X[:, 0],
    "size": X[:, 1],
    "pay": Y,
    "region": rng.choice(["N", "S", "W"], N),
    "sex": rng.choice(["f", "m"], N),
    "treat": (rng.rand(N) < 0.35).astype(int),
    "school": np.arange(N) // 5,
    "type": np.arange(N) // 30,
    "w": rng.uniform(1, 3, N),
    "visits": COUNTS,
}
DESIGN = {"cluster": "school", "strata": "type"}
SPD = np.array([[2.0, 0.5], [0.5, 1.0]])


def key():
    return jax.random.key(0)


def add(group, use, **builders):
    SAMPLES.update({f"{group}/{name}": (build, use) for name, build in builders.items()})


def read(thing, names):
    return [getattr(thing, name) for name in names.split()]


def draws(thing):
    """A sampler may change its stream, so only the form of its draws is kept."""
    x = thing.sample(key(), (3,))
    return [x.shape, np.isfinite(x).all()]


def rayleigh():
    functions = {"log_partition": user.log_partition, "statistic": user.square}
    return F.Family(**functions, init=[-1.0], log_base=user.log, sampler=user.sampler)


def use_member(x, d):
    again = d.family.from_natural(d.natural)
    return [d.log_prob(x), d.natural, again.log_prob(x), d.family.mean_parameters(d.natural)]


MEMBERS = {
    "Bernoulli": (1, lambda: F.Bernoulli(probs=[0.2, 0.7])),
    "Beta": (0.3, lambda: F.Beta(2.0, 3.0)),
    "Binomial": (3, lambda: F.Binomial(10, 0.4)),
    "Categorical": (2, lambda: F.Categorical(probs=[0.2, 0.3, 0.5])),
    "Chi": (1.5, lambda: F.Chi(3.0)),
    "ChiSquare": (1.5, lambda: F.ChiSquare(3.0)),
    "ContinuousBernoulli": (0.3, lambda: F.ContinuousBernoulli(0.5)),
    "Dirichlet": ([0.2, 0.3, 0.5], lambda: F.Dirichlet([1.0, 2.0, 3.0])),
    "Exponential": (1.5, lambda: F.Exponential(2.0)),
    "Gamma": (1.5, lambda: F.Gamma([2.0, 0.5], 3.0)),
    "Geometric": (2, lambda: F.Geometric(probs=0.3)),
    "InverseGamma": (1.5, lambda: F.InverseGamma(3.0, 2.0)),
    "InverseGaussian": (1.5, lambda: F.InverseGaussian(1.0, 2.0)),
    "InverseWishart": (np.eye(2), lambda: F.InverseWishart(5.0, SPD)),
    "Laplace": (1.5, lambda: F.Laplace(1.0, 2.0)),
    "LogNormal": (1.5, lambda: F.LogNormal(0.2, 0.7)),
    "Logarithmic": (2, lambda: F.Logarithmic(probs=0.4)),
    "Multinomial": ([1, 1, 3], lambda: F.Multinomial(5, probs=[0.2, 0.3, 0.5])),
    "MultivariateNormal": (NEW, lambda: F.MultivariateNormal([0.0, 1.0], SPD)),
    "MultivariateNormalDiag": (NEW, lambda: F.MultivariateNormalDiag([0.0, 1.0], [1.0, 2.0])),
    "MultivariateNormalIsotropic": (NEW, lambda: F.MultivariateNormalIsotropic([0.0, 1.0], 2.0)),
    "NegativeBinomial": (2, lambda: F.NegativeBinomial(4, probs=0.4)),
    "Normal": (1.5, lambda: F.Normal(1.0, 2.0)),
    "NormalGamma": ([0.5, 1.5], lambda: F.NormalGamma(0.0, 2.0, 3.0, 1.5)),
    "NormalWishart": (
        np.vstack([NEW[0], SPD]),
        lambda: F.NormalWishart([0.0, 1.0], 2.0, 4.0, SPD),
    ),
    "Pareto": (1.5, lambda: F.Pareto(1.0, 3.0)),
    "Poisson": (2, lambda: F.Poisson(3.0)),
    "Product": ([0.5, 2], lambda: F.Product(F.Normal(1.0, 2.0), F.Poisson(3.0))),
    "Rayleigh": (1.5, lambda: F.Rayleigh(2.0)),
    "VonMises": (0.5, lambda: F.VonMises(1.0, 2.0)),
    "VonMisesFisher": ([0.6, 0.8, 0.0], lambda: F.VonMisesFisher([0.0, 1.0, 0.0], 2.0)),
    "Weibull": (1.5, lambda: F.Weibull(2.0, 1.5)),
    "Wishart": (np.eye(2), lambda: F.Wishart(5.0, SPD)),
    "precision": (NEW, lambda: F.MultivariateNormal([0.0, 1.0], precision_matrix=SPD)),
    "fitted": (1.5, lambda: F.Gamma.fit(TABLE["w"])),
    "own": (1.5, lambda: rayleigh().fit(TABLE["w"])),
    "on_points": (2, lambda: F.on_points(user.powers, np.arange(5.0)).from_natural([0.5, -0.2])),
    "rows": (2, lambda: maxent.family(X).from_natural([0.5, -0.2])),
}
for name, (point, build) in MEMBERS.items():
    add("members", partial(use_member, point), **{name: build})

add(
    "families",
    lambda f: [f.fit(COUNTS + 1.0).natural, *draws(f.fit(COUNTS + 1.0))],
    own=rayleigh,
    binomial=lambda: F.Binomial(20, 0.0).family,
    on_points=lambda: F.on_points(user.identity, np.arange(20.0)),
)
add(
    "families",
    lambda s: [s.count, s.merge(s).fit().natural],
    summary=lambda: F.Gamma.summarize(TABLE["w"]),
    matrix_summary=lambda: F.MultivariateNormal.summarize(X),
    own_summary=lambda: rayleigh().summarize(TABLE["w"]),
    product_summary=lambda: F.Product.summarize(np.c_[Y, COUNTS], parts=[F.Normal, F.Poisson]),
)
add(
    "families",
    lambda r: [r.member.log_prob(1.0), r.ok, *jax.tree.leaves(r.standard_errors)],
    with_errors=lambda: F.Normal.fit_with_errors(Y),
)
add(
    "families",
    lambda c: [c.posterior(COUNTS).natural, c.update(COUNTS).log_predictive(2)],
    conjugate=lambda: F.Conjugate(F.Binomial, F.Beta(1.0, 2.0), total_count=20),
    updated=lambda: F.Conjugate(F.Normal, F.NormalGamma(0.0, 2.0, 3.0, 1.5)).update(Y),
)
add(
    "families",
    lambda p: [p.update(TABLE["w"]).mode().natural],
    prior=lambda: F.ConjugatePrior(rayleigh(), mean=[2.0], count=10),
)
add(
    "families",
    lambda r: read(r, "ok z"),
    report=lambda: F.check_moments(F.Normal(0.0, 1.0), key(), 1000),
)

NAMED = """RBF Matern12 Matern32 Matern52 RationalQuadratic Laplacian Periodic ChiSquared Linear
    Polynomial Sigmoid Cosine Constant"""
add(
    "kernels",
    lambda k: [kernels.gram(k, abs(NEW)), (2.0 * k)(*abs(NEW[:2]))],
    **{name: getattr(kernels, name) for name in NAMED.split()},
    algebra=lambda: (2.0 * kernels.RBF([1.0, 2.0]) + kernels.Linear().on_columns(0)) ** 2,
    function=lambda: kernels.from_function(user.cauchy),
    partial=lambda: kernels.from_function(jax.tree_util.Partial(user.decaying, 0.5)),
    transformed=lambda: kernels.RBF().on_transformed(user.identity),
    features=lambda: kernels.from_features(kernels.nystrom(kernels.RBF(), X, key(), rank=8)),
    centred=lambda: kernels.kernel_centred_on_point(kernels.RBF(), X),
    fisher=lambda: kernels.Fisher(F.MultivariateNormal([0.0, 1.0], SPD)),
    bhattacharyya=lambda: kernels.Bhattacharyya(F.Categorical([0.0, 0.0, 0.0]).family),
)
add(
    "features",
    lambda phi: [phi.transform(NEW), phi(NEW[0])],
    polynomial=lambda: kernels.polynomial_features(kernels.Polynomial()),
    fourier=lambda: kernels.random_fourier_features(kernels.RBF(), X, key(), size=8),
    sample=lambda: kernels.sample_features(kernels.RBF(), X[:8]),
    nystrom=lambda: kernels.nystrom(user.cauchy, X, key(), rank=8),
)
add("kernels", lambda r: [bool(r), r.witness], report=lambda: kernels.check_psd(SPD - 1))

add(
    "models",
    lambda m: [m.decision_function(NEW), m.predict(NEW), m.ok, m.support],
    svm=lambda: models.svm(kernels.RBF(), X, Y > 0),
    svm_classes=lambda: models.svm(user.cauchy, X, CLASSES),
    perceptron=lambda: models.perceptron(kernels.RBF(0.2), X, THIRDS),
)
add(
    "models",
    lambda m: [m.predict(F.Normal(NEW[:, 0], 1.0))],
    on_members=lambda: models.kernel_ridge(kernels.Bhattacharyya(), F.Normal(X[:, 0], 1.0), Y),
)
add(
    "models",
    lambda m: [m.predict(NEW), m.ok, m.solver],
    ridge=lambda: models.kernel_ridge(kernels.RBF(), X, Y),
    ridge_cg=lambda: models.kernel_ridge(user.cauchy, X, Y, solver="cg"),
)
add(
    "models",
    lambda m: [m.transform(NEW), m.eigenvalues, m.scores],
    pca=lambda: models.kernel_pca(kernels.RBF(), X, components=2),
)
add(
    "models",
    lambda t: read(t, "statistic p_value"),
    mmd=lambda: models.mmd(kernels.RBF(), X, NEW, key=key(), permutations=19),
)
add(
    "models",
    lambda m: [m.log_prob(NEW[:, 0]), m.member.log_prob(0.5), m.log_partition, *draws(m)],
    kernel_family=lambda: models.kernel_family(kernels.RBF(2.0), Y, key=key(), rank=6, nodes=1024),
)
add(
    "models",
    lambda d: [d.log_prob(0.5), *draws(d)],
    kernel_member=lambda: SAMPLES["models/kernel_family"][0]().member,
)
add(
    "models",
    lambda m: [m.log_prob([1, 4]), m.responsibilities([1, 4]), m.predict([1, 4]), m.bic, *draws(m)],
    mixture=lambda: models.mixture(F.Poisson, COUNTS * (1 + 4 * TABLE["treat"]), 2, key=key()),
    normal_mixture=lambda: models.mixture(F.Normal, Y + 6 * TABLE["treat"], 2, key=key()),
)


def columns(table):
    return [np.asarray(table[name]) for name in sorted(table)]


def use_glm(x, fit, **options):
    figures = read(fit, "coefficients intercept standard_errors covariance deviance aic ok")
    natural = fit.distribution(x, **options).natural
    return [*figures, fit.predict(x, **options), natural, *columns(fit.table())]


add(
    "glm",
    partial(use_glm, NEW),
    normal=lambda: models.glm("normal", X, Y, weights=TABLE["w"]),
    bernoulli=lambda: models.glm("bernoulli", X, Y > 0, alpha=0.1),
    poisson=lambda: models.glm("poisson", jnp.asarray(X), jnp.asarray(COUNTS)),
    categorical=lambda: models.glm("categorical", X, CLASSES),
    gamma=lambda: models.glm("gamma", X, TABLE["w"]),
    inverse_gaussian=lambda: models.glm(F.InverseGaussian, X, TABLE["w"]),
    own=lambda: models.glm(rayleigh(), X, TABLE["w"]),
)
add(
    "glm",
    partial(use_glm, NEW, total_count=20),
    binomial=lambda: models.glm("binomial", X, COUNTS, total_count=20),
    multinomial=lambda: models.glm(
        F.Multinomial, X, np.c_[COUNTS, CLASSES, 20 - COUNTS - CLASSES], total_count=20
    ),
)
add(
    "glm",
    partial(use_glm, {"age": [30.0, 50.0], "size": [0.0, 1.0]}, offset=0.0),
    table=lambda: models.glm(
        "poisson", {n: TABLE[n] for n in ("age", "size", "w", "visits")}, "visits", offset="w"
    ),
)

add(
    "maxent",
    lambda s: read(s, "weights multipliers log_partition entropy kl ok"),
    solution=lambda: maxent.solve(X, [0.2, -0.1]),
    bounded_solution=lambda: maxent.solve(X, [0.2, maxent.Interval(0.3)], ratio_bounds=(0.5, 2)),
)
add(
    "maxent",
    lambda targets: [maxent.calibrate(TABLE, targets, population=100).weights],
    targets=lambda: {
        "age": maxent.Within(42, 1),
        "size": maxent.Soft(0.3, 0.1),
        "pay": maxent.Total(maxent.Interval(lower=20)),
    },
)

WEIGHTS = "weights boundary excluded effective_sample_size design_effect max_weight"


def figures(estimate):
    return [estimate.estimate, estimate.standard_error]


def use_calibration(rows, c, prior=None):
    by = c.mean(Y, by=TABLE["treat"], cluster=TABLE["school"], strata=TABLE["type"])
    return [
        *read(c, f"{WEIGHTS} multipliers log_partition entropy kl population_weights"),
        *figures(c.mean(Y)),
        *figures(by),
        *(figures(c.total(Y)) if c.population else []),
        *columns(c.balance_table()),
        c.weigh(rows, prior=prior),
    ]


def used(build, use):
    """With whatever its methods have cached."""
    thing = build()
    use(thing)
    return thing


def add_with_caches(group, use, **builders):
    add(group, use, **builders)
    add(group, use, **{f"{n}_used": partial(used, build, use) for n, build in builders.items()})


MARGINS = {"region": {"N": 0.3, "S": 0.4, "W": 0.3}, "sex": {"f": 0.5, "m": 0.5}}
CROSSED = {("sex", "treat"): {("f", 0): 30, ("f", 1): 20, ("m", 0): 35, ("m", 1): 15}}
SPARSE = scipy.sparse.csr_array(X * (X > 0))
SHARES = np.c_[CLASSES == 0, CLASSES == 1].astype(float)
add_with_caches(
    "calibrations",
    partial(use_calibration, NEW),
    array=lambda: maxent.calibrate(X, [0.2, -0.1]),
    ratio_bounds=lambda: maxent.calibrate(X, [0.2, -0.1], ratio_bounds=(0.6, 1.5)),
    intervals=lambda: maxent.calibrate(X, [maxent.Interval(0.2), maxent.Interval(upper=1)]),
    soft=lambda: maxent.calibrate(X, maxent.Soft([0.2, -0.1], [0.1, 0.1])),
)
add_with_caches(
    "calibrations",
    partial(use_calibration, NEW, prior=np.ones(4)),
    zero_prior=lambda: maxent.calibrate(X, [0.2, -0.1], prior=TABLE["w"] * (np.arange(N) > 2)),
)
add_with_caches(
    "calibrations",
    partial(use_calibration, SPARSE[:4]),
    sparse=lambda: maxent.calibrate(SPARSE, [0.5, 0.4]),
)
add_with_caches(
    "calibrations",
    partial(use_calibration, SHARES[:6]),
    boundary=lambda: maxent.calibrate(SHARES, [0.4, 0.6]),
)
add_with_caches(
    "calibrations",
    lambda c: [*use_calibration(TABLE, c), *figures(c.mean("pay", by="sex", **DESIGN))],
    margins=lambda: maxent.calibrate(TABLE, MARGINS),
    crossed=lambda: maxent.calibrate(TABLE, CROSSED),
    numbers=lambda: maxent.calibrate(TABLE, {"age": 41.0, "size": maxent.Within(0.3, 0.1)}),
    mixed=lambda: maxent.calibrate(TABLE, MARGINS | {"age": 41.0}, prior="w", population=500),
    bounded_margins=lambda: maxent.calibrate(TABLE, MARGINS, ratio_bounds=(0.6, 1.5)),
    empty_level=lambda: maxent.calibrate(TABLE, {"region": {"N": 0.4, "S": 0.6, "W": 0.0}}),
)
add(
    "maxent",
    lambda e: [*figures(e), *figures(e["S"]), list(e)],
    estimate=lambda: maxent.calibrate(TABLE, MARGINS).mean("pay", by="region"),
)
add("maxent", columns, table=lambda: maxent.calibrate(TABLE, MARGINS).balance_table())


def use_balance(b):
    effects = [b.means("pay"), b.contrasts("pay", **DESIGN)]
    effects += [b.effect("pay")] if len(b.arms) == 2 else []
    found = [figure for effect in effects for figure in figures(effect)]
    return [*read(b, f"{WEIGHTS} arms"), *found, *columns(b.balance_table()), b.weigh(TABLE)]


balance = partial(maxent.balance, TABLE, treatment="treat", covariates=["age", "sex"])
add_with_caches(
    "balances",
    use_balance,
    att=balance,
    moments=partial(balance, moments=2, interactions=True, prior="w"),
    within=partial(balance, within=0.02, estimand="atc", ratio_bounds=(0.3, 3)),
    arms=partial(balance, treatment="region", estimand="ate"),
)

add(
    "estimators",
    lambda e: [e.predict(NEW), e.decision_function(NEW), e.dual_coef_],
    svc=lambda: estimators.SVC().fit(X, CLASSES),
    svc_function=lambda: estimators.SVC(kernel=user.cauchy).fit(X, Y > 0),
    perceptron=lambda: estimators.KernelPerceptron(gamma=9.0).fit(X, THIRDS),
)
add(
    "estimators",
    lambda e: [e.predict(NEW), e.score(X, Y), e.set_params(alpha=2.0).fit(X, Y).predict(NEW)],
    ridge=lambda: estimators.KernelRidge(kernel=kernels.RBF()).fit(X, Y),
    glm=lambda: estimators.GLM().fit(X, Y),
)
add(
    "estimators",
    lambda e: [e.predict(NEW), e.predict_proba(NEW), e.coef_],
    classifier=lambda: estimators.GLM("categorical", alpha=0.1).fit(X, TABLE["region"]),
)
add(
    "estimators",
    lambda e: [e.transform(NEW), e.inverse_transform(NEW)],
    pca=lambda: estimators.KernelPCA(2, kernel="rbf", fit_inverse_transform=True).fit(X),
)


FIRST = list(SAMPLES)
rbf = partial(kernels.RBF, 1.3)
add(
    "later",
    lambda d: [d.log_prob(0.5), d.mean()],
    truncated=lambda: F.truncate(F.Normal(0.1, 1.3), 0.0, 2.0),
)
add(
    "later",
    lambda d: [d.marginals(), d.entropy()],
    chain=lambda: F.Chain(NEW, SPD),
    ising=lambda: F.Ising(NEW[0], 1 - np.eye(2)),
)
add(
    "later",
    lambda fit: [fit.predict(NEW), fit.variance(NEW), fit.log_marginal_likelihood],
    gaussian_process=lambda: models.gaussian_process(rbf(), X, Y),
)
add("later", lambda fit: [fit.predict(NEW)], svr=lambda: models.svr(rbf(), X, Y))
add("later", lambda fit: [fit.log_prob(Y)], hmm=lambda: models.hmm(F.Normal, Y, 2, key=key()))
add("later", lambda fit: [fit.marginals(NEW)], crf=lambda: models.crf(X, CLASSES))
add(
    "later",
    lambda path: [path.coefficients, path[1].predict(NEW)],
    glm_path=lambda: models.glm_path("normal", X, Y, alphas=3),
)
add("later", lambda n: [n.probability(0, 1)], network=lambda: maxent.network([2, 2, 1, 1, 2]))
add(
    "later",
    lambda r: figures(r.mean("pay")),
    replicates=lambda: maxent.calibrate(TABLE, MARGINS).replicates("jackknife", **DESIGN),
)

add(
    "later",
    lambda d: [d.log_prob(0.5), d.multipliers],
    density=lambda: maxent.density(2, [0.4, 0.2], support=(0, 1)),
    own_density=lambda: maxent.density([user.identity], [0.4], support=(0, 1)),
)
add(
    "later",
    lambda family: [family.from_natural([0.5, -0.2]).log_prob(0.5)],
    truncated_family=lambda: F.truncate(F.Normal(0.1, 1.3), 0.0, 2.0).family,
)
add(
    "later",
    lambda e: [np.isfinite(e.estimate), e.standard_error > 0],
    entropy=lambda: F.Normal(0.0, 1.0).estimate_entropy(key(), num_samples=10),
)
add_with_caches(
    "later",
    lambda d: figures(d.curve("pay", 2.0)),
    dose=lambda: maxent.balance_dose(TABLE, treatment="w", covariates=["age"]),
)
add_with_caches(
    "later",
    lambda c: [c.weights, *figures(c.mean("pay"))],
    groups=lambda: maxent.calibrate(TABLE, {0: {"age": 41.0}, 1: {"age": 40.0}}, by="type"),
    households=lambda: maxent.calibrate(TABLE, {"age": 40.5}, household="school"),
    linear=lambda: maxent.calibrate(TABLE, MARGINS, distance="linear"),
)
add(
    "later",
    lambda b: figures(b.effect("pay")),
    kernel_balance=lambda: balance(kernel=rbf(), rank=3, key=key()),
    grouped_balance=lambda: balance(by="type"),
)
add(
    "later",
    lambda fit: [fit.coefficients, fit.standard_errors, fit.predict(NEW)],
    probit=lambda: models.glm("bernoulli", X, Y > 0, link="probit"),
    negative_binomial=lambda: models.glm("negative_binomial", X, COUNTS * (1 + 4 * TABLE["treat"])),
    clustered=lambda: models.glm("poisson", X, COUNTS, cluster=TABLE["school"]),
)

# With x64 off, float64 was kept beside the leaves.
FAR = 1e9 + 1
add(
    "float32",
    lambda d: [d.log_prob(np.full(d.event_shape, FAR + 1))],
    normal=lambda: F.Normal(FAR, 1.0),
    fit=lambda: F.MultivariateNormal.fit(FAR + X),
    product=lambda: F.Product(F.Normal(FAR, 1.0), F.Normal(FAR, 2.0)),
    merged=lambda: F.Normal.summarize(FAR + Y).merge(F.Normal.summarize(FAR - Y)).fit(),
    mapped=lambda: jax.tree.map(lambda a: a * 1e9, F.Normal(1.1, 1.0)),
)
add("float32", lambda s: [s.fit().log_prob(FAR)], summary=lambda: F.Normal.summarize(FAR + Y))
add(
    "float32",
    lambda model: [model.log_predictive(model.prior.loc + np.float64(1))],
    updated=lambda: F.Conjugate(F.Normal, F.Normal(0.1, 1.0), scale=1.3).update(np.float32(Y)),
)
add(
    "float32",
    lambda model: [model.log_predictive(FAR + 1)],
    conjugate=lambda: F.Conjugate(F.Normal, F.Normal(FAR, 1.0), scale=1.3).update(FAR + Y),
)
add(
    "float32",
    lambda fit: [fit.predict(FAR + NEW)],
    ridge=lambda: models.kernel_ridge(rbf(), FAR + X, Y),
    gaussian_process=lambda: models.gaussian_process(rbf(), FAR + X, Y),
)
add(
    "float32",
    lambda fit: [fit.log_prob(FAR + Y)],
    mixture=lambda: models.mixture(F.Normal, FAR + Y, 2, key=key()),
)
add(
    "float64",
    lambda fit: [fit.predict(1e7 + NEW)],
    ridge=lambda: models.kernel_ridge(rbf(), 1e7 + X, Y),
)
add("float64", lambda d: [d.log_prob(FAR + 1)], normal=lambda: F.Normal(FAR, 1.0))

RELEASES = {"f777d1c": FIRST, "011c9be": list(SAMPLES)}


def archive_of(release):
    return Path(__file__).with_name(f"{release}.zip")


def main(release):
    assert not Path(expfam_jax.__file__).is_relative_to(Path(__file__).parents[2]), __doc__
    warnings.simplefilter("error", UserWarning)
    with zipfile.ZipFile(archive_of(release), "w") as archive:
        for name in RELEASES[release]:
            build, use = SAMPLES[name]
            with jax.enable_x64(not name.startswith("float32/")):
                stored = pickle.dumps(build())
                expected = [np.asarray(result).tolist() for result in use(pickle.loads(stored))]
            for path, data in ((name, stored), (f"{name}.expected", pickle.dumps(expected))):
                archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main(sys.argv[1])
