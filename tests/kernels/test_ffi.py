"""Tests the struct offsets and the API version of the CPU kernels' FFI handler against the XLA header in jaxlib."""

import ctypes
import shutil
import subprocess

import jax
import numpy as np
import pytest
from llvmlite import binding

from moe.kernels.cpu import ffi

WORD_OFFSETS = {
    ("XLA_FFI_CallFrame", "extension_start"): ffi.FRAME_EXTENSION,
    ("XLA_FFI_CallFrame", "api"): ffi.FRAME_API,
    ("XLA_FFI_CallFrame", "ctx"): ffi.FRAME_CONTEXT,
    ("XLA_FFI_CallFrame", "args"): ffi.FRAME_ARGS,
    ("XLA_FFI_CallFrame", "rets"): ffi.FRAME_RETS,
    ("XLA_FFI_Args", "size"): ffi.LIST_SIZE,
    ("XLA_FFI_Rets", "size"): ffi.LIST_SIZE,
    ("XLA_FFI_Args", "args"): ffi.LIST_ITEMS,
    ("XLA_FFI_Rets", "rets"): ffi.LIST_ITEMS,
    ("XLA_FFI_Buffer", "data"): ffi.BUFFER_DATA,
    ("XLA_FFI_Api", "XLA_FFI_ThreadPool_Schedule"): ffi.API_SCHEDULE,
    ("XLA_FFI_InternalExtension", "type"): ffi.EXTENSION_TYPE,
    ("XLA_FFI_Metadata_Extension", "metadata"): ffi.EXTENSION_METADATA,
    ("XLA_FFI_Metadata", "api_version.major_version"): ffi.METADATA_VERSION,
    ("XLA_FFI_ThreadPool_Schedule_Args", "ctx"): ffi.SCHEDULE_CONTEXT,
    ("XLA_FFI_ThreadPool_Schedule_Args", "task"): ffi.SCHEDULE_TASK,
    ("XLA_FFI_ThreadPool_Schedule_Args", "data"): ffi.SCHEDULE_DATA,
}


@pytest.mark.skipif(not shutil.which("cc"), reason="requires a C compiler")
def test_ffi_offsets_match_installed_header():
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f'_Static_assert(offsetof(struct {struct}, {field}) == 8 * {word_offset}, "{struct}.{field}");\n'
        for (struct, field), word_offset in WORD_OFFSETS.items()
    )
    command = ["cc", "-fsyntax-only", "-xc", f"-I{jax.ffi.include_dir()}", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_handler_reports_own_api_version_to_newer_runtime():
    """XLA compares the reported version with the range that it supports. jaxlib 0.11.2's header declares 0.4."""
    api, metadata, extension, frame = np.zeros((4, 32), np.int64)
    api.view(np.int32)[8:10] = [7, 9]  # the runtime's major and minor version
    extension[ffi.EXTENSION_TYPE] = 1  # XLA_FFI_Extension_Metadata
    extension[ffi.EXTENSION_METADATA] = metadata.ctypes.data
    frame[ffi.FRAME_API] = api.ctypes.data
    frame[ffi.FRAME_EXTENSION] = extension.ctypes.data
    address = binding.address_of_symbol("moe__handle_call_frame")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)(frame.ctypes.data, 0)
    assert metadata[ffi.METADATA_VERSION :].view(np.int32)[:2].tolist() == [0, 4]
