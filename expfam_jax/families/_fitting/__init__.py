"""Maximum likelihood: summaries of data, and the map from mean to natural parameters."""

from expfam_jax.families._fitting.inverse import found, require_solved
from expfam_jax.families._fitting.moments import Deviation, Information, Mean, log_divergence
from expfam_jax.families._fitting.summary import (
    FitResult,
    Summary,
    finish,
    require_rows,
    require_supported,
)
from expfam_jax.families._fitting.tally import Tally
