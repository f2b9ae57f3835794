import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax import families, maxent

ROWS, COLUMNS = 430_001, 20


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    path = tmp_path_factory.mktemp("mapped") / "x.npy"
    np.save(path, 1e6 + np.random.default_rng(0).normal(size=(ROWS, COLUMNS)))
    return np.load(path, mmap_mode="r")


def peak_of(call):
    """The result, and the most that NumPy held at once on the way to it."""
    call()  # compiling allocates too
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_fit_reads_a_memory_map_in_blocks(mapped, x64, capsys):
    weights = 1e-320 * np.random.default_rng(1).integers(0, 3, ROWS)
    fit, peak = peak_of(lambda: families.MultivariateNormal.fit(mapped, weights, progress=True))
    assert peak < mapped.nbytes / 2
    assert "430,001 of 430,001 rows" in capsys.readouterr().err
    exact = np.cov(mapped.T - 1e6, aweights=weights / weights.max(), ddof=0)
    assert_allclose(fit.covariance_matrix, exact, atol=1e-12)
    assert families.MultivariateNormal.summarize(mapped).count == ROWS


@pytest.mark.slow
def test_calibrate_reads_a_memory_map_in_blocks(mapped):
    targets = np.full(COLUMNS, 1e6 + 0.1)
    result, peak = peak_of(lambda: maxent.calibrate(mapped, targets))
    assert peak < mapped.nbytes / 2
    assert_allclose(result.weights @ (mapped - 1e6), 0.1, atol=1e-7)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_a_bad_row_in_a_later_block_is_located(bad):
    x = np.ones(9_000_000)
    x[2**20 + 5 :] = bad
    with pytest.raises(ValueError, match=r"x\[1048581\] is \S+ \(at least 1,048,571 entries"):
        families.Exponential.fit(x)


def test_a_bad_row_in_the_last_block_is_located():
    x = np.ones(9_000_000)
    x[-1] = -1
    with pytest.raises(ValueError, match=r"x\[8999999\] is -1"):
        families.Exponential.fit(x)
