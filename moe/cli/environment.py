"""Process-wide setup that a command performs before JAX initializes. This module does not import JAX."""

import _thread
import contextlib
import glob
import logging
import os
import pkgutil
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import platformdirs

from moe.distributed.host_resources import get_cpu_count, get_cpu_quota
from moe.storage.io_errors import WriteError
from moe.storage.paths import CACHE_DIRECTORY_HINT, get_cache_directory

_NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")
_INTERRUPT_DELAY_SECONDS = 0.1  # long enough for a native callback to return
_CACHE_WARNING = re.compile(
    r"Error (?P<operation>reading|writing) persistent compilation cache entry for '(?P<program>.+?)': "
    r"(?:.*\d\] )?(?P<reason>.*)"
)


def _has_cuda_plugin() -> bool:
    """Returns whether JAX would find a CUDA plugin, in the `jax_plugins` namespace package or as an entry point."""
    from importlib.metadata import entry_points  # slow to import

    plugin_directories = [os.path.join(directory, "jax_plugins") for directory in sys.path]
    names = [module.name for module in pkgutil.iter_modules(plugin_directories)]
    names += [entry_point.value for entry_point in entry_points(group="jax_plugins")]
    return any("cuda" in name for name in names)


def _is_unrelated_to_cuda_plugin(record: logging.LogRecord) -> bool:
    return "CUDA-enabled jaxlib is not installed" not in record.getMessage()


def warn_if_gpu_unused() -> None:
    """Prints the install command, in place of JAX's own warning, if an NVIDIA GPU is visible but has no JAX plugin."""
    is_gpu_visible = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if sys.platform != "linux" or not is_gpu_visible or os.environ.get("JAX_PLATFORMS"):
        return
    if _NVIDIA_DEVICE_FILE.exists() and not _has_cuda_plugin():
        command = "pip install '.[cuda13]', or '.[cuda12]' for drivers before 580"
        print(f"moe: the NVIDIA GPU is unused, since JAX has no CUDA plugin; run {command}", file=sys.stderr)
        logging.getLogger("jax._src.xla_bridge").addFilter(_is_unrelated_to_cuda_plugin)


def limit_xla_threads() -> None:
    """Sizes XLA's CPU thread pools to the cgroup's CPU quota, if there is one. XLA reads only the affinity mask."""
    if get_cpu_quota() is not None and "NPROC" not in os.environ:  # XLA reads PJRT_NPROC, and then NPROC
        os.environ.setdefault("PJRT_NPROC", str(get_cpu_count()))


def _is_writable_directory(directory: Path) -> bool:
    """Returns whether `directory` is a writable directory, or can be created."""
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.exists(path))
    return existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)


def redirect_matplotlib_cache() -> None:
    """Moves matplotlib's files to the cache directory if home is read-only, where it would rescan fonts each run."""
    default_directories = (platformdirs.user_config_path("matplotlib"), platformdirs.user_cache_path("matplotlib"))
    if not all(map(_is_writable_directory, default_directories)):
        with contextlib.suppress(WriteError):  # matplotlib then uses a temporary directory
            os.environ.setdefault("MPLCONFIGDIR", str(get_cache_directory("matplotlib")))


@contextlib.contextmanager
def redeliver_interrupts() -> Iterator[None]:
    """Raises `KeyboardInterrupt` again if Python discarded one inside a ctypes callback, such as LLVM's for numba.

    The callback's caller would otherwise continue, or fail with an unrelated exception.
    """
    previous_hook = sys.unraisablehook
    timers: list[threading.Timer] = []

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            previous_hook(unraisable)
            return
        timer = threading.Timer(_INTERRUPT_DELAY_SECONDS, _thread.interrupt_main)
        timers.append(timer)
        timer.start()

    sys.unraisablehook = handle_unraisable
    try:
        yield
    except Exception:
        if timers:
            raise KeyboardInterrupt from None
        raise
    finally:
        for timer in timers:
            timer.cancel()
        if sys.unraisablehook is handle_unraisable:
            sys.unraisablehook = previous_hook


def _delete_cache_entries(cache_directory: Path, program_name: str) -> None:
    for entry in cache_directory.glob(f"{glob.escape(program_name)}-*-cache"):
        with contextlib.suppress(OSError):
            entry.unlink()


@contextlib.contextmanager
def enable_compilation_cache() -> Iterator[None]:
    """Enables JAX's persistent compilation cache, deletes its corrupt entries, and reports a failed write once.

    A full disk or a killed process leaves a truncated entry. JAX never overwrites one, and would warn on every run.
    """
    try:
        default_directory = get_cache_directory("compiled")
    except WriteError as error:
        default_directory = None
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            print(f"moe: continuing without the compilation cache: {error}", file=sys.stderr)
    if default_directory is None:
        yield
        return
    cache_directory = Path(os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(default_directory)))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show_warning = warnings.showwarning
    first_write_failure = threading.Lock()  # acquired once and never released

    def handle_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        match = _CACHE_WARNING.match(str(message))
        if cache_directory != default_directory or not match:
            show_warning(message, category, filename, lineno, file, line)
        elif match["operation"] == "reading":  # JAX compiles the program next, and stores it if no entry exists
            _delete_cache_entries(cache_directory, match["program"])
        elif first_write_failure.acquire(blocking=False):
            reason = match["reason"].partition(": '")[0]
            print(
                f"moe: continuing without the compilation cache in {cache_directory}: {reason} "
                f"({CACHE_DIRECTORY_HINT})",
                file=sys.stderr,
            )

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _CACHE_WARNING.pattern)
        warnings.showwarning = handle_warning
        yield


@contextlib.contextmanager
def configure_process() -> Iterator[None]:
    """Sets up threads, caches and interrupts for the duration of a command."""
    limit_xla_threads()
    redirect_matplotlib_cache()
    with redeliver_interrupts(), enable_compilation_cache():
        yield
