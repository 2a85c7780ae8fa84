"""Causal attention on a CPU, tiled as in FlashAttention (Dao et al., 2022, arXiv:2205.14135).

Scores exist for a few queries at a time, and stay in cache. Queries are `[batch, time, heads, head_dim]`. Keys and
values are `[batch, length, kv_heads, head_dim]`, `[batch, kv_heads, length, head_dim]`, or the blocks of a paged KV
cache. The forward pass iterates over blocks of keys with an online softmax, for all query heads of one key-value head
at once. The backward pass recomputes the scores. The kernels take the mask as the key ends of `Segments`, with 0 for a
masked key, and skip the keys that end before a task's queries.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moe.kernels.cpu.attention_backward import run_attention_backward
from moe.kernels.cpu.attention_forward import KEYS_PER_STEP, AttentionSizes, run_attention_forward
from moe.kernels.cpu.buffers import compute_row_stride
from moe.kernels.cpu.ffi import MEMORY_BOUND_ROWS, choose_worker_count, make_f32_spec
from moe.kernels.cpu.matmul import PAIRED, WORKSPACE_FLOATS
from moe.kernels.cpu.packing import can_use_pairs
from moe.kernels.cpu.simd import LANES

_MAX_DOT_PRODUCT_ROWS = 8
_ROWS_PER_TASK = 48
_LONG_CONTEXT_ROWS_PER_TASK = 192  # with many keys, packing them costs more than the scores that causal masking wastes
_BACKWARD_BLOCK_SIZE = 128
_MAX_KEY_END = np.iinfo(np.int32).max


def _call_forward_kernel(
    queries_BTNH: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_ends_BS: ArrayLike,
    start_B: jax.Array,
    heads_first: bool = False,
    paging: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 output, and the maximum score and the sum of softmax numerators of each query head.

    `paging` contains each batch entry's sequence id and the block tables, and disables `key_ends_BS`. Without
    `paging`, each sequence is one block.
    """
    batch_size, query_length, num_heads, head_dim = queries_BTNH.shape
    if heads_first:
        _, num_kv_heads, block_size, _ = keys.shape
        position_stride = head_dim
        head_stride = block_size * head_dim
    else:
        _, block_size, num_kv_heads, _ = keys.shape
        position_stride = num_kv_heads * head_dim
        head_stride = head_dim
    sequence_ids: jax.Array | np.ndarray
    block_tables: jax.Array | np.ndarray
    if paging is None:
        sequence_ids = np.arange(batch_size, dtype=np.int32)
        block_tables = sequence_ids[:, None]
        span_length = query_length  # the tokens that are divided into tasks together
    else:
        sequence_ids, block_tables = paging
        span_length = batch_size
    key_length = block_tables.shape[1] * block_size
    target_rows = _ROWS_PER_TASK if key_length < KEYS_PER_STEP else _LONG_CONTEXT_ROWS_PER_TASK
    queries_per_task = min(span_length, math.ceil(target_rows * num_kv_heads / num_heads))
    row_count = queries_per_task * num_heads // num_kv_heads
    score_stride = compute_row_stride(min(key_length, KEYS_PER_STEP))
    is_decoding = heads_first and paging is None and row_count <= _MAX_DOT_PRODUCT_ROWS
    sizes = AttentionSizes(
        query_length=query_length,
        key_length=key_length,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        score_stride=score_stride,
        position_stride=position_stride,
        head_stride=head_stride,
        itemsize=keys.dtype.itemsize,
        flags=PAIRED if can_use_pairs(queries_BTNH, keys, head_dim, block_size) else 0,
        queries_per_task=queries_per_task,
        scratch_floats=WORKSPACE_FLOATS + row_count * (score_stride + 2 * compute_row_stride(head_dim) + 16),
        block_size=block_size,
        batch_size=batch_size,
        has_mask=paging is None,
        use_dot_products=is_decoding and head_dim % LANES == 0,
    )
    memory_bound_size = MEMORY_BOUND_ROWS * batch_size * num_kv_heads * head_dim // 2
    worker_count = choose_worker_count(8 * key_length * max(queries_BTNH.size, memory_bound_size))
    span_count = batch_size * query_length // span_length
    output_BTNH, _, softmax_statistics = run_attention_forward(
        queries_BTNH.astype(jnp.float32), keys, values, key_ends_BS, start_B, sequence_ids, block_tables,
        outputs=[
            make_f32_spec(*queries_BTNH.shape),
            make_f32_spec(worker_count, sizes.scratch_floats),
            make_f32_spec(batch_size, query_length, num_heads, 2),
        ],
        task_counts=[span_count * num_kv_heads * math.ceil(span_length / queries_per_task)],
        worker_count=worker_count,
        sizes=sizes,
    )  # fmt: skip
    return output_BTNH, softmax_statistics


def _compute_forward(
    queries_BTNH: jax.Array, keys_BSGH: jax.Array, values_BSGH: jax.Array, key_ends_BS: jax.Array, start_B: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    output_BTNH, softmax_statistics = _call_forward_kernel(queries_BTNH, keys_BSGH, values_BSGH, key_ends_BS, start_B)
    return output_BTNH, (queries_BTNH, keys_BSGH, values_BSGH, key_ends_BS, start_B, output_BTNH, softmax_statistics)


@jax.custom_vjp
def _compute_differentiable_attention(*operands: jax.Array) -> jax.Array:
    output_BTNH, _ = _compute_forward(*operands)
    return output_BTNH


def _compute_gradients(residuals: tuple[jax.Array, ...], d_output_BTNH: jax.Array) -> tuple[jax.Array | None, ...]:
    queries_BTNH, keys_BSGH, values_BSGH, key_ends_BS, start_B, output_BTNH, softmax_statistics = residuals
    batch_size, query_length, num_heads, head_dim = queries_BTNH.shape
    _, key_length, num_kv_heads, _ = keys_BSGH.shape
    queries_per_task = math.ceil(_ROWS_PER_TASK * num_kv_heads / num_heads)
    block_size = min(_BACKWARD_BLOCK_SIZE, (key_length + 63) & -64)  # a multiple of every `TILE_COLUMNS`
    row_count = queries_per_task * num_heads // num_kv_heads
    score_stride = compute_row_stride(block_size)
    worker_count = choose_worker_count(8 * queries_BTNH.size * key_length)
    sizes = AttentionSizes(
        query_length=query_length,
        key_length=key_length,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        score_stride=score_stride,
        position_stride=num_kv_heads * head_dim,
        head_stride=head_dim,
        itemsize=4,
        flags=0,
        queries_per_task=queries_per_task,
        scratch_floats=(5 * block_size + 3 * row_count) * compute_row_stride(head_dim) + 2 * row_count * score_stride,
        block_size=block_size,
    )
    qkv = (queries_BTNH, keys_BSGH, values_BSGH)
    *d_qkv, _ = run_attention_backward(
        *(array.astype(jnp.float32) for array in qkv), key_ends_BS, start_B,
        d_output_BTNH, output_BTNH, softmax_statistics,
        outputs=[*(make_f32_spec(*array.shape) for array in qkv), make_f32_spec(worker_count, sizes.scratch_floats)],
        task_counts=[batch_size * num_kv_heads],
        worker_count=worker_count,
        sizes=sizes,
    )  # fmt: skip
    gradients = [gradient.astype(array.dtype) for gradient, array in zip(d_qkv, qkv, strict=True)]
    return *gradients, None, None


_compute_differentiable_attention.defvjp(_compute_forward, _compute_gradients)


def compute_causal_attention(
    queries_BTNH: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask_BS: jax.Array,
    start: jax.Array,
    key_ends_BS: jax.Array | None = None,
    *,
    heads_first: bool = False,
) -> jax.Array:
    """Implements `moe.kernels.compute_causal_attention` on a CPU. bfloat16 `keys` and `values` are read in place.

    If `heads_first`, `keys` and `values` are `[batch, kv_heads, length, head_dim]`, and the result has no gradient.
    """
    if not keys.dtype == values.dtype == jnp.bfloat16:
        keys = keys.astype(jnp.float32)
        values = values.astype(jnp.float32)
    key_ends_BS = jnp.where(mask_BS, _MAX_KEY_END if key_ends_BS is None else key_ends_BS, 0).astype(jnp.int32)
    start_B = jnp.broadcast_to(start.astype(jnp.int32), len(queries_BTNH))
    if heads_first:
        output_BTNH, _ = _call_forward_kernel(queries_BTNH, keys, values, key_ends_BS, start_B, heads_first=True)
    else:
        output_BTNH = _compute_differentiable_attention(queries_BTNH, keys, values, key_ends_BS, start_B)
    return output_BTNH.astype(queries_BTNH.dtype)


def compute_paged_attention(
    queries_TNH: jax.Array,
    sequence_ids_T: jax.Array,
    positions_T: jax.Array,
    keys_UGSH: jax.Array,
    values_UGSH: jax.Array,
    block_tables: jax.Array,
) -> jax.Array:
    """Implements `moe.kernels.compute_paged_attention` on a CPU.

    The block size of `keys_UGSH` must divide `KEYS_PER_STEP`.
    """
    block_size = keys_UGSH.shape[2]
    assert KEYS_PER_STEP % block_size == 0, f"the KV cache's block size {block_size} must divide {KEYS_PER_STEP}"
    unused_key_ends = np.zeros(1, np.int32)
    output, _ = _call_forward_kernel(
        queries_TNH[:, None],
        keys_UGSH,
        values_UGSH,
        unused_key_ends,
        positions_T,
        heads_first=True,
        paging=(sequence_ids_T, block_tables),
    )
    return output[:, 0].astype(queries_TNH.dtype)
