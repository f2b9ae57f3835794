"""A file for each family or set of close relatives, and here the names that all of them use."""

from expfam_jax._core.counts import Shape
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import POSITIVE, REAL, Constraint
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
