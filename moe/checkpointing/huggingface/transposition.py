"""Transposes between torch's `[fan_out, fan_in]` and Flax's `[fan_in, fan_out]` layout, faster than NumPy does."""

import numba
import numpy as np

from moe.kernels.cpu.disk_cache import enable_disk_cache

_GROUP_ROWS = 8  # the rows that are interleaved together, which LLVM does with vector shuffles
_ROW_PADDING = 32  # prevents rows whose length is a power of two from mapping to the same cache set


@enable_disk_cache
@numba.njit(nogil=True)
def _transpose_rows(source_OI: np.ndarray, target_IO: np.ndarray, first_column: int) -> None:
    """Writes the transpose of `source_OI` to `target_IO`, starting at `first_column`.

    One pass interleaves each group of `_GROUP_ROWS` source rows, and a second copies the groups to the target.
    """
    to_index = np.uintp  # with an unsigned index, numba omits its check for negative indices
    row_count, column_count = source_OI.shape
    group_count = row_count // _GROUP_ROWS
    interleaved = np.empty((group_count, column_count * _GROUP_ROWS + _ROW_PADDING), source_OI.dtype)
    for group in range(group_count):
        group_row = interleaved[group]
        for i in range(column_count):
            for o in range(_GROUP_ROWS):
                group_row[to_index(i * _GROUP_ROWS + o)] = source_OI[to_index(group * _GROUP_ROWS + o), to_index(i)]
    for i in range(column_count):
        target_row = target_IO[i, first_column:]
        for group in range(group_count):
            for o in range(_GROUP_ROWS):
                value = interleaved[to_index(group), to_index(i * _GROUP_ROWS + o)]
                target_row[to_index(group * _GROUP_ROWS + o)] = value
        for o in range(group_count * _GROUP_ROWS, row_count):
            target_row[o] = source_OI[o, i]


def transpose_into(source_OI: np.ndarray, target_IO: np.ndarray, first_column: int) -> None:
    """Writes `source_OI.T` to the columns of `target_IO` from `first_column`. Both are contiguous, of one dtype."""
    unsigned_dtype = f"u{source_OI.itemsize}"
    _transpose_rows(source_OI.view(unsigned_dtype), target_IO.view(unsigned_dtype), first_column)
