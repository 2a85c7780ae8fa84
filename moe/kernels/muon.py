"""The Muon update rule (Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural networks").

It equals `optax.contrib.muon` with Nesterov momentum and `consistent_rms` (Liu et al., 2025, arXiv:2502.16982).
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

# A Newton-Schulz step with coefficients (a, b, c) maps a singular value s to a·s + b·s³ + c·s⁵.
# For 3 and 4 steps, each polynomial is the minimax approximation of 1 on the range of the previous one, widened by 1%
# (Amsel et al., 2025, "The Polar Express", arXiv:2505.16932), starting from [0.02, 1] and [0.008, 1]. 5 are Jordan's.
NEWTON_SCHULZ_COEFFICIENTS = {
    3: ((7.6418, -21.491, 15.4816), (3.1998, -2.3559, 0.4799), (2.2179, -1.573, 0.3971)),
    4: ((8.0966, -23.248, 16.8506), (3.7142, -2.7238, 0.5202), (2.8253, -2.074, 0.4494), (2.0086, -1.3772, 0.3779)),
    5: ((3.4445, -4.7750, 2.0315),) * 5,
}
UPDATE_RMS = 0.2  # about that of AdamW's update, so that one learning rate serves both
NORM_EPSILON = 1e-8


class MuonFactors(NamedTuple):
    """The scalars of one Muon step. It orthogonalizes `mu_scale * mu + gradient_scale * gradient`."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike
    clip_scale: ArrayLike  # multiplies the gradient
    momentum: ArrayLike
    one_minus_momentum: ArrayLike
    mu_scale: ArrayLike
    gradient_scale: ArrayLike


def _orthogonalize_matrices(x: jax.Array, step_count: int) -> jax.Array:
    """Returns each matrix in `x`, `[..., rows, columns]`, with its singular values moved close to 1."""
    if x.shape[-2] > x.shape[-1]:  # the transpose has the smaller Gram matrix
        return _orthogonalize_matrices(x.mT, step_count).mT

    def run_newton_schulz_step(x: jax.Array, coefficients: jax.Array) -> tuple[jax.Array, None]:
        a, b, c = coefficients
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x, None

    x /= jnp.linalg.matrix_norm(x, keepdims=True) + NORM_EPSILON
    x, _ = jax.lax.scan(run_newton_schulz_step, x, jnp.array(NEWTON_SCHULZ_COEFFICIENTS[step_count], jnp.float32))
    return x


def _constrain_matrices(x: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)


def compute_muon_update(
    weight: jax.Array,
    mu: jax.Array,
    gradient: jax.Array,
    factors: MuonFactors,
    column_counts: tuple[int, ...],
    step_count: int,
    sharding: NamedSharding | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Implements `moe.kernels.apply_muon` in XLA. Leading axes stay separate, so sharding them needs no collective."""
    gradient = gradient * factors.clip_scale
    mu = factors.momentum * mu + factors.one_minus_momentum * gradient
    direction = _constrain_matrices(factors.mu_scale * mu + factors.gradient_scale * gradient, sharding)
    updates = []
    start = 0
    for column_count, equal_counts in itertools.groupby(column_counts):  # adjacent matrices of one shape are a batch
        matrix_count = len(list(equal_counts))
        columns = direction[..., start : start + matrix_count * column_count]
        matrices = columns.reshape(*columns.shape[:-1], matrix_count, column_count).swapaxes(-2, -3)
        scale = UPDATE_RMS * math.sqrt(max(matrices.shape[-2:]))
        matrices = _orthogonalize_matrices(matrices, step_count)
        updates.append(scale * matrices.swapaxes(-2, -3).reshape(columns.shape))
        start += matrix_count * column_count
    update = _constrain_matrices(jnp.concatenate(updates, axis=-1), sharding) + factors.weight_decay * weight
    return weight - factors.learning_rate * update, mu
