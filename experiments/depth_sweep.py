"""Do deeper experts improve accuracy because of their depth, or only because of their parameter count?

    python run.py --config experiments/depth_sweep.py

The arms have GELU experts of 2, 3 and 4 linear layers. Expert widths are solved for the reference's budgets of +38% and
+82% parameters, and again for equal parameters, which separates depth from size. With --from, only an arm with the
pretrained model's shapes is run.
"""

import dataclasses
from typing import Any, Literal

from ml_collections import ConfigDict

import moe

DEPTH_2 = "2 layers"
DEPTH_3 = "3 layers, +38%"
DEPTH_4 = "4 layers, +82%"
DEPTH_3_EQUAL_PARAMS = "3 layers, equal params"
DEPTH_4_EQUAL_PARAMS = "4 layers, equal params"

COLUMNS = ["ffn_params"]

# The smallest effect of interest in each metric.
MARGINS = {"accuracy": 0.03, "loss": 0.03, "decode_tokens_per_s": 0.05}


def build_claim(text: str, metric: str, arm: str, direction: Literal["higher", "lower"], **options: Any) -> moe.Claim:
    """Returns a claim that compares `arm` with the experts of 2 layers."""
    return moe.Claim(text, metric, arm, direction, DEPTH_2, margin=MARGINS[metric], **options)


CLAIMS = [
    build_claim(
        "3 layers lift accuracy from 76.2% to 77.1%",
        "accuracy",
        DEPTH_3,
        "higher",
        reference="+0.9 points",
        reference_difference=0.009,
    ),
    build_claim(
        "4 layers lift accuracy from 76.2% to 77.5%",
        "accuracy",
        DEPTH_4,
        "higher",
        reference="+1.3 points",
        reference_difference=0.013,
    ),
    build_claim(
        "3 layers cut tokens/s from 89 to 52",
        "decode_tokens_per_s",
        DEPTH_3,
        "lower",
        reference="42% slower",
        reference_ratio=52 / 89,
        max_half_width=0.04,
    ),
    build_claim(
        "4 layers cut tokens/s from 89 to 29",
        "decode_tokens_per_s",
        DEPTH_4,
        "lower",
        reference="67% slower",
        reference_ratio=29 / 89,
        max_half_width=0.04,
    ),
    build_claim("3 layers help at equal size (our question)", "accuracy", DEPTH_3_EQUAL_PARAMS, "higher"),
    build_claim("4 layers help at equal size (our question)", "accuracy", DEPTH_4_EQUAL_PARAMS, "higher"),
    build_claim("3 layers lower the loss (our question)", "loss", DEPTH_3, "lower"),
    build_claim("4 layers lower the loss (our question)", "loss", DEPTH_4, "lower"),
]

# Selected on validation data; docs/results.md has the grid.
LEARNING_RATES = {
    "arithmetic": {
        DEPTH_2: 0.01,
        DEPTH_3: 0.01,
        DEPTH_4: 0.005,
        DEPTH_3_EQUAL_PARAMS: 0.01,
        DEPTH_4_EQUAL_PARAMS: 0.005,
    }
}
TUNED_SETTINGS = {"activation": "gelu", "hidden": 256}


def get_config(size: str = "laptop") -> ConfigDict:
    config = moe.default_config(size)
    config.model.moe.activation = "gelu"
    config.model.moe.hidden = 4 * config.model.moe.dim
    config.sweep.max_seeds = 24
    return config


def get_arms(config: moe.Config) -> list[moe.Arm]:
    baseline_params = dataclasses.replace(config.model.moe, depth=2).expert_params

    def get_depth_settings(depth: int, params_ratio: float) -> dict[str, int]:
        """Returns the settings of an expert with `depth` layers and `params_ratio` times `baseline_params`."""
        layer = dataclasses.replace(config.model.moe, depth=depth)
        return {"depth": depth, "hidden": layer.get_hidden_for_params(params_ratio * baseline_params)}

    return [
        moe.Arm(DEPTH_2, {"depth": 2}, optional=True),
        moe.Arm(DEPTH_3, get_depth_settings(3, 1.38), optional=True),
        moe.Arm(DEPTH_4, get_depth_settings(4, 1.82), optional=True),
        moe.Arm(DEPTH_3_EQUAL_PARAMS, get_depth_settings(3, 1), optional=True),
        moe.Arm(DEPTH_4_EQUAL_PARAMS, get_depth_settings(4, 1), optional=True),
    ]
