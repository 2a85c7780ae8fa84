"""Does RMSNorm, which does not center the router's input, balance the expert load worse than LayerNorm?

    python run.py --config experiments/norm_ablation.py

Each norm is trained from scratch, with and without the quantile load balancer.
"""

from ml_collections import ConfigDict

import moe

COLUMNS = ["late_load_cv", "sampling_floor"]

CLAIMS = [
    moe.Claim(
        "RMSNorm spreads load less evenly",
        "load_cv",
        "rmsnorm, none",
        "higher",
        "layernorm, none",
        reference="2.1 times the deviation",
        margin=0.05,
        reference_ratio=2.1,
    ),
    moe.Claim(
        "The same under the balancer",
        "load_cv",
        "rmsnorm, quantile",
        "higher",
        "layernorm, quantile",
        reference="2.1 times the deviation",
        margin=0.005,
        reference_ratio=2.1,
    ),
]


def get_config(size: str = "laptop") -> ConfigDict:
    config = moe.default_config(size)
    config.sweep.max_seeds = 16
    return config


def get_arms(config: moe.Config) -> list[moe.Arm]:
    return [
        moe.Arm(f"{norm}, {balance}", {"norm": norm, "balance": balance}, optional=True)
        for balance in ("none", "quantile")
        for norm in ("rmsnorm", "layernorm")
    ]
