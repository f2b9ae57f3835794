"""Rows of an everyday size are solved by one program, and all ways to solve give one answer."""

import signal
import threading
import time

import jax
import numpy as np
import optax
import pytest

from expfam_jax import maxent, models, optimize
from expfam_jax._core import compiling
from expfam_jax._rows import resident, streamed
from expfam_jax.optimize import _loop

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70_001, 9))
Y = RNG.poisson(np.exp(X[:, 0] / 2))


def weights(x, tilt, **options):
    """A calibration to the means under a known tilt, and the weights that it must find."""
    exact = np.exp(tilt * x[:, 0]) / np.exp(tilt * x[:, 0]).sum()
    return maxent.calibrate(x, exact @ x, **options), exact


@pytest.fixture
def calls(monkeypatch):
    made, run = [], compiling._Program.run
    monkeypatch.setattr(compiling._Program, "run", lambda *a: made.append(a[1]) or run(*a))
    return made


@pytest.mark.parametrize("rows", [1000, 20_000])
def test_more_steps_make_no_more_calls(rows, calls):
    steps = {weights(X[:rows], tilt)[0].steps for tilt in (0.01, 1.5)}
    assert len(steps) == 2 and len(calls) == 2 * len(["whiten", "solve"])


# About the ends of a room, and of a block within it.
@pytest.mark.parametrize("rows", [16_384, 16_385, 18_432, 18_433, 32_768])
def test_rows_read_in_place_are_each_counted_once(rows):
    found, exact = weights(X[:rows], 0.5)
    np.testing.assert_allclose(found.weights, exact, rtol=1e-8)


@pytest.mark.parametrize("way", ["one program", "progress", "threads"])
def test_each_way_finds_the_answer_from_a_pilot(way, monkeypatch):
    import statsmodels.api as sm

    if way == "threads":
        monkeypatch.setattr(streamed, "_THREADED", 0)
    options = {"progress": lambda *_: None} if way == "progress" else {}
    found, exact = weights(X, 0.7, **options)
    np.testing.assert_allclose(found.weights, exact, rtol=1e-8)
    fit, theirs = models.glm("poisson", X, Y, **options), sm.Poisson(Y, sm.add_constant(X))
    theirs = theirs.fit(disp=0, tol=1e-12)
    np.testing.assert_allclose(fit.coefficients, theirs.params[1:], atol=1e-9)
    np.testing.assert_allclose(fit.standard_errors, theirs.bse[1:], rtol=1e-8)


def test_the_solver_moves_by_the_updates_of_the_public_optimiser(patch_traced):
    def still(**options):
        inner = optimize.newton(**options)

        def update(*given, **named):
            updates, state = inner.update(*given, **named)
            return 0 * updates, state

        return optax.GradientTransformationExtraArgs(inner.init, update)

    assert _loop.newton is optimize.newton
    patch_traced(_loop, "newton", still)
    assert not weights(X[:1000], 0.5, throw=False, max_steps=5)[0].ok


def test_an_interrupt_does_not_wait_for_the_program_to_end(request):
    @jax.jit
    def slow(count):
        return jax.lax.fori_loop(0, count, lambda _, a: jax.numpy.tanh(a @ a), np.eye(300))

    def seconds(count):
        start = time.perf_counter()
        streamed.Eager().run(slow, np.int64(count))
        return time.perf_counter() - start

    count = round(4 / min(seconds(20), seconds(20)) * 20)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    start = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        seconds(count)
    assert time.perf_counter() - start < 2


def test_sweeps_and_newton_s_steps_share_one_limit():
    table = {name: (X[:3000, 0] + X[:3000, j] > 0).astype(int) for j, name in enumerate("abc", 1)}
    margins = {name: {0: 0.3, 1: 0.7} for name in table}
    assert maxent.calibrate(table, margins, max_steps=3, throw=False).steps == 3


def test_resident_rows_keep_their_weights_where_the_last_block_overlaps(patch_traced, x64):
    patch_traced(resident, "_WHOLE", 1000)
    exact = np.exp(0.7 * X[:, 0]) / np.exp(0.7 * X[:, 0]).sum()
    found = jax.jit(lambda x, targets: maxent.solve(x, targets).weights)(X, exact @ X)
    np.testing.assert_allclose(found, exact, rtol=1e-8)
