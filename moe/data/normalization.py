"""The normalized form of a data file: no blank lines, a final newline, and no whitespace around questions and answers.

It is never trained on or scored. It determines a file's digest, its split boundaries and the merges of a trained BPE,
so that these are the same for copies of a file that differ only in such whitespace. Workdirs and checkpoints store
them, so the normalized form must never change.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from moe.config.schema import DataConfig
from moe.data import readers
from moe.data.readers import RowBatch

_BLANK_LINES_PATTERN = re.compile(r"\n\s*\n")


class TextBlock(NamedTuple):
    """A block of a text file in both forms."""

    previous_character: str
    exact: str
    normalized: str

    def find_exact_offset(self, normalized_offset: int) -> int:
        """Returns the offset in `exact` of the character at `normalized_offset` in `normalized`."""
        offset = normalized_offset
        for match in _BLANK_LINES_PATTERN.finditer(self.previous_character + self.exact):
            if match.start() > offset:
                break
            offset += len(match.group()) - 1
        return min(offset, len(self.exact))


def iter_text_blocks(path: Path, config: DataConfig) -> Iterator[TextBlock]:
    """Yields the blocks of the text file `path` with their normalized form."""
    previous_character = "\n"
    for block in readers.read_text_blocks(path, config):
        # A block below the maximum size lacks a final newline only at the end of the file.
        is_unterminated = len(block) < 2 * readers.BLOCK_CHARS and not block.endswith("\n")
        terminated_block = block + "\n" if is_unterminated else block
        normalized = _BLANK_LINES_PATTERN.sub("\n", previous_character + terminated_block)[1:]
        yield TextBlock(previous_character, block, normalized)
        previous_character = block[-1]


def find_exact_offsets(path: Path, normalized_offsets: Sequence[int], config: DataConfig) -> list[int]:
    """Maps the ascending `normalized_offsets` to character offsets in the text file `path`."""
    exact_offsets = []
    exact_start = 0
    normalized_start = 0
    for block in iter_text_blocks(path, config):
        for offset in normalized_offsets:
            if 0 <= offset - normalized_start < len(block.normalized):
                exact_offsets.append(exact_start + block.find_exact_offset(offset - normalized_start))
        exact_start += len(block.exact)
        normalized_start += len(block.normalized)
    return exact_offsets


def normalize_batch(batch: RowBatch) -> RowBatch:
    """Returns the normalized form of the rows of `batch`. Plain text that is only whitespace becomes empty."""
    if batch.questions is not None:
        return RowBatch([text.strip() for text in batch.texts], [question.strip() for question in batch.questions])
    return batch._replace(texts=["" if text.isspace() else text for text in batch.texts])
