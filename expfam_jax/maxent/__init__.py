"""The distribution closest to a prior that has given moments."""

from expfam_jax._core.public import publish as _publish
from expfam_jax.maxent._balance.balance import balance
from expfam_jax.maxent._balance.dose import DoseResponse, balance_dose
from expfam_jax.maxent._balance.effects import Balance
from expfam_jax.maxent._density.density import density
from expfam_jax.maxent._density.result import Density
from expfam_jax.maxent._family import family
from expfam_jax.maxent._inference.estimate import Estimate
from expfam_jax.maxent._network.fit import network
from expfam_jax.maxent._network.result import Network
from expfam_jax.maxent._report import WeightWarning
from expfam_jax.maxent._solution import Solution
from expfam_jax.maxent._solve import solve
from expfam_jax.maxent._survey.calibrate import calibrate
from expfam_jax.maxent._survey.calibration import Calibration
from expfam_jax.maxent._survey.replicates import Replicates
from expfam_jax.maxent._targets import Interval, Sample, Soft, Total, Within

__all__ = [
    "Balance",
    "Calibration",
    "Density",
    "DoseResponse",
    "Estimate",
    "Interval",
    "Network",
    "Replicates",
    "Sample",
    "Soft",
    "Solution",
    "Total",
    "WeightWarning",
    "Within",
    "balance",
    "balance_dose",
    "calibrate",
    "density",
    "family",
    "network",
    "solve",
]
_publish(globals())
