"""Maps each array in `Weights`, and each expert bias, to the Hugging Face tensors that store it.

The concatenation of an array's tensors is that array with its last two axes transposed, because torch stores a linear
layer as `[fan_out, fan_in]`. The embedding and the vectors are not transposed.
"""

from collections.abc import Collection

import numpy as np

from moe.checkpointing.huggingface.families import Family, MoETensorNames, get_swiglu_names
from moe.config.schema import LayerConfig, ModelConfig

type TensorShapes = dict[str, tuple[int, ...]]  # keyed by tensor name, in the order of concatenation
type Layout = dict[str, TensorShapes]  # keyed by the array's path in `Weights`, or by `get_bias_path`

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


def is_transposed(path: str, ndim: int) -> bool:
    """Returns whether the array at `path` is stored with its last two axes transposed."""
    return ndim > 1 and path != "embedding"


def get_gate_path(layer: int) -> str:
    """Returns the path in `Weights` of the linear gate in block `layer`."""
    return f"blocks.{layer}.ffn.gate.0"


def get_bias_path(layer: int) -> str:
    """Returns the key in a `Layout` of the expert bias in block `layer`, which is not in `Weights`."""
    return f"blocks.{layer}.expert_bias"


def get_interleaved_qkv_order(config: ModelConfig) -> np.ndarray:
    """Returns, for each output channel of the QKV projection under interleaved RoPE, the index of ours.

    Our RoPE pairs channel `i` of a query or key head with `i + head_dim / 2`, and interleaved RoPE `2i` with `2i + 1`.
    """
    rotated_head_count = config.heads + config.num_kv_heads
    channels = np.arange((rotated_head_count + config.num_kv_heads) * config.head_dim)
    rotated_channels, value_channels = np.split(channels, [rotated_head_count * config.head_dim])
    return np.concatenate([rotated_channels.reshape(rotated_head_count, 2, -1).mT.ravel(), value_channels])


def get_routed_expert_paths(layer: int) -> tuple[str, str]:
    """Returns the paths in `Weights` of the routed experts' gate-up and down projections in block `layer`."""
    return f"blocks.{layer}.ffn.experts.weights.0", f"blocks.{layer}.ffn.experts.weights.1"


def _build_swiglu_layout(
    path: str, gate_up_names: tuple[str, ...], down_name: str, config: LayerConfig, expert_count: int | None = None
) -> Layout:
    """Returns the layout of `expert_count` routed experts or, if it is None, of one feed-forward network."""
    layout: Layout = {}
    for index, (names, (fan_in, fan_out)) in enumerate(
        zip((gate_up_names, (down_name,)), config.expert_shapes, strict=True)
    ):
        matrix_shape = (fan_out // len(names), fan_in)
        shapes: TensorShapes
        if expert_count is None:
            shapes = dict.fromkeys(names, matrix_shape)
        elif "{}" in down_name:
            shapes = {name.format(expert): matrix_shape for expert in range(expert_count) for name in names}
        else:
            shapes = dict.fromkeys(names, (expert_count, *matrix_shape))
        layout[f"{path}.weights.{index}"] = shapes
    return layout


def _build_attention_layout(config: ModelConfig) -> Layout:
    dim = config.moe.dim
    query_size = config.heads * config.head_dim
    key_size = config.num_kv_heads * config.head_dim
    projection_sizes = {"q": query_size, "k": key_size, "v": key_size}
    layout: Layout = {
        "attention_norm.scale": {"input_layernorm.weight": (dim,)},
        "attention.qkv": {f"self_attn.{name}_proj.weight": (size, dim) for name, size in projection_sizes.items()},
        "attention.out": {"self_attn.o_proj.weight": (dim, query_size)},
    }
    if config.attention_bias != "none":
        layout["attention.qkv_bias"] = {
            f"self_attn.{name}_proj.bias": (size,) for name, size in projection_sizes.items()
        }
    if config.attention_bias == "all":
        layout["attention.out_bias"] = {"self_attn.o_proj.bias": (dim,)}
    if config.qk_norm != "none":
        for field_name, name in (("query_norm", "q"), ("key_norm", "k")):
            size = config.head_dim if config.qk_norm == "head" else projection_sizes[name]
            layout[f"attention.{field_name}.scale"] = {f"self_attn.{name}_norm.weight": (size,)}
    return layout


def _build_ffn_layout(family: Family, config: ModelConfig, moe_names: MoETensorNames | None) -> Layout:
    """Returns the layout of an MoE layer and its norm or, if `moe_names` is None, of a dense layer and its norm."""
    layer_config = config.moe
    layout: Layout = {"ffn_norm.scale": {"post_attention_layernorm.weight": (layer_config.dim,)}}
    if moe_names is None:
        return layout | _build_swiglu_layout("ffn", *get_swiglu_names("mlp"), config.dense_layer_config)
    expert_count = layer_config.num_experts
    layout["ffn.gate.0"] = {moe_names.router: (expert_count, layer_config.dim)}
    layout |= _build_swiglu_layout("ffn.experts", moe_names.gate_up, moe_names.down, layer_config, expert_count)
    if moe_names.bias is not None:
        layout["expert_bias"] = {moe_names.bias: (*family.bias_leading_shape, expert_count)}
    if layer_config.shared_experts:
        layout |= _build_swiglu_layout(
            "ffn.shared", *get_swiglu_names(family.shared_prefix), layer_config.shared_expert_config
        )
    if layer_config.shared_gate:
        layout["ffn.shared_gate"] = {"mlp.shared_expert_gate.weight": (1, layer_config.dim)}
    return layout


def _select_moe_names(family: Family, prefix: str, stored_names: Collection[str]) -> MoETensorNames:
    """Returns the entry of `family.layouts` with the most matches in `stored_names`. Ties select the first."""

    def count_matches(names: MoETensorNames) -> int:
        return sum(prefix + name.format(0) in stored_names for name in (names.router, *names.gate_up, names.down))

    return max(family.layouts, key=count_matches)


def build_layout(family: Family, config: ModelConfig, stored_names: Collection[str] = ()) -> Layout:
    """Returns the layout of all weights. Each MoE layer uses the tensor names that best match `stored_names`."""
    embedding_shape = (config.vocab_size, config.moe.dim)
    layout: Layout = {"embedding": {EMBEDDING: embedding_shape}}
    for layer in range(config.num_layers):
        prefix = f"model.layers.{layer}."
        moe_names = None if layer in config.dense_layers else _select_moe_names(family, prefix, stored_names)
        block_layout = _build_attention_layout(config) | _build_ffn_layout(family, config, moe_names)
        for path, shapes in block_layout.items():
            layout[f"blocks.{layer}.{path}"] = {prefix + name: shape for name, shape in shapes.items()}
    layout["norm.scale"] = {"model.norm.weight": (config.moe.dim,)}
    if not config.tied:
        layout["head"] = {LM_HEAD: embedding_shape}
    return layout


def get_empty_tensor_shapes(family: Family, config: ModelConfig) -> TensorShapes:
    """Returns the tensors of size 0 that transformers expects for `config`, which store no array."""
    if not family.has_empty_shared_tensors or config.moe.shared_experts:
        return {}
    shapes: TensorShapes = {}
    for layer in config.moe_layers:
        gate_up_names, down_name = get_swiglu_names(f"model.layers.{layer}.{family.shared_prefix}")
        shapes |= dict.fromkeys(gate_up_names, (0, config.moe.dim))
        shapes[down_name] = (config.moe.dim, 0)
    return shapes
