"""log_prob, entropy and KL of a million members, against the JAX libraries that have them."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import family_peers
from benchmarks.family_members import ELEMENTARY, SPECIAL, arguments, in_each_precision
from benchmarks.family_peers import Library
from benchmarks.limits import one_pass
from benchmarks.race import Race, race

OPS = "log_prob", "entropy", "kl"


def races(scale: float, names: tuple[str, ...] = (*SPECIAL, *ELEMENTARY)) -> Iterator[Race]:
    return in_each_precision(functools.partial(_races, int(1e6 * scale), names))


def _races(size: int, names: tuple[str, ...], dtype: str) -> Iterator[Race]:
    ours, peers, scipy = family_peers.ours(), family_peers.on_jax(), family_peers.scipy()
    ratios, result = [], None
    for name in names:
        p, q = (arguments(name, size, dtype, seed) for seed in (1, 2))
        x = np.asarray(ours.builders[name](**p).sample(jax.random.key(0)))
        for op in OPS:
            given = jax.device_put((p, {"log_prob": x, "kl": q}.get(op)))
            # The one peer that has this takes over a minute on a million.
            count = size // 50 if (name, op) == ("Multinomial", "entropy") else size
            if count < size:
                given = jax.device_put((arguments(name, count, dtype, 1), None))
            rivals = {label: _compiled(peer, name, op, *given) for label, peer in peers.items()}
            if not any(rivals.values()):
                continue
            beside = {}
            if op == "log_prob" and name in scipy.builders:
                member = scipy.builders[name](**p)
                beside["SciPy"] = functools.partial(scipy.evaluate, op, member, x)
            if result:
                yield result  # one behind, so that the last can carry the mean
            result = race(
                f"{name} {op}, {count:,} values, {dtype}",
                {"expfam_jax": _compiled(ours, name, op, *given)},
                {label: run for label, run in rivals.items() if run},
                _judge,
                target=1.5 if (name, op) == ("Gamma", "kl") else 0.95,
                rounds=6,
                beside=beside,
                pause=0,
                work=one_pass(given, x.reshape(len(x), -1)[: len(x) * count // size, 0]),
            )
            ratio = result.ratio(result.entries[0])
            ratios += [ratio] if name in SPECIAL and ratio == ratio else []
    if ratios:
        mean = statistics.geometric_mean(ratios)
        result.notes.append(
            f"Geometric mean of the {len(ratios)} rows with special functions, {dtype}: "
            f"{mean:.2f}×; target 1.5×: {'met' if mean >= 1.5 else 'MISSED'}"
        )
    yield result


def _compiled(library: Library, name: str, op: str, p: Any, argument: Any) -> Any:
    """Nothing if the library lacks the operation."""
    if name not in library.builders:
        return None
    build: Callable[..., Any] = library.builders[name]

    def run(p: Any, argument: Any) -> Any:
        if isinstance(p, dict):
            p, argument = build(**p), build(**argument) if op == "kl" else argument
        return library.evaluate(op, p, argument)

    try:
        if library.methods:  # efax is handed its natural parameters ready made
            p, argument = build(**p), build(**argument) if op == "kl" else argument
            argument = argument[..., :-1] if (name, op) == ("Dirichlet", "log_prob") else argument
        jax.eval_shape(run, p, argument)
    except (NotImplementedError, AttributeError, ValueError, TypeError):
        return None
    jax.clear_caches()  # so that the first call pays for all its tracing
    return functools.partial(jax.jit(run), p, argument)


def _judge(answer: Any, ours: Any) -> tuple[float, str]:
    """Against our answer, which the tests hold to mpmath. A peer counts if it has two digits."""
    answer, ours = np.asarray(answer, float), np.asarray(ours, float)
    error = np.nan_to_num(abs(answer - ours) / np.maximum(abs(ours), 1), nan=np.inf)
    return float(error.max()), "" if np.quantile(error, 0.99, method="lower") < 1e-2 else "differs"
