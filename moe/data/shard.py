"""A shard, which is one split of one domain as tokens on disk, and its evaluation windows.

Every window starts as a prompt does. If the tokenizer adds a prefix to a prompt, such as a BOS token, that prefix
replaces the first tokens of a window that starts inside a document.
"""

import functools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moe.data.dataset import CONTEXT_TARGET, IGNORED_TARGET, Batch, RowMaskFunction, Window, select_all_rows
from moe.data.shard_writer import ShardMetadata
from moe.data.windows import DisjointWindows, EvaluationWindows, LazyWindows, round_up_to_power_of_two

_MAX_RESIDENT_BYTES = 32 << 20
_SINGLE_TOKEN_ROWS = 64  # in a batch of windows of one token


@dataclass(frozen=True, eq=False)
class Shard:
    """A `Domain` that reads a memory-mapped shard directory.

    Attributes:
        name: The name of the domain.
        metadata: The shard's sizes and special tokens.
        tokens: The token ids of all documents.
        spans: The `[documents, 3]` offsets of each document's first token, first target and last token.
        target_counts: The `[vocab_size]` number of times that each token id is a target.
        memory_map: The mapping that backs `tokens`.
        loss_mask: Whether each of `tokens` may be a target, or None if `spans` alone determines the targets.
    """

    name: str
    metadata: ShardMetadata
    tokens: np.ndarray
    spans: np.ndarray
    target_counts: np.ndarray
    memory_map: mmap.mmap
    loss_mask: np.ndarray | None = None

    @property
    def questions(self) -> bool:
        return self.metadata.questions

    @property
    def scored_bytes(self) -> int:
        return self.metadata.scored_bytes

    @property
    def lossy_reason(self) -> str | None:
        return self.metadata.lossy_reason

    def release_pages(self) -> None:
        """Releases the mapped pages of a large shard, which would otherwise accumulate in the resident set."""
        if len(self.memory_map) > _MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self.memory_map.madvise(mmap.MADV_DONTNEED)

    def get_window_prefix(self, start: int, first_token: int) -> tuple[int, ...]:
        """Returns the ids that replace the first inputs of a window at `start`, in the document at `first_token`."""
        if start < first_token:
            return (self.metadata.bos_token_id,)  # as generation does for an empty prompt
        return self.metadata.prompt_prefix_ids if start > first_token else ()

    def copy_window(
        self,
        batch: Batch[np.ndarray],
        row: int,
        column: int,
        start: int,
        length: int,
        first_target: int,
        prefix_ids: tuple[int, ...],
    ) -> None:
        """Copies `length` tokens at `start` to `batch[row, column:]`, with `prefix_ids` in place of the first inputs.

        The loss mask starts at token `first_target`.
        """
        end_column = column + length
        inputs = batch.inputs[row, column:end_column]
        inputs[:] = self.tokens[start : start + length]
        if prefix_ids:
            inputs[: len(prefix_ids)] = prefix_ids[:length]
        batch.targets[row, column:end_column] = self.tokens[start + 1 : start + 1 + length]
        batch.attention_mask[row, column:end_column] = True
        batch.loss_mask[row, column + max(0, first_target - 1 - start) : end_column] = True
        if self.loss_mask is not None:
            batch.loss_mask[row, column:end_column] &= self.loss_mask[start + 1 : start + 1 + length]

    def get_truncated_question_fraction(self, context_length: int) -> float:
        first_tokens, first_targets, _ = self.spans.T
        return float(np.mean(first_targets - first_tokens > context_length))

    def _get_batch_shape(self, context_length: int, batch_tokens: int) -> tuple[int, int]:
        """Returns the row count and the sequence length of an evaluation batch."""
        first_tokens, _, last_tokens = self.spans.T
        max_document_length = max(1, int((last_tokens - first_tokens).max()))
        sequence_length = min(context_length, round_up_to_power_of_two(max_document_length))
        return max(1, batch_tokens // sequence_length), sequence_length

    def iter_batches(
        self, context_length: int, batch_tokens: int, get_local_row_mask: RowMaskFunction = select_all_rows
    ) -> Iterator[tuple[Batch[np.ndarray], np.ndarray]]:
        windows = EvaluationWindows(self.spans, context_length)
        is_single_token = windows.locate_windows(np.arange(windows.window_count)).lengths == 1
        shape = self._get_batch_shape(context_length, batch_tokens)
        yield from self._iter_window_batches(windows, np.flatnonzero(~is_single_token), shape, get_local_row_mask)
        # Each document may have such a window, so padding them to the full length could double the time.
        shape = (_SINGLE_TOKEN_ROWS, 1)
        yield from self._iter_window_batches(windows, np.flatnonzero(is_single_token), shape, get_local_row_mask)

    def _iter_window_batches(
        self,
        windows: EvaluationWindows,
        indices: np.ndarray,
        shape: tuple[int, int],
        get_local_row_mask: RowMaskFunction,
    ) -> Iterator[tuple[Batch[np.ndarray], np.ndarray]]:
        row_count, sequence_length = shape
        for offset in range(0, len(indices), row_count):
            locations = windows.locate_windows(indices[offset : offset + row_count])
            batch = Batch.create_empty(row_count, sequence_length)
            local_row_mask = get_local_row_mask(row_count)
            first_tokens = self.spans[locations.documents, 0]
            rows = np.stack([locations.starts, locations.lengths, first_tokens, locations.first_targets], axis=1)
            for row, (start, length, first_token, first_target) in enumerate(rows.tolist()):
                if local_row_mask[row]:
                    prefix_ids = self.get_window_prefix(start, first_token)
                    self.copy_window(batch, row, 0, start, length, first_target, prefix_ids)
                    batch.targets[row, : locations.context_counts[row]] = CONTEXT_TARGET
            self.release_pages()
            yield batch, np.pad(locations.documents, (0, row_count - len(rows)))

    def _get_disjoint_windows(self, max_length: int) -> DisjointWindows:
        """Returns windows over each document as a prompt: without a final EOS, or a BOS that prompts lack."""
        metadata = self.metadata
        prefix_length = len(metadata.prompt_prefix_ids)
        skipped_count = 0 if metadata.questions else len(metadata.document_prefix_ids) - prefix_length
        offsets = np.array([skipped_count, 0, 0 if metadata.has_final_eos else 1])
        return DisjointWindows(self.spans + offsets, max_length, prefix_length)

    def get_windows(
        self, max_length: int, *, overlap: bool = True, indices: np.ndarray | None = None
    ) -> Sequence[Window]:
        windows = EvaluationWindows(self.spans, max_length) if overlap else self._get_disjoint_windows(max_length)
        if indices is None:
            indices = np.arange(windows.window_count)
        return LazyWindows(indices, functools.partial(self._read_windows, windows))

    def _read_windows(self, windows: EvaluationWindows | DisjointWindows, indices: np.ndarray) -> Iterator[Window]:
        locations = windows.locate_windows(indices)
        rows = zip(np.array(locations).T.tolist(), self.spans[locations.documents].tolist(), strict=True)
        for (document, start, length, first_target, context_count), (first_token, _, last_token) in rows:
            ids = self.tokens[start : start + length].astype(np.int32)
            prefix_ids = self.get_window_prefix(start, first_token)
            if prefix_ids:
                ids[: len(prefix_ids)] = prefix_ids[:length]
            targets = np.full(length, IGNORED_TARGET, np.int32)
            scored_range = slice(first_target, min(start + length, last_token) + 1)
            scored_ids = self.tokens[scored_range].astype(np.int32)
            if self.loss_mask is not None:
                scored_ids = np.where(self.loss_mask[scored_range], scored_ids, IGNORED_TARGET)
            first_position = first_target - 1 - start
            targets[first_position : first_position + len(scored_ids)] = scored_ids
            yield Window(document, ids, targets, context_count)
        self.release_pages()
