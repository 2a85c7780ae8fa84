import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.tokenization import backend
from moe.tokenization.arithmetic import ArithmeticTokenizer
from moe.tokenization.bpe import train_bpe
from tests.helpers import make_prose

BPE_TOKENIZER = train_bpe([make_prose()], 300)


def test_arithmetic_tokenizer_ignores_spacing_and_equals_sign():
    assert ArithmeticTokenizer().encode("12+7 =").tolist() == [12, 64, 7]


def test_arithmetic_tokenizer_rejects_unknown_symbol():
    with pytest.raises(moe.InputError, match="cannot tokenize '64'"):
        ArithmeticTokenizer().encode("64 + 1")


def test_bpe_merges_most_frequent_pair_first():
    spec = json.loads(train_bpe(["ab ab abc xy"], 300).spec)
    assert spec["model"]["merges"] == [["a", "b"], ["Ġ", "ab"]]


@given(st.text())
def test_bpe_round_trips_any_text(text):
    ids = BPE_TOKENIZER.encode(text).tolist()
    assert BPE_TOKENIZER.decode(ids) == text
    assert BPE_TOKENIZER.eos_token_id not in ids


def test_subword_tokenizer_encodes_long_text_in_chunks(monkeypatch):
    text = make_prose(200)
    unchunked_ids = BPE_TOKENIZER.encode(text)
    monkeypatch.setattr(backend, "MAX_ENCODE_CHARS", 2000)
    assert BPE_TOKENIZER.encode(text).tolist() == unchunked_ids.tolist()
