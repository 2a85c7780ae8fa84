"""The KV cache of one layer: contiguous for each sequence, or paged in blocks that any sequence may use.

Shapes: B sequences, T new tokens, U cache blocks, S key positions, G key-value heads, N query heads, H head size.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Sharding

from moe.config.schema import ModelConfig
from moe.distributed.sharding import constrain_sharding
from moe.kernels import compute_cached_attention, compute_paged_attention
from moe.kernels.segments import Segments


class AttentionMetadata(NamedTuple):
    """The cache locations of one engine step's tokens, each of which is its own batch row. All arrays are int32."""

    sequence_ids_T: jax.Array | np.ndarray  # -1 for padding
    positions_T: jax.Array | np.ndarray
    block_tables: jax.Array | np.ndarray  # [sequences, max blocks]: each sequence's block ids, padded with -1


# The position of the first new token (a scalar, or one for each sequence), the metadata for a paged cache, or the
# layout of rows that hold several sequences and have no cache.
type StartPosition = jax.Array | AttentionMetadata | Segments


def get_kv_bytes_per_token(config: ModelConfig) -> int:
    """Returns the size in bytes of one token's keys and values in the KV caches of all layers of `config`."""
    element_count = 2 * config.num_layers * config.num_kv_heads * config.head_dim
    return element_count * jnp.dtype(config.moe.dtype).itemsize


def _write_sequence(cached_GSH: jax.Array, new_TGH: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(cached_GSH, new_TGH.swapaxes(0, 1), start, axis=1)


class KVCache(struct.PyTreeNode):
    """A contiguous KV cache with one row for each sequence."""

    keys_BGSH: jax.Array
    values_BGSH: jax.Array

    @classmethod
    def init(cls, config: ModelConfig, row_count: int, length: int, sharding: Sharding | None = None) -> Self:
        """Returns a zero-filled cache of `row_count` sequences or blocks, each with `length` positions."""
        shape = (row_count, config.num_kv_heads, length, config.head_dim)
        keys_BGSH = jnp.zeros(shape, config.moe.dtype, device=sharding)
        values_BGSH = jnp.zeros(shape, config.moe.dtype, device=sharding)
        return cls(keys_BGSH, values_BGSH)

    def compute_attention(
        self, queries_BTNH: jax.Array, keys_BTGH: jax.Array, values_BTGH: jax.Array, start: StartPosition
    ) -> tuple[jax.Array, Self]:
        """Writes the new keys and values at `start`, and returns the attention output and the updated cache."""
        assert not isinstance(start, AttentionMetadata | Segments)
        start_B = jnp.broadcast_to(start, len(queries_BTNH))
        keys_BGSH = jax.vmap(_write_sequence)(self.keys_BGSH, keys_BTGH, start_B)
        values_BGSH = jax.vmap(_write_sequence)(self.values_BGSH, values_BTGH, start_B)
        output = compute_cached_attention(queries_BTNH, keys_BGSH, values_BGSH, start_B)
        return output, type(self)(keys_BGSH, values_BGSH)


def _write_slots(cached_UGSH: jax.Array, new_T1GH: jax.Array, slots_TG: jax.Array) -> jax.Array:
    """Scatters `new_T1GH` into the flattened cache. Slots that are out of range are dropped."""
    # Blocks are reused, and a stale NaN would propagate through the next sequence's zero attention weights.
    new_TGH = constrain_sharding(jnp.nan_to_num(new_T1GH[:, 0]))
    cached_RH = cached_UGSH.reshape(-1, cached_UGSH.shape[-1])
    return constrain_sharding(cached_RH.at[slots_TG].set(new_TGH, mode="drop").reshape(cached_UGSH.shape))


class PagedKVCache(KVCache):
    """A KV cache whose rows are blocks: PagedAttention (Kwon et al., 2023, arXiv:2309.06180).

    On a mesh, the cache is replicated on every device.
    """

    def compute_attention(
        self, queries_T1NH: jax.Array, keys_T1GH: jax.Array, values_T1GH: jax.Array, start: StartPosition
    ) -> tuple[jax.Array, Self]:
        """Writes each token to its slot in `start`, and returns the attention output and the updated cache."""
        assert isinstance(start, AttentionMetadata)
        sequence_ids_T, positions_T, block_tables = map(jnp.asarray, start)
        block_count, kv_head_count, block_size, _ = self.keys_BGSH.shape
        # Padding gets a block id that is out of range, so it is not written.
        block_ids_T = jnp.where(
            sequence_ids_T < 0, block_count, block_tables[sequence_ids_T, positions_T // block_size]
        )
        first_slots_TG = (block_ids_T[:, None] * kv_head_count + jnp.arange(kv_head_count)) * block_size
        slots_TG = first_slots_TG + positions_T[:, None] % block_size
        keys_UGSH = _write_slots(self.keys_BGSH, keys_T1GH, slots_TG)
        values_UGSH = _write_slots(self.values_BGSH, values_T1GH, slots_TG)
        output = compute_paged_attention(
            queries_T1NH[:, 0], sequence_ids_T, positions_T, keys_UGSH, values_UGSH, block_tables
        )
        return output, type(self)(keys_UGSH, values_UGSH)


@jax.jit(donate_argnums=0)
def copy_cache_block(
    caches: tuple[PagedKVCache, ...], source_block_id: int, target_block_id: int
) -> tuple[PagedKVCache, ...]:
    """Copies block `source_block_id` to `target_block_id` in every layer's cache. `caches` is donated."""

    def copy_block(cached_UGSH: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(cached_UGSH, cached_UGSH[source_block_id], target_block_id, 0)

    return constrain_sharding(jax.tree.map(copy_block, caches))
