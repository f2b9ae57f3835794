"""An entry of the table of public calls, and how the laws run and compare it."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import field

import jax
import numpy as np
import pandas as pd


@dataclasses.dataclass(frozen=True)
class Call:
    """A public call on a small valid input, and what is done with its result.

    `make` and the `uses` take the `inputs` that their parameters name. Each use gives arrays, or
    dicts, tuples, pytrees or data frames of them.
    """

    name: str
    """The public name that `make` calls, as in `surface.txt`. Words after a space tell entries
    apart."""
    make: Callable
    inputs: dict
    """NumPy arrays, pandas tables and anything else. Floating arrays and Python floats are traced
    and differentiated, so give counts as integers, and build a constrained argument in `make`."""
    uses: dict[str, Callable] = field(default_factory=lambda: {"result": lambda result: result})
    """By public name, a function of the result and then of inputs. A name with no dot is that of a
    method or field of the class `of`. Words after a space tell uses apart."""
    of: str = ""
    covers: tuple[str, ...] = ()
    """Other public names that `make` or the uses call."""
    tolerance: float = 1e-9
    """For a solver that stops early: its error in float64, as a share of an array's largest."""
    exempt: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By law, the uses to which it does not apply, such as a printed table under "transforms".
    The others are "derivatives", "units", "rows", "columns", "repeats", "rescales" and "storage".
    "*" stands for all uses."""
    draws: tuple[str, ...] = ()
    """Uses whose random bits depend on the dtype. They are exempt from all laws but those of
    transforms and storage, and are compared only within one precision."""

    traced: bool = True
    """Whether `make` works under a transform."""
    pytree: bool = True
    """Whether its result is a pytree, whose uses work under a transform."""
    fixed: tuple[str, ...] = ()
    """Floating inputs that must be concrete, such as a tolerance."""

    units: Callable | None = None
    """`(inputs, a, b)` gives the inputs that change when a column becomes a · x + b."""
    scales: bool = True
    shifts: bool = True
    in_units: dict[str, Callable] = field(default_factory=dict)
    """By use, `(value, a, b)` gives what one of its arrays becomes. The others stay the same."""

    rows: tuple[str, ...] = ()
    """Inputs that are paired row by row, in an order that does not matter."""
    per_row: tuple[str, ...] = ()
    """Uses with an entry for each of those rows."""
    columns: tuple[str, ...] = ()
    """Matrices with the same columns, which may be given as data frames."""
    named: dict[str, str] = field(default_factory=dict)
    """For each input that is the name of a column, the input that is its table."""

    weights: str | None = None
    """An array among the `rows`."""
    repeats: bool = False
    """Whether a weight of 2 is the row twice, and one of 0 is no row."""
    rescales: bool = False
    """Whether only the ratios of the weights matter."""

    hard: tuple[dict, ...] = ()
    """Changes to the inputs, with which the call may fail but must then say so."""
    tests: Callable | None = None
    """Of the result, (statistic, p-value, the SciPy distribution of the statistic, sides) for each
    test that it reports. Build the distribution from the degrees of freedom that it shows."""

    def names(self):
        uses = (use if "." in public_name(use) else f"{self.of}.{use}" for use in self.uses)
        return {public_name(name) for name in (self.name, *self.covers, *uses)}

    def under(self, *laws):
        """This entry, with only the uses to which the laws apply."""
        out = {use for law in laws for use in self.exempt.get(law, ())}
        out |= set(self.draws) if set(laws) - {"transforms", "storage"} else set()
        uses = {name: use for name, use in self.uses.items() if not out & {name, "*"}}
        return dataclasses.replace(self, uses=uses)

    def build(self, inputs):
        return self.make(**taken_by(self.make, inputs))

    def use(self, result, inputs):
        return {
            name: arrays(use(result, **taken_by(use, inputs))) for name, use in self.uses.items()
        }

    def run(self, inputs=None):
        inputs = self.inputs if inputs is None else inputs
        return self.use(self.build(inputs), inputs)

    def floats(self, inputs=None, *, of_make=True):
        """The inputs that a transform may trace. Without `of_make`, those that only uses take."""
        inputs = self.inputs if inputs is None else inputs
        return {
            name: value
            for name, value in inputs.items()
            if isinstance(value, float | np.ndarray)
            and np.asarray(value).dtype.kind == "f"
            and name not in self.fixed
            and (of_make or name not in taken_by(self.make, inputs))
        }

    def in_other_units(self, a, b):
        return self.inputs | self.units(self.inputs, a, b)

    def near_and_far(self):
        shifts = self.units and self.shifts and self.under("units").uses
        return [self.inputs, self.in_other_units(1, 1e9)] if shifts else [self.inputs]

    def allowed(self, *, float32=False):
        single = float32 or not jax.config.jax_enable_x64
        return max(self.tolerance, 2e-4) if single else self.tolerance


def public_name(name):
    words = name.split()
    return " ".join(words[: 3 if name.startswith("result of ") else 1])


def taken_by(fn, inputs):
    parameters = inspect.signature(fn).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return dict(inputs)
    return {name: value for name, value in inputs.items() if name in parameters}


def first_column(*names):
    """`units` for arrays: a vector changes as a whole, and a matrix in its first column."""

    def change(inputs, a, b):
        changed = {name: np.array(inputs[name], float) for name in names}
        for array in changed.values():
            column = array[..., 0] if array.ndim > 1 else array
            column[...] = a * column + b
        return changed

    return change


def arrays(value):
    """The arrays in what a use gives."""
    found = []
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, pd.DataFrame):
            found += [leaf[name].to_numpy() for name in leaf]
        else:
            found.append(leaf if isinstance(leaf, jax.Array) else np.asarray(leaf))
            is_data = found[-1].dtype != object or found[-1].ndim
            assert is_data, f"a use must give arrays, not {type(leaf).__name__}"
    assert found, "a use must give something to compare"
    return found


def assert_same(got, wanted, tolerance, *, or_nan=False, slack=None):
    """Within `tolerance` of each array's largest entry, or else within `slack`, entry by entry."""
    assert set(got) == set(wanted)
    for use in wanted:
        for i, (ours, theirs) in enumerate(zip(got[use], wanted[use], strict=True)):
            ours, theirs = np.asarray(ours), np.asarray(theirs)
            assert ours.shape == theirs.shape, use
            if theirs.dtype.kind not in "fiub":
                assert ours.tolist() == theirs.tolist(), use
                continue
            ours, theirs = ours.astype(float), theirs.astype(float)
            room = slack[use][i] if slack else tolerance * size_of(theirs)
            with np.errstate(invalid="ignore"):
                same = (ours == theirs) | (abs(ours - theirs) <= room)
            same |= np.isnan(ours) & (or_nan | np.isnan(theirs))
            assert same.all(), f"{use}, array {i}: got {ours[~same][:4]}, not {theirs[~same][:4]}"


def size_of(array):
    """A result that is zero but for rounding has no digits to compare."""
    return max(np.abs(array[np.isfinite(array)]).max(initial=0), 1e-3)


def take(value, index):
    return value.iloc[index] if hasattr(value, "iloc") else value[index]


def rebuilt(result):
    """As a checkpoint does it: nothing but the structure and the leaves' values survives."""
    leaves, structure = jax.tree.flatten(result)
    is_array = [isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves]
    return structure.unflatten(
        np.array(v) if a else v for v, a in zip(leaves, is_array, strict=True)
    )
