"""The format of a data file, and its decompressed and decoded streams."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, TextIO

from moe.errors import InputError

type Format = Literal["text", "json", "csv", "tsv", "parquet"]

MAX_ROW_CHARS = 64 << 20
ROW_LIMIT_MESSAGE = f"the row exceeds the limit of {MAX_ROW_CHARS:,} characters"

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_TABLE_FORMATS: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_HEAD_BYTES = 8192
_JSON_ROW_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')


def get_compression(path: Path) -> str | None:
    """Returns the name of the codec that the suffix of `path` stands for, or None."""
    return _COMPRESSIONS.get(path.suffix.lower())


def remove_compression_suffix(path: Path) -> Path:
    """Returns `path` without a final `.gz` or `.zst`."""
    return path.with_suffix("") if get_compression(path) else path


def has_format_suffix(path: Path) -> bool:
    """Returns whether `path` ends in `.txt`, or in the suffix of a table format or a codec."""
    return path.suffix.lower() in (".txt", *_TABLE_FORMATS, *_COMPRESSIONS)


def get_format(path: Path) -> Format:
    """Returns the format that the suffix of `path` stands for. Any other suffix stands for text.

    A name such as `part-00000` or `rows.jsonl.1` stands for none, so such a file is JSON if it starts with an object.
    """
    suffix = remove_compression_suffix(path).suffix.lower()
    if suffix in _TABLE_FORMATS:
        return _TABLE_FORMATS[suffix]
    may_be_json = not suffix or (suffix != ".txt" and ".json" in path.name.lower())
    return "json" if may_be_json and _JSON_ROW_START.match(read_head(path)) else "text"


def is_text_file(path: Path) -> bool:
    """Returns whether `path` is one document, as opposed to a table of rows."""
    return get_format(path) == "text"


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Opens `path` as a stream of decompressed bytes. A corrupt or truncated stream raises `InputError`."""
    compression = get_compression(path)
    with path.open("rb") as file:
        if compression is None:
            yield file
            return
        import pyarrow

        try:
            with io.BufferedReader(pyarrow.CompressedInputStream(file, compression), 1 << 16) as stream:
                yield stream
        except OSError as error:
            if error.errno is not None:  # a failed system call, not a codec error
                raise
            raise InputError(f"{path} is not a complete {compression} file: {error}") from None


def read_head(path: Path) -> bytes:
    """Returns the first decompressed bytes of `path`."""
    with open_decompressed(path) as file:
        return file.read(_HEAD_BYTES)


def _describe_decoding_failure(cause: str) -> str:
    return f"{cause}; if the file is text but not UTF-8, set --encoding (data.encoding), such as cp1252 or utf-16"


@contextlib.contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """Opens `path` as text. Invalid bytes become surrogates, so that `check_decoded` can report their line."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with open_decompressed(path) as file, io.TextIOWrapper(file, codec, "surrogateescape", newline) as text_file:
        try:
            yield text_file
        except UnicodeError:
            raise InputError(_describe_decoding_failure(f"{path}: invalid {encoding.upper()}")) from None


def check_decoded(text: str, path: Path, encoding: str, first_line_number: int) -> None:
    """Raises `InputError` if `text`, which starts at `first_line_number` of `path`, was not valid in `encoding`."""
    try:
        text.encode()
        invalid_offset = text.find("\0")  # UTF-16 without a BOM can be valid UTF-8, but it contains NUL characters
        cause = "a NUL character, as in UTF-16 or binary data"
    except UnicodeEncodeError as error:
        invalid_offset = error.start
        cause = f"invalid {encoding.upper()}"
    if invalid_offset >= 0:
        line_number = first_line_number + text.count("\n", 0, invalid_offset)
        raise InputError(_describe_decoding_failure(f"{path}, line {line_number}: {cause}"))
