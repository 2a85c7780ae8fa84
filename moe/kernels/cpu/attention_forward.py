"""The forward kernel of causal attention on a CPU. `attention` describes the algorithm and the layouts.

A row is one query head of one token. A group is the set of query heads that share a key-value head.
"""

from typing import NamedTuple

import numpy as np

from moe.kernels.cpu.buffers import copy_rows, fill_zeros
from moe.kernels.cpu.ffi import HEADER_SIZES, Kernel
from moe.kernels.cpu.matmul import (
    ADD,
    PADDED,
    TRANSPOSED,
    WORKSPACE_FLOATS,
    WRITE,
    multiply_by_dot_products,
    multiply_matrices,
)
from moe.kernels.cpu.native import (
    FloatPtr,
    Int32Ptr,
    Int64Ptr,
    add_offset,
    compile_inline,
    compile_native_function,
    to_float_ptr,
    to_int32_ptr,
)
from moe.kernels.cpu.packing import round_rows_to_pairs
from moe.kernels.cpu.scalar_math import ONE, ZERO, compute_exp, to_sort_key

KEYS_PER_STEP = 512
_MASKED_SCORE = np.float32(-1e30)

# Indices into `inputs`. The backward kernel shares the first five.
QUERIES = 1
KEYS = 2
VALUES = 3
_KEY_ENDS = 4
START_POSITIONS = 5
_SEQUENCE_IDS = 6
_BLOCK_TABLES = 7

# Indices into `outputs`.
_OUTPUT = 0
_SCRATCH = 1
_SOFTMAX_STATISTICS = 2


class AttentionSizes(NamedTuple):
    """The sizes in the header of a call to an attention kernel."""

    query_length: int
    key_length: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    score_stride: int  # between rows of scores
    position_stride: int  # between positions of one head, in the keys and values
    head_stride: int  # between heads, in the keys and values
    itemsize: int  # of the keys and values
    flags: int  # PAIRED or 0
    queries_per_task: int
    scratch_floats: int  # per worker
    block_size: int = 1  # key positions that are contiguous in memory (forward) or packed together (backward)
    batch_size: int = 0
    has_mask: int = 1  # 0 for a paged KV cache
    use_dot_products: int = 0  # for a few queries, the keys are read in place


@compile_inline
def read_attention_sizes(inputs: Int64Ptr) -> AttentionSizes:
    fields = add_offset(to_int32_ptr(inputs[0]), HEADER_SIZES)
    return AttentionSizes(
        fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7],
        fields[8], fields[9], fields[10], fields[11], fields[12], fields[13], fields[14], fields[15],
    )  # fmt: skip


@compile_native_function
def _update_online_softmax(
    row: FloatPtr, visible_count: int, key_count: int, scale: np.float32, statistics: FloatPtr
) -> np.float32:
    """Replaces the scores `row[:visible_count]` with softmax numerators, and the rest up to `key_count` with zeros.

    Both counts are rounded up to a multiple of 16. `statistics` holds the running maximum score and the running sum of
    numerators, and is updated.

    Returns:
        The factor by which the numerators of earlier keys must be rescaled.
    """
    padded_count = (max(0, visible_count) + 15) & -16  # makes the summation order independent of later queries
    for j in range(max(0, visible_count), padded_count):
        row[j] = _MASKED_SCORE
    fill_zeros(add_offset(row, padded_count), ((key_count + 15) & -16) - padded_count)
    max_key = to_sort_key(statistics[0])
    for j in range(padded_count):
        max_key = np.int32(max(max_key, to_sort_key(row[j])))
    max_score = np.int32(to_sort_key(np.int32(max_key).view(np.float32))).view(np.float32)
    total = ZERO
    correction = compute_exp((statistics[0] - max_score) * scale)
    for j in range(padded_count):
        row[j] = compute_exp((row[j] - max_score) * scale)
        total += row[j]
    running_total = statistics[1] * correction + total
    statistics[0] = max_score
    statistics[1] = running_total
    return correction


@compile_inline
def get_key_end(inputs: Int64Ptr, sequence: int, key_length: int, key: int) -> int:
    """Returns the position of the first query after `key` that does not attend to it. A query attends to itself."""
    return max(key + 1, to_int32_ptr(inputs[_KEY_ENDS])[sequence * key_length + key])


@compile_native_function
def count_hidden_keys(inputs: Int64Ptr, sequence: int, query_position: int, first_key: int, key_count: int) -> int:
    """Returns how many consecutive keys from `first_key` on, at most `key_count`, end by `query_position`."""
    key_length = read_attention_sizes(inputs).key_length
    for j in range(key_count):
        if get_key_end(inputs, sequence, key_length, first_key + j) > query_position:
            return j
    return key_count


@compile_native_function
def mask_scores(
    inputs: Int64Ptr, scores: FloatPtr, sequence: int, row_count: int, group_size: int,
    query_position: int, first_key: int, key_count: int,
) -> None:  # fmt: skip
    """Masks the `scores` of `key_count` keys from `first_key` on, for the queries from each key's end on.

    Row `i` of `scores` belongs to the query at position `query_position + i // group_size`.
    """
    sizes = read_attention_sizes(inputs)
    for j in range(key_count):
        key_end = get_key_end(inputs, sequence, sizes.key_length, first_key + j)
        for i in range(max(0, key_end - query_position) * group_size, row_count):
            scores[i * sizes.score_stride + j] = _MASKED_SCORE


@compile_native_function
def _scale_values(destination: FloatPtr, source: FloatPtr, count: int, factor: np.float32) -> None:
    for j in range(count):
        destination[j] = source[j] * factor


@compile_inline
def _compute_kv_byte_offset(sizes: AttentionSizes, block_table: Int32Ptr, kv_head: int, position: int) -> int:
    """Returns the byte offset of the key or value of `kv_head` at `position`, in the sequence of `block_table`."""
    block_id = np.int64(block_table[position // sizes.block_size])
    block_offset = block_id * sizes.block_size * sizes.num_kv_heads * sizes.head_dim
    offset = block_offset + kv_head * sizes.head_stride + position % sizes.block_size * sizes.position_stride
    return offset * sizes.itemsize  # type: ignore[return-value]


@compile_native_function
def _attend_to_keys(
    inputs: Int64Ptr, outputs: Int64Ptr, worker: int, kv_head: int, first_token: int, token_count: int
) -> None:
    """Computes attention for the group of `kv_head`, for `token_count` consecutive tokens of one sequence."""
    sizes = read_attention_sizes(inputs)
    head_dim = sizes.head_dim
    group_size = sizes.num_heads // sizes.num_kv_heads
    padded_dim = (head_dim + 15) & -16
    sequence = first_token // sizes.query_length
    row_count = token_count * group_size
    query_position = to_int32_ptr(inputs[START_POSITIONS])[sequence] + first_token % sizes.query_length
    table_offset = to_int32_ptr(inputs[_SEQUENCE_IDS])[sequence] * (sizes.key_length // sizes.block_size)
    block_table = add_offset(to_int32_ptr(inputs[_BLOCK_TABLES]), table_offset)
    workspace = add_offset(to_float_ptr(outputs[_SCRATCH]), worker * sizes.scratch_floats)
    scores = add_offset(workspace, WORKSPACE_FLOATS)
    queries = add_offset(scores, row_count * sizes.score_stride)
    accumulators = add_offset(queries, row_count * padded_dim)
    statistics = add_offset(queries, 2 * row_count * padded_dim)
    first_offset = (first_token * sizes.num_heads + kv_head * group_size) * head_dim

    for i in range(row_count):
        row_offset = first_offset + (i // group_size * sizes.num_heads + i % group_size) * head_dim
        query = add_offset(to_float_ptr(inputs[QUERIES]), row_offset)
        copy_rows(add_offset(queries, i * padded_dim), 0, query, 0, 1, head_dim)
        statistics[2 * i] = _MASKED_SCORE
        statistics[2 * i + 1] = ZERO
    paired_rows = row_count if sizes.flags and not sizes.use_dot_products else 0
    round_rows_to_pairs(queries, padded_dim, paired_rows, head_dim)

    # Pairs need an even number of keys.
    end_position = (query_position + token_count + 1) & -2 if sizes.flags else query_position + token_count
    end_key = max(1, min(sizes.key_length, end_position))
    start_key = count_hidden_keys(inputs, sequence, query_position, 0, end_key - 1 if sizes.has_mask else 0) & -16
    for first_key in range(start_key, end_key, KEYS_PER_STEP):
        key_count = min(KEYS_PER_STEP, end_key - first_key)
        for j in range(0, key_count, sizes.block_size):
            keys_address = inputs[KEYS] + _compute_kv_byte_offset(sizes, block_table, kv_head, first_key + j)
            block_length = min(sizes.block_size, key_count - j)
            if sizes.use_dot_products:
                multiply_by_dot_products(
                    add_offset(scores, j), sizes.score_stride, queries, padded_dim,
                    keys_address, sizes.itemsize, row_count, block_length, head_dim,
                )  # fmt: skip
                continue
            multiply_matrices(
                add_offset(scores, j), sizes.score_stride, WRITE, queries, padded_dim, 1,
                keys_address, sizes.position_stride, sizes.itemsize, sizes.flags | TRANSPOSED | PADDED,
                row_count, block_length, head_dim, workspace,
            )  # fmt: skip
        maskable_count = key_count if sizes.has_mask else 0
        mask_scores(inputs, scores, sequence, row_count, group_size, query_position, first_key, maskable_count)
        for i in range(row_count):
            row = add_offset(scores, i * sizes.score_stride)
            visible_count = min(key_count, query_position + i // group_size + 1 - first_key)
            row_statistics = add_offset(statistics, 2 * i)
            correction = _update_online_softmax(row, visible_count, key_count, head_dim**-0.5, row_statistics)
            round_rows_to_pairs(row, 0, 1 if sizes.flags else 0, key_count)
            accumulator = add_offset(accumulators, i * padded_dim)
            rescaled_count = head_dim if first_key > start_key and correction != 1 else 0
            _scale_values(accumulator, accumulator, rescaled_count, correction)
        for j in range(0, key_count, sizes.block_size):
            values_address = inputs[VALUES] + _compute_kv_byte_offset(sizes, block_table, kv_head, first_key + j)
            block_length = min(sizes.block_size, key_count - j)
            mode = ADD if first_key + j > start_key else WRITE
            numerators = add_offset(scores, j // 2 if sizes.flags else j)
            multiply_matrices(
                accumulators, padded_dim, mode, numerators, sizes.score_stride, 1,
                values_address, sizes.position_stride, sizes.itemsize, sizes.flags,
                row_count, head_dim, block_length, workspace,
            )  # fmt: skip

    for i in range(row_count):
        row_offset = first_offset + (i // group_size * sizes.num_heads + i % group_size) * head_dim
        output = add_offset(to_float_ptr(outputs[_OUTPUT]), row_offset)
        _scale_values(output, add_offset(accumulators, i * padded_dim), head_dim, ONE / statistics[2 * i + 1])
        row_index = (first_token + i // group_size) * sizes.num_heads + kv_head * group_size + i % group_size
        saved_statistics = add_offset(to_float_ptr(outputs[_SOFTMAX_STATISTICS]), 2 * row_index)
        max_score = statistics[2 * i]
        total = statistics[2 * i + 1]
        saved_statistics[0] = max_score
        saved_statistics[1] = total


@Kernel
def run_attention_forward(inputs: Int64Ptr, outputs: Int64Ptr, stage: int, task: int, worker: int) -> int:
    """Computes attention for the key-value head and the up to `queries_per_task` tokens that `task` indexes."""
    sizes = read_attention_sizes(inputs)
    if sizes.has_mask:
        chunk_count = (sizes.query_length + sizes.queries_per_task - 1) // sizes.queries_per_task
        sequence = task // chunk_count // sizes.num_kv_heads
        kv_head = task // chunk_count % sizes.num_kv_heads
        first_query = task % chunk_count * sizes.queries_per_task
        token_count = min(sizes.queries_per_task, sizes.query_length - first_query)
        _attend_to_keys(inputs, outputs, worker, kv_head, sequence * sizes.query_length + first_query, token_count)
        return 0

    # With a paged KV cache, each token is a batch entry. Consecutive tokens of one sequence are processed together.
    positions = to_int32_ptr(inputs[START_POSITIONS])
    sequence_ids = to_int32_ptr(inputs[_SEQUENCE_IDS])
    kv_head = task % sizes.num_kv_heads
    first_token = task // sizes.num_kv_heads * sizes.queries_per_task
    end_token = min(sizes.batch_size, first_token + sizes.queries_per_task)
    group_width = sizes.num_heads // sizes.num_kv_heads * sizes.head_dim
    for token in range(first_token, end_token):
        if sequence_ids[token] < 0:
            offset = token * sizes.num_heads * sizes.head_dim + kv_head * group_width
            fill_zeros(add_offset(to_float_ptr(outputs[_OUTPUT]), offset), group_width)
        elif (
            token + 1 < end_token
            and sequence_ids[token + 1] == sequence_ids[token]
            and positions[token + 1] == positions[token] + 1
        ):
            continue
        else:
            _attend_to_keys(inputs, outputs, worker, kv_head, first_token, token + 1 - first_token)
        first_token = token + 1
    return 0
