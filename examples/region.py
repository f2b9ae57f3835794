"""From a survey and the census counts of every zone to a synthetic population.

    python examples/region.py folder households.csv

The folder holds calm_households.csv, calm_zones.csv, calm_tracts.csv and calm_areas.csv: American
Community Survey households, by the US Census Bureau, and the controls of Oregon's
Corvallis-Albany-Lebanon model, in the long form that `maxent.allocate` reads. Needs pandas.
"""

import sys
from pathlib import Path

import jax
import pandas as pd

from expfam_jax import maxent


def main(folder: str | Path, output: str | Path) -> None:
    names = "households", "zones", "tracts", "areas"
    sample, zones, tracts, areas = (pd.read_csv(Path(folder) / f"calm_{n}.csv") for n in names)
    # Three small zones ask for a kind of household that the sample lacks.
    targets = {"zone": zones, "tract": tracts}
    a = maxent.allocate(sample, targets, areas=areas, prior="weight", conflicts="nearest")
    population = a.synthesize(jax.random.key(0))
    population.to_frame().to_csv(output, index=False)

    print(population)
    for name, result in {"weights": a, "households": population}.items():
        print(
            f"The {name} miss the counts by {abs(result.balance_table()['miss']).sum():.0f} in all."
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
