"""Divides tokenized documents into the windows that a model is run on.

Documents are given as `[documents, 3]` spans: the offsets of the first token, the first target and the last token.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe.data.dataset import Window

_WINDOWS_PER_READ = 256


class WindowLocations(NamedTuple):
    """The `[windows]` positions of windows. Offsets refer to the shard's tokens."""

    documents: np.ndarray
    starts: np.ndarray  # the offset of the first input
    lengths: np.ndarray
    first_targets: np.ndarray  # the offset of the first token that the window scores
    context_counts: np.ndarray  # the leading inputs that the previous window also covers


class LazyWindows(Sequence[Window]):
    """The windows at `indices`, which `read_windows` builds from an array of indices on access."""

    def __init__(self, indices: np.ndarray, read_windows: Callable[[np.ndarray], Iterator[Window]]) -> None:
        self._indices = indices
        self._read_windows = read_windows

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Window:  # type: ignore[override]
        (window,) = self._read_windows(np.array([self._indices[index]]))
        return window

    def __iter__(self) -> Iterator[Window]:
        for start in range(0, len(self._indices), _WINDOWS_PER_READ):
            yield from self._read_windows(self._indices[start : start + _WINDOWS_PER_READ])


def round_up_to_power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`. Padding to it limits the shapes to compile."""
    return 1 << (size - 1).bit_length()


def get_window_start_range(spans: np.ndarray, window_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the minimum and maximum start offset of a window of `window_length` tokens in each of `spans`.

    A question that is longer than the window is truncated to its last half window.
    """
    first_tokens, first_targets, last_tokens = spans.T
    max_starts = np.maximum(first_tokens, last_tokens - window_length)
    truncated_starts = np.minimum(first_targets - 1 - window_length // 2, max_starts)
    min_starts = np.where(first_targets - first_tokens <= window_length, first_tokens, truncated_starts)
    return min_starts, max_starts


class EvaluationWindows:
    """The windows that score each target of `spans` once, indexed in file order.

    A document's windows start every `window_length // 2` tokens, and its last window ends with the document. If its
    first token is a target, no token precedes it, so one more window of length 1 scores it from an empty prompt.
    That window starts one token before the document.

    Attributes:
        window_count: The number of windows.
    """

    def __init__(self, spans: np.ndarray, window_length: int) -> None:
        first_tokens, first_targets, last_tokens = spans.T
        self._spans = spans
        self._window_length = window_length
        self._stride = max(1, window_length // 2)
        self._min_starts, self._max_starts = get_window_start_range(spans, window_length)
        stride_counts = -((self._min_starts - self._max_starts) // self._stride)  # rounded up
        regular_counts = np.where(last_tokens > first_tokens, stride_counts + 1, 0)
        has_empty_prompt = first_targets == first_tokens
        self._end_indices = np.cumsum(regular_counts + has_empty_prompt)
        self._first_regular_indices = self._end_indices - regular_counts
        self.window_count = int(self._end_indices[-1])

    def locate_windows(self, indices: np.ndarray) -> WindowLocations:
        """Returns the location of the window at each of `indices`."""
        documents = self._end_indices.searchsorted(indices, "right")
        first_tokens, first_targets, last_tokens = self._spans[documents].T
        steps = indices - self._first_regular_indices[documents]  # -1 for an empty prompt
        unclipped_starts = self._min_starts[documents] + steps * self._stride
        starts = np.where(steps < 0, first_tokens - 1, np.minimum(unclipped_starts, self._max_starts[documents]))
        lengths = np.where(steps < 0, 1, np.minimum(self._window_length, last_tokens - starts))
        context_counts = np.where(steps > 0, unclipped_starts - self._stride + self._window_length - starts, 0)
        first_targets = np.maximum(first_targets, starts + context_counts + 1)
        return WindowLocations(documents, starts, lengths, first_targets, context_counts)


class DisjointWindows:
    """The windows that contain each token of `spans` once, apart from a repeated prefix, indexed in file order.

    Args:
        spans: The documents. Here the last offset is exclusive: it follows the last token to include.
        window_length: The maximum number of tokens in a window.
        prefix_length: The length of the prefix that starts each document. A later window starts this many tokens
            early, so that the caller can overwrite them with the prefix.
    """

    def __init__(self, spans: np.ndarray, window_length: int, prefix_length: int) -> None:
        first_tokens, _, end_tokens = spans.T
        self._spans = spans
        self._window_length = window_length
        self._prefix_length = min(prefix_length, window_length - 1)
        self._stride = window_length - self._prefix_length
        self._counts = -((first_tokens + self._prefix_length - end_tokens) // self._stride)  # rounded up
        self._end_indices = np.cumsum(self._counts)
        self.window_count = int(self._end_indices[-1])

    def locate_windows(self, indices: np.ndarray) -> WindowLocations:
        """Returns the location of the window at each of `indices`."""
        documents = self._end_indices.searchsorted(indices, "right")
        first_tokens, first_targets, end_tokens = self._spans[documents].T
        steps = indices - self._end_indices[documents] + self._counts[documents]
        starts = first_tokens + steps * self._stride
        lengths = np.minimum(self._window_length, end_tokens - starts)
        first_targets = np.maximum(first_targets, starts + np.where(steps > 0, self._prefix_length, 0) + 1)
        return WindowLocations(documents, starts, lengths, first_targets, np.zeros_like(starts))
