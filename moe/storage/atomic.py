"""Atomic writes of files and directories: an interrupted write leaves the previous state."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from moe.errors import InputError
from moe.storage.io_errors import translate_write_errors
from moe.storage.termination import unwind_on_sigterm

_LOCK_SUFFIX = "partial.lock"
_JOURNAL_SUFFIX = "partial.json"


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Replaces the file at `path` with `content`, using a temporary file and a rename."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with translate_write_errors(path):
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_text_atomically(path: Path, text: str) -> None:
    """Replaces the file at `path` with `text` in UTF-8. `text` may contain a file name that is not valid UTF-8."""
    write_bytes_atomically(path, text.encode("utf-8", errors="replace"))


def _get_temporary_path(parent: Path, directory: Path, suffix: str) -> Path:
    return parent / f".{directory.name}.{suffix}"


def _list_partial_output(parent: Path, directory: Path) -> list[Path]:
    """Returns the entries of `parent` that belong to an unfinished `create_directory_atomically(directory)`.

    They are in a safe order of removal: entries that were moved out of a staging directory that still has others, then
    the journal that names them, then the staging directories.
    """
    entries = list(parent.iterdir())
    staging_pattern = rf"\.{re.escape(directory.name)}\.\d+\.partial"
    staging_directories = [path for path in entries if re.fullmatch(staging_pattern, path.name)]
    journal_path = _get_temporary_path(parent, directory, _JOURNAL_SUFFIX)
    if journal_path not in entries:
        return staging_directories
    moved_names = set()
    pending_names = {name for path in staging_directories for name in os.listdir(path)}
    if pending_names:
        with contextlib.suppress(ValueError):  # a truncated journal precedes the first move
            moved_names = set(json.loads(journal_path.read_bytes())) - pending_names
    return [*(path for path in entries if path.name in moved_names), journal_path, *staging_directories]


def _remove_partial_output(parent: Path, directory: Path) -> None:
    for path in _list_partial_output(parent, directory):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def check_empty_directory(directory: Path) -> None:
    """Raises `InputError` unless `directory` is a writable empty directory, or can be created.

    The partial output of a killed `create_directory_atomically` does not count, because the next call removes it.
    """
    if directory.is_dir():
        resolved = directory.resolve()
        lock_path = _get_temporary_path(resolved, resolved, _LOCK_SUFFIX)
        entries = set(resolved.iterdir()) - {lock_path, *_list_partial_output(resolved, resolved)}
        if entries:  # the message names an entry, because it may be a hidden one
            raise InputError(
                f"{directory} already exists and is not an empty directory (it contains {min(entries).name}); "
                "choose another path"
            )
    elif directory.exists():
        raise InputError(f"{directory} already exists and is not an empty directory; choose another path")
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        raise InputError(f"cannot create {directory}: {existing_ancestor} is not a writable directory")


def _sync_files(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def _lock_output(parent: Path, directory: Path) -> Iterator[None]:
    """Excludes other writers of `directory` with a lock file in `parent`. Killing the process releases the lock."""
    lock_path = _get_temporary_path(parent, directory, _LOCK_SUFFIX)
    parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another process is writing {directory}; wait for it, or choose another path") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot remove an open file, and there the release removes it
            lock_path.unlink()
        lock.release()


def _move_entries(staging_directory: Path, directory: Path) -> None:
    """Moves the entries of `staging_directory` up into `directory`, after recording their names for a rollback."""
    names = os.listdir(staging_directory)
    _get_temporary_path(directory, directory, _JOURNAL_SUFFIX).write_text(json.dumps(names))
    for name in names:
        (staging_directory / name).rename(directory / name)


@contextlib.contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yields a staging directory whose contents move to `directory` when the block exits without an exception.

    `directory` must be absent or empty. An existing one is filled and not replaced, because it may be a mount point
    or a process's working directory. An exception or SIGTERM removes the partial output, and after SIGKILL the next
    call removes it.
    """
    check_empty_directory(directory)
    directory = directory.resolve()
    already_exists = directory.exists()
    parent = directory if already_exists else directory.parent
    staging_directory = _get_temporary_path(parent, directory, f"{os.getpid()}.partial")
    with unwind_on_sigterm(), translate_write_errors(directory), _lock_output(parent, directory):
        try:
            _remove_partial_output(parent, directory)
            staging_directory.mkdir()
            yield staging_directory
            _sync_files(staging_directory)
            if already_exists:
                check_empty_directory(directory)  # a move would overwrite a file that appeared in the meantime
                _move_entries(staging_directory, directory)
            else:
                staging_directory.rename(directory)
        finally:
            _remove_partial_output(parent, directory)
