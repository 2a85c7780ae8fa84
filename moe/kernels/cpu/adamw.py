"""The AdamW update of one array, in place and in one pass. On a CPU, XLA makes one pass for each of the 3 outputs."""

import math

import jax
import jax.numpy as jnp

from moe.kernels.adamw import AdamWFactors, compute_adamw_update
from moe.kernels.cpu.ffi import HEADER_SIZES, Kernel, choose_worker_count, make_f32_spec
from moe.kernels.cpu.native import Int64Ptr, add_offset, compile_inline, to_float_ptr, to_int32_ptr

_VALUES_PER_TASK = 1 << 15

_compute_scalar_update = compile_inline(compute_adamw_update)


@Kernel
def _run_adamw(inputs: Int64Ptr, outputs: Int64Ptr, stage: int, task: int, worker: int) -> int:
    """Applies AdamW to chunk `task`. Inputs: weight, mu, nu, gradient, factors. Outputs alias weight, mu and nu."""
    start = task * _VALUES_PER_TASK
    factor_array = to_float_ptr(inputs[5])
    weight = add_offset(to_float_ptr(outputs[0]), start)
    mu = add_offset(to_float_ptr(outputs[1]), start)
    nu = add_offset(to_float_ptr(outputs[2]), start)
    gradient = add_offset(to_float_ptr(inputs[4]), start)
    factors = (
        factor_array[0], factor_array[1], factor_array[2], factor_array[3], factor_array[4],
        factor_array[5], factor_array[6], factor_array[7], factor_array[8],
    )  # fmt: skip
    sizes = add_offset(to_int32_ptr(inputs[0]), HEADER_SIZES)
    full_task_count = sizes[0]
    value_count = _VALUES_PER_TASK if task < full_task_count else sizes[1]
    for j in range(value_count):
        weight[j], mu[j], nu[j] = _compute_scalar_update(weight[j], mu[j], nu[j], gradient[j], factors)
    return 0


def apply_adamw(
    weight: jax.Array, mu: jax.Array, nu: jax.Array, gradient: jax.Array, factors: AdamWFactors
) -> tuple[jax.Array, ...]:
    """Implements `moe.kernels.apply_adamw` on a CPU, with one task per `_VALUES_PER_TASK` values of `weight`."""
    full_task_count, remainder = divmod(weight.size, _VALUES_PER_TASK)
    results = _run_adamw(
        weight, mu, nu, gradient, jnp.array(factors, jnp.float32),
        outputs=[make_f32_spec(*weight.shape)] * 3,
        aliased_count=3,
        task_counts=[math.ceil(weight.size / _VALUES_PER_TASK)],
        worker_count=choose_worker_count(32 * weight.size),
        sizes=[full_task_count, remainder],
    )  # fmt: skip
    return tuple(results)
