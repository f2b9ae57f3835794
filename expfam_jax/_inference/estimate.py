"""Estimates that carry their covariance, and arithmetic on them by the delta method."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import host_float64
from expfam_jax._core.errors import warn, withheld_warnings
from expfam_jax._core.memory import require_room
from expfam_jax._core.pickling import versioned
from expfam_jax._core.report import Report, as_html
from expfam_jax._inference.intervals import Tally, Uncertainty
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import near_match, some

# An estimate keeps up to this many deviations. More are computed again when they are needed.
_KEPT = 2**23
_AFFINE = jnp.add, jnp.subtract, jnp.multiply, jnp.negative


class Figure(NamedTuple):
    """One number of an `Estimate`."""

    value: float
    deviations: np.ndarray
    """Their inner product with those of another figure is the covariance of the two."""
    uncertainty: Uncertainty


class _Recomputed(NamedTuple):
    """Stands for the deviations of many figures. It is pickled as their array."""

    deviations: Callable[[int], np.ndarray]
    size: int
    check: Callable[[], None]
    """Raises if the data have changed meanwhile."""

    def row(self, i: int) -> np.ndarray:
        self.check()
        with withheld_warnings():  # they were given the first time
            return self.deviations(i)

    def array(self) -> np.ndarray:
        first = self.row(0)
        cure = "Estimate fewer groups at once, or take their differences one at a time."
        shape = self.size, len(first)
        require_room("The estimates' deviations", shape, float, cure, copies=2, host=True)
        with withheld_warnings():
            return np.array([first, *map(self.deviations, range(1, self.size))])

    def __reduce__(self) -> Any:
        return np.asarray, (self.array(),)


def _operator(fn: Any, *, reflected: bool = False) -> Any:
    return lambda self, other: _elementwise(fn, *((other, self) if reflected else (self, other)))


@versioned
@dataclass(frozen=True, eq=False)
class Estimate:
    """An estimate and its standard error: two floats, or arrays with one entry per group.

    With groups it also acts as a mapping, from each group to its own `Estimate`.

    `+`, `-`, `*`, `/`, `**` and NumPy's functions such as `numpy.log` give new estimates, whose
    errors allow for the covariance. The operands must come from one result, under one design.
    """

    estimate: Any
    standard_error: Any
    groups: tuple[Any, ...] | None = None
    _uncertainties: tuple[Uncertainty, ...] | None = None
    _deviations: Any = None
    _sample: Hashable = None
    _headings: tuple[str, ...] = ("group",)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The covariance matrix of the estimates, in the order of `groups`."""
        size, deviations = np.size(self.estimate), self._all_deviations()
        cure = "Estimate fewer groups at once."
        require_room("The covariance", (size, size), float, cure, host=True)
        return deviations @ deviations.T

    @property
    def p_value(self) -> Any:
        """Of the two-sided test that agrees with `interval`, against a true value of zero.

        For an effect on the scale of a ratio, it is against one.
        """
        return self._shaped(self._p_values(None))

    @property
    def n(self) -> Any:
        """The unweighted number of rows that it rests on. None for a function of several."""
        return self._tallied("rows")

    @property
    def degrees_of_freedom(self) -> Any:
        """The design's: the sampling units that its rows lie in, less their strata."""
        return self._shaped([u.freedom for u in self._each("wald")])

    @property
    def design_effect(self) -> Any:
        """Its variance, over that from a simple random sample of as many rows.

        That sample is drawn with replacement unless the design has an `fpc`. None for what is no
        survey's estimate, and for a function of several.
        """
        return self._tallied("design_effect")

    def interval(self, level: float = 0.95, *, method: str | None = None) -> tuple[Any, Any]:
        """The confidence interval (lower, upper).

        By default it allows for leverage and for uneven weights, so it is wider than the usual one
        where few rows or clusters count. That of a share is Korn and Graubard's.

        With method="wald" it is R's: Student's t on `degrees_of_freedom` times the standard error.
        """
        pairs = zip(self._each(method), np.ravel(self.estimate), strict=True)
        lower, upper = zip(*(each.interval(value, level) for each, value in pairs), strict=True)
        return self._shaped(lower), self._shaped(upper)

    def apply(self, fn: Callable[[Any], Any]) -> "Estimate":
        """The estimate of `fn(self.estimate)`, for a JAX function that gives a number or a vector.

        Its error follows from `jax.jacobian` of `fn`.
        """
        from jax.experimental import checkify  # late, since it is slow to import

        with host_float64():
            given = jnp.asarray(self.estimate, float)
            fault, found = checkify.checkify(fn, checkify.index_checks)(given)
            if fault.get():  # JAX would take the nearest entry
                raise IndexError(f"`fn` gets the estimates by position, from 0: {fault.get()}")
            values, slopes = np.asarray(found, float), np.asarray(jax.jacrev(fn)(given))
        if values.ndim > 1:
            raise ValueError(f"`fn` must give a number or a vector, not shape {values.shape}.")
        slopes = slopes.reshape(values.size, -1)

        def figure(i: int) -> Figure:
            used = ((slopes[i, j], self, j) for j in np.flatnonzero(slopes[i]).tolist())
            return _combined(values.flat[i], list(used) or [(0.0, self, 0)])

        groups = range(len(values)) if values.ndim else None
        return collect(figure, groups, self._sample, ("entry",))

    def table(self, level: float = 0.95, *, method: str | None = None) -> Report:
        """A dict of columns: the groups, `estimate`, `standard_error`, `lower` and `upper`.

        A survey's estimate adds `n`, `degrees_of_freedom` and `design_effect`, and any other its
        `p_value`. The `method` is that of `interval`, and holds for the p-value too.
        """
        lower, upper = self.interval(level, method=method)
        found = {"estimate": self.estimate, "standard_error": self.standard_error}
        found |= {"lower": lower, "upper": upper, "n": self.n}
        effect = self.design_effect
        if effect is not None or method is not None:
            found |= {"degrees_of_freedom": self.degrees_of_freedom, "design_effect": effect}
        if effect is None:
            found["p_value"] = self._p_values(method)
        return self._report(found)

    def to_frame(
        self, backend: str = "pandas", *, level: float = 0.95, method: str | None = None
    ) -> Any:
        """The `table` as a data frame of "pandas", "polars" or "pyarrow"."""
        return self.table(level, method=method).to_frame(backend)

    def __getitem__(self, group: Any) -> "Estimate":
        i = self._positions.get(self._spellings.own(group))
        if i is None:
            raise KeyError(f"There is no group {group!r}. {near_match(group, self.keys())}")
        deviations = None if self._deviations is None else self._row(i)[None]
        numbers = float(self.estimate[i]), float(self.standard_error[i])
        return Estimate(*numbers, None, self._each()[i : i + 1], deviations, self._sample)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def keys(self) -> tuple[Any, ...]:
        if self.groups is None:
            raise TypeError("This estimate has no groups. Read `.estimate` and `.standard_error`.")
        return self.groups

    def items(self) -> list[tuple[Any, "Estimate"]]:
        return [(group, self[group]) for group in self]

    __add__, __radd__ = _operator(jnp.add), _operator(jnp.add, reflected=True)
    __sub__, __rsub__ = _operator(jnp.subtract), _operator(jnp.subtract, reflected=True)
    __mul__, __rmul__ = _operator(jnp.multiply), _operator(jnp.multiply, reflected=True)
    __truediv__, __rtruediv__ = _operator(jnp.divide), _operator(jnp.divide, reflected=True)
    __pow__, __rpow__ = _operator(jnp.power), _operator(jnp.power, reflected=True)

    def __neg__(self) -> "Estimate":
        return _elementwise(jnp.negative, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        fn = getattr(jnp, ufunc.__name__, None) or getattr(jax.scipy.special, ufunc.__name__, None)
        real = "d" * ufunc.nin + "->d" in ufunc.types
        if options or fn is None or method != "__call__" or not real or ufunc.signature:
            return NotImplemented
        return _elementwise(fn, *operands)

    def __array_function__(self, fn: Any, _: Any, operands: Any, options: Any) -> Any:
        if fn not in (np.sum, np.mean, np.prod, np.cumsum, np.diff) or operands[1:] or options:
            return NotImplemented
        return self.apply(getattr(jnp, fn.__name__))

    def __repr__(self) -> str:
        lower, upper = self.interval()
        if self.groups is None:
            return (
                f"{self.estimate:.7g} (standard error {self.standard_error:.5g}, "
                f"95% interval {lower:.7g} to {upper:.7g})"
            )
        columns = {"estimate": self.estimate, "standard error": self.standard_error}
        return repr(self._report(columns | {"2.5%": lower, "97.5%": upper}))

    def _repr_html_(self) -> str:
        return as_html(self.table(), "The intervals are at 95%.")

    def _report(self, columns: dict[str, Any]) -> Report:
        labels = {f"{n}_" if n in columns else n: v for n, v in self._labels().items()}
        return Report(labels | {n: np.atleast_1d(v) for n, v in columns.items() if v is not None})

    def _shaped(self, values: Sequence[Any]) -> Any:
        return values[0] if np.ndim(self.estimate) == 0 else np.array(values)

    def _tallied(self, name: str) -> Any:
        values = [each.tally and getattr(each.tally, name) for each in self._each()]
        return None if None in values else self._shaped(values)

    def _p_values(self, method: str | None) -> list[float]:
        numbers = map(np.ravel, (self.estimate, self.standard_error))
        return [u.p_value(*pair) for u, *pair in zip(self._each(method), *numbers, strict=True)]

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {group: i for i, group in enumerate(self.keys())}

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.keys())

    def _labels(self) -> dict[str, list[Any]]:
        if self.groups is None:
            return {}
        parts = zip(*self.groups, strict=True) if len(self._headings) > 1 else [self.groups]
        return dict(zip(self._headings, map(list, parts), strict=True))

    def _each(self, method: str | None = None) -> tuple[Uncertainty, ...]:
        errors = np.ravel(self.standard_error)
        own = self._uncertainties or tuple(map(Uncertainty, errors))
        if method is None:
            return own
        as_choice("method", method, ("wald",))
        return tuple(map(Uncertainty.conventional, own, errors))

    def _row(self, i: int) -> np.ndarray:
        held = self._deviations
        return held.row(i) if isinstance(held, _Recomputed) else self._all_deviations()[i]

    def _all_deviations(self) -> np.ndarray:
        held = self._deviations
        if held is None:
            raise ValueError("This estimate holds no covariance. Compute it again from its result.")
        return held.array() if isinstance(held, _Recomputed) else held


def collect(
    figure: Callable[[int], Figure],
    groups: Sequence[Any] | None,
    sample: Hashable,
    headings: Sequence[Any] = ("group",),
    check: Callable[[], None] = lambda: None,
    unpack: Callable[[int, np.ndarray], np.ndarray] = lambda i, deviations: deviations,
) -> Estimate:
    """The estimate whose i-th group is `figure(i)`. `sample` tells what it may be combined with.

    If a figure's deviations cover only some units, `unpack` lines them up with the others'.
    """
    size, kept, numbers, uncertainties = 1 if groups is None else len(groups), [], [], []
    keeps = True
    with withheld_warnings() as warned:
        for i in range(size):
            value, deviations, uncertainty = figure(i)
            numbers.append((value, length(deviations)))
            uncertainties.append(uncertainty)
            if keeps:
                kept.append(unpack(i, deviations))
                keeps = size == 1 or size * len(kept[0]) <= _KEPT
    values, errors = np.array(numbers).T
    if warned:
        unknown = int(np.isnan(errors).sum())
        more = f" In all, {unknown:,} of the {size:,} estimates have no standard error." * (
            unknown > 1
        )
        warn(warned[0][0] + more, warned[0][1])
    held: Any = np.array(kept)
    if not keeps:
        held = _Recomputed(lambda i: unpack(i, figure(i).deviations), size, check)
    rest = tuple(uncertainties), held, sample
    if groups is None:
        return Estimate(float(values[0]), float(errors[0]), None, *rest)
    names = [str(name) for name in headings]
    names = [name + "_" * names[:i].count(name) for i, name in enumerate(names)]
    return Estimate(values, errors, tuple(groups), *rest, tuple(names))


@compiled(static_argnums=(0, 1))
def _with_slopes(fn: Callable[..., Any], varied: tuple[int, ...], arrays: list[Any]) -> Any:
    return fn(*arrays), jax.grad(lambda *a: fn(*a).sum(), varied)(*arrays)


def _elementwise(fn: Callable[..., Any], *operands: Any) -> Estimate:
    estimates = {j: e for j, e in enumerate(operands) if isinstance(e, Estimate)}
    if len({e._sample for e in estimates.values()}) > 1:
        raise ValueError(
            "These estimates come from different results or designs, so their covariance is "
            "unknown. Take both from one result, with the same `cluster`, `strata` and `fpc`. If "
            "the samples are independent, stack them, and use the sample as `by` and `strata`."
        )
    lead = next((e for e in estimates.values() if e.groups is not None), None)
    groups = None if lead is None else lead.groups
    places = {j: _places(e, groups) for j, e in estimates.items()}
    given = [
        np.ravel(a.estimate)[places[j]] if j in places else _constant(a, groups)
        for j, a in enumerate(operands)
    ]
    with host_float64():
        found, slopes = _with_slopes(fn, tuple(places), [np.asarray(a, float) for a in given])
    values = np.asarray(found, float)

    def figure(i: int) -> Figure:
        pairs = zip(places, map(np.asarray, slopes), strict=True)
        found = _combined(
            values[i], terms := [(s[i], estimates[j], places[j][i]) for j, s in pairs]
        )
        slope, source, place = terms[0]
        if len(terms) > 1 or not slope or (fn not in _AFFINE and (fn, *places) != (jnp.divide, 0)):
            return found
        constant = values[i] - slope * np.ravel(source.estimate)[place]
        return found._replace(
            uncertainty=source._each()[place].rescaled(float(slope), float(constant))
        )

    sample = next(iter(estimates.values()))._sample
    return collect(figure, groups, sample, () if lead is None else lead._headings)


def _places(operand: Estimate, groups: tuple[Any, ...] | None) -> np.ndarray:
    """Where each of the result's groups lies in an operand."""
    if groups is None or operand.groups is None:
        return np.zeros(1 if groups is None else len(groups), int)
    if odd := list(set(groups) ^ set(operand.groups)):
        raise ValueError(f"Both estimates must have the same groups, but one lacks {some(odd)}.")
    return np.array([operand._positions[group] for group in groups])


def _constant(value: Any, groups: tuple[Any, ...] | None) -> np.ndarray:
    size = 1 if groups is None else len(groups)
    if groups is not None and hasattr(value, "keys"):
        value = [value[group] for group in groups]
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.shape not in ((), (size,)):
        raise TypeError(f"An estimate combines with a number, or one for each group: {value!r}.")
    return np.broadcast_to(array, size)


def _combined(value: float, terms: list[tuple[float, Estimate, int]]) -> Figure:
    """To first order, a sum of multiples of figures. Its interval is as wary as the wariest."""
    at = [float(np.ravel(e.estimate)[i]) for _, e, i in terms]
    if not (np.isfinite([value, *(slope for slope, _, _ in terms)]).all() or np.isnan(at).any()):
        raise ValueError(f"The function or its slope is not finite at the estimates {some(at)}.")
    deviations: Any = sum(slope * e._row(i) for slope, e, i in terms)
    own = [(e._each()[i], np.ravel(e.standard_error)[i]) for _, e, i in terms]
    widening = max((u.spread / error for u, error in own if error > 0 and not u.origin), default=1)
    shift = sum(slope * u.shift for (slope, _, _), (u, _) in zip(terms, own, strict=True))
    spread = float(length(deviations) * widening)
    uncertainty = Uncertainty(spread, min(u.freedom for u, _ in own), shift=float(shift))
    tallies = [u.tally for u, _ in own if u.tally]
    if len(tallies) == len(own) == 1:
        uncertainty = uncertainty._replace(tally=tallies[0]._replace(error=None))
    elif tallies:
        most = min(tally.sample_freedom for tally in tallies)
        uncertainty = uncertainty._replace(tally=Tally(most, most))
    return Figure(float(value), deviations, uncertainty)


def length(deviations: Any) -> float:
    """Their Euclidean norm, even where their squares would vanish or overflow."""
    unit = np.max(np.abs(deviations), initial=0)
    return float(unit * np.linalg.norm(np.divide(deviations, unit)) if 0 < unit < np.inf else unit)
