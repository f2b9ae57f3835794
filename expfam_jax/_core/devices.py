"""Where an array lies, and what kind of device will do the work."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType


def is_accelerated() -> bool:
    """Whether work goes to a GPU or TPU, which wants far larger blocks than a CPU's cache."""
    return _default_device().platform != "cpu"


def is_hopper() -> bool:
    """Whether the fused kernels apply: they were measured on this generation, with JAX 0.11."""
    capability = getattr(_default_device(), "compute_capability", None)
    return capability == "9.0" and jax.__version_info__[:2] == (0, 11)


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


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
