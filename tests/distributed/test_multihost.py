"""Multi-host training tests, with two processes on the loopback interface that each simulate two devices."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import moe
from moe.cli.main import main
from moe.data.loading import open_dataset
from moe.distributed import multihost
from tests.helpers import TINY_SETTINGS, assert_close, make_prose

ROOT = Path(__file__).parents[2]
SETTINGS = TINY_SETTINGS | {"steps": 24, "log_every": 4, "checkpoint_every": 4, "seeds": 1, "held_out_chars": 300}
del SETTINGS["held_out_problems"]  # it applies only to the built-in task, and these runs read a file


@pytest.fixture(autouse=True)
def skip_cloud_metadata(monkeypatch):
    """Stops JAX from querying the cloud's metadata server on a TPU host."""
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def launch_processes(tmp_path):
    (tmp_path / "notes.txt").write_text(make_prose(), encoding="utf-8")
    processes = []

    def start_processes(*flags, second_process_flags=(), timeout_seconds=multihost._HEARTBEAT_TIMEOUT_SECONDS):
        code = (
            "from moe.cli.main import main; from moe.distributed import multihost; "
            f"multihost._HEARTBEAT_TIMEOUT_SECONDS = {timeout_seconds}; raise SystemExit(main())"
        )
        command = [
            sys.executable, "-c", code, "run", "--config", "train", "--workdir", "two", "--data", "notes.txt", *flags,
            *(f"--config.{key}={value}" for key, value in SETTINGS.items()),
            "--coordinator", find_free_address(), "--num-processes", "2", "--process-id",
        ]  # fmt: skip
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}
        for index, extra_flags in enumerate(((), second_process_flags)):
            with (tmp_path / f"{index}.log").open("w") as log:
                processes.append(
                    subprocess.Popen(
                        [*command, str(index), *extra_flags], cwd=tmp_path, env=environment, stdout=log, stderr=log
                    )
                )
        return processes[-2:]

    yield start_processes
    for process in processes:
        process.kill()


@pytest.mark.slow
def test_run_resumes_on_another_mesh_after_process_is_killed(launch_processes, tmp_path):
    first, second = launch_processes(timeout_seconds=6)  # the heartbeat timeout of the surviving process
    checkpoints = tmp_path / "two/checkpoints/train/seed-0"
    while not list(checkpoints.glob("step-?")):
        assert first.poll() is None and second.poll() is None, (tmp_path / "0.log").read_text()
        time.sleep(0.02)
    second.kill()
    assert first.wait(timeout=60) != 0 and not (tmp_path / "two/results.json").exists()

    assert [p.wait(timeout=400) for p in launch_processes("--config.mesh.data=2", "--config.mesh.fsdp=true")] == [0, 0]
    assert "Held-out scores" in (tmp_path / "0.log").read_text()
    assert "Held-out scores" not in (tmp_path / "1.log").read_text()
    results = json.loads((tmp_path / "two/results.json").read_text())
    (row,) = results["rows"]
    assert row["mesh"] == {"data": 2, "expert": 2, "fsdp": True, "dispatch": "all_to_all"}
    assert results["environment"]["processes"] == 2
    events = EventAccumulator(str(tmp_path / "two/tensorboard/train/seed-0"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss/train")].count(4) == 1  # not trained again, nor logged twice

    (single_process_row,) = moe.run_sweep(
        "train", tmp_path / "one", data=tmp_path / "notes.txt", overrides=SETTINGS, quiet=True
    )["rows"]
    assert_close([row[key] for key in ("loss", "curve")], [single_process_row[key] for key in ("loss", "curve")], 1e-4)
    assert_close(*(moe.load(tmp_path / name / row["checkpoint"]) for name in ("two", "one")), 1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--config.k=3"], "the processes differ"), (["--eval-data", "absent.txt"], "process 1: absent.txt")],
)
@pytest.mark.slow
def test_input_error_in_one_process_stops_all_processes(launch_processes, tmp_path, flags, message):
    assert [process.wait(timeout=120) for process in launch_processes(second_process_flags=flags)] == [2, 2]
    assert all(message in (tmp_path / f"{index}.log").read_text() for index in (0, 1))
    assert not (tmp_path / "two").exists()


@pytest.mark.parametrize(
    ("address", "index", "message"),
    [("127.0.0.1", 0, "HOST:PORT"), ("127.0.0.1:99999", 0, "HOST:PORT"), (None, 2, "got 2"), (None, 0, "in use")],
)
def test_invalid_cluster_flags_print_one_line_error(address, index, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = ["--coordinator", address or f"127.0.0.1:{server.getsockname()[1]}", "--num-processes=2"]
        assert main(["run", "--config", "train", *flags, f"--process-id={index}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_multihost_checkpoint_loads_in_one_process_and_detects_modified_byte(tmp_path):
    code = f"""
import pathlib, sys, moe
moe.join_hosts("{find_free_address()}", 2, int(sys.argv[1]))
import jax
from moe.checkpointing.checkpoint import save_checkpoint
from moe.distributed.multihost import wait_at_barrier
config = moe.Config(moe.ModelConfig(num_layers=1))
directory = pathlib.Path(sys.argv[2])
with jax.set_mesh(moe.make_mesh()):
    model = moe.Transformer.init(jax.random.key(0), config.model)
save_checkpoint(directory, model, config, 1, {{}})
if jax.process_index() == 0:
    assert moe.load(directory).params == model.params
save_checkpoint(directory, model, config, 2, {{}})
with jax.set_mesh(moe.make_mesh()):
    moe.load(directory)
    wait_at_barrier()
    if jax.process_index() == 0:
        path = max(directory.glob("step-2/model/ocdbt.process_1/d/*"), key=lambda path: path.stat().st_size)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    wait_at_barrier()
    try:
        moe.load(directory)
    except moe.InputError as error:
        assert "ocdbt.process_1" in str(error), error
    else:
        raise AssertionError("the modified byte was not detected")
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([sys.executable, "-c", code, i, tmp_path], cwd=ROOT, env=environment) for i in "01"]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["step-2"]
    with pytest.raises(moe.InputError, match=r"is corrupt.*ocdbt\.process_1"):
        moe.load(tmp_path)


def test_local_rows_equal_rows_of_global_batch(tmp_path):
    (tmp_path / "notes.txt").write_text(make_prose(), encoding="utf-8")
    dataset = open_dataset(moe.DataConfig(), tmp_path / "notes.txt")
    (domain,) = dataset.get_split("test")

    def select_odd_rows(rows):
        return np.arange(rows) % 2 == 1

    for full_batch, local_batch in (
        (
            dataset.sample_batch(np.random.default_rng(0), 6, 16),
            dataset.sample_batch(np.random.default_rng(0), 6, 16, select_odd_rows),
        ),
        (next(domain.iter_batches(16, 96))[0], next(domain.iter_batches(16, 96, select_odd_rows))[0]),
    ):
        assert all(
            (a[1::2] == b[1::2]).all() and a[::2].any() and not b[::2].any()
            for a, b in zip(full_batch, local_batch, strict=True)
            if a is not None
        )
