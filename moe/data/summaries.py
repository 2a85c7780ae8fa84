"""The files of a domain, and what one pass over them finds: their digests, sizes and row hashes."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from moe.config.schema import DataConfig
from moe.data.formats import get_compression, get_format
from moe.data.parts import read_row_table
from moe.data.readers import FileReport, RowBatch, read_row_batches
from moe.data.sources import DataSource
from moe.errors import InputError
from moe.storage.hashing import FileState, hash_json
from moe.tokenization.prompt_format import ContentKind

DIGEST_LENGTH = 16
_GROUP_BYTES = 8 << 20
_GROUP_FILES = 512
_TYPICAL_COMPRESSION_RATIO = 3
_TYPICAL_PARQUET_RATIO = 2


@dataclass(frozen=True, eq=False)
class DomainFiles:
    """The input of one domain.

    Attributes:
        label: Names the domain in an error: the path of its only file, or else its name.
        paths: The files.
        states: The state of each file.
        is_test: Whether the domain is entirely test data.
        is_text: Whether the files are text files. Otherwise they contain rows.
        kind: The content of all files.
    """

    label: str
    paths: Sequence[Path]
    states: Sequence[FileState]
    is_test: bool
    is_text: bool
    kind: ContentKind

    @property
    def is_single_text(self) -> bool:
        """Whether the domain is one text file, which is one document without an EOS token."""
        return self.kind == "text"

    def iter_groups(self) -> Iterator["FileGroup"]:
        """Divides the files into groups of consecutive files, which do not depend on the number of threads or hosts."""
        start = 0
        size_bytes = 0
        for stop, state in enumerate(self.states, 1):
            size_bytes += state.size_bytes
            if size_bytes >= _GROUP_BYTES or stop - start == _GROUP_FILES or stop == len(self.states):
                yield FileGroup(self, range(start, stop), size_bytes)
                start = stop
                size_bytes = 0


def get_row_kind(batch: RowBatch) -> ContentKind:
    """Returns what the rows of `batch` are."""
    if batch.chats is not None:
        return "chats"
    return "documents" if batch.questions is None else "questions"


def _find_content_kind(source: DataSource, config: DataConfig) -> ContentKind:
    if source.is_text:
        return "text" if len(source.files) == 1 else "documents"
    for path in source.files:
        with contextlib.closing(read_row_batches(path, config)) as batches:
            for batch in batches:
                return get_row_kind(batch)
    return "documents"  # there is no row, which `summarize_domain` reports


def inspect_domain(
    source: DataSource, states: Sequence[FileState], config: DataConfig, *, is_test: bool
) -> DomainFiles:
    """Returns the description of `source`, whose first rows determine its kind."""
    label = str(source.files[0]) if len(source.files) == 1 else source.name
    return DomainFiles(label, source.files, states, is_test, source.is_text, _find_content_kind(source, config))


class FileGroup(NamedTuple):
    """The files of `domain` that one job reads."""

    domain: DomainFiles
    file_indices: range
    size_bytes: int

    def estimate_stored_bytes(self, char_count: int) -> int:
        """Returns the size that `char_count` characters typically have in these files, for the progress display."""
        path = self.domain.paths[self.file_indices[-1]]
        if get_compression(path):
            return char_count // _TYPICAL_COMPRESSION_RATIO
        return char_count // _TYPICAL_PARQUET_RATIO if get_format(path) == "parquet" else char_count

    def compute_key(self, *settings: object) -> str:
        """Returns the key of a job on these files whose result also depends on `settings`."""
        states = [self.domain.states[file_index] for file_index in self.file_indices]
        return hash_json([states, self.domain.kind, self.domain.is_test, len(self.domain.paths), settings])


class FileSummary(msgspec.Struct, frozen=True):
    """The statistics of one file.

    Attributes:
        digest: A hash of the normalized content. It is empty for a file of rows in a training domain of several files,
            where `DomainSummary` derives a cheaper one from the row table.
        exact_digest: A hash of the content that is tokenized, independent only of BOMs and line endings.
        char_count: The number of normalized characters of a text file.
        exact_char_count: The number of characters of a text file.
        text_hash: The row hash of the whole of a text file.
        row_count: The number of rows that were read.
        report: What the reader of a table skipped.
    """

    digest: str
    exact_digest: str
    char_count: int = 0
    exact_char_count: int = 0
    text_hash: int = 0
    row_count: int = 0
    report: FileReport | None = None


@dataclass(frozen=True, eq=False)
class DomainSummary:
    """The statistics of a domain that splitting requires.

    Attributes:
        files: The input.
        file_summaries: The summary of each file.
        part_paths: The parts that hold the row tables. Text files have none.
        char_count: The number of characters, which are normalized unless there are several text files.
        digest: The `digest` of the only file, or else a hash of the content that does not depend on how rows are
            divided into files.
        exact_digest: The `exact_digest` of the only file, or else a hash of the content that is tokenized.
        file_digests: For each non-empty file, the digests by which a domain of one or of several files identifies it.
    """

    files: DomainFiles
    file_summaries: Sequence[FileSummary]
    part_paths: Sequence[Path]
    char_count: int
    digest: str
    exact_digest: str
    file_digests: Sequence[tuple[str, ...]]

    def read_distinct_hashes(self) -> np.ndarray:
        """Returns the sorted, distinct hashes of the rows, or of the files of a domain of several text files."""
        if self.files.is_text:
            files = () if self.files.is_single_text else self.file_summaries
            return np.unique(np.array([file.text_hash for file in files if file.char_count], np.uint64))
        tables = map(read_row_table, self.part_paths)
        hashes = np.concatenate([rows["hash"][rows["char_count"] > 0] for rows in tables])
        hashes.sort()  # in place, unlike `np.unique`
        is_first = np.ones(len(hashes), bool)
        is_first[1:] = hashes[1:] != hashes[:-1]
        return hashes[is_first]


class _Statistics(NamedTuple):
    char_count: int
    digest: str
    exact_digest: str
    file_digests: list[tuple[str, ...]]


def _summarize_text_files(file_summaries: Sequence[FileSummary]) -> _Statistics:
    files = [file for file in file_summaries if file.char_count]
    return _Statistics(
        char_count=sum(file.char_count if len(file_summaries) == 1 else file.exact_char_count for file in files),
        digest=hash_json([file.digest for file in files]),
        exact_digest=hash_json([file.exact_digest for file in files]),
        file_digests=[(file.digest,) for file in files],
    )


def _summarize_rows(file_summaries: Sequence[FileSummary], part_paths: Sequence[Path]) -> _Statistics:
    """Computes the statistics from the row tables, whose hashes and checksums represent the content."""
    tables = map(read_row_table, part_paths)
    domain_hash = hashlib.sha256()
    char_count = 0
    file_digests = []
    pending_keys = np.zeros((0, 2), "<u8")
    for file in file_summaries:
        file_hash = hashlib.sha256()
        remaining_count = file.row_count
        while remaining_count:
            if not len(pending_keys):
                rows = next(tables)
                char_count += int(rows["char_count"].sum())
                pending_keys = np.stack([rows["hash"], rows["checksum"]], axis=1, dtype="<u8")
                domain_hash.update(pending_keys)
            file_keys, pending_keys = np.split(pending_keys, [remaining_count])
            file_hash.update(file_keys)
            remaining_count -= len(file_keys)
        if file.row_count:
            file_digests.append(tuple(filter(None, (file.digest, file_hash.hexdigest()[:DIGEST_LENGTH]))))
    digest = domain_hash.hexdigest()[:DIGEST_LENGTH]
    return _Statistics(char_count, digest, digest, file_digests)


def summarize_domain(
    files: DomainFiles, file_summaries: Sequence[FileSummary], part_paths: Sequence[Path]
) -> DomainSummary:
    """Combines the summaries and the parts of `files`. Raises `InputError` if all files are empty."""
    statistics = _summarize_text_files(file_summaries) if files.is_text else _summarize_rows(file_summaries, part_paths)
    if not statistics.file_digests:
        raise InputError(f"{files.label} is empty")
    if len(file_summaries) == 1:
        statistics = statistics._replace(digest=file_summaries[0].digest, exact_digest=file_summaries[0].exact_digest)
    return DomainSummary(files, file_summaries, part_paths, *statistics)
