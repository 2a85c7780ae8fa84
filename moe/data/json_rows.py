"""Streams the objects of a JSON Lines file or a JSON array."""

import itertools
import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from moe.data.formats import MAX_ROW_CHARS, ROW_LIMIT_MESSAGE, check_decoded, open_text
from moe.errors import InputError

type Row = dict[str, Any]

_READ_CHARS = 1 << 20
_MAX_DEPTH = 200
_FORMAT_RULE = "expected one JSON object on each line, or one array of objects"


class JsonNumber(str):
    """The source text of a JSON number, so that 1.50 is trained on as written."""

    __slots__ = ()


_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)


def _describe_non_object(value: object) -> str:
    return f"{_FORMAT_RULE}; got {'an array' if isinstance(value, list) else 'a scalar'} as a row"


class _ArrayStream:
    """The text of a JSON array as UTF-8 for ijson. It counts the characters read since the last complete row."""

    def __init__(self, file: TextIO, path: Path, encoding: str) -> None:
        self._file = file
        self._path = path
        self._encoding = encoding
        self._line_number = 1
        self.row_number = 1
        self.row_chars = 0

    def create_error(self, cause: str) -> InputError:
        return InputError(f"{self._path}, row {self.row_number}: {cause}")

    def read(self, size: int) -> bytes:
        if self.row_chars > MAX_ROW_CHARS:
            raise self.create_error(ROW_LIMIT_MESSAGE)
        text = self._file.read(size)
        check_decoded(text, self._path, self._encoding, self._line_number)
        self._line_number += text.count("\n")
        self.row_chars += len(text)
        return text.encode()


def _iter_events(stream: _ArrayStream) -> Iterator[tuple[str, object]]:
    """Yields ijson's events up to `_MAX_DEPTH` levels of nesting, because its memory is quadratic in the depth."""
    depth = 0
    for event in ijson.basic_parse(stream, buf_size=_READ_CHARS):
        if event[0] in ("start_map", "start_array"):
            depth += 1
            if depth > _MAX_DEPTH:
                raise stream.create_error(f"the JSON is nested more than {_MAX_DEPTH} levels deep")
        elif event[0] in ("end_map", "end_array"):
            depth -= 1
        yield event


def is_json_array(path: Path, encoding: str) -> bool:
    """Returns whether the JSON file `path` starts with a bracket. Otherwise it is JSON Lines."""
    with open_text(path, encoding) as file:
        return file.read(_READ_CHARS).lstrip().startswith("[")


def iter_array_rows(path: Path, encoding: str) -> Generator[tuple[int, Row]]:
    """Yields the row number and the object of each element of the JSON array in `path`."""
    with open_text(path, encoding) as file:
        stream = _ArrayStream(file, path, encoding)
        try:
            for value in ijson.items(ijson.parse(_iter_events(stream)), "item"):
                if not isinstance(value, dict):
                    raise stream.create_error(_describe_non_object(value))
                yield stream.row_number, value
                stream.row_number += 1
                stream.row_chars = 0
        except (ijson.JSONError, UnicodeError, ArithmeticError) as error:
            cause = str(error).partition("\n")[0]
            raise stream.create_error(f"not valid JSON ({cause}); {_FORMAT_RULE}, with null instead of NaN") from None


def _decode_line(line: str) -> Row | None:
    """Returns the object on `line`, or None if it is blank."""
    if len(line) > MAX_ROW_CHARS:
        raise ValueError(ROW_LIMIT_MESSAGE)
    content = line.strip().removeprefix("\ufeff")  # concatenated files keep their BOMs
    if not content:
        return None
    try:
        value = _DECODER.decode(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}, column {error.colno}); {_FORMAT_RULE}") from None
    if not isinstance(value, dict):
        raise ValueError(_describe_non_object(value))
    return value


def iter_line_rows(path: Path, encoding: str) -> Generator[tuple[int, Row]]:
    """Yields the line number and the object of each non-blank line of the JSON Lines file `path`."""
    with open_text(path, encoding) as file:
        for line_number in itertools.count(1):
            line = file.readline(MAX_ROW_CHARS + 1)
            if not line:
                return
            check_decoded(line, path, encoding, line_number)
            try:
                row = _decode_line(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line_number}: {error}") from None
            if row is not None:
                yield line_number, row
