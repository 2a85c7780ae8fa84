"""A part: the tokens of consecutive rows of one domain, before they are assigned to splits.

A row of a part is a row of a data file, or a chunk of a text file. A part's file holds the row count, the token count,
the row table, the tokens and, for chats, the loss mask.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash

from moe.tokenization.chunking import EncodedBatch
from moe.tokenization.tokenizer import Tokenizer

ROW_DTYPE = np.dtype(
    [
        ("hash", np.uint64),  # the result of `hash_texts`, for a row of a data file
        ("checksum", np.uint64),  # of the UTF-8 of the scored text
        ("char_count", np.int64),  # of the normalized form
        ("scored_bytes", np.int64),
        ("token_count", np.int64),  # 0 if the row is not a document, because it has nothing to predict
        ("prompt_length", np.int32),  # the tokens before the first target
        ("split", np.uint8),  # the index in `SPLITS`, for a chunk of a text file
        ("is_continuation", bool),  # whether the row continues the document of the previous row
        ("has_eos", bool),  # whether an EOS token was appended to the text
    ],
    align=True,
)
_HEADER_BYTES = 16
_PART_CHARS = 2 << 20

compute_checksum = xxhash.xxh3_64_intdigest


def group_into_parts[Item](items: Iterable[Item], count_chars: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yields consecutive `items` in lists of about `_PART_CHARS` characters."""
    part_items = []
    char_count = 0
    for item in items:
        part_items.append(item)
        char_count += count_chars(item)
        if char_count >= _PART_CHARS:
            yield part_items
            part_items = []
            char_count = 0
    if part_items:
        yield part_items


def create_row_table(encoded_texts: Sequence[bytes]) -> np.ndarray:
    """Returns a row table with the `checksum` and `scored_bytes` of the UTF-8 `encoded_texts`, and zeros elsewhere."""
    rows = np.zeros(len(encoded_texts), ROW_DTYPE)
    rows["checksum"] = np.fromiter(map(compute_checksum, encoded_texts), np.uint64, len(rows))
    rows["scored_bytes"] = np.fromiter(map(len, encoded_texts), np.int64, len(rows))
    return rows


def get_token_dtype(tokenizer: Tokenizer) -> np.dtype:
    """Returns the type in which the ids of `tokenizer` are stored."""
    return np.dtype(np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32)


def read_row_table(path: Path) -> np.ndarray:
    """Returns the `rows` of the part in `path`, without reading its tokens."""
    with path.open("rb") as file:
        row_count, _ = np.frombuffer(file.read(_HEADER_BYTES), np.int64)
        return np.frombuffer(file.read(int(row_count) * ROW_DTYPE.itemsize), ROW_DTYPE)


class Part(NamedTuple):
    """The contents of a part.

    Attributes:
        rows: The `[rows]` table of `ROW_DTYPE`.
        tokens: The concatenated ids of the rows, with their special tokens.
        loss_mask: Whether each token is a target, or None if all after each row's `prompt_length` are.
    """

    rows: np.ndarray
    tokens: np.ndarray
    loss_mask: np.ndarray | None = None

    def to_bytes(self) -> bytes:
        """Returns the contents of the part's file."""
        arrays = [np.array([len(self.rows), len(self.tokens)], np.int64), self.rows, self.tokens, self.loss_mask]
        return b"".join(array.view(np.uint8).data for array in arrays if array is not None)

    @classmethod
    def from_file(cls, path: Path, token_dtype: np.dtype) -> Self:
        """Reads the part in `path`, whose ids have the type `token_dtype`."""
        content = path.read_bytes()
        row_count, token_count = np.frombuffer(content, np.int64, 2)
        rows = np.frombuffer(content, ROW_DTYPE, row_count, _HEADER_BYTES)
        tokens = np.frombuffer(content, token_dtype, token_count, _HEADER_BYTES + rows.nbytes)
        loss_mask = np.frombuffer(content, bool, offset=_HEADER_BYTES + rows.nbytes + tokens.nbytes)
        return cls(rows, tokens, loss_mask if len(loss_mask) else None)

    def select_rows(self, is_selected: np.ndarray) -> "Part":
        """Returns the part that has only the rows of the mask `is_selected`, which selects at least one."""
        if is_selected.all():
            return self
        # Copying each run of selected rows is several times faster than indexing with a mask.
        boundaries = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
        offsets = np.concatenate([[0], np.cumsum(self.rows["token_count"])])[boundaries]
        runs = [slice(start, end) for start, end in offsets.reshape(-1, 2).tolist()]
        tokens = np.concatenate([self.tokens[run] for run in runs])
        loss_mask = None if self.loss_mask is None else np.concatenate([self.loss_mask[run] for run in runs])
        return Part(self.rows[is_selected], tokens, loss_mask)

    def count_targets(self, vocab_size: int) -> np.ndarray:
        """Returns the `[vocab_size]` number of times that each id is a target."""
        if self.loss_mask is not None:
            return np.bincount(self.tokens[self.loss_mask], minlength=vocab_size)
        prompt_lengths = self.rows["prompt_length"]
        target_lengths = self.rows["token_count"] - prompt_lengths
        earlier_target_counts = np.repeat(np.cumsum(target_lengths) - target_lengths, prompt_lengths)
        prompt_ids = self.tokens[earlier_target_counts + np.arange(len(earlier_target_counts))]
        return np.bincount(self.tokens, minlength=vocab_size) - np.bincount(prompt_ids, minlength=vocab_size)


def add_special_tokens(rows: np.ndarray, batch: EncodedBatch, tokenizer: Tokenizer) -> Part:
    """Returns the part of `rows` whose texts have the ids `batch`, and completes the lengths in `rows`.

    A row that starts a document gets the tokenizer's `document_prefix_ids`, and one with `has_eos` gets the EOS token.
    """
    prefix_ids = tokenizer.document_prefix_ids
    is_first = ~rows["is_continuation"]
    if not prefix_ids:
        rows["has_eos"] &= ~is_first | (batch.lengths > 0)  # a lossy tokenizer may drop the whole text
    rows["prompt_length"] += is_first * len(prefix_ids)
    rows["token_count"] = is_first * len(prefix_ids) + batch.lengths + rows["has_eos"]
    dtype = get_token_dtype(tokenizer)
    no_ids = np.zeros(0, dtype)
    prefix = np.array(prefix_ids, dtype)
    suffix = np.array([tokenizer.eos_token_id], dtype)
    text_arrays = batch._replace(ids=batch.ids.astype(dtype)).split_ids()
    arrays: list[np.ndarray] = []
    for ids, has_prefix, has_eos in zip(text_arrays, is_first.tolist(), rows["has_eos"].tolist(), strict=True):
        arrays += (prefix if has_prefix else no_ids, ids, suffix if has_eos else no_ids)
    return Part(rows, np.concatenate(arrays))
