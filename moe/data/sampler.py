"""Samples the training rows of a shard. A document that is longer than a row contributes random windows.

A batch with segment ids holds whole documents. Any other batch holds concatenated documents, cut at the end of a row.
"""

import functools
from typing import NamedTuple

import numpy as np

from moe.data.bin_packing import pack_bins
from moe.data.dataset import Batch
from moe.data.shard import Shard
from moe.data.windows import get_window_start_range


class _Segments(NamedTuple):
    """The `[segments]` windows that make up training rows."""

    rows: np.ndarray
    columns: np.ndarray
    documents: np.ndarray
    starts: np.ndarray  # the offset of the first input in the shard's tokens
    lengths: np.ndarray


def _concatenate_segments(parts: list[_Segments]) -> _Segments:
    return _Segments(*map(np.concatenate, zip(*parts, strict=True)))


def _sample_indices(rng: np.random.Generator, cumulative_weights: np.ndarray, count: int) -> np.ndarray:
    return cumulative_weights.searchsorted(rng.integers(cumulative_weights[-1], size=count), "right")


class _PackingPlan:
    """An assignment of all documents to rows, in which documents of equal length are interchangeable.

    Sampling its rows uniformly trains on every document equally often. Filling a row with random documents until one
    does not fit would favor short ones.

    Attributes:
        row_lengths: The document lengths in each kind of row.
        cumulative_weights: The cumulative sampling weights of the kinds of rows, followed by those of the documents
            that are longer than a row. A weight is a number of token positions.
        long_documents: The indices of the documents that are longer than a row.
    """

    def __init__(self, spans: np.ndarray, sequence_length: int) -> None:
        lengths = spans[:, 2] - spans[:, 0]
        self.long_documents = np.flatnonzero(lengths > sequence_length)
        self._documents_by_length = np.argsort(lengths, kind="stable")
        self._length_counts = np.bincount(lengths[lengths <= sequence_length])
        self._length_offsets = np.cumsum(self._length_counts) - self._length_counts
        groups = pack_bins(self._length_counts, sequence_length)
        self.row_lengths = [np.array(group.item_sizes) for group in groups]
        row_weights = np.array([group.bin_count * sequence_length for group in groups], np.int64)
        long_weights = _get_window_weights(spans[self.long_documents], sequence_length)
        self.cumulative_weights = np.cumsum(np.concatenate([row_weights, long_weights]))

    def sample_documents(self, rng: np.random.Generator, lengths: np.ndarray) -> np.ndarray:
        """Returns the index of a random document of each of `lengths`."""
        return self._documents_by_length[self._length_offsets[lengths] + rng.integers(self._length_counts[lengths])]


def _get_window_weights(spans: np.ndarray, window_length: int) -> np.ndarray:
    """Returns each document's sampling weight, which grows with its number of windows of `window_length` tokens."""
    min_starts, max_starts = get_window_start_range(spans, window_length)
    return window_length + max_starts - min_starts


class RowSampler:
    """Samples rows of `sequence_length` tokens from `shard`."""

    def __init__(self, shard: Shard, sequence_length: int) -> None:
        self._shard = shard
        self._sequence_length = sequence_length

    @functools.cached_property
    def _cumulative_document_weights(self) -> np.ndarray:
        return np.cumsum(_get_window_weights(self._shard.spans, self._sequence_length))

    @functools.cached_property
    def _plan(self) -> _PackingPlan:
        return _PackingPlan(self._shard.spans, self._sequence_length)

    def _sample_starts(self, rng: np.random.Generator, documents: np.ndarray) -> np.ndarray:
        """Returns the start offset of a random window in each of `documents`."""
        min_starts, max_starts = get_window_start_range(self._shard.spans[documents], self._sequence_length)
        # Sampling beyond both ends and clipping covers a document's first and last tokens as often as the others.
        margin = self._sequence_length // 2
        return rng.integers(min_starts - margin, max_starts + margin + 1).clip(min_starts, max_starts)

    def _has_targets(self, documents: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Returns whether the window at each of `starts` has a target, which one inside a chat's prompt does not."""
        loss_mask = self._shard.loss_mask
        if loss_mask is None:
            return np.ones(len(starts), bool)
        first_tokens, _, last_tokens = self._shard.spans[documents].T
        prefix_length = min(len(self._shard.metadata.prompt_prefix_ids), self._sequence_length - 1)
        first_targets = starts + 1 + prefix_length * (starts > first_tokens)
        ends = np.minimum(starts + self._sequence_length, last_tokens) + 1
        return np.array([loss_mask[first:end].any() for first, end in zip(first_targets, ends, strict=True)], bool)

    def _sample_concatenated_rows(self, rng: np.random.Generator, rows: np.ndarray) -> _Segments:
        """Appends random documents to each of `rows` until it is full, and truncates the last."""
        parts = []
        columns = np.zeros(len(rows), int)
        while len(rows):
            documents = _sample_indices(rng, self._cumulative_document_weights, len(rows))
            starts = self._sample_starts(rng, documents)
            has_targets = self._has_targets(documents, starts)
            if not self._shard.metadata.document_prefix_ids:
                starts = starts - (columns > 0)  # for the EOS token that separates documents
            lengths = np.minimum(self._shard.spans[documents, 2] - starts, self._sequence_length - columns)
            lengths *= has_targets
            parts.append(_Segments(rows, columns, documents, starts, lengths))
            columns = columns + lengths
            is_unfilled = columns < self._sequence_length
            rows = rows[is_unfilled]
            columns = columns[is_unfilled]
        return _concatenate_segments(parts)

    def _sample_packed_rows(self, rng: np.random.Generator, rows: np.ndarray) -> _Segments:
        """Gives each of `rows` either whole documents, or one window of a document that is longer than a row."""
        plan = self._plan
        parts = []
        while len(rows):
            choices = _sample_indices(rng, plan.cumulative_weights, len(rows))
            is_long = choices >= len(plan.row_lengths)
            for row, choice in zip(rows[~is_long], choices[~is_long], strict=True):
                lengths = plan.row_lengths[choice]
                documents = plan.sample_documents(rng, lengths)
                columns = np.cumsum(lengths) - lengths
                starts = self._shard.spans[documents, 0]
                parts.append(_Segments(np.full_like(lengths, row), columns, documents, starts, lengths))
            rows = rows[is_long]
            documents = plan.long_documents[choices[is_long] - len(plan.row_lengths)]
            starts = self._sample_starts(rng, documents)
            has_targets = self._has_targets(documents, starts)
            parts.append(_Segments(rows, np.zeros_like(rows), documents, starts, self._sequence_length * has_targets))
            rows = rows[~has_targets]
        return _concatenate_segments(parts)

    def fill_rows(
        self, batch: Batch[np.ndarray], rows: np.ndarray, rng: np.random.Generator, local_row_mask: np.ndarray
    ) -> None:
        """Fills rows of `batch` with random documents.

        Args:
            batch: The batch to modify in place.
            rows: The indices of the rows to fill.
            rng: The source of randomness. Its draws do not depend on `local_row_mask`.
            local_row_mask: Whether this process needs each row of `batch`. Other rows are left empty.
        """
        shard = self._shard
        segment_ids = batch.segment_ids
        sample_rows = self._sample_concatenated_rows if segment_ids is None else self._sample_packed_rows
        segments = sample_rows(rng, rows)
        is_copied = local_row_mask[segments.rows] & (segments.lengths > 0)
        for row, column, document, start, length in np.stack(segments, axis=1)[is_copied].tolist():
            first_token, first_target, _ = shard.spans[document].tolist()
            prefix_ids = shard.get_window_prefix(start, first_token)
            if segment_ids is not None:
                segment_ids[row, column : column + length] = segment_ids[row, column - 1] + 1 if column else 1
            elif column > 0 and not shard.metadata.document_prefix_ids:
                prefix_ids = (shard.metadata.eos_token_id,)
            first_target = max(first_target, start + len(prefix_ids) + 1)  # a replaced input predicts nothing
            shard.copy_window(batch, row, column, start, length, first_target, prefix_ids)
        shard.release_pages()
