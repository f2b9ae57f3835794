"""Programs on disk: later processes load them, and no fault of the folder changes an answer."""

import errno
import json
import logging
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import expfam_jax
from expfam_jax import families, kernels, models
from expfam_jax._core import compiling, identity, store

X = np.random.default_rng(0).gamma(3.0, size=100).astype(np.float32)
ROOT = Path(expfam_jax.__file__).parents[1]
_COUNTED = """
import json, sys, jax, numpy as np
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
from expfam_jax import families, kernels, maxent, models
x = np.random.default_rng(0).gamma(3.0, size=100).astype(np.float32)
{code}
counts = [sum(kind in name for name in events) for kind in ("backend_compile", "to_mlir")]
print(json.dumps([np.asarray(answer, float).tolist(), *counts]))
"""
MEAN = "answer = families.Normal.fit(x).loc"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty one, and a process that holds no program."""
    monkeypatch.setenv(store.VARIABLE, str(path := tmp_path / "programs"))
    compiling._held.cache_clear()
    yield path
    compiling._held.cache_clear()


@pytest.fixture
def compiles(caplog):
    """How many programs a call compiles if it is the process's first."""

    def count(call):
        compiling._held.cache_clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "expfam_jax"):
            call()
        return sum(message.startswith("Compiling") for message in caplog.messages)

    return count


def fit():
    assert_allclose(families.Normal.fit(X).loc, X.mean(), rtol=1e-6)


def start(code, cwd=ROOT, **env):
    command = [sys.executable, "-c", _COUNTED.format(code=code)]
    return subprocess.Popen(command, cwd=cwd, env=os.environ | env, stdout=subprocess.PIPE)


def run(code, cwd=ROOT, **env):
    """The answer, and how many programs were compiled, and lowered."""
    process = start(code, cwd, **env)
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.mark.quick
def test_a_later_process_compiles_nothing_and_imports_no_optimiser(folder):
    code = """
fit = models.glm("poisson", x[:{0}, None], np.floor(x[::-1])[:{0}])
answer = [*fit.standard_errors, families.Gamma.fit(x[:{0}]).rate, "optax" in sys.modules]
"""
    assert run(code.format(97))[1] > 5
    answer, *counts = run(code.format(100))
    assert counts == [0, 0] and not answer[-1]
    here = models.glm("poisson", X[:, None], np.floor(X[::-1]))
    assert_allclose(answer[:2], [*here.standard_errors, families.Gamma.fit(X).rate], rtol=1e-6)


def test_a_second_demo_compiles_nothing(folder):
    code = """
import contextlib, io, runpy
sys.path.insert(0, "examples")
with contextlib.redirect_stdout(io.StringIO()) as text:
    runpy.run_path("examples/demo.py")
answer = "1571.37 dollars" in text.getvalue()
"""
    assert run(code)[0] and run(code) == [1, 0, 0]


@pytest.mark.quick
def test_what_a_loaded_program_gives_can_be_differentiated(folder, compiles):
    fit()
    assert not compiles(fit)
    loc = families.Normal.fit(X).loc
    assert jax.typeof(loc) == jax.typeof(jnp.float32(1))
    assert jax.grad(lambda a: jax.lax.cond(a > 0, lambda: a * a, lambda: -a))(loc) == 2 * loc


@pytest.mark.quick
def test_jax_s_own_cache_spoils_no_program(folder, tmp_path):
    """What JAX loads from there would serialise without its code."""
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for cache in ("off", str(tmp_path / "other"), str(folder)):
        run(MEAN, **env, EXPFAM_JAX_CACHE=cache)
    assert run(MEAN) == [pytest.approx(X.mean()), 0, 0]


def test_the_default_folder_is_the_user_s_and_private(tmp_path, monkeypatch, compiles):
    monkeypatch.delenv(store.VARIABLE)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    before, mask = dict(jax.config.values), os.umask(0)
    try:
        assert compiles(fit) == 1
    finally:
        os.umask(mask)
    (file,) = tmp_path.rglob("*.program")
    assert file.parent.name == "expfam_jax"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (file.parent, file)] == [0o700, 0o600]
    assert jax.config.values == before


@pytest.mark.parametrize("word", ["off", " OFF", "0"])
def test_it_can_be_turned_off(word, tmp_path, monkeypatch, compiles):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(store.VARIABLE, word)
    assert compiles(fit) == compiles(fit) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(mode, folder, compiles, caplog):
    fit()
    folder.chmod(mode)
    assert compiles(fit) == 1 and "chmod 700" in caplog.text
    families.Exponential.fit(X)
    assert len(list(folder.iterdir())) == 1


def test_what_is_another_user_s_is_not_read(folder, compiles, monkeypatch):
    fit()
    next(folder.iterdir()).chmod(0o666)
    assert [compiles(fit), compiles(fit)] == [1, 0]
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert compiles(fit) == 1


DAMAGES = {
    "empty": lambda data, other: b"",
    "cut off": lambda data, other: data[: len(data) // 2],
    "one bit": lambda data, other: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
    "another program": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(damage, folder, compiles):
    fit()
    (file,) = folder.iterdir()
    families.LogNormal.fit(X)
    (other,) = set(folder.iterdir()) - {file}
    file.write_bytes(DAMAGES[damage](file.read_bytes(), other.read_bytes()))
    assert [compiles(fit), compiles(fit)] == [1, 0]


@pytest.mark.parametrize("step", ["open", "replace", "scandir"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_a_compilation(step, code, folder, compiles, monkeypatch):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    families.Normal(0.0, 1.0).mean()
    files = set(folder.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        assert compiles(fit) == 1
    assert set(folder.iterdir()) == files


def test_a_folder_that_cannot_be_made_costs_a_compilation(folder, compiles, caplog):
    folder.write_text("a file is in the way")
    assert compiles(fit) == 1 and "WARNING" in caplog.text


def test_a_relative_folder_stays_where_it_was(folder, compiles, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv(store.VARIABLE, folder.name)
    fit()
    monkeypatch.chdir(folder)
    assert not compiles(fit)


def test_processes_that_race_or_are_killed_leave_it_usable(folder):
    killed = start(f"import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n{MEAN}")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL and not list(folder.glob("*.program"))
    for process in [start(MEAN) for _ in range(3)]:
        assert json.loads(process.communicate()[0])[0] == pytest.approx(X.mean())
    assert run(MEAN)[1:] == [0, 0]


def test_the_files_unused_for_longest_make_room(folder, compiles, monkeypatch):
    fit()
    (first,) = folder.iterdir()
    stale = [folder / f"{'0' * 64}.program", folder / f"{'1' * 64}.{'2' * 16}.part"]
    for age, file in enumerate([first, *stale, folder / "notes.txt"]):
        if file != first:
            file.write_bytes(bytes(10**6))
        os.utime(file, (age, age))
    assert not compiles(fit)
    monkeypatch.setattr(store, "_MOST_BYTES", 1_500_000)
    families.LogNormal.fit(X)
    assert [file.exists() for file in (first, *stale, folder / "notes.txt")] == [1, 0, 1, 1]
    assert sum(f.stat().st_size for f in folder.glob("*.p*")) <= 1_500_000


class Own(kernels.Kernel):
    def _pair(self, x, y):
        return x * y


def test_no_program_with_a_user_s_function_is_stored(folder):
    def product(scale, a, b):
        return scale * a * b

    wrapped = lambda a, b: X[0] * a * b  # noqa: E731
    wrapped.__module__, wrapped.__name__ = "expfam_jax.kernels", "gram"
    for k in wrapped, Partial(product, 2.0), Own(), kernels.RBF().on_transformed(jnp.sin):
        kernels.gram(k, X)
    own = families.Family(log_partition=lambda e: -jnp.log(-e), statistic=abs, init=[-1.0])
    own.fit(X).log_prob(X)
    assert not list(folder.iterdir())


def test_no_data_name_or_path_of_the_user_s_is_stored(folder):
    table = pd.DataFrame({"secret_column": X * np.float32(1234.567), "other": X[::-1]})
    for _ in range(2):
        compiling._held.cache_clear()
        phi = kernels.random_fourier_features(kernels.RBF(987.654), table, jax.random.key(0))
        assert pickle.loads(pickle.dumps(phi)).transform(table).shape == (100, 1024)
        families.MultivariateNormal.fit(table).log_prob(table)
        models.mixture(families.Normal, table, 1, key=jax.random.key(0)).predict(table)
    stored = b"".join(file.read_bytes() for file in folder.iterdir())
    secrets = b"secret_column", Path(__file__).name.encode(), np.float32(987.654).tobytes()
    assert stored and not any(text in stored for text in secrets)
    assert not any(value.tobytes() in stored for value in table["secret_column"].to_numpy()[:5])


SETTINGS = {
    "jax_enable_x64": True,
    "jax_default_matmul_precision": "bfloat16",
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_default_prng_impl": "rbg",
    "jax_threefry_partitionable": False,
    "jax_random_seed_offset": 1,
    "jax_softmax_custom_jvp": not jax.config.jax_softmax_custom_jvp,
    "jax_debug_nans": True,
    "jax_disable_most_optimizations": True,
}


def digest(*static, leaf=X, fn=families.kl, tree=None):
    structure, types = tree or jax.tree.structure(leaf), (compiling._type(leaf),)
    request = compiling.Request(fn, tuple(enumerate(static)), (), structure, types, "full")
    found = identity.identify(request, jax.devices()[0])
    return found and found.digest


@pytest.mark.parametrize("name", [name for name in SETTINGS if name in jax.config.values])
def test_each_setting_is_in_the_key(name):
    before, usual = digest(), jax.config.values[name]
    jax.config.update(name, SETTINGS[name])
    try:
        assert digest() not in (before, None)
    finally:
        jax.config.update(name, usual)
    assert digest() == before


def test_contexts_are_in_the_key_and_logging_is_not():
    before = digest()
    with jax.enable_x64(True):
        assert digest() != before
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        assert digest() != before
    with jax.log_compiles(True):
        assert digest() == before


def test_arguments_are_in_the_key_by_type_and_static_ones_by_value():
    normal = families.MultivariateNormal._sized_family
    statics = [1, 1.0, True, "1", (1,), [1], {1: 1}, None, 0.0, -0.0, np.float32(1), np.dtype(int)]
    statics += [families.Product, kernels.RBF, Partial(families.kl, 1), Partial(families.kl, 2)]
    leaves = [X[:99], X[:, None], X.astype(np.int32), 1.0, 1, np.float32(1), jax.random.key(0)]
    trees = [families.Normal(0, 1), families.LogNormal(0, 1), normal(2), normal(3)]
    trees += [kernels.Polynomial(degree=2), kernels.Polynomial(degree=3)]
    found = [digest(), digest(fn=families.renyi), *map(digest, statics)]
    found += [digest(leaf=leaf) for leaf in leaves]
    found += [digest(tree=jax.tree.structure(tree)) for tree in trees]
    assert None not in found and len(set(found)) == len(found)
    assert [digest(value) for value in (X, object(), fit, Own, Partial(families.kl, X))] == [
        None
    ] * 5


PARTS = {
    "jax": (jax, "__version__", "0.0"),
    "jaxlib": (jax.lib, "__version__", "0.0"),
    "numpy": (np, "__version__", "0.0"),
    "python": (sys, "version", "3.0"),
    "cores": (identity, "cores", lambda: 999),
    "architecture": (identity.platform, "machine", lambda: "abacus"),
    "processor": (identity.internals, "compiler_of", lambda _: (b"", 0)),
}


@pytest.mark.parametrize("part", PARTS)
def test_each_version_and_the_machine_are_in_the_key(part, monkeypatch):
    before = digest()
    for name in ("_versions", "_machine"):
        monkeypatch.setattr(identity, name, getattr(identity, name).__wrapped__)
    assert digest() == before
    monkeypatch.setattr(*PARTS[part])
    assert digest() not in (before, None)


def test_another_optax_flag_or_device_compiles_again(folder, tmp_path):
    optax = shutil.copytree(Path(pytest.importorskip("optax").__file__).parent, tmp_path / "optax")
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
    assert run(MEAN, XLA_FLAGS=flags)[1] == 1
    assert run(MEAN, XLA_FLAGS=flags, PYTHONPATH=str(tmp_path))[1] == 0
    with open(optax / "__init__.py", "a") as file:
        file.write("__version__ = '9.9'\n")
    assert run(MEAN, XLA_FLAGS=flags, PYTHONPATH=str(tmp_path))[1] == 1
    assert run(MEAN, XLA_FLAGS=f"{flags} --xla_cpu_enable_fast_math=true")[1] == 1
    second = """
loc = families.Normal.fit(jax.device_put(x, jax.devices()[1])).loc
answer = loc, loc.device.id
"""
    for compiled in (1, 0):
        assert run(second, XLA_FLAGS=flags)[:2] == [[pytest.approx(X.mean()), 1], compiled]


def test_an_edit_to_the_source_takes_effect_whenever_it_is_made(folder, tmp_path):
    shutil.copytree(ROOT / "expfam_jax", tmp_path / "expfam_jax")
    file = tmp_path / "expfam_jax/kernels/_catalogue/stationary.py"
    usual, code = file.read_text(), "answer = kernels.RBF()(0.0, 1.0)"
    edited = usual.replace("jnp.exp(-squared / 2)", "jnp.exp(-squared / 4.0)")
    assert run(code, tmp_path)[:2] == [pytest.approx(np.exp(-1 / 2)), 1]
    file.write_text(edited)
    assert run(code, tmp_path)[:2] == [pytest.approx(np.exp(-1 / 4)), 1]
    # This process runs the edited code, though the file has the usual text by then.
    shutil.rmtree(folder)
    undo = f"kernels.RBF; open({str(file)!r}, 'w').write({usual!r})\n"
    assert run(undo + code, tmp_path)[0] == pytest.approx(np.exp(-1 / 4))
    assert run(code, tmp_path)[0] == pytest.approx(np.exp(-1 / 2))
