"""The errors of `lock_workdir` for a manifest mismatch."""

import pytest

import moe
from moe.config.serialization import serialize_config
from moe.training.workdir import lock_workdir


def make_manifest(router_hash="aa", stage_hash="bb", stage="Prune(count=1)", data_hash="dd"):
    arm = {"then": [f"{stage} with code {stage_hash}"]}
    return {
        "experiment": "pruning",
        "config": serialize_config(moe.Config()),
        "code": {"CustomRouter": router_hash},
        "data": {"notes": data_hash},
        "arms": {"pruned": arm},
    }


@pytest.fixture
def workdir(tmp_path):
    with lock_workdir(tmp_path, make_manifest()):
        pass
    return tmp_path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("changes", "expected_key"),
    [
        ({"router_hash": "ff"}, "code.CustomRouter"),
        ({"stage_hash": "ff"}, "then"),
    ],
)
def test_lock_workdir_reports_code_change_without_modifying_files(workdir, changes, expected_key):
    original_files = read_files(workdir)
    message = rf"holds a different run: .* code of .* changed \({expected_key}\).* unmodified.* moe\.load"
    with pytest.raises(moe.InputError, match=message), lock_workdir(workdir, make_manifest(**changes)):
        pass
    assert read_files(workdir) == original_files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stage_hash": "ff", "data_hash": "ee"}, r"data\.notes was dd and is now ee"),
        (
            {"stage_hash": "ff", "stage": "Prune(count=2)"},
            r"in arm 'pruned', then was .*count=1.* and is now .*count=2",
        ),
    ],
)
def test_lock_workdir_lists_changed_values_when_settings_or_data_differ(workdir, changes, message):
    with pytest.raises(moe.InputError, match=message), lock_workdir(workdir, make_manifest(**changes)):
        pass


def test_lock_workdir_rejects_manifest_that_lacks_a_stored_section(workdir):
    manifest = make_manifest()
    del manifest["arms"], manifest["experiment"]  # `moe.train` in the workdir of a sweep
    with (
        pytest.raises(moe.InputError, match=r"the experiment was pruning and is now that of moe\.train"),
        lock_workdir(workdir, manifest),
    ):
        pass
