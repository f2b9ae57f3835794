"""Every family under test. A new one needs only an `Entry` in a module of `entries/`."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest

from expfam_jax import families


def log_uniform(rng, low, high, size):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def nudge(rng, like):
    """Changes of either sign, whose size runs by row from a few roundings up to order one."""
    return (rng.normal(size=like.shape).T * log_uniform(rng, 1e-6, 1, len(like))).T


@dataclasses.dataclass(frozen=True)
class Entry:
    """The functions from `natural` on work in mpmath, on one member and one point.

    A vector reaches them as a NumPy array of mpf, and so does a matrix.
    """

    name: str
    ordinary: Callable
    """`(rng, n)` gives the keyword arguments of n ordinary members."""
    hard: Callable
    """The same, from the regimes in which the textbook forms cancel."""
    scipy: Callable
    """One member's arguments give an object with `logpdf` or `logpmf`. Its `mean`, `var`,
    `entropy` and `cdf` are used where it has them."""
    natural: Callable
    """`(**arguments)` gives η as a list."""
    log_partition: Callable
    """`(eta, **known)`."""
    statistic: Callable
    """`(x, **known)` gives φ as a list."""
    log_base: Callable = lambda x, **known: 0
    entropy: Callable | None = None
    """`(**arguments)`; needed where h varies."""
    near: Callable | None = None
    """`(rng, arguments)` gives close members. By default, each argument times exp(nudge)."""
    uniforms: Callable | None = None
    """`(x, **arguments)` turns one member's draws into a list of uniform samples, where SciPy has
    no `cdf` of a scalar."""
    outside: object = None
    """A point outside the support."""
    known: tuple = ()
    make: Callable | None = None
    """In place of the class that `name` names, up to any "-suffix"."""

    def build(self, **arguments):
        return (self.make or getattr(families, self.name.partition("-")[0]))(**arguments)

    def neighbours(self, rng, arguments):
        if self.near:
            return self.near(rng, arguments)
        return {
            k: v if k in self.known else v * np.exp(nudge(rng, v)) for k, v in arguments.items()
        }

    def known_of(self, arguments):
        return {name: arguments[name] for name in self.known}

    def exact_log_prob(self, arguments, x):
        eta, known = self.natural(**arguments), self.known_of(arguments)
        inner = mp.fdot(eta, self.statistic(x, **known))
        return inner - self.log_partition(eta, **known) + self.log_base(x, **known)

    def exact_entropy(self, arguments, x):
        if self.entropy:
            return self.entropy(**arguments)
        eta, known = self.natural(**arguments), self.known_of(arguments)
        return (
            self.log_partition(eta, **known)
            - self.slope(eta, eta, known)
            - self.log_base(x, **known)
        )

    def exact_kl(self, ours, theirs):
        p, q, known = self.natural(**ours), self.natural(**theirs), self.known_of(ours)
        rise = self.log_partition(q, **known) - self.log_partition(p, **known)
        return rise - self.slope(p, [b - a for a, b in zip(p, q, strict=True)], known)

    def along(self, eta, direction, known, t):
        return self.log_partition([a + t * v for a, v in zip(eta, direction, strict=True)], **known)

    def slope(self, eta, direction, known):
        h = mp.mpf(10) ** -(mp.mp.dps // 3)
        return (self.along(eta, direction, known, h) - self.along(eta, direction, known, -h)) / (
            2 * h
        )


def row(arguments, i):
    return {name: value[i] for name, value in arguments.items()}


def to_mp(value):
    if isinstance(value, dict):
        return {name: to_mp(v) for name, v in value.items()}
    return np.frompyfunc(mp.mpf, 1, 1)(np.asarray(value, float))


QUICK = {"Normal", "UserRayleigh"}


@functools.cache
def entries():
    names = sorted(path.stem for path in (Path(__file__).parent / "entries").glob("*.py"))
    return [
        e for n in names for e in importlib.import_module(f"tests.families.entries.{n}").ENTRIES
    ]


def each(where=lambda entry: True):
    """Parametrise a test's `entry`."""
    marks = {name: [pytest.mark.quick] for name in QUICK}
    chosen = [
        pytest.param(e, id=e.name, marks=marks.get(e.name, [])) for e in entries() if where(e)
    ]
    return pytest.mark.parametrize("entry", chosen)
