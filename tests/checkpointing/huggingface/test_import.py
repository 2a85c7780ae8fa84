"""Import from the Hugging Face format, against the logits and token ids that transformers produced."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe
from moe.checkpointing.huggingface.files import StoredTensor
from moe.checkpointing.huggingface.importer import import_model
from moe.checkpointing.huggingface.pretrained import open_pretrained
from moe.checkpointing.huggingface.transposition import transpose_into
from moe.cli.main import main
from moe.distributed.memory import check_memory
from moe.tokenization.serialization import deserialize_tokenizer
from tests.checkpointing.huggingface.cases import (
    EXPECTED_LOGITS,
    FAMILIES,
    PRETRAINED_DIRECTORY,
    TOKEN_IDS,
    assert_trees_equal,
    copy_fixture_with_overrides,
    load_tensors,
)
from tests.helpers import assert_close

EXPECTED_TOKENS = json.loads((PRETRAINED_DIRECTORY / "tokens.json").read_text())


@pytest.mark.parametrize("name", FAMILIES)
def test_imported_logits_match_transformers(name):
    model = moe.load(PRETRAINED_DIRECTORY / name, "float32")
    assert_close(model.logits(TOKEN_IDS), EXPECTED_LOGITS[name])
    assert model.config.moe.balance == ("none" if name == "llama" else "aux_loss")


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe"])
def test_fused_sharded_float16_import_matches_unfused_weights(name):
    fused_directory = PRETRAINED_DIRECTORY / f"{name}-fused"
    assert len(list(fused_directory.glob("*.safetensors"))) > 1
    assert_trees_equal(moe.load(fused_directory), moe.load(PRETRAINED_DIRECTORY / name, jnp.float32))


def test_tensor_dtype_overrides_config_dtype(tmp_path):
    block = moe.load(copy_fixture_with_overrides("olmoe", tmp_path, dtype="float32")).weights.blocks[0]
    assert block.attention.qkv.dtype == jnp.bfloat16
    assert block.ffn.gate[0].dtype == jnp.float32


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("row_count", [1, 8, 29])
def test_transpose_into_writes_at_column_offset(row_count, dtype):
    source = np.arange(row_count * 5).reshape(row_count, 5).astype(dtype)
    target = np.zeros((5, row_count + 4), dtype)
    transpose_into(source, target, 3)
    np.testing.assert_array_equal(target, np.pad(source.T, ((0, 0), (3, 1))))


def test_import_reads_matrix_in_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("moe.checkpointing.huggingface.importer._CHUNK_BYTES", 1)
    embedding = np.arange(150 * 8, dtype=np.float32).reshape(150, 8)
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": -embedding}
    weights = moe.load(copy_fixture_with_overrides("olmoe", tmp_path, tensors, vocab_size=150)).weights
    assert_trees_equal((weights.embedding, weights.head), (embedding, -embedding.T))


@pytest.mark.parametrize("name", ["granitemoe", "qwen2_moe"])
def test_import_shards_experts_over_mesh(name, eight_devices):
    with jax.set_mesh(moe.make_mesh(data=2, expert=4)):
        model = moe.load(PRETRAINED_DIRECTORY / name, "float32")
    assert {len(shard.data) for shard in model.weights.blocks[1].ffn.experts.weights[0].addressable_shards} == {1}
    assert all(len(array.devices()) == 8 for array in jax.tree.leaves(model))
    assert_trees_equal(model, moe.load(PRETRAINED_DIRECTORY / name, "float32"))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral"])
def test_import_skips_reading_routed_experts_for_offloading(name, monkeypatch):
    pretrained = open_pretrained(PRETRAINED_DIRECTORY / name)
    experts = import_model(pretrained).weights.blocks[1].ffn.experts
    for weight, tensors in zip(experts.weights, pretrained.get_expert_tensors(1, 3), strict=True):
        np.testing.assert_array_equal(np.concatenate([tensor.read_array() for tensor in tensors]).T, weight[3])

    read_tensors = []
    read_array = StoredTensor.read_array

    def record_read(tensor):
        read_tensors.append(tensor)
        return read_array(tensor)

    monkeypatch.setattr(StoredTensor, "read_array", record_read)
    model = import_model(
        pretrained, convert_block=lambda block: block.replace(attention=None), skip_routed_experts=True
    )
    assert all(block.attention is None for block in model.weights.blocks)
    assert isinstance(model.weights.blocks[0].ffn.experts.weights[0], jax.ShapeDtypeStruct)
    assert pretrained.get_expert_tensors(1, 3)[1][0] not in read_tensors


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling=.*linear"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5}}, "rope_parameters=.*llama3"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"mlp_bias": True}, "mlp_bias=true"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("llama", {"hidden_size": None}, "does not specify hidden_size"),
        ("llama", {"num_hidden_layers": "2"}, "has an invalid value"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8"),
        ("mixtral", {"sliding_window": 16}, "sliding_window=16"),
        ("qwen3_moe", {"sliding_window": 16, "use_sliding_window": True}, "sliding_window=16"),
        ("qwen2_moe", {"sliding_window": 16, "use_sliding_window": True, "layer_types": None}, "sliding_window=16"),
        ("qwen2_moe", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("llama", {"num_hidden_layers": 1}, r"unexpected tensors: model\.layers\.1\."),
        ("llama", {"tie_word_embeddings": False}, "missing tensors: lm_head.weight"),
        ("olmoe", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("olmoe", {"intermediate_size": 4}, r"gate_proj.weight \(got \[6, 8\], expected \[4, 8\]\)"),
        ("olmoe", {"tensors": {"model.layers.1.mlp.experts.3.up_proj.weight": None}}, "missing tensors: .*3.up_proj"),
        ("llama", {"tensors": {"model.norm.weight": np.ones(8, np.int8)}}, "model.norm.weight as I8"),
    ],
)
def test_import_rejects_unsupported_config_or_tensors(name, changes, message, tmp_path):
    with pytest.raises(moe.InputError, match=message):
        moe.load(copy_fixture_with_overrides(name, tmp_path, **changes))


def test_import_ignores_no_op_config_keys_and_redundant_tensors(tmp_path):
    def assert_config_unchanged(name, **changes):
        actual = open_pretrained(copy_fixture_with_overrides(name, tmp_path, **changes)).config
        assert actual == open_pretrained(PRETRAINED_DIRECTORY / name).config

    assert_config_unchanged("mixtral", sliding_window=64, router_jitter_noise=0.1)
    assert_config_unchanged("qwen2_moe", sliding_window=16, use_sliding_window=False)
    assert_config_unchanged("olmoe", rope_parameters=None, rope_scaling=None, rope_theta=50)
    embedding = load_tensors(PRETRAINED_DIRECTORY / "llama")["model.embed_tokens.weight"]
    redundant_tensors = {"lm_head.weight": embedding, "model.layers.0.self_attn.rotary_emb.inv_freq": embedding[0]}
    assert_config_unchanged("llama", tensors=redundant_tensors)


@pytest.mark.parametrize("file_name", ["model.safetensors", "config.json", "tokenizer_config.json", "tokenizer.json"])
def test_import_reports_truncated_file(file_name, tmp_path):
    path = copy_fixture_with_overrides("llama", tmp_path) / file_name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(moe.InputError, match=f"{file_name} is truncated"):
        moe.load(path.parent).tokenizer.encode("a")


def test_import_reports_missing_shard(tmp_path):
    shard_path = min(copy_fixture_with_overrides("mixtral-fused", tmp_path).glob("*.safetensors"))
    shard_path.unlink()
    with pytest.raises(moe.InputError, match=f"{shard_path.name} is missing"):
        moe.load(shard_path.parent)


def test_import_rejects_pickle_weights(tmp_path):
    directory = copy_fixture_with_overrides("llama", tmp_path)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(moe.InputError, match=re.escape("pickle (pytorch_model.bin)")):
        moe.load(directory)


def test_import_accepts_byte_order_mark_and_crlf(tmp_path):
    directory = copy_fixture_with_overrides("granitemoe", tmp_path)
    original_fingerprint = open_pretrained(directory).fingerprint
    for path in (*directory.glob("*.json"), directory / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    pretrained = open_pretrained(directory)
    expected = EXPECTED_TOKENS["granitemoe"]
    assert pretrained.tokenizer.encode_chat(expected["messages"]).tolist() == expected["chat"]
    assert pretrained.fingerprint == original_fingerprint


def test_fingerprint_changes_with_one_weight_in_any_row(tmp_path):
    tensor_name = "model.layers.1.block_sparse_moe.output_linear.weight"
    fingerprints = {open_pretrained(PRETRAINED_DIRECTORY / "granitemoe").fingerprint}
    for row in range(8):
        fused_experts = load_tensors(PRETRAINED_DIRECTORY / "granitemoe")[tensor_name]
        fused_experts[3, row, 0] *= 2
        directory = copy_fixture_with_overrides("granitemoe", tmp_path / str(row), {tensor_name: fused_experts})
        fingerprints.add(open_pretrained(directory).fingerprint)
    assert len(fingerprints) == 9


@pytest.mark.parametrize(
    "file_name", ["generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_fingerprint_covers_tokenizer_files(file_name, tmp_path):
    directory = copy_fixture_with_overrides("granitemoe", tmp_path)
    original_fingerprint = open_pretrained(directory).fingerprint
    path = directory / file_name
    path.write_text(path.read_text("utf-8") + " ", "utf-8")
    assert open_pretrained(directory).fingerprint != original_fingerprint


def test_aux_loss_coefficient_is_multiplied_by_k_on_import_and_divided_on_export(tmp_path):
    """With a uniform load, transformers' loss is k and ours is 1."""
    directory = copy_fixture_with_overrides("mixtral", tmp_path, num_experts_per_tok=4, router_aux_loss_coef=0.02)
    model = moe.load(directory)
    assert model.config.moe.balance_strength == 0.08
    moe.export(model, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["router_aux_loss_coef"] == 0.02


def test_memory_check_reports_required_and_free_sizes(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000_000))
    with pytest.raises(moe.InputError, match=r"it needs 2\.7 GB of memory, and only 0\.1 GB is free on this machine"):
        check_memory(2_700_000_000, "it")


@pytest.mark.parametrize("name", EXPECTED_TOKENS)
def test_imported_tokenizer_matches_transformers(name):
    original = open_pretrained(PRETRAINED_DIRECTORY / name).tokenizer
    expected = EXPECTED_TOKENS[name]
    tokenizer = deserialize_tokenizer(json.loads(json.dumps(original.to_json())))
    assert {tokenizer} == {original}
    assert {text: tokenizer.encode_prompt(text).tolist() for text in expected["prompts"]} == expected["prompts"]
    assert tokenizer.encode_chat(expected["messages"]).tolist() == expected["chat"]
    assert tokenizer.decode(tokenizer.encode("a cat")) == "a cat"
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.vocab_size) == (1, 2, 48)
    assert tokenizer.eos_token_ids == ((2,) if name == "llama-gpt2" else (2, 0))


def test_chat_template_exception_becomes_input_error():
    with pytest.raises(moe.InputError, match="cats may not speak"):
        open_pretrained(PRETRAINED_DIRECTORY / "llama").tokenizer.encode_chat([{"role": "cat", "content": "a"}])


def test_chat_template_runs_in_sandbox(tmp_path):
    directory = copy_fixture_with_overrides("granitemoe", tmp_path)
    (directory / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    with pytest.raises(moe.InputError, match="unsafe"):
        open_pretrained(directory).tokenizer.encode_chat([{"role": "sam", "content": "a"}])


def test_text_generation_requires_tokenizer_file(capsys):
    assert main(["generate", str(PRETRAINED_DIRECTORY / "olmoe"), "a cat"]) == 2
    assert "no tokenizer.json" in capsys.readouterr().err


def test_evaluation_window_of_pretrained_model_is_limited(tmp_path, monkeypatch):
    text = "a cat sat\n" * 20
    files = [tmp_path / "cats.txt"]
    files[0].write_text(text)
    model = moe.load(PRETRAINED_DIRECTORY / "llama")
    short_context_model = moe.load(copy_fixture_with_overrides("llama", tmp_path, max_position_embeddings=16))
    monkeypatch.setattr("moe.evaluation.token_evaluator._PRETRAINED_WINDOW", 16)
    metrics = moe.evaluate(model, files)
    assert metrics["domains"]["cats"]["tokens"] == len(model.tokenizer.encode(text))
    assert metrics["loss"] == moe.evaluate(short_context_model, files)["loss"]


def test_open_pretrained_imports_neither_jax_nor_torch():
    script = """
import sys
from moe.checkpointing.huggingface.pretrained import open_pretrained

pretrained = open_pretrained(sys.argv[1])
assert pretrained.fingerprint
assert pretrained.tokenizer.eos_token_id == 2
assert not {"jax", "torch", "numba"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, PRETRAINED_DIRECTORY / "granitemoe"]
    subprocess.run(command, check=True, cwd=PRETRAINED_DIRECTORY.parents[2])
