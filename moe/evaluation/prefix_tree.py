"""Runs token sequences as a prefix tree (trie), so that a prefix that several of them share is computed once.

The nodes are listed in depth-first preorder and run in chunks, with each node as its own batch row. A node's depth is
its position, and the depths alone determine the tree. Every ancestor that precedes a chunk is on the path to the last
node of the previous chunk, so the KV cache holds only that path.

Shapes: T nodes of a chunk, S keys, G key-value heads, R query heads per key-value head, N query heads, H head size.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from moe.distributed.sharding import constrain_sharding
from moe.model.kv_cache import KVCache, StartPosition
from moe.tokenization.chunking import count_common_ids

KEY_BLOCK_SIZE = 128  # the length of a `PathKVCache` is a multiple of it


class PrefixTree(NamedTuple):
    """The nodes of a prefix tree in depth-first preorder."""

    token_ids: np.ndarray
    positions: np.ndarray
    suffix_nodes: list[np.ndarray]  # for each sequence, the node indices of its last tokens


def build_prefix_tree(sequences: Sequence[np.ndarray], suffix_lengths: Sequence[int]) -> PrefixTree:
    """Returns the tree of the int32 `sequences`, with the nodes of the last `suffix_lengths[i]` tokens of each."""
    token_ids = []
    positions = []
    suffix_nodes = [np.zeros(0, np.int64)] * len(sequences)
    path_nodes = np.zeros(max(map(len, sequences)), np.int64)
    previous_ids = np.zeros(0, np.int32)
    node_count = 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        ids = sequences[index]
        shared_count = count_common_ids(previous_ids, ids)
        new_count = len(ids) - shared_count
        token_ids.append(ids[shared_count:])
        positions.append(np.arange(shared_count, len(ids), dtype=np.int32))
        path_nodes[shared_count : len(ids)] = node_count + np.arange(new_count)
        suffix_nodes[index] = path_nodes[len(ids) - suffix_lengths[index] : len(ids)].copy()
        node_count += new_count
        previous_ids = ids
    return PrefixTree(np.concatenate(token_ids), np.concatenate(positions), suffix_nodes)


def _find_ancestors(positions_T: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether node `j` of a chunk is node `i` or its ancestor, and each node's count of cached ancestors."""
    node_count = len(positions_T)
    index_T = jnp.arange(node_count)
    is_not_later_TT = index_T <= index_T[:, None]
    # A subtree ends at the first later node that is not deeper than its root.
    ends_subtree_TT = (index_T < index_T[:, None]) & (positions_T[:, None] <= positions_T)
    subtree_end_T = jnp.where(ends_subtree_TT, index_T[:, None], node_count).min(0)
    cached_count_T = jnp.where(is_not_later_TT, positions_T, positions_T[0]).min(1)
    return is_not_later_TT & (index_T[:, None] < subtree_end_T), cached_count_T


class _PartialAttention(NamedTuple):
    """The state of an online softmax over the keys so far."""

    max_score_GRT1: jax.Array
    weight_sum_GRT1: jax.Array
    value_sum_GRTH: jax.Array


def _attend_to_block(
    state: _PartialAttention, queries_GRTH: jax.Array, keys_GSH: jax.Array, values_GSH: jax.Array, mask_TS: jax.Array
) -> _PartialAttention:
    scores_GRTS = jnp.einsum("grth,gsh->grts", queries_GRTH, keys_GSH.astype(jnp.float32))
    scores_GRTS = jnp.where(mask_TS, scores_GRTS, -jnp.inf)
    max_score_GRT1 = jnp.maximum(state.max_score_GRT1, scores_GRTS.max(-1, keepdims=True))
    weights_GRTS = jnp.exp(scores_GRTS - max_score_GRT1)
    decay_GRT1 = jnp.exp(state.max_score_GRT1 - max_score_GRT1)
    value_sum_GRTH = jnp.einsum("grts,gsh->grth", weights_GRTS, values_GSH.astype(jnp.float32))
    return _PartialAttention(
        max_score_GRT1,
        state.weight_sum_GRT1 * decay_GRT1 + weights_GRTS.sum(-1, keepdims=True),
        state.value_sum_GRTH * decay_GRT1 + value_sum_GRTH,
    )


class PathKVCache(KVCache):
    """A single-row KV cache of the path from the root of a prefix tree to the latest node. It is replicated."""

    def compute_attention(
        self, queries_T1NH: jax.Array, keys_T1GH: jax.Array, values_T1GH: jax.Array, start: StartPosition
    ) -> tuple[jax.Array, Self]:
        """Attends from each node to itself and its ancestors. `start` has the position of each node."""
        assert isinstance(start, jax.Array)
        node_count, _, kv_head_count, head_dim = keys_T1GH.shape
        queries_TGRH = queries_T1NH.reshape(node_count, kv_head_count, -1, head_dim).astype(jnp.float32)
        queries_GRTH = queries_TGRH.transpose(1, 2, 0, 3) * head_dim**-0.5
        keys_GTH, values_GTH = constrain_sharding((keys_T1GH[:, 0].swapaxes(0, 1), values_T1GH[:, 0].swapaxes(0, 1)))
        is_ancestor_TT, cached_count_T = _find_ancestors(start)

        def attend_to_cached_block(block_index: jax.Array, state: _PartialAttention) -> _PartialAttention:
            offset = block_index * KEY_BLOCK_SIZE
            keys_GSH = jax.lax.dynamic_slice_in_dim(self.keys_BGSH[0], offset, KEY_BLOCK_SIZE, axis=1)
            values_GSH = jax.lax.dynamic_slice_in_dim(self.values_BGSH[0], offset, KEY_BLOCK_SIZE, axis=1)
            mask_TS = offset + jnp.arange(KEY_BLOCK_SIZE) < cached_count_T[:, None]
            return _attend_to_block(state, queries_GRTH, keys_GSH, values_GSH, mask_TS)

        zeros_GRT1 = jnp.zeros_like(queries_GRTH[..., :1])
        state = _PartialAttention(zeros_GRT1 - jnp.inf, zeros_GRT1, jnp.zeros_like(queries_GRTH))
        # The chunk is first: every node attends to itself, so the maximum is finite from here on.
        state = _attend_to_block(state, queries_GRTH, keys_GTH, values_GTH, is_ancestor_TT)
        state = jax.lax.fori_loop(0, -(-start[0] // KEY_BLOCK_SIZE), attend_to_cached_block, state)
        output_TGRH = (state.value_sum_GRTH / state.weight_sum_GRT1).transpose(2, 0, 1, 3)

        slots_T = jnp.where(is_ancestor_TT[-1], start, self.keys_BGSH.shape[2])  # a slot out of range is dropped
        cache = type(self)(
            self.keys_BGSH.at[:, :, slots_T].set(keys_GTH[None], mode="drop"),
            self.values_BGSH.at[:, :, slots_T].set(values_GTH[None], mode="drop"),
        )
        return output_TGRH.reshape(queries_T1NH.shape).astype(queries_T1NH.dtype), constrain_sharding(cache)
