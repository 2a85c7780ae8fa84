"""Stand-ins for the published models that the manual names: their settings, at a tiny width and with random weights."""

import json

import ml_dtypes
import safetensors.numpy

from tests.helpers import sample_normal

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

DIM = 16
HIDDEN = 8
VOCAB_SIZE = 259
# With the layer count, the only entries of config.json that differ from the published models'.
SIZES = {
    "hidden_size": DIM,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB_SIZE,
}
COMMON_SETTINGS = {
    "attention_bias": False,
    "hidden_act": "silu",
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
SETTINGS = {
    GRANITE: {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "logits_scaling": 6.0,
        "residual_multiplier": 0.22,
        "max_position_embeddings": 131_072,
        "num_experts_per_tok": 8,
        "num_local_experts": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_500_000.0,
        "router_aux_loss_coef": 0.0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    SMOLLM2: {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
)


def get_tensor_shapes(expert_count, layer_count):
    """Returns the shape of each tensor by name, for a dense model if `expert_count` is None."""
    layer_shapes = {
        "input_layernorm": (DIM,),
        "post_attention_layernorm": (DIM,),
        "self_attn.q_proj": (DIM, DIM),
        "self_attn.k_proj": (DIM // 2, DIM),
        "self_attn.v_proj": (DIM // 2, DIM),
        "self_attn.o_proj": (DIM, DIM),
    }
    if expert_count is None:
        layer_shapes["mlp.gate_proj"] = (HIDDEN, DIM)
        layer_shapes["mlp.up_proj"] = (HIDDEN, DIM)
        layer_shapes["mlp.down_proj"] = (DIM, HIDDEN)
    else:
        layer_shapes["block_sparse_moe.router.layer"] = (expert_count, DIM)
        layer_shapes["block_sparse_moe.input_linear"] = (expert_count, 2 * HIDDEN, DIM)
        layer_shapes["block_sparse_moe.output_linear"] = (expert_count, DIM, HIDDEN)
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, DIM), "model.norm.weight": (DIM,)}
    for layer in range(layer_count):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in layer_shapes.items()}
    return shapes


def build_tokenizer_json():
    """Returns a byte-level BPE tokenizer without merges. Like the published ones, it adds no BOS."""
    printable_codes = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    byte_symbols = map(chr, [*printable_codes, *range(0x100, 0x200 - len(printable_codes))])
    vocab = {token: token_id for token_id, token in enumerate([*SPECIAL_TOKENS, *byte_symbols])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in SPECIAL_TOKENS],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def write_stand_in(model_id, parent_directory, layer_count=2):
    """Writes the stand-in for `model_id` to that path under `parent_directory`, where the id then resolves to it."""
    directory = parent_directory / model_id
    directory.mkdir(parents=True)
    config = COMMON_SETTINGS | SETTINGS[model_id] | SIZES | {"num_hidden_layers": layer_count}
    tokenizer_config = {
        "bos_token": SPECIAL_TOKENS[config["bos_token_id"]],
        "eos_token": SPECIAL_TOKENS[config["eos_token_id"]],
        "chat_template": CHAT_TEMPLATE,
    }
    contents = {"config": config, "tokenizer": build_tokenizer_json(), "tokenizer_config": tokenizer_config}
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    shapes = get_tensor_shapes(config.get("num_local_experts"), layer_count)
    tensors = {
        name: (sample_normal(seed, *shape) / 4).astype(ml_dtypes.bfloat16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    return directory
