"""The mpmath values in ../shared/cases/families.json."""

import collections
import json

import jax
import numpy as np
import pytest

from expfam_jax import families
from tests import shared

pytestmark = pytest.mark.accuracy


def stacked(name, rows, dtype):
    arrays = {key: np.array([row[key] for row in rows], float) for key in rows[0]}
    for key in {"direction", "x"} & set(arrays) if name == "VonMisesFisher" else ():
        arrays[key] /= np.linalg.norm(arrays[key], axis=-1, keepdims=True)
    return {key: array.astype(dtype) for key, array in arrays.items()}


@jax.jit
def everything(p, q, x):
    moments = {op: getattr(p, op)() for op in ("entropy", "mean", "variance")}
    return moments | {"log_prob": p.log_prob(x), "kl": families.kl(p, q)}


@pytest.mark.quick
@pytest.mark.slow
def test_reference_cases(dtype):
    groups = collections.defaultdict(list)
    for case in json.loads(shared.path("cases/families.json").read_text()):
        groups[case["family"], *map(np.shape, case["params"].values())].append(case)
    assert groups

    for (name, *_), cases in groups.items():
        point = next(case["x"] for case in cases if "x" in case)
        p = stacked(name, [case["params"] for case in cases], dtype)
        q = stacked(name, [case.get("other", case["params"]) for case in cases], dtype)
        x = stacked(name, [{"x": case.get("x", point)} for case in cases], dtype)["x"]
        cls = getattr(families, name)
        results = jax.device_get(everything(cls(**p), cls(**q), x))
        for i, case in enumerate(cases):
            got, want, op = results[case["op"]][i], np.array(case["value"]), case["op"]
            size = max(abs(want).max(), op in ("log_prob", "entropy"))
            assert got.dtype == dtype
            assert abs(got - want).max() <= size * (1e-10 if dtype == np.float64 else 1e-4), case
