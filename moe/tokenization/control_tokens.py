"""Encodes the control tokens in chat messages as ordinary text, for a model that sets `sanitize_control_tokens`.

A message then cannot end its own turn or start another. Each control token in a message is enclosed in private-use
characters before the template is rendered, which distinguishes it from those that the template writes.
"""

import re
from collections.abc import Callable, Mapping

from moe.errors import InputError

_START_MARKER = "\U000f0000"
_END_MARKER = "\U000f0001"
_MARKER_PATTERN = f"[{_START_MARKER}{_END_MARKER}]"

type Encoder = Callable[[str], list[int]]


def _encode_mid_text(encode: Encoder, text: str, newline_ids: list[int]) -> list[int]:
    """Returns the ids of `text` without the space that a SentencePiece tokenizer prepends to the start of a text."""
    ids = encode("\n" + text)
    return ids[len(newline_ids) :] if ids[: len(newline_ids)] == newline_ids else encode(text)


class ControlTokenSanitizer:
    """Marks control tokens in messages, and encodes the rendered chat. `ids_by_token` has each control token's id."""

    def __init__(self, ids_by_token: Mapping[str, int]) -> None:
        self._ids_by_token = ids_by_token
        longest_first = sorted(ids_by_token, key=len, reverse=True)
        self._token_pattern = "|".join(map(re.escape, longest_first)) or "(?!)"

    def mark_text(self, text: str) -> str:
        """Returns `text` with markers around each control token. Markers that `text` already has are removed."""
        unmarked_text = re.sub(_MARKER_PATTERN, "", text)
        return re.sub(self._token_pattern, rf"{_START_MARKER}\g<0>{_END_MARKER}", unmarked_text)

    def encode_chat(self, chat: str, encode: Encoder, encode_without_added_tokens: Encoder) -> list[int]:
        """Returns the ids of `chat`: `encode_without_added_tokens` for each marked token, and `encode` for the rest.

        A marker that the template separated from its pair still splits the text, so no control token forms across it.
        """
        first_text, *pieces = re.split(f"{_START_MARKER}({self._token_pattern}){_END_MARKER}|{_MARKER_PATTERN}", chat)
        newline_ids = encode("\n")
        ids = encode(first_text)
        for token, following_text in zip(pieces[::2], pieces[1::2], strict=True):
            if token:
                token_ids = _encode_mid_text(encode_without_added_tokens, token, newline_ids)
                if self._ids_by_token[token] in token_ids:
                    raise InputError(
                        f"a message contains the control token {token!r}, which this tokenizer cannot encode as text"
                    )
                ids += token_ids
            if following_text:
                ids += _encode_mid_text(encode, following_text, newline_ids)
        return ids
