"""With x64 off, an object's float64 is in its leaves, and rounding them never goes unnoticed."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from expfam_jax import families as F

FAR, EYE = 1e9 + 1, np.eye(2)
THIN = np.array([[1, 1 - 1e-9], [1 - 1e-9, 1]])
UNHELD = {
    "Normal": (lambda: F.Normal(FAR, 1.0), FAR + 1),
    "an exact mean": (lambda: F.Normal(1.7e9, 10.0), 1.7e9 + 30),
    "a fit": (lambda: F.Normal.fit(FAR + np.array([-1.0, 1.0])), FAR + 1),
    "LogNormal": (lambda: F.LogNormal(20.1, 1e-6), np.exp(20.1)),
    "Laplace": (lambda: F.Laplace(FAR, 1.0), FAR + 1),
    "Gamma": (lambda: F.Gamma(1e14, 0.1), 1e15),
    "Beta": (lambda: F.Beta(1e14 + 1, 3e14), 0.25),
    "Poisson": (lambda: F.Poisson(1e14 + 1), 1e14),
    "Binomial": (lambda: F.Binomial(10**8 + 1, logits=18.0), 10**8),
    "Categorical": (lambda: F.Categorical(logits=[FAR, FAR + 1]), 0),
    "Weibull": (lambda: F.Weibull(1.1, 1e7), 1.1),
    "Pareto": (lambda: F.Pareto(1.1, 1e7), 1.1 + 1e-7),
    "InverseGaussian": (lambda: F.InverseGaussian(1.1, 1e14), 1.1),
    "VonMises": (lambda: F.VonMises(1.1, 1e14), 1.1),
    "MultivariateNormal": (lambda: F.MultivariateNormal([0, FAR], EYE), [0, FAR]),
    "a thin covariance": (lambda: F.MultivariateNormal([0, 0], THIN), [0, 0]),
    "MultivariateNormalDiag": (lambda: F.MultivariateNormalDiag([0, FAR], [1, 1]), [0, FAR]),
    "NormalGamma": (lambda: F.NormalGamma(FAR, 1, 2, 2), [FAR, 1]),
    "NormalWishart": (lambda: F.NormalWishart([0, FAR], 1, 3, EYE), [[0, FAR], *EYE]),
    "a count's bound": (lambda: F.truncate(F.Poisson(3.0), 2.00000001), 3),
    "Product": (lambda: F.Product(F.Poisson(2.0), F.Normal(FAR, 1.0)), [1, FAR]),
}


@pytest.mark.parametrize("name", UNHELD)
def test_what_float32_cannot_hold_is_kept_or_refused(name):
    make, x = UNHELD[name]
    with jax.enable_x64(True):
        wide = make()
        wanted, stored = float(wide.log_prob(x)), pickle.dumps(wide)
    d = make()
    for kept in (d, jax.tree.map(np.array, d), copy.deepcopy(d), pickle.loads(stored)):
        np.testing.assert_allclose(kept.log_prob(x), wanted, rtol=1e-6)
        for rounding in (
            lambda d: jax.device_put(d).log_prob(x),
            lambda d: jax.tree.map(jnp.asarray, d).entropy(),
            lambda d: jax.jit(lambda d: d)(d).log_prob(x),
            jax.jit(lambda d: d.entropy()),
            jax.grad(lambda d: d.entropy()),
            lambda d: jax.jit(d.entropy)(),
        ):
            with pytest.raises(ValueError, match=r"Casting this \w+ to float32.*jax_enable_x64"):
                rounding(kept)


def test_a_rounded_object_is_refused_with_x64_on_too():
    stored = pickle.dumps(jax.device_put(F.Normal(FAR, 1.0)))
    with jax.enable_x64(True), pytest.raises(ValueError, match="Casting this Normal"):
        pickle.loads(stored).log_prob(FAR)


@pytest.mark.parametrize(
    ("make", "sharp"),
    [
        (lambda a: F.Pareto(1.7e9 + 60, a), 1e7),
        (lambda a: F.Weibull(1.7e9 + 60, a), 1e7),
        (lambda a: F.InverseGaussian(1.7e9 + 60, a), 1e23),
        (lambda a: F.Normal(1.7e9, 1e9 / a), 1e8),
        (lambda a: F.truncate(F.Normal(0.0, 1e10 / a), 1.7e9 + 60), 1e5),
    ],
)
def test_a_traced_argument_does_not_hide_the_cast_of_another(make, sharp):
    traced = jax.jit(lambda a: make(a).log_prob(1.7e9 + 128))
    assert np.isnan(traced(sharp))
    np.testing.assert_allclose(traced(2.0), make(2.0).log_prob(1.7e9 + 128), rtol=1e-5)


def test_a_family_is_refused_only_if_its_known_parameters_lose_their_meaning():
    x = 123456.7 + np.array([1e4, 2e4, 5e4], np.float32)
    family = F.truncate(F.Exponential(1e-4), 123456.7).family
    np.testing.assert_allclose(jax.jit(family.fit)(x).base.rate, 3 / 8e4, rtol=1e-5)
    with pytest.raises(ValueError, match="Casting this Family"):
        jax.jit(F.Laplace(FAR, 1.0).family.fit)(x)


def test_members_that_float32_can_and_cannot_hold_stack_with_x64_on():
    members = F.Normal(FAR, 1.0), F.Normal(FAR, 1e9)
    with jax.enable_x64(True):
        batch = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    np.testing.assert_allclose(batch.log_prob(FAR), [d.log_prob(FAR) for d in members])


def test_leaves_restored_into_another_members_structure_are_judged_anew():
    restored = jax.tree.structure(F.Normal(0.0, 1.0)).unflatten([np.array(FAR), np.array(1.0)])
    assert restored.log_prob(FAR + 1) == pytest.approx(-0.5 - np.log(2 * np.pi) / 2)
    with pytest.raises(ValueError, match="Casting this Normal"):
        jax.jit(lambda d: d.mean())(restored)


def test_an_ordinary_member_is_one_kind_of_tree_however_it_was_made():
    members = F.Normal(0.1, 1.3), F.Normal(0, 1), F.Normal(jnp.float32(2), jnp.float32(3))
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    picked = jax.jit(lambda i: jax.tree.map(lambda a: a[i], batch).mean())(0)
    assert picked == batch.loc[0] == np.float32(0.1) and isinstance(batch.loc, jax.Array)
    end, _ = jax.lax.scan(lambda d, _: (F.Normal(d.loc + 1, d.scale), None), members[0], length=2)
    assert end.loc == pytest.approx(2.1)
    slope = jax.grad(lambda d: d.entropy())(members[0])
    assert optax.apply_updates(members[0], slope).scale == pytest.approx(1.3 + 1 / 1.3)
    masked = F.Categorical(logits=[0.1, 0.1, -1e30])
    assert jax.jit(lambda d: d.entropy())(masked) == pytest.approx(np.log(2))


def test_a_tree_map_may_leave_anything_in_the_leaves():
    d = F.MultivariateNormal([0.1, 0.2], 1.1 * EYE)
    assert sorted(jax.tree.leaves(jax.tree.map(np.sum, d))) == pytest.approx([0.3, 2.2])
    assert jax.tree.leaves(jax.tree.map(np.size, F.Normal.summarize([0.1, 0.2])))[0] == 1


def test_names_are_part_of_the_structure():
    table = pd.DataFrame(np.random.default_rng(0).normal([0, 5], size=(9, 2)), columns=["a", "b"])
    d = F.MultivariateNormal.fit(table)
    swapped = jax.jit(lambda d: d.log_prob(table[["b", "a"]]))(d)
    np.testing.assert_allclose(swapped, d.log_prob(table.to_numpy()), rtol=1e-5)


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
def test_a_count_keeps_every_observation(kind):
    x, weights = np.array([1, 2], kind), np.array([2**24, 1], kind)
    merged = F.Normal.summarize(x[:1], weights[:1]).merge(F.Normal.summarize(x[1:], weights[1:]))
    for counted in (F.Normal.summarize(x, weights), merged, merged.fit_with_errors()):
        assert float(counted.count) == 2**24 + 1


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_shares_and_directions_in_half_precision(half):
    raw = jax.random.normal(jax.random.key(0), (40, 5))

    def results(raw):
        shares, unit = jax.nn.softmax(raw), raw / jnp.linalg.norm(raw, axis=-1, keepdims=True)
        return (
            F.Categorical(probs=shares).entropy(),
            F.Dirichlet(2 * np.ones(5)).log_prob(shares),
            F.VonMisesFisher(unit, 2.0).log_prob(unit[::-1]),
        )

    for way in (results, jax.jit(results)):
        np.testing.assert_allclose(
            way(raw.astype(half)), results(raw), atol=10 * jnp.finfo(half).eps
        )
    with pytest.raises(ValueError, match="sum to 1"):
        F.Categorical(probs=jnp.array([0.5, 0.6], half))
