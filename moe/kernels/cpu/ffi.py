"""Runs a compiled function as an XLA custom call, in parallel on XLA's thread pool.

A kernel is a function `run_task(inputs, outputs, stage, task, worker)`. `inputs` and `outputs` hold the addresses of
the buffers, and `inputs[0]` is a header with the task counts and the kernel's sizes. Workers claim tasks in order, and
a stage starts when all tasks of the previous stage have finished. No Python runs during a call, so programs that use a
kernel can be stored in JAX's persistent compilation cache.

Struct offsets are in 8-byte words and follow `xla/ffi/api/c_api.h`, which jaxlib ships. A test compiles that header to
check them.
"""

import mmap
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from numba import types

from moe.distributed.host_resources import get_cpu_count
from moe.kernels.cpu.native import (
    Int64Ptr,
    add_offset,
    call_function,
    compile_c_function,
    compile_native_function,
    fetch_add,
    get_function_address,
    load_acquire,
    to_address,
    to_int32_ptr,
    to_int64_ptr,
)
from moe.kernels.device import mark_varying_like

# Workers spin between stages, so more of them than a cgroup's CPU quota would spend that quota on waiting.
_MAX_WORKERS = int(os.environ.get("NUMBA_NUM_THREADS") or get_cpu_count())
_MIN_FLOPS_PER_WORKER = 2_000_000  # less work than this does not amortize waking a thread
MEMORY_BOUND_ROWS = 16  # reading a matrix from memory takes as long as multiplying this many rows by it

# The API version that the offsets below were written for: that of jaxlib 0.11.2, the oldest supported. XLA rejects a
# handler whose version is newer than its own, or older than the oldest whose struct layout it still has.
API_MAJOR_VERSION = 0
API_MINOR_VERSION = 4

# XLA_FFI_CallFrame
FRAME_EXTENSION = 1
FRAME_API = 2
FRAME_CONTEXT = 3
FRAME_ARGS = 5
FRAME_RETS = 10
# XLA_FFI_Args, XLA_FFI_Rets and XLA_FFI_Buffer
LIST_SIZE = 2
LIST_ITEMS = 4
BUFFER_DATA = 3
# XLA_FFI_ThreadPool_Schedule_Args
SCHEDULE_CONTEXT = 2
SCHEDULE_TASK = 3
SCHEDULE_DATA = 4
# XLA_FFI_Api
API_SCHEDULE = 17
# XLA_FFI_Metadata_Extension and XLA_FFI_Metadata
EXTENSION_TYPE = 1
EXTENSION_METADATA = 3
METADATA_VERSION = 3
_METADATA_EXTENSION_TYPE = 1

# Word offsets in the state that a call shares with its workers. The state is reference-counted, because a worker may
# start after the call has returned.
_NEXT_TASK = 0
_FINISHED_COUNT = 1
_REFERENCE_COUNT = 2
_NEXT_WORKER = 3
_TASK_FUNCTION = 4
_INPUT_COUNT = 5
_TASK_COUNT = 6
_SCHEDULE_ARGS = 8  # an XLA_FFI_ThreadPool_Schedule_Args
_BUFFER_ADDRESSES = 16

# The int32 header holds the task count of each stage, the worker count, and then the kernel's sizes.
_MAX_STAGES = 6
_HEADER_WORKER_COUNT = _MAX_STAGES
HEADER_SIZES = _MAX_STAGES + 1

_YIELD_SYMBOL = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_calloc: Any = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free: Any = types.ExternalFunction("free", types.void(types.int64))
_yield_thread: Any = types.ExternalFunction(_YIELD_SYMBOL, types.int32())
_madvise: Any = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", 0)
_HUGE_PAGE_BYTES = 2 << 20


@compile_native_function
def request_huge_pages(address: int, byte_count: int) -> None:
    """Advises Linux to back `byte_count` bytes of a new buffer at `address` with huge pages, as NumPy does.

    This causes 512 times fewer page faults.
    """
    start = (address + _HUGE_PAGE_BYTES - 1) & -_HUGE_PAGE_BYTES
    end = (address + byte_count) & -_HUGE_PAGE_BYTES
    if _MADV_HUGEPAGE != 0 and end > start:
        _madvise(start, end - start, _MADV_HUGEPAGE)


@compile_native_function
def _wait_for_tasks(state: Int64Ptr, task_count: int) -> None:
    """Spins until `task_count` tasks have finished. The loop ends because every such task is already claimed."""
    while load_acquire(add_offset(state, _FINISHED_COUNT)) < task_count:
        _yield_thread()


@compile_native_function
def _run_tasks(state: Int64Ptr) -> None:
    """Claims and runs tasks from the shared `state` on the calling thread until none is left."""
    worker = fetch_add(add_offset(state, _NEXT_WORKER), 1)
    inputs = add_offset(state, _BUFFER_ADDRESSES)
    while True:
        task = fetch_add(add_offset(state, _NEXT_TASK), 1)
        if task >= state[_TASK_COUNT]:
            return
        task_counts = to_int32_ptr(inputs[0])
        stage = 0
        stage_start = 0
        while task >= stage_start + task_counts[stage]:
            stage_start += task_counts[stage]
            stage += 1
        _wait_for_tasks(state, stage_start)
        task_function = state[_TASK_FUNCTION]
        outputs = add_offset(inputs, state[_INPUT_COUNT])
        call_function(task_function, (inputs, outputs, stage, task - stage_start, worker))
        fetch_add(add_offset(state, _FINISHED_COUNT), 1)


@compile_native_function
def _release_state(state: Int64Ptr) -> None:
    if fetch_add(add_offset(state, _REFERENCE_COUNT), -1) == 1:
        _free(to_address(state))


@compile_native_function
def _run_pool_worker(state: Int64Ptr) -> None:
    _run_tasks(state)
    _release_state(state)


@compile_native_function
def _handle_call_frame(frame: Int64Ptr, task_function: int) -> None:
    """Answers XLA's metadata query in `frame`, or runs all tasks of the call with the function at `task_function`."""
    if frame[FRAME_EXTENSION] != 0:
        extension = to_int64_ptr(frame[FRAME_EXTENSION])
        if to_int32_ptr(to_address(add_offset(extension, EXTENSION_TYPE)))[0] == _METADATA_EXTENSION_TYPE:
            version = to_int32_ptr(extension[EXTENSION_METADATA] + 8 * METADATA_VERSION)
            version[0] = API_MAJOR_VERSION
            version[1] = API_MINOR_VERSION
            return
    api = to_int64_ptr(frame[FRAME_API])
    input_count = frame[FRAME_ARGS + LIST_SIZE]
    output_count = frame[FRAME_RETS + LIST_SIZE]
    state = to_int64_ptr(_calloc(_BUFFER_ADDRESSES + input_count + output_count, 8))
    for i in range(input_count + output_count):
        if i < input_count:
            list_offset = FRAME_ARGS
            list_index = i
        else:
            list_offset = FRAME_RETS
            list_index = i - input_count
        buffers = to_int64_ptr(frame[list_offset + LIST_ITEMS])
        state[_BUFFER_ADDRESSES + i] = to_int64_ptr(buffers[list_index])[BUFFER_DATA]
    header = to_int32_ptr(state[_BUFFER_ADDRESSES])
    state[_REFERENCE_COUNT] = header[_HEADER_WORKER_COUNT]
    state[_TASK_FUNCTION] = task_function
    state[_INPUT_COUNT] = input_count
    for stage in range(_MAX_STAGES):
        state[_TASK_COUNT] += header[stage]
    schedule_args = add_offset(state, _SCHEDULE_ARGS)
    schedule_args[SCHEDULE_CONTEXT] = frame[FRAME_CONTEXT]
    schedule_args[0] = 8 * (SCHEDULE_DATA + 1)  # struct_size
    schedule_args[SCHEDULE_TASK] = get_function_address("_run_pool_worker")
    schedule_args[SCHEDULE_DATA] = to_address(state)
    for _ in range(header[_HEADER_WORKER_COUNT] - 1):
        if call_function(api[API_SCHEDULE], (schedule_args,)) != 0:  # no thread pool: this thread runs every task
            _release_state(state)
    _run_tasks(state)
    _wait_for_tasks(state, state[_TASK_COUNT])
    _release_state(state)


def make_f32_spec(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def make_i32_spec(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def choose_worker_count(flops: int) -> int:
    """Returns the thread count for `flops` operations, so that each thread's work amortizes its startup cost."""
    return max(1, min(_MAX_WORKERS, flops // _MIN_FLOPS_PER_WORKER))


class Kernel:
    """A decorator that compiles a task function, registers it as an FFI target, and makes it callable from JAX."""

    def __init__(self, run_task: Callable[[Int64Ptr, Int64Ptr, int, int, int], int]) -> None:
        name = run_task.__name__
        compile_c_function(run_task, name)

        def handle_call(frame: Int64Ptr) -> int:
            _handle_call_frame(frame, get_function_address(name))
            return 0

        self.target_name = f"moe_{name}"
        handler, _ = compile_c_function(handle_call, f"{name}_handler")
        jax.ffi.register_ffi_target(self.target_name, jax.ffi.pycapsule(handler.ctypes), platform="cpu")

    def __call__(
        self,
        *inputs: ArrayLike,
        outputs: Sequence[jax.ShapeDtypeStruct],
        task_counts: Sequence[int],
        worker_count: int,
        sizes: Sequence[int],
        aliased_count: int = 0,
    ) -> Sequence[jax.Array]:
        """Calls the kernel and returns its outputs.

        Args:
            inputs: the arrays whose addresses the kernel reads from `inputs[1]` on.
            outputs: the shape and dtype of each output, including scratch buffers.
            task_counts: the number of tasks in each stage.
            worker_count: the number of threads, including the calling thread.
            sizes: integers that the kernel reads from `inputs[0][HEADER_SIZES:]`.
            aliased_count: the number of leading outputs that alias the leading inputs, for an in-place update.
        """
        empty_stages = [0] * (_MAX_STAGES - len(task_counts))
        header = np.array([*task_counts, *empty_stages, worker_count, *sizes], np.int32)
        aliases = {1 + i: i for i in range(aliased_count)}
        call = jax.ffi.ffi_call(self.target_name, outputs, vmap_method="sequential", input_output_aliases=aliases)
        return mark_varying_like(call(header, *inputs), inputs[0])
