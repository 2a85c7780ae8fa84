"""The Muon update of matrices that fit in a core's cache: momentum, Newton-Schulz and the weight update in one task.

A matrix X is held as `[long, short]`, with `short` padded with zeros to full vectors. A Newton-Schulz step is
`X ← X·P`, where P is a polynomial of the Gram matrix `G = XᵀX`. The next Gram matrix is `P·G·P`, so an elongated X is
multiplied only by the product of all steps' polynomials. That amplifies rounding errors, and suits at most 5 steps.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from moe.kernels.cpu.buffers import compute_row_stride, fill_zeros
from moe.kernels.cpu.ffi import HEADER_SIZES, Kernel, choose_worker_count, make_f32_spec
from moe.kernels.cpu.matmul import multiply_block
from moe.kernels.cpu.native import (
    FloatPtr,
    Int64Ptr,
    add_offset,
    compile_inline,
    compile_native_function,
    to_address,
    to_float_ptr,
    to_int32_ptr,
)
from moe.kernels.cpu.simd import LANES, TILE_COLUMNS
from moe.kernels.cpu.vector_ops import transpose_square
from moe.kernels.muon import NEWTON_SCHULZ_COEFFICIENTS, NORM_EPSILON, UPDATE_RMS, MuonFactors

_MIN_FUSED_ASPECT_RATIO = 1.5  # below this, recomputing the Gram matrix takes fewer FLOPs than updating it
_STRIP_ROWS = 32  # of a symmetric product, whose strips start at the diagonal
_BUFFER_COUNT = 6

_compute_row_stride = compile_inline(compute_row_stride)


@compile_native_function
def _transpose_rows(
    destination: FloatPtr, destination_stride: int, source: FloatPtr, source_stride: int, row_count: int, width: int
) -> None:
    """Transposes `row_count` × `width` floats of `source`. Both counts are rounded up to full vectors."""
    for i in range(0, row_count, LANES):
        for j in range(0, width, LANES):
            address = to_address(add_offset(source, i * source_stride + j))
            square = add_offset(destination, j * destination_stride + i)
            transpose_square(square, destination_stride, address, 4 * source_stride, 4, 0, LANES)


@compile_native_function
def _multiply_rows(c: FloatPtr, a: FloatPtr, b: FloatPtr, stride: int, row_count: int, size: int) -> None:
    """Computes `c = a @ b` for a square `b`."""
    multiply_block(c, stride, False, a, stride, 1, b, stride, TILE_COLUMNS, 0, row_count, size, size, to_address(b), 0)


@compile_native_function
def _multiply_symmetric(c: FloatPtr, a: FloatPtr, b: FloatPtr, stride: int, size: int, depth: int) -> None:
    """Computes the symmetric `c = a.T @ b` from its upper triangle. `a` and `b` are `[depth, size]`."""
    for start in range(0, size, _STRIP_ROWS):
        row_count = min(_STRIP_ROWS, size - start)
        strip = add_offset(c, start * stride + start)
        multiply_block(
            strip, stride, False, add_offset(a, start), 1, stride, add_offset(b, start), stride, TILE_COLUMNS, 0,
            row_count, size - start, depth, to_address(b), 0,
        )  # fmt: skip
        lower = add_offset(strip, row_count * stride)
        _transpose_rows(lower, stride, add_offset(strip, row_count), stride, row_count, size - start - row_count)


@compile_native_function
def _evaluate_polynomial(result: FloatPtr, gram: FloatPtr, stride: int, size: int, coefficients: FloatPtr) -> None:
    """Computes `a·I + b·gram + c·gram²` for the three `coefficients`."""
    _multiply_symmetric(result, gram, gram, stride, size, size)
    linear = coefficients[1]
    quadratic = coefficients[2]
    for j in range(size * stride):
        result[j] = quadratic * result[j] + linear * gram[j]
    for i in range(size):
        result[i * stride + i] += coefficients[0]


@compile_native_function
def _orthogonalize_matrix(
    x: FloatPtr, next_x: FloatPtr, scratch: FloatPtr, stride: int, row_count: int, size: int,
    coefficients: FloatPtr, step_count: int,
) -> FloatPtr:  # fmt: skip
    """Runs the Newton-Schulz steps on `x`, `[row_count, size]`. Returns `x` or `next_x`, whichever has the result."""
    gram = scratch
    polynomial = add_offset(scratch, size * stride)
    product = add_offset(scratch, 2 * size * stride)
    temporary = add_offset(scratch, 3 * size * stride)
    fused_steps = step_count if row_count >= _MIN_FUSED_ASPECT_RATIO * size else 1
    for first_step in range(0, step_count, fused_steps):
        _multiply_symmetric(gram, x, x, stride, size, row_count)
        _evaluate_polynomial(product, gram, stride, size, add_offset(coefficients, 3 * first_step))
        previous_polynomial = product
        for step in range(first_step + 1, first_step + fused_steps):
            _multiply_symmetric(temporary, gram, previous_polynomial, stride, size, size)
            _multiply_symmetric(gram, previous_polynomial, temporary, stride, size, size)
            _evaluate_polynomial(polynomial, gram, stride, size, add_offset(coefficients, 3 * step))
            _multiply_rows(temporary, product, polynomial, stride, size, size)
            product, temporary = temporary, product
            previous_polynomial = polynomial
        _multiply_rows(next_x, x, product, stride, row_count, size)
        x, next_x = next_x, x
    return x


@compile_native_function
def _update_momentum(
    direction: FloatPtr, stride: int, mu: FloatPtr, gradient: FloatPtr, array_stride: int,
    row_count: int, column_count: int, factors: FloatPtr,
) -> None:  # fmt: skip
    """Updates `mu`, and writes the Nesterov momentum with a Frobenius norm of 1 to `direction`."""
    clip_scale = factors[2]
    momentum = factors[3]
    one_minus_momentum = factors[4]
    mu_scale = factors[5]
    gradient_scale = factors[6]
    for i in range(row_count):
        mu_row = add_offset(mu, i * array_stride)
        gradient_row = add_offset(gradient, i * array_stride)
        direction_row = add_offset(direction, i * stride)
        for j in range(column_count):
            clipped_gradient = gradient_row[j] * clip_scale
            mu_row[j] = momentum * mu_row[j] + one_minus_momentum * clipped_gradient
            direction_row[j] = mu_scale * mu_row[j] + gradient_scale * clipped_gradient
    squared_norm = np.float32(0)
    for j in range(row_count * stride):
        squared_norm += direction[j] * direction[j]
    scale = np.float32(1 / (math.sqrt(squared_norm) + NORM_EPSILON))
    for j in range(row_count * stride):
        direction[j] *= scale


@Kernel
def _run_muon(inputs: Int64Ptr, outputs: Int64Ptr, stage: int, task: int, worker: int) -> int:
    """Applies Muon to matrix `task`.

    Inputs: weight, mu, gradient, factors, coefficients. Outputs: weight and mu, which alias the inputs, and scratch.
    """
    sizes = add_offset(to_int32_ptr(inputs[0]), HEADER_SIZES)
    buffer_size = sizes[0]
    row_count = sizes[1]
    array_stride = sizes[2]
    step_count = sizes[3]
    expert_index, matrix_index = divmod(task, sizes[4])
    first_column = sizes[5 + matrix_index]
    column_count = sizes[6 + matrix_index] - first_column
    start = expert_index * row_count * array_stride + first_column
    weight = add_offset(to_float_ptr(outputs[0]), start)
    mu = add_offset(to_float_ptr(outputs[1]), start)
    gradient = add_offset(to_float_ptr(inputs[3]), start)
    factors = to_float_ptr(inputs[4])
    direction = add_offset(to_float_ptr(outputs[2]), worker * _BUFFER_COUNT * buffer_size)
    other = add_offset(direction, buffer_size)
    scratch = add_offset(other, buffer_size)

    long_size = max(row_count, column_count)
    short_size = (min(row_count, column_count) + LANES - 1) & -LANES
    direction_stride = _compute_row_stride(column_count)
    stride = _compute_row_stride(short_size)
    fill_zeros(direction, buffer_size)
    fill_zeros(scratch, 4 * short_size * stride)
    _update_momentum(direction, direction_stride, mu, gradient, array_stride, row_count, column_count, factors)
    coefficients = to_float_ptr(inputs[5])
    if row_count >= column_count:
        update = _orthogonalize_matrix(
            direction, other, scratch, stride, long_size, short_size, coefficients, step_count
        )
    else:
        _transpose_rows(other, stride, direction, direction_stride, row_count, column_count)
        transposed = _orthogonalize_matrix(
            other, direction, scratch, stride, long_size, short_size, coefficients, step_count
        )
        update = other if to_address(transposed) == to_address(direction) else direction
        _transpose_rows(update, direction_stride, transposed, stride, column_count, row_count)

    learning_rate = factors[0]
    weight_decay = factors[1]
    scale = np.float32(UPDATE_RMS * math.sqrt(long_size))
    for i in range(row_count):
        weight_row = add_offset(weight, i * array_stride)
        update_row = add_offset(update, i * direction_stride)
        for j in range(column_count):
            weight_row[j] -= learning_rate * (scale * update_row[j] + weight_decay * weight_row[j])
    return 0


def apply_muon(
    weight: jax.Array,
    mu: jax.Array,
    gradient: jax.Array,
    factors: MuonFactors,
    column_counts: tuple[int, ...],
    step_count: int,
) -> tuple[jax.Array, jax.Array]:
    """Implements `moe.kernels.apply_muon` on a CPU, with one task per matrix."""
    *batch_shape, row_count, array_stride = weight.shape
    buffer_size = compute_row_stride(row_count) * compute_row_stride(max(column_counts))  # for either orientation
    task_count = math.prod(batch_shape) * len(column_counts)
    flops = 6 * step_count * weight.size * min(row_count, *column_counts)
    worker_count = min(task_count, choose_worker_count(flops))
    coefficients = np.array(NEWTON_SCHULZ_COEFFICIENTS[step_count], np.float32)
    weight, mu, _ = _run_muon(
        weight, mu, gradient, jnp.array(factors, jnp.float32), coefficients,
        outputs=[*[make_f32_spec(*weight.shape)] * 2, make_f32_spec(worker_count, _BUFFER_COUNT, buffer_size)],
        aliased_count=2,
        task_counts=[task_count],
        worker_count=worker_count,
        sizes=[buffer_size, row_count, array_stride, step_count, len(column_counts), *np.cumsum([0, *column_counts])],
    )  # fmt: skip
    return weight, mu
