"""`compiled` acts as `jax.jit` does, and holds a bounded number of programs."""

import ast
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import partial_eval

import expfam_jax
from expfam_jax import families
from expfam_jax._core import compiling
from expfam_jax._core.compiling import compiled


def counted(fn, **options):
    traces = []
    return compiled(lambda x, n=1: traces.append(n) or fn(x, n), **options), traces


def test_a_static_argument_goes_by_position_or_name():
    tile, traces = counted(jnp.tile, static_argnums=1)
    assert [len(tile(np.ones(2), 2)), len(tile(np.ones(2), n=3)), len(tile(x=np.ones(2)))] == [
        4,
        6,
        2,
    ]
    tile(np.zeros(2), 2)
    assert traces == [2, 3, 1]


def test_weak_types_and_precisions_are_those_of_jit():
    def fn(x, _=None):
        return x * np.float32(2), x + 1

    ours, _ = counted(fn)
    for x64 in (False, True):
        with jax.enable_x64(x64):
            for x in 1, 1.0, np.float64(1), np.float32(1), jnp.asarray(1.0), True:
                assert list(map(jax.typeof, ours(x))) == list(map(jax.typeof, jax.jit(fn)(x)))


def test_transforms_see_a_plain_jit():
    square, _ = counted(lambda x, _: x * x)
    assert jax.grad(square)(3.0) == 6 and jax.vmap(square)(jnp.arange(3))[2] == 4
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(lambda: square(2.0))().eqns] == ["jit"]


def test_jax_s_switches_for_debugging_work():
    log, traces = counted(lambda x, _: jnp.log(x))
    log(1.0)
    with jax.disable_jit():
        log(1.0)
    assert len(traces) == 2
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        log(-1.0)


def test_threads_share_one_compilation_and_clear_caches_drops_it():
    double, traces = counted(lambda x, _: 2 * x)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(double, range(8))) == list(range(0, 16, 2))
    assert len(traces) == 1
    jax.clear_caches()
    assert double(1) == 2 and len(traces) == 2


@pytest.mark.quick
@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps")
def test_programs_that_are_dropped_give_their_memory_maps_back(monkeypatch):
    def maps():
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    monkeypatch.setattr(compiling, "_HELD_BYTES", 4 * compiling._LEAST_BYTES)
    total, traces = counted(lambda x, _: jnp.sin(x).sum())
    counts = []
    for sizes in range(2, 10), range(10, 60):
        for n in sizes:
            total(np.ones(1)), total(np.ones(n))
        counts.append(maps())
    assert counts[1] - counts[0] < 50
    assert len(traces) == 59, "the program in constant use was kept"


def test_the_traces_of_old_shapes_are_dropped_too(monkeypatch):
    monkeypatch.setattr(compiling, "_TRACED", 5)
    (total, _), (own, traces) = counted(lambda x, _: jnp.sin(x).sum()), counted(lambda x, _: -x)
    own = jax.jit(own)
    for n in range(1, 20):
        total(np.ones(n)), own(1.0)
    assert partial_eval.trace_to_jaxpr.cache_info().currsize < 50
    assert len(traces) == 1, "a user's function keeps its program"


def test_thousands_of_sizes_need_a_few_programs():
    x = np.random.default_rng(0).normal(size=2000).astype(np.float32)
    compiling._held.cache_clear()
    scales = [families.Normal.fit(x[:n]).scale for n in range(2, 2000)]
    np.testing.assert_allclose(scales, [x[:n].std() for n in range(2, 2000)], rtol=2e-6)
    assert len(compiling._held._programs) <= 6


def test_no_core_is_compiled_in_another_way():
    """Inside a function, `jax.jit` only shares a trace."""
    for path in Path(expfam_jax.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            parts = getattr(node, "decorator_list", [node])
            assert not any("jit" in ast.unparse(p) for p in parts if not isinstance(p, ast.Expr)), (
                path
            )
