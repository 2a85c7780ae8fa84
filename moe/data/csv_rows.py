"""Streams the rows of a CSV or TSV file. Every cell is text, as written."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from moe.config.schema import DataConfig
from moe.data.formats import MAX_ROW_CHARS, ROW_LIMIT_MESSAGE, check_decoded, get_format, open_text
from moe.errors import InputError

_MAX_HEADER_ROW = 10


def _iter_cells(
    path: Path, config: DataConfig, delimiter: str, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the cells of each row of `path` that has a non-blank cell.

    `delimiter` is one character, which a space may follow.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    first_line_number = 1
    row_chars = 0

    def iter_lines() -> Iterator[str]:
        nonlocal row_chars
        for line_number in itertools.count(1):
            line = file.readline(MAX_ROW_CHARS + 1 - row_chars)
            if not line:
                return
            check_decoded(line, path, config.encoding, line_number)
            row_chars += len(line)
            if row_chars > MAX_ROW_CHARS:
                raise InputError(f"{path}, line {first_line_number}: {ROW_LIMIT_MESSAGE}")
            yield line

    with open_text(path, config.encoding, newline="") as file:
        reader = csv.reader(
            iter_lines(),
            delimiter=delimiter[0],
            skipinitialspace=len(delimiter) > 1,
            quoting=csv.QUOTE_NONE if config.quoting == "none" else csv.QUOTE_MINIMAL,
            strict=strict,
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield first_line_number, cells
                first_line_number = reader.line_num + 1
                row_chars = 0
        except csv.Error as error:
            raise InputError(
                f"{path}, line {first_line_number}: invalid quoting ({error}); a cell that starts with a quote must "
                "end with one, and double each quote inside it; if quotes are text, set --quoting none (data.quoting)"
            ) from None


def _find_header(path: Path, config: DataConfig, is_header: Callable[[Sequence[str]], bool]) -> tuple[str, int]:
    """Returns the delimiter and the index of the first row that `is_header` accepts, or else the format's and 0."""
    delimiters = "\t,;" if get_format(path) == "tsv" else ",;\t"
    for delimiter in delimiters:
        rows = itertools.islice(_iter_cells(path, config, delimiter, strict=False), _MAX_HEADER_ROW)
        for row_index, (_, cells) in enumerate(rows):
            if is_header(cells):
                has_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                return (f"{delimiter} " if has_spaces else delimiter), row_index
    return delimiters[0], 0


def iter_csv_rows(
    path: Path, config: DataConfig, is_header: Callable[[Sequence[str]], bool]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the line number of each row of `path`, and its cells by column name.

    Args:
        path: The file.
        config: Its encoding and quoting.
        is_header: Returns whether cells name the required fields. A title row before them is yielded without cells.
    """
    delimiter, header_index = _find_header(path, config, is_header)
    rows = _iter_cells(path, config, delimiter)
    for line_number, _ in itertools.islice(rows, header_index):
        yield line_number, {}
    header_line_number, header = next(rows, (1, []))
    for name, count in Counter(header).items():
        if count > 1 and name.strip() and is_header(header):
            raise InputError(f"{path}, line {header_line_number}: the header has {count} columns named {name!r}")
    for line_number, cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}: expected the {len(header)} cells of the header {header[:8]}, separated "
                f"by {delimiter!r}; got {len(cells)}; quote a cell that contains the delimiter or a line break, or "
                "set --quoting none if quotes are text"
            )
        if cells != header or len(header) == 1:  # concatenated files repeat the header
            yield line_number, dict(zip(header, cells, strict=False))
