"""A pickle holds a version, stable names and NumPy's arrays, and outlives a move of any file."""

import copy
import functools
import inspect
import io
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest

import expfam_jax
from expfam_jax import families, kernels, optimize
from expfam_jax._core import names, pickling
from tests.stored import user
from tests.stored.format import assert_in_format, globals_of, layout, name_in, unpinned
from tests.stored.make import NEW, SAMPLES, archive_of
from tests.test_surface import exported

ROOT = Path(__file__).parents[2]


def through_joblib(thing):
    file = io.BytesIO()
    joblib.dump(thing, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def through_pickle(thing, protocol=None):
    return pickle.loads(pickle.dumps(thing, protocol))


WAYS = {
    **{f"protocol {n}": functools.partial(through_pickle, protocol=n) for n in (0, 2, 4, 5)},
    "cloudpickle": lambda thing: pickle.loads(cloudpickle.dumps(thing)),
    "joblib": through_joblib,
    "deepcopy": copy.deepcopy,
}
each_way = pytest.mark.parametrize("again", WAYS.values(), ids=WAYS)


class Holding(kernels.Kernel):
    """A user's subclass."""

    held: object


class Own(NamedTuple):
    array: object


def assert_same_results(name, thing, other):
    use = SAMPLES[name][1]
    for got, wanted in zip(use(other), use(thing), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.long
def test_a_sample_is_in_the_pinned_format_and_keeps_its_results(name):
    with jax.enable_x64(not name.startswith("float32/")):
        thing = SAMPLES[name][0]()
        data = pickle.dumps(thing)
        assert_in_format(data)
        if name != "glm/normal":  # whose errors now need a `weight_kind`
            assert_same_results(name, thing, pickle.loads(data))


@pytest.mark.parametrize("again", [*WAYS.values(), copy.copy], ids=[*WAYS, "copy"])
@pytest.mark.parametrize(
    "name", ["kernels/partial", "members/Product", "calibrations/mixed_used", "maxent/table"]
)
def test_every_way_of_copying_keeps_the_results(name, again, x64):
    thing = SAMPLES[name][0]()
    assert_same_results(name, thing, again(thing))


def test_every_public_class_is_versioned():
    for path, cls in exported().items():
        if inspect.isclass(cls) and not issubclass(cls, Exception | int):
            assert cls.__reduce_ex__ is kernels.Kernel.__reduce_ex__, f"{path} needs `@versioned`"


def test_each_pinned_name_means_one_thing():
    """In the files of all versions, since their pickles must still open."""
    texts = (path.read_text("utf-8") for path in Path(__file__).parent.glob("version-*.txt"))
    public = exported()
    for name in {name_in(line) for text in texts for line in text.splitlines()}:
        first, *rest = name.split(".")
        thing = getattr(expfam_jax, first) if f"{first}.{''.join(rest[:1])}" in public else None
        assert callable(functools.reduce(getattr, rest, thing or names.find(first)))


def test_a_name_is_given_once():
    sources = (path.read_text("utf-8") for path in (ROOT / "expfam_jax").rglob("*.py"))
    given = [name for text in sources for name in re.findall(r'@stored_as\("(.*)"\)', text)]
    assert len(given) == len(set(given))
    assert all(len(names.definitions()[name]) == 1 for name in given)


def test_a_name_that_two_classes_share_is_noticed(monkeypatch):
    other = names.definitions()["Sum"]
    monkeypatch.setitem(names.definitions(), "Power", names.definitions()["Power"] + other)
    with pytest.raises(LookupError, match="2 definitions"):
        names.find("Power")
    with pytest.raises(AssertionError, match="stored_as"):
        assert_in_format(pickle.dumps(kernels.RBF() ** 2))


def test_a_changed_field_is_noticed():
    changed = (kernels.RBF() ** 2)._replace(added=1)
    assert [name_in(line) for line in unpinned(layout(pickle.dumps(changed)))] == ["Power"]


def test_a_newer_version_is_refused_before_its_classes_are_sought(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", pickling.VERSION + 1)
        data = pickle.dumps(kernels.RBF()).replace(b"RBF", b"NEW")
    for load in (pickle.load, expfam_jax.load):
        with pytest.raises(ValueError, match=r"format version \d+, but .* Upgrade expfam_jax"):
            load(io.BytesIO(data))


def test_upgrades_run_in_order_from_the_version_of_the_pickle(monkeypatch):
    kernel, version = kernels.RBF(3.0) ** 2, pickling.VERSION
    old = pickle.dumps(kernel)
    monkeypatch.setattr(pickling, "VERSION", version + 1)
    later = pickle.dumps(kernel)
    monkeypatch.setattr(pickling, "VERSION", version + 2)
    upgrades = {
        (version + 2, "Power"): lambda fields: fields | {"exponent": fields["exponent"] * 10},
        (version + 1, "Power"): lambda fields: fields | {"exponent": fields["exponent"] + 1},
        (version + 1, "kernels.Kernel"): lambda fields: fields | {"mark": True},
    }
    monkeypatch.setattr(pickling, "UPGRADES", upgrades)
    assert [pickle.loads(data).exponent for data in (old, later)] == [30, 20]
    assert pickle.loads(old).mark and not hasattr(pickle.loads(later), "mark")


@each_way
@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_arrays_keep_their_kind(again, kind, x64):
    arrays = [jnp.ones(2, t) for t in (jnp.float64, jnp.float32, jnp.bfloat16, jnp.int64, bool)]
    arrays += [jnp.full(2, 0.1), jax.random.split(jax.random.key(3, impl=kind))]
    *got, host = again(Holding([*arrays, np.ones(2)])).held
    assert type(host) is np.ndarray
    for ours, theirs in zip(got, arrays, strict=True):
        assert isinstance(ours, jax.Array) and jax.typeof(ours) == jax.typeof(theirs)
        assert (ours == theirs).all()


def test_float64_is_kept_at_any_depth_for_a_reader_with_x64_off():
    with jax.enable_x64(True):
        data = pickle.dumps(Holding({"a": functools.partial(max, Own(jnp.array([0.1])))}))
    with jax.enable_x64(False):
        assert pickle.loads(data).held["a"].args[0].array.tolist() == [0.1]


@each_way
def test_shared_references_and_cycles_survive(again):
    array, plain = jnp.ones(3), {"a": [1, 2]}
    private = names.find("Part")
    part = private._make([array] * len(private._fields))
    loop = [array, part]
    first, second = Holding(loop), Holding((array, part, plain))
    loop += [loop, first]
    first, second, plain = again([first, second, plain])
    assert first.held[0] is second.held[0] is first.held[1][0]
    assert type(first.held[1]) is private and first.held[1] is second.held[1]
    assert first.held[2] is first.held and first.held[3] is first
    assert second.held[2] is plain


def test_a_users_own_names_are_stored_as_usual():
    function = jax.tree_util.Partial(functools.partial(user.decaying, 0.5))
    data = pickle.dumps(Holding(kernels.from_function(function)))
    assert {(__name__, "Holding"), (user.__name__, "decaying")} <= set(globals_of(data))
    assert_in_format(data)
    assert pickle.loads(data).held(0.0, 2.0) == pytest.approx(np.exp(-1))
    by_value = WAYS["cloudpickle"](kernels.from_function(lambda a, b: 3 * a * b))
    assert by_value(1.0, 2.0) == 6


def test_a_pickle_that_is_loaded_under_a_transform_holds_no_tracer():
    data, loaded = pickle.dumps(Holding([jnp.ones(2), jnp.asarray(1.0), jax.random.key(0)])), []
    jax.jit(lambda: loaded.extend(pickle.loads(data).held))()
    assert [isinstance(array, jax.core.Tracer) for array in loaded] == [False] * 3


def test_a_deep_copy_works_under_a_transform():
    assert jax.grad(lambda loc: copy.deepcopy(families.Normal(loc, 1.0)).mean())(0.5) == 1


def test_an_optimisers_state_is_in_the_format():
    state = optimize.newton().init(jnp.ones(2))
    data = pickle.dumps(state)
    assert_in_format(data)
    assert jax.tree.structure(pickle.loads(data)) == jax.tree.structure(state)


def test_a_large_array_is_written_without_a_copy():
    thing, buffers = Holding(jnp.ones(2**20)), []
    tracemalloc.start()
    data = pickle.dumps(thing, 5, buffer_callback=buffers.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, len(data)) < thing.held.nbytes / 10
    assert np.shares_memory(np.asarray(buffers[0]), np.asarray(thing.held))


def run(script, folder, *arguments):
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True, cwd=folder)


def test_loading_imports_only_what_it_needs(tmp_path):
    (tmp_path / "kernel").write_bytes(pickle.dumps(kernels.RBF() ** 2))
    script = """
import pickle, sys
pickle.load(open(sys.argv[1], "rb"))
others = "maxent models estimators _glm _rows".split()
assert not {f"expfam_jax.{name}" for name in others} & set(sys.modules)
"""
    run(script, ROOT, tmp_path / "kernel")


def test_pickles_open_after_files_have_moved(tmp_path, x64):
    package = tmp_path / "expfam_jax"
    shutil.copytree(ROOT / "expfam_jax", package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in ("_rows", "_tables", "_glm", "_inference"):
        (package / folder).rename(package / f"{folder}_moved")
        for path in package.rglob("*.py"):
            text = path.read_text("utf-8")
            path.write_text(re.sub(rf"expfam_jax\.{folder}\b", r"\g<0>_moved", text), "utf-8")
    fit, calibration = (SAMPLES[name][0]() for name in ("glm/normal", "calibrations/mixed"))
    wanted = NEW, np.asarray(fit.predict(NEW)), calibration.mean("pay").standard_error
    (tmp_path / "new").write_bytes(pickle.dumps((fit, calibration, *wanted)))
    script = """
import pickle, sys, zipfile
import jax, numpy as np, expfam_jax
jax.config.update("jax_enable_x64", True)
*new, x, predicted, error = pickle.load(open("new", "rb"))
assert {"expfam_jax._glm_moved", "expfam_jax._tables_moved"} <= set(sys.modules)
archive = zipfile.ZipFile(sys.argv[1])
old = [expfam_jax.load(archive.open(name)) for name in ("glm/normal", "calibrations/mixed")]
for fit, calibration in (new, old):
    np.testing.assert_allclose(fit.predict(x), predicted, rtol=1e-6)
    np.testing.assert_allclose(calibration.mean("pay").standard_error, error, rtol=1e-6)
"""
    run(script, tmp_path, archive_of("011c9be"))
