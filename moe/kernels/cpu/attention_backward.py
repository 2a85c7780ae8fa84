"""The backward kernel of causal attention on a CPU. `attention_forward` defines the sizes and the terms."""

import numpy as np

from moe.kernels.cpu.attention_forward import (
    KEYS,
    QUERIES,
    START_POSITIONS,
    count_hidden_keys,
    get_key_end,
    mask_scores,
    read_attention_sizes,
)
from moe.kernels.cpu.buffers import copy_rows, fill_zeros
from moe.kernels.cpu.ffi import Kernel
from moe.kernels.cpu.matmul import multiply_block
from moe.kernels.cpu.native import FloatPtr, Int64Ptr, add_offset, compile_native_function, to_float_ptr, to_int32_ptr
from moe.kernels.cpu.packing import pack_panels
from moe.kernels.cpu.scalar_math import ONE, ZERO, compute_exp
from moe.kernels.cpu.simd import TILE_COLUMNS

# Indices into `inputs`, after those of `attention_forward`.
_D_OUTPUT = 6
_OUTPUT = 7
_SOFTMAX_STATISTICS = 8

# Indices into `outputs`. The gradient of the values follows that of the keys.
_D_QUERIES = 0
_D_KEYS = 1
_SCRATCH = 3


@compile_native_function
def _backpropagate_softmax(
    scores: FloatPtr, gradients: FloatPtr, visible_count: int, key_count: int,
    scale: np.float32, statistics: FloatPtr, mean_gradient: np.float32,
) -> None:  # fmt: skip
    """Converts a row of `scores` to probabilities, and their `gradients` to gradients of the scores, in place.

    Entries from `visible_count` to `key_count` become zero. `statistics` holds the row's maximum score and sum of
    numerators from the forward pass. `mean_gradient` is the probability-weighted mean of `gradients` over all keys.
    """
    visible_count = max(0, min(visible_count, key_count))
    padded_count = (visible_count + 15) & -16
    max_score = statistics[0]
    inverse_total = ONE / statistics[1]
    for j in range(padded_count):
        probability = compute_exp((scores[j] - max_score) * scale) * inverse_total
        if j < visible_count:
            d_score = scale * probability * (gradients[j] - mean_gradient)
        else:
            probability = ZERO
            d_score = ZERO
        scores[j] = probability
        gradients[j] = d_score
    for j in range(padded_count, key_count):
        scores[j] = ZERO
        gradients[j] = ZERO


@compile_native_function
def _accumulate_block_gradients(
    inputs: Int64Ptr, outputs: Int64Ptr, scratch: FloatPtr, task: int, first_query: int, first_key: int, key_count: int
) -> None:
    """Accumulates the gradients for the queries from `first_query` on and the block of keys that is in `scratch`."""
    sizes = read_attention_sizes(inputs)
    head_dim = sizes.head_dim
    score_stride = sizes.score_stride
    sequence, kv_head = divmod(task, sizes.num_kv_heads)
    group_size = sizes.num_heads // sizes.num_kv_heads
    padded_dim = (head_dim + 15) & -16
    token_count = min(sizes.queries_per_task, sizes.query_length - first_query)
    query_position = to_int32_ptr(inputs[START_POSITIONS])[sequence] + first_query
    block_floats = sizes.block_size * padded_dim
    row_count = token_count * group_size
    key_count = max(1, min(key_count, query_position + token_count - first_key))
    first_token = sequence * sizes.query_length + first_query
    is_first_block = first_key == 0
    # Keys are packed in panels of `TILE_COLUMNS`, so only whole panels can be skipped.
    skipped_count = count_hidden_keys(inputs, sequence, query_position, first_key, key_count - 1) & -TILE_COLUMNS
    first_key += skipped_count
    key_count -= skipped_count

    packed_keys = add_offset(scratch, skipped_count * head_dim)
    packed_values = add_offset(packed_keys, block_floats)
    keys = add_offset(scratch, 2 * block_floats + skipped_count * padded_dim)
    d_keys = add_offset(keys, block_floats)
    d_values = add_offset(keys, 2 * block_floats)
    queries = add_offset(scratch, 5 * block_floats)
    d_output = add_offset(scratch, 5 * block_floats + row_count * padded_dim)
    d_queries = add_offset(scratch, 5 * block_floats + 2 * row_count * padded_dim)
    scores = add_offset(d_queries, row_count * padded_dim)
    d_scores = add_offset(d_queries, row_count * (padded_dim + score_stride))

    first_offset = (first_token * sizes.num_heads + kv_head * group_size) * head_dim
    token_stride = sizes.num_heads * head_dim
    panel_stride = TILE_COLUMNS * head_dim
    group_stride = group_size * padded_dim
    for j in range(group_size):
        for destination, address in ((queries, inputs[QUERIES]), (d_output, inputs[_D_OUTPUT])):
            source = add_offset(to_float_ptr(address), first_offset + j * head_dim)
            head_rows = add_offset(destination, j * padded_dim)
            copy_rows(head_rows, group_stride, source, token_stride, token_count, head_dim)

    # Nothing needs prefetching, so each `multiply_block` gets the header's address and a prefetch step of 0.
    multiply_block(
        scores, score_stride, False, queries, padded_dim, 1, packed_keys, TILE_COLUMNS, panel_stride, 0,
        row_count, key_count, head_dim, inputs[0], 0,
    )  # fmt: skip
    mask_scores(inputs, scores, sequence, row_count, group_size, query_position, first_key, key_count)
    multiply_block(
        d_scores, score_stride, False, d_output, padded_dim, 1, packed_values, TILE_COLUMNS, panel_stride, 0,
        row_count, key_count, head_dim, inputs[0], 0,
    )  # fmt: skip
    for i in range(token_count):
        for j in range(group_size):
            row = i * group_size + j
            mean_gradient = ZERO
            output = add_offset(to_float_ptr(inputs[_OUTPUT]), first_offset + i * token_stride + j * head_dim)
            for column in range(head_dim):
                mean_gradient += add_offset(d_output, row * padded_dim)[column] * output[column]
            row_index = (first_token + i) * sizes.num_heads + kv_head * group_size + j
            statistics = add_offset(to_float_ptr(inputs[_SOFTMAX_STATISTICS]), 2 * row_index)
            visible_count = query_position + i + 1 - first_key
            _backpropagate_softmax(
                add_offset(scores, row * score_stride), add_offset(d_scores, row * score_stride),
                visible_count, key_count, head_dim**-0.5, statistics, mean_gradient,
            )  # fmt: skip
    for gradient, left, right in ((d_values, scores, d_output), (d_keys, d_scores, queries)):
        multiply_block(
            gradient, padded_dim, True, left, 1, score_stride, right, padded_dim, TILE_COLUMNS, 0,
            key_count, head_dim, row_count, inputs[0], 0,
        )  # fmt: skip

    # After the first block of keys, the query gradients accumulate onto the stored ones.
    stored_d_queries = add_offset(to_float_ptr(outputs[_D_QUERIES]), first_offset)
    loaded_heads = 0 if is_first_block else group_size
    for j in range(loaded_heads):
        stored_rows = add_offset(stored_d_queries, j * head_dim)
        copy_rows(add_offset(d_queries, j * padded_dim), group_stride, stored_rows, token_stride, token_count, head_dim)
    multiply_block(
        d_queries, padded_dim, not is_first_block, d_scores, score_stride, 1, keys, padded_dim, TILE_COLUMNS, 0,
        row_count, head_dim, key_count, inputs[0], 0,
    )  # fmt: skip
    for j in range(group_size):
        stored_rows = add_offset(stored_d_queries, j * head_dim)
        copy_rows(stored_rows, token_stride, add_offset(d_queries, j * padded_dim), group_stride, token_count, head_dim)


@Kernel
def run_attention_backward(inputs: Int64Ptr, outputs: Int64Ptr, stage: int, task: int, worker: int) -> int:
    """Computes the gradients for the sequence and key-value head that `task` indexes.

    Each block of keys and values is packed once, and stays in cache with its gradients while the loop visits the
    queries that attend to it.
    """
    sizes = read_attention_sizes(inputs)
    head_dim = sizes.head_dim
    stride = sizes.position_stride
    sequence, kv_head = divmod(task, sizes.num_kv_heads)
    padded_dim = (head_dim + 15) & -16
    scratch = add_offset(to_float_ptr(outputs[_SCRATCH]), worker * sizes.scratch_floats)
    block_floats = sizes.block_size * padded_dim
    group_width = sizes.num_heads // sizes.num_kv_heads * head_dim
    start_position = to_int32_ptr(inputs[START_POSITIONS])[sequence]
    for first_key in range(0, sizes.key_length, sizes.block_size):
        key_count = min(sizes.block_size, sizes.key_length - first_key)
        byte_offset = 4 * ((sequence * sizes.key_length + first_key) * stride + kv_head * head_dim)
        for i in range(2):  # keys, then values
            packed = add_offset(scratch, i * block_floats)
            pack_panels(packed, inputs[KEYS + i] + byte_offset, 4 * stride, 4, 0, True, head_dim, key_count, 0)
            fill_zeros(add_offset(scratch, (3 + i) * block_floats), key_count * padded_dim)
        keys = to_float_ptr(inputs[KEYS] + byte_offset)
        copy_rows(add_offset(scratch, 2 * block_floats), padded_dim, keys, stride, key_count, head_dim)
        block_end = 0
        for key in range(first_key, first_key + key_count):
            block_end = max(block_end, get_key_end(inputs, sequence, sizes.key_length, key))
        first_query = max(0, first_key - start_position) if first_key else 0
        while first_query < min(sizes.query_length, block_end - start_position):
            _accumulate_block_gradients(inputs, outputs, scratch, task, first_query, first_key, key_count)
            first_query += sizes.queries_per_task
        if first_key == 0:  # later blocks accumulate onto the gradients of the queries that this block skipped
            for query in range(first_query, sizes.query_length):
                offset = ((sequence * sizes.query_length + query) * sizes.num_kv_heads + kv_head) * group_width
                fill_zeros(add_offset(to_float_ptr(outputs[_D_QUERIES]), offset), group_width)
        for i in range(2):
            destination = to_float_ptr(outputs[_D_KEYS + i] + byte_offset)
            copy_rows(destination, stride, add_offset(scratch, (3 + i) * block_floats), padded_dim, key_count, head_dim)
    return 0
