"""Streams columns of a Parquet file in batches of bounded size."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from moe.data.formats import MAX_ROW_CHARS, ROW_LIMIT_MESSAGE, get_compression, open_decompressed, read_head
from moe.errors import InputError
from moe.storage.paths import get_cache_directory

_MAGIC_BYTES = b"PAR1"
_BUFFER_BYTES = 1 << 20
_MAX_BATCH_ROWS = 4096
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARS  # in UTF-8
_MAX_COMPRESSION_RATIO = 200  # text compresses by a factor of about 3 to 10
_MAX_INDEX_BYTES = 4  # of a dictionary-encoded value


def _is_string_type(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _is_string_type(data_type.value_type)
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _contains_strings(data_type: pa.DataType) -> bool:
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return _is_string_type(data_type) or any(map(_contains_strings, children))


def _drop_null_fields(value: Any) -> Any:
    """Returns `value` without the null fields of its structs, which stand for keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return [_drop_null_fields(item) for item in value] if isinstance(value, list) else value


def _to_values(column: pa.Array) -> list[Any]:
    if column.type == pa.float32():  # 0.1 would widen to 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    values: list[Any] = column.to_pylist()
    return _drop_null_fields(values) if column.type.num_fields else values


class ParquetTable:
    """An open Parquet file.

    Attributes:
        column_names: The top-level columns.
        string_columns: Those whose values are strings.
        text_columns: Those that contain strings at any depth.
        row_count: The number of rows.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._path = path
        self._file = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        schema = self._file.schema_arrow
        self.column_names = tuple(schema.names)
        self.string_columns = [field.name for field in schema if _is_string_type(field.type)]
        self.text_columns = [field.name for field in schema if _contains_strings(field.type)]
        self.row_count: int = self._file.metadata.num_rows

    def _get_batch_rows(self, group_index: int, names: Sequence[str], batch_bytes: int) -> int:
        """Returns the number of rows in about `batch_bytes` of a row group.

        A page is decompressed whole, so an oversized row is rejected here, from the sizes in the file's footer.
        """
        group = self._file.metadata.row_group(group_index)
        prefixes = tuple(f"{name}." for name in names)
        chunks = [group.column(index) for index in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        total_bytes = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        stored_bytes = sum(chunk.total_compressed_size for chunk in chunks)
        location = f"{self._path}, row group {group_index + 1}"
        if total_bytes > max(1, group.num_rows) * _MAX_ROW_BYTES:
            raise InputError(f"{location}: {ROW_LIMIT_MESSAGE}")
        if total_bytes > max(_MAX_ROW_BYTES, _MAX_COMPRESSION_RATIO * stored_bytes):
            raise InputError(
                f"{location}: {stored_bytes:,} bytes decompress to {total_bytes:,}, so a row may exceed the limit of "
                f"{MAX_ROW_CHARS:,} characters; if none does, write smaller row groups"
            )
        batch_rows = min(_MAX_BATCH_ROWS, batch_bytes * group.num_rows // max(1, total_bytes))
        for chunk in chunks:
            if chunk.has_dictionary_page:
                index_bytes = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
                if index_bytes < _MAX_INDEX_BYTES * chunk.num_values + 1024:  # each row may repeat the largest value
                    batch_rows = min(batch_rows, _MAX_ROW_BYTES // max(1, chunk.total_uncompressed_size))
        return max(1, int(batch_rows))

    def iter_columns(self, names: Sequence[str], batch_bytes: int) -> Iterator[dict[str, list[Any]]]:
        """Yields the values of the columns `names`, for about `batch_bytes` of consecutive rows at a time."""
        for group_index in range(self._file.num_row_groups):
            batch_rows = self._get_batch_rows(group_index, names, batch_bytes)
            for batch in self._file.iter_batches(batch_rows, [group_index], list(names), use_threads=False):
                yield {name: _to_values(batch.column(name)) for name in names}


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[ParquetTable]:
    """Opens `path`. A `.gz` or `.zst` file is first decompressed to an unnamed file, because Parquet needs seeks."""
    if not read_head(path).startswith(_MAGIC_BYTES):
        raise InputError(f"{path} is not a Parquet file: it does not start with PAR1; it may be a Git LFS pointer")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_decompressed(path))
        if get_compression(path):
            copy = stack.enter_context(tempfile.TemporaryFile(dir=get_cache_directory("pipes")))
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            yield ParquetTable(file, path)
        except MemoryError:
            raise InputError(f"{path} has a page that does not fit in memory; {ROW_LIMIT_MESSAGE}") from None
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is not a valid Parquet file: {error}") from None
