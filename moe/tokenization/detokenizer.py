"""Incremental detokenization: the text that each new token adds to a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

from moe.tokenization.tokenizer import REPLACEMENT_CHARACTER, Tokenizer


class TextDelta(NamedTuple):
    """The text that the pending tokens of a `DecodingWindow` add."""

    text: str
    is_complete: bool  # false if the window ends inside a multi-byte character


class DecodingWindow:
    """A sliding window of token ids: context tokens that were already decoded, followed by pending tokens.

    A token cannot be decoded in isolation. A character can span several tokens, and the text of a token can depend
    on its predecessor, as a word's leading space does.
    """

    def __init__(self, tokenizer: Tokenizer, context_ids: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context_ids = list(context_ids)
        self._pending_ids: list[int] = []

    def append_token(self, token_id: int) -> None:
        """Appends `token_id` to the pending tokens."""
        self._pending_ids.append(token_id)

    def decode_pending_tokens(self) -> TextDelta:
        """Returns the text that the pending tokens add to the text of the context."""
        context_text = self._tokenizer.decode(self._context_ids)
        window_text = self._tokenizer.decode(self._context_ids + self._pending_ids)
        return TextDelta(window_text[len(context_text) :], not window_text.endswith(REPLACEMENT_CHARACTER))

    def commit_pending_tokens(self) -> None:
        """Slides the window, so that the pending tokens become the context."""
        self._context_ids = self._pending_ids
        self._pending_ids = []


class IncrementalDetokenizer:
    """A converter of generated tokens to text deltas that contain only complete characters and no stop sequence.

    Special tokens add no text. One whose text occurs in a stop sequence ends the output, as an EOS token does.

    Attributes:
        is_finished: Whether the output has ended, at an EOS token, a stop sequence or a `token_id` of None.
    """

    def __init__(self, tokenizer: Tokenizer, stop_sequences: Sequence[str], prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_sequences = stop_sequences
        self._window = DecodingWindow(tokenizer, tokenizer.get_decoding_context(prompt_ids))
        self._buffer = ""  # text that is decoded but not yet returned
        self.is_finished = False

    def add_token(self, token_id: int | None) -> str:
        """Adds `token_id` and returns the text that can now be emitted. None ends the output and flushes it."""
        self.is_finished = token_id is None or self._is_stop_token(token_id)
        if token_id is not None and not self.is_finished and token_id not in self._tokenizer.special_token_ids:
            self._window.append_token(token_id)
        text, is_complete = self._window.decode_pending_tokens()
        if self.is_finished or (text and is_complete):
            if token_id is None:
                text = text.rstrip(REPLACEMENT_CHARACTER)  # the token limit can fall inside a character
            self._buffer += text
            self._window.commit_pending_tokens()
        return self._flush_buffer()

    def _is_stop_token(self, token_id: int) -> bool:
        if token_id in self._tokenizer.eos_token_ids:
            return True
        if token_id not in self._tokenizer.special_token_ids:
            return False
        token_text = self._tokenizer.decode([token_id])
        return any(token_text in stop for stop in self._stop_sequences)

    def _flush_buffer(self) -> str:
        """Removes and returns the buffered text that precedes any complete or partial stop sequence."""
        stop_offsets = [self._buffer.index(stop) for stop in self._stop_sequences if stop in self._buffer]
        if stop_offsets:
            self.is_finished = True
            end = min(stop_offsets)
        elif self.is_finished:
            end = len(self._buffer)
        else:
            end = self._find_partial_stop_sequence()
        text = self._buffer[:end]
        self._buffer = self._buffer[end:]
        return text

    def _find_partial_stop_sequence(self) -> int:
        """Returns the offset of the buffer's longest suffix that is a stop sequence's prefix, or else `len(buffer)`."""
        for offset in range(len(self._buffer)):
            if any(stop.startswith(self._buffer[offset:]) for stop in self._stop_sequences):
                return offset
        return len(self._buffer)
