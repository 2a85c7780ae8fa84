import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.routing.health import detect_routing_problems


def detect_problems(step_loads, k=1, enabled=None, sequence_count=1):
    if enabled is None:
        enabled = [1] * len(step_loads[0])
    return detect_routing_problems(np.array(step_loads), np.array(enabled, bool), k, sequence_count)


def test_health_check_reports_dead_expert():
    assert detect_problems([[40, 30, 30, 0]] * 25) == {"dead": "expert 3 got no token in 25 steps"}


def test_health_check_reports_dominant_expert():
    assert detect_problems([[70, 50, 40, 40]] * 25, k=2) == {"dominant": "expert 0 took up to 70% of the tokens"}


def test_health_check_reports_oscillating_load():
    assert detect_problems([[450, 450, 50, 50], [50, 50, 450, 450]] * 12).keys() == {"oscillating"}


def test_health_check_ignores_disabled_expert():
    assert not detect_problems([[40, 30, 30, 0]] * 25, enabled=[1, 1, 1, 0])


def test_health_check_accepts_uniform_load_with_large_k():
    assert not detect_problems([[75] * 4] * 25, k=3)


def test_health_check_accepts_slow_load_drift():
    assert not detect_problems([[50 + 16 * step, 450 - 16 * step, 250, 250] for step in range(25)])


@given(st.integers(0, 99), st.sampled_from([8, 64, 512]), st.sampled_from([16, 256, 4096]))
def test_health_check_accepts_uniform_random_routing(seed, expert_count, token_count):
    step_loads = np.random.default_rng(seed).multinomial(token_count, [1 / expert_count] * expert_count, 25)
    assert not detect_problems(step_loads)


def sample_step_loads(seed, sequence_logits, k=8, token_count=128):
    """Returns the top-k loads of one sequence per step, with Gumbel noise on each token's `[steps, E]` logits."""
    step_count, expert_count = sequence_logits.shape
    noise = np.random.default_rng(seed).gumbel(size=(step_count, token_count, expert_count))
    expert_ids = np.argsort(sequence_logits[:, None] + noise)[..., -k:]
    return [np.bincount(step_ids.ravel(), minlength=expert_count) for step_ids in expert_ids]


@given(st.integers(0, 999), st.integers(1, 25))
def test_health_check_accepts_specialized_router_on_one_sequence_per_step(seed, step_count):
    """Like Granite: 3 of 32 experts take every token, one is idle, and each sequence prefers other experts."""
    sequence_logits = np.random.default_rng(seed).normal(0, 1.5, (step_count, 32))
    sequence_logits[:, :3] = 20
    sequence_logits[:, 3] = -20
    assert not detect_problems(sample_step_loads(seed, sequence_logits), k=8)


def test_health_check_reports_collapse_onto_k_experts_on_one_sequence_per_step():
    sequence_logits = np.random.default_rng(0).normal(0, 1, (25, 32))
    sequence_logits[:, :8] += 4
    assert detect_problems(sample_step_loads(0, sequence_logits), k=8).keys() == {"dominant"}


@pytest.mark.parametrize(("mean_load", "expected"), [(32, set()), (128, {"dead"})])
def test_health_check_reports_one_idle_expert_of_many_only_in_large_sample(mean_load, expected):
    assert detect_problems([[mean_load] * 31 + [0]] * 25, k=8).keys() == expected


def test_health_check_accepts_dominance_within_sampling_noise():
    """Expert 0 takes 65% of the tokens, with a standard error of 15%."""
    assert not detect_problems([[80, 10, 5, 5], [50, 20, 15, 15]])


def test_health_check_reports_rotating_load_only_beyond_sequence_sampling_noise():
    step_loads = [np.roll([100, 100, 0, 0, 0, 0, 0, 0], 2 * step) for step in range(25)]
    assert detect_problems(step_loads, k=2, sequence_count=16).keys() == {"oscillating"}
    assert not detect_problems(step_loads, k=2, sequence_count=1)
