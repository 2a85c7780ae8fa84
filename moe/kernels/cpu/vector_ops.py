"""Intrinsics for the vector operations that LLVM's auto-vectorizer does not generate. `simd` defines the terms."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moe.kernels.cpu import simd
from moe.kernels.cpu.native import define_intrinsic
from moe.kernels.cpu.simd import I32, I64, LANES, STORAGE_FORMATS, TILE_VECTORS


@define_intrinsic(types.void)
def prefetch_line(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Prefetches the cache line at `address` for an imminent read."""
    simd.emit_prefetch(builder, address, prefer_l1=True)


@define_intrinsic(types.void)
def pack_row(
    builder: ir.IRBuilder, destination: ir.Value, panel_stride: ir.Value,
    source_address: ir.Value, vector_count: ir.Value, itemsize: ir.Value, pair_stride: ir.Value,
) -> None:  # fmt: skip
    """Copies `vector_count` vectors into rows of `TILE_COLUMNS` floats that are `panel_stride` floats apart."""
    for storage in simd.iter_format_cases(builder, itemsize, pair_stride, STORAGE_FORMATS):
        with cgutils.for_range(builder, vector_count) as loop:
            address = simd.emit_offset(builder, source_address, loop.index, LANES * storage.itemsize)
            vector = simd.emit_converting_load(builder, address, storage, pair_stride)
            panel_index = builder.udiv(loop.index, I64(TILE_VECTORS))
            index_in_panel = builder.urem(loop.index, I64(TILE_VECTORS))
            offset = simd.emit_offset(builder, builder.mul(panel_index, panel_stride), index_in_panel, LANES)
            simd.emit_vector_store(builder, vector, destination, offset)


@define_intrinsic(types.void)
def round_vector_to_bfloat16(builder: ir.IRBuilder, destination: ir.Value, source: ir.Value) -> None:
    """Rounds `LANES` floats to bfloat16, filling `LANES / 2` floats of `destination`. Requires `HAS_BF16_PAIRS`."""
    if simd.HAS_BF16_PAIRS:
        vector_type = ir.VectorType(simd.BFLOAT, LANES)
        rounded = builder.fptrunc(simd.emit_vector_load(builder, source, I64(0)), vector_type)
        builder.store(rounded, builder.bitcast(destination, vector_type.as_pointer()), align=4)


@define_intrinsic(types.void)
def copy_vector(builder: ir.IRBuilder, destination: ir.Value, source: ir.Value) -> None:
    """Copies `LANES` floats from `source` to `destination`."""
    simd.emit_vector_store(builder, simd.emit_vector_load(builder, source, I64(0)), destination, I64(0))


@define_intrinsic(types.void)
def copy_vector_nontemporal(builder: ir.IRBuilder, destination: ir.Value, source: ir.Value) -> None:
    """Copies `LANES` floats to an aligned `destination`, bypassing the cache and without reading the old contents."""
    vector = simd.emit_vector_load(builder, source, I64(0))
    store = builder.store(vector, simd.emit_vector_pointer(builder, destination, I64(0)), align=4 * LANES)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@define_intrinsic(types.void)
def rotate_vector(
    builder: ir.IRBuilder, destination: ir.Value, source: ir.Value, y_offset: ir.Value, cos: ir.Value, sin: ir.Value
) -> None:
    """Rotates `LANES` 2-D points by their angles. Each y coordinate is `y_offset` floats after its x coordinate."""
    x_offset = I64(0)
    x = simd.emit_vector_load(builder, source, x_offset)
    y = simd.emit_vector_load(builder, source, y_offset)
    cosines = simd.emit_vector_load(builder, cos, I64(0))
    sines = simd.emit_vector_load(builder, sin, I64(0))
    for offset, cos_operand, sin_operand in ((x_offset, x, builder.fneg(y)), (y_offset, y, x)):
        rotated = simd.emit_multiply_add(builder, sin_operand, sines, builder.fmul(cos_operand, cosines))
        simd.emit_vector_store(builder, rotated, destination, offset)


@define_intrinsic(types.void)
def transpose_square(
    builder: ir.IRBuilder, destination: ir.Value, destination_stride: ir.Value,
    source_address: ir.Value, row_bytes: ir.Value, itemsize: ir.Value, pair_stride: ir.Value, row_count: ir.Value,
) -> None:  # fmt: skip
    """Transposes `LANES` × `LANES` values or pairs into rows that are `destination_stride` floats apart.

    If `row_count` is less than `LANES`, the first source row is substituted for the missing rows.
    """
    row_variables = [cgutils.alloca_once(builder, simd.FLOAT_VECTOR) for _ in range(LANES)]
    for storage in simd.iter_format_cases(builder, itemsize, pair_stride, STORAGE_FORMATS):
        row_indices = simd.emit_guarded_indices(builder, LANES, row_count)
        for variable, row_index in zip(row_variables, row_indices, strict=True):
            address = simd.emit_offset(builder, source_address, row_bytes, row_index)
            builder.store(simd.emit_converting_load(builder, address, storage), variable)
    rows = [builder.load(variable) for variable in row_variables]
    half = LANES // 2
    interleave_masks = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles make a transpose
        rows = [
            builder.shuffle_vector(rows[i], rows[i + half], simd.INT_VECTOR(mask))
            for i in range(half)
            for mask in interleave_masks
        ]
    for i, row in enumerate(rows):
        simd.emit_vector_store(builder, row, destination, builder.mul(destination_stride, I64(i)))
