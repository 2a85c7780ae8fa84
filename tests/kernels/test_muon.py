"""The Muon kernels, with the singular value decomposition in float64 as the reference."""

import functools

import jax
import numpy as np
import pytest

from moe import kernels
from moe.kernels.muon import NEWTON_SCHULZ_COEFFICIENTS, UPDATE_RMS, MuonFactors, compute_muon_update

FACTORS = MuonFactors(
    learning_rate=0.5,
    weight_decay=0.3,
    clip_scale=0.7,
    momentum=0.8,
    one_minus_momentum=0.2,
    mu_scale=1.5,
    gradient_scale=0.4,
)


def apply_polynomials(values, step_count):
    for a, b, c in NEWTON_SCHULZ_COEFFICIENTS[step_count]:
        values = a * values + b * values**3 + c * values**5
    return values


@pytest.mark.parametrize(
    ("step_count", "min_value", "tolerance"), [(3, 0.02, 0.11), (4, 0.008, 0.03), (5, 0.002, 0.32)]
)
def test_newton_schulz_steps_move_singular_values_close_to_one(step_count, min_value, tolerance):
    values = np.geomspace(min_value, 1.005, 10_000)  # rounding may leave a singular value above 1
    np.testing.assert_allclose(apply_polynomials(values, step_count), 1, atol=tolerance)


def compute_expected_update(direction, step_count):
    """Returns `direction` with the Newton-Schulz polynomials applied to its singular values, at Muon's scale."""
    left, values, right = np.linalg.svd(direction.astype(np.float64), full_matrices=False)
    values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-8
    values = apply_polynomials(values, step_count)
    return UPDATE_RMS * max(direction.shape[-2:]) ** 0.5 * (left * values[..., None, :]) @ right


@pytest.mark.parametrize(
    ("kernel", "row_count", "column_counts", "step_count"),
    [
        (kernels.apply_muon, 64, (32, 32), 3),
        (kernels.apply_muon, 70, (1, 5, 67, 70, 75, 150), 5),
        (kernels.apply_muon, 3, (2, 40), 4),
        (compute_muon_update, 12, (20, 5, 5), 3),
    ],
)
def test_muon_orthogonalizes_full_rank_low_rank_and_zero_matrices(kernel, row_count, column_counts, step_count):
    generator = np.random.default_rng(0)
    weight, mu, gradient = generator.standard_normal((3, 3, row_count, sum(column_counts)), np.float32)
    mu[1:] = 0
    gradient[1] = np.outer(gradient[1, :, 0], gradient[1, 0])  # an expert with one token
    gradient[2] = 0  # an expert with none
    update = jax.jit(functools.partial(kernel, column_counts=column_counts, step_count=step_count))
    actual_weight, actual_mu = update(weight, mu, gradient, FACTORS)

    expected_mu = 0.8 * mu + 0.2 * 0.7 * gradient
    directions = np.split(1.5 * expected_mu + 0.4 * 0.7 * gradient, np.cumsum(column_counts)[:-1], axis=-1)
    expected_update = np.concatenate(
        [compute_expected_update(direction, step_count) for direction in directions], axis=-1
    )
    np.testing.assert_allclose(actual_mu, expected_mu, atol=1e-6)
    np.testing.assert_allclose(actual_weight, weight - 0.5 * (expected_update + 0.3 * weight), atol=2e-4)
