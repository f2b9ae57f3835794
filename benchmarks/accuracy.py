"""Each library's error on a file of reference cases: python -m benchmarks.accuracy CASES.json

A case names a `family`, its `params`, an `op`, its `x` or `other`, and the exact `value`.
"""

import argparse
import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import family_peers
from benchmarks.family_members import in_each_precision

TOLERANCE = {"float32": 1e-4, "float64": 1e-10}


def error_of(library: family_peers.Library, case: dict[str, Any], dtype: str) -> float | None:
    """None if the library does not have this family or operation."""
    name, op = case["family"], case["op"]

    def array(key: str, value: Any) -> jax.Array:
        if name == "VonMisesFisher" and key in ("direction", "x"):
            value = np.divide(value, np.linalg.norm(value))
        return jnp.asarray(value, int if (name, key) == ("Categorical", "x") else dtype)

    def member(field: str) -> Any:
        return library.builders[name](**{key: array(key, v) for key, v in case[field].items()})

    try:
        argument = member("other") if op == "kl" else array("x", case.get("x", 1))
        got = np.asarray(library.evaluate(op, member("params"), argument), float)
    except (KeyError, NotImplementedError, AttributeError, ValueError, TypeError):
        return None
    size = max(np.max(np.abs(case["value"])), op in ("log_prob", "entropy"), 1e-300)
    return float(np.nan_to_num(np.max(abs(got - case["value"])) / size, nan=np.inf, posinf=np.inf))


def table(cases: list[dict[str, Any]], dtype: str) -> Iterator[str]:
    libraries = {"expfam_jax": family_peers.ours()} | family_peers.on_jax()
    errors = collections.defaultdict(lambda: {label: [] for label in libraries})
    for case in cases:
        for label, library in libraries.items():
            if (error := error_of(library, case, dtype)) is not None:
                errors[case["family"]][label].append(error)
    yield f"\n| {dtype} | {' | '.join(libraries)} |\n|---|{'---|' * len(libraries)}"
    for name, found in errors.items():
        yield f"| {name} | {' | '.join(f'{max(e):.0e}' if e else '' for e in found.values())} |"
    pooled = [np.concatenate([found[label] for found in errors.values()]) for label in libraries]
    counts = [f"{np.sum(e <= TOLERANCE[dtype])} of {len(e)}" for e in pooled]
    yield f"| Within {TOLERANCE[dtype]:.0e} | {' | '.join(counts)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    loaded = json.loads(parser.parse_args().cases.read_text())
    for line in in_each_precision(lambda dtype: table(loaded, dtype)):
        print(line)
