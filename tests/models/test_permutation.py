import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax import PrecisionWarning, models
from expfam_jax.kernels import RBF, Linear

KEY = jax.random.key(0)


def test_statistics_are_the_textbook_ones(dtype):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)).astype(dtype), rng.normal(1, size=(45, 2)).astype(dtype)
    xx, yy, xy = (rbf_kernel(a, b, 0.5).astype(float) for a, b in ((x, x), (y, y), (x, y)))
    want = (xx.sum() - 30) / (30 * 29) + (yy.sum() - 45) / (45 * 44) - 2 * xy.mean()
    result, rtol = models.mmd(RBF(), x, y), 100 * np.finfo(dtype).eps
    assert_allclose(result.statistic, want, rtol)
    assert result.p_value is None
    z = x[:, 0] + y[:30, 1]
    got = models.hsic(Linear(), x[:, 0], z).statistic
    assert_allclose(got, np.cov(x[:, 0], z, bias=True)[0, 1] ** 2, rtol)


@pytest.mark.slow
def test_p_values_are_uniform_under_the_null_and_small_otherwise():
    @jax.jit
    @jax.vmap
    def run(key, x, y):
        options = {"key": key, "permutations": 199}
        return [test(RBF(), x, y, **options).p_value for test in (models.mmd, models.hsic)]

    x, y = np.random.default_rng(0).normal(size=(2, 200, 30)).astype(np.float32)
    keys = jax.random.split(KEY, 200)
    assert stats.kstest(np.array(run(keys, x, y)), "uniform", axis=1).pvalue.min() > 0.01
    assert np.median(run(keys, x, x * x + 1), axis=1).max() <= 0.01


def test_ties_count_against_rejection():
    x, y = np.float32([0.1] * 5 + [0.7] * 2), np.float32([0.1] * 5 + [0.7] * 2)
    assert models.mmd(RBF(), x, y, key=KEY).p_value == 1


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="at least two points"):
        models.mmd(RBF(), [1.0], [1.0, 2.0])
    with pytest.raises(ValueError, match=r"`y` must be finite, but y\[1\]"):
        models.hsic(RBF(), [1.0, 2.0], [1.0, np.nan])
    with pytest.raises(ValueError, match="have 2 and 3"):
        models.hsic(RBF(), [1.0, 2.0], [1.0, 2.0, 3.0])


def test_an_offset_in_float32_by_choice_is_removed_or_warned_of(x64):
    x, noise = np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32)
    y = x + noise + 0.5
    for test in (models.mmd, models.hsic):
        want, got = (test(Linear(), x + shift, y + shift).statistic for shift in (0, 1e4))
        assert_allclose(got, want, rtol=1e-3)
        with pytest.warns(PrecisionWarning, match="hardly vary"):
            test(RBF(1e4), x, y)
    with pytest.warns(PrecisionWarning):
        assert models.mmd(2 * Linear(), x + 1e4, noise + 1e4, key=KEY).p_value > 0.05


def test_tables_with_reordered_columns_are_matched():
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [5.0, 7.0]})
    got = models.mmd(RBF(), table, table[["b", "a"]]).statistic
    assert_allclose(got, np.exp(-2.5) - 1, rtol=1e-5)


def test_progress_changes_nothing(capsys):
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    options = {"key": jax.random.key(0), "permutations": 128}
    for test in (models.mmd, models.hsic):
        shown, quiet = (test(RBF(1.0), x, y, progress=p, **options) for p in (True, False))
        assert shown.p_value == quiet.p_value
        assert "128 of 128" in capsys.readouterr().err
