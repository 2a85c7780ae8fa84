import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from tests.data.helpers import load_corpus, write_file
from tests.helpers import make_prose, make_sum_questions, write_jsonl

EOS_TOKEN_ID = 256


def test_domain_names_include_directory_for_equal_file_names(tmp_path):
    law_path = write_file(tmp_path / "law", "a.txt", make_prose(50))
    code_path = write_file(tmp_path / "code", "a.txt", make_prose(60))
    corpus = load_corpus([law_path, code_path])
    assert [shard.name for shard in corpus.get_split("test")] == ["law/a.txt", "code/a.txt"]


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=6), st.integers(2, 40))
def test_evaluation_batches_include_each_answer_token_once(tmp_path_factory, lengths, context_length):
    answer_text = make_prose(9).replace(" ", "").replace("\n", "")
    rows = [
        {"question": "?" * question_length, "answer": answer_text[:answer_length]}
        for question_length, answer_length in lengths
    ]
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", rows)
    (shard,) = load_corpus((), path).get_split("test")
    targets_by_example = [[] for _ in rows]
    for batch, example_indices in shard.iter_batches(context_length, 100):
        for targets, loss_mask, example_index in zip(batch.targets, batch.loss_mask, example_indices, strict=True):
            targets_by_example[example_index] += targets[loss_mask].tolist()
    assert targets_by_example == [[*row["answer"].encode(), EOS_TOKEN_ID] for row in rows]


@pytest.mark.parametrize("context_length", [8, 64])
def test_training_batch_is_packed_with_loss_only_on_answers(tmp_path, context_length):
    rows = [{"question": "q" * (index + 1), "answer": "A" * (index % 7 + 1)} for index in range(30)]
    corpus = load_corpus(write_jsonl(tmp_path / "a.jsonl", rows))
    batch = corpus.sample_batch(np.random.default_rng(0), 20, context_length)
    assert batch.loss_mask.any(-1).all()
    is_answer_BT = np.isin(batch.targets, [ord("A"), EOS_TOKEN_ID])
    np.testing.assert_array_equal(batch.loss_mask, is_answer_BT & (batch.inputs != EOS_TOKEN_ID))


def test_unigram_loss_matches_token_entropy(tmp_path):
    train_path = write_file(tmp_path, "a.txt", "aaab" * 5000)
    test_path = write_file(tmp_path, "b.txt", "aaab" * 999 + "\n")
    assert load_corpus(train_path, test_path).compute_unigram_loss() == pytest.approx(0.5623, abs=0.02)


def test_corpus_trains_bpe_on_train_split_or_loads_tokenizer_file(tmp_path):
    train_path = write_file(tmp_path, "a.txt", make_prose())
    test_path = write_file(tmp_path, "b.txt", "zzzz " * 500)
    trained_tokenizer = load_corpus(train_path, test_path, tokenizer="bpe", bpe_vocab=300).tokenizer
    assert trained_tokenizer.vocab_size == 300
    assert len(trained_tokenizer.encode(" router")) == 1
    assert len(trained_tokenizer.encode("zzzz")) == 4

    spec = json.loads(trained_tokenizer.spec)
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer_path = write_file(tmp_path, "t.json", json.dumps(spec))
    loaded_tokenizer = load_corpus(train_path, tokenizer=str(tokenizer_path)).tokenizer
    np.testing.assert_array_equal(loaded_tokenizer.encode(make_prose(3)), trained_tokenizer.encode(make_prose(3)))

    with pytest.raises(moe.InputError, match=r"tokenizer\.json"):
        load_corpus(train_path, tokenizer=str(train_path))


def test_domains_are_marked_by_how_many_of_their_files_were_trained_on(tmp_path):
    rows = make_sum_questions(90)
    for directory_name, starts in {"train": [0, 30], "overlap": [30, 60], "resharded": [0, 20, 40]}.items():
        (tmp_path / directory_name).mkdir()
        for start in starts:
            write_jsonl(tmp_path / directory_name / f"{start:02}.jsonl", rows[start : start + starts[1] - starts[0]])

    def get_marked_names(train_path, test_paths):
        trained_on = load_corpus(tmp_path / train_path).trained_on
        corpora = [load_corpus((), tmp_path / path) for path in test_paths]
        return [corpus.mark_trained_domains(trained_on)[0].name for corpus in corpora]

    assert get_marked_names("train", ["resharded", "overlap", "overlap/30.jsonl", "overlap/60.jsonl"]) == [
        "resharded (trained on)",
        "overlap (partly trained on)",
        "30 (trained on)",
        "60",
    ]
    assert get_marked_names("train/30.jsonl", ["overlap"]) == ["overlap (partly trained on)"]


def test_skipped_rows_are_reported_once_per_domain_and_also_on_cache_hit(tmp_path, monkeypatch, capsys):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{index}" if index else None} for index in range(9)])
    for _ in range(2):
        monkeypatch.setattr("moe.data.corpus._logged_notes", set())  # as in a new process
        load_corpus(f"web={tmp_path}")
        load_corpus(f"web={tmp_path}")
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("web: skipped 2 of 18 rows")
