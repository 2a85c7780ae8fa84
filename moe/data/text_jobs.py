"""The jobs that summarize text files, and that tokenize them once their splits are known."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from moe.config.schema import DataConfig
from moe.data.dataset import SPLITS, Split
from moe.data.job_runner import JobContext
from moe.data.normalization import iter_text_blocks
from moe.data.parts import add_special_tokens, create_row_table, group_into_parts
from moe.data.readers import read_text_blocks
from moe.data.row_hashes import TextHasher
from moe.data.splits import Segments
from moe.data.summaries import DIGEST_LENGTH, FileGroup, FileSummary
from moe.errors import InputError
from moe.tokenization.chunking import EncodedBatch, iter_independent_chunks
from moe.tokenization.tokenizer import Tokenizer

_SLICE_CHARS = 1 << 16  # also the unit in which a text file is sampled to train a BPE, so it must not change
_CHUNK_CHARS = 1 << 19


def iter_segment_slices(path: Path, blocks: Iterator[str], segments: Segments) -> Iterator[tuple[Split, str]]:
    """Divides `blocks`, the text of `path`, into `segments`, and yields each in slices of equal size."""
    buffer = ""
    offset = 0
    for split, char_count in segments.items():
        for slice_start in range(0, char_count, _SLICE_CHARS):
            slice_length = min(_SLICE_CHARS, char_count - slice_start)
            while len(buffer) - offset < slice_length:
                block = next(blocks, None)
                if block is None:
                    raise InputError(f"{path} changed while it was being read")
                buffer = buffer[offset:] + block
                offset = 0
            yield split, buffer[offset : offset + slice_length]
            offset += slice_length


@dataclass(frozen=True, eq=False)
class TextSummaryJob:
    """A `Job` that has no parts, and whose summary is the `FileSummary` of each text file in `group`."""

    group: FileGroup
    config: DataConfig

    @functools.cached_property
    def key(self) -> str:
        return self.group.compute_key("summary")

    @property
    def size_bytes(self) -> int:
        return self.group.size_bytes

    def submit_tasks(self, context: JobContext) -> bytes:
        paths = self.group.domain.paths
        return msgspec.msgpack.encode(
            [self._summarize_file(paths[index], context) for index in self.group.file_indices]
        )

    def _summarize_file(self, path: Path, context: JobContext) -> FileSummary:
        content_hash = hashlib.sha256()
        exact_hash = hashlib.sha256()
        text_hasher = TextHasher()
        char_count = 0
        exact_char_count = 0
        has_text = False
        for block in iter_text_blocks(path, self.config):
            content_hash.update(block.normalized.encode())
            exact_hash.update(block.exact.encode())
            text_hasher.add_block(block.exact)
            char_count += len(block.normalized)
            exact_char_count += len(block.exact)
            has_text = has_text or not block.exact.isspace()
            context.add_progress(self.group.estimate_stored_bytes(len(block.exact)))
        return FileSummary(
            digest=content_hash.hexdigest()[:DIGEST_LENGTH],
            exact_digest=exact_hash.hexdigest()[:DIGEST_LENGTH],
            char_count=char_count if has_text else 0,
            exact_char_count=exact_char_count,
            text_hash=text_hasher.get_hash(),
        )


class _Chunk(NamedTuple):
    """A row of a part: text that can be tokenized independently of the rest of its document."""

    split: Split
    anchor: str
    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True, eq=False)
class TextJob:
    """A `Job` that tokenizes each segment of the text files in `group` as one document.

    Attributes:
        group: The files.
        config: The settings for reading them.
        segments: The segments of each file.
        tokenizer: The tokenizer.
        tokenizer_key: A hash of `tokenizer`.
    """

    group: FileGroup
    config: DataConfig
    segments: Sequence[Segments]
    tokenizer: Tokenizer
    tokenizer_key: str

    @functools.cached_property
    def key(self) -> str:
        return self.group.compute_key(self.segments, self.tokenizer_key)

    @property
    def size_bytes(self) -> int:
        return self.group.size_bytes

    def submit_tasks(self, context: JobContext) -> bytes:
        for chunks in self._iter_part_chunks():
            context.add_progress(self.group.estimate_stored_bytes(sum(len(chunk.text) for chunk in chunks)))
            context.submit_task(functools.partial(self._encode_chunks, chunks))
        return b""

    def read_part_texts(self, part_index: int) -> list[str]:
        """Reads the text of each row of one part again."""
        return [chunk.text for chunk in next(itertools.islice(self._iter_part_chunks(), part_index, None))]

    def _iter_document_chunks(self, split: Split, slices: Iterable[str]) -> Iterator[_Chunk]:
        chunks = iter_independent_chunks(self.tokenizer.encode, slices, _CHUNK_CHARS)
        for index, (chunk, next_chunk) in enumerate(itertools.pairwise(itertools.chain(chunks, [None]))):
            assert chunk is not None
            yield _Chunk(split, *chunk, is_first=index == 0, is_last=next_chunk is None)

    def _iter_chunks(self) -> Iterator[_Chunk]:
        for file_index, segments in zip(self.group.file_indices, self.segments, strict=True):
            path = self.group.domain.paths[file_index]
            slices = iter_segment_slices(path, read_text_blocks(path, self.config), segments)
            for split, split_slices in itertools.groupby(slices, key=lambda item: item[0]):
                yield from self._iter_document_chunks(split, (text for _, text in split_slices))

    def _iter_part_chunks(self) -> Iterator[list[_Chunk]]:
        return group_into_parts(self._iter_chunks(), lambda chunk: len(chunk.text))

    def _encode_chunks(self, chunks: Sequence[_Chunk]) -> bytes:
        rows = create_row_table([chunk.text.encode() for chunk in chunks])
        rows["split"] = [SPLITS.index(chunk.split) for chunk in chunks]
        rows["is_continuation"] = [not chunk.is_first for chunk in chunks]
        rows["has_eos"] = [chunk.is_last and not self.group.domain.is_single_text for chunk in chunks]
        anchored_ids = self.tokenizer.encode_batch([chunk.anchor + chunk.text for chunk in chunks]).split_ids()
        anchor_lengths = {anchor: len(self.tokenizer.encode(anchor)) for anchor in {chunk.anchor for chunk in chunks}}
        arrays = [ids[anchor_lengths[chunk.anchor] :] for chunk, ids in zip(chunks, anchored_ids, strict=True)]
        return add_special_tokens(rows, EncodedBatch.from_arrays(arrays), self.tokenizer).to_bytes()
