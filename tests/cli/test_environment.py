"""Tests the command's caches when the home directory is read-only."""

import os
import sys

import pytest

from moe.cli import environment


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # unlike a permission, a file also stops root from creating a directory
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home")})


pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the cache directory does not depend on HOME")


def test_read_only_home_keeps_caches_in_cache_directory(read_only_home, tmp_path, capsys):
    os.environ["MOE_CACHE_DIR"] = str(tmp_path / "cache")
    with environment.configure_process():
        assert os.environ["MPLCONFIGDIR"] == str(tmp_path / "cache/matplotlib")
        assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(tmp_path / "cache/compiled")
    assert not capsys.readouterr().err


def test_command_runs_without_writable_cache_directory(read_only_home, capsys):
    with environment.configure_process():
        assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
    (line,) = capsys.readouterr().err.splitlines()
    assert "without the compilation cache" in line and "MOE_CACHE_DIR" in line


def test_writable_home_keeps_matplotlib_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    environment.redirect_matplotlib_cache()
    assert "MPLCONFIGDIR" not in os.environ
