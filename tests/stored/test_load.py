"""What version 0.1.0 pickled still opens, and gives the results that it gave then."""

import inspect
import io
import pickle
import zipfile
from typing import NamedTuple

import numpy as np
import pytest

import expfam_jax
from expfam_jax import _load, families, kernels
from tests.stored.make import ARCHIVE, SAMPLES


def stored(name):
    with zipfile.ZipFile(ARCHIVE) as archive, archive.open(name) as file:
        return expfam_jax.load(file)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_sample_gives_its_results(name, x64):
    thing, (_, use) = stored(name), SAMPLES[name]
    assert repr(thing)
    # The error of a total has since been corrected where the population is only the prior's sum.
    corrected = name.startswith("calibrations/zero_prior")
    wanted = use(SAMPLES[name][0]()) if corrected else stored(f"{name}.expected")
    for copy in (thing, pickle.loads(pickle.dumps(thing))):
        for result, expected in zip(use(copy), wanted, strict=True):
            if np.asarray(expected).dtype.kind == "f":
                np.testing.assert_allclose(result, expected, rtol=1e-8, atol=1e-9)
            else:
                np.testing.assert_array_equal(result, expected)


def test_every_public_family_of_that_version_is_stored():
    classes = {type(stored(name)) for name in SAMPLES if name.startswith("members/")}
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
        "kernels._gone.Old": lambda size: _load.restored("kernels.RBF", lengthscale=size),
    }
    monkeypatch.setattr(_load, "CHANGED", changed)
    first, second = expfam_jax.load(io.BytesIO(data))
    assert first is second and type(first) is kernels.RBF and first.lengthscale == 6.0
