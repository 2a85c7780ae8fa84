"""The AdamW update rule (Loshchilov et al., 2019, arXiv:1711.05101).

XLA traces `compute_adamw_update` with arrays, and the CPU kernel inlines it with scalars.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

# These are float32 because numba would otherwise compute in float64.
_EPSILON = np.float32(1e-8)
_HALF = np.float32(0.5)


class AdamWFactors(NamedTuple):
    """The scalars of one AdamW step."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike
    clip_scale: ArrayLike  # multiplies the gradient
    beta1: ArrayLike
    one_minus_beta1: ArrayLike  # subtracting in float32 would lose digits
    beta2: ArrayLike
    one_minus_beta2: ArrayLike
    mu_correction: ArrayLike  # the results of `compute_bias_correction`
    nu_correction: ArrayLike


def compute_bias_correction(decay: float, step: jax.Array) -> jax.Array:
    """Returns the factor that debiases a moving average with `decay` at `step`, which counts from 1."""
    return 1 / (1 - np.float32(decay) ** step)


def compute_adamw_update[T: (jax.Array, np.float32)](
    weight: T, mu: T, nu: T, gradient: T, factors: Sequence[T]
) -> tuple[T, T, T]:
    """Returns `weight` and the moments `mu` and `nu` after one step. `factors` has the fields of `AdamWFactors`."""
    learning_rate, weight_decay, clip_scale = factors[:3]
    beta1, one_minus_beta1, beta2, one_minus_beta2, mu_correction, nu_correction = factors[3:]
    gradient = gradient * clip_scale
    mu = beta1 * mu + one_minus_beta1 * gradient
    nu = beta2 * nu + one_minus_beta2 * gradient * gradient
    update = mu * mu_correction / ((nu * nu_correction) ** _HALF + _EPSILON) + weight_decay * weight
    return weight - learning_rate * update, mu, nu
