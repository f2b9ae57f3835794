import numpy as np

from expfam_jax import maxent
from tests.laws.call import Call

SEED, SOURCE = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4, 2))
SEED[0, 1, 1] = 0


def fit(seed, source):
    """The margins are those of a table, so that they agree however it changes."""
    margins = {(0, 1): source.sum(2), (2, 0): source.sum(1).T, (1, -1): source.sum(0)}
    return maxent.fit_table(seed, margins, tolerance=1e-12)


CALLS = [
    Call(
        "maxent.fit_table",
        fit,
        {"seed": SEED, "source": SOURCE},
        of="maxent.TableFit",
        covers=("maxent.TableFit",),
        uses={"table": lambda fit: fit.table},
        units=lambda inputs, a, b: {"source": a * inputs["source"]},
        shifts=False,
        in_units={"table": lambda value, a, b: a * value},
        rows=("seed", "source"),
        per_row=("table",),
        hard=({"seed": SEED * (SEED > 1.3)}, {"seed": 0 * SEED}, {"seed": SEED**60}),
    )
]
