"""Does a softmax router's temperature change the effective number of experts per token?

    python run.py --config experiments/temperature_sweep.py

The two-expert rate is the fraction of tokens whose second-largest normalized routing weight is at least 0.1. Each
temperature is trained from scratch, and is also applied after training to the model trained at T=1.
"""

from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict

import moe

COLUMNS = ["two_expert_rate"]

# The smallest effects of interest.
RATE_MARGIN = 0.03
LOSS_MARGIN = 0.03


def build_rate_claim(text: str, arm: str, *, has_reference: bool = False) -> moe.Claim:
    """Returns the claim that `arm` has a higher two-expert rate than T=1."""
    claim = moe.Claim(text, "two_expert_rate", arm, "higher", "T=1", margin=RATE_MARGIN)
    if has_reference:
        return replace(claim, reference="8% to 31%", reference_difference=0.23)
    return claim


CLAIMS = [
    build_rate_claim("T=0.3 lifts the two-expert rate from 8% to 31%", "T=0.3", has_reference=True),
    build_rate_claim(
        "T=0.3 after training lifts the two-expert rate from 8% to 31%", "T=1 then 0.3", has_reference=True
    ),
    build_rate_claim("A higher T lifts the two-expert rate (our question)", "T=3"),
    moe.Claim("T=0.3 trains a better model (our question)", "loss", "T=0.3", "lower", "T=1", margin=LOSS_MARGIN),
]


@dataclass(frozen=True)
class SetTemperature:
    """Sets a trained model's router temperature, which changes its routing weights."""

    temperature: float

    def __call__(self, model: Any) -> Any:
        return model.with_layer(temperature=self.temperature)


def get_config(size: str = "laptop") -> ConfigDict:
    config = moe.default_config(size)
    config.model.moe.score = "softmax"
    # A bias on the scores cannot balance the saturated softmax of a low T, and selects other experts when T changes.
    config.model.moe.bias_space = "logits"
    config.sweep.max_seeds = 24
    return config


def get_arms(config: moe.Config) -> list[moe.Arm]:
    return [
        moe.Arm("T=0.1", {"temperature": 0.1}),
        moe.Arm("T=0.3", {"temperature": 0.3}),
        moe.Arm("T=1", {"temperature": 1}, reference="two-expert rate 8%"),
        moe.Arm("T=3", {"temperature": 3}),
        moe.Arm("T=1 then 0.1", {"temperature": 1}, then=[SetTemperature(0.1)]),
        moe.Arm("T=1 then 0.3", {"temperature": 1}, then=[SetTemperature(0.3)]),
        moe.Arm("T=1 then 3", {"temperature": 1}, then=[SetTemperature(3)]),
    ]
