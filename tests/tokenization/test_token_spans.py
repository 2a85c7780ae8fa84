import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moe.tokenization.arithmetic import ArithmeticTokenizer
from moe.tokenization.bpe import train_bpe
from moe.tokenization.token_spans import (
    decode_token_context,
    decode_token_spans,
    format_token_name,
    merge_spans_into_words,
)
from moe.tokenization.tokenizer import ByteTokenizer
from tests.helpers import make_prose

BPE_TOKENIZER = train_bpe([make_prose()], 290)


@given(st.text(st.characters(codec="utf-8") | st.sampled_from("专家 café\u200d👩🔬\u0301"), min_size=1), st.booleans())
def test_token_spans_partition_text_and_tokens(text, use_bpe):
    tokenizer = BPE_TOKENIZER if use_bpe else ByteTokenizer()
    ids = tokenizer.encode(text).tolist()
    spans = decode_token_spans(tokenizer, ids)
    assert "".join(span.text for span in spans) == text
    assert spans[0].begin == 0
    assert spans[-1].end == len(ids)
    assert all(span.end == next_span.begin for span, next_span in itertools.pairwise(spans))


def test_token_spans_do_not_split_grapheme_clusters():
    ids = [256, *ByteTokenizer().encode("a专👩\u200d🔬e\u0301").tolist()]
    spans = decode_token_spans(ByteTokenizer(), ids)
    assert spans == [("", 0, 1), ("a", 1, 2), ("专", 2, 5), ("👩\u200d🔬", 5, 16), ("e\u0301", 16, 19)]


def test_token_spans_keep_leading_spaces():
    assert [span.text for span in decode_token_spans(ArithmeticTokenizer(), [12, 64, 7])] == ["12", " +", " 7"]


def test_token_context_drops_incomplete_characters_at_both_ends():
    ids = ByteTokenizer().encode("一二三四五六七八九十")
    assert decode_token_context(ByteTokenizer(), ids, 16) == ("三四五", "六", "七")


def test_token_context_marks_no_character_for_byte_whose_character_is_cut_off():
    assert decode_token_context(ByteTokenizer(), ByteTokenizer().encode("一二")[1:], 0) == ("", "", "二")


def test_token_name_describes_partial_characters():
    ids = ByteTokenizer().encode("所a所e\u0301")[1:]
    assert [format_token_name(ByteTokenizer(), ids, position) for position in range(7)] == [
        "byte 89",
        "byte 80",
        "a",
        "byte E6, as in 所",
        "byte 89, as in 所",
        "byte 80, as in 所",
        "e",
    ]


def test_token_name_identifies_subword_and_special_tokens_by_id():
    ids = BPE_TOKENIZER.encode("所")
    assert format_token_name(BPE_TOKENIZER, ids, 1) == f"token {ids[1]}, as in 所"
    assert format_token_name(ByteTokenizer(), np.array([256, 97]), 0) == "special token 256"


def test_words_include_leading_whitespace_and_split_han_characters():
    spans = decode_token_spans(ByteTokenizer(), ByteTokenizer().encode("It's a  cafe\u0301, 专家x").tolist())
    words = merge_spans_into_words(spans)
    assert [word.text for word in words] == ["It's", " a", "  cafe\u0301", ",", " 专", "家", "x"]
    assert words[1] == (" a", 4, 6)
