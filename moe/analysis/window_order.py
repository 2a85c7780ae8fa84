"""Orders a domain's windows pseudorandomly by content, so that no sample depends on the order of a file's rows."""

import hashlib
import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moe.data.dataset import Window

# 2**64 divided by the golden ratio. Its multiples modulo 2**64 form a low-discrepancy sequence.
_GOLDEN_RATIO_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
# A domain of one document is divided into contiguous segments, as in the method of batch means.
_MAX_SEGMENT_COUNT = 32
_MIN_SEGMENT_TOKENS = 256


class WindowOrder(NamedTuple):
    """The windows of one domain in sampling order. Each array has one entry per window.

    Attributes:
        window_indices: The index of each window in file order.
        token_counts: The tokens of each window that are not only context.
        document_ids: The independent sampling unit of each window. Identical documents share an id.
            If the domain has only one distinct document, the units are its contiguous segments.
        max_length: The length of the longest window, including its context.
    """

    window_indices: np.ndarray
    token_counts: np.ndarray
    document_ids: np.ndarray
    max_length: int


def _hash_documents(windows: Sequence[Window]) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Returns each document's content hash and window count, each window's token count, and the maximum length."""
    document_hashes = array("Q")
    window_counts = array("q")
    token_counts = array("i")
    max_length = 1
    for _, document_windows in itertools.groupby(windows, lambda window: window.document):
        content_hash = hashlib.blake2b(digest_size=8)
        first_index = len(token_counts)
        for window in document_windows:
            content_hash.update(window.ids.astype("<i4").tobytes() + window.targets.astype("<i4").tobytes())
            max_length = max(max_length, len(window.ids))
            token_counts.append(len(window.ids) - window.context_count)
        document_hashes.append(int.from_bytes(content_hash.digest()))
        window_counts.append(len(token_counts) - first_index)
    return np.asarray(document_hashes), np.asarray(window_counts), np.asarray(token_counts), max_length


def _shuffle_by_hash(window_hashes: np.ndarray) -> np.ndarray:
    """Returns the window indices, sorted by `window_hashes` plus a multiple of `_GOLDEN_RATIO_INCREMENT`.

    The multiple counts the windows with the same hash, so the copies of a repeated document are sampled separately.
    """
    indices = np.argsort(window_hashes, kind="stable")
    keys = window_hashes[indices]
    ranks = np.arange(len(keys), dtype=np.uint64)
    ranks -= keys.searchsorted(keys).view(np.uint64)
    ranks *= _GOLDEN_RATIO_INCREMENT
    keys += ranks
    return indices[np.argsort(keys, kind="stable")]


def _assign_segments(token_counts: np.ndarray) -> np.ndarray:
    """Returns the segment of each window of one document, from the windows' `token_counts`."""
    document_length = int(token_counts.sum())
    segment_count = np.clip(document_length // _MIN_SEGMENT_TOKENS, 1, _MAX_SEGMENT_COUNT)
    return ((token_counts.cumsum() - token_counts) * segment_count // document_length).astype(np.int32)


def order_windows(windows: Sequence[Window]) -> WindowOrder:
    """Returns `windows` in an order whose every prefix is a uniform sample, spread evenly within each document."""
    document_hashes, window_counts, token_counts, max_length = _hash_documents(windows)
    window_indices = _shuffle_by_hash(document_hashes.repeat(window_counts))
    distinct_hashes, hash_indices = np.unique(document_hashes, return_inverse=True)
    if len(distinct_hashes) == 1:
        document_ids = np.tile(_assign_segments(token_counts[: window_counts[0]]), len(document_hashes))
    else:
        document_ids = hash_indices.astype(np.int32).repeat(window_counts)
    return WindowOrder(window_indices, token_counts[window_indices], document_ids[window_indices], max_length)
