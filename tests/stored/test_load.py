"""What each release pickled still opens, and gives the results that it gave then."""

import inspect
import io
import pickle
import zipfile
from typing import NamedTuple

import numpy as np
import pytest

import expfam_jax
from expfam_jax import _load, families, kernels
from tests.stored.format import private_names
from tests.stored.make import FIRST, RELEASES, SAMPLES, archive_of

EACH = [(release, name) for release, names in RELEASES.items() for name in names]


def stored(release, name):
    with zipfile.ZipFile(archive_of(release)) as archive, archive.open(name) as file:
        return expfam_jax.load(file)


def assert_gives(thing, use, wanted, rtol):
    assert repr(thing)
    again = pickle.dumps(thing)
    assert private_names(again) == set()
    for copy in (thing, pickle.loads(again)):
        for result, expected in zip(use(copy), wanted, strict=True):
            if np.asarray(expected).dtype.kind == "f":
                np.testing.assert_allclose(result, expected, rtol=rtol, atol=rtol / 10)
            else:
                np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("release", "name"), [e for e in EACH if not e[1].startswith("float32")])
def test_a_stored_sample_gives_its_results(release, name, x64):
    build, use = SAMPLES[name]
    # The error of a total has since been corrected where the population is only the prior's sum.
    corrected = release == "f777d1c" and name.startswith("calibrations/zero_prior")
    wanted = use(build()) if corrected else stored(release, f"{name}.expected")
    assert_gives(stored(release, name), use, wanted, 1e-8)


@pytest.mark.parametrize(("release", "name"), [e for e in EACH if e[1].startswith("float")])
def test_float64_is_kept_for_a_reader_with_x64_off(release, name):
    wanted = stored(release, f"{name}.expected")
    assert_gives(stored(release, name), SAMPLES[name][1], wanted, 1e-5)


def test_every_public_family_of_the_first_release_is_stored():
    classes = {type(stored("f777d1c", name)) for name in FIRST if name.startswith("members/")}
    public = {c for _, c in inspect.getmembers(families, inspect.isclass)}
    assert len(classes & public) == 33


@pytest.mark.parametrize("form", [str, lambda path: path, lambda p: io.BytesIO(p.read_bytes())])
def test_it_reads_a_path_or_a_file_from_this_version(form, tmp_path):
    path = tmp_path / "kernel.pickle"
    path.write_bytes(pickle.dumps({"k": 2.0 * kernels.RBF(3.0)}))
    assert expfam_jax.load(form(path))["k"].right.lengthscale == 3.0


class Pair(NamedTuple):
    width: float
    unit: float


class Old:
    pass


def test_changed_classes_are_converted_from_the_inside_out(monkeypatch):
    old = Old()
    old.size = Pair(2.0, 3.0)
    data = pickle.dumps([old, old], 2).replace(__name__.encode(), b"expfam_jax.kernels._gone")
    changed = {
        "kernels._gone.Pair": lambda width, unit: width * unit,
        "kernels._gone.Old": lambda size: _load.restored("Power", exponent=size),
    }
    monkeypatch.setattr(_load, "CHANGED", changed)
    first, second = expfam_jax.load(io.BytesIO(data))
    assert first is second and type(first) is type(kernels.RBF() ** 2) and first.exponent == 6.0
