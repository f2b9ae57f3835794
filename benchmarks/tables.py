"""A three-way table fitted to its three two-way margins: trips by origin, destination and purpose.

The seed is a gravity model with noise. The margins come from another, in which distance deters
more and the purposes have moved. An answer counts if it meets every entry to 1e-8, relatively.
"""

from collections.abc import Iterator

import humanleague
import numpy as np
from ipfn.ipfn import ipfn

from benchmarks.race import Race, race
from expfam_jax import maxent

_TOLERANCE = 1e-8
_KEPT = (1, 2), (0, 2), (0, 1)


def trips(zones: int, purposes: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The seed, and the sums over each axis of the table that it is to resemble."""
    rng = np.random.default_rng(0)
    places = rng.uniform(size=(zones, 2))
    distance = np.linalg.norm(places[:, None] - places, axis=-1)[..., None]
    deterrence = rng.uniform(2, 10, purposes)

    def table(steepness: float) -> np.ndarray:
        leaving, arriving = rng.lognormal(size=(2, zones, purposes))
        noise = rng.lognormal(sigma=0.5, size=(zones, zones, purposes))
        return leaving[:, None] * arriving * np.exp(-steepness * deterrence * distance) * noise

    seed, later = table(1), table(1.3)
    return seed, [later.sum(axis) for axis in range(3)]


def races(scale: float) -> Iterator[Race]:
    """ipfn and humanleague are some fifty times slower than NumPy, so they get the small table."""
    yield _race(max(int(200 * scale**0.5), 5), packages=False)
    yield _race(max(int(50 * scale**0.5), 5), packages=True)


def _race(zones: int, *, packages: bool) -> Race:
    seed, margins = trips(zones, 50)

    def ours() -> np.ndarray:
        given = dict(zip(_KEPT, margins, strict=True))
        return np.asarray(maxent.fit_table(seed, given, tolerance=_TOLERANCE).table)

    def in_place() -> np.ndarray:
        table, gap = seed.copy(), np.inf
        while gap > _TOLERANCE:
            gap = 0
            for axis, margin in enumerate(margins):
                ratio = margin / table.sum(axis)
                table *= np.expand_dims(ratio, axis)
                gap = max(gap, abs(ratio - 1).max())
        return table

    def by_factors() -> np.ndarray:
        (jk, ik, ij), gap = map(np.ones_like, margins), np.inf
        while gap > _TOLERANCE:
            before = ik, ij
            jk = margins[0] / np.einsum("ijk,ik,ij->jk", seed, ik, ij)
            ik = margins[1] / np.einsum("ijk,jk,ij->ik", seed, jk, ij)
            ij = margins[2] / np.einsum("ijk,jk,ik->ij", seed, jk, ik)
            gap = abs(ik / before[0] - 1).max() + abs(ij / before[1] - 1).max()
        return seed * jk * ik[:, None] * ij[..., None]

    def with_ipfn() -> np.ndarray:
        limits = {"convergence_rate": _TOLERANCE, "rate_tolerance": 0, "max_iteration": 10_000}
        return ipfn(seed.copy(), margins, list(map(list, _KEPT)), **limits).iteration()

    def with_humanleague() -> np.ndarray:
        return humanleague.ipf(seed, list(map(np.array, _KEPT)), margins)[0]

    def judge(table: np.ndarray, _: np.ndarray) -> tuple[float, str]:
        error = max(abs(table.sum(axis) / margin - 1).max() for axis, margin in enumerate(margins))
        return error, "" if error <= _TOLERANCE else "misses the margins"

    peers = {"NumPy, scaling in place": in_place, "NumPy, einsum on factors": by_factors}
    return race(
        f"A {' × '.join(map(str, seed.shape))} table with three two-way margins",
        {"maxent.fit_table": ours},
        peers | ({"ipfn": with_ipfn, "humanleague": with_humanleague} if packages else {}),
        judge,
        target=None if packages else 3,
    )
