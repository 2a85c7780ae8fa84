"""What a workdir reuses when a command has other seeds, arms, swept values or steps than the earlier ones."""

import json
from pathlib import Path

import pytest

import moe
from moe.sweeps.stored_sweep import read_workdir
from moe.sweeps.workdir_layout import WorkdirLayout
from tests.compatibility.cases import read_files
from tests.helpers import TINY_SETTINGS, make_prose

WSD = {"schedule": "wsd", "decay_fraction": 0.5, "warmup_steps": 1, "steps": 4, "log_every": 2, "seeds": 1}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def executed_runs(monkeypatch):
    """Replaces training by a row that names its settings, and lists the runs of the latest command."""
    executed = []

    def execute_runs(runs, plan, workdir, results, *_, **__):
        for run in runs:
            executed.append(str(run))
            row = {"arm": run.arm.name, "seed": run.seed, "loss": run.arm.config.train.steps + run.seed / 8}
            if run.is_trial:
                row["learning_rate"] = run.trial_learning_rate
            else:
                WorkdirLayout(workdir, plan).get_row_checkpoint_directory(run).mkdir(parents=True, exist_ok=True)
            results.add_row("tuning" if run.is_trial else "rows", row)

    monkeypatch.setattr("moe.sweeps.execution.execute_runs", execute_runs)
    monkeypatch.setattr("moe.sweeps.runner._write_reports", lambda *_, **__: None)
    return executed


def run_arms(arms, workdir, sweep=None, **overrides):
    """Runs an experiment whose `get_arms` returns the source text `arms`."""
    Path("growing.py").write_text(f"from moe import Arm, Train\ndef get_arms(config):\n    return [{arms}]\n")
    return moe.run_sweep("growing.py", workdir, overrides=TINY_SETTINGS | WSD | overrides, sweep=sweep, quiet=True)


@pytest.mark.parametrize("workdir", ["run", None])
def test_more_seeds_run_only_new_seeds_and_no_trial(workdir, executed_runs):
    first = run_arms("Arm('a')", workdir, seeds=3, learning_rates=(0.1, 0.2))
    executed_runs.clear()
    grown = run_arms("Arm('a')", workdir, seeds=5, learning_rates=(0.1, 0.2))
    assert executed_runs == ["a, seed 3", "a, seed 4"]
    assert grown["workdir"] == first["workdir"]
    fresh = run_arms("Arm('a')", "fresh", seeds=5, learning_rates=(0.1, 0.2))
    assert (grown["rows"], grown["tuning"]) == (fresh["rows"], fresh["tuning"])


def test_new_arm_is_tuned_on_stored_trial_seeds(executed_runs):
    run_arms("Arm('a')", "run", seeds=1, learning_rates=(0.1,))
    trials = run_arms("Arm('a'), Arm('b', {'noise': 1.0})", "run", seeds=3, learning_rates=(0.1,))["tuning"]
    assert [trial["arm"] for trial in trials] == ["a", "b"]
    assert trials[0]["seed"] == trials[1]["seed"]


@pytest.mark.parametrize("workdir", ["run", None])
def test_swept_value_in_front_reuses_other_values(workdir, executed_runs):
    run_arms("Arm('a')", workdir, {"noise": [1.0, 2.0]})
    executed_runs.clear()
    rows = run_arms("Arm('a')", workdir, {"noise": [3.0, 1.0, 2.0]})["rows"]
    assert executed_runs == ["noise=3.0, seed 0"]
    assert [row["arm"] for row in rows] == ["noise=3.0", "noise=1.0", "noise=2.0"]


@pytest.mark.parametrize("workdir", ["run", None])
def test_omitted_arms_and_seeds_are_hidden_and_return_without_training(workdir, executed_runs):
    all_arms = "Arm('a'), Arm('b', {'noise': 1.0})"
    complete = run_arms(all_arms, workdir, seeds=2)
    executed_runs.clear()
    reduced = run_arms("Arm('b', {'noise': 1.0}), Arm('c', {'noise': 2.0})", workdir, seeds=1)
    assert [(row["arm"], row["seed"]) for row in reduced["rows"]] == [("b", 0), ("c", 0)]
    stored = read_workdir(reduced["workdir"])
    assert stored.rows == reduced["rows"]
    assert {name: arm.settings["model.moe.noise"] for name, arm in stored.arms.items()} == {"b": 1, "c": 2}
    assert run_arms(all_arms, workdir, seeds=2)["rows"] == complete["rows"]
    assert executed_runs == ["c, seed 0"]


def test_omitted_arm_is_rejected_with_other_settings(executed_runs):
    run_arms("Arm('a'), Arm('b', {'noise': 1.0})", "run")
    run_arms("Arm('a')", "run")
    original_files = read_files("run")
    with pytest.raises(moe.InputError, match=r"in arm 'b', config\.model\.moe\.noise was 1\.0 and is now 2\.0"):
        run_arms("Arm('a'), Arm('b', {'noise': 2.0})", "run")
    assert read_files("run") == original_files


def test_new_arm_never_gets_directory_of_stored_arm(executed_runs):
    run_arms("Arm('a'), Arm('b c', {'noise': 1.0})", "run")
    run_arms("Arm('a'), Arm('B-c', {'noise': 2.0})", "run")
    run_arms("Arm('B-c', {'noise': 2.0}), Arm('b c', {'noise': 1.0})", "run", seeds=2)
    assert len({path.name.casefold() for path in Path("run/checkpoints").iterdir()}) == 3
    assert Path("run/checkpoints/b-c/seed-1").exists()


@pytest.mark.parametrize("workdir", ["run", None])
def test_rows_have_one_length_and_shorter_rows_return(workdir, executed_runs):
    short = run_arms("Arm('a')", workdir, steps=4)
    long = run_arms("Arm('a')", workdir, steps=8)
    assert long["workdir"] == short["workdir"]
    assert [row["loss"] for row in long["rows"]] == [8]
    executed_runs.clear()
    assert run_arms("Arm('a')", workdir, steps=4)["rows"] == short["rows"]
    assert not executed_runs


@pytest.mark.parametrize(
    ("arms", "steps", "reason"),
    [
        ("Arm('a', {'final_rate': 0.1})", 3, "only to more steps"),
        ("Arm('a', {'warmup': 0.25})", 8, "warmup=0.25, which is a fraction of steps"),
        ("Arm('a', {'task': 'domains', 'domain_kl': 1.0})", 8, "domain_kl=1.0"),
        ("Arm('a', then=[Train({'noise': 1.0})])", 8, "a Train stage cannot continue"),
        ("Arm('a')", 8, "schedule=cosine"),
    ],
)
def test_length_that_cannot_continue_is_rejected_or_gets_new_default_workdir(arms, steps, reason, executed_runs):
    overrides = {"schedule": "cosine"} if "cosine" in reason else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moe.sweeps.runner.check_unused_settings", lambda plan: None)
        workdir = run_arms(arms, None, **overrides)["workdir"]
        original_files = read_files(workdir)
        with pytest.raises(moe.InputError, match=f"steps was 4 and is now {steps}.*{reason}"):
            run_arms(arms, workdir, steps=steps, **overrides)
        assert run_arms(arms, None, steps=steps, **overrides)["workdir"] != workdir
    assert read_files(workdir) == original_files


def test_max_seeds_supersedes_rows_of_earlier_score_definition(executed_runs):
    Path("notes.txt").write_text(make_prose(), encoding="utf-8")
    options = {"data": "notes.txt", "sweep": {"noise": [1.0, 2.0]}, "quiet": True}
    stored = moe.run_sweep("train:smoke", "run", overrides={"seeds": 2}, **options)
    Path("run/results.json").write_text(json.dumps(stored | {"score_definition": 1}))

    results = moe.run_sweep("train:smoke", "run", overrides={"seeds": 2, "max_seeds": 3}, **options)

    assert results["score_definition"] == 2
    assert results["superseded"] == [row | {"score_definition": 1} for row in stored["rows"]]


@pytest.mark.parametrize("manifest_changes", [{}, {"migrated_from": 1}])
def test_added_swept_value_that_gives_identical_arm_is_rejected(manifest_changes, executed_runs):
    run_arms("Arm('a')", "run", {"shared_hidden": [None]}, shared_experts=0)
    manifest_path = Path("run/manifest.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | manifest_changes))
    original_files = read_files("run")
    with pytest.raises(moe.InputError, match="shared_hidden=None and shared_hidden=4 give identical arms"):
        run_arms("Arm('a')", "run", {"shared_hidden": [None, 4]}, shared_experts=0)
    assert read_files("run") == original_files


def test_added_arm_with_unused_setting_is_rejected(executed_runs):
    run_arms("Arm('a')", "run")
    with pytest.raises(moe.InputError, match=r"arm 'b': momentum=0\.5 has no effect"):
        run_arms("Arm('a'), Arm('b', {'optimizer': 'adamw', 'momentum': 0.5})", "run")


def remove_timings(rows):
    return [{key: value for key, value in row.items() if not key.endswith(("_per_s", "_ratio"))} for row in rows]


@pytest.mark.slow
def test_grown_sweep_equals_fresh_sweep_and_keeps_shorter_checkpoint():
    (short_row,) = run_arms("Arm('a')", "run")["rows"]
    short_checkpoint = read_files("run/checkpoints/a/seed-0/step-4")

    grown = run_arms("Arm('a')", "run", steps=8, seeds=2)

    assert remove_timings(grown["rows"]) == remove_timings(run_arms("Arm('a')", "fresh", steps=8, seeds=2)["rows"])
    (inactive_row,) = grown["inactive"]["rows"]
    assert read_files(Path("run", inactive_row["checkpoint"])) == short_checkpoint
    assert run_arms("Arm('a')", "run")["rows"] == [short_row]
    assert read_files("run/checkpoints/a/seed-0/step-4") == short_checkpoint
