"""Aligns tokens with their text. A character may span several tokens, and a token may end inside a character."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from moe.tokenization.detokenizer import DecodingWindow
from moe.tokenization.huggingface import HuggingFaceTokenizer
from moe.tokenization.tokenizer import REPLACEMENT_CHARACTER, ByteTokenizer, Tokenizer

_LEFT_CONTEXT_TOKENS = 12
_RIGHT_CONTEXT_TOKENS = 6
_GRAPHEME_CLUSTER_PATTERN = r"\X"
_WORD_CHARACTER_PATTERN = r"[^\W\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD_PATTERN = rf"\s*(?:{_WORD_CHARACTER_PATTERN}+(?:['\u2019]{_WORD_CHARACTER_PATTERN}+)*|\X)"


class TokenSpan(NamedTuple):
    """The `text` of the tokens `ids[begin:end]`. The field names are stored in analysis files."""

    text: str
    begin: int
    end: int


def _decode_character_spans(tokenizer: Tokenizer, ids: Sequence[int]) -> list[TokenSpan]:
    """Splits `ids` into the shortest spans that end on a character boundary. The last span may end anywhere."""
    # Only a pretrained tokenizer has a text for its EOS token.
    undecodable_id = None if isinstance(tokenizer, HuggingFaceTokenizer) else tokenizer.eos_token_id
    window = DecodingWindow(tokenizer)
    spans = []
    begin = 0
    for end, token_id in enumerate(ids, 1):
        if token_id != undecodable_id:
            window.append_token(token_id)
        text, is_complete = window.decode_pending_tokens()
        if is_complete or end == len(ids):
            spans.append(TokenSpan(text, begin, end))
            window.commit_pending_tokens()
            begin = end
    return spans


def _decode_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return _join_span_texts(_decode_character_spans(tokenizer, ids))


def _decode_excerpt_spans(tokenizer: Tokenizer, ids: Sequence[int]) -> list[TokenSpan]:
    """Returns the character spans of a slice of a longer sequence, without the partial characters at its ends."""
    spans = _decode_character_spans(tokenizer, ids)
    if not spans:
        return spans
    first_span = spans[0]
    if first_span.text.startswith(REPLACEMENT_CHARACTER):
        # The trailing bytes of a character that precedes the slice get their own span, which has no text.
        for begin in range(1, first_span.end):
            if not _decode_text(tokenizer, ids[begin : first_span.end]).startswith(REPLACEMENT_CHARACTER):
                text = first_span.text.lstrip(REPLACEMENT_CHARACTER)
                spans[:1] = [TokenSpan("", 0, begin), TokenSpan(text, begin, first_span.end)]
                break
    spans[0] = spans[0]._replace(text=spans[0].text.lstrip(REPLACEMENT_CHARACTER))
    spans[-1] = spans[-1]._replace(text=spans[-1].text.rstrip(REPLACEMENT_CHARACTER))
    return spans


def _join_span_texts(spans: Sequence[TokenSpan]) -> str:
    return "".join(span.text for span in spans)


def _merge_spans(spans: Sequence[TokenSpan], unit_pattern: str) -> list[TokenSpan]:
    """Merges each of `spans` that starts inside a match of `unit_pattern` into the preceding span."""
    unit_boundaries = {0, *(match.end() for match in regex.finditer(unit_pattern, _join_span_texts(spans)))}
    merged_spans: list[TokenSpan] = []
    offset = 0
    for span in spans:
        if offset in unit_boundaries:
            merged_spans.append(span)
        else:
            previous_span = merged_spans[-1]
            merged_spans[-1] = TokenSpan(previous_span.text + span.text, previous_span.begin, span.end)
        offset += len(span.text)
    return merged_spans


def decode_token_spans(tokenizer: Tokenizer, ids: Sequence[int], *, is_excerpt: bool = False) -> list[TokenSpan]:
    """Splits `ids` into the shortest spans of complete grapheme clusters, such as accented letters and joined emoji.

    Args:
        tokenizer: The tokenizer that produced `ids`.
        ids: The token ids.
        is_excerpt: Whether `ids` is a slice of a longer sequence. If so, a partial character at either end is dropped.
    """
    spans = _decode_excerpt_spans(tokenizer, ids) if is_excerpt else _decode_character_spans(tokenizer, ids)
    return _merge_spans(spans, _GRAPHEME_CLUSTER_PATTERN)


def merge_spans_into_words(spans: Sequence[TokenSpan]) -> list[TokenSpan]:
    """Merges `spans` into words with their leading whitespace. Each symbol, Han character and kana is one word."""
    return _merge_spans(spans, _WORD_PATTERN)


def _slice_context(ids: np.ndarray, position: int) -> tuple[list[int], int]:
    """Returns the tokens around `ids[position]`, and the index of that token among them."""
    start = max(0, position - _LEFT_CONTEXT_TOKENS)
    return ids[start : position + 1 + _RIGHT_CONTEXT_TOKENS].tolist(), position - start


def decode_token_context(tokenizer: Tokenizer, ids: np.ndarray, position: int) -> tuple[str, str, str]:
    """Returns the left context of `ids[position]`, the text of the span that contains it, and its right context."""
    context_ids, token_index = _slice_context(ids, position)
    spans = decode_token_spans(tokenizer, context_ids, is_excerpt=True)
    span_index = next(index for index, span in enumerate(spans) if token_index < span.end)
    return _join_span_texts(spans[:span_index]), spans[span_index].text, _join_span_texts(spans[span_index + 1 :])


def format_token_name(tokenizer: Tokenizer, ids: np.ndarray, position: int) -> str:
    """Returns the text of the token `ids[position]`, or a description if it is not a sequence of complete characters.

    A partial character is named with the character that it belongs to in `ids`: "byte E6, as in 所" for the byte
    tokenizer, and "token 301, as in 所" for the others.
    """
    token_id = int(ids[position])
    context_ids, token_index = _slice_context(ids, position)
    span = next(span for span in _decode_excerpt_spans(tokenizer, context_ids) if token_index < span.end)
    isolated_text = _decode_text(tokenizer, [token_id])
    if REPLACEMENT_CHARACTER not in isolated_text:
        # The text in context is preferred, because a decoder may drop the leading space of the first token.
        text = span.text if span.end - span.begin == 1 else isolated_text
        return text or f"special token {token_id}"
    name = f"byte {token_id:02X}" if isinstance(tokenizer, ByteTokenizer) else f"token {token_id}"
    return f"{name}, as in {span.text.strip()}" if span.text.strip() else name
