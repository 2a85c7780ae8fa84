"""The size presets that experiments start from."""

import dataclasses
from collections.abc import Mapping

from ml_collections import ConfigDict

from moe.config.config_dict import RecordingConfigDict
from moe.config.overrides import apply_overrides
from moe.config.schema import Config
from moe.errors import InputError

# The built-in task has about 6 × modulus² facts, which grow with the parameters and the tokens so that no size learns
# them all. A prime modulus has no factors whose discovery makes the loss jump at a step that depends on the seed.
SIZES: dict[str, dict[str, object]] = {
    "smoke": {
        "dim": 32,
        "hidden": 16,
        "num_experts": 8,
        "num_layers": 1,
        "context": 64,
        "modulus": 64,
        "steps": 20,
        "batch_tokens": 384,
        "log_every": 10,
        "held_out_problems": 256,
        "held_out_chars": 10_000,
    },
    "mini": {"dim": 40, "hidden": 20, "modulus": 79, "steps": 150},
    "laptop": {},
    "desktop": {"dim": 96, "hidden": 48, "modulus": 191, "steps": 600},
    "gpu": {
        "dim": 512,
        "hidden": 512,
        "num_experts": 32,
        "num_layers": 6,
        "heads": 8,
        "kv_heads": 4,
        "context": 1024,
        "rope_theta": 10_000,
        "modulus": 1531,
        "operand_skew": 1,
        "dtype": "bfloat16",
        "steps": 2000,
        "batch_tokens": 32_768,
        "learning_rate": 0.001,
        "warmup_steps": 100,
        "beta1": 0.9,
        "momentum": 0.95,
        "newton_schulz_steps": 5,
        "checkpoint_every": 1000,
    },
}


def _to_config_dict(settings: Mapping[str, object]) -> ConfigDict:
    config = apply_overrides(Config(), settings)
    return RecordingConfigDict.from_tree(dataclasses.asdict(config)).lock()


def default_config(size: str = "laptop") -> ConfigDict:
    """Returns every setting of a size preset, for an experiment file to modify. Unknown keys are rejected.

    Args:
        size: "smoke", "mini", "laptop", "desktop" or "gpu".
    """
    if size not in SIZES:
        raise InputError(f"unknown size {size!r}; choose {', '.join(SIZES)}")
    return _to_config_dict(SIZES[size])


def tuned_config(size: str = "laptop") -> ConfigDict:
    """Returns the best known settings for a size preset, which are those of `default_config(size)`.

    Args:
        size: A size of `default_config`.
    """
    return default_config(size)
