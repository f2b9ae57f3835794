"""From mean to natural parameters, against efax, the only peer that has that map."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import family_peers
from benchmarks.family_members import arguments, in_each_precision
from benchmarks.limits import one_pass
from benchmarks.race import Race, race
from expfam_jax import families

# efax's natural parameters, in our order and with our offset.
_FROM_EFAX = {
    "Gamma": lambda q: jnp.stack([q.shape_minus_one + 1, q.negative_rate], axis=-1),
    "Beta": lambda q: q.alpha_minus_one + 1,
    "Dirichlet": lambda q: q.alpha_minus_one + 1,
    "VonMisesFisher": lambda q: q.mean_times_concentration,
}


def races(scale: float) -> Iterator[Race]:
    if not family_peers.has_efax():
        return iter(())
    # In float32 efax's solver runs to its step limit, for up to 15 minutes on a million values.
    sizes = {"float32": int(1e4 * scale), "float64": int(1e6 * scale)}
    return in_each_precision(
        lambda dtype: (_race(name, sizes[dtype], dtype) for name in _FROM_EFAX)
    )


def _race(name: str, size: int, dtype: str) -> Race:
    given = jax.device_put(arguments(name, size, dtype))
    member = getattr(families, name)(**given)
    family, eta = member.family, np.asarray(member.natural)
    means = family_peers.efax().builders[name](**given).to_exp()

    def judge(answer: Any, _: Any) -> tuple[float, str]:
        error = np.linalg.norm(answer - eta, axis=-1) / np.linalg.norm(eta, axis=-1)
        error = np.nan_to_num(error, nan=np.inf)
        return float(error.max()), "" if np.median(error) < 1e-2 else "is wrong"

    theirs = jax.jit(lambda means: _FROM_EFAX[name](means.to_nat()))
    ours = functools.partial(jax.jit(family.natural_parameters), family.mean_parameters(eta))
    return race(
        f"{name}, natural from mean parameters, {size:,} values, {dtype}",
        {"expfam_jax": ours},
        {"efax": functools.partial(theirs, means)},
        judge,
        target=20,
        rounds=2,
        pause=0,
        work=one_pass(eta, eta),
    )
