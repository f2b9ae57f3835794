"""The family of Markov chains on a few states, given by their log potentials."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_numbers,
    dot,
    is_traced,
    on_host,
    readable,
    require,
    require_finite,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._core.labels import columns_of, common_labels, rows_of
from expfam_jax._core.rounding import prefers_float64
from expfam_jax._special import samplers
from expfam_jax._special.functions.logistic import log_softmax_at, softmax_entropy, softmax_kl
from expfam_jax.families._base import Definition, mix, trailing
from expfam_jax.families._base.batching import broadcast_batches, broadcast_member, over_batch
from expfam_jax.families._base.evaluation import evaluate
from expfam_jax.families._base.parameters import Constraint, as_parameters
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._structured import recursion

_POTENTIALS = Constraint("be finite or −inf", lambda v: v < np.inf, ndim=2)
_LENGTHS = Constraint("be whole numbers of at least 1", lambda v: (v >= 1) & (v == v.round()))
# Sums over all pairs of states are formed for about this many entries at a time.
_ENTRIES = 2**16


class Chain(Distribution):
    """Paths x of T steps through S states, with p(x) ∝ exp(Σ unary[t, xₜ] + Σ pairwise[xₜ, xₜ₊₁]).

    η = both arrays, flattened; φ = the indicators of each step's state and the counts of the
    transitions; h = 1, and A is the forward recursion. A potential of −inf forbids its state or
    transition; such a member has no finite η.

    `fit` takes `num_states`, which defaults to the largest state plus one. It gives each step its
    own `unary`, so it needs many paths of one length, which show every state at every step and
    every transition.

    Args:
        unary: Shape (..., T, S).
        pairwise: Shape (S, S) for all steps, or (..., T − 1, S, S). In a batch whose members each
            have one matrix, give it as (..., 1, S, S).
        lengths: How many steps each member uses; T by default. Beyond them the potentials and
            the states of a path are ignored, marginals are zero, and draws are −1.
    """

    unary: Array
    pairwise: Array
    lengths: Array
    _constraints: ClassVar = {"unary": _POTENTIALS, "pairwise": _POTENTIALS, "lengths": _LENGTHS}
    _known: ClassVar = ("lengths",)
    _event_ndim: ClassVar = 1

    def __init__(self, unary: Any, pairwise: Any, *, lengths: Any = None) -> None:
        named = ("pairwise", columns_of(pairwise)), ("pairwise.index", rows_of(pairwise))
        common_labels(("unary", columns_of(unary)), *named)
        shape, pairs = as_numbers("unary", unary).shape, as_numbers("pairwise", pairwise).shape
        if len(shape) < 2:
            raise ValueError(f"`unary` must have shape (steps, states), but has shape {shape}.")
        steps, states = shape[-2:]
        if pairs[-2:] != (states, states) or pairs[-3:-2] not in ((), (1,), (steps - 1,)):
            raise ValueError(
                f"`pairwise` must have shape {(states, states)} or {(steps - 1, states, states)}, "
                f"to suit `unary`, but has shape {pairs}. For one matrix per member of a batch, "
                "pass `pairwise[:, None]`."
            )
        if len(pairs) == len(shape) == 3 and pairs[0] == shape[0] > 1:
            raise ValueError(
                f"The {pairs[0]} matrices of `pairwise` could go with the members or with the "
                "steps. Pass `pairwise[:, None]` for the first, or `pairwise[None]` for the second."
            )
        if lengths is not None:
            unary = _without_padding("unary", unary, lengths, 1)
            if pairs[-3:-2] > (1,):
                pairwise = _without_padding("pairwise", pairwise, lengths, 2)
        if pairs[-3:-2] == (0,):
            pairwise = np.zeros((states, states), int)
        elif pairs[-3:-2] == (1,):
            pairwise = as_numbers("pairwise", pairwise)[..., 0, :, :]
        by_step = _POTENTIALS._replace(ndim=min(np.ndim(pairwise), 2 + (pairs[-3:-2] > (1,))))
        given = {
            "unary": unary,
            "pairwise": pairwise,
            "lengths": steps if lengths is None else lengths,
        }
        self._set(**as_parameters(self._constraints | {"pairwise": by_step}, given))
        if not is_traced(self):
            used = readable(self.lengths)
            require("lengths", used <= steps, f"be at most the {steps} steps of `unary`", used)
            if any(readable(a).min() == -np.inf for a in (self.unary, self.pairwise)):
                possible = on_host(lambda a: a > -np.inf, evaluate(self, "_log_partition"))
                cure = "Together with those of `pairwise`, its entries of −inf forbid them all."
                require("unary", possible, "be such that some path is possible", cure=cure)

    @property
    def event_shape(self) -> Shape:
        return self.unary.shape[-2:-1]

    @prefers_float64
    def log_partition(self) -> Array:
        """A. Its gradient in the potentials is the marginals, and is finite beside −inf too."""
        return evaluate(self, "_log_partition")

    @prefers_float64
    def marginals(self) -> Array:
        """The chance of each state at each step, of shape (..., T, S)."""
        return evaluate(self, "_marginals")

    @prefers_float64
    def pair_marginals(self) -> Array:
        """The chance of each transition at each step, of shape (..., T − 1, S, S)."""
        return evaluate(self._by_step(), "_pair_marginals")

    @prefers_float64
    def mode(self) -> Array:
        """The most likely path, of shape (..., T)."""
        return _mode(self)

    @classmethod
    def _shared_family(cls, steps: int, states: int, by_step: bool) -> Family:
        sizes = steps, states, by_step
        family = Family._of(
            log_partition=lambda eta, lengths: _a(*_split(eta, *sizes), lengths),
            statistic=partial(_statistic, states, by_step),
            init=[0.0],
            event_shape=(steps,),
            support=lambda x, lengths: (np.arange(steps) >= lengths) | _is_state(x, states),
            domain=lambda eta, lengths: True,
        )
        return family._replace(_size=steps * states + states**2 * (steps - 1 if by_step else 1))

    @classmethod
    def _family_for(cls, x: Any, num_states: int | None = None, **known: Any) -> Family:
        paths = as_numbers("x", x)
        if known or paths.ndim < 2:
            raise TypeError("Fitting Chain takes paths of shape (rows, steps), and `num_states=`.")
        if num_states is None:
            if is_traced(paths):
                raise TypeError(
                    "`x` is traced, so its states cannot be counted. Pass `num_states`."
                )
            require_finite("x", paths)
            num_states = int(readable(paths).max(initial=1)) + 1
        family = cls._sized_family(paths.shape[-1], as_count("num_states", num_states), False)
        return family._replace(_known=as_parameters(cls._constraints, {"lengths": paths.shape[-1]}))

    def _own_family(self) -> Definition:
        family = self._sized_family(*self.unary.shape[-2:], self.pairwise.ndim > self.unary.ndim)
        return family._replace(_known={"lengths": self.lengths})

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        unary, pairwise = _split(eta, *family._recipe)  # type: ignore[misc]
        lengths = jnp.broadcast_to(family._known["lengths"], eta.shape[:-1])
        return cls._unchecked(unary=unary, pairwise=pairwise, lengths=lengths)

    def _natural(self) -> Array:
        flat = [a.reshape(*self.batch_shape, -1) for a in (self.unary, self.pairwise)]
        return jnp.concatenate(flat, axis=-1)

    def _valid(self) -> Array:
        return super()._valid() & (self.lengths <= self.event_shape[0])

    def _generalised(self) -> Self | None:
        return None if self.pairwise.ndim > self.unary.ndim else self._by_step()

    def _by_step(self) -> Self:
        if self.pairwise.ndim > self.unary.ndim:
            return self
        steps = self.event_shape[0] - 1
        return self._replace(pairwise=self.pairwise[..., None, :, :].repeat(steps, axis=-3))

    def _each(self, fn: Callable[..., Any], *others: tuple[Array, int]) -> Any:
        """Map `fn(unary, pairwise, first, ...)`, in the recursion's terms, over the batch."""
        pairwise = self.pairwise, self.pairwise.ndim - len(self.batch_shape)
        own = (self.unary, 2), pairwise, (self.lengths, 0)
        return over_batch(lambda *a: fn(*_stream(*a[:3]), *a[3:]), *own, *others)

    def _used(self) -> Array:
        return jnp.arange(self.event_shape[0]) < self.lengths[..., None]

    def _log_partition(self) -> Array:
        return self._each(recursion.log_partition)

    def _marginals(self) -> Array:
        return self._each(jax.grad(recursion.log_partition)) * self._used()[..., None]

    def _pair_marginals(self) -> Array:
        return self._each(jax.grad(recursion.log_partition, 1))[..., 1:, :, :]

    def _mean(self) -> Array:
        return dot(self._marginals(), np.arange(self.unary.shape[-1], dtype=self.unary.dtype))

    def _variance(self) -> Array:
        squares = (np.arange(self.unary.shape[-1]) - self._mean()[..., None]) ** 2
        return jnp.sum(self._marginals() * squares.astype(self.unary.dtype), axis=-1)

    def _draws_by_row(self) -> bool:
        return False

    def _sample(self, key: Array, shape: Shape) -> Array:
        batch, (steps,) = self.batch_shape, self.event_shape
        count = math.prod(shape[: len(shape) - len(batch)])

        def one(unary: Array, pairwise: Array, first: Array, noise: Array) -> Array:
            found, added = recursion.messages(unary, pairwise, first)
            paths = recursion.walk_back(found, pairwise, first, recursion.pick, noise)
            return jnp.where(jnp.isfinite(added).all(), paths, -1)

        noise = samplers.uniform(key, (*batch, steps, count), self.unary.dtype)
        paths = jnp.moveaxis(self._each(one, (noise, 2)), -1, 0)
        return jnp.where(self._used(), paths, -1).reshape(*shape, steps)

    def _safe_point(self, x: Array) -> Any:
        return 0

    # Read backwards, a path is a run of categorical draws, each given the state after it.
    # Summing their terms keeps the digits that ηᵀφ − A would lose.

    def _log_prob(self, x: Array, supported: Array) -> Array:
        def one(found: Array, pairwise: Array, last: Array, path: Array) -> Array:
            following = jnp.roll(path, -1)
            steps = np.arange(len(path)) if pairwise.ndim == 3 else ...
            odds = found + jnp.where(last[:, None], 0, pairwise.mT[steps, following, :])
            possible = jnp.take_along_axis(odds, path[:, None], 1) != -jnp.inf
            terms = log_softmax_at(jnp.where(possible, odds, 0), path[:, None])
            return jnp.where(possible, terms, -jnp.inf).sum()

        pairs = "(t,s,s)" if self.pairwise.ndim > self.unary.ndim else "(s,s)"
        paths = jnp.where(self._used(), x, 0).astype(np.int32)
        return jnp.vectorize(one, signature=f"(t,s),{pairs},(t),(t)->()")(
            *self._each(_backward), paths
        )

    def _entropy(self) -> Array:
        return self._each(lambda *chain: _mean_over_steps(softmax_entropy, chain))

    def _kl(self, other: Self) -> Array:
        batch = np.broadcast_shapes(self.batch_shape, other.batch_shape)
        p, q = broadcast_member(self, batch), broadcast_member(other, batch)
        theirs = [(a, a.ndim - len(batch)) for a in q._each(lambda *chain: chain)]
        return p._each(lambda *both: _mean_over_steps(softmax_kl, both[:3], both[3:]), *theirs)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        """Over the paths that both allow. Where the divergence is infinite, `self` stands in."""

        def blend(ours: Array, theirs: Array) -> Array:
            both = (ours > -jnp.inf) & (theirs > -jnp.inf)
            ends = jnp.where(both, ours, 0), jnp.where(both, theirs, 0)
            return jnp.where(both, mix(trailing(weight, ours.ndim), *ends), -jnp.inf)

        mixed = jax.tree.map(blend, self, other)._replace(lengths=self.lengths)
        p, q, m = jax.lax.stop_gradient((self, other, mixed))
        finite = jnp.where(weight < 1, m._log_partition() > -jnp.inf, p._kl(q) < jnp.inf)
        mixed = jax.tree.map(lambda a, b: jnp.where(trailing(finite, a.ndim), a, b), mixed, self)
        return mixed, jnp.zeros(self.batch_shape, bool)


def _without_padding(name: str, potentials: Any, lengths: Any, ndim: int) -> Any:
    """Zeros beyond each length, where a model's output may well be NaN."""
    potentials, lengths = as_numbers(name, potentials), as_numbers("lengths", lengths)
    broadcast_batches(**{name: potentials.shape[: -ndim - 1], "lengths": lengths.shape})
    used = np.arange(potentials.shape[-ndim - 1]) + (ndim - 1) < lengths[..., None]
    where = jnp.where if any(isinstance(a, Array) for a in (potentials, used)) else np.where
    return where(trailing(used, used.ndim + ndim), potentials, 0)


@compiled
def _mode(chain: Chain) -> Array:
    chain = chain._cast(chain._dtype())
    return jnp.where(
        chain._used() & chain._valid()[..., None], chain._each(recursion.best_path), -1
    )


def _split(eta: Array, steps: int, states: int, by_step: bool) -> tuple[Array, Array]:
    batch, (unary, pairwise) = eta.shape[:-1], jnp.split(eta, [steps * states], axis=-1)
    pairs = (steps - 1,) * by_step + (states, states)
    return unary.reshape(*batch, steps, states), pairwise.reshape(*batch, *pairs)


def _stream(unary: Array, pairwise: Array, length: Array) -> tuple[Array, Array, Array]:
    step = jnp.arange(len(unary))
    unary = jnp.where((step < length)[:, None], unary, recursion.idle(unary.shape[1], unary.dtype))
    if pairwise.ndim == 3:
        pairwise = jnp.pad(pairwise, ((1, 0), (0, 0), (0, 0)))
    return unary, pairwise, (step == 0) | (step >= length)


def _a(unary: Array, pairwise: Array, length: Array) -> Array:
    return recursion.log_partition(*_stream(unary, pairwise, length))


def _is_state(x: Array, states: int) -> Array:
    return (x >= 0) & (x < states) & (x == jnp.round(x))


def _statistic(states: int, by_step: bool, x: Array, lengths: Array) -> Array:
    used = jnp.arange(len(x)) < lengths
    marks = ((x[:, None] == np.arange(states)) & used[:, None]).astype(lengths.dtype)
    pairs = marks[:-1, :, None] * marks[1:, None] if by_step else dot(marks[:-1].T, marks[1:])
    return jnp.append(marks, pairs)


def _backward(unary: Array, pairwise: Array, first: Array) -> tuple[Array, Array, Array]:
    return recursion.messages(unary, pairwise, first)[0], *recursion.out_of(pairwise, first)


def _mean_over_steps(fn: Callable[..., Array], *chains: Any) -> Array:
    """Σₜ of the first chain's mean of `fn`, which is given each one's log odds at t given t + 1."""
    chances = jnp.roll(jax.grad(recursion.log_partition)(*chains[0]), -1, axis=0)
    parts = [_backward(*chain) for chain in chains]
    occurs = jnp.roll(_occurring(*parts[0]), -1, axis=0)

    def step(t: Array) -> Array:
        odds = [
            found[t] + jnp.where(last[t], 0, pairwise[t] if pairwise.ndim == 3 else pairwise).T
            for found, pairwise, last in parts
        ]
        empty = [jnp.all(each == -jnp.inf, axis=1) for each in odds]
        values = fn(*(jnp.where(e[:, None], 0, each) for e, each in zip(empty, odds, strict=True)))
        infinite = empty[-1] | (values == jnp.inf)
        total = jnp.sum(chances[t] * jnp.where(infinite, 0, values))
        return jnp.where(jnp.any(occurs[t] & infinite), jnp.inf, total)

    size = max(_ENTRIES // chances.shape[1] ** 2, 1)
    return jax.lax.map(step, jnp.arange(len(chances)), batch_size=min(size, len(chances))).sum()


def _occurring(found: Array, pairwise: Array, last: Array) -> Array:
    """Which states lie on a possible path. Their chances would not tell, as they may underflow."""

    def step(later: Array, t: Array) -> tuple[Array, Array]:
        allowed = (pairwise[t] if pairwise.ndim == 3 else pairwise) > -jnp.inf
        now = (found[t] > -jnp.inf) & (last[t] | jnp.any(allowed & later, axis=1))
        return now, now

    return jax.lax.scan(step, found[0] > 0, jnp.arange(len(found)), reverse=True)[1]
