"""Tests the location and the key of the CPU kernels' disk cache, and its recovery from corrupt entries."""

import errno
import runpy

import numba
import pytest

from moe.kernels.cpu import disk_cache


@pytest.fixture
def compile_function(tmp_path, monkeypatch):
    """Compiles a function in `tmp_path/install` as a new process would, and returns whether the cache had it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))
    source_path = tmp_path / "install/kernel.py"
    source_path.parent.mkdir()
    source_path.write_text("def add_one(x):\n    return x + 1\n")

    def is_cache_hit(dependency_digest=""):
        function = runpy.run_path(str(source_path), run_name=__name__)["add_one"]
        compiled = disk_cache.enable_disk_cache(numba.njit(function), dependency_digest)
        assert compiled(2) == 3
        return bool(compiled.stats.cache_hits)

    return is_cache_hit


def test_read_only_install_caches_in_cache_directory(compile_function, tmp_path):
    (tmp_path / "install/__pycache__").touch()  # unlike a permission, a file also stops root from creating a directory
    assert [compile_function(), compile_function()] == [False, True]
    assert list(tmp_path.glob("cache/kernels/*.nbc"))


def test_function_compiles_when_no_directory_is_writable(compile_function, tmp_path):
    (tmp_path / "install/__pycache__").touch()
    (tmp_path / "cache").touch()
    assert not compile_function()


def test_function_compiles_when_disk_is_full(compile_function, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.replace", raise_disk_full)
    assert [compile_function(), compile_function()] == [False, False]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_truncated_entry_is_replaced(compile_function, tmp_path, suffix):
    compile_function()
    (path,) = tmp_path.glob(f"install/__pycache__/*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert [compile_function(), compile_function()] == [False, True]


def test_dependencies_cpu_types_and_compiler_versions_share_no_file(compile_function, tmp_path, monkeypatch):
    assert [compile_function(), compile_function("edited callee"), compile_function()] == [False, False, True]
    monkeypatch.setattr(disk_cache, "TARGET_CPU", disk_cache.TARGET_CPU._replace(name="another"))
    assert not compile_function()
    monkeypatch.setattr("llvmlite.__version__", "99.0")
    assert not compile_function()
    assert len(list(tmp_path.glob("install/__pycache__/*.nbi"))) == 4
