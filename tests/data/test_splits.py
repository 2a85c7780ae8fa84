import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import moe
from tests.data.helpers import decode_documents, load_corpus, write_file
from tests.helpers import make_prose, make_sum_questions, write_jsonl


def test_text_splits_partition_file_in_order(tmp_path):
    text = make_prose(5000)
    corpus = load_corpus(write_file(tmp_path, "a.txt", text))
    (train_text,) = decode_documents(corpus, "train")
    (validation_text,) = decode_documents(corpus, "validation")
    (test_text,) = decode_documents(corpus, "test")
    assert train_text + validation_text + test_text == text
    assert len(test_text) == len(validation_text) == len(text) // 20


def test_held_out_rows_are_excluded_from_training_in_all_files(tmp_path):
    first_path = write_jsonl(tmp_path / "a.jsonl", make_sum_questions(100) * 2)
    second_path = write_jsonl(tmp_path / "b.jsonl", make_sum_questions(150))
    corpus = load_corpus([first_path, second_path])
    train_rows, validation_rows, test_rows = (
        {*decode_documents(corpus, split, 0), *decode_documents(corpus, split, 1)} for split in corpus.shards
    )
    assert train_rows.isdisjoint(test_rows)
    assert train_rows.isdisjoint(validation_rows)
    assert validation_rows.isdisjoint(test_rows)
    assert len(train_rows | validation_rows | test_rows) == 150

    corpus = load_corpus(second_path, first_path)
    assert len(decode_documents(corpus, "test")) == 200
    assert len(decode_documents(corpus, "train") + decode_documents(corpus, "validation")) == 50


def test_held_out_row_matching_ignores_whitespace(tmp_path):
    train_path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"row  {index}\n"} for index in range(40)])
    test_path = write_jsonl(tmp_path / "b.jsonl", [{"text": f"row {index}"} for index in range(20)])
    train_rows = decode_documents(load_corpus(train_path, test_path), "train")
    assert min(int(text.split()[1]) for text in train_rows) >= 20


def test_corpus_rejects_training_file_as_test_file(tmp_path):
    path = write_file(tmp_path, "a.txt", make_prose())
    copy_path = write_file(tmp_path, "b.txt", make_prose())
    with pytest.raises(moe.InputError, match="both training data and held-out"):
        load_corpus(path, path)
    with pytest.raises(moe.InputError, match="same content"):
        load_corpus(path, copy_path)


def write_text_files(directory, texts):
    for index, text in enumerate(texts):
        write_file(directory, f"{index:03}.py", text)
    return directory


def decode_splits(corpus, shard_index=0):
    return [decode_documents(corpus, split, shard_index) for split in corpus.shards]


def make_book(name, line_count):
    return "".join(f"{name} line {index}\n" for index in range(line_count))


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_splits_and_tokens_do_not_depend_on_files_parts_or_format(tmp_path, monkeypatch, tokenizer):
    texts = [f"def f{index}():\n    return {index * index}\n" for index in range(60)]
    rows = [{"text": text} for text in texts]
    settings = {"tokenizer": tokenizer, "bpe_vocab": 270}
    expected = load_corpus(write_jsonl(tmp_path / "all.jsonl", rows), **settings)
    monkeypatch.setattr("moe.data.parts._PART_CHARS", 300)
    monkeypatch.setattr("moe.data.summaries._GROUP_BYTES", 700)
    (tmp_path / "shards").mkdir()
    for start in range(0, 60, 7):
        pq.write_table(pa.Table.from_pylist(rows[start : start + 7]), tmp_path / f"shards/{start:02}.parquet")
    for path in (tmp_path / "shards", write_text_files(tmp_path / "src", texts)):
        for split, (shard,) in load_corpus(path, **settings).shards.items():
            (expected_shard,) = expected.shards[split]
            assert shard.metadata == expected_shard.metadata
            for name in ("tokens", "spans", "target_counts"):
                np.testing.assert_array_equal(getattr(shard, name), getattr(expected_shard, name))


def test_held_out_chars_applies_to_domain_and_duplicates_across_files_share_split(tmp_path):
    (tmp_path / "web").mkdir()
    for file_index in range(4):
        rows = [{"text": f"row {index:06}"} for index in range(50 * file_index, 50 * file_index + 100)]
        write_jsonl(tmp_path / f"web/{file_index}.jsonl", rows)
    splits = decode_splits(load_corpus(tmp_path / "web", held_out_chars=80))
    assert sum(map(len, splits)) == 400
    assert [len(set(rows)) for rows in splits] == [240, 5, 5]  # 80 of 4,000 characters, of 250 distinct rows


def test_long_files_hold_out_their_ends_and_their_copies_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("moe.data.text_jobs._CHUNK_CHARS", 2000)
    monkeypatch.setattr("moe.data.parts._PART_CHARS", 3000)
    books = [make_book(name, 500) for name in "ABC"]
    corpus = load_corpus(write_text_files(tmp_path / "books", [*books, " \n", books[0].replace(" ", "  ")]))
    train_texts, validation_texts, test_texts = decode_splits(corpus)
    assert list(map("".join, zip(train_texts, validation_texts, test_texts, strict=True))) == books
    assert [len(text) for text in test_texts] == [len(book) // 20 for book in books]
    (shard,) = corpus.shards["train"]
    assert (shard.tokens == 256).sum() == 6
    assert set(shard.tokens[shard.spans[:, [0, 2]]].flat) == {256}


def test_only_several_of_many_long_files_hold_out_their_ends(tmp_path):
    books = [make_book(f"{index:02}", 100) for index in range(30)]
    train_texts, _, test_texts = decode_splits(load_corpus(write_text_files(tmp_path, books), held_out_chars=160))
    assert len(set(train_texts) & set(books)) == 22
    assert len(test_texts) == 8
    assert sum(map(len, test_texts)) == pytest.approx(160, abs=8)


def test_test_files_and_their_copies_are_removed_from_training_directory(tmp_path, capsys):
    texts = [f"file {index}\n" for index in range(40)]
    directory = write_text_files(tmp_path / "src", texts)
    test_directory = write_text_files(tmp_path / "copies", [texts[1], texts[2].replace(" ", "\t")])
    copy_path = write_file(tmp_path, "copy.txt", texts[3])
    corpus = load_corpus(directory, [directory / "000.py", test_directory, copy_path])
    assert sorted(decode_documents(corpus, "train") + decode_documents(corpus, "validation")) == sorted(texts[4:])
    assert capsys.readouterr().err == "src: skipped files: 1 in --eval-data (000.py)\n"
    test_corpus = load_corpus((), [directory / "000.py", copy_path])
    assert [shard.name for shard in test_corpus.mark_trained_domains(corpus.trained_on)] == ["000", "copy"]


def test_chats_with_the_same_prompt_share_split_and_store_loss_mask(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"q{index % 20}"}, {"role": "assistant", "content": f"é{index}"}] * 2}
        for index in range(60)
    ]
    corpus = load_corpus(write_jsonl(tmp_path / "a.jsonl", rows))
    indices_by_split = []
    for (shard,) in corpus.shards.values():
        answers = bytes(shard.tokens[shard.loss_mask].clip(max=255).tolist()).split(b"\xff")[:-1]
        assert shard.scored_bytes == sum(map(len, answers))
        assert answers[::2] == answers[1::2]
        assert shard.loss_mask[shard.spans[:, 1:]].all()
        indices_by_split.append([int(answer.decode().removeprefix("é")) for answer in answers[::2]])
    assert sorted(itertools.chain(*indices_by_split)) == list(range(60))
    assert [len({index % 20 for index in indices}) for indices in indices_by_split] == [18, 1, 1]


def test_domain_rejects_files_with_different_row_kinds(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", make_sum_questions())
    write_jsonl(tmp_path / "b.jsonl", [{"text": "plain"}])
    with pytest.raises(moe.InputError, match=r"b\.jsonl has documents, and an earlier file of .* has questions"):
        load_corpus(tmp_path)
