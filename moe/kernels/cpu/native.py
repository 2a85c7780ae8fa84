"""Compiles annotated Python functions to C functions over raw pointers.

numba normally copies a callee into each caller and optimizes it again there. `compile_native_function` compiles each
function once and links callers to it by symbol name, which keeps a cold start to a few seconds. The names of native
functions must therefore be unique in the package.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast, get_type_hints

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature

from moe.kernels.cpu.disk_cache import enable_disk_cache
from moe.storage.hashing import hash_file, hash_json


class FloatPtr(Protocol):
    """A pointer to float32."""

    def __getitem__(self, index: int) -> np.float32: ...
    def __setitem__(self, index: int, value: float | np.floating) -> None: ...


class Int32Ptr(Protocol):
    """A pointer to int32."""

    def __getitem__(self, index: int) -> int: ...
    def __setitem__(self, index: int, value: int) -> None: ...


class Int64Ptr(Protocol):
    """A pointer to int64. The elements may be addresses."""

    def __getitem__(self, index: int) -> int: ...
    def __setitem__(self, index: int, value: int) -> None: ...


type CodeGenerator = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None]

_C_TYPES = {
    FloatPtr: types.CPointer(types.float32),
    Int32Ptr: types.CPointer(types.int32),
    Int64Ptr: types.CPointer(types.int64),
    int: types.int64,
    bool: types.int64,
    np.float32: types.float32,
    type(None): types.void,
}

# Sums may be reordered so that loops vectorize. NaN and infinity keep their IEEE semantics.
_NUMBA_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "_nrt": False}


def _read_l2_bytes() -> int:
    """Returns the L2 cache size that Linux reports for a core, clamped to the range that the block sizes support."""
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
    except OSError:
        text = "0"
    size = int(text.strip().removesuffix("K")) << 10
    return min(max(size, 256 << 10), 2 << 20) if size else 512 << 10


L2_BYTES = _read_l2_bytes()


def _compute_source_digest() -> str:
    """Returns a digest of `L2_BYTES` and of the source files whose code or constants may be compiled into a kernel."""
    directory = Path(__file__).parent
    paths = [*sorted(directory.glob("*.py")), *sorted(directory.parent.glob("*.py"))]
    return hash_json([L2_BYTES, *map(hash_file, paths)])


_SOURCE_DIGEST = _compute_source_digest()

_compiled_functions: list[CFunc] = []  # keeps the machine code alive


def compile_c_function(function: Callable[..., object], name: str) -> tuple[CFunc, types.ExternalFunction]:
    """Compiles `function` as the symbol `moe_<name>`. Returns its `cfunc`, and a declaration for compiled callers."""
    *parameter_types, return_type = (_C_TYPES[hint] for hint in get_type_hints(function).values())
    signature = return_type(*parameter_types)
    function.__qualname__ = name  # the handlers of all kernels are closures of one function
    compiled = CFunc(function, (signature.args, return_type), locals={}, options=dict(_NUMBA_OPTIONS))
    enable_disk_cache(compiled, _SOURCE_DIGEST)
    compiled.compile()
    binding.add_symbol(f"moe_{name}", compiled.address)
    _compiled_functions.append(compiled)
    return compiled, types.ExternalFunction(f"moe_{name}", signature)


def compile_native_function[F: Callable[..., object]](function: F) -> F:
    """Compiles `function` immediately. Only other compiled code can call the result."""
    _, declaration = compile_c_function(function, function.__name__)
    return cast(F, declaration)


def compile_inline[F: Callable[..., object]](function: F) -> F:
    """Marks `function` to be inlined into its compiled callers."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**options, **_NUMBA_OPTIONS)(function))


def define_intrinsic(return_type: types.Type | None) -> Callable[[Callable[..., object]], Callable[..., Any]]:
    """Returns a decorator that turns an LLVM IR emitter `emit(builder, *values)` into a numba intrinsic.

    Compiled code calls the intrinsic without `builder`. Integer arguments are widened to int64. If `return_type` is
    None, the result has the type of the first argument.
    """

    def decorate_emitter(emit: Callable[..., object]) -> Callable[..., Any]:
        @functools.wraps(emit)  # numba reads the signature, in which `builder` stands for the typing context
        def infer_signature(_: Context, *argument_types: types.Type) -> tuple[Signature, CodeGenerator]:
            parameter_types = [types.int64 if isinstance(each, types.Integer) else each for each in argument_types]
            result_type = parameter_types[0] if return_type is None else return_type
            return result_type(*parameter_types), lambda context, builder, signature, values: emit(builder, *values)

        return extending.intrinsic(infer_signature)

    return decorate_emitter


@define_intrinsic(_C_TYPES[FloatPtr])
def to_float_ptr(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@define_intrinsic(types.CPointer(types.uint16))
def to_uint16_ptr(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(16).as_pointer())


@define_intrinsic(_C_TYPES[Int32Ptr])
def to_int32_ptr(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(32).as_pointer())


@define_intrinsic(_C_TYPES[Int64Ptr])
def to_int64_ptr(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@define_intrinsic(types.int64)
def to_address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, cgutils.intp_t)


@define_intrinsic(None)
def add_offset(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Returns `pointer` advanced by `offset` elements."""
    return builder.gep(pointer, [offset])


@define_intrinsic(types.int64)
def fetch_add(builder: ir.IRBuilder, pointer: ir.Value, increment: ir.Value) -> ir.Value:
    """Atomically adds `increment` to `pointer[0]` and returns the previous value."""
    return builder.atomic_rmw("add", pointer, increment, "seq_cst")


@define_intrinsic(types.int64)
def load_acquire(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Atomically reads `pointer[0]`, a counter that other threads update with `fetch_add`."""
    return builder.load_atomic(pointer, "acquire", 8)


@define_intrinsic(types.int64)
def call_function(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value) -> ir.Value:
    """Calls the C function at `address` with the tuple `arguments`, and returns its pointer-sized result."""
    values = cgutils.unpack_tuple(builder, arguments)
    function_type = ir.FunctionType(cgutils.intp_t, [value.type for value in values])
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)


def _define_function_address(_: Context, name: types.StringLiteral) -> tuple[Signature, CodeGenerator]:
    """Defines the intrinsic that returns the address of the native function `name`, a compile-time constant."""

    def emit_address(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        function_type = ir.FunctionType(ir.VoidType(), [])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"moe_{name.literal_value}")
        return builder.ptrtoint(function, cgutils.intp_t)

    return types.int64(name), emit_address


get_function_address: Callable[..., int] = extending.intrinsic(prefer_literal=True)(_define_function_address)
