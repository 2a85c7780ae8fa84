import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import moe
from moe.data.corpus import open_corpus
from moe.storage import paths
from moe.storage.atomic import check_empty_directory, create_directory_atomically, write_text_atomically
from moe.storage.hashing import fingerprint_large_file
from moe.training.workdir import lock_workdir
from tests.helpers import make_prose


def make_failing_function(code):
    def raise_os_error(*_, **__):
        raise OSError(code, os.strerror(code))

    return raise_os_error


def test_tilde_expansion_skips_existing_file_with_tilde_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~draft.txt").touch()
    assert (paths.expand_user_path("~/a"), paths.expand_user_path("~draft.txt")) == (
        Path.home() / "a",
        Path("~draft.txt"),
    )
    with pytest.raises(moe.InputError, match="~nouser is an unknown user"):
        paths.expand_user_path("~nouser/x")


def test_atomic_write_keeps_old_file_when_disk_is_full(tmp_path, monkeypatch):
    write_text_atomically(tmp_path / "table.md", "caf\udce9")
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
    with pytest.raises(OSError, match=r"^cannot write .*table\.md: No space") as error_info:
        write_text_atomically(tmp_path / "table.md", "new")
    assert error_info.value.errno == errno.ENOSPC
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table.md": "caf?"}


@pytest.mark.parametrize(
    ("error", "error_class", "message"),
    [
        (Exception(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)"), OSError, "^cannot write .*out: No space"),
        (KeyError("internal bug"), KeyError, "internal bug"),
    ],
)
def test_atomic_directory_is_removed_after_exception(tmp_path, error, error_class, message):
    with pytest.raises(error_class, match=message), create_directory_atomically(tmp_path / "out") as staging_directory:
        (staging_directory / "half").touch()
        raise error
    assert not any(tmp_path.iterdir())


INTERRUPTED_WRITER = """
import pathlib, signal, sys
from moe.storage.atomic import create_directory_atomically

directory, signal_name, phase = sys.argv[1:]
rename = pathlib.Path.rename

def rename_and_signal(source, target):
    rename(source, target)
    signal.raise_signal(signal.Signals[signal_name])

with create_directory_atomically(pathlib.Path(directory)) as staging_directory:
    (staging_directory / "old-1").touch()
    (staging_directory / "old-2").touch()
    if phase == "write":
        signal.raise_signal(signal.Signals[signal_name])
    pathlib.Path.rename = rename_and_signal
"""


def run_interrupted_writer(directory, signal_name, phase):
    """Runs a process that gets `signal_name` while it writes files ("write") or after it moves the first ("move")."""
    command = [sys.executable, "-c", INTERRUPTED_WRITER, directory, signal_name, phase]
    result = subprocess.run(command, check=False, cwd=Path(__file__).parents[2])
    assert result.returncode == -signal.Signals[signal_name]


def list_tree(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


@pytest.mark.parametrize(("already_exists", "phase"), [(False, "write"), (True, "write"), (True, "move")])
def test_sigterm_leaves_no_partial_output(tmp_path, already_exists, phase):
    if already_exists:
        (tmp_path / "out").mkdir()
    run_interrupted_writer(tmp_path / "out", "SIGTERM", phase)
    assert list_tree(tmp_path) == (["out"] if already_exists else [])


@pytest.mark.parametrize(("already_exists", "phase"), [(False, "write"), (True, "write"), (True, "move")])
def test_rerun_after_sigkill_removes_partial_output(tmp_path, already_exists, phase):
    if already_exists:
        (tmp_path / "out").mkdir()
    run_interrupted_writer(tmp_path / "out", "SIGKILL", phase)
    with create_directory_atomically(tmp_path / "out") as staging_directory:
        (staging_directory / "new").touch()
    assert list_tree(tmp_path) == ["out", "out/new"]


def test_rerun_after_sigkill_preserves_unrelated_file(tmp_path):
    run_interrupted_writer(tmp_path, "SIGKILL", "move")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(moe.InputError, match=r"contains notes\.txt"), create_directory_atomically(tmp_path):
        pass
    assert (tmp_path / "notes.txt").exists()


def test_second_writer_is_rejected_and_first_writer_completes(tmp_path):
    with create_directory_atomically(tmp_path) as staging_directory:
        (staging_directory / "first").touch()
        with pytest.raises(moe.InputError, match="another process is writing"), create_directory_atomically(tmp_path):
            pass
    assert list_tree(tmp_path) == ["first"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_atomic_directory_does_not_overwrite_concurrently_created_file(tmp_path):
    with pytest.raises(moe.InputError, match="contains a"), create_directory_atomically(tmp_path) as staging_directory:
        (staging_directory / "a").write_text("staged")
        (tmp_path / "a").write_text("concurrent")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "concurrent"}


def test_cached_digest_is_reused_until_file_changes_with_same_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr("moe.storage.hashing._TIMESTAMP_RESOLUTION_NS", 0)
    path = tmp_path / "weights"
    path.write_bytes(b"a")
    original_status = path.stat()
    original_digest = fingerprint_large_file(path)
    with monkeypatch.context() as patch:
        patch.setattr("moe.storage.hashing._hash_chunk_checksums", None)  # a cache miss now raises TypeError
        assert fingerprint_large_file(path) == original_digest
    time.sleep(0.02)  # longer than a tick of the kernel's file timestamps
    path.write_bytes(b"b")
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert fingerprint_large_file(path) != original_digest


def test_nonempty_directory_error_includes_hidden_entry(tmp_path):
    (tmp_path / ".out.7.partial").mkdir()
    with pytest.raises(moe.InputError, match=r"contains \.out\.7\.partial"):
        check_empty_directory(tmp_path)


def test_read_only_workdir_error_includes_path(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.FileLock.acquire", make_failing_function(errno.EROFS))
    with pytest.raises(OSError, match=r"^cannot write .*run: Read-only"), lock_workdir(tmp_path / "run", {}):
        pass


def test_token_cache_write_failure_reports_environment_variable_and_removes_partial_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    (tmp_path / "a.txt").write_text(make_prose(), encoding="utf-8")
    monkeypatch.setattr("moe.data.shard_writer.ShardWriter.finalize_shard", make_failing_function(errno.ENOSPC))
    with pytest.raises(OSError, match=r"^cannot write .*tokens: No space.*MOE_CACHE_DIR"):
        open_corpus(tmp_path / "a.txt", (), moe.DataConfig())
    assert not list(tmp_path.glob("token*/*/"))
