"""What keeping programs needs of JAX that has no public name. `tests/core` pins each."""

import contextlib
import copyreg
import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax._src import config, core, layout, util
from jax._src.array import _reconstruct_array
from jax._src.interpreters import partial_eval
from jax._src.lax.linalg import initialize_lapack
from jax._src.lib import xla_client
from jax._src.tree_util import _HashableCallableShim

# These settings change no program. Those of Pallas exist only once someone has imported it.
_IDLE = (
    "jax_compilation_cache_",
    "jax_debug_log_",
    "jax_enable_compilation_cache",
    "jax_explain_",
    "jax_log_",
    "jax_logging_",
    "jax_mosaic_",
    "jax_pallas_",
    "jax_persistent_cache_",
    "jax_traceback_",
    "jax_transfer_guard",
)

# A program's pickle would hold a copy of this marker, which JAX 0.12 tells from the original. The
# results of a loaded program could then not meet other arrays in a trace.
for _name, _marker in vars(layout).items():
    if _marker is layout.Layout.AUTO:
        copyreg.pickle(type(_marker), lambda _, name=_name: name)  # type: ignore[misc]


def is_transforming() -> bool:
    """Whether this call is inside `jit`, `vmap`, `grad` or the like."""
    return core.trace_ctx.trace is not core.eval_trace


def is_debugging() -> bool:
    """Whether JAX is to run a function's steps one by one, always or to find a NaN."""
    return bool(config.disable_jit.value or config.debug_nans.value or config.debug_infs.value)


def settings() -> Hashable:
    """What `jax.jit` keys on in this thread, and the kind of key that a seed gives."""
    return config.trace_context(), config.default_prng_impl.value


def settings_as_text() -> str:
    """All of JAX's settings and contexts that might change a program."""
    named = {n: v for n, v in jax.config.values.items() if not n.startswith(_IDLE)}
    contexts = zip(config.trace_context_names(), config.trace_context(), strict=True)
    named |= {n: v for n, v in contexts if n.endswith("_context_manager") and v is not None}
    return repr(sorted(named.items()))


def compiler_of(device: Any) -> tuple[bytes, int]:
    """The flags that XLA has read, and its own digest of the device and the processor."""
    topology = xla_client.get_topology_for_devices([device])
    return xla_client.CompileOptions().SerializeAsString(), topology.fingerprint()


def placement(array: Any) -> Hashable:
    """The sharding and the layout of a committed array. Random keys have no layout to tell."""
    return array.sharding, getattr(array, "format", None) and array.format.layout


def unwrapped(value: Any) -> Any:
    """The function in the structure of a `jax.tree_util.Partial`, or else the value."""
    return value.fun if isinstance(value, _HashableCallableShim) else value


def weak_array(values: Any) -> jax.Array:
    """NumPy's array as one that has the weak type of a Python number, with no compiling."""
    return _reconstruct_array(*values.__reduce__(), {"weak_type": True})  # type: ignore[call-arg]


def clear_with_jax(cache: Any) -> None:
    """Have `jax.clear_caches` call its `cache_clear`."""
    util.register_cache(cache, "expfam_jax")


def forget_traces() -> None:
    """JAX keeps a trace of each of its own functions for every shape that it has ever seen.

    No program is dropped with them.
    """
    partial_eval.trace_to_jaxpr.cache_clear()


def link(serialized: bytes) -> None:
    """JAX finds LAPACK while it lowers, so a program that was only loaded would call address 0."""
    if b"lapack_" in serialized:  # it may import SciPy
        initialize_lapack()


@contextlib.contextmanager
def compiling_to_store(storing: bool) -> Iterator[None]:
    """For this thread and block only. The caller's file names stay out of the program.

    It also stays out of JAX's own cache, since what comes from there serialises without its code.
    """
    with contextlib.ExitStack() as stack:
        if storing:
            stack.enter_context(config.traceback_in_locations_limit(0))
            stack.enter_context(config.persistent_cache_min_compile_time_secs(math.inf))
        yield
