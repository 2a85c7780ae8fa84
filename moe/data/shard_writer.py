"""Copies the rows of parts into shards. A shard is one split of one domain.

All shards of a split share its files, so that the number of descriptors does not grow with the number of domains:

    SPLIT.tokens   The concatenated documents. Each starts with the tokenizer's `document_prefix_ids`, and a row ends
                   with the EOS token; a chat has the tokens of its template instead. If that prefix is empty, an EOS
                   token precedes the first document of a shard.
    SPLIT.spans    Three int64 offsets into the shard's tokens per document: its first token, its first target and its
                   last token.
    SPLIT.mask     For a shard of chats, whether each token is a target.
    SPLIT.counts   For each shard, how often each token id is a target, as int64.

A target is a token that is included in the loss.
"""

import contextlib
from pathlib import Path

import msgspec
import numpy as np

from moe.data.dataset import Split
from moe.data.parts import Part, get_token_dtype
from moe.tokenization.tokenizer import Tokenizer

_ARRAY_NAMES = ("tokens", "spans", "mask", "counts")


class ShardMetadata(msgspec.Struct, frozen=True):
    """The properties of a shard.

    Attributes:
        dtype: The type of the token ids.
        scored_bytes: The UTF-8 size of the targets' text. An EOS token has no bytes.
        lossy_reason: Why the targets do not decode to their text, or None if they do.
        questions: Whether the documents are question-answer pairs.
        has_final_eos: Whether an EOS token is appended to each document.
        document_prefix_ids: The ids that start each document.
        prompt_prefix_ids: The ids that start each window inside a document.
        bos_token_id: The prompt for the first token of a document without a prefix.
        eos_token_id: The separator of documents without a prefix.
    """

    dtype: str
    scored_bytes: int
    lossy_reason: str | None
    questions: bool
    has_final_eos: bool
    document_prefix_ids: tuple[int, ...]
    prompt_prefix_ids: tuple[int, ...]
    bos_token_id: int
    eos_token_id: int


class StoredShard(msgspec.Struct, frozen=True):
    """A shard on disk.

    Attributes:
        split: The split, which names the files.
        metadata: The shard's properties.
        byte_ranges: The start and end offset of the shard in each file, by the file's suffix.
    """

    split: Split
    metadata: ShardMetadata
    byte_ranges: dict[str, tuple[int, int]]


def get_array_path(directory: Path, split: Split, array_name: str) -> Path:
    """Returns the file in `directory` that holds the array `array_name`, such as "tokens", of the shards of `split`."""
    return directory / f"{split}.{array_name}"


class ShardWriter(contextlib.ExitStack):
    """A context manager that appends one shard to the files of `split` in `directory`.

    Attributes:
        lossy_reason: The value for the shard's metadata.
    """

    def __init__(self, directory: Path, split: Split, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._split: Split = split
        self._tokenizer = tokenizer
        self._has_loss_mask = False
        self._files = {
            name: self.enter_context(get_array_path(directory, split, name).open("ab")) for name in _ARRAY_NAMES
        }
        self._start_offsets = {name: file.tell() for name, file in self._files.items()}
        self._target_counts = np.zeros(tokenizer.vocab_size, np.int64)
        self._open_span = np.zeros((0, 2), np.int64)  # the start of the last document, which a later part may continue
        self._token_count = 0
        self._text_bytes = 0
        self._appended_eos_count = 0
        self.lossy_reason: str | None = None
        if not tokenizer.document_prefix_ids:
            self._write_tokens(np.array([tokenizer.eos_token_id], get_token_dtype(tokenizer)))
        self._first_document_offset = self._token_count

    def _write_tokens(self, tokens: np.ndarray) -> None:
        self._files["tokens"].write(tokens.data)
        self._token_count += len(tokens)

    def _write_loss_mask(self, loss_mask: np.ndarray) -> None:
        if not self._has_loss_mask:
            self._files["mask"].write(bytes(self._first_document_offset))
            self._has_loss_mask = True
        self._files["mask"].write(loss_mask.data)

    def _write_spans(self, starts: np.ndarray) -> None:
        """Takes the `[documents, 2]` offsets of first tokens and first targets, and writes the spans that they end."""
        starts = np.concatenate([self._open_span, starts])
        self._files["spans"].write(np.column_stack([starts[:-1], starts[1:, 0] - 1]).tobytes())
        self._open_span = starts[-1:]

    def write_part(self, part: Part, target_counts: np.ndarray) -> None:
        """Appends all rows of `part`. `target_counts` is the result of its `count_targets`."""
        token_counts = part.rows["token_count"]
        first_tokens = self._token_count + np.cumsum(token_counts) - token_counts
        starts = np.stack([first_tokens, first_tokens + part.rows["prompt_length"]], axis=1)
        self._write_spans(starts[(token_counts > 0) & ~part.rows["is_continuation"]])
        self._write_tokens(part.tokens)
        if part.loss_mask is not None:
            self._write_loss_mask(part.loss_mask)
        self._target_counts += target_counts
        self._text_bytes += int(part.rows["scored_bytes"].sum())
        self._appended_eos_count += int(part.rows["has_eos"].sum())

    def _count_scored_bytes(self) -> int:
        """Returns the size of the text without the EOS tokens that it spells out, such as "<|endoftext|>"."""
        eos_token_id = self._tokenizer.eos_token_id
        literal_eos_count = int(self._target_counts[eos_token_id]) - self._appended_eos_count
        if literal_eos_count == 0 or self._has_loss_mask:  # a chat's size already excludes them
            return self._text_bytes
        return self._text_bytes - literal_eos_count * len(self._tokenizer.decode([eos_token_id]).encode())

    def finalize_shard(self, *, has_questions: bool) -> StoredShard | None:
        """Completes the shard and returns it, or returns None if it has no token to predict.

        Training predicts a token only from another token of its document.
        """
        if not self._target_counts.any() or not len(self._open_span):
            return None
        if self._split == "train" and self._token_count - self._first_document_offset < 2:
            return None
        self._write_spans(np.full((1, 2), self._token_count))
        self._files["counts"].write(self._target_counts.data)
        metadata = ShardMetadata(
            dtype=get_token_dtype(self._tokenizer).name,
            scored_bytes=self._count_scored_bytes(),
            lossy_reason=self.lossy_reason,
            questions=has_questions,
            has_final_eos=self._appended_eos_count > 0,
            document_prefix_ids=self._tokenizer.document_prefix_ids,
            prompt_prefix_ids=self._tokenizer.prompt_prefix_ids,
            bos_token_id=self._tokenizer.bos_token_id,
            eos_token_id=self._tokenizer.eos_token_id,
        )
        byte_ranges = {name: (self._start_offsets[name], file.tell()) for name, file in self._files.items()}
        return StoredShard(self._split, metadata, byte_ranges)
