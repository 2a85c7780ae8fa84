"""Keeps the checkpoints of one run at several values of `steps` in one checkpoint directory.

The directory itself holds the `step-N` directories that a run of the current length passes through. Each of the others
is in the subdirectory `steps-L`, where `L` is the length of the run that wrote it. Every move is one rename, and the
destination follows from the checkpoint's own metadata, so an interrupted call is completed by the next.
"""

import contextlib
import json
from pathlib import Path

from moe.checkpointing.step_directories import METADATA_FILE, get_step, get_step_directory, list_step_directories
from moe.config.schema import Config, TrainConfig
from moe.config.serialization import deserialize_config
from moe.storage.io_errors import translate_write_errors
from moe.training.continuation import get_continuation_step

_LENGTH_PREFIX = "steps-"


def _read_config(step_directory: Path) -> Config | None:
    """Returns the config in `step_directory`, or None if it is unreadable, which restoring it reports."""
    try:
        return deserialize_config(
            json.loads((step_directory / METADATA_FILE).read_bytes())["custom_metadata"]["config"]
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _is_part_of_run(step_directory: Path, stored: Config, train: TrainConfig) -> bool:
    """Returns whether a run with `train` passes through `step_directory`, which a run of `stored` wrote."""
    if stored.train.steps == train.steps:
        return True
    return (
        stored.train.steps < train.steps
        and stored.train.learning_rate == train.learning_rate  # a grid may select another rate at another length
        and (step_directory / "optimizer").exists()
        and get_step(step_directory) <= get_continuation_step(stored)
    )


def _move_step_directory(step_directory: Path, destination: Path) -> None:
    with translate_write_errors(destination):
        destination.mkdir(exist_ok=True)
        step_directory.rename(destination / step_directory.name)


def select_run_length(directory: Path, train: TrainConfig) -> None:
    """Moves the checkpoints under `directory`, so that its latest is the one from which a run with `train` resumes."""
    for step_directory in list_step_directories(directory):
        stored = _read_config(step_directory)
        if stored is not None and not _is_part_of_run(step_directory, stored, train):
            _move_step_directory(step_directory, directory / f"{_LENGTH_PREFIX}{stored.train.steps}")
    for length_directory in sorted(directory.glob(f"{_LENGTH_PREFIX}*")):
        for step_directory in list_step_directories(length_directory):
            stored = _read_config(step_directory)
            is_missing = not (directory / step_directory.name).exists()
            if stored is not None and is_missing and _is_part_of_run(step_directory, stored, train):
                _move_step_directory(step_directory, directory)
        with contextlib.suppress(OSError):  # it is removed only if it is empty
            length_directory.rmdir()


def get_final_step_directory(directory: Path, step_count: int) -> Path:
    """Returns the path under `directory` of the last checkpoint of the finished run of `step_count` steps."""
    moved_directory = get_step_directory(directory / f"{_LENGTH_PREFIX}{step_count}", step_count)
    return moved_directory if moved_directory.exists() else get_step_directory(directory, step_count)
