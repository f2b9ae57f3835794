"""The CALM files to whole households, by PopulationSim.

PopulationSim needs NumPy 1 and Python 3.12 or older, so it gets an environment of its own:

    python3.12 -m venv popsim && popsim/bin/pip install populationsim==0.10.0
    popsim/bin/python -P benchmarks/populationsim_peer.py <folder with calm_*.csv> <output.csv>

The output has a line for each household: `row` (its position in calm_households.csv, from 0),
`zone` and `tract`. The settings are those of PopulationSim's own CALM example, without its
controls of persons, and without the reports, traces and checkpoints, which only cost time.
Its Numba balancer is turned on, since it is much faster. The first run in an environment compiles
that, so time a later one.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import pandas as pd
import populationsim

IMPORTANCES = {
    "zone": {"size": 5000, "age": 500, "income": 500},
    "tract": {"workers": 1000, "building": 1000},
}
SETTINGS = {
    "geographies": ["region", "seed", "tract", "zone"],
    "seed_geography": "seed",
    "household_id_col": "row",
    "household_weight_col": "weight",
    "total_hh_control": "total",
    "max_expansion_factor": 30,
    "GROUP_BY_INCIDENCE_SIGNATURE": True,
    "INTEGERIZE_WITH_BACKSTOPPED_CONTROLS": True,
    "SUB_BALANCE_WITH_FLOAT_SEED_WEIGHTS": False,
    "USE_CVXPY": False,
    "USE_NUMBA": True,
    "USE_SIMUL_INTEGERIZER": True,
    "checkpoints": False,
    "output_tables": {"action": "include", "tables": ["expanded_household_ids"]},
    "models": [
        "input_pre_processor",
        "setup_data_structures",
        "initial_seed_balancing",
        "meta_control_factoring",
        "final_seed_balancing",
        "integerize_final_seed_weights",
        "sub_balancing.geography=tract",
        "sub_balancing.geography=zone",
        "expand_households",
        "write_tables",
    ],
}


def write_project(source: Path, project: Path) -> None:
    """Writes the data, controls and settings as PopulationSim reads them."""
    households = pd.read_csv(source / "calm_households.csv")
    tables = {
        "households": households.assign(row=households.index, seed=1),
        "persons": pd.DataFrame({"row": households.index}),  # Required, though never counted.
        "geo_cross_walk": pd.read_csv(source / "calm_areas.csv").assign(region=1, seed=1),
    }
    controls = [("total", "zone", 10**9, "households.weight > 0")]
    for area, importances in IMPORTANCES.items():
        targets = pd.read_csv(source / f"calm_{area}s.csv")
        counts = targets.pivot(index=area, columns=["variable", "level"], values="value")
        columns = {"total": counts["size"].sum(axis=1)} if area == "zone" else {}
        for variable, importance in importances.items():
            for level, count in counts[variable].items():
                name = f"{variable}_{level}"
                columns[name] = count
                controls.append((name, area, importance, f"households['{variable}'] == {level}"))
        tables[f"{area}_control_data"] = pd.DataFrame(columns).reset_index()

    for folder in ("configs", "data", "output"):
        (project / folder).mkdir()
    for name, table in tables.items():
        table.to_csv(project / "data" / f"{name}.csv", index=False)
    spec = pd.DataFrame(controls, columns=["target", "geography", "importance", "expression"])
    spec = spec.assign(control_field=spec["target"], seed_table="households")
    spec.to_csv(project / "configs" / "controls.csv", index=False)
    inputs = [{"tablename": name, "filename": f"{name}.csv"} for name in tables]
    inputs[0]["index_col"] = "row"
    settings = SETTINGS | {"input_table_list": inputs}
    (project / "configs" / "settings.yaml").write_text(json.dumps(settings))  # JSON is YAML.


def synthesize(project: Path) -> pd.DataFrame:
    """Runs PopulationSim on a project, and returns its households."""
    parser = argparse.ArgumentParser()
    populationsim.add_run_args(parser)
    folders = {"config": "configs", "data": "data", "output": "output"}
    populationsim.run(parser.parse_args([f"--{k}={project / v}" for k, v in folders.items()]))
    households = pd.read_csv(project / "output" / "final_expanded_household_ids.csv")
    return households[["row", "zone", "tract"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Synthesizes the CALM region by PopulationSim.")
    parser.add_argument("folder", type=Path, help="the folder with calm_*.csv")
    parser.add_argument("output", type=Path, help="the CSV file to write")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)  # Or else it logs several lines for each zone.
    with tempfile.TemporaryDirectory() as folder:
        write_project(args.folder, Path(folder))
        synthesize(Path(folder)).to_csv(args.output, index=False)


if __name__ == "__main__":
    main()
