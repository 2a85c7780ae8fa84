"""Copies a pipe to a private file, because splitting and tokenizing read their input more than once."""

import atexit
import contextlib
import os
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import filelock

from moe.errors import InputError
from moe.storage.io_errors import translate_write_errors
from moe.storage.paths import CACHE_DIRECTORY_HINT, get_cache_directory

STANDARD_INPUT = "-"
_DESCRIPTOR_PATH = re.compile(r"-|/dev/stdin|/(dev|proc/self)/fd/\d+")


def is_pipe(path: Path) -> bool:
    """Returns whether `path` is a FIFO or names a file descriptor, which may be redirected from a regular file."""
    if _DESCRIPTOR_PATH.fullmatch(str(path)):
        return True
    return os.path.exists(path) and stat.S_ISFIFO(path.stat().st_mode)


def _remove_copy(directory: Path, lock: filelock.BaseFileLock) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()


def _remove_abandoned_copies(root: Path) -> None:
    """Removes the copies whose processes were killed, and so no longer hold their locks."""
    for lock_path in root.glob("*.lock"):
        lock = filelock.FileLock(lock_path)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            _remove_copy(lock_path.with_suffix(""), lock)


def _create_copy_directory(root: Path) -> Path:
    """Returns a new directory in `root`, which is locked until it is removed at exit."""
    with filelock.FileLock(root / "mutex"):
        _remove_abandoned_copies(root)
        directory = Path(tempfile.mkdtemp(dir=root))
        lock = filelock.FileLock(directory.with_suffix(".lock"), thread_local=False)
        lock.acquire()
    atexit.register(_remove_copy, directory, lock)
    return directory


def spool_pipe(path: Path, file_name: str) -> Path:
    """Reads the pipe `path` to its end, and returns a copy named `file_name` that exists until the process exits."""
    root = get_cache_directory("pipes")
    with contextlib.ExitStack() as stack:
        pipe = sys.stdin.buffer if str(path) == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        if pipe.isatty():
            raise InputError(f"{path} is a terminal; pipe the data into the command, or pass a file")
        with translate_write_errors(root, CACHE_DIRECTORY_HINT):
            copy_path = _create_copy_directory(root) / file_name
            with copy_path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
    return copy_path
