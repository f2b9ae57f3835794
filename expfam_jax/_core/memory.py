"""Refusing an array that cannot fit, before the operating system ends the process for it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from expfam_jax._core.devices import default_device


def device_memory() -> float:
    """The bytes that JAX's default device may use in all; inf if that cannot be found out."""
    device = default_device()
    if device.platform == "cpu":
        return host_memory()
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def host_memory() -> float:
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)


# JAX reads an array in place only if it starts at a multiple of this many bytes.
ALIGNMENT = 64


def require_room(
    what: str, shape: tuple[int, ...], dtype: Any, cure: str, copies: int = 1, *, host: bool = False
) -> None:
    """Raise MemoryError if `copies` of such an array are more than the device, or the host, has."""
    needed = copies * math.prod(shape) * np.dtype(dtype).itemsize
    if needed > 2**28 and needed > (limit := host_memory() if host else device_memory()):
        raise MemoryError(
            f"{what} of shape {shape} needs {needed / 1e9:,.1f} GB in {np.dtype(dtype)}, but there "
            f"are only {limit / 1e9:,.1f} GB. {cure}"
        )


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX can take over on a CPU, where it would copy one of NumPy's own."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(size + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
