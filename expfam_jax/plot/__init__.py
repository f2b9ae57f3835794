"""Views of results in matplotlib, which comes with the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

import importlib.util as _util

if _util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "expfam_jax.plot needs matplotlib. Run `pip install matplotlib`.", name="matplotlib"
    )

from expfam_jax._core.public import publish as _publish
from expfam_jax.plot._areas import misses
from expfam_jax.plot._distributions import density, moment_check
from expfam_jax.plot._weights import love, weights

__all__ = ["density", "love", "misses", "moment_check", "weights"]
_publish(globals())
