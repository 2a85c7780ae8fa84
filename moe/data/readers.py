"""Streaming readers for text files and tables, which change nothing but BOMs and line endings.

Each call reads one file and shares no state with another, so files can be read in parallel.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from moe.config.schema import DataConfig
from moe.data.chats import Chat, is_serialized_message_list
from moe.data.csv_rows import iter_csv_rows
from moe.data.fields import (
    MAX_REPORTED_FIELDS,
    Layout,
    MissingFieldError,
    Record,
    RecordType,
    contains_text,
    find_keys,
    parse_record,
    select_layout,
    select_pair_layout,
)
from moe.data.formats import MAX_ROW_CHARS, ROW_LIMIT_MESSAGE, check_decoded, get_format, open_text
from moe.data.json_rows import Row, is_json_array, iter_array_rows, iter_line_rows
from moe.data.sources import DataSource
from moe.errors import InputError, format_truncated_list
from moe.storage.paths import expand_user_path

BLOCK_CHARS = 1 << 20
_BATCH_CHARS = 1 << 19
_SAMPLE_ROWS = 100  # the leading rows, in which the fields must occur and unread text is looked for
_CACHED_LAYOUTS = 256
_FIELD_SETTINGS = ("text_field", "question_field", "answer_field")
_IDENTIFIER_NAME = re.compile(r"(.*[_ ])?(id|uuid)|\s*", re.IGNORECASE)


class RowBatch(NamedTuple):
    """Consecutive records of one file, as columns."""

    texts: list[str]  # each `Record.text`
    questions: list[str] | None = None
    chats: list[Chat] | None = None

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> "RowBatch":
        questions = [record.question for record in records if record.question is not None]
        chats = [Chat(record.messages, record.tools) for record in records if record.messages is not None]
        return cls([record.text for record in records], questions or None, chats or None)

    def iter_records(self) -> Iterator[Record]:
        if self.chats is not None:
            return (Record(None, text, *chat) for text, chat in zip(self.texts, self.chats, strict=True))
        if self.questions is not None:
            return map(Record, self.questions, self.texts)
        return (Record(None, text) for text in self.texts)


class FileReport(msgspec.Struct):
    """What a reader has seen of a table.

    Attributes:
        row_count: The number of rows, including skipped ones. Blank lines are not rows.
        skipped_row_count: The number of rows with an empty or null value, or without an assistant turn.
        has_chats: Whether the rows are chats.
        columns: The fields of the first row that has the required ones.
        read_columns: The fields that are read.
        unread_columns: The other fields that contain text.
    """

    row_count: int = 0
    skipped_row_count: int = 0
    has_chats: bool = False
    columns: list[str] = []
    read_columns: list[str] = []
    unread_columns: list[str] = []


def read_prompt(file_name: str, encoding: str) -> str:
    """Returns the entire text of the file or pipe `file_name`, with LF line endings."""
    return "".join(read_text_blocks(expand_user_path(file_name), DataConfig(encoding=encoding)))


def read_text_blocks(path: Path, config: DataConfig) -> Iterator[str]:
    """Yields the text file `path` in blocks, with LF line endings."""
    line_number = 1
    with open_text(path, config.encoding) as file:
        while block := file.read(BLOCK_CHARS) + file.readline(BLOCK_CHARS):
            check_decoded(block, path, config.encoding, line_number)
            line_number += block.count("\n")
            yield block


class _TableReader:
    """Reads the records of the table `path` with the layouts of `get_layout`, and fills `report`."""

    def __init__(
        self, path: Path, config: DataConfig, get_layout: Callable[[Sequence[str]], Layout], report: FileReport
    ) -> None:
        self._path = path
        self._config = config
        self._get_layout = functools.lru_cache(_CACHED_LAYOUTS)(get_layout)
        self._report = report
        self._format = get_format(path)
        self._is_array = self._format == "json" and is_json_array(path, config.encoding)
        self._record_type: RecordType | None = None
        self._missing_field_error: InputError | None = None

    def _create_error(self, position: int, cause: object) -> InputError:
        unit = "row" if self._is_array or self._format == "parquet" else "line"
        return InputError(f"{self._path}, {unit} {position}: {cause}")

    def _is_header(self, cells: Sequence[str]) -> bool:
        try:
            self._get_layout(tuple(cells))
        except ValueError as error:
            return not isinstance(error, MissingFieldError)
        return True

    def _record_columns(self, columns: Iterable[str], text_columns: Iterable[str], layout: Layout) -> None:
        report = self._report
        report.columns = report.columns or list(columns)
        report.has_chats = layout.is_chat or self._record_type == "chats"
        chat_keys = layout.chat_keys if report.has_chats else ()
        report.read_columns = list(dict.fromkeys([*report.read_columns, *layout.keys, *chat_keys]))
        report.unread_columns = [
            name
            for name in dict.fromkeys([*report.unread_columns, *text_columns])
            if name not in report.read_columns and not _IDENTIFIER_NAME.fullmatch(name)
        ]

    def _iter_json_rows(self) -> Generator[tuple[int, Row]]:
        iter_rows = iter_array_rows if self._is_array else iter_line_rows
        return iter_rows(self._path, self._config.encoding)

    @functools.cached_property
    def _null_fields(self) -> dict[str, None]:
        """The fields that are read from the first JSON row that has them all, with null values."""
        if self._format == "json":
            with contextlib.closing(self._iter_json_rows()) as rows:
                for _, row in itertools.islice(rows, _SAMPLE_ROWS):
                    with contextlib.suppress(ValueError):
                        return dict.fromkeys(self._get_layout(tuple(row)).keys)
        return {}

    def _parse_row(self, position: int, row: Mapping[str, object]) -> Record | None:
        """Returns the record of `row`, or None if it is skipped. An absent field is null, as some writers omit it."""
        try:
            layout = self._get_layout(tuple(row))
            record = parse_record(row, layout, has_json_cells=self._format != "json")
        except MissingFieldError as error:
            completed_row = {**self._null_fields, **row}  # it has a record if only some joined fields are absent
            if len(completed_row) > len(row) and (record := self._parse_row(position, completed_row)):
                return record
            if row and self._missing_field_error is None:
                self._missing_field_error = self._create_error(position, error)
            if self._missing_field_error and not self._report.columns and self._report.row_count >= _SAMPLE_ROWS:
                raise self._missing_field_error from None
            return None
        except (ValueError, RecursionError) as error:
            raise self._create_error(position, error) from None
        if record is not None and record.record_type != self._record_type:
            if self._record_type is not None:
                cause = f"{self._record_type} and {record.record_type} must be in separate files"
                raise self._create_error(position, cause)
            self._record_type = record.record_type
        if self._report.row_count <= _SAMPLE_ROWS:
            self._record_columns(row, [key for key, value in row.items() if contains_text(value)], layout)
        return record

    def _parse_rows(self, rows: Iterable[tuple[int, Mapping[str, object]]]) -> Iterator[RowBatch]:
        records = []
        char_count = 0
        for position, row in rows:
            self._report.row_count += 1
            record = self._parse_row(position, row)
            if record is None:
                self._report.skipped_row_count += 1
                continue
            records.append(record)
            char_count += len(record.question or "") + len(record.text)
            if char_count >= _BATCH_CHARS:
                yield RowBatch.from_records(records)
                records = []
                char_count = 0
        if records:
            yield RowBatch.from_records(records)

    def _parse_text_column(self, values: Sequence[str | None]) -> Iterator[RowBatch]:
        """Yields what `_parse_rows` would for a Parquet column of plain text, without its cost for each row."""
        texts = [text.replace("\r\n", "\n") if "\r" in text else text for text in values if text]
        if max(map(len, texts), default=0) > MAX_ROW_CHARS:
            index = next(index for index, text in enumerate(values) if len(text or "") > MAX_ROW_CHARS)
            raise self._create_error(self._report.row_count + index + 1, ROW_LIMIT_MESSAGE)
        self._report.row_count += len(values)
        self._report.skipped_row_count += len(values) - len(texts)
        if texts:
            self._record_type = "plain text"
            yield RowBatch(texts)

    def _iter_parquet_batches(self) -> Iterator[RowBatch]:
        from moe.data.parquet_rows import open_parquet  # importing PyArrow is slow

        with open_parquet(self._path) as table:
            if not table.row_count:
                return
            try:
                layout = self._get_layout(table.column_names)
            except ValueError as error:
                raise InputError(f"{self._path}: {error}") from None
            self._record_columns(table.column_names, table.text_columns, layout)
            is_string_column = len(layout.keys) == 1 and layout.keys[0] in table.string_columns and not layout.is_chat
            for columns in table.iter_columns(list(dict.fromkeys(layout.keys + layout.chat_keys)), _BATCH_CHARS):
                values = columns[layout.keys[0]]
                if is_string_column and not is_serialized_message_list(next(filter(None, values), None)):
                    yield from self._parse_text_column(values)
                else:
                    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
                    yield from self._parse_rows(enumerate(rows, self._report.row_count + 1))

    def iter_batches(self) -> Generator[RowBatch]:
        report = self._report
        if self._format == "parquet":
            yield from self._iter_parquet_batches()
        elif self._format == "json":
            yield from self._parse_rows(self._iter_json_rows())
        else:
            yield from self._parse_rows(iter_csv_rows(self._path, self._config, self._is_header))
        if 2 * report.skipped_row_count > report.row_count:
            raise self._missing_field_error or InputError(
                f"{self._path}: {_describe_skipped_rows([report])}; a file must have a value in at least half of its "
                f"rows; its fields are {report.columns[:MAX_REPORTED_FIELDS]}"
            )


def read_row_batches(path: Path, config: DataConfig, report: FileReport | None = None) -> Generator[RowBatch]:
    """Yields the records of the table `path` in file order, in non-empty batches that are the same on every read.

    Args:
        path: A JSON, CSV, TSV or Parquet file.
        config: The field names, the encoding and the quoting.
        report: A new report, which is complete when the iterator is exhausted.

    Raises:
        InputError: If a row is malformed or too long, if most rows are skipped, or if the file mixes plain text,
            questions and chats.
    """
    get_layout = functools.partial(select_layout, config=config)
    return _TableReader(path, config, get_layout, report or FileReport()).iter_batches()


def read_records(path: Path, config: DataConfig) -> Iterator[Record]:
    """Yields the records of `read_row_batches` one at a time."""
    for batch in read_row_batches(path, config):
        yield from batch.iter_records()


def read_pairs(path: Path, config: DataConfig, report: FileReport) -> Iterator[tuple[str, str]]:
    """Yields the paraphrase pairs of the table `path`, from its fields `a` and `b`, and fills `report`."""
    for batch in _TableReader(path, config, select_pair_layout, report).iter_batches():
        yield from (pair for pair in zip(batch.questions or (), batch.texts, strict=True) if pair[1].strip())


def _list_columns(column_lists: Iterable[Sequence[str]]) -> str:
    names = dict.fromkeys(repr(name) for columns in column_lists for name in columns)
    return format_truncated_list(list(names), MAX_REPORTED_FIELDS)


def _describe_skipped_rows(reports: Sequence[FileReport]) -> str:
    skipped_count = sum(report.skipped_row_count for report in reports)
    row_count = sum(report.row_count for report in reports)
    columns = _list_columns(report.read_columns for report in reports)
    cause = (
        "without an assistant turn" if any(report.has_chats for report in reports) else "with an empty or null value"
    )
    return f"skipped {skipped_count:,} of {row_count:,} rows {cause} in {columns}"


def describe_source(source: DataSource, reports: Sequence[FileReport]) -> list[str]:
    """Returns a line each for the files, the rows and the text columns of `source` that are not read, if any."""
    notes = []
    if source.skipped_files:
        notes.append(f"skipped files: {source.describe_skipped_files()}")
    if any(report.skipped_row_count for report in reports):
        notes.append(_describe_skipped_rows(reports))
    unread_columns = _list_columns(report.unread_columns for report in reports)
    if unread_columns:
        read_columns = _list_columns(report.read_columns for report in reports)
        notes.append(
            f"reading {read_columns}, and not the text in {unread_columns}; "
            "--text-field, --question-field and --answer-field select columns"
        )
    return [f"{source.name}: {note}" for note in notes]


def check_fields_used(sources: Sequence[DataSource], config: DataConfig, base_config: DataConfig) -> None:
    """Raises `InputError` if `config` renames a field, and no table in `sources` is read from that field.

    A row falls back to its other fields, so a misspelled name would select other text without an error.

    Args:
        sources: The domains.
        config: The settings to check.
        base_config: The defaults, or the settings that a model was trained with. Their names need not occur,
            and neither does a default name.
    """
    unused_settings = [
        name
        for name in _FIELD_SETTINGS
        if getattr(config, name) not in (getattr(base_config, name), getattr(DataConfig, name))
    ]
    description = None
    for path in (path for source in sources if not source.is_text for path in source.files):
        if not unused_settings:
            return
        report = FileReport()
        with contextlib.closing(read_row_batches(path, config, report)) as batches:
            batch = next(batches, None)
        if batch is None:
            continue
        description = description or f"{path} has the fields {report.columns[:MAX_REPORTED_FIELDS]}"
        if batch.questions is not None:
            unused_settings = [name for name in unused_settings if name == "text_field"]
        elif find_keys(report.columns, config.text_field):
            unused_settings = [name for name in unused_settings if name != "text_field"]
    if description and unused_settings:
        settings = " and ".join(f"{name}={getattr(config, name)!r}" for name in unused_settings)
        raise InputError(f"no file is read with {settings}; {description}")
