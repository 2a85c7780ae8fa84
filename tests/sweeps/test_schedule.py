"""Tests of the order of a sweep's pending runs, and of their grouping into concurrent batches."""

import optax
from hypothesis import given
from hypothesis import strategies as st

from moe.sweeps.experiment import load_experiment
from moe.sweeps.plan import make_plan
from moe.sweeps.results import Results
from moe.sweeps.schedule import RunSpec, batch_concurrent_runs, get_pending_runs


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 8))
def test_run_batches_preserve_order_and_separate_trials_from_reported_runs(trial_count, reported_count, max_size):
    trials = [RunSpec(None, seed, 0.01) for seed in range(trial_count)]
    reported_runs = [RunSpec(None, seed) for seed in range(reported_count)]
    batches = list(batch_concurrent_runs(trials + reported_runs, max_size))
    assert [run for batch in batches for run in batch] == trials + reported_runs
    for batch in batches:
        assert len(batch) <= max_size
        assert len({run.trial_learning_rate for run in batch}) == 1


def test_run_batches_use_every_device_group():
    runs = [RunSpec(None, seed) for seed in (0, 0, 1, 1, 2, 2)]
    batches = batch_concurrent_runs(runs, max_runs_per_group=1, group_count=3)
    assert [[run.seed for run in batch] for batch in batches] == [[0, 1, 2], [0, 1, 2]]


def test_pending_runs_are_ordered_by_seed_then_arm(tmp_path):
    plan = make_plan(load_experiment("k_sweep:smoke"))
    runs = get_pending_runs(plan, Results(tmp_path, "k_sweep"))
    assert [(run.seed, run.arm.name) for run in runs] == [(seed, name) for seed in range(3) for name in plan.arms]


def test_arm_with_optax_transformation_has_no_learning_rate_trials(tmp_path):
    def count_trials(optimizer):
        plan = make_plan(load_experiment("train:smoke"), {"optimizer": optimizer, "learning_rates": (0.01, 0.02)})
        return sum(run.is_trial for run in get_pending_runs(plan, Results(tmp_path, "train")))

    assert count_trials("adamw") == 2
    assert count_trials(optax.sgd(0.1)) == 0
