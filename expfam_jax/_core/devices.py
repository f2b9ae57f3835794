"""Where an array lies, and what kind of device will do the work."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType

from expfam_jax._core.promotion import standard_promotion

T = TypeVar("T")
# Passes are bound by memory, which a few threads saturate.
_MAX_THREADS = 8


def has_x64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def is_accelerated() -> bool:
    """Whether work goes to a GPU or TPU, which wants far larger blocks than a CPU's cache."""
    return default_device().platform != "cpu"


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Have JAX compute at once and in float64, for this thread and block only."""
    with jax.enable_x64(True), jax.core.eval_context(), standard_promotion():
        yield


@contextlib.contextmanager
def host_float64() -> Iterator[None]:
    """The same on the CPU, for checks and figures too slight to be worth a transfer."""
    with in_float64(), jax.default_device(_processor()):
        yield


def sent(tree: T) -> T:
    """NumPy's arrays, for many calls on the default device. The first CPU reads them in place."""
    if default_device() is _processor():
        return tree
    with in_float64():
        return jax.device_put(tree)


def is_on_host(value: Any) -> bool:
    """Whether NumPy can read `value` where it lies."""
    if not isinstance(value, jax.Array):
        return True
    if isinstance(value, jax.core.Tracer):
        return False
    devices: set[Any] = value.sharding.device_set
    return [device.platform for device in devices] == ["cpu"]


def mesh_of(*arrays: Any) -> AbstractMesh | None:
    """The automatic mesh of several devices that these arrays, traced or not, lie on."""
    for array in arrays:
        if isinstance(array, jax.Array):
            mesh = jax.typeof(array).sharding.mesh
            if not mesh.empty and mesh.size > 1 and set(mesh.axis_types) == {AxisType.Auto}:
                return mesh
    return None


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """Within the `cores`, and the usual OMP_NUM_THREADS limit."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores(), int(limit) if limit.isdigit() else _MAX_THREADS, _MAX_THREADS))


def in_threads(fn: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """`map` over concrete arrays, in the caller's precision and on the caller's device.

    XLA keeps a loop on one core, so calls from several threads use the rest.
    """
    wide, device = has_x64(), jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(item: Any) -> T:
        with jax.enable_x64(wide), jax.default_device(device), standard_promotion():
            return jax.block_until_ready(fn(item))

    with ThreadPoolExecutor(threads()) as pool:
        yield from pool.map(call, items)


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


@functools.cache
def _processor() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS can rule the CPU out
        return None
