"""Training rows, and the loss masks of chats in training rows and evaluation windows."""

import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.data.bin_packing import pack_bins
from moe.data.corpus import open_corpus
from moe.data.dataset import IGNORED_TARGET
from tests.data.helpers import load_corpus
from tests.data.tokenizer_cases import TOKENIZERS
from tests.helpers import make_random_model, write_jsonl


def get_examples(batch):
    """Returns the inputs, the targets and the loss mask of each example in `batch`, as tuples."""
    return [
        tuple(tuple(array[row, ids == index].tolist()) for array in batch[:3])
        for row, ids in enumerate(batch.segment_ids)
        for index in range(1, ids.max() + 1)
    ]


def pack_one_by_one(sizes, capacity):
    """Returns the free space of each bin after best-fit decreasing."""
    free_spaces = []
    for size in sorted(sizes, reverse=True):
        free_space = min((space for space in free_spaces if space >= size), default=capacity)
        if free_space < capacity:
            free_spaces.remove(free_space)
        free_spaces.append(free_space - size)
    return free_spaces


@given(st.lists(st.integers(1, 20), max_size=80))
def test_bins_hold_each_item_once_and_match_best_fit_decreasing(sizes):
    groups = pack_bins(np.bincount(np.array(sizes, int)), 20)
    bins = [group.item_sizes for group in groups for _ in range(group.bin_count)]
    assert sorted(size for item_sizes in bins for size in item_sizes) == sorted(sizes)
    assert sorted(20 - sum(item_sizes) for item_sizes in bins) == sorted(pack_one_by_one(sizes, 20))


@pytest.mark.parametrize("tokenizer", [None, TOKENIZERS["byte-level"]], ids=["with BOS", "without BOS"])
def test_packed_examples_are_untruncated_and_equally_frequent(tmp_path, tokenizer):
    rows = [{"question": f"{index}" + "?" * index, "answer": "X" * (1 + index % 4)} for index in range(24)]
    corpus = open_corpus(write_jsonl(tmp_path / "a.jsonl", rows), (), moe.DataConfig(), tokenizer)
    (shard,) = corpus.get_split("train")
    expected = {
        (tuple(window.ids.tolist()), tuple(window.targets[window.targets >= 0].tolist()))
        for window in shard.get_windows(40)
    }
    batch = corpus.sample_batch(np.random.default_rng(0), 3000, 40)
    counts = collections.Counter(
        (inputs, tuple(np.compress(loss_mask, targets).tolist())) for inputs, targets, loss_mask in get_examples(batch)
    )
    assert set(counts) == expected
    np.testing.assert_allclose(list(counts.values()), counts.total() / len(expected), rtol=0.25)
    np.testing.assert_array_equal(batch.attention_mask, batch.segment_ids > 0)
    assert batch.attention_mask.mean() > 0.85


def test_long_and_short_documents_are_sampled_by_token_count(tmp_path):
    rows = [{"text": f"{index:03}" + ("a" * 197 if index % 10 == 0 else "b" * 7)} for index in range(200)]
    corpus = load_corpus(write_jsonl(tmp_path / "a.jsonl", rows))
    (shard,) = corpus.get_split("train")
    batch = corpus.sample_batch(np.random.default_rng(0), 2000, 32)
    sampled_ratio = np.sum(batch.targets == ord("a")) / np.sum(batch.targets == ord("b"))
    assert sampled_ratio == pytest.approx(shard.target_counts[ord("a")] / shard.target_counts[ord("b")], rel=0.15)


def test_rows_without_document_mask_are_full_and_have_no_segment_ids(tmp_path):
    rows = [{"text": f"{index:02} cats"} for index in range(30)]
    batch = load_corpus(write_jsonl(tmp_path / "a.jsonl", rows)).sample_batch(
        np.random.default_rng(0), 4, 20, document_mask=False
    )
    assert batch.segment_ids is None
    assert batch.loss_mask.all()
    assert (batch.inputs[:, ::8] == 256).all()  # the third document is truncated


@pytest.fixture(scope="module")
def chat_corpus(tmp_path_factory):
    """Returns a corpus whose targets are the uppercase letters, some of which follow a long run of other tokens."""
    rows = [{"text": f"{index:02}" + "AB" + "u" * (300 if index % 2 else 1) + "CDE"} for index in range(20)]
    corpus = load_corpus(write_jsonl(tmp_path_factory.mktemp("chats") / "a.jsonl", rows))
    (shard,) = corpus.get_split("train")
    shard = dataclasses.replace(shard, loss_mask=np.isin(shard.tokens, list(b"ABCDE")))
    return dataclasses.replace(corpus, shards={"train": [shard]})


@pytest.mark.parametrize("document_mask", [True, False])
def test_training_rows_obey_loss_mask_and_have_targets(chat_corpus, document_mask):
    batch = chat_corpus.sample_batch(np.random.default_rng(0), 500, 16, document_mask=document_mask)
    # BOS replaces the first input of a window inside a document, and then predicts nothing.
    np.testing.assert_array_equal(batch.loss_mask, np.isin(batch.targets, list(b"ABCDE")) & (batch.inputs != 256))
    assert batch.loss_mask.any(1).all()


@given(st.integers(2, 40))
def test_evaluation_scores_each_masked_target_once(chat_corpus, context_length):
    (shard,) = chat_corpus.get_split("train")
    expected = list(b"ABCDE") * len(shard.spans)
    batches = [batch for batch, _ in shard.iter_batches(context_length, 400)]
    assert np.concatenate([batch.targets[batch.loss_mask] for batch in batches]).tolist() == expected
    targets = np.concatenate([window.targets for window in shard.get_windows(context_length)])
    assert targets[targets != IGNORED_TARGET].tolist() == expected
    disjoint_targets = np.concatenate([window.targets for window in shard.get_windows(context_length, overlap=False)])
    assert set(disjoint_targets.tolist()) <= {IGNORED_TARGET, *expected}


def test_evaluation_accepts_batches_without_targets(chat_corpus, monkeypatch):
    monkeypatch.setattr("moe.evaluation.evaluator.get_batch_tokens", lambda _: 128)
    (shard,) = chat_corpus.get_split("train")
    scores = moe.evaluate_domains(make_random_model(), [shard])["domains"][shard.name]
    assert scores["tokens"] == 5 * len(shard.spans)
    assert np.isfinite(scores["loss"])
