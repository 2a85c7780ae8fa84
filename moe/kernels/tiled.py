"""The grouped experts as batched matmuls over tiles of rows, for any device. `permutation` defines tiles and slots.

On a GPU, `lax.ragged_dot` runs every expert on every row. Here each tile is multiplied by a copy of one expert.
"""

import math

import jax
import jax.numpy as jnp

from moe.kernels.permutation import apply_permuted_experts, permute_tokens
from moe.kernels.reference import apply_expert_mlp

_WEIGHT_COPY_COST_ROWS = 400  # copying an expert for a tile takes as long as running it on this many rows


def _choose_tile_rows(assignment_count: int, num_experts: int) -> int:
    """Returns the rows per tile for a mean of `assignment_count / num_experts` rows per expert.

    It is a power of two that trades padding (large tiles) for weight copies (small tiles).
    """
    mean_rows = max(1, assignment_count / num_experts)
    return 2 ** round(math.log2(min(mean_rows, math.sqrt(_WEIGHT_COPY_COST_ROWS * mean_rows))))


def _apply_single_expert(
    x_TD: jax.Array, topk_weights_TK: jax.Array, topk_ids_TK: jax.Array, weights: tuple[jax.Array, ...]
) -> jax.Array:
    """Applies the only expert in `weights` as a dense layer, which needs no permutation."""
    routing_weights_T1 = topk_weights_TK.sum(1, keepdims=True, where=topk_ids_TK == 0)
    x_TD = jnp.where((topk_ids_TK == 0).any(1, keepdims=True), x_TD, 0)
    return apply_expert_mlp(x_TD, routing_weights_T1, weights, lambda x, weight: x @ weight[0].astype(x.dtype))


def apply_grouped_experts(
    x_TD: jax.Array, topk_weights_TK: jax.Array, topk_ids_TK: jax.Array, weights: tuple[jax.Array, ...]
) -> jax.Array:
    """Implements `moe.kernels.apply_grouped_experts` with batched matmuls on `x_TD` grouped by `topk_ids_TK`."""
    num_experts = len(weights[0])
    # Narrower weights are converted at each use, so that the backward pass saves no wider copy.
    if any(weight.dtype.itemsize > x_TD.dtype.itemsize for weight in weights):
        weights = tuple(weight.astype(x_TD.dtype) for weight in weights)
    if num_experts == 1:
        return _apply_single_expert(x_TD, topk_weights_TK, topk_ids_TK, weights)
    tile_rows = _choose_tile_rows(topk_ids_TK.size, num_experts)
    permutation = permute_tokens(topk_ids_TK, num_experts, tile_rows)

    @jax.checkpoint  # the backward pass recomputes the weight copies instead of saving them
    def multiply_tiles(x_RI: jax.Array, weight_EIO: jax.Array) -> jax.Array:
        weight_EIO = weight_EIO.astype(jnp.float32)  # so that the gradients of an expert's tiles are summed in float32
        # With `indices_are_sorted`, XLA takes minutes and gigabytes to compile the gradient for many experts.
        tile_weights = weight_EIO.at[permutation.tile_experts].get(mode="fill", fill_value=0).astype(x_RI.dtype)
        return (x_RI.reshape(-1, tile_rows, x_RI.shape[1]) @ tile_weights).reshape(len(x_RI), -1)

    return apply_permuted_experts(x_TD, topk_weights_TK, weights, permutation, multiply_tiles)
