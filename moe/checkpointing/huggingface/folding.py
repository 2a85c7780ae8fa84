"""Folds the scales that a family has no key for into the weights. This module does not import JAX."""

import dataclasses
import math
from collections.abc import Collection, Mapping

from moe.checkpointing.huggingface.families import Family
from moe.checkpointing.huggingface.layout import Layout, get_gate_path, get_routed_expert_paths
from moe.config.schema import ModelConfig

_LAYER_SCALES = ("temperature", "output_scale")


def get_folded_scales(config: ModelConfig, family: Family) -> dict[str, float]:
    """Returns the scales of `config` that an export to `family` folds into the weights, by setting name.

    `attention_scale` is relative to its default. A bfloat16 weight would have to be rounded again, so it takes only a
    power of two. `temperature` is exempt, because the gate is float32.
    """
    default_attention_scale = config.head_dim**-0.5
    scales = {
        "embedding_scale": config.embedding_scale,
        "attention_scale": (config.attention_scale or default_attention_scale) / default_attention_scale,
        "residual_scale": config.residual_scale,
        "logit_divisor": config.logit_divisor,
    }
    if config.moe_layers:
        scales |= {name: getattr(config.moe, name) for name in _LAYER_SCALES}

    def is_exact(name: str) -> bool:
        return config.moe.dtype == "float32" or name == "temperature" or math.frexp(scales[name])[0] == 0.5

    return {name: scale for name, scale in scales.items() if scale != 1 and name not in family.keys and is_exact(name)}


def remove_scales(config: ModelConfig, names: Collection[str]) -> ModelConfig:
    """Returns `config` with the scales in `names` at their neutral values."""
    neutral_config = ModelConfig()
    layer_changes = {name: getattr(neutral_config.moe, name) for name in names if name in _LAYER_SCALES}
    model_changes = {name: getattr(neutral_config, name) for name in names if name not in _LAYER_SCALES}
    return dataclasses.replace(config, moe=dataclasses.replace(config.moe, **layer_changes), **model_changes)


def compute_tensor_factors(config: ModelConfig, scales: Mapping[str, float], layout: Layout) -> dict[str, float]:
    """Returns the factors, by name of a tensor in `layout`, that fold the result of `get_folded_scales` in `scales`."""
    embedding_scale = scales.get("embedding_scale", 1.0)
    residual_scale = scales.get("residual_scale", 1.0)
    # A tied head is scaled with the embedding, which the final norm cancels.
    head_scale = embedding_scale if config.tied else 1.0
    factors_by_path = {"embedding": embedding_scale, "norm.scale": 1 / (scales.get("logit_divisor", 1.0) * head_scale)}
    for layer in range(config.num_layers):
        for branch_output in ("attention.out", "attention.out_bias", "ffn.weights.1", "ffn.shared.weights.1"):
            factors_by_path[f"blocks.{layer}.{branch_output}"] = residual_scale
        _, down_path = get_routed_expert_paths(layer)
        factors_by_path[down_path] = residual_scale * scales.get("output_scale", 1.0)
        factors_by_path[get_gate_path(layer)] = 1 / scales.get("temperature", 1.0)

    # A query norm would cancel a scale on the projection.
    query_module = ".self_attn.q_proj." if config.qk_norm == "none" else ".self_attn.q_norm."
    return {
        name: scales.get("attention_scale", 1.0) if query_module in name else factors_by_path.get(path, 1.0)
        for path, shapes in layout.items()
        for name in shapes
    }
