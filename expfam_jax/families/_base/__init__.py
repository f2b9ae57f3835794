"""What families and members are built from: a definition, batch axes and checked arguments."""

from expfam_jax.families._base.batching import (
    average,
    batch_of,
    broadcast_batches,
    spoil_unless,
    trailing,
)
from expfam_jax.families._base.bregman import mix, mix_scales
from expfam_jax.families._base.definition import Definition, same_definition, same_values
from expfam_jax.families._base.evaluation import evaluate
from expfam_jax.families._base.parameters import POSITIVE, require_key
