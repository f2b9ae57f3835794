"""Rake a survey to its population's margins, both read from CSV files.

    python examples/survey.py [sample.csv] [margins.csv]

The files in `examples/data` are made up. The margins are a long table that holds counts, shares and
rounded percentages. Needs pandas.
"""

import sys
from pathlib import Path

import pandas as pd

from expfam_jax import maxent

DATA = Path(__file__).with_name("data")


def read(path: str | Path) -> pd.DataFrame:
    return pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig").dropna(how="all")


def main(
    sample: str | Path = DATA / "sample.csv", margins: str | Path = DATA / "margins.csv"
) -> maxent.Calibration:
    calibration = maxent.calibrate(read(sample), read(margins), prior="weight")
    hours = calibration.mean("hours")
    print(calibration)
    print(f"Mean hours of work: {hours.estimate:.3f} (standard error {hours.standard_error:.3f})")
    return calibration


if __name__ == "__main__":
    main(*sys.argv[1:])
