"""Averages over rows of a GLM's mean and of its slope, with their gradients in the coefficients.

A gradient is in the coefficients of [1, x − centre], so columns far from zero cost no digits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._glm.response import Response
from expfam_jax._glm.terms import Cases, over_rows
from expfam_jax._rows.blocks import Block
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Source, subset
from expfam_jax._rows.streamed import Streamed
from expfam_jax.families._base.batching import trailing

# So many shifts share a pass. There are few sizes, so that few programs are compiled.
_BATCHES = 1, 4, 32


class Average(NamedTuple):
    value: np.ndarray
    """Of shape (shifts, groups, entries)."""
    gradient: np.ndarray
    """With two more axes: for the constant and the columns, and for the entries of η."""


class Averager(NamedTuple):
    response: Response
    cases: Cases
    """The shares add up to 1 within each group."""
    groups: list[Any]
    """The positions of each group's rows, or a slice of all."""

    def average(
        self, fn: Any, source: Source, centre: np.ndarray, eta: Any, shifts: Any, along: Any = None
    ) -> Average:
        """Of `fn`, one of the passes below, at η plus each of the `shifts`."""
        size = next((size for size in _BATCHES if size >= len(shifts) / 2), _BATCHES[-1])
        padded, found = np.pad(shifts, ((0, -len(shifts) % size), (0, 0)), "edge"), []
        for index in self.groups:
            rows = Streamed(source if isinstance(index, slice) else subset(source, index))
            data = jax.tree.map(lambda a, i=index: a[i], (self.cases._replace(y=along), eta))
            batches = np.split(padded, len(padded) // size)
            sums = [
                rows.fold(fn, add, data, self.response, rows.pad(centre), b)[0] for b in batches
            ]
            value, gradient = (np.concatenate(p)[: len(shifts)] for p in zip(*sums, strict=True))
            found.append((value, gradient[:, :, : 1 + len(centre)]))
        return Average(*(np.stack(part, axis=1) for part in zip(*found, strict=True)))


def of_means(*arguments: Any) -> Any:
    return _summed(_mean, *arguments)


def of_rates(*arguments: Any) -> Any:
    """The mean's derivatives in the entries of η."""
    return _summed(lambda r, eta, _: jax.jacfwd(_mean, 1)(r, eta, None).ravel(), *arguments)


def of_slopes(*arguments: Any) -> Any:
    """The mean's derivative along each row's own change of η, which stands in the place of y."""
    return _summed(lambda r, eta, along: dot(jax.jacfwd(_mean, 1)(r, eta, None), along), *arguments)


def _mean(response: Response, eta: Array, _: Any) -> Array:
    return response.mean(eta).ravel()


def _summed(
    fn: Callable[..., Array],
    block: Block,
    data: tuple[Cases, Array],
    mask: Array,
    response: Response,
    centre: Array,
    shifts: Array,
) -> tuple[tuple[Array, Array], None]:
    """NaN if a row that counts has its η outside the family's domain."""

    def at(shift: Array, response: Response, eta: Array, along: Any) -> tuple[Array, Array]:
        eta = eta + shift
        spoilt = jnp.where(response.inside(eta), 0, jnp.nan)
        return fn(response, eta, along) + spoilt, jax.jacfwd(fn, 1)(response, eta, along)

    cases, eta = data
    each = over_rows(lambda *row: jax.vmap(lambda s: at(s, *row))(shifts), response, cases, eta)
    shares = jnp.where(mask, cases.shares, 0)
    values, rates = (
        jnp.where(trailing(shares, a.ndim) > 0, trailing(shares, a.ndim) * a, 0) for a in each
    )
    flat = rates.reshape(len(rates), -1)
    slopes = jnp.zeros((len(centre), flat.shape[1]), flat.dtype)
    slopes = jax.vjp(lambda slopes: block.project(centre, slopes), slopes)[1](flat)[0]
    gradient = jnp.vstack([flat.sum(axis=0), slopes]).reshape(-1, *rates.shape[1:])
    return (values.sum(axis=0), jnp.moveaxis(gradient, 0, 2)), None
