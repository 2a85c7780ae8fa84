"""The SHA-256 checksums of a step directory's files, because Orbax does not detect modified bytes.

The processes of a multi-host run divide the files among them, so no host reads every shard.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax

from moe.checkpointing.step_directories import METADATA_FILE
from moe.distributed import multihost
from moe.storage.hashing import hash_file
from moe.storage.io_errors import translate_write_errors

CHECKSUM_FILE = "sha256.json"
_WRITER_INDEX = re.compile(r"process_(\d+)")  # as in "model/ocdbt.process_1/d/849cb9"


def _is_assigned_to_this_process(file_name: str) -> bool:
    """Returns whether this process hashes `file_name`: it wrote the file, if the process count is unchanged."""
    match = _WRITER_INDEX.search(file_name)
    writer_index = int(match[1]) if match else 0
    return writer_index % jax.process_count() == jax.process_index()


def compute_checksums(step_directory: Path) -> dict[str, str]:
    """Flushes the files of a new `step_directory` to disk, and returns their checksums by relative path.

    All processes must call it.
    """
    local_checksums = {}
    with multihost.synchronize_errors(), translate_write_errors(step_directory):
        for path in (step_directory / METADATA_FILE, *step_directory.glob("*/**/*")):
            file_name = path.relative_to(step_directory).as_posix()
            if _is_assigned_to_this_process(file_name) and path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
                local_checksums[file_name] = hash_file(path)
    checksums = {}
    for text in multihost.all_gather_text(json.dumps(local_checksums)):
        checksums.update(json.loads(text))
    return checksums


def _matches_checksum(path: Path, expected_checksum: str) -> bool:
    try:
        return hash_file(path) == expected_checksum
    except FileNotFoundError:
        return False


def find_corrupt_file(step_directory: Path, checksums: Mapping[str, str], *, is_collective: bool) -> str | None:
    """Returns the name of a file in `checksums` that is missing from `step_directory` or differs, or None.

    If `is_collective`, all processes must call it, and each hashes only its own files.
    """
    file_names = [name for name in checksums if not is_collective or _is_assigned_to_this_process(name)]
    corrupt_name = next(
        (name for name in file_names if not _matches_checksum(step_directory / name, checksums[name])), ""
    )
    if is_collective:
        corrupt_name = max(multihost.all_gather_text(corrupt_name))
    return corrupt_name or None
