"""The tokens that are trained on and scored: they spell the exact text, and start as a prompt does."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.data.corpus import open_corpus
from moe.data.pairs import open_pairs
from moe.tokenization.prompts import tokenize_prompt
from moe.tokenization.tokenizer import ByteTokenizer
from tests.data.helpers import write_file
from tests.data.tokenizer_cases import TOKENIZERS
from tests.helpers import make_prose, make_tiny_config, write_jsonl

# A file has no NUL. Metaspace reads U+2581 as a space, so it is not lossless on that character.
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\u2581")
FRAGMENTS = st.sampled_from(["a", "b", " ", "  ", "\n", "\n\n", "\t", "aaaa", " router", "专家", "e\u0301", "<s>"])
TEXTS = st.lists(FRAGMENTS | CHARACTERS, min_size=1, max_size=30).map("".join)


def open_test_shard(path, tokenizer):
    (shard,) = open_corpus((), path, moe.DataConfig(), tokenizer).get_split("test")
    return shard


def get_scored_ids(shard, context_length):
    """Returns the targets of each document in the evaluation batches. Asserts that the windows have the same."""
    ids_by_document = {}
    # A first token that is scored from an empty prompt is in a last batch of length 1.
    for batch, documents in sorted(shard.iter_batches(context_length, 64), key=lambda item: item[0].inputs.shape[1]):
        for targets, loss_mask, document in zip(batch.targets, batch.loss_mask, documents, strict=True):
            ids_by_document.setdefault(document, []).extend(targets[loss_mask].tolist())
    window_ids = np.concatenate([window.targets for window in shard.get_windows(context_length)])
    assert sorted(window_ids[window_ids >= 0]) == sorted(itertools.chain(*ids_by_document.values()))
    return [ids_by_document[document] for document in sorted(ids_by_document)]


def remove_implicit_space(text, tokenizer_name):
    """Returns `text` without the leading space that a Metaspace tokenizer cannot tell from the one that it adds."""
    return text.removeprefix(" ") if "Metaspace" in tokenizer_name else text


@pytest.mark.parametrize("name", TOKENIZERS)
@given(TEXTS.filter(str.strip), st.integers(2, 9), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_scored_tokens_decode_to_text_file(tmp_path_factory, name, text, context_length, newline, bom):
    path = write_file(tmp_path_factory.mktemp("text"), "a.txt", bom + text.replace("\n", newline))
    shard = open_test_shard(path, TOKENIZERS[name])
    (ids,) = get_scored_ids(shard, context_length)
    assert TOKENIZERS[name].decode(ids) == remove_implicit_space(text, name)
    assert (shard.scored_bytes, shard.lossy_reason) == (len(text.encode()), None)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(TEXTS, min_size=1, max_size=3), st.integers(2, 9))
def test_scored_tokens_decode_to_text_rows(tmp_path_factory, name, texts, context_length):
    tokenizer = TOKENIZERS[name]
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", [{"text": text} for text in texts])
    for ids, text in zip(get_scored_ids(open_test_shard(path, tokenizer), context_length), texts, strict=True):
        assert ids[-1] == tokenizer.eos_token_id
        assert tokenizer.decode(ids[:-1]) == remove_implicit_space(text, name)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(TEXTS.filter(str.strip), TEXTS, st.integers(2, 9))
def test_scored_tokens_continue_question_prompt_with_answer(tmp_path_factory, name, question, answer, context_length):
    tokenizer = TOKENIZERS[name]
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", [{"question": question, "answer": answer}])
    shard = open_test_shard(path, tokenizer)
    (ids,) = get_scored_ids(shard, context_length)
    prompt_ids = tokenize_prompt(tokenizer, 1000, question, question=True)
    assert shard.get_windows(1000)[-1].ids.tolist() == prompt_ids + ids[:-1]
    assert ids[-1] == tokenizer.eos_token_id

    question_ids = prompt_ids[len(tokenizer.document_prefix_ids) :]
    expected = remove_implicit_space(question.removesuffix("\n") + "\n", name) + answer
    assert tokenizer.decode(question_ids + ids[:-1]) == expected


@pytest.mark.parametrize("name", ["trained BPE", "Metaspace file"])
@pytest.mark.parametrize("unit", [" router", "a", "ab a\n\n  专家"])
def test_long_text_has_the_tokens_of_one_library_call(tmp_path, monkeypatch, name, unit):
    monkeypatch.setattr("moe.data.text_jobs._CHUNK_CHARS", 30_001)
    monkeypatch.setattr("moe.tokenization.backend.MAX_ENCODE_CHARS", 20_001)  # so that chunks are divided again
    tokenizer = TOKENIZERS[name]
    text = unit * (200_000 // len(unit))
    shard = open_test_shard(write_file(tmp_path, "a.txt", text), tokenizer)
    np.testing.assert_array_equal(shard.tokens[1:], tokenizer._backend.encode(text, add_special_tokens=False).ids)


@pytest.mark.parametrize("name", ["bytes with BOS", "byte-level with BOS", "Metaspace with BOS"])
def test_every_window_starts_with_bos_if_prompts_do(tmp_path, name):
    tokenizer = TOKENIZERS[name]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{index} {make_prose(5)}"} for index in range(9)])
    corpus = open_corpus(path, (), moe.DataConfig(), tokenizer)
    (shard,) = corpus.get_split("test")
    rng = np.random.default_rng(0)
    batches = [batch for batch, _ in shard.iter_batches(8, 8)]
    batches += [corpus.sample_batch(rng, 20, 8), corpus.sample_paraphrases(rng, np.zeros(9, int), 8, "train")]
    assert {first_id for batch in batches for first_id in batch.inputs[..., 0].flat} == {tokenizer.bos_token_id}

    disjoint_windows = shard.get_windows(8, overlap=False)
    assert {window.ids[0] for window in disjoint_windows} == {tokenizer.bos_token_id}
    assert np.concatenate([window.ids[1:] for window in disjoint_windows]).tolist() == shard.tokens[1:-1].tolist()


@pytest.mark.parametrize("fields", [["text"], ["question", "answer"]])
def test_training_adds_no_bos_if_prompts_have_none(tmp_path, fields):
    tokenizer = TOKENIZERS["byte-level"]
    path = write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(fields, f"X{index}") for index in range(40)])
    corpus = open_corpus(path, (), moe.DataConfig(), tokenizer)
    batch = corpus.sample_batch(np.random.default_rng(0), 8, 32, document_mask=False)
    pairs_path = write_jsonl(tmp_path / "p.jsonl", [{"a": f"X{index}", "b": f"X {index}"} for index in range(40)])
    pair_batch = open_pairs(make_tiny_config(pairs=pairs_path), corpus).sample_batch(
        np.random.default_rng(0), 4, 32, "train"
    )

    first_prompt_id = tokenize_prompt(corpus.tokenizer, 32, "X1")[0]
    assert {*batch.inputs[:, 0], *pair_batch.inputs[..., 0].flat, first_prompt_id} == {ord("X")}
    assert tokenizer.bos_token_id not in batch.inputs
    # An EOS token separates packed documents, and is not trained to predict the next one.
    is_last_position_BT = batch.targets[:, :-1] == tokenizer.eos_token_id
    assert set(batch.inputs[:, 1:][is_last_position_BT]) == {tokenizer.eos_token_id}
    assert not batch.loss_mask[batch.inputs == tokenizer.eos_token_id].any()


def test_pretrained_model_that_was_fine_tuned_with_bos_keeps_it():
    """Release dfbcf8f trained every row with a BOS token, and stored `documents=True`."""
    tokenizer = dataclasses.replace(TOKENIZERS["byte-level"], questions=True, documents=True)
    assert tokenize_prompt(tokenizer, 32, "X") == [tokenizer.bos_token_id, ord("X"), ord("\n")]


def test_special_token_in_text_is_one_token_and_eos_has_no_bytes(tmp_path):
    tokenizer = TOKENIZERS["byte-level with BOS"]
    shard = open_test_shard(write_file(tmp_path, "a.txt", "X</s><s>Y"), tokenizer)
    assert get_scored_ids(shard, 8) == [[ord("X"), tokenizer.eos_token_id, tokenizer.bos_token_id, ord("Y")]]
    assert shard.scored_bytes == len("X<s>Y")


def test_pair_texts_keep_outer_whitespace_and_full_length(tmp_path):
    rows = [{"a": f"  a{index}\n", "b": f"b{index}"} for index in range(39)] + [{"a": "x" * 20, "b": "y" * 20}]
    corpus = open_corpus(write_file(tmp_path, "a.txt", make_prose()), (), moe.DataConfig())
    pairs = open_pairs(make_tiny_config(pairs=write_jsonl(tmp_path / "p.jsonl", rows)), corpus)
    texts = set()
    for split in ("train", "test"):
        batch = pairs.sample_batch(np.random.default_rng(0), 40, 32, split)
        for inputs, mask in zip(np.concatenate(batch.inputs), np.concatenate(batch.attention_mask), strict=True):
            texts.add(bytes(inputs[mask][1:].tolist()).decode())
    assert texts == {text for row in rows for text in row.values()}
    assert list(pairs.exact_fingerprint) == ["pairs"]


def test_lossy_reason_names_character_of_held_out_row_in_later_part(tmp_path, monkeypatch):
    class UppercaseLosingTokenizer(ByteTokenizer):
        def decode(self, ids):
            return super().decode(ids).lower()

    monkeypatch.setattr("moe.data.readers._BATCH_CHARS", 20)
    monkeypatch.setattr("moe.data.parts._PART_CHARS", 20)
    rows = [{"text": f"row {index}" + ("X" if index == 13 else "")} for index in range(20)]
    shard = open_test_shard(write_jsonl(tmp_path / "a.jsonl", rows), UppercaseLosingTokenizer())
    assert shard.lossy_reason.endswith("at 'X'")
