"""The distribution closest to a prior that has given moments."""

import typing as _typing

from expfam_jax._core.public import publish_late as _publish_late

if _typing.TYPE_CHECKING:
    from expfam_jax._inference.estimate import Estimate
    from expfam_jax._inference.hypotheses import HypothesisTest
    from expfam_jax.maxent._areas.allocate import allocate
    from expfam_jax.maxent._areas.allocation import Allocation
    from expfam_jax.maxent._areas.population import SyntheticPopulation
    from expfam_jax.maxent._balance.balance import balance
    from expfam_jax.maxent._balance.dose import DoseResponse, balance_dose
    from expfam_jax.maxent._balance.effects import Balance
    from expfam_jax.maxent._balance.sensitivity import Sensitivity
    from expfam_jax.maxent._density.density import density
    from expfam_jax.maxent._density.result import Density
    from expfam_jax.maxent._family import family
    from expfam_jax.maxent._network.fit import network
    from expfam_jax.maxent._network.result import Network
    from expfam_jax.maxent._report import WeightWarning
    from expfam_jax.maxent._solution import Solution
    from expfam_jax.maxent._solve import solve
    from expfam_jax.maxent._survey.calibrate import calibrate
    from expfam_jax.maxent._survey.calibration import Calibration
    from expfam_jax.maxent._survey.replicates import Replicates
    from expfam_jax.maxent._survey.survey import CalibratedSurvey, Survey, survey
    from expfam_jax.maxent._table.fit import TableFit, fit_table
    from expfam_jax.maxent._targets import Interval, Sample, Soft, Total, Within

__all__ = [
    "Allocation",
    "Balance",
    "CalibratedSurvey",
    "Calibration",
    "Density",
    "DoseResponse",
    "Estimate",
    "HypothesisTest",
    "Interval",
    "Network",
    "Replicates",
    "Sample",
    "Sensitivity",
    "Soft",
    "Solution",
    "Survey",
    "SyntheticPopulation",
    "TableFit",
    "Total",
    "WeightWarning",
    "Within",
    "allocate",
    "balance",
    "balance_dose",
    "calibrate",
    "density",
    "family",
    "fit_table",
    "network",
    "solve",
    "survey",
]

__getattr__, __dir__ = _publish_late(
    __name__,
    {
        "_areas.allocate": "allocate",
        "_areas.allocation": "Allocation",
        "_areas.population": "SyntheticPopulation",
        "_balance.balance": "balance",
        "_balance.dose": "DoseResponse balance_dose",
        "_balance.effects": "Balance",
        "_balance.sensitivity": "Sensitivity",
        "_density.density": "density",
        "_density.result": "Density",
        "_family": "family",
        "expfam_jax._inference.estimate": "Estimate",
        "_network.fit": "network",
        "_network.result": "Network",
        "_report": "WeightWarning",
        "_solution": "Solution",
        "_solve": "solve",
        "_survey.calibrate": "calibrate",
        "_survey.calibration": "Calibration",
        "_survey.replicates": "Replicates",
        "_survey.survey": "CalibratedSurvey Survey survey",
        "expfam_jax._inference.hypotheses": "HypothesisTest",
        "_table.fit": "TableFit fit_table",
        "_targets": "Interval Sample Soft Total Within",
    },
)
