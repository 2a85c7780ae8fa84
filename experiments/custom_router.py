"""How do a user-defined router and a user-defined load balancer compare with the built-in ones?

    python run.py --config experiments/custom_router.py
    moe eval <a row's checkpoint> --custom experiments/custom_router.py

This file defines both with the public API. A checkpoint stores their class names and fields, but not their code.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

import moe

COLUMNS = ["late_load_cv", "sampling_floor"]


@dataclass(frozen=True)
class Cosine(moe.Router):
    """A router whose logits are the scaled cosine similarity of token and gate column, so column norms cancel."""

    scale: float = 5.0

    def logits(self, x: Any, gate_DE: Any) -> Any:
        def unit(array: Any, axis: int) -> Any:
            return array / jnp.sqrt(jnp.sum(array**2, axis, keepdims=True) + 1e-12)

        return self.scale * jnp.matmul(unit(x, -1), unit(gate_DE, 0), precision="highest")


@dataclass(frozen=True)
class Proportional(moe.Balancer):
    """A load balancer that lowers each expert's bias in proportion to its load above the mean."""

    gain: float = 0.05

    def bias(self, state: Any, routing: Any, config: moe.LayerConfig, strength: float) -> Any:
        return state.bias - strength * self.gain * (routing.demand / routing.demand.mean() - 1)


def get_config(size: str = "laptop") -> ConfigDict:
    config = moe.default_config(size)
    config.sweep.max_seeds = 16
    return config


def get_arms(config: moe.Config) -> list[moe.Arm]:
    return [
        moe.Arm("built-in"),
        moe.Arm("cosine router", {"router": Cosine()}),
        moe.Arm("proportional balancer", {"balance": Proportional()}),
        moe.Arm("both", {"router": Cosine(), "balance": Proportional()}),
    ]
