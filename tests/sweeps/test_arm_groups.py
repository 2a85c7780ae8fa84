"""Tests of the groups of arms that a sweep compiles and releases together."""

import weakref

import pytest

import moe
from moe.sweeps.arm_groups import group_runs_by_arm
from moe.sweeps.experiment import load_experiment
from moe.sweeps.plan import make_plan
from moe.sweeps.results import Results
from moe.sweeps.schedule import get_pending_runs
from moe.training.trainer import Trainer
from tests.helpers import TINY_SETTINGS

FORTY_VALUES = [1 + index / 100 for index in range(40)]

SHARED_PHASE_EXPERIMENT = """
import moe

def get_arms(config):
    return [moe.Arm("owner"), moe.Arm("other", {"temperature": 2.0}), moe.Arm("sharer")]
"""


def group_runs(workdir, experiment, overrides=None, sweep=None):
    plan = make_plan(load_experiment(experiment), overrides, sweep)
    runs = get_pending_runs(plan, Results(workdir, plan.experiment.name))
    return runs, group_runs_by_arm(runs, plan.arms.values())


def test_grid_is_split_into_groups_of_sixteen_compilations_with_all_their_seeds(tmp_path):
    _, groups = group_runs(tmp_path, "train", {"seeds": 2}, {"temperature": FORTY_VALUES})
    assert [[run.seed for run in group] for group in groups] == [[0] * size + [1] * size for size in (16, 16, 8)]


def test_learning_rates_share_one_compilation_and_one_group(tmp_path):
    runs, groups = group_runs(tmp_path, "train", sweep={"learning_rate": FORTY_VALUES})
    assert groups == [runs]


@pytest.mark.parametrize("experiment", ["k_sweep", "load_balance", "sparsity"])
def test_ordinary_sweep_is_one_group_in_seed_order(experiment, tmp_path):
    runs, groups = group_runs(tmp_path, experiment)
    assert groups == [runs]


@pytest.mark.slow
def test_group_is_recorded_and_released_before_next_group_compiles(tmp_path, monkeypatch):
    experiment_path = tmp_path / "experiment.py"
    experiment_path.write_text(SHARED_PHASE_EXPERIMENT)
    workdir = tmp_path / "run"
    live_trainers = weakref.WeakSet()
    observations = []
    compile_steps = Trainer.compile_steps

    def observe_compilation(trainer):
        if trainer not in live_trainers:
            observations.append((len(live_trainers), len(Results(workdir, "experiment").record["rows"])))
            live_trainers.add(trainer)
        return compile_steps(trainer)

    monkeypatch.setattr(Trainer, "compile_steps", observe_compilation)
    monkeypatch.setattr("moe.sweeps.arm_groups.MAX_COMPILATIONS_PER_GROUP", 1)
    cleared_caches = []
    monkeypatch.setattr("jax.clear_caches", lambda: cleared_caches.append(True))  # later tests reuse the programs
    owner, _, sharer = moe.run_sweep(experiment_path, workdir, overrides=TINY_SETTINGS | {"seeds": 1}, quiet=True)[
        "rows"
    ]
    # The second group also compiles the timing baseline, which the third group's arm shares.
    assert observations == [(0, 0), (0, 1), (1, 1), (0, 2)]
    assert len(cleared_caches) == 2
    assert sharer["loss"] == owner["loss"]
