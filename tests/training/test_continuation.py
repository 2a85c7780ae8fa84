"""Continuing a run to more steps, and keeping intermediate checkpoints."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import moe
from moe.checkpointing import checkpoint
from moe.checkpointing.step_directories import METADATA_FILE, list_step_directories
from moe.config.overrides import apply_overrides
from moe.config.serialization import serialize_config
from moe.training.continuation import get_continuation_step
from moe.training.run_lengths import select_run_length
from tests.helpers import TINY_SETTINGS

WSD = {"schedule": "wsd", "decay_fraction": 0.2, "warmup_steps": 5, "log_every": 10, "checkpoint_every": 1000}


def make_config(**settings):
    return apply_overrides(moe.Config(), WSD | {"steps": 100} | settings)


@pytest.mark.parametrize(
    ("settings", "expected_step"),
    [
        ({}, 80),
        ({"schedule": "constant"}, 100),
        ({"schedule": "constant", "steps": 105}, 100),
        ({"keep_every": 35}, 80),  # calls end at 10, 20, 30, 35, 45, ..., 70, 80
        ({"checkpoint_every": 45}, 75),
        ({"router_warmup": 0.3}, 30),
        ({"domain_tuning": 0.5}, 50),
        ({"revival": "boost", "revival_until": 0.6}, 60),
        ({"domain_kl": 1.0}, 0),
        ({"warmup": 0.1}, 0),
        ({"schedule": "cosine"}, 0),
    ],
)
def test_continuation_step_precedes_everything_that_depends_on_steps(settings, expected_step):
    assert get_continuation_step(make_config(**settings)) == expected_step


def write_step_directory(path, config):
    (path / "optimizer").mkdir(parents=True)
    (path / METADATA_FILE).write_text(json.dumps({"custom_metadata": {"config": serialize_config(config)}}))


def list_checkpoints(directory):
    return {path.parent.relative_to(directory).as_posix() for path in directory.rglob(METADATA_FILE)}


@pytest.mark.parametrize("completed_rename_count", range(3))
def test_interrupted_length_change_is_completed(completed_rename_count, tmp_path, monkeypatch):
    for name, step_count in [("step-80", 100), ("steps-100/step-100", 100), ("step-100", 200), ("step-200", 200)]:
        write_step_directory(tmp_path / name, make_config(steps=step_count))
    renames = [Path.rename] * completed_rename_count
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(Path, "rename", lambda path, target: renames.pop()(path, target))
        select_run_length(tmp_path, make_config().train)
    select_run_length(tmp_path, make_config().train)
    assert list_checkpoints(tmp_path) == {"step-80", "step-100", "steps-200/step-100", "steps-200/step-200"}


def test_run_does_not_continue_from_another_learning_rate(tmp_path):
    write_step_directory(tmp_path / "step-80", make_config(learning_rate=0.1))
    select_run_length(tmp_path, make_config(steps=200, learning_rate=0.2).train)
    assert list_checkpoints(tmp_path) == {"steps-100/step-80"}


def assert_equal_models(first, second):
    for first_array, second_array in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(first_array, second_array)


@pytest.mark.slow
def test_continued_run_equals_fresh_run_and_kept_checkpoints_load(tmp_path, monkeypatch):
    settings = TINY_SETTINGS | {"schedule": "constant", "warmup_steps": 1, "log_every": 2, "validate_every": 4}
    short_model = moe.train(workdir=tmp_path / "grown", overrides=settings | {"steps": 6})
    fresh_model = moe.train(workdir=tmp_path / "fresh", overrides=settings | {"steps": 10, "keep_every": 2})
    monkeypatch.delattr("moe.training.state_builder.TrainStateBuilder._build_initial_state")  # it must not restart

    grown_model = moe.train(workdir=tmp_path / "grown", overrides=settings | {"steps": 10})

    assert_equal_models(grown_model, fresh_model)
    grown_history, fresh_history = (checkpoint.find_checkpoint(tmp_path / name).progress for name in ("grown", "fresh"))
    assert grown_history == fresh_history
    assert [path.name for path in list_step_directories(tmp_path / "fresh")] == [f"step-{n}" for n in (2, 4, 6, 8, 10)]
    assert_equal_models(moe.load(tmp_path / "fresh/step-6"), short_model)
    assert_equal_models(moe.load(tmp_path / "grown/step-6"), short_model)
