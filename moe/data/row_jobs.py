"""The job that reads tables, and stores the hashes and tokens of their rows in parts."""

import functools
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from moe.config.schema import DataConfig
from moe.data.job_runner import JobContext
from moe.data.normalization import normalize_batch
from moe.data.parts import group_into_parts
from moe.data.readers import FileReport, RowBatch, read_row_batches
from moe.data.row_encoding import FileBatch, concatenate_batches, encode_rows
from moe.data.summaries import DIGEST_LENGTH, FileGroup, FileSummary, get_row_kind
from moe.errors import InputError
from moe.tokenization.tokenizer import Tokenizer


def _iter_questions_and_texts(batch: RowBatch) -> Iterator[tuple[str, str]]:
    return zip(batch.questions or itertools.repeat(""), batch.texts, strict=False)


def _serialize_rows(batch: RowBatch) -> bytes:
    rows = _iter_questions_and_texts(batch)
    return "".join([f"{question}\0{text}\0" for question, text in rows if question or text]).encode()


class _FileDigests:
    """The SHA-256 of a table's rows, and of their normalized form. Workdirs store both, so they must not change."""

    def __init__(self) -> None:
        self.normalized_hash = hashlib.sha256()
        self.exact_hash = self.normalized_hash  # the same object, until the forms differ

    def add_batch(self, batch: RowBatch) -> None:
        normalized = normalize_batch(batch)
        if self.exact_hash is self.normalized_hash and normalized != batch:
            self.exact_hash = self.normalized_hash.copy()
        self.normalized_hash.update(_serialize_rows(normalized))
        if self.exact_hash is not self.normalized_hash:
            self.exact_hash.update(_serialize_rows(batch))


@dataclass(frozen=True, eq=False)
class RowJob:
    """A `Job` whose parts hold the rows of the tables in `group`, and whose summary is each file's `FileSummary`.

    Attributes:
        group: The files.
        config: The settings for reading them.
        tokenizer: The tokenizer, or None for parts without tokens.
        tokenizer_key: A hash of `tokenizer`.
    """

    group: FileGroup
    config: DataConfig
    tokenizer: Tokenizer | None
    tokenizer_key: str

    @functools.cached_property
    def key(self) -> str:
        return self.group.compute_key(self.tokenizer_key)

    @property
    def size_bytes(self) -> int:
        return self.group.size_bytes

    def submit_tasks(self, context: JobContext) -> bytes:
        summaries: list[FileSummary] = []
        for batches in self._iter_part_batches(summaries):
            context.add_progress(self.group.estimate_stored_bytes(sum(batch.count_chars() for batch in batches)))
            context.submit_task(functools.partial(self._encode_part, batches, context))
        return msgspec.msgpack.encode(summaries)

    def read_part_texts(self, part_index: int) -> list[str]:
        """Reads the scored text of each row of one part again."""
        return concatenate_batches(next(itertools.islice(self._iter_part_batches([]), part_index, None))).texts

    def iter_normalized_texts(self) -> Iterator[list[str]]:
        """Yields, for each part, the text of each row that a BPE is trained on."""
        for batches in self._iter_part_batches([]):
            batch = normalize_batch(concatenate_batches(batches))
            if batch.chats is None:
                yield [f"{question}\n{text}" for question, text in _iter_questions_and_texts(batch)]
            else:
                yield ["\n".join(message.get("content") or "" for message in chat.messages) for chat in batch.chats]

    def _encode_part(self, batches: list[FileBatch], context: JobContext) -> bytes:
        return encode_rows(batches, self.tokenizer, context.check_cancelled).to_bytes()

    def _iter_part_batches(self, summaries: list[FileSummary]) -> Iterator[list[FileBatch]]:
        return group_into_parts(self._iter_batches(summaries), FileBatch.count_chars)

    def _iter_batches(self, summaries: list[FileSummary]) -> Iterator[FileBatch]:
        """Yields the rows of the files, and appends the summary of each file to `summaries` at its end."""
        domain = self.group.domain
        for file_index in self.group.file_indices:
            path = domain.paths[file_index]
            report = FileReport()
            digests = _FileDigests() if domain.is_test or len(domain.paths) == 1 else None
            row_count = 0
            for batch in read_row_batches(path, self.config, report):
                if get_row_kind(batch) != domain.kind:
                    raise InputError(
                        f"{path} has {get_row_kind(batch)}, and an earlier file of {domain.label} has {domain.kind}; "
                        "pass them as separate domains"
                    )
                if digests is not None:
                    digests.add_batch(batch)
                yield FileBatch(path, row_count, batch)
                row_count += len(batch.texts)
            summaries.append(
                FileSummary(
                    digest="" if digests is None else digests.normalized_hash.hexdigest()[:DIGEST_LENGTH],
                    exact_digest="" if digests is None else digests.exact_hash.hexdigest()[:DIGEST_LENGTH],
                    row_count=row_count,
                    report=report,
                )
            )
