"""Converts matmul operands to the layouts that the microkernels read. `simd` defines pairs and `pair_stride`."""

import jax
import numpy as np

from moe.kernels.cpu.native import (
    FloatPtr,
    add_offset,
    compile_inline,
    compile_native_function,
    to_address,
    to_int32_ptr,
)
from moe.kernels.cpu.simd import CACHE_LINE_BYTES, HAS_BF16_PAIRS, LANES, TILE_COLUMNS
from moe.kernels.cpu.vector_ops import pack_row, prefetch_line, round_vector_to_bfloat16, transpose_square
from moe.kernels.packed_weights import OffloadedWeight


def can_use_pairs(a: jax.Array, b: jax.Array | OffloadedWeight, *depths: int) -> bool:
    """Returns whether matmuls of `a` and `b`, with contraction lengths `depths`, can use bfloat16 pairs."""
    has_narrow_operands = a.dtype.name == "bfloat16" and b.dtype.itemsize < 4
    return HAS_BF16_PAIRS and has_narrow_operands and all(depth % 2 == 0 for depth in depths)


@compile_inline
def _load_float32_bits(address: int, itemsize: int) -> int:
    """Returns the float32 bit pattern of the int8, bfloat16 or float32 value at `address`."""
    word = np.int32(to_int32_ptr(address & -4)[0] >> (address & 3) * 8 << 32 - 8 * itemsize)
    return np.float32(word >> 24).view(np.int32) if itemsize == 1 else word  # type: ignore[return-value]


@compile_native_function
def pack_panels(
    packed: FloatPtr, b_address: int, row_bytes: int, itemsize: int, pair_stride: int, transposed: bool,
    depth: int, width: int, prefetch_address: int,
) -> None:  # fmt: skip
    """Packs a `[depth, width]` block of B into panels of `[depth, TILE_COLUMNS]`, padded to full vectors.

    If `transposed`, it prefetches as many bytes as it reads from `prefetch_address` on, unless that is 0.
    """
    vector_width = (width + LANES - 1) & -LANES if transposed else width & -LANES
    vector_depth = depth // LANES * LANES if transposed else depth
    if transposed:
        k_bytes = itemsize + pair_stride
        j_bytes = row_bytes
        for j in range(0, vector_width, LANES):
            panel = add_offset(packed, (j & -TILE_COLUMNS) * depth + (j & TILE_COLUMNS - 1))
            for k in range(0, vector_depth, LANES):
                source = b_address + j * j_bytes + k * k_bytes
                square = add_offset(panel, k * TILE_COLUMNS)
                transpose_square(square, TILE_COLUMNS, source, row_bytes, itemsize, pair_stride, width - j)
                prefetch_bytes = LANES * LANES * k_bytes if prefetch_address else 0
                for line in range(0, prefetch_bytes, CACHE_LINE_BYTES):
                    prefetch_line(prefetch_address + (j * depth + k * LANES) * k_bytes + line)
    else:
        k_bytes = row_bytes + pair_stride
        j_bytes = itemsize
        for k in range(depth):
            row = add_offset(packed, k * TILE_COLUMNS)
            pack_row(row, depth * TILE_COLUMNS, b_address + k * k_bytes, width // LANES, itemsize, pair_stride)

    # A scalar loop packs the remaining rows and columns.
    first_column = 0 if vector_depth < depth else vector_width
    for j in range(first_column, (width + LANES - 1) // LANES * LANES):
        column = add_offset(packed, (j & -TILE_COLUMNS) * depth + (j & TILE_COLUMNS - 1))
        column_bits = to_int32_ptr(to_address(column))
        first_row = vector_depth if j < vector_width else 0
        for k in range(first_row, depth):
            bits = 0
            source = b_address + k * k_bytes + j * j_bytes
            if j < width:
                high_bits = _load_float32_bits(source + pair_stride, itemsize)
                low_bits = _load_float32_bits(source, itemsize) >> 16 & 0xFFFF if pair_stride else 0
                bits = high_bits | low_bits
            column_bits[k * TILE_COLUMNS] = bits


@compile_native_function
def round_rows_to_pairs(rows: FloatPtr, stride: int, row_count: int, width: int) -> None:
    """Rounds each of `row_count` rows to bfloat16 pairs in place. `width` is rounded up to full vectors."""
    for i in range(row_count):
        for j in range(0, width, LANES):
            round_vector_to_bfloat16(add_offset(rows, i * stride + j // 2), add_offset(rows, i * stride + j))
