"""Each workaround is still needed. When a test here fails on the oldest JAX, delete its subject."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

from expfam_jax._core import xla
from expfam_jax._special.functions.elementary import log1p
from expfam_jax.families import Multinomial

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are for a CPU")
ROOT = Path(__file__).parents[2]
X = np.float32([0.1234, 0.5678])


def compiled(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().as_text()


def fixed_in(*version):
    """Such a test fails, and does not skip, once the package stops supporting the older JAX."""
    oldest = re.search(r'"jax>=(\d+)\.(\d+)', (ROOT / "pyproject.toml").read_text()).groups()
    unaffected = tuple(map(int, oldest)) < version <= jax.__version_info__
    return pytest.mark.skipif(unaffected, reason="only an older JAX needs it")


@fixed_in(0, 11)
def test_a_barrier_does_not_keep_a_value_stored():
    def loops(keep):
        return compiled(lambda x: 3 * keep(x * x + 1) - x, X).count(" fusion(")

    assert loops(jax.lax.optimization_barrier) == 1 < loops(xla.stored)


@fixed_in(0, 11)
def test_a_constant_cancels_unless_it_is_opaque():
    def there_and_back(hide):
        return jax.jit(lambda x: (x + hide(1e4)) - hide(1e4))(X)

    assert np.array_equal(there_and_back(np.float32), X)
    assert np.array_equal(there_and_back(xla.opaque), (X + 1e4) - 1e4)


def test_a_reduction_of_a_constant_is_folded_unless_it_is_opaque():
    def reduces(hide):
        return "reduce(" in compiled(lambda: jnp.argmax(jnp.full(100, hide(0.5))))

    assert reduces(xla.opaque) and not reduces(np.float32)


@pytest.mark.long
def test_the_bits_of_a_transposed_constant_are_scrambled(monkeypatch):
    p = np.float32([[0.2, 0.3, 0.5], [1, 1e-12, 1e-20]])
    x = np.float32([[2e7, 3e7 + 8e3, 5e7 - 8e3], [1e8, 0, 0]])

    def error():
        jax.clear_caches()
        return abs(jax.jit(lambda p: Multinomial(1e8, probs=p).log_prob(x))(p)[1] / -1e-4 - 1)

    with monkeypatch.context() as patch:
        patch.setattr(xla, "opaque", lambda tree: tree)
        assert error() > 0.1
    assert error() < 1e-4


def test_jax_runs_the_rounds_of_threefry_as_a_loop():
    assert " while(" in compiled(lambda key: jax.random.bits(key, (100,)), jax.random.key(0))


def test_the_generator_is_threefry():
    seed, counters = np.uint32([123, 2**32 - 5]), np.arange(10, dtype=np.uint32) * 400_000_001
    got = xla.threefry(seed, counters[:5], counters[5:])
    assert np.array_equal(np.concatenate(got), threefry_2x32(seed, counters))


@fixed_in(0, 11)
def test_the_log1p_of_jax_loses_digits(x64):
    x = np.linspace(-0.4142, -0.41, 100)
    ours, theirs = (abs(f(x) / np.log1p(x) - 1).max() / 2.0**-52 for f in (log1p, jnp.log1p))
    assert ours < 4 < theirs


def test_is_finite_agrees_with_numpy(dtype):
    largest = np.finfo(dtype).max
    x = np.array([0, -1, largest, -largest, np.inf, -np.inf, np.nan], dtype)
    for values in x, np.arange(3), np.array([True, False]):
        assert np.array_equal(jax.jit(xla.is_finite)(values), np.isfinite(values))
        assert np.array_equal(xla.is_finite(values), np.isfinite(values))


def test_llvm_tests_a_range_that_ends_at_infinity_by_class(tmp_path):
    def by_class(name, finite):
        options = {"xla_dump_to": str(tmp_path / name), "xla_dump_emitter_re": "llvm"}
        options["xla_backend_optimization_level"] = 3
        fn = jax.jit(lambda x: jnp.where((x >= 0) & finite(x), x, 1), compiler_options=options)
        fn(np.ones(1024, np.float32))
        return any("is.fpclass" in file.read_text() for file in (tmp_path / name).glob("*.ll"))

    with jax._src.config.enable_compilation_cache(False):
        assert by_class("plain", jnp.isfinite) and not by_class("ours", xla.is_finite)
