import itertools
import json

import numpy as np
import pytest

import moe
from moe.data.loading import open_dataset
from moe.data.pairs import open_pairs
from tests.helpers import make_prose, make_tiny_config, write_jsonl

PAIR_ROWS = [{"a": f"Is {index} é?", "b": f"{index}, is it?"} for index in range(40)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "notes.txt"
    path.write_text(make_prose(), encoding="utf-8")
    return open_dataset(moe.DataConfig(), path)


def open_pair_file(path, corpus):
    return open_pairs(make_tiny_config(pairs=path), corpus)


def decode_row(ids):
    """Returns the text of the byte tokens `ids`, without special tokens and padding."""
    return bytes(ids[ids < 256].tolist()).rstrip(b"\0").decode()


def sample_text_pairs(pair_dataset, split):
    first_rows, second_rows = pair_dataset.sample_batch(np.random.default_rng(0), 100, 32, split).inputs
    return list(zip(map(decode_row, first_rows), map(decode_row, second_rows), strict=True))


def test_held_out_pair_texts_are_excluded_from_training(corpus, tmp_path):
    rows = PAIR_ROWS + [{"a": row["b"], "b": f"{index} then"} for index, row in enumerate(PAIR_ROWS)]
    pair_dataset = open_pair_file(write_jsonl(tmp_path / "p.jsonl", rows), corpus)
    train_pairs = sample_text_pairs(pair_dataset, "train")
    test_pairs = sample_text_pairs(pair_dataset, "test")
    assert len(test_pairs) == 8
    assert len(train_pairs) > 60
    assert set(itertools.chain(*train_pairs)).isdisjoint(itertools.chain(*test_pairs))
    assert {frozenset(pair) for pair in train_pairs + test_pairs} <= {frozenset(row.values()) for row in rows}


def test_pair_file_is_invariant_to_format_order_and_duplicates(corpus, tmp_path):
    lines = [json.dumps({"B": row["a"], "A": row["b"], "intent": 1}) for row in PAIR_ROWS[::-1] + PAIR_ROWS[:3]]
    variant_path = tmp_path / "p.JSONL"
    variant_path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    expected = open_pair_file(write_jsonl(tmp_path / "c.jsonl", PAIR_ROWS), corpus)
    actual = open_pair_file(variant_path, corpus)
    assert actual.fingerprint == expected.fingerprint
    assert sample_text_pairs(actual, "train") == sample_text_pairs(expected, "train")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": "x"}], "line 1: a pair must have the fields 'a' and 'b'"),
        (PAIR_ROWS[:5], "3 distinct pairs besides the 2 that are held out"),
    ],
)
def test_invalid_pair_file_error_reports_cause(rows, message, corpus, tmp_path):
    with pytest.raises(moe.InputError, match=message):
        open_pair_file(write_jsonl(tmp_path / "p.jsonl", rows), corpus)
