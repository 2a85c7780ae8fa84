"""The host's SIMD parameters, and the LLVM IR emitters that `vector_ops` and `microkernels` share.

Stored values are float32, bfloat16 or int8, and `itemsize` identifies which. If `HAS_BF16_PAIRS`, one float32 lane can
hold a pair: two bfloat16 values that are adjacent along a matmul's contraction axis. `pair_stride` is the distance in
bytes from the first to the second value in memory, or 0 for unpaired values.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils

from moe.kernels.cpu.disk_cache import TARGET_CPU

_CPU_FEATURES = set(TARGET_CPU.features.split(","))


def _get_register_file_shape() -> tuple[int, int]:
    """Returns the number of float32 lanes in a vector register, and the number of vector registers."""
    if "+avx512f" in _CPU_FEATURES:
        return 16, 32
    if "+avx" in _CPU_FEATURES:
        return 8, 16
    if binding.get_process_triple().startswith("x86"):
        return 4, 16
    return 4, 32


LANES, _REGISTER_COUNT = _get_register_file_shape()
# An output tile stays in registers, which leaves enough for one row of B and one value of A.
TILE_ROWS = 6
TILE_VECTORS = _REGISTER_COUNT // 8
TILE_COLUMNS = TILE_VECTORS * LANES
# The output tile of the dot-product microkernel.
DOT_ROWS = 3 * _REGISTER_COUNT // 16
DOT_COLUMNS = 4
BAND_ROWS = 8  # rows of an unpacked B that are read concurrently
CACHE_LINE_BYTES = 64
_IS_AMD = "+sse4a" in _CPU_FEATURES
# AMD cores multiply a bfloat16 pair as fast as one float32. Intel cores are not known to gain.
HAS_BF16_PAIRS = _IS_AMD and {"+avx512f", "+avx512bf16"} <= _CPU_FEATURES


class _BFloatType(ir.Type):
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


I32 = ir.IntType(32)
I64 = ir.IntType(64)
BFLOAT = _BFloatType()
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(I32, LANES)
_PAIR_VECTOR = ir.VectorType(BFLOAT, 2 * LANES)


class StorageFormat(NamedTuple):
    """The width of stored values in bytes, and whether they are loaded as bfloat16 pairs."""

    itemsize: int
    paired: bool


_PAIRING_MODES = (False, True) if HAS_BF16_PAIRS else (False,)
STORAGE_FORMATS = [
    StorageFormat(4, False),
    *(StorageFormat(itemsize, paired) for itemsize in (2, 1) for paired in _PAIRING_MODES),
]


def _iter_switch_cases[T](builder: ir.IRBuilder, key: ir.Value, cases: Mapping[int, T]) -> Iterator[T]:
    """Emits a switch on `key` and yields each value of `cases`. Code emitted during a yield is that case's body."""
    end_block = builder.append_basic_block()
    switch = builder.switch(key, end_block)
    for case_key, case in cases.items():
        case_block = builder.append_basic_block()
        switch.add_case(I64(case_key), case_block)
        builder.position_at_end(case_block)
        yield case
        builder.branch(end_block)
    builder.position_at_end(end_block)


def iter_count_cases(builder: ir.IRBuilder, count: ir.Value, max_count: int) -> Iterator[int]:
    """Emits a switch on `count`, and yields each value from 1 to `max_count` while its body is emitted."""
    return _iter_switch_cases(builder, count, {value: value for value in range(1, max_count + 1)})


def iter_format_cases(
    builder: ir.IRBuilder, itemsize: ir.Value, pair_stride: ir.Value, formats: Sequence[StorageFormat]
) -> Iterator[StorageFormat]:
    """Emits a switch on `itemsize` and `pair_stride`, and yields each of `formats` while its body is emitted."""
    key = builder.select(builder.icmp_signed("!=", pair_stride, I64(0)), builder.neg(itemsize), itemsize)
    cases = {-storage.itemsize if storage.paired else storage.itemsize: storage for storage in formats}
    return _iter_switch_cases(builder, key, cases)


def emit_offset(builder: ir.IRBuilder, start: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
    """Emits `start + index * stride`."""
    factors = [I64(factor) if isinstance(factor, int) else factor for factor in (index, stride)]
    return builder.add(start, builder.mul(*factors))


def emit_guarded_indices(builder: ir.IRBuilder, size: int, valid_count: ir.Value) -> list[ir.Value]:
    """Emits the indices `range(size)`, with 0 substituted for those from `valid_count` on."""
    return [builder.select(builder.icmp_signed("<", I64(i), valid_count), I64(i), I64(0)) for i in range(size)]


def emit_vector_pointer(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Emits a pointer to the vector that starts at `pointer[offset]`."""
    return builder.bitcast(builder.gep(pointer, [offset]), FLOAT_VECTOR.as_pointer())


def emit_vector_load(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Emits an unaligned load of `LANES` floats from `pointer[offset]`."""
    return builder.load(emit_vector_pointer(builder, pointer, offset), align=4)


def emit_vector_store(builder: ir.IRBuilder, vector: ir.Value, pointer: ir.Value, offset: ir.Value) -> None:
    """Emits an unaligned store of `vector` to `pointer[offset]`."""
    builder.store(vector, emit_vector_pointer(builder, pointer, offset), align=4)


def emit_broadcast(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Emits a vector with `pointer[offset]` in every lane."""
    vector = builder.insert_element(FLOAT_VECTOR(None), builder.load(builder.gep(pointer, [offset])), I32(0))
    return builder.shuffle_vector(vector, vector, INT_VECTOR(None))


def _make_constant_vector(value: int) -> ir.Constant:
    return INT_VECTOR([value] * LANES)


def _emit_integer_load(builder: ir.IRBuilder, address: ir.Value, itemsize: int) -> ir.Value:
    vector_type = ir.VectorType(ir.IntType(8 * itemsize), LANES)
    return builder.load(builder.inttoptr(address, vector_type.as_pointer()), align=1)


def _emit_integer_to_float_bits(builder: ir.IRBuilder, integers: ir.Value) -> ir.Value:
    return builder.bitcast(builder.sitofp(integers, FLOAT_VECTOR), INT_VECTOR)


def _emit_float32_bits(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """Emits the float32 bit patterns of `stored`, an integer vector of int8 values or of bfloat16 or float32 bits."""
    if stored.type.element.width == 8:
        return _emit_integer_to_float_bits(builder, stored)
    if stored.type.element.width == 32:
        return stored
    return builder.shl(builder.zext(stored, INT_VECTOR), _make_constant_vector(16))


def _emit_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Emits bfloat16 pairs of `first` and `second`. The result is exact, because bfloat16 represents every int8."""
    low_halves = builder.lshr(_emit_float32_bits(builder, first), _make_constant_vector(16))
    return builder.or_(low_halves, _emit_float32_bits(builder, second))


def _emit_adjacent_pair_load(builder: ir.IRBuilder, address: ir.Value, itemsize: int) -> ir.Value:
    """Emits a load of `LANES` bfloat16 pairs from adjacent values of `itemsize` bytes at `address`."""
    bits = _emit_integer_load(builder, address, 2 * itemsize)
    if itemsize != 1:
        return bits
    byte_pairs = builder.sext(bits, INT_VECTOR)
    first = builder.ashr(builder.shl(byte_pairs, _make_constant_vector(24)), _make_constant_vector(24))
    second = builder.ashr(byte_pairs, _make_constant_vector(8))
    first_bits = _emit_integer_to_float_bits(builder, first)
    second_bits = _emit_integer_to_float_bits(builder, second)
    return _emit_pairs(builder, first_bits, second_bits)


def emit_converting_load(
    builder: ir.IRBuilder, address: ir.Value, storage: StorageFormat, pair_stride: ir.Value | None = None
) -> ir.Value:
    """Emits a load of `LANES` floats or pairs from `address`. Without `pair_stride`, a pair's values are adjacent."""
    if not storage.paired:
        bits = _emit_float32_bits(builder, _emit_integer_load(builder, address, storage.itemsize))
    elif pair_stride is None:
        bits = _emit_adjacent_pair_load(builder, address, storage.itemsize)
    else:
        second_address = builder.add(address, pair_stride)
        first = _emit_integer_load(builder, address, storage.itemsize)
        second = _emit_integer_load(builder, second_address, storage.itemsize)
        bits = _emit_pairs(builder, first, second)
    return builder.bitcast(bits, FLOAT_VECTOR)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, prefer_l1: bool = False) -> None:
    """Emits a prefetch of `address` into L2, or into L1 on AMD cores if `prefer_l1`.

    A prefetch never faults, so `address` may be past the end of a buffer.
    """
    locality = 3 if prefer_l1 and _IS_AMD else 2
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), I32(0), I32(locality), I32(1)])


def emit_multiply_add(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, accumulator: ir.Value, paired: bool = False
) -> ir.Value:
    """Emits `left * right + accumulator`. If `paired`, each lane adds the dot product of two bfloat16 pairs."""
    if paired:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        operands = [accumulator, builder.bitcast(left, _PAIR_VECTOR), builder.bitcast(right, _PAIR_VECTOR)]
    else:
        name = f"llvm.fmuladd.v{LANES}f32"
        operands = [left, right, accumulator]
    function_type = ir.FunctionType(FLOAT_VECTOR, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)
