"""Compares the scores of a prefix tree with a plain forward pass on each sequence."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe
from moe.evaluation import continuations
from moe.evaluation.continuations import Continuation, score_continuations
from moe.evaluation.prefix_tree import build_prefix_tree
from tests.helpers import make_random_model

CONTEXT = 200


def compute_expected_score(model, token_ids, scored_count):
    length = len(token_ids) - 1
    inputs = np.pad(token_ids[:-1], (0, CONTEXT - length))
    logits = np.asarray(model(inputs[None], np.arange(CONTEXT)[None] < length).logits, np.float64)[0, :length]
    log_probabilities = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    targets = token_ids[1:]
    is_greedy = (logits.argmax(-1) == targets)[-scored_count:].all()
    return log_probabilities[np.arange(length), targets][-scored_count:].sum(), is_greedy


def make_continuations():
    """Returns questions with a common prefix that spans several chunks and key blocks, and with related choices."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(256, size=150)
    sequences = [Continuation(np.array([5, 6], np.int32), 1), Continuation(prefix.astype(np.int32), 149)]
    for length in (1, 9, 30):
        question = [*prefix, *generator.integers(256, size=length)]
        for choice in ([1], [2], [1, 3, 4], [1, 3, 5, 6], [1, 3, 4]):
            sequences.append(Continuation(np.array(question + choice, np.int32), len(choice)))
    return sequences


def assert_scores_match_separate_passes(model, reference_model=None):
    sequences = make_continuations()
    for sequence, score in zip(sequences, score_continuations(model, sequences), strict=True):
        log_likelihood, is_greedy = compute_expected_score(reference_model or model, *sequence)
        assert score.log_likelihood == pytest.approx(log_likelihood, rel=1e-5, abs=1e-4)
        assert score.is_greedy == is_greedy


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(continuations, "_CPU_CHUNK_SIZE", 64)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=5), min_size=1, max_size=8))
def test_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = build_prefix_tree([np.array(ids, np.int32) for ids in sequences], [len(ids) for ids in sequences])
    assert len(tree.token_ids) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    for ids, nodes in zip(sequences, tree.suffix_nodes, strict=True):
        assert tree.token_ids[nodes].tolist() == ids
        assert tree.positions[nodes].tolist() == list(range(len(ids)))


def test_shared_prefixes_give_the_scores_of_separate_passes():
    assert_scores_match_separate_passes(make_random_model(context=CONTEXT))


def test_is_greedy_requires_every_token_to_be_the_top_prediction():
    model = make_random_model(context=CONTEXT)
    token_ids = [7, 8]
    for _ in range(2):
        inputs = np.pad(token_ids, (0, CONTEXT - len(token_ids)))[None]
        token_ids.append(int(np.asarray(model(inputs, inputs >= 0).logits)[0, len(token_ids) - 1].argmax()))
    sequences = [Continuation(np.array(ids, np.int32), 2) for ids in (token_ids, [*token_ids[:3], token_ids[3] ^ 1])]
    assert [score.is_greedy for score in score_continuations(model, sequences)] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("layer_settings", [{"capacity_factor": 0.5}, {"router": "causal_expert_choice"}], ids=str)
def test_requests_do_not_compete_for_experts(layer_settings):
    assert_scores_match_separate_passes(make_random_model(context=CONTEXT, **layer_settings))


@dataclasses.dataclass(frozen=True)
class NegatedRouter(moe.Router):
    def logits(self, x, gate):
        return -x @ gate


@pytest.mark.slow
def test_int8_offloaded_model_with_a_custom_router_and_uneven_layers_is_scored():
    model = make_random_model(context=CONTEXT, num_layers=2, router=NegatedRouter())
    model = moe.mask_experts(model, [(0, 1), (0, 2), (1, 3)]).quantized()
    assert_scores_match_separate_passes(model.with_pool(moe.ExpertPool(1e6)), model)


@pytest.mark.slow
def test_sharded_model_has_the_scores_of_one_device(eight_devices):
    model = make_random_model(context=CONTEXT)
    with jax.set_mesh(moe.make_mesh(data=2, expert=4)):
        sharded_model = moe.shard(model)
    assert_scores_match_separate_passes(sharded_model, model)
