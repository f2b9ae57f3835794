import functools
import pickle
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from expfam_jax import ConvergenceError, families, kernels, models
from expfam_jax._core.errors import Status
from tests import shared
from tests.families import user

# Each new shape, dtype, kernel or base compiles the solver again, so the tests share a few.
OPTIONS = {"rank": 32, "nodes": 4096}
RNG = np.random.default_rng(0)
LINE = np.concatenate([RNG.normal(-2, 0.5, 60), RNG.normal(1, 1, 140)]).astype(np.float32)
PLANE = np.column_stack([LINE, 50 + 10 * LINE**2 + RNG.normal(0, 8, 200)]).astype(np.float32)


def fit_to(x, lengthscale=1.0, seed=0, **options):
    k = kernels.RBF(lengthscale * np.std(x, axis=0))
    return models.kernel_family(k, x, key=jax.random.key(seed), **(OPTIONS | options))


@functools.cache
def plane_fit():
    return fit_to(PLANE)


def grid_about(x, points=301, reach=8):
    """The trapezoid rule, which converges geometrically here: its points and its cell's area."""
    axis = np.linspace(-reach, reach, points)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1) * x.std(0) + x.mean(0)
    return grid.astype(x.dtype), np.prod(x.std(0)) * (axis[1] - axis[0]) ** 2


def masses(fit, x):
    grid, area = grid_about(x)
    return grid, np.exp(np.float64(fit.log_prob(grid))) * area


@pytest.mark.quick
@pytest.mark.parametrize(("lengthscale", "alpha"), [(1, 0.1), (0.4, 1), (3, 1e-3)])
def test_the_density_integrates_to_one_and_meets_its_soft_targets(lengthscale, alpha):
    fit = fit_to(PLANE, lengthscale, alpha=alpha)
    grid, mass = masses(fit, PLANE)
    assert fit.ok and fit.log_prob(grid).dtype == np.float32
    assert abs(mass.sum() - 1) < 2e-3
    # The penalised likelihood is stationary.
    expected = mass.ravel() @ np.asarray(fit.features.transform(grid.reshape(-1, 2)))
    target = fit.features.transform(PLANE).mean(axis=0) - alpha / len(PLANE) * fit.natural
    np.testing.assert_allclose(expected, target, atol=2e-3)


def test_a_large_penalty_leaves_the_normal_fit():
    exact = stats.multivariate_normal(PLANE.mean(0), np.cov(PLANE.T, ddof=0)).logpdf(PLANE)
    np.testing.assert_allclose(fit_to(PLANE, alpha=1e8).log_prob(PLANE), exact, atol=1e-3)
    assert plane_fit().log_prob(PLANE).mean() > exact.mean() + 0.5


def test_units_and_offsets_do_not_matter():
    scale = np.float32([1e-6, 1e8])
    moved = (PLANE + np.float32([1e3, 0])) * scale
    difference = fit_to(moved).log_prob(moved) - plane_fit().log_prob(PLANE)
    np.testing.assert_allclose(difference, -np.log(100), atol=0.02)


@pytest.mark.slow
def test_no_density_that_is_returned_is_far_from_normalised():
    refused = 0
    grid, area = grid_about(PLANE, points=801, reach=6)
    for lengthscale in (0.3, 0.1, 0.04):
        for alpha in (1.0, 0.1, 1e-3):
            try:
                fit = fit_to(PLANE, lengthscale, alpha=alpha)
            except ConvergenceError as error:
                assert "Raise `nodes` from 4,096" in str(error)
                refused += 1
            else:
                assert abs(np.exp(np.float64(fit.log_prob(grid))).sum() * area - 1) < 0.01
    assert 0 < refused < 9


def test_spikes_that_every_node_misses_are_refused():
    """Each lifts the density by e²⁰ over a width of 1e-4 standard deviations."""
    with pytest.raises(ConvergenceError, match="longer lengthscale"):
        fit_to(PLANE, 1e-4, alpha=0.05)


def test_an_outlier_is_fitted_or_refused():
    x = PLANE.copy()
    x[0, 0] = 1000  # at 14 standard deviations, where the normal density underflows in float32
    grid, area = grid_about(x, reach=18)
    assert abs(np.exp(np.float64(fit_to(x).log_prob(grid))).sum() * area - 1) < 2e-3
    with pytest.raises(ConvergenceError, match="wider `base`"):
        fit_to(x, alpha=1e-3)


def test_draws_follow_the_density():
    fit = plane_fit()
    grid, mass = masses(fit, PLANE)
    draws = np.asarray(fit.sample(jax.random.key(1), (100, 200)))
    assert draws.shape == (100, 200, 2) and len(np.unique(draws[..., 0])) > 19_500
    for axis, values in enumerate([grid[:, 0, 0], grid[0, :, 1]]):
        cdf = integrate.cumulative_simpson(mass.sum(axis=1 - axis), initial=0)
        assert stats.kstest(np.interp(draws[..., axis].ravel(), values, cdf), "uniform")[1] > 1e-3


def test_draws_recover_from_a_ceiling_that_is_too_low():
    fit = plane_fit()
    low = fit._replace(_log_ceiling=fit._log_ceiling - 10)
    draws = [f.sample(jax.random.key(i), 20_000)[:, 0] for i, f in enumerate([fit, low])]
    assert stats.ks_2samp(*draws)[1] > 1e-3


def test_shapes_far_points_and_pickles():
    fit = pickle.loads(pickle.dumps(plane_fit()))
    assert abs(fit.log_prob(PLANE[0]) - plane_fit().log_prob(PLANE)[0]) < 1e-4
    far = np.float32([[1e3, 1e3], [np.inf, 0]])
    np.testing.assert_allclose(fit.log_prob(far), fit.base.log_prob(far) - fit.log_partition)
    assert fit.sample(jax.random.key(0), 0).shape == (0, 2)
    with pytest.raises(ValueError, match=r"point of shape \(2,\)"):
        fit.log_prob(LINE)
    with pytest.raises(ValueError, match="not be NaN"):
        fit.log_prob([np.nan, 0.0])


def test_bad_arguments_are_named():
    for name, value in [("alpha", 0), ("alpha", [1, 2]), ("tolerance", -1), ("nodes", 1000)]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            fit_to(PLANE, **{name: value})
    with pytest.raises(TypeError, match="`base` must be a member"):
        fit_to(LINE, base=families.Normal)
    with pytest.raises(ValueError, match=r"`base` must be one distribution over .* \(2,\)"):
        fit_to(PLANE, base=families.Normal(np.zeros(2), 1.0))
    with pytest.raises(ValueError, match=r"support of `base`, but x\[0\]"):
        fit_to(LINE, base=families.Gamma(2.0, 1.0))
    with pytest.raises(ValueError, match="collinear"):
        fit_to(np.column_stack([LINE, 2 * LINE]))


@pytest.mark.slow
def test_the_member_is_the_same_density_in_an_ordinary_family():
    fit = plane_fit()
    member, (grid, mass) = fit.member, masses(fit, PLANE)
    np.testing.assert_allclose(member.log_prob(PLANE), fit.log_prob(PLANE), atol=1e-3)
    assert abs(member.entropy() + (mass * fit.log_prob(grid)).sum()) < 5e-3
    pair = member.family.from_natural(jnp.stack([fit.natural, 0 * fit.natural]))
    divergence = (mass * (fit.log_prob(grid) - fit.base.log_prob(grid))).sum()
    assert abs(families.kl(member, pair[1]) - divergence) < 5e-3
    draws = pair.sample(jax.random.key(0), 2000)
    tilts = (fit.log_prob(draws) - fit.base.log_prob(draws))[:, 0]
    assert abs(tilts.mean() - divergence) < 4 * stats.sem(np.asarray(tilts))
    assert stats.kstest(draws[:, 1, 0], stats.norm(LINE.mean(), LINE.std()).cdf)[1] > 1e-3
    with pytest.raises(ValueError, match="more `nodes`"):
        member.family.from_natural(1e3 * fit.natural)


@pytest.mark.long
def test_a_users_base_with_an_edge_and_a_kernel_that_fails_beyond_it(x64):
    x, k = np.exp(np.float64(LINE) / 3), kernels.Matern52(0.5).on_transformed(jnp.log)
    call = functools.partial(models.kernel_family, k, x, key=jax.random.key(0), **OPTIONS)
    fit = call(base=user.rayleigh().from_natural([-0.5]))
    points = np.linspace(1e-9, 12, 8001)
    assert integrate.simpson(np.exp(fit.log_prob(points)), x=points) == pytest.approx(1, abs=1e-5)
    assert fit.log_prob(-1.0) == -np.inf
    np.testing.assert_allclose(
        fit.log_prob([-1.0, 2.0, 0.0]), [-np.inf, fit.log_prob(2.0), -np.inf]
    )
    draws = fit.sample(jax.random.key(1), 1000)
    assert draws.dtype == np.float64 and draws.min() > 0
    with pytest.raises(ConvergenceError, match="base distribution a mass of"):
        call(base=user.rayleigh().from_natural([-1e-7]))


@pytest.mark.long
def test_an_unbounded_kernel_is_refused():
    with pytest.raises(ValueError, match="`k` must be bounded"):
        models.kernel_family(kernels.Polynomial(3), LINE, key=jax.random.key(0), rank=4, nodes=64)


@pytest.mark.long
def test_grad_and_failure_under_transforms(x64):
    x = np.float64(LINE)

    def score(setting):
        k, key = kernels.RBF(setting[0]), jax.random.key(0)
        fit = models.kernel_family(k, x[::2], key=key, alpha=setting[1], rank=6, nodes=512)
        return fit.log_prob(x[1::2]).mean(), fit.status

    h = 1e-5
    settings = np.array([[1, 0.1], [1 + h, 0.1], [1, 0.1 + h], [1e-4, 0.01], [1, -1], [-1, 1]])
    (values, status), grads = jax.jit(jax.vmap(jax.value_and_grad(score, has_aux=True)))(settings)
    assert status.tolist() == [Status.OK] * 3 + [Status.STALLED] + [Status.INVALID_INPUT] * 2
    middle = (grads[0] + np.diagonal(grads[1:3])) / 2
    np.testing.assert_allclose(middle, (values[1:3] - values[0]) / h, rtol=1e-4)
    assert np.isnan(values[3:]).all() and np.isnan(grads[3:]).all()


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "faithful.py"))


def test_the_example_chooses_settings_without_the_held_out_fold(example):
    method, grid = example["METHODS"]["KDE, cross-validated per column"]
    x, fold, grid = np.float64(PLANE), np.arange(200) % 4, grid[::7]
    _, chosen = example["held_out"](method, grid, x, fold)
    _, changed = example["held_out"](method, grid, x + 3.0 * (fold == 0)[:, None] * x, fold)
    assert changed[0] == chosen[0] and changed[1:] != chosen[1:]
    bumps = stats.norm(x, np.multiply(grid[9], x.std(axis=0))).pdf(x[:1]).prod(axis=1)
    assert method(grid, x, x[:1])[9, 0] == pytest.approx(np.log(bumps.mean()))


@pytest.mark.long
def test_the_example_cut_down(example, capsys):
    x = np.loadtxt(shared.path("data/faithful.csv"), delimiter=",", skiprows=1)
    first = "Kernel exponential family"
    methods = example["METHODS"] | {first: (example["kernel_family"], [(1.0, 0.01)])}
    means = {name: s.mean() for name, s in example["compare"](x, methods, folds=4).items()}
    assert "272 points in 4 folds" in capsys.readouterr().out
    assert means[first] == pytest.approx(-4.17, abs=0.05)
    assert means[first] > means["KDE, cross-validated bandwidth"] > means["KDE, Scott's rule"]
