"""Memory accounting for the local devices, and aligned host allocation."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from moe.distributed.host_resources import get_free_host_bytes, get_total_host_bytes
from moe.distributed.mesh import get_concrete_mesh
from moe.distributed.sharding import to_abstract_tree
from moe.errors import InputError

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20


class MemoryBudget(NamedTuple):
    """The number of bytes that an allocation may use, with a description for error messages."""

    size_bytes: int
    description: str  # completes "only 1.0 GB is ...", as in "free on this machine"


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an uninitialized array of `shape` and `dtype` that a CPU device can use without a copy.

    NumPy asks Linux for huge pages, and XLA does not, so an array of at least `_HUGE_PAGE_BYTES` is aligned to a huge
    page.
    """
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE_BYTES if size_bytes >= _HUGE_PAGE_BYTES else _CACHE_LINE_BYTES
    buffer = np.empty(size_bytes + alignment, np.uint8)
    offset = -buffer.ctypes.data % alignment
    return buffer[offset : offset + size_bytes].view(dtype).reshape(shape)


def copy_to_huge_pages(array: jax.Array) -> jax.Array:
    """Copies `array` to huge pages, for fewer TLB misses, if it has at least `_HUGE_PAGE_BYTES` on one CPU device.

    Returns a tracer or any other array unchanged.
    """
    if isinstance(array, jax.core.Tracer) or array.nbytes < _HUGE_PAGE_BYTES:
        return array
    if [device.platform for device in array.devices()] != ["cpu"]:
        return array
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return jax.device_put(copy, array.sharding if array.committed else None)


def _get_local_devices() -> list[jax.Device]:
    """Returns this process's devices in the active mesh, or the default device if there is no mesh."""
    mesh = get_concrete_mesh()
    return jax.local_devices()[:1] if mesh is None else list(mesh.local_devices)


def count_local_bytes(tree: object) -> int:
    """Returns the size in bytes of the arrays or shapes in `tree` on this process's devices in the active mesh."""
    mesh = get_concrete_mesh()
    device_bytes = 0
    for array in jax.tree.leaves(to_abstract_tree(tree, mesh)):
        shard_shape = array.sharding.shard_shape(array.shape) if array.sharding else array.shape
        device_bytes += math.prod(shard_shape) * array.dtype.itemsize
    return device_bytes * len(_get_local_devices())


def get_free_memory() -> MemoryBudget:
    """Returns the total free memory of this process's devices in bytes, or the free host memory for CPU devices."""
    devices = _get_local_devices()
    device_stats = [device.memory_stats() or {} for device in devices]
    if devices[0].platform != "cpu" and all("bytes_limit" in stats for stats in device_stats):
        free_bytes = sum(stats["bytes_limit"] - stats["bytes_in_use"] for stats in device_stats)
        return MemoryBudget(free_bytes, f"free on {len(devices)} × {devices[0].device_kind}")
    return MemoryBudget(get_free_host_bytes(), "free on this machine")


def get_total_host_memory() -> MemoryBudget:
    """Returns the host memory that this process may use in bytes, including memory that is in use."""
    return MemoryBudget(get_total_host_bytes(), "usable on this machine")


def get_device_memory_limit() -> MemoryBudget | None:
    """Returns the bytes that JAX may allocate on one device, or None if the device reports no limit, as a CPU does."""
    limit_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return MemoryBudget(limit_bytes, "available to JAX on each device") if limit_bytes else None


def check_memory(required_bytes: int, purpose: str, budget: MemoryBudget | None = None, *, advice: str = "") -> None:
    """Checks that `required_bytes` is within `budget`. On a CPU, the OOM killer would end the process silently.

    Args:
        required_bytes: The size of the allocation.
        purpose: The subject of the error message, such as "a training step".
        budget: The memory to compare with. The default is `get_free_memory()`.
        advice: How the user can reduce `required_bytes`.

    Raises:
        InputError: If `required_bytes` exceeds the budget.
    """
    if budget is None:
        budget = get_free_memory()
    if required_bytes <= budget.size_bytes:
        return
    message = (
        f"{purpose} needs {required_bytes / 1e9:,.1f} GB of memory, "
        f"and only {budget.size_bytes / 1e9:,.1f} GB is {budget.description}"
    )
    raise InputError(f"{message}; {advice}" if advice else message)
