"""Choosing a Gaussian process's centres, and with them its hyperparameters by Titsias' bound."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.errors import Status
from expfam_jax._core.padding import can_pad
from expfam_jax.models._gaussian_process.hyperparameters import Found, Unpack, ascend, loss_at
from expfam_jax.models._gaussian_process.inputs import Inputs
from expfam_jax.models._gaussian_process.posterior import padded_data
from expfam_jax.models._inducing.centres import Centres, chosen, sampled
from expfam_jax.models._inducing.passes import Observed
from expfam_jax.optimize._drivers import OnStep

MOST_CENTRES = 2000
"""Of a fit that was given no number."""
# Such a fit stops at the centres that leave this trace, in units of the noise's variance.
_NEGLIGIBLE = 1e-3
# It climbs the bound only if so few centres leave no more than this, since else the bound misleads.
_FEW, _TIGHT = 640, 10.0
# Its sample's search has converged, so it spends no more than so many steps with that many.
_REFINEMENTS = 12
# In the log likelihood: a step's gain that ends the search, and a gain that justifies new centres.
_LEAST_GAIN, _WORTHWHILE = 1e-2, 1.0
_ROUNDS, _PRODUCTS = 4, 2**37


class Inducing(NamedTuple):
    given: int | Centres | None
    seed: Array

    def centres(self, inputs: Inputs) -> Centres:
        return self._chosen(inputs, MOST_CENTRES)[0]

    def refine(
        self, unpack: Unpack, u: Any, inputs: Inputs, limits: tuple[float, int], on_step: OnStep
    ) -> Found:
        """Centres that suit the hyperparameters alternate with hyperparameters that suit them."""
        n, status, steps, loss = len(inputs.y), Status.OK, 0, np.inf
        data = padded_data(inputs._replace(centres=Centres(inputs.x, 0)))
        padded = unpack._replace(noise=data.along(unpack.noise))
        for _ in range(1 if isinstance(self.given, Centres) else _ROUNDS):
            kernel, noise = unpack(u)
            centres, left = self._chosen(inputs._replace(kernel=kernel, noise=noise), _FEW)
            if self.given is None and left > _TIGHT:
                break
            given = padded, data._replace(centres=centres), inputs.mean
            if steps and not n * (loss - float(loss_at(u, *given))) > _WORTHWHILE:
                break
            most = limits[1] - steps
            if self.given is None:
                most = min(most, _REFINEMENTS * _FEW**2 // len(centres.points) ** 2 - steps)
            if most <= 0:
                break
            u, status, more, loss = ascend(*given, u, (limits[0], most), on_step, _LEAST_GAIN / n)
            steps += more
            if status == Status.MAX_STEPS and steps < limits[1]:
                return u, Status.OK, steps
        return u, status, steps

    def _chosen(self, inputs: Inputs, most: int) -> tuple[Centres, Any]:
        """Also the trace that they leave. `most` applies where the user gave nothing."""
        if isinstance(self.given, Centres):
            return self.given, 0.0
        xp: Any = np if can_pad(inputs) else jnp
        scale = xp.broadcast_to(1 / xp.asarray(inputs.noise), inputs.y.shape)
        most = self.given or min(most, len(inputs.y))
        sample = sampled(Observed(inputs.x, scale, inputs.y), most, self.seed, _PRODUCTS)
        centres, left = chosen(inputs.kernel, sample, most, self.seed)
        if self.given is not None or is_traced(left):
            return centres, 0.0
        left = np.asarray(left)
        count = min(int(centres.count), 1 + int(np.sum(left > _NEGLIGIBLE)))
        return centres.first(count), left[count - 1]
