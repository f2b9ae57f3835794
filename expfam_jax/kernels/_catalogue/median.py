"""The median heuristic for a lengthscale."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import as_float, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.kernels._points import checked_points


@computes_as_given
def median_lengthscale(x: Any, *, max_points: int = 2000) -> Any:
    """The median Euclidean distance between points that do not coincide.

    It is a Python float, or for traced points an array through which no gradient flows.

    Args:
        x: Points, of shape (n, d) or (n,).
        max_points: With more rows than this, use that many, drawn with a fixed seed.

    Raises:
        ValueError: The points are misshapen, not finite or all alike. Traced, bad values give NaN.
    """
    points, limit = checked_points("x", x), as_count("max_points", max_points)
    n = len(points)
    rows = np.random.default_rng(0).choice(n, limit, replace=False) if n > limit else np.arange(n)
    if is_traced(points):
        points = jax.lax.stop_gradient(as_float("x", points).reshape(n, -1))
        return nan_unless(jnp.isfinite(points).all(), _traced_median(points[rows]))
    chosen = np.asarray(points).reshape(n, -1)[rows].astype(np.float64)
    unit = np.ldexp(1.0, np.frexp(np.ptp(chosen, axis=0).max())[1] - 1)  # keeps squares in range
    from scipy.spatial.distance import pdist  # late, since it is slow to import

    distances = pdist(chosen / unit)
    if not distances.any():
        cure = "Raise `max_points`." if n > limit else "Choose the lengthscale yourself."
        raise ValueError(f"`x` must have two different points among the {len(rows)} used. {cure}")
    return float(unit * np.median(distances[distances > 0]))


@compiled
def _traced_median(x: jax.Array) -> jax.Array:
    unit = jnp.ptp(x, axis=0).max()
    distances = jax.lax.map(lambda row: jnp.linalg.norm((x - row) / unit, axis=1), x)
    return unit * jnp.nanmedian(jnp.where(distances > 0, distances, jnp.nan))
