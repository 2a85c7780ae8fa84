"""How do top-k and expert depth affect throughput at the reference's width, where the weights set the speed?

    python run.py --config experiments/throughput.py

Nothing is trained: each arm has random weights, and is timed in interleaved rounds beside the baseline. A model is one
block with four GELU experts. At dim 1,280 a token reads at least 79 MB of float32 weights, more than a core's caches
hold. The depth arms are those of depth_sweep.py.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

import moe

BASELINE = "k=2, 2 layers"
DEPTH_3 = "3 layers, +38%"
DEPTH_4 = "4 layers, +82%"
DEPTH_3_EQUAL_PARAMS = "3 layers, equal params"
DEPTH_4_EQUAL_PARAMS = "4 layers, equal params"

DECODE = "decode_speed_ratio"
TRAIN = "train_speed_ratio"
COLUMNS = [DECODE, TRAIN, "ffn_params"]

CLAIMS = [
    moe.Claim(
        "3 layers cut tokens/s from 89 to 52",
        DECODE,
        DEPTH_3,
        "lower",
        BASELINE,
        reference="42% slower",
        reference_ratio=52 / 89,
    ),
    moe.Claim(
        "4 layers cut tokens/s from 89 to 29",
        DECODE,
        DEPTH_4,
        "lower",
        BASELINE,
        reference="67% slower",
        reference_ratio=29 / 89,
    ),
    moe.Claim("k=1 decodes faster than k=2", DECODE, "k=1", "higher", BASELINE),
    moe.Claim("k=4 decodes more slowly than k=2", DECODE, "k=4", "lower", BASELINE),
    moe.Claim("3 layers decode more slowly at equal size", DECODE, DEPTH_3_EQUAL_PARAMS, "lower", BASELINE),
    moe.Claim("4 layers decode more slowly at equal size", DECODE, DEPTH_4_EQUAL_PARAMS, "lower", BASELINE),
    moe.Claim("3 layers train more slowly", TRAIN, DEPTH_3, "lower", BASELINE),
    moe.Claim("4 layers train more slowly", TRAIN, DEPTH_4, "lower", BASELINE),
    moe.Claim("k=1 trains faster than k=2", TRAIN, "k=1", "higher", BASELINE),
    moe.Claim("k=4 trains more slowly than k=2", TRAIN, "k=4", "lower", BASELINE),
    moe.Claim("3 layers train more slowly at equal size", TRAIN, DEPTH_3_EQUAL_PARAMS, "lower", BASELINE),
    moe.Claim("4 layers train more slowly at equal size", TRAIN, DEPTH_4_EQUAL_PARAMS, "lower", BASELINE),
]


@dataclasses.dataclass(frozen=True)
class PairedThroughput:
    """Times an arm beside the baseline, whose experts have 2 layers of width `baseline_hidden`."""

    baseline_hidden: int

    def __call__(self, config: moe.Config, dataset: moe.Dataset, model: None) -> dict[str, object]:
        layer = dataclasses.replace(config.model.moe, k=2, depth=2, hidden=self.baseline_hidden)
        baseline_config = dataclasses.replace(config, model=dataclasses.replace(config.model, moe=layer))
        return {**moe.compare_throughput(config, baseline_config, dataset), "timing_baseline": BASELINE}


def get_config(size: str = "laptop") -> ConfigDict:
    config = moe.default_config(size)
    config.train.optimizer = "adamw"  # at this width and batch, Muon's orthogonalization would be most of a step
    config.sweep.max_seeds = 6
    config.model.num_layers = 1
    config.model.moe.num_experts = 4
    config.model.moe.shared_experts = 0
    config.model.moe.activation = "gelu"
    if size != "smoke":
        config.model.moe.dim = 1280
        config.model.heads = 10
        config.model.kv_heads = 10
    if size == "laptop":
        config.train.batch_tokens = 128
    config.model.moe.hidden = 4 * config.model.moe.dim
    return config


def get_arms(config: moe.Config) -> list[moe.Arm]:
    baseline_layer = dataclasses.replace(config.model.moe, k=2, depth=2)

    def build_arm(name: str, k: int = 2, depth: int = 2, params_ratio: float = 1, reference: str = "") -> moe.Arm:
        layer = dataclasses.replace(baseline_layer, depth=depth)
        hidden = layer.get_hidden_for_params(params_ratio * baseline_layer.expert_params)
        settings = {"k": k, "depth": depth, "hidden": hidden}
        return moe.Arm(
            name, settings, reference=reference, measure=PairedThroughput(baseline_layer.hidden), train=False
        )

    return [
        build_arm(BASELINE, reference="89 tokens/s"),
        build_arm("k=1", k=1),
        build_arm("k=4", k=4),
        build_arm(DEPTH_3, depth=3, params_ratio=1.38, reference="52 tokens/s"),
        build_arm(DEPTH_4, depth=4, params_ratio=1.82, reference="29 tokens/s"),
        build_arm(DEPTH_3_EQUAL_PARAMS, depth=3),
        build_arm(DEPTH_4_EQUAL_PARAMS, depth=4),
    ]


def compare(row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Scales the tokens per second to the baseline's row, so that the quotient of two rows is their paired ratio."""
    baseline = next((other for other in rows if other["arm"] == BASELINE), None)
    if baseline is None:  # `--sweep` renames the arms
        return {}
    return {
        "decode_tokens_per_s": row[DECODE] * baseline["decode_tokens_per_s"],
        "train_tokens_per_s": row[TRAIN] * baseline["train_tokens_per_s"],
    }
