"""Tests compatibility with checkpoints, exports and token caches from commit dfbcf8f. See tests/stored/README.md."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import moe
from moe.checkpointing.loading import find_model_source
from moe.data.loading import open_model_dataset
from moe.tokenization.prompts import tokenize_prompt
from moe.tokenization.serialization import deserialize_tokenizer
from tests.compatibility.cases import (
    EXPECTED,
    assert_json_matches,
    assert_outputs_match,
    assert_scores_match,
    read_expected_array,
    read_json,
)
from tests.helpers import assert_close, write_jsonl

pytestmark = pytest.mark.usefixtures("artifacts")

MODELS = EXPECTED["models"]


@pytest.mark.parametrize("model_path", MODELS)
@pytest.mark.usefixtures("definition_1_prefixes")
def test_checkpoint_reproduces_logits_routing_and_scores(model_path, custom_classes):
    model = moe.load(model_path, "float32", custom=list(custom_classes.values()))
    assert_outputs_match(model, model_path, tolerance=1e-4)
    expected = MODELS[model_path]
    assert_scores_match(model, expected["files"], expected["scores"])


@pytest.mark.parametrize("model_path", MODELS)
def test_checkpoint_restores_config_including_omitted_defaults(model_path, custom_classes):
    model = moe.load(model_path, custom=list(custom_classes.values()))
    expected = MODELS[model_path]["config"]
    if model_path == "models/exported":  # its router_aux_loss_coef=0.01 is imported at transformers' scale, with k=2
        expected = expected | {"moe": expected["moe"] | {"balance_strength": 0.02}}
    assert_json_matches(dataclasses.asdict(model.config), expected, allow_new_keys=True)


@pytest.mark.parametrize("model_path", ["models/numbers", "models/huggingface"])
def test_bfloat16_checkpoint_approximates_float32_logits(model_path):
    logits = moe.load(model_path).logits(read_expected_array(model_path, "token_ids"))
    assert_close(logits, read_expected_array(model_path, "logits"), tolerance=0.05)


def test_huggingface_checkpoint_applies_chat_template():
    """The stored chat template raises an exception for a message with the role "cat"."""
    with pytest.raises(moe.InputError, match="cats may not speak"):
        moe.generate(moe.load("models/huggingface"), [{"role": "cat", "content": "hello"}])


@pytest.mark.parametrize("questions", [False, True])
def test_huggingface_checkpoint_keeps_plain_questions_despite_chat_template(questions):
    source = find_model_source("models/huggingface")
    tokenizer = deserialize_tokenizer({**source.stored_tokenizer, "questions": questions})
    # An export has the default data settings, so its tokenizer alone must keep the form that it was trained on.
    config = moe.DataConfig() if questions else source.config.data
    path = write_jsonl(Path("cats.jsonl"), [{"question": "a cat", "answer": "sat"}])
    (window,) = open_model_dataset(tokenizer, config, [path]).get_split("test")[0].get_windows(64)
    prompt_ids = tokenize_prompt(tokenizer, 64, "a cat", question=True, use_chat_template=config.chat_template)
    assert prompt_ids == tokenizer.encode("a cat\n").tolist()
    assert window.ids[: len(prompt_ids)].tolist() == prompt_ids


def test_huggingface_checkpoint_export_includes_source_files(artifacts):
    moe.export(moe.unmask_experts(moe.load("models/huggingface")), "exported")
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        source_path = artifacts / "pretrained/granitemoe" / name
        assert (artifacts / "exported" / name).read_bytes() == source_path.read_bytes()


def test_load_error_names_missing_custom_class():
    with pytest.raises(moe.InputError, match="CappedRouter"):
        moe.load("models/custom")


def test_export_matches_stored_json_files_and_tensors(artifacts):
    stored_directory = artifacts / "models/exported"
    output_directory = artifacts / "exported"
    moe.export(moe.load("models/base"), output_directory)
    # The stored export has `balance_strength`, 0.01, which is k=2 times transformers' coefficient.
    expected_config = read_json(stored_directory / "config.json") | {"router_aux_loss_coef": 0.005}
    assert read_json(output_directory / "config.json") == expected_config
    for name in ("tokenizer_config.json", "tokenizer.json"):
        assert read_json(output_directory / name) == read_json(stored_directory / name)
    np.testing.assert_equal(
        safetensors.numpy.load_file(output_directory / "model.safetensors"),
        safetensors.numpy.load_file(stored_directory / "model.safetensors"),
    )


def test_stored_token_cache_entry_is_not_reused(artifacts, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(artifacts / "cache"))
    (stored_entry,) = artifacts.glob("cache/tokens/*/")
    moe.evaluate(moe.load("models/subwords"), MODELS["models/subwords"]["files"])
    assert set(artifacts.glob("cache/tokens/*/")) > {stored_entry}
