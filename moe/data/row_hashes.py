"""The 64-bit hashes that assign rows to splits. They ignore differences in whitespace, and must never change.

The hash of a text is the BLAKE2b of `" ".join(text.split())`. That expression takes as long as tokenizing the text,
so this module collapses the whitespace of many texts at once in NumPy.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

_HASH_BYTES = 8
_SPACE = ord(" ")
_REMOVED = b"\xff"  # occurs in no UTF-8
_GROUP_BYTES = 1 << 18  # so that the intermediate arrays stay in the CPU's cache
_WHITESPACE = [chr(code).encode() for code in range(0x3001) if chr(code).isspace() and code != _SPACE]
_WHITESPACE_CODES_BY_LENGTH = {
    length: np.array([int.from_bytes(encoded) for encoded in _WHITESPACE if len(encoded) == length])
    for length in (1, 2, 3)
}


def _replace_whitespace(data: np.ndarray) -> None:
    """Overwrites each byte of whitespace with a space in `data`, which is UTF-8 that ends with two spaces."""
    # The subtraction wraps around, so this finds control characters and the first bytes of non-ASCII characters.
    offsets = np.flatnonzero(data - np.uint8(_SPACE) >= 0xC2 - _SPACE)
    codes = np.zeros(len(offsets), np.int64)
    for length, whitespace_codes in _WHITESPACE_CODES_BY_LENGTH.items():
        codes = codes << 8 | data[offsets + length - 1]
        is_whitespace = whitespace_codes.take(whitespace_codes.searchsorted(codes), mode="clip") == codes
        data[offsets[is_whitespace, None] + np.arange(length)] = _SPACE


def _collapse_whitespace(encoded_texts: Sequence[bytes]) -> list[memoryview]:
    """Returns the UTF-8 of `" ".join(text.split())` for each of `encoded_texts`."""
    joined = bytearray(b" ").join([b"", *encoded_texts, b" "])
    data = np.frombuffer(joined, np.uint8)
    _replace_whitespace(data)
    is_space = data == _SPACE
    removed_offsets = np.flatnonzero(is_space[1:] & is_space[:-1])  # in `data[1:]`: the spaces that follow another
    data[removed_offsets + 1] = ord(_REMOVED)
    collapsed = memoryview(joined.replace(_REMOVED, b""))[1:]
    ends = np.cumsum(np.fromiter(map(len, encoded_texts), np.int64, len(encoded_texts)) + 1)
    end_list = (ends - removed_offsets.searchsorted(ends)).tolist()
    # Each text is followed by one space, unless it is only whitespace.
    return [collapsed[start : max(start, end - 1)] for start, end in zip([0, *end_list], end_list, strict=False)]


def hash_texts(encoded_texts: Sequence[bytes]) -> np.ndarray:
    """Returns the `[texts]` uint64 hashes of the UTF-8 `encoded_texts`."""
    group_size = 1 + len(encoded_texts) * _GROUP_BYTES // (1 + sum(map(len, encoded_texts)))
    digests = [
        hashlib.blake2b(text, digest_size=_HASH_BYTES).digest()
        for start in range(0, len(encoded_texts), group_size)
        for text in _collapse_whitespace(encoded_texts[start : start + group_size])
    ]
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


class TextHasher:
    """Computes the result of `hash_texts` for one text that arrives in blocks."""

    def __init__(self) -> None:
        self._hash = hashlib.blake2b(digest_size=_HASH_BYTES)
        self._separator = b""  # what precedes the next block's first word, if whitespace does
        self._ends_with_whitespace = False

    def add_block(self, block: str) -> None:
        """Appends the non-empty `block` to the text."""
        (collapsed,) = _collapse_whitespace([block.encode()])
        if collapsed:
            if self._ends_with_whitespace or block[0].isspace():
                self._hash.update(self._separator)
            self._hash.update(collapsed)
            self._separator = b" "
        self._ends_with_whitespace = block[-1].isspace()

    def get_hash(self) -> int:
        """Returns the hash of the blocks so far."""
        return int.from_bytes(self._hash.digest())
