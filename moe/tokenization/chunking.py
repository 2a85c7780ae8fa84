"""Tokenizes a text in parts, with the same ids as one call on the whole text would give.

Tokenizing two parts separately is not enough: a token may span the cut, and some tokenizers prepend a space to each
input. A part is therefore encoded after an anchor, a short text that absorbs that space and whose ids are discarded.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

type EncodeFunction = Callable[[str], np.ndarray]

_ANCHORS = ("\n", "0", ".")  # of different character classes, so that one of them does not merge with the next token
_LOOKAHEAD_CHARS = 1024  # a token is final once this many characters follow it
_MAX_CUT_CANDIDATES = 512  # exceeds the length of the longest token of common vocabularies
_CUT_CONTEXT_CHARS = 2048  # of the text around a cut between independent chunks
_CUT_CONTEXT_SHIFTS = 8


class EncodedBatch(NamedTuple):
    """The token ids of several texts."""

    ids: np.ndarray  # `[tokens]` int32, concatenated
    lengths: np.ndarray  # the `[texts]` token counts

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Self:
        """Concatenates `arrays`, the ids of each of at least one text."""
        return cls(np.concatenate(arrays, dtype=np.int32), np.fromiter(map(len, arrays), np.int64, len(arrays)))

    def split_ids(self) -> list[np.ndarray]:
        """Returns a view of the ids of each text."""
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class _Cut(NamedTuple):
    """A token boundary in a text, from which encoding can restart."""

    offset: int
    anchor: str
    tail_token_count: int  # the tokens after `offset`


def count_common_ids(first_ids: np.ndarray, second_ids: np.ndarray) -> int:
    """Returns the length of the longest common prefix of two id arrays."""
    length = min(len(first_ids), len(second_ids))
    mismatches = np.flatnonzero(first_ids[:length] != second_ids[:length])
    return int(mismatches[0]) if len(mismatches) else length


def _encode_after_anchor(encode: EncodeFunction, anchor: str, text: str) -> np.ndarray | None:
    """Returns the ids that `text` adds to `anchor`, or None if a token spans their boundary."""
    anchor_ids = encode(anchor)
    ids = encode(anchor + text)
    if np.array_equal(ids[: len(anchor_ids)], anchor_ids):
        return ids[len(anchor_ids) :]
    return None


def encode_continuation(encode: EncodeFunction, prompt: str, text: str) -> np.ndarray:
    """Returns the ids that continue `encode(prompt)` with `text`.

    They come from encoding both together. If a token would span their boundary, `text` starts a new token instead,
    because a model that is given the ids of `prompt` cannot generate that token.
    """
    for anchor in (prompt, *_ANCHORS):
        ids = _encode_after_anchor(encode, anchor, text)
        if ids is not None:
            return ids
    return encode(text)


def _find_cut(encode: EncodeFunction, text: str, ids: np.ndarray) -> _Cut | None:
    """Returns an offset near the end of `text` from which encoding reproduces the last of `ids`, if there is one."""
    max_offset = len(text) - _LOOKAHEAD_CHARS
    for offset in range(max_offset, max(0, max_offset - _MAX_CUT_CANDIDATES), -1):
        for anchor in ("", *_ANCHORS):
            tail_ids = _encode_after_anchor(encode, anchor, text[offset:])
            if (
                tail_ids is not None
                and 0 < len(tail_ids) < len(ids)
                and np.array_equal(ids[-len(tail_ids) :], tail_ids)
            ):
                return _Cut(offset, anchor, len(tail_ids))
    return None


def iter_encoded_chunks(encode: EncodeFunction, text: str, chunk_chars: int) -> Iterator[np.ndarray]:
    """Yields the ids of `text` in at least one array, from calls to `encode` on about `chunk_chars` characters."""
    anchor = ""
    anchor_token_count = 0
    start = 0
    end = chunk_chars
    while end < len(text):
        ids = encode(anchor + text[start:end])[anchor_token_count:]
        cut = _find_cut(encode, text[start:end], ids)
        if cut is None:
            end += end - start  # doubling keeps the total time linear
        else:
            yield ids[: -cut.tail_token_count]
            anchor = cut.anchor
            anchor_token_count = len(encode(anchor))
            start += cut.offset
            end += chunk_chars
    yield encode(anchor + text[start:])[anchor_token_count:]


def _find_independent_cut(encode: EncodeFunction, context: str) -> _Cut | None:
    """Returns a cut in `context` that is valid wherever `context` starts, unlike one in a long run of a character."""
    ids = encode(context)
    cut = _find_cut(encode, context, ids)
    if cut is None:
        return None
    tail_ids = ids[-cut.tail_token_count :]
    for shift in range(_CUT_CONTEXT_SHIFTS):
        if not np.array_equal(np.concatenate([encode(context[shift : cut.offset]), tail_ids]), encode(context[shift:])):
            return None
    return cut


def iter_independent_chunks(
    encode: EncodeFunction, parts: Iterable[str], chunk_chars: int
) -> Iterator[tuple[str, str]]:
    """Divides the concatenation of `parts` into chunks that can be tokenized in parallel.

    Only the text around each cut is tokenized here.

    Yields:
        At least one pair of an anchor and a chunk of about `chunk_chars` characters. The ids of the chunk are those
        that it adds to the ids of the anchor.
    """
    anchor = ""
    buffer = ""
    buffer_limit = chunk_chars
    for part in parts:
        for start in range(0, len(part), chunk_chars):
            if len(buffer) >= buffer_limit:
                context = buffer[-_CUT_CONTEXT_CHARS:]
                cut = _find_independent_cut(encode, context)
                if cut is None:
                    buffer_limit = 2 * len(buffer)
                else:
                    offset = len(buffer) - len(context) + cut.offset
                    yield anchor, buffer[:offset]
                    anchor = cut.anchor
                    buffer = buffer[offset:]
                    buffer_limit = chunk_chars
            buffer += part[start : start + chunk_chars]
    yield anchor, buffer
