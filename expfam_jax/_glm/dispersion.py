"""A negative binomial's `total_count`, fitted in turns with the coefficients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.errors import ConvergenceError
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Columns
from expfam_jax._rows.streamed import Streamed
from expfam_jax.families import NegativeBinomial
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation
from expfam_jax.optimize._stopping import Stopping

POISSON = 1e12
"""The count that stands for the Poisson limit."""

_ROUNDS = 100


def in_turns(
    fit_at: Callable[[float], tuple[Any, np.ndarray]], y: np.ndarray, shares: np.ndarray
) -> Any:
    """`fit_at` gives a fit and its means. The two parts are orthogonal, so few turns do."""
    rows, count = Streamed(Columns([], len(y))), 1.0
    for _ in range(_ROUNDS):
        fit, means = fit_at(count)
        excess = shares @ ((y - means) ** 2 - y)  # the slope at the Poisson limit
        following = POISSON
        if excess > 0:

            def evaluate(x: np.ndarray, _: bool, means: np.ndarray = means) -> Evaluation:
                value, slope, bend = rows.fold(_terms, add, (y, means, shares), x[0])[0]
                return Evaluation(value, slope[None], abs(bend)[None, None])

            start = np.log([shares @ means**2 / excess])
            found = minimize(rows, evaluate, start, Stopping(1e-11, gradient_noise=1e-15))
            following = min(float(np.exp(found.x[0])), POISSON)
        if abs(1 / following - 1 / count) <= 1e-8 * (1 / count + 1 / (shares @ means)):
            return fit
        count = following
    raise ConvergenceError("The negative binomial's `total_count` did not settle. Pass a value.")


def _terms(_: Any, data: Any, mask: jax.Array, log_count: jax.Array) -> Any:
    used = mask & (data[2] > 0)
    y, means, shares = (jnp.where(used, a, fill) for a, fill in zip(data, (0, 1, 0), strict=True))

    def loss(t: jax.Array) -> jax.Array:
        member = NegativeBinomial._from_logits(jnp.log(means) - t, total_count=jnp.exp(t) + 0 * y)
        return -jnp.sum(shares * member._log_prob(y, mask))

    one = jnp.ones_like(log_count)
    (value, slope), (_, bend) = jax.jvp(jax.value_and_grad(loss), (log_count,), (one,))
    return (value, slope, bend), None
