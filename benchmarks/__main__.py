"""Run the benchmarks on JAX's default device, print the tables and save them as JSON."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

SUITES = [
    "scripts",
    "first_calls",
    "sizes",
    "maxent_dense",
    "raking",
    "tables",
    "surveys",
    "estimates",
    "effects",
    "areas",
    "maxent_jobs",
    "family_values",
    "family_inverses",
    "family_draws",
    "family_fits",
    "kernel_matrices",
    "kernel_models",
    "inducing",
    "tails",
    "glm",
    "regression",
    "mixtures",
    "chains",
    "networks",
    "spins",
    "mapped",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)} and gpu; all by default"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/latest.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, "gpu"}:
        parser.error(f"unknown suites {sorted(unknown)}; choose from {SUITES}")

    # A forced kernel, as some containers set, would slow the peers' products.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # Steady races also report a first call, which here always includes compiling.
    os.environ["EXPFAM_JAX_CACHE"] = "off"
    # Memory is measured in child processes, which need their share of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from threadpoolctl import threadpool_info

    jax.config.update("jax_enable_x64", True)
    machine = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "platform": platform.machine(),
        "blas": "/".join(sorted({pool.get("architecture", "") for pool in threadpool_info()})),
        "python": platform.python_version(),
    } | {name: version(name) for name in ("jax", "optax", "numpy", "scipy")}
    print(", ".join(f"{key} {value}" for key, value in machine.items()))

    from benchmarks.race import summary

    races = []
    for suite in options.suites or SUITES + ["gpu"] * (jax.default_backend() == "gpu"):
        for race in importlib.import_module(f"benchmarks.{suite}").races(options.scale):
            print(f"\n{race}", flush=True)
            races.append(dataclasses.replace(race, suite=suite))
        _save(options.output, machine, races)  # a failure in a later suite loses nothing
    print(f"\n{summary(races)}")
    print(f"\nSaved {options.output}")


def _save(path: Path, machine: dict[str, Any], races: list[Any]) -> None:
    results = [dataclasses.asdict(race) | {"ratio": race.ratio(race.entries[0])} for race in races]
    path.parent.mkdir(parents=True, exist_ok=True)
    # JSON has no NaN, which is the error of a peer that raised.
    plain = json.loads(json.dumps(results), parse_constant=lambda _: None)
    path.write_text(json.dumps({"machine": machine, "races": plain}, indent=1) + "\n")


if __name__ == "__main__":
    main()
