"""One file for each family, and a few for what related families share."""

from expfam_jax._core.counts import Shape
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import POSITIVE, REAL, Constraint
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
