"""Some rows of the feature matrix F as a pytree: one small class for each way of storing them."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.devices import is_accelerated
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.sums import row_products
from expfam_jax._core.xla import opaque


class Chunk(Protocol):
    """Many blocks, as one compiled call is given them."""

    def block(self, start: jax.Array, rows: int) -> "Block": ...


class Block(Protocol):
    @property
    def columns(self) -> int: ...

    def matvec(self, v: jax.Array) -> jax.Array:
        """Fv, for a vector or a matrix."""

    def gram(self, weights: jax.Array) -> jax.Array:
        """Fᵀdiag(w)F."""

    def project(self, centre: jax.Array, basis: jax.Array) -> jax.Array:
        """(F − centre)·basis, subtracting first wherever that saves digits."""

    def extent(self, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest value of each column, over the marked rows."""

    def squares(self, weights: jax.Array, centre: jax.Array) -> jax.Array:
        """Each column's weighted sum of squares about `centre`."""


def rmatvec(block: Block, weights: jax.Array) -> jax.Array:
    """Fᵀw."""
    zeros = jnp.zeros((block.columns, *weights.shape[1:]), weights.dtype)
    return jax.vjp(block.matvec, zeros)[1](weights)[0]


class Dense(NamedTuple):
    values: Array

    @property
    def columns(self) -> int:
        return self.values.shape[1]

    def block(self, start: jax.Array, rows: int) -> "Dense":
        return Dense(opaque(lax.dynamic_slice_in_dim(self.values, start, rows)))

    def matvec(self, v: jax.Array) -> jax.Array:
        return row_products(self.values, v)

    def gram(self, weights: jax.Array) -> jax.Array:
        # XLA's quick product wants the transpose formed, and not folded into it.
        return dot(opaque(self.values.T * weights), self.values)  # type: ignore[return-value]

    def project(self, centre: jax.Array, basis: jax.Array) -> jax.Array:
        return dot(self.values - centre, basis)

    def extent(self, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        low = jnp.min(self.values, axis=0, where=mask[:, None], initial=jnp.inf)
        return low, jnp.max(self.values, axis=0, where=mask[:, None], initial=-jnp.inf)

    def squares(self, weights: jax.Array, centre: jax.Array) -> jax.Array:
        return dot(weights, (self.values - centre) ** 2)


class RowMajor(Pytree):
    """Dense rows that start `offset` numbers into a vector, which is aligned for JAX."""

    flat: Array
    offset: Array | int
    columns: int = static()

    def block(self, start: jax.Array, rows: int) -> Dense:
        first = self.offset + start * self.columns
        # Unless it is fused with the reshape, the slice is a plain copy of memory, twice as quick.
        values = opaque(lax.dynamic_slice_in_dim(self.flat, first, rows * self.columns))
        return Dense(values.reshape(rows, self.columns).astype(np.float64))


class Pieces(NamedTuple):
    """Any number of rows, read in place through arrays of fixed sizes.

    Two views of one length, which may overlap, hold the whole blocks, and a copy holds the rest.
    """

    first: RowMajor
    last: RowMajor
    rest: RowMajor
    starts: Array
    """The row at which each of the three begins."""

    def block(self, start: jax.Array, rows: int) -> Dense:
        pieces = [
            lambda i=i: self[i].block(start - self.starts[i], rows).values.ravel()  # type: ignore[union-attr]
            for i in range(3)
        ]
        which = jnp.sum(start >= self.starts[1:], dtype=np.int32)
        return Dense(lax.switch(which, pieces).reshape(rows, -1))


class ColumnMajor(NamedTuple):
    transposed: Array

    def block(self, start: jax.Array, rows: int) -> Dense:
        return _Transposed(opaque(lax.dynamic_slice_in_dim(self.transposed, start, rows, axis=1)).T)


class _Transposed(Dense):
    """Its product is written so that XLA leaves the columns as they lie, at twice the speed."""

    def matvec(self, v: jax.Array) -> jax.Array:
        if is_accelerated():
            return super().matvec(v)
        return dot(v.T, self.values.T).T


class _Entries(Pytree):
    """Rows that are mostly zeros, of which only the other entries are stored."""

    columns: int = static()
    column: Array
    values: Array | None
    """In the shape of `column`, or None if all are ones."""

    def of_row(self, per_row: jax.Array) -> jax.Array:
        """For each entry, what its row has; zero for an entry that only pads."""
        raise NotImplementedError

    def matvec(self, v: jax.Array) -> jax.Array:
        raise NotImplementedError

    def entries(self) -> Array:
        return jnp.ones(self.column.shape) if self.values is None else self.values

    def project(self, centre: jax.Array, basis: jax.Array) -> jax.Array:
        return self.matvec(basis) - dot(centre, basis)

    def extent(self, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        used, values = self.of_row(mask), self.entries()
        has_zero = self._by_column(used.astype(np.int32)) < mask.sum()
        low, high = jnp.where(has_zero, 0, jnp.inf), jnp.where(has_zero, 0, -jnp.inf)
        low = low.at[self.column].min(jnp.where(used, values, jnp.inf))
        return low, high.at[self.column].max(jnp.where(used, values, -jnp.inf))

    def squares(self, weights: jax.Array, centre: jax.Array) -> jax.Array:
        own = self.of_row(weights)
        stored = self._by_column(own * (self.entries() - centre[self.column]) ** 2)
        return stored + (weights.sum() - self._by_column(own)) * centre**2

    def _by_column(self, values: jax.Array) -> jax.Array:
        return jnp.zeros(self.columns, values.dtype).at[self.column].add(values)

    def _symmetric(self, pairs: jax.Array, weights: jax.Array) -> jax.Array:
        """The Gram matrix, from the products of each two different entries of a row."""
        diagonal = self._by_column(self.of_row(weights) * self.entries() ** 2)
        return pairs + pairs.T + jnp.diag(diagonal)


class Coded(_Entries):
    """Factors. `column` has shape (factors, rows)."""

    def block(self, start: jax.Array, rows: int) -> "Coded":
        cut = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, rows, axis=1), self)
        return cut._replace(column=cut.column.astype(np.int32))

    def of_row(self, per_row: jax.Array) -> jax.Array:
        return jnp.broadcast_to(per_row, self.column.shape)

    def matvec(self, v: jax.Array) -> jax.Array:
        def factor(i: int) -> jax.Array:
            picked = v.at[self.column[i]].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return picked if self.values is None else (picked.T * self.values[i]).T

        return sum(map(factor, range(1, len(self.column))), factor(0))

    def gram(self, weights: jax.Array) -> jax.Array:
        values = self.entries()

        def add(pairs: jax.Array, factors: tuple[Array, Array]) -> tuple[jax.Array, None]:
            a, b = factors
            return pairs.at[self.column[a], self.column[b]].add(
                weights * values[a] * values[b]
            ), None

        zeros = jnp.zeros((self.columns, self.columns))
        return self._symmetric(lax.scan(add, zeros, np.triu_indices(len(values), 1))[0], weights)


class Sparse(_Entries):
    """Entries in the order of their rows. Those that only pad are in row `rows`."""

    values: Array
    row: Array
    longest: Array
    """The most entries that a row has."""
    rows: int = static()

    def block(self, start: jax.Array, rows: int) -> "Sparse":
        return self  # rows differ in length, so a chunk is not cut further

    def of_row(self, per_row: jax.Array) -> jax.Array:
        return per_row.at[self.row].get(mode="fill", fill_value=0)

    def matvec(self, v: jax.Array) -> jax.Array:
        products = (v[self.column].T * self.values).T
        return jax.ops.segment_sum(products, self.row, self.rows, indices_are_sorted=True)

    def gram(self, weights: jax.Array) -> jax.Array:
        weighted, place = self.of_row(weights) * self.values, jnp.arange(len(self.row))

        def add(gap: jax.Array, pairs: jax.Array) -> jax.Array:
            row, column, values = (jnp.roll(a, gap) for a in (self.row, self.column, self.values))
            same = (row == self.row) & (place >= gap)
            return pairs.at[self.column, column].add(jnp.where(same, weighted * values, 0))

        zeros = jnp.zeros((self.columns, self.columns))
        return self._symmetric(lax.fori_loop(1, self.longest, add, zeros), weights)


class Joined(NamedTuple):
    """Factors, with dense columns at the `places` that the factors leave empty."""

    dense: Dense
    coded: Coded
    places: Array

    @property
    def columns(self) -> int:
        return self.coded.columns

    def block(self, start: jax.Array, rows: int) -> "Joined":
        return Joined(self.dense.block(start, rows), self.coded.block(start, rows), self.places)

    def matvec(self, v: jax.Array) -> jax.Array:
        return self.dense.matvec(v[self.places]) + self.coded.matvec(v)

    def gram(self, weights: jax.Array) -> jax.Array:
        cross = rmatvec(self.coded, weights[:, None] * self.dense.values)
        gram = self.coded.gram(weights).at[:, self.places].set(cross)
        return gram.at[self.places].set(cross.at[self.places].set(self.dense.gram(weights)).T)

    def project(self, centre: jax.Array, basis: jax.Array) -> jax.Array:
        dense = self.dense.project(centre[self.places], basis[self.places])
        return dense + self.coded.project(centre.at[self.places].set(0), basis)

    def extent(self, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.tree.map(self._join, self.coded.extent(mask), self.dense.extent(mask))

    def squares(self, weights: jax.Array, centre: jax.Array) -> jax.Array:
        dense = self.dense.squares(weights, centre[self.places])
        return self._join(self.coded.squares(weights, centre), dense)

    def _join(self, coded: jax.Array, dense: jax.Array) -> jax.Array:
        return coded.at[self.places].set(dense)
