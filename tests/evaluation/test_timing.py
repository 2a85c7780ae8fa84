"""Tests of interleaved timing, on a simulated clock, and of the FLOP count."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.evaluation.costs import count_training_flops_per_token
from moe.evaluation.timing import Workload, estimate_call_seconds, measure_throughputs


class SimulatedMachine:
    """A clock that only its workloads advance, by their cost times `get_slowdown(time)`."""

    def __init__(self, monkeypatch, get_slowdown=lambda seconds: 1):
        self.seconds = 0.0
        self.calls = []
        self._get_slowdown = get_slowdown
        monkeypatch.setattr("moe.evaluation.timing.time", SimpleNamespace(perf_counter=lambda: self.seconds))

    def build_workload(self, cost, first_call_cost=0):
        def run():
            self.seconds += cost * self._get_slowdown(self.seconds) + (0 if cost in self.calls else first_call_cost)
            self.calls.append(cost)

        return Workload(run, token_count=100)


def test_ratios_are_exact_when_machine_slows_down_during_timing(monkeypatch):
    machine = SimulatedMachine(monkeypatch, lambda seconds: 1 if seconds < 1.7 else 2)
    workloads = [machine.build_workload(cost, first_call_cost=0.3) for cost in (0.01, 0.02, 0.04)]
    first, second, third = measure_throughputs(workloads, seconds_per_workload=0.5, max_round_count=100)
    assert (second / first, third / first) == pytest.approx((1 / 2, 1 / 4), rel=0.01)


def test_each_workload_takes_each_position_and_predecessor(monkeypatch):
    machine = SimulatedMachine(monkeypatch)
    throughputs = measure_throughputs([machine.build_workload(cost) for cost in (1, 2, 4)], 1e9, max_round_count=6)
    assert throughputs == pytest.approx([100, 50, 25])
    assert Counter(itertools.batched(machine.calls[3:], 3)) == Counter(itertools.permutations((1, 2, 4)))


@pytest.mark.parametrize(("cost", "expected_call_count"), [(0.125, 1 + 8), (2, 1 + 3), (60, 1)])
def test_slower_workloads_get_fewer_calls(cost, expected_call_count, monkeypatch):
    machine = SimulatedMachine(monkeypatch)
    assert measure_throughputs([machine.build_workload(cost)], 1, 100) == pytest.approx([100 / cost])
    assert len(machine.calls) == expected_call_count


def test_secondary_process_uses_durations_of_primary_process(monkeypatch):
    machine = SimulatedMachine(monkeypatch)
    monkeypatch.setattr("moe.distributed.multihost.all_gather_text", lambda text: ["[0.25]", text])
    assert measure_throughputs([machine.build_workload(60)], 1, 100) == pytest.approx([400])
    assert len(machine.calls) == 1 + 4


@given(st.lists(st.floats(0.1, 10), min_size=2, max_size=6), st.lists(st.floats(1, 5), min_size=8, max_size=30))
def test_ratios_ignore_slowdowns_of_rounds_and_one_outlier(costs, slowdowns):
    seconds_RW = np.outer(slowdowns, costs)
    seconds_RW[3, 1] *= 1000
    seconds_W = estimate_call_seconds(seconds_RW)
    assert seconds_W / seconds_W[0] == pytest.approx(np.divide(costs, costs[0]))


@pytest.mark.parametrize("extra_settings", [{}, {"tied": True, "attention_bias": "all", "qk_norm": "head"}])
def test_training_flops_count_only_matmuls_that_a_token_uses(extra_settings):
    layer = moe.LayerConfig(dim=32, hidden=16, num_experts=8, k=2, activation="gelu", shared_experts=0)
    config = moe.ModelConfig(moe=layer, num_layers=3, heads=4, vocab_size=300, **extra_settings)
    projections = 4 * 32 * 32
    gate_and_experts = 32 * 8 + 2 * (2 * 32 * 16)
    causal_scores_and_values = 2 * (10 // 2) * 32
    multiply_adds = 3 * (projections + gate_and_experts + causal_scores_and_values) + 32 * 300
    assert count_training_flops_per_token(config, sequence_length=10) == 3 * 2 * multiply_adds
