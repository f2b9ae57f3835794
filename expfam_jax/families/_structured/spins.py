"""The Ising and Potts families: spins that interact in pairs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, dot, is_traced, readable, require, require_finite
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status, nan_unless
from expfam_jax._core.labels import columns_of, common_labels, rows_of
from expfam_jax._core.memory import require_room
from expfam_jax._core.rounding import keeps_float64, prefers_float64
from expfam_jax._special import samplers
from expfam_jax._special.functions.logistic import softmax_entropy, softmax_kl
from expfam_jax.families._base import Definition, require_key
from expfam_jax.families._base.batching import over_batch
from expfam_jax.families._base.evaluation import Estimate, evaluate
from expfam_jax.families._base.parameters import REAL, Constraint, as_parameters
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import Mean
from expfam_jax.families._structured import boundary, enumeration, gibbs
from expfam_jax.families._structured.enumeration import Space
from expfam_jax.families._structured.gibbs import Energy, GibbsDraws
from expfam_jax.optimize._implicit import implicit_root


class Spins(Distribution):
    """What Ising and Potts share."""

    fields: Array
    couplings: Array
    _event_ndim: ClassVar = 1
    _signed: ClassVar[bool]

    @classmethod
    @keeps_float64
    def fit(cls, x: Any, weights: Any = None, *, progress: bool = False, **known: Any) -> Self:
        """The member whose means and correlations are those of the rows of x, by exact sums.

        Raises:
            InfeasibleError: Some values never occur together. The message names the spins.
        """
        family: Any = cls._family_for(x, **known)
        try:
            return family.fit(x, weights, progress=progress)
        except InfeasibleError:
            if np.ndim(x) > 2:
                raise
            raise cls._explain(cls._space_of(family), x, weights) from None

    @prefers_float64
    def log_partition(self) -> Array:
        """A, by a sum over all states."""
        return evaluate(self, "_log_partition")

    @prefers_float64
    def marginals(self) -> Array:
        """The chance of each value of each spin, of shape (..., spins, values), lowest first."""
        return evaluate(self, "_marginals")

    @prefers_float64
    def mode(self) -> Array:
        """The most likely state."""
        return _mode(self)

    def gibbs(
        self,
        key: Array,
        num_samples: int,
        *,
        chains: int = 64,
        burn_in: int = 500,
        thin: int = 1,
        throw: bool = True,
    ) -> GibbsDraws:
        """Draws by Gibbs sampling, for any number of spins.

        Args:
            key: A random key.
            num_samples: How many draws to return, from all chains together.
            chains: How many to run. They start far apart.
            burn_in: The sweeps over all spins before a chain's first draw.
            thin: The sweeps from one draw to the next.
            throw: Whether chains that have not mixed are an error. Otherwise see the result's `ok`.

        Raises:
            ConvergenceError: The chains have not mixed. The message names the spins.
        """
        require_key(key)
        count, chains = as_count("num_samples", num_samples), as_count("chains", chains, 4)
        energy, space = self._energy(), self._space
        kept = max(-(-count // chains), gibbs.LEAST_SWEEPS)
        require_room("The draws", (kept * chains, space.spins), float, "Draw fewer at a time.")
        start_key, key = jax.random.split(key)
        start = gibbs.scattered(start_key, space.spins, space.values, chains)
        sweeps = as_count("burn_in", burn_in, 0), as_count("thin", thin)
        codes, r_hat = gibbs.run(energy, start, key, kept, *sweeps)
        codes = codes[np.linspace(kept - 1, 0, -(-count // chains)).round().astype(int)[::-1]]
        draws = self._decoded(codes.mT.reshape(-1, space.spins)[:count].astype(int))
        result = GibbsDraws(draws, nan_unless(self._valid(), r_hat))
        if throw and not is_traced(result) and not result.ok:
            cure = "Raise `thin` and `burn_in`. Strong couplings may trap a chain for good."
            raise gibbs.not_mixed(r_hat, self._labels, cure)
        return result

    def estimate_log_partition(
        self, key: Array, *, chains: int = 256, steps: int = 1000
    ) -> Estimate:
        """A and its standard error by annealed importance sampling, for any number of spins.

        Each chain starts from independent spins, and takes on the couplings over so many `steps`.
        It cannot be differentiated. The gradient of A is the mean of φ, which `gibbs` gives.

        Raises:
            ConvergenceError: A few chains carry nearly all the weight, or a check by annealing
                backwards finds states that they missed. Under a transform the result is NaN.
        """
        require_key(key)
        chains, steps = as_count("chains", chains, 32), as_count("steps", steps)
        (value, error), size, missed = gibbs.anneal(self._energy(), key, chains, steps)
        if not is_traced(size) and (missed or not size >= chains / 4):
            cause = "it missed some states" if missed else f"its chains count as only {size:.1f}"
            raise ConvergenceError(
                f"The annealing has not mixed: {cause}, so "
                "neither A nor its error can be trusted. Raise `steps`."
            )
        ok = (size >= chains / 4) & ~missed & self._valid()
        return Estimate(nan_unless(ok, value + self._constant()), nan_unless(ok, error))

    @property
    def _space(self) -> Space:
        raise NotImplementedError

    @classmethod
    def _space_of(cls, family: Any) -> Space:
        return Space(family._recipe[0], family._recipe[1], cls._signed)

    def _constant(self) -> Any:
        """By how much the energy, as the arguments give it, exceeds ηᵀφ."""
        return 0

    @classmethod
    def _encoded(cls, x: Any) -> Any:
        return ((x > 0) if cls._signed else x).astype(np.int32)

    @classmethod
    def _decoded(cls, codes: Any) -> Any:
        return 2 * codes - 1 if cls._signed else codes

    @classmethod
    def _shared_family(cls, spins: int, values: int) -> Family:
        space = Space(spins, values, cls._signed)

        def statistic(x: Array) -> Array:
            z = space.features(cls._encoded(x), x.dtype)
            return jnp.append(z, z[space.pairs[0]] * z[space.pairs[1]])

        family = Family._of(
            log_partition=partial(enumeration.log_partition, space),
            statistic=statistic,
            init=[0.0],
            event_shape=(spins,),
            support=lambda x: x == cls._decoded(cls._encoded(x).clip(0, values - 1)),
            domain=lambda eta: True,
            inverse=partial(_inverse, space),
        )
        return family._replace(_size=space.size)

    @classmethod
    def _family_for(cls, x: Any, **known: Any) -> Family:
        rows = as_numbers("x", x)
        if rows.ndim < 2:
            raise ValueError(f"`x` must have shape (rows, spins), but has shape {rows.shape}.")
        return cls._sized_family(rows.shape[-1], cls._count_values(rows, **known))

    @classmethod
    def _count_values(cls, x: Any, **known: Any) -> int:
        raise NotImplementedError

    def _own_family(self) -> Family:
        return self._sized_family(self._space.spins, self._space.values)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        """By a matrix product, so that no row's φ is formed."""
        space = cls._space_of(family)
        z = jnp.moveaxis(space.features(cls._encoded(x), weights.dtype), 0, -1)
        mean = space.pack(dot(z, weights), dot(z * weights, z.mT))
        return Mean.plain(mean), Mean.plain(jnp.ones_like(mean))

    @classmethod
    def _explain(cls, space: Space, x: Any, weights: Any) -> InfeasibleError:
        rows, names = np.asarray(x), columns_of(x) or range(space.spins)
        weights = np.ones(len(rows)) if weights is None else np.asarray(weights, float)
        shares = boundary.pair_shares(cls._encoded(rows), space.values, weights)
        boundary.require_every_pair(shares, names, cls._decoded(np.arange(space.values)))
        return flat_spins(space, solve(space, moments_of(space, shares))[2], names)

    def _energy(self) -> Energy:
        if self.batch_shape:
            raise ValueError("This is a batch of members. Take one, or use `jax.vmap`.")
        fields, couplings = self._space.unpack(self.natural)
        return Energy(jnp.asarray(self._space.basis, fields.dtype), fields, couplings)

    def _each(self, fn: Any, *others: tuple[Array, int]) -> Array:
        return over_batch(partial(fn, self._space), (self._natural(), 1), *others)

    def _log_partition(self) -> Array:
        return self._each(enumeration.log_partition) + self._constant()

    def _marginals(self) -> Array:
        def one(space: Space, eta: Array) -> Array:
            table = enumeration.chances(space, eta)
            marks = (np.eye(space.values, dtype=eta.dtype)[half] for half in space.halves)
            sums = table.sum(axis=1), table.sum(axis=0)
            return jnp.vstack(
                [jnp.sum(s[:, None, None] * m, 0) for s, m in zip(sums, marks, strict=True)]
            )

        return self._each(one)

    def _points(self) -> np.ndarray:
        return self._decoded(np.arange(self._space.values)).astype(self.fields.dtype)

    def _mean(self) -> Array:
        return jnp.sum(self._marginals() * self._points(), axis=-1)

    def _variance(self) -> Array:
        return jnp.sum(self._marginals() * (self._points() - self._mean()[..., None]) ** 2, axis=-1)

    def _draws_by_row(self) -> bool:
        return False

    def _sample(self, key: Array, shape: Shape) -> Array:
        count = math.prod(shape[: len(shape) - len(self.batch_shape)])
        uniforms = samplers.uniform(key, (*self.batch_shape, count, 2), self.fields.dtype)
        codes = jnp.moveaxis(self._each(enumeration.draw, (uniforms, 2)), -2, 0)
        return self._decoded(codes.reshape(*shape, self._space.spins))

    def _log_prob(self, x: Array, supported: Array) -> Array:
        """From the likeliest state, whose own log chance may be far below the rounding of A."""
        space, dtype = self._space, self.fields.dtype
        fields, couplings = space.unpack(self._natural())
        best, z = (space.features(c, dtype) for c in (self._each(_best), self._encoded(x)))
        slopes = (
            fields + jnp.einsum("...i,...ij->...j", z + best, couplings, precision="highest") / 2
        )
        return jnp.sum((z - best) * slopes, axis=-1) + self._each(_log_chance_of_best)

    def _entropy(self) -> Array:
        return self._each(lambda *a: softmax_entropy(enumeration.energies(*a).ravel()))

    def _kl(self, other: Self) -> Array:
        def one(space: Space, *etas: Array) -> Array:
            return softmax_kl(*(enumeration.energies(space, eta).ravel() for eta in etas))

        return self._each(one, (other._natural(), 1))


def _symmetric(order: tuple[int, ...]) -> Constraint:
    def holds(v: Any) -> Any:
        own = np.eye(v.shape[-len(order)], dtype=bool)[(..., *[None] * (len(order) - 2))]
        mirrored = v.transpose(*range(v.ndim - len(order)), *(axis - len(order) for axis in order))
        return (abs(v) < np.inf) & (v == mirrored) & (~own | (v == 0))

    must = "be finite and symmetric, with zeros between a spin and itself"
    return Constraint(must, holds, len(order))


class Ising(Spins):
    """Spins s of −1 or 1, with p(s) ∝ exp(Σᵢ hᵢsᵢ + Σ_{i<j} Jᵢⱼsᵢsⱼ).

    η = h and the upper triangle of J, row by row; φ = the spins and their products; and A is a sum
    over all states. Exact results take up to 24 spins. `gibbs` and `estimate_log_partition` take
    any number.

    Args:
        fields: h, of shape (..., spins).
        couplings: J, of shape (..., spins, spins): symmetric, with a diagonal of zeros.
    """

    _constraints: ClassVar = {"fields": REAL._replace(ndim=1), "couplings": _symmetric((1, 0))}
    _signed: ClassVar = True

    def __init__(self, fields: Any, couplings: Any) -> None:
        spins = as_numbers("fields", fields).shape[-1:]
        _require_shape(as_numbers("couplings", couplings).shape, spins * 2)
        self._assign(fields=fields, couplings=couplings)

    @prefers_float64
    def correlations(self) -> Array:
        """E[sᵢsⱼ], of shape (..., spins, spins)."""
        return evaluate(self, "_correlations")

    @property
    def _space(self) -> Space:
        return Space(self.fields.shape[-1], 2, True)

    @classmethod
    def _count_values(cls, x: Any, **known: Any) -> int:
        if known:
            raise TypeError(f"Fitting Ising takes no `{next(iter(known))}`.")
        if not is_traced(x):
            cure = "For zeros and ones, pass 2 * x - 1."
            require("x", abs(readable(x) * 1) == 1, "hold −1 and 1", x, cure)
        return 2

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        fields, couplings = cls._space_of(family).unpack(eta)
        return cls._unchecked(fields=fields, couplings=couplings)

    def _natural(self) -> Array:
        return self._space.pack(self.fields, (self.couplings + self.couplings.mT) / 2)

    def _correlations(self) -> Array:
        products = self._space.unpack(self._each(jax.grad(enumeration.log_partition, 1)))[1]
        return products + np.eye(self._space.spins, dtype=products.dtype)


class Potts(Spins):
    """Spins s with the values 0 to q − 1, and p(s) ∝ exp(Σᵢ h[i, sᵢ] + Σ_{i<j} J[i, j, sᵢ, sⱼ]).

    φ = the indicators of each spin's values but the last, and their products between spins. Many
    h and J give one distribution; a fit has those that are zero at the last value. Exact results
    take up to 2²⁴ states. `fit` takes `num_values`, which defaults to the largest value plus one.

    Args:
        fields: h, of shape (..., spins, q).
        couplings: J, of shape (..., spins, spins, q, q), with J[i, j] the transpose of J[j, i] and
            zeros where i = j. Or one symmetric (spins, spins) matrix, which rewards equal values.
    """

    _constraints: ClassVar = {
        "fields": REAL._replace(ndim=2),
        "couplings": _symmetric((1, 0, 3, 2)),
    }
    _signed: ClassVar = False

    def __init__(self, fields: Any, couplings: Any) -> None:
        named = ("couplings", columns_of(couplings)), ("couplings.index", rows_of(couplings))
        labels = common_labels(("fields.index", rows_of(fields)), *named)
        shape, couplings = as_numbers("fields", fields).shape, as_numbers("couplings", couplings)
        if len(shape) < 2 or shape[-1] < 2:
            raise ValueError(f"`fields` must have shape (spins, q) with q ≥ 2, but has {shape}.")
        if couplings.ndim == 2:
            couplings = couplings[..., None, None] * np.eye(shape[-1], dtype=bool)
        _require_shape(couplings.shape, (shape[-2],) * 2 + (shape[-1],) * 2)
        given = {"fields": fields, "couplings": couplings}
        self._set(**as_parameters(self._constraints, given), _labels=labels)

    @property
    def event_shape(self) -> Shape:
        return self.fields.shape[-2:-1]

    @property
    def _space(self) -> Space:
        return Space(self.fields.shape[-2], self.fields.shape[-1], False)

    @classmethod
    def _count_values(cls, x: Any, num_values: Any = None, **known: Any) -> int:
        if known:
            raise TypeError(f"Fitting Potts takes `num_values=`, not `{next(iter(known))}`.")
        if num_values is None:
            if is_traced(x):
                raise TypeError(
                    "`x` is traced, so its values cannot be counted. Pass `num_values`."
                )
            require_finite("x", x)
            num_values = max(int(readable(x).max()) + 1, 2)
        return as_count("num_values", num_values, 2)

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        space = cls._space_of(family)
        basis, (fields, couplings) = space.basis.astype(eta.dtype), space.unpack(eta)
        batch, d = fields.shape[:-1], basis.shape[1]
        fields = fields.reshape(*batch, -1, d)
        couplings = couplings.reshape(*batch, *fields.shape[-2:] * 2)
        couplings = jnp.einsum(
            "...iajb,va,wb->...ijvw", couplings, basis, basis, precision="highest"
        )
        couplings = (couplings + couplings.mT.swapaxes(-3, -4)) / 2
        return cls._unchecked(fields=dot(fields, basis.T), couplings=couplings)

    def _natural(self) -> Array:
        couplings = (self.couplings + self.couplings.mT.swapaxes(-3, -4)) / 2
        fields = self.fields + couplings[..., -1].sum(axis=-2)
        couplings = couplings[..., :-1, :] - couplings[..., -1:, :]
        couplings = (couplings[..., :-1] - couplings[..., -1:]).swapaxes(-2, -3)
        shape = *self.batch_shape, self._space.width
        fields = (fields[..., :-1] - fields[..., -1:]).reshape(shape)
        return self._space.pack(fields, couplings.reshape(*shape, -1))

    def _constant(self) -> Array:
        return self.fields[..., -1].sum(-1) + self.couplings[..., -1, -1].sum((-1, -2)) / 2


solve = compiled(enumeration.solve, static_argnums=0)
unpack = compiled(Space.unpack, static_argnums=0)


def moments_of(space: Space, shares: np.ndarray) -> Any:
    """The mean of φ, from `boundary.pair_shares`."""
    basis = space.basis
    second = np.einsum("ivjw,va,wb->iajb", shares, basis, basis, optimize=True)
    first = (np.einsum("iviv->iv", shares) @ basis).ravel()
    return np.append(first, second.reshape(space.width, -1)[space.pairs])


def flat_spins(space: Space, direction: Array, names: Sequence[Any]) -> InfeasibleError:
    sizes = np.abs(space.unpack(direction)[1]).reshape(space.spins, -1).max(axis=1)
    return boundary.runs_off(sizes, names)


def _require_shape(shape: Shape, wanted: Shape) -> None:
    if shape[-len(wanted) :] != wanted:
        raise ValueError(
            f"`couplings` must end in axes {wanted or '(spins, spins)'}, to suit `fields`, which "
            f"has an entry for each spin, but has shape {shape}."
        )


def _inverse(space: Space, mu: Array) -> Array:
    eta, status, *_ = solve(space, jax.lax.stop_gradient(mu))
    eta = implicit_root(lambda eta: jax.grad(enumeration.log_partition, 1)(space, eta) - mu, eta)
    return nan_unless(status == Status.OK, eta)


def _best(space: Space, eta: Array) -> Array:
    table = enumeration.energies(space, eta)
    return enumeration.codes_at(space, *jnp.divmod(table.argmax(), table.shape[1]))


def _log_chance_of_best(space: Space, eta: Array) -> Array:
    table = enumeration.energies(space, eta).ravel()
    rest = jnp.exp(table - table[table.argmax()]).at[table.argmax()].set(0)
    return -jnp.log1p(rest.sum())


@compiled
def _mode(member: Spins) -> Array:
    member = member._cast(member._dtype())
    # No value of a spin is −2.
    return jnp.where(member._valid()[..., None], member._decoded(member._each(_best)), -2)
