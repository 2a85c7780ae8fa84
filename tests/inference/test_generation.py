"""Offline generation: decoding with the KV cache, sampling, stop sequences and streaming."""

import json
import string

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.checkpointing.checkpoint import save_model
from moe.cli.main import main
from moe.inference.context_limit import ContextLengthWarning
from moe.inference.sampling import SamplingParams, compute_top_p_mask, sample_tokens
from moe.tokenization.detokenizer import IncrementalDetokenizer
from moe.tokenization.subword import SubwordTokenizer
from moe.tokenization.tokenizer import ByteTokenizer
from tests.helpers import make_random_model, make_tiny_config, sample_normal

pytestmark = pytest.mark.filterwarnings("error:generation stopped")

LOG_PROBABILITIES = np.log(np.float32([0.15, 0.5, 0.05, 0.3]))


@pytest.fixture(scope="module")
def model():
    """A byte-level model whose head favors lowercase letters, so that each generated token is one character."""
    model = moe.Transformer.init(jax.random.key(1), make_tiny_config(num_layers=2).model)
    letter_mask = (np.arange(257) >= ord("a")) & (np.arange(257) <= ord("z"))
    return model.replace(weights=model.weights.replace(head=model.weights.head * letter_mask * 4))


def generate_without_cache(model, prompt, token_count):
    """Decodes `token_count` tokens after `prompt` greedily, with one full forward pass of `model` for each."""
    token_ids = list(prompt.encode())
    for _ in range(token_count):
        padded_ids = token_ids + [0] * (32 - len(token_ids))
        token_ids.append(int(model.logits([padded_ids])[0, len(token_ids) - 1].argmax()))
    return bytes(token_ids).decode()[len(prompt) :]


def test_greedy_decoding_matches_uncached_decoding(model):
    assert moe.generate(model, "hello", max_tokens=12) == generate_without_cache(model, "hello", 12)


def test_generation_stops_at_context_length_and_warns(model):
    prompt = "the quick brown fox jumps over"  # 30 of 32 positions; the third output token needs no position
    expected = generate_without_cache(model, prompt, 3)
    with pytest.warns(ContextLengthWarning, match="context length of 32 tokens, before max_tokens=9$") as records:
        assert moe.generate(model, prompt, 9) == expected
    assert [record.filename for record in records] == [__file__]
    with pytest.warns(ContextLengthWarning):
        assert "".join(moe.stream(model, prompt, 9)) == expected
    with pytest.warns(ContextLengthWarning):
        assert moe.generate_ids(model, [list(prompt.encode())], 9) == [list(expected.encode())]


def test_context_length_warning_lists_only_truncated_prompts(model):
    with pytest.warns(ContextLengthWarning, match="indices 0, 2$") as records:
        texts = moe.generate(model, ["x" * 32, "x" * 24, "x" * 25], 9)
    assert [len(text) for text in texts] == [1, 9, 8]
    assert [record.message.prompt_indices for record in records] == [(0, 2)]


def test_sequence_that_ends_within_context_does_not_warn(model):
    assert len(moe.generate(model, "x" * 30, 3)) == 3
    assert moe.generate(model, "x" * 32, 9, stop=list(string.ascii_lowercase)) == ""


def test_generate_command_reports_context_length_on_stderr(model, tmp_path, capsys):
    save_model(tmp_path, model)
    assert main(["generate", str(tmp_path), "x" * 30]) == 0
    output = capsys.readouterr()
    assert output.out == generate_without_cache(model, "x" * 30, 3) + "\n"
    assert output.err == "moe: generation stopped at the context length of 32 tokens, before max_tokens=128\n"


def test_top_p_without_temperature_is_rejected(model, capsys):
    message = "top_p=0.9 has no effect with temperature=0"
    for function, prompt in ((moe.generate, "a"), (moe.stream, "a"), (moe.generate_ids, [[1]])):
        with pytest.raises(moe.InputError, match=message):
            function(model, prompt, top_p=0.9)
    assert main(["generate", "./absent", "a", "--top-p=0.9"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1, 1e-50), (1, 1e-40), (1e-50, 1), (1e-35, 0.5), (1e-20, 1), (1e300, 1e-9)]
)
def test_extreme_temperature_or_top_p_selects_top_token(model, temperature, top_p):
    text = moe.generate(model, "hello", 8, temperature=temperature, top_p=top_p)
    assert text == generate_without_cache(model, "hello", 8)


@pytest.mark.parametrize("temperature", [0, 1])
def test_generate_rejects_nan_logits(model, temperature):
    nan_model = model.replace(weights=model.weights.replace(head=model.weights.head.at[0, 7].set(np.nan)))
    with pytest.raises(moe.InputError, match="logits are NaN"):
        moe.generate(nan_model, "a", 2, temperature=temperature)


def test_empty_batch_returns_empty_list(model):
    assert moe.generate(model, []) == moe.generate_ids(model, []) == []


def test_generate_ids_accepts_iterator_of_prompts(model):
    assert moe.generate_ids(model, iter([[97]]), 2) == [list(generate_without_cache(model, "a", 2).encode())]


@pytest.mark.parametrize("prompts", [None, [[]], [1, 2], [[1, [2]]], ["text"], [[257]]])
def test_generate_ids_rejects_invalid_prompts(model, prompts):
    with pytest.raises(moe.InputError, match="prompts"):
        moe.generate_ids(model, prompts)


@pytest.mark.parametrize("function", [moe.generate, moe.stream])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a\ud83d", r"the prompt .* lone surrogate '\\ud83d' at index 1"),
        ("\udcff", "lone surrogate"),
        ([{"role": "user", "content": "\ud83d"}], "message 0 .* lone surrogate"),
        ([{"role": "user", "text": "a"}], "content of message 0 must be a string"),
        (None, "prompt must be text"),
    ],
    ids=["high-surrogate", "low-surrogate", "message-surrogate", "missing-content", "none"],
)
def test_invalid_prompt_is_rejected_before_generation(model, function, prompt, message):
    with pytest.raises(moe.InputError, match=message):
        function(model, prompt)


def test_sampling_is_determined_by_seed(model):
    first, repeated, other = (moe.generate(model, "a", 20, temperature=4, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other


def test_generate_accepts_zero_max_tokens_and_empty_prompt(model):
    assert moe.generate(model, "a", max_tokens=0) == ""
    assert len(moe.generate(model, "", max_tokens=3)) == 3


def test_generate_rejects_prompt_longer_than_context(model):
    with pytest.raises(moe.InputError, match=r"33 tokens.*context is 32"):
        moe.generate(model, "a" * 33)
    with pytest.raises(moe.InputError, match="index 1 has 33 tokens"):
        moe.generate(model, ["a", "a" * 33])
    with pytest.raises(moe.InputError, match=r"over .* tokens.*context is 32"):
        moe.generate(model, "a" * 10**7)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("top_p", 0),
        ("max_tokens", -1),
        ("seed", 0.5),
        ("stop", ""),
        ("stop", 5),
        ("stop", "\ud83d"),
        ("chat", True),
        ("question", "no"),
    ],
)
def test_generate_rejects_invalid_argument(model, name, value):
    with pytest.raises(moe.InputError, match=name):
        moe.generate(model, "a", **{name: value})


@pytest.mark.parametrize("sampling", [{}, {"temperature": 3, "top_p": 0.8}], ids=["greedy", "sampled"])
def test_ragged_batch_matches_unbatched_generation(model, sampling):
    prompts = ["a", "a prompt of 23 letters.", "middling"]
    seeds = [5, 6, 7]
    expected = [
        moe.generate(model, prompt, 10, seed=seed, **sampling) for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    assert moe.generate(model, prompts, 10, seed=seeds[0], **sampling) == expected


def test_prompts_do_not_share_expert_capacity():
    first, second = moe.generate_ids(make_random_model(capacity_factor=1), [[5], [5]], 6)
    assert first == second


def test_stop_sequence_finishes_only_matching_sequence_and_is_not_streamed(model):
    first, second = moe.generate(model, ["hello", "other"], 12, temperature=9)
    stop = first[5:8]
    assert moe.generate(model, ["hello", "other"], 12, temperature=9, stop=stop) == [first[:5], second]
    assert "".join(moe.stream(model, "hello", 12, temperature=9, stop=[stop])) == first[:5]
    assert list(moe.stream(model, "hello", 12)) == list(moe.generate(model, "hello", 12))


def test_chunked_prefill_and_cache_growth_match_full_forward_pass(model):
    long_context_model = model.replace(config=make_tiny_config(num_layers=2, context=4096).model)
    for prompt_length, max_tokens in ((500, 540), (1100, 5)):  # the first case exceeds its initial cache length
        prompt = np.random.default_rng(0).integers(256, size=prompt_length).tolist()
        (generated_ids,) = moe.generate_ids(long_context_model, [prompt], max_tokens)
        logits = long_context_model.logits(np.resize(prompt + generated_ids, (1, 1105)))
        assert logits[0, prompt_length - 1 :][:max_tokens].argmax(-1).tolist() == generated_ids


def test_new_prompt_causes_no_compilation(model):
    moe.generate(model, "first", 3, temperature=1)
    events = []

    def record_event(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    moe.generate(model, "a rather longer one", 9, temperature=0.5, top_p=0.5, seed=3)
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert not [event for event in events if "compile" in event]


@given(st.text("ab专😀", max_size=12), st.lists(st.text("ab专", min_size=1, max_size=3), max_size=1))
def test_detokenizer_emits_complete_characters_until_stop_sequence(text, stop_sequences):
    detokenizer = IncrementalDetokenizer(ByteTokenizer(), stop_sequences, [])
    deltas = []
    for token_id in [*text.encode(), None]:
        if not detokenizer.is_finished:
            deltas.append(detokenizer.add_token(token_id))
    expected = text.partition(stop_sequences[0])[0] if stop_sequences else text
    assert "".join(deltas) == expected


@pytest.fixture(scope="module")
def special_token_model(model):
    """`model` with a tokenizer in which the id of the letter "e" is the special token `<|user|>`."""
    vocabulary = {"<|user|>" if token_id == ord("e") else chr(token_id): token_id for token_id in range(256)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": ord("e"), "content": "<|user|>", "special": True, **flags}],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    return model.replace(tokenizer=SubwordTokenizer(json.dumps(spec)))


def test_generated_text_omits_special_tokens(special_token_model):
    sampling = {"max_tokens": 30, "temperature": 2, "seed": 1}
    (token_ids,) = moe.generate_ids(special_token_model, [[ord("a")]], **sampling)
    assert ord("e") in token_ids[1:-1]
    expected = "".join(map(chr, token_ids)).replace("e", "")
    assert moe.generate(special_token_model, "a", **sampling) == expected
    assert "".join(moe.stream(special_token_model, "a", **sampling)) == expected


@pytest.mark.parametrize(("stop", "expected"), [("<|user|>", "ab"), ("<|user|>:", "ab"), ("user", "abcd"), ("bc", "a")])
def test_special_token_ends_text_only_if_stop_sequence_contains_it(special_token_model, stop, expected):
    detokenizer = IncrementalDetokenizer(special_token_model.tokenizer, [stop], [])
    deltas = [detokenizer.add_token(token_id) for token_id in [*b"abecd", None] if not detokenizer.is_finished]
    assert "".join(deltas) == expected


def test_detokenizer_drops_truncated_final_character():
    detokenizer = IncrementalDetokenizer(ByteTokenizer(), [], [])
    assert "".join(map(detokenizer.add_token, [*"专😀".encode()[:-1], None])) == "专"


@pytest.mark.parametrize(
    ("top_p", "expected_ids"), [(0.0, [1]), (1e-9, [1]), (0.49, [1]), (0.51, [1, 3]), (0.81, [0, 1, 3])]
)
def test_top_p_mask_selects_minimal_nucleus(top_p, expected_ids):
    assert np.flatnonzero(compute_top_p_mask(LOG_PROBABILITIES, top_p)).tolist() == expected_ids


@given(st.integers(0, 2**32 - 1), st.floats(0.01, 0.99), st.sampled_from([0.3, 1.0, 5.0]))
def test_top_p_mask_matches_sorted_cumulative_sum(seed, top_p, temperature):
    logits = 3 * sample_normal(seed, 50)
    weights = np.exp(logits.astype(float) / temperature)
    ranked_ids = np.argsort(-logits)
    nucleus_size = np.searchsorted(np.cumsum(weights[ranked_ids]) / weights.sum(), top_p) + 1
    mask = jax.jit(compute_top_p_mask)(logits, top_p, temperature)
    assert set(np.flatnonzero(mask)) == set(ranked_ids[:nucleus_size])


def test_sample_frequencies_match_temperature_and_top_p_distribution():
    sample_count = 4000
    ones = np.ones(sample_count, np.float32)
    sampling = SamplingParams(
        temperature=2 * ones,
        top_p=0.75 * ones,
        seed=np.zeros(sample_count, np.uint32),
        output_token_count=np.arange(sample_count, dtype=np.uint32),
    )
    token_ids = sample_tokens(2 * LOG_PROBABILITIES * ones[:, None], sampling)
    assert np.bincount(token_ids, minlength=4) / sample_count == pytest.approx([0, 0.625, 0, 0.375], abs=0.025)


def test_generate_accepts_empty_or_replacement_character_prompt_after_bos(model):
    document_model = model.replace(tokenizer=ByteTokenizer(documents=True))
    texts = moe.generate(document_model, ["", "\ufffd"], 3, temperature=0.01, seed=np.int32(1), stop=None)
    assert [len(text) for text in texts] == [3, 3]
