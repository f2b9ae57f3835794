"""A user's function as the program that it traces to now.

`jax.jit` keys on a function's identity, so it misses an edit to a global, a closure or a captured
array. Here the function is traced whenever it is passed in, and the trace is the key.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from expfam_jax._core.public import Late
from expfam_jax._core.pytree import Pytree, static

if TYPE_CHECKING:
    from jax.extend import core
else:
    core = Late("jax.extend.core")

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class Program:
    """A jaxpr without its constants, equal to another with the same values and derivatives."""

    def __init__(self, jaxpr: "core.Jaxpr", inputs: Any, outputs: Any) -> None:
        variables, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
        self.jaxpr = core.Jaxpr([], variables, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
        self.outputs, self.shapes = outputs, [getattr(v.aval, "shape", ()) for v in jaxpr.outvars]
        rules: list[Any] = []
        structure = _frozen(self.jaxpr, rules)
        self._key = inputs, outputs, structure, _derivative(self.jaxpr) if rules else None
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


class Traced(Pytree):
    """A pure snapshot of a function, for arguments of the shapes and dtypes that it was traced at.

    Pass it to a jitted function. It cannot be pickled, so results keep the function itself.
    """

    captured: list[Any]
    """The arrays that the function read from its surroundings, tracers included."""
    parameters: list[Any]
    """The function's own numeric leaves, if it is a pytree."""
    program: Program = static()

    def __call__(self, *args: Any, **options: Any) -> Any:
        inputs = jax.tree.leaves((self.captured, self.parameters, args, options))
        return self.program.outputs.unflatten(jax.core.eval_jaxpr(self.program.jaxpr, [], *inputs))


def is_numeric(leaf: Any) -> bool:
    """Whether this leaf of a callable pytree is a parameter. An integer may set a shape."""
    return isinstance(leaf, jax.Array | np.ndarray | np.floating | float)


def trace(function: Callable[..., Any], *args: Any, **options: Any) -> Traced:
    """Trace `function` afresh, at arguments that are arrays or `jax.ShapeDtypeStruct`s."""
    leaves, tree = jax.tree.flatten(function)
    parameters = [leaf for leaf in leaves if is_numeric(leaf)]

    def call(parameters: list[Any], args: Any, options: Any) -> Any:  # new, so JAX has no cache
        rest = iter(parameters)
        present = [next(rest) if is_numeric(leaf) else leaf for leaf in leaves]
        return jax.tree.unflatten(tree, present)(*args, **options)

    closed, result = jax.make_jaxpr(call, return_shape=True)(parameters, args, options)
    trees = jax.tree.structure((args, options)), jax.tree.structure(result)
    # Copies, since JAX may alias a NumPy array and the caller may write to theirs.
    captured = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return Traced(captured, parameters, Program(closed.jaxpr, *trees))


def fingerprint(
    function: Callable[..., Any], *args: Any, **options: Any
) -> tuple[Program, Hashable]:
    """Equal for two functions only if they trace alike and capture equal arrays.

    It is for a static field beside a function that `jit` has to call at any shape, which it must
    do through `call_afresh`. The leaves of a callable pytree do not count. It cannot be pickled.
    """
    traced = trace(function, *args, **options)
    return traced.program, _frozen(traced.captured, [])


def call_afresh(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, leaving `jit` only copies of the arrays that it captures.

    While a jaxpr holds JAX's float32 cast of a NumPy array, every trace gets that same cast,
    whatever has been written to the array since.
    """
    return trace(function, *args, **options)(*args, **options)


def _frozen(value: Any, rules: list[Any]) -> Hashable:
    """A key for a jaxpr or a part of one. Calls with a custom derivative are noted in `rules`."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        return _structure(jaxpr, rules), _frozen(getattr(value, "consts", []), rules)
    if isinstance(value, dict):
        return tuple((name, _frozen(part, rules)) for name, part in value.items())
    if isinstance(value, list | tuple):
        return tuple(_frozen(part, rules) for part in value)
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        with jax.core.eval_context():
            data = np.asarray(jax.random.key_data(value) if is_key else value)
        return value.shape, value.dtype, hashlib.sha256(data.tobytes()).digest()
    # What cannot be compared is equal to nothing, which costs a compilation and is never wrong.
    return value if isinstance(value, Hashable) and not isinstance(value, jax.Array) else object()


def _structure(jaxpr: "core.Jaxpr", rules: list[Any]) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(v: Any) -> Hashable:
        if isinstance(v, core.Literal):
            return v.aval, np.asarray(v.val).tobytes()
        return v.aval, numbers.setdefault(v, len(numbers))

    def parameters(eqn: Any) -> Hashable:
        if eqn.primitive.name in _CUSTOM_RULES:  # whose rules are new closures in every trace
            rules.append(eqn)
            return _frozen(eqn.params["call_jaxpr"], rules)
        if eqn.primitive.name != "jit":
            return _frozen(eqn.params, rules)
        # JAX keeps one jaxpr for a jitted function, so its identity can stand for its rules.
        inner: list[Any] = []
        return _frozen(eqn.params, inner), eqn.params["jaxpr"] if inner else None

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    steps = [(e.primitive, parameters(e), *map(atom, (*e.invars, *e.outvars))) for e in jaxpr.eqns]
    return inputs, tuple(steps), tuple(map(atom, jaxpr.outvars))


def _derivative(jaxpr: "core.Jaxpr") -> Hashable:
    """A custom rule shows only in the trace of a derivative."""

    def floats(*inputs: Any) -> list[Any]:
        outputs = jax.core.eval_jaxpr(jaxpr, [], *inputs)
        return [o for o in outputs if jax.dtypes.issubdtype(jax.typeof(o).dtype, np.inexact)]

    def pullback(*inputs: Any) -> Any:
        outputs, back = jax.vjp(floats, *inputs)
        return back(outputs)

    avals: list[Any] = [v.aval for v in jaxpr.invars]
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    try:
        return _frozen(jax.make_jaxpr(pullback)(*shapes), [])
    except (ValueError, TypeError, NotImplementedError):  # a function need not have a gradient
        return None
