"""Locks a workdir for one run, and checks that it can hold that run beside those that it stores."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from moe.distributed import multihost
from moe.errors import InputError
from moe.storage.atomic import write_text_atomically
from moe.storage.io_errors import translate_write_errors
from moe.storage.versioned_json import read_versioned_json
from moe.storage.workdir_files import LOCK_FILE, MANIFEST_FILE
from moe.training.fine_tuning import PretrainedResolver
from moe.training.manifest import CHAT_DATE_ENTRY, Manifest, to_json_types
from moe.training.manifest_format_1 import (
    Format1Resolver,
    describe_format_1_conflict,
    describe_resuming_settings,
    has_format_1_origin,
)
from moe.training.manifest_growth import describe_conflict, merge_manifests

PROVENANCE_FILE = "provenance.json"
_MANIFEST_FORMAT = 2
_NFS_TIMEOUT_SECONDS = 65  # an NFS client may cache a file's absence for a minute


class Format1Migration(NamedTuple):
    """The callbacks with which `lock_workdir` migrates a manifest of format 1."""

    build_entries: Callable[[], Manifest] = dict  # returns the entries that format 1 computed differently
    before_rewrite: Callable[[Manifest], None] = lambda stored: None  # takes the accepted manifest


def has_manifest(directory: Path) -> bool:
    """Returns whether a run has been started in `directory`."""
    return (directory / MANIFEST_FILE).exists()


def _list_visible_files(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Returns the manifest in `directory`, or None if there is none."""
    if not has_manifest(directory):
        return None
    path = directory / MANIFEST_FILE
    return read_versioned_json(path, _MANIFEST_FORMAT, "restore it from a copy, or choose another workdir")


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    write_text_atomically(directory / MANIFEST_FILE, json.dumps({"format": _MANIFEST_FORMAT, **manifest}, indent=1))


def create_resolver(directory: Path | None, plugin_classes: Collection[type]) -> PretrainedResolver:
    """Returns the resolver that gives a run in the workdir `directory` the inputs that it was started with."""
    stored = None if directory is None else read_manifest(directory)
    if stored is None:
        return PretrainedResolver(plugin_classes)
    resolver_class = Format1Resolver if has_format_1_origin(stored) else PretrainedResolver
    return resolver_class(plugin_classes, stored.get(CHAT_DATE_ENTRY))


def describe_workdir_conflict(
    stored: Manifest, manifest: Manifest, build_format_1_entries: Callable[[], Manifest]
) -> str | None:
    """Returns why a workdir with the manifest `stored`, of any format, cannot hold the runs of `manifest`, or None."""
    if stored["format"] == 1:
        return describe_format_1_conflict(stored, manifest, to_json_types(build_format_1_entries()))
    return describe_conflict(stored, manifest)


def _check_manifest(directory: Path, manifest: Manifest, migration: Format1Migration) -> Manifest | None:
    """Returns the manifest that is stored in `directory`, or None if the workdir is new.

    It rejects a `directory` whose stored manifest conflicts with `manifest`, or that has files but no manifest.
    """
    stored = read_manifest(directory)
    if stored is None:
        file_names = _list_visible_files(directory)
        if file_names:
            raise InputError(f"{directory} is not a workdir and contains {file_names[0]}; choose another workdir")
        return None
    conflict = describe_workdir_conflict(stored, manifest, migration.build_entries)
    if conflict is None:
        return stored
    advice = describe_resuming_settings(stored, manifest) if has_format_1_origin(stored) else None
    raise InputError(f"{directory} holds a different run: {conflict}. {advice or 'Choose another workdir'}")


def _release_unused_workdir(directory: Path) -> None:
    """Deletes the manifest of a run that was rejected before its first output, so that a corrected run can start."""
    event_directory = directory / "tensorboard"  # a sweep writes its hyperparameters there before it compiles
    has_events = any(path.is_file() and path.suffix != ".hparams" for path in event_directory.rglob("*"))
    if not has_events and set(_list_visible_files(directory)) <= {
        MANIFEST_FILE,
        PROVENANCE_FILE,
        event_directory.name,
    }:
        shutil.rmtree(event_directory, ignore_errors=True)
        (directory / PROVENANCE_FILE).unlink(missing_ok=True)
        (directory / MANIFEST_FILE).unlink()


@contextlib.contextmanager
def _acquire_lock(directory: Path, manifest: Manifest, migration: Format1Migration) -> Iterator[None]:
    """Holds the file lock of `directory`, and merges `manifest` into the stored one."""
    if directory.is_file():
        raise InputError(f"workdir must be a directory; got the file {directory}")
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    # Checked first, so that no lock file is created in a rejected directory.
    _check_manifest(directory, manifest, migration)
    try:
        with translate_write_errors(directory):
            # The operating system releases the lock if this process dies.
            lock = filelock.FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{directory} is in use by another run; wait for it, or choose another workdir") from None
    with lock:
        # Another run may have written a manifest before the lock was acquired.
        stored = _check_manifest(directory, manifest, migration)
        if stored is None:
            _write_manifest(directory, manifest)
        else:
            if stored["format"] == 1:
                migration.before_rewrite(stored)
            merged = merge_manifests(stored, manifest)
            if {"format": _MANIFEST_FORMAT, **merged} != stored:
                _write_manifest(directory, merged)
        try:
            yield
        except InputError:
            if stored is None:
                _release_unused_workdir(directory)
            raise


def _wait_for_manifest(directory: Path) -> None:
    """Waits until the manifest that the primary process wrote in `directory` is visible to this process."""
    deadline = time.monotonic() + _NFS_TIMEOUT_SECONDS
    while not has_manifest(directory):
        if time.monotonic() > deadline:
            raise InputError(f"the workdir {directory} must be on a file system that all the processes share")
        time.sleep(1)


@contextlib.contextmanager
def lock_workdir(directory: Path, manifest: Manifest, migration: Format1Migration | None = None) -> Iterator[None]:
    """Locks `directory` for the run that `manifest` describes. Every process of a multi-host run must call it.

    Raises:
        InputError: If `directory` contains a different run or unrelated files, or another run has locked it.
    """
    manifest = to_json_types(manifest)
    multihost.assert_equal_across_hosts((directory.resolve(), manifest), "their workdir, settings, code or data")
    with contextlib.ExitStack() as stack:
        with multihost.synchronize_errors():
            if multihost.is_primary_process():
                stack.enter_context(_acquire_lock(directory, manifest, migration or Format1Migration()))
        with multihost.synchronize_errors():
            _wait_for_manifest(directory)
        yield
        multihost.wait_at_barrier()
