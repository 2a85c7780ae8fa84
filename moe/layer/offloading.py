"""Expert offloading: runs a model whose experts exceed a memory budget, by caching those in use in one arena.

A layer's selected experts are known only after routing, and only the host can load them. An offloaded model therefore
runs as separately compiled functions with Python between them. See Eliseev and Mazur, 2023, arXiv:2312.17238, whose
cache evicts the least recently used expert. `ExpertPool` evicts the least frequently used, with decayed counts.
"""

import functools
import io
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moe.config.validation import PositiveFloat, validate_value
from moe.distributed.memory import allocate_aligned, check_memory
from moe.distributed.mesh import get_active_mesh
from moe.errors import InputError
from moe.kernels import apply_grouped_experts
from moe.kernels.packed_weights import OffloadedWeight, QuantizedArray, Weight, split_values_and_scales
from moe.layer.buddy_allocator import BuddyAllocator
from moe.layer.experts import Experts

_SLOTS_PER_EXPERT = 8  # for the first model's experts, so that another model's smaller experts waste little memory
_SLOT_ALIGNMENT_BYTES = 64
_HALF_LIFE_ARENAS = 16  # access counts halve each time the pool serves this many times its capacity in experts

type _CacheKey = tuple[int, int]  # the id of an `OffloadedExperts`, and an expert id


class FileSpan(NamedTuple):
    """A byte range of an open file or an in-memory buffer."""

    file: IO[bytes]
    offset: int
    size: int


def _get_modification_time(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_mtime_ns


@dataclass
class PoolStats:
    """The cache statistics of an `ExpertPool`. An expert counts once per call of its layer, for any number of tokens.

    Attributes:
        hits: Accesses to an expert that was in the arena.
        misses: Accesses that loaded an expert.
        bytes_loaded: The bytes that misses read.
        bytes_compacted: The bytes that compaction moved within the arena.
    """

    hits: int = 0
    misses: int = 0
    bytes_loaded: int = 0
    bytes_compacted: int = 0

    @property
    def hit_rate(self) -> float:
        """The fraction of accesses that were hits, or 0 before the first access."""
        return self.hits / max(1, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"{self.hits:,} hits and {self.misses:,} misses ({self.hit_rate:.0%} hits), "
            f"{self.bytes_loaded / 1e6:,.1f} MB loaded, {self.bytes_compacted / 1e6:,.1f} MB compacted"
        )


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class OffloadedExperts:
    """The proxy for a layer's `Experts` when the weights are offloaded.

    Attributes:
        pool: The cache that loads and applies the experts.
        layers: The dtype and `[experts, fan_in, fan_out]` shape of each linear layer.
        spans: The byte ranges of each expert, with its linear layers in order, each as `[fan_out, fan_in]`.
        scales: The scales of each int8 linear layer, which stay in device memory, or None.
        modification_times: The `st_mtime_ns` of each read-only file in `spans`, which another program can overwrite.
        cache_id: A unique id of this instance, for cache keys.
    """

    pool: "ExpertPool"
    layers: tuple[jax.ShapeDtypeStruct, ...]
    spans: Sequence[Sequence[FileSpan]] = field(repr=False)
    scales: tuple[jax.Array, ...] | None = field(repr=False, default=None)
    modification_times: Mapping[IO[bytes], int] = field(repr=False, default_factory=dict)
    cache_id: int = field(default_factory=itertools.count().__next__)

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """The byte offset of each linear layer within one expert, followed by the expert's size in bytes."""
        layer_sizes = (math.prod(layer.shape[1:]) * layer.dtype.itemsize for layer in self.layers)
        return (0, *itertools.accumulate(layer_sizes))

    def read_expert(self, expert_id: int, size_bytes: int) -> np.ndarray:
        """Returns a new buffer of `size_bytes` bytes that begins with the weights of `expert_id`.

        The file is read instead of memory-mapped, so it does not add to the process's resident memory.
        """
        buffer = allocate_aligned((size_bytes,), np.uint8)
        position = 0
        for file, offset, span_bytes in self.spans[expert_id]:
            file.seek(offset)
            read_bytes = file.readinto(buffer[position : position + span_bytes].data)  # type: ignore[attr-defined]
            if read_bytes != span_bytes:
                raise InputError(
                    f"{file.name} was truncated while its experts were in use: "
                    f"read {read_bytes:,} of {span_bytes:,} bytes at offset {offset:,}"
                )
            position += span_bytes
        for file, modification_time in self.modification_times.items():
            if _get_modification_time(file) != modification_time:
                raise InputError(f"{file.name} was modified while its experts were in use; load the model again")
        return buffer

    def __call__(
        self,
        x_TD: jax.Array,
        topk_weights_TK: jax.Array,
        topk_ids_TK: jax.Array,
        is_kept_TK: jax.Array,
        dispatch_method: str | None = None,
    ) -> jax.Array:
        """Returns the weighted sum of each token's selected experts. `dispatch_method` is unused on one device."""
        if isinstance(x_TD, jax.core.Tracer):
            raise InputError("a model with offloaded experts cannot run under jax.jit or jax.grad; call it directly")
        return self.pool.apply_experts(self, x_TD, topk_weights_TK, np.where(is_kept_TK, topk_ids_TK, len(self.spans)))


class _Offloadable(Protocol):
    """A layer, block or model that may have offloaded experts."""

    @property
    def is_offloaded(self) -> bool: ...


def jit_unless_offloaded(function: Callable[..., object] | None = None, *, donate_argnames: str | None = None) -> Any:
    """Wraps `function` in `jax.jit`, but calls it directly whenever its first argument has `is_offloaded` set.

    The wrapper has the `lower` method of a jitted function. Without `function`, the result is a decorator.
    """
    if function is None:
        return functools.partial(jit_unless_offloaded, donate_argnames=donate_argnames)
    jitted_function = jax.jit(function, donate_argnames=donate_argnames)

    @functools.wraps(function)
    def call_function(module: _Offloadable, *args: object, **kwargs: object) -> object:
        if module.is_offloaded:
            return function(module, *args, **kwargs)
        return jitted_function(module, *args, **kwargs)

    call_function.lower = jitted_function.lower  # type: ignore[attr-defined]
    return call_function


@jax.jit(donate_argnums=0)  # without donation, XLA would copy the entire arena
def _write_block(arena: jax.Array, block: ArrayLike, start_slot: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(arena, block, start_slot, 0)


@jax.jit(static_argnames=("layers", "offsets"))
def _apply_cached_experts(
    arena: jax.Array,
    start_slots: jax.Array,
    expert_ids: jax.Array,
    scales: tuple[jax.Array, ...] | None,
    x_TD: jax.Array,
    topk_weights_TK: jax.Array,
    table_indices_TK: jax.Array,
    layers: tuple[jax.ShapeDtypeStruct, ...],
    offsets: tuple[int, ...],
) -> jax.Array:
    """Applies the experts `expert_ids`, which begin at `start_slots` of `arena`. `table_indices_TK` indexes both."""
    weights: list[Weight] = []
    for index, layer in enumerate(layers):
        values = OffloadedWeight(arena, start_slots, offsets[index], (len(start_slots), *layer.shape[1:]), layer.dtype)
        weights.append(values if scales is None else QuantizedArray(values, scales[index][expert_ids]))
    return apply_grouped_experts(x_TD, topk_weights_TK, table_indices_TK, tuple(weights))


def _compute_block_order(experts: OffloadedExperts, slot_bytes: int) -> int:
    """Returns the smallest `order` such that one expert fits in `2**order` slots of `slot_bytes` bytes."""
    return ((experts.offsets[-1] - 1) // slot_bytes).bit_length()


class ExpertPool:
    """An expert offloading cache: one arena on the default device, which any number of models can share.

    Args:
        budget: The size of the arena in bytes. It is allocated when the first experts are offloaded.

    Attributes:
        budget: The size of the arena in bytes.
        stats: The cache's hits, misses and bytes transferred.

    Raises:
        InputError: If `budget` is not a finite number above 0.
    """

    # The first experts determine the slot size, so these exist only once `_slot_bytes` is not 0.
    _arena: jax.Array
    _allocator: BuddyAllocator[_CacheKey]

    def __init__(self, budget: float) -> None:
        self.budget = int(validate_value("the pool's budget in bytes", budget, PositiveFloat))
        self.stats = PoolStats()
        self._slot_bytes = 0
        # A priority is `log2(decayed access count) + self._clock`, so that decay needs no update of the other entries.
        self._priorities: dict[_CacheKey, float] = {}
        self._clock = 0.0  # in half-lives
        self._lock = threading.Lock()

    def offload_experts(self, experts: Experts, store: IO[bytes] | None = None) -> OffloadedExperts:
        """Copies `experts` to a backing store, and returns a replacement that loads them through this pool.

        Args:
            experts: One layer's routed experts.
            store: The file to append the weights to. None means a buffer in host memory.
        """
        store = store or io.BytesIO()
        values, scales = zip(*map(split_values_and_scales, experts.weights), strict=True)
        expert_count = len(values[0])
        start_offset = store.seek(0, io.SEEK_END)
        weights_EOI = [np.asarray(weight.mT) for weight in values]
        for expert_weights in zip(*weights_EOI, strict=True):
            store.writelines(weight.view(np.uint8).data for weight in expert_weights)
        expert_bytes = (store.tell() - start_offset) // expert_count
        spans = [[FileSpan(store, start_offset + index * expert_bytes, expert_bytes)] for index in range(expert_count)]
        return self.attach_experts(values, spans, None if scales[0] is None else scales)

    def attach_experts(
        self,
        layers: Sequence[jax.Array | jax.ShapeDtypeStruct],
        spans: Sequence[Sequence[FileSpan]],
        scales: tuple[jax.Array, ...] | None = None,
    ) -> OffloadedExperts:
        """Returns offloaded experts for weights that are already in files. A finalizer on the result closes the files.

        Args:
            layers: The dtype and `[experts, fan_in, fan_out]` shape of each linear layer.
            spans: The byte ranges of each expert, with its linear layers in order, each as `[fan_out, fan_in]`.
            scales: The scales of each linear layer if the weights are int8.

        Raises:
            InputError: If the model is on a mesh, one expert exceeds the budget, or the budget exceeds free memory.
        """
        mesh = get_active_mesh(layers)
        if mesh is not None:
            raise InputError(f"an ExpertPool supports only one device; the model is on a mesh of {mesh.size} devices")
        layer_shapes = tuple(jax.ShapeDtypeStruct(layer.shape, layer.dtype) for layer in layers)
        files = {span.file for expert_spans in spans for span in expert_spans}
        modification_times = {file: _get_modification_time(file) for file in files if not file.writable()}
        experts = OffloadedExperts(self, layer_shapes, spans, scales, modification_times)
        for file in files:
            weakref.finalize(experts, file.close)
        with self._lock:
            self._ensure_arena(experts)
        return experts

    def _ensure_arena(self, experts: OffloadedExperts) -> None:
        """Checks that one of `experts` fits in the budget, and allocates the arena if it does not exist yet."""
        slot_bytes = self._slot_bytes
        if not slot_bytes:
            aligned_units = -(-experts.offsets[-1] // (_SLOT_ALIGNMENT_BYTES * _SLOTS_PER_EXPERT))
            slot_bytes = aligned_units * _SLOT_ALIGNMENT_BYTES
        block_bytes = slot_bytes << _compute_block_order(experts, slot_bytes)
        if block_bytes > self.budget:
            raise InputError(f"one expert requires {block_bytes:,} bytes in the pool, whose budget is {self.budget:,}")
        if not self._slot_bytes:
            check_memory(self.budget, "the expert pool")
            self._allocator = BuddyAllocator(self.budget // slot_bytes, self._move_slots)
            self._arena = jnp.zeros((self._allocator.slot_count, slot_bytes), jnp.uint8)
            self._slot_bytes = slot_bytes

    def apply_experts(
        self, experts: OffloadedExperts, x_TD: jax.Array, topk_weights_TK: jax.Array, topk_ids_TK: np.ndarray
    ) -> jax.Array:
        """Loads the selected experts, and returns the weighted sum of their outputs for each token.

        If the selected experts do not fit in the arena together, they run in several passes, summed in float32.

        Args:
            experts: One layer's offloaded experts.
            x_TD: The input tokens.
            topk_weights_TK: The routing weights.
            topk_ids_TK: The ids of the selected experts. The expert count means no expert.
        """
        expert_count = len(experts.spans)
        order = _compute_block_order(experts, self._slot_bytes)
        load_E = np.bincount(topk_ids_TK.ravel(), minlength=expert_count)[:expert_count]
        selected_ids = np.flatnonzero(load_E)
        capacity = self._allocator.slot_count >> order
        # The tables' size does not depend on the routing, so that each input shape compiles once.
        table_size = min(expert_count, capacity, max(1, topk_ids_TK.size))
        y_TD: jax.Array | None = None
        for expert_ids in np.split(selected_ids, range(capacity, len(selected_ids), capacity)):
            table_indices = np.full(expert_count + 1, table_size, np.int32)
            table_indices[expert_ids] = range(len(expert_ids))
            token_fractions = load_E[expert_ids] / len(x_TD)
            with self._lock:
                start_slots = self._fetch_experts(experts, order, expert_ids.tolist(), token_fractions.tolist())
                pass_y_TD = _apply_cached_experts(
                    self._arena,
                    np.resize(np.array(start_slots, np.int32), table_size),
                    np.resize(np.array(expert_ids, np.int32), table_size),
                    experts.scales,
                    x_TD,
                    topk_weights_TK,
                    table_indices[topk_ids_TK],
                    layers=experts.layers,
                    offsets=experts.offsets,
                )
            y_TD = pass_y_TD if y_TD is None else y_TD.astype(jnp.float32) + pass_y_TD
        assert y_TD is not None  # `np.split` returns at least one array
        return y_TD.astype(x_TD.dtype)

    def _fetch_experts(
        self, experts: OffloadedExperts, order: int, expert_ids: list[int], token_fractions: list[float]
    ) -> list[int]:
        """Loads any of `expert_ids` that are not in the arena, and returns the first slot of each expert.

        Each expert's access count grows by its entry in `token_fractions`.
        """
        keys = [(experts.cache_id, expert_id) for expert_id in expert_ids]
        self._clock += (len(keys) << order) / (self._allocator.slot_count * _HALF_LIFE_ARENAS)
        for key, token_fraction in zip(keys, token_fractions, strict=True):
            priority = self._priorities.get(key, -math.inf)
            self._priorities[key] = np.logaddexp2(priority, self._clock + math.log2(token_fraction))

        allocations = self._allocator.allocations
        missing_keys = [key for key in keys if key not in allocations]
        self.stats.hits += len(keys) - len(missing_keys)
        self._evict_experts(len(missing_keys) << order, pinned_keys=keys)
        for key in missing_keys:
            _, expert_id = key
            block = experts.read_expert(expert_id, self._slot_bytes << order).reshape(-1, self._slot_bytes)
            self._arena.block_until_ready()  # limits the host buffers in flight to two
            start_slot = self._allocator.allocate_block(key, order)  # compaction may replace `self._arena`
            self._arena = _write_block(self._arena, block, start_slot)
            self.stats.misses += 1
            self.stats.bytes_loaded += experts.offsets[-1]
        return [allocations[key].start for key in keys]

    def _evict_experts(self, required_slot_count: int, pinned_keys: list[_CacheKey]) -> None:
        """Evicts the lowest-priority experts outside `pinned_keys` until `required_slot_count` slots are free."""
        if self._allocator.free_slot_count >= required_slot_count:
            return
        victims = iter(sorted(self._allocator.allocations.keys() - pinned_keys, key=self._priorities.__getitem__))
        while self._allocator.free_slot_count < required_slot_count:
            self._allocator.free_block(next(victims))

    def _move_slots(self, source_slot: int, target_slot: int, slot_count: int) -> None:
        block = jax.lax.dynamic_slice_in_dim(self._arena, source_slot, slot_count)
        self._arena = _write_block(self._arena, block, target_slot)
        self.stats.bytes_compacted += slot_count * self._slot_bytes
