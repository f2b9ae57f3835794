"""The mpmath values in ../shared/cases/families.json, for the families that exist."""

import collections
import json

import numpy as np
import pytest

from expfam_jax import families
from tests import shared

NAMES = ["Bernoulli", "Categorical", "Exponential", "Gamma", "Normal", "Poisson"]


@pytest.mark.parametrize("name", NAMES)
def test_reference_cases(name, dtype):
    groups = collections.defaultdict(list)
    for case in json.loads(shared.path("cases/families.json").read_text()):
        if case["family"] == name:
            groups[case["op"], *map(np.shape, case["params"].values())].append(case)
    assert groups

    def member(cases, field):
        arguments = {k: np.array([c[field][k] for c in cases], dtype) for k in cases[0][field]}
        return getattr(families, name)(**arguments)

    for (op, *_), cases in groups.items():
        p = member(cases, "params")
        if op == "kl":
            got = families.kl(p, member(cases, "other"))
        elif op == "log_prob":
            got = p.log_prob(np.array([c["x"] for c in cases], dtype))
        else:
            got = getattr(p, op)()
        want = np.array([c["value"] for c in cases])
        error = abs(np.asarray(got) - want) / np.maximum(abs(want), op in ("log_prob", "entropy"))
        assert got.dtype == dtype
        assert error.max() <= (1e-10 if dtype == np.float64 else 1e-4), cases[error.argmax()]
