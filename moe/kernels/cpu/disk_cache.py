"""The on-disk cache of numba's machine code, in place of numba's `cache=True`.

numba's own cache fails if no directory is writable, if the disk is full, or if an entry is truncated. It also keeps all
CPU types in one index without a lock, so hosts that share a file system can load each other's code.
"""

import contextlib
import inspect
import pickle
from typing import NamedTuple

import llvmlite
import numba
from numba.core import caching, config, registry
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

from moe.storage.hashing import hash_json
from moe.storage.paths import get_cache_directory


class TargetCPU(NamedTuple):
    """The CPU that numba compiles for, in LLVM's terms: the host's, unless a `NUMBA_` variable overrides it."""

    triple: str
    name: str
    features: str  # as in "+avx2,-avx512f"


TARGET_CPU = TargetCPU(*registry.cpu_target.target_context.codegen().magic_tuple())
_CODE_GENERATION_OPTIONS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")


def _compute_compiler_digest() -> str:
    """Returns a digest of the inputs of code generation other than the source: the target, versions and options."""
    options = [repr(getattr(config, name)) for name in _CODE_GENERATION_OPTIONS]
    return hash_json([TARGET_CPU, numba.__version__, llvmlite.__version__, options])


class _CacheDirectoryLocator(caching.InTreeCacheLocator):
    """Locates entries under `MOE_CACHE_DIR`, for a read-only install."""

    def get_cache_path(self) -> str:
        return str(get_cache_directory("kernels"))


class _CacheImplementation(caching.CompileResultCacheImpl):
    # The first writable location is used: `NUMBA_CACHE_DIR`, the source's `__pycache__`, or `MOE_CACHE_DIR`.
    _locator_classes = [  # noqa: RUF012
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        _CacheDirectoryLocator,
    ]


class _FunctionCache(caching.FunctionCache):
    """A cache for which an unreadable entry is a miss, and a failed write is not an error."""

    _impl_class = _CacheImplementation

    def load_overload(self, sig: Signature, target_context: BaseContext) -> CompileResult | None:
        try:
            return super().load_overload(sig, target_context)
        except (OSError, EOFError, pickle.UnpicklingError):
            try:
                self.flush()  # empties the index, which `save_overload` reads
            except OSError:
                self.disable()
            return None

    def save_overload(self, sig: Signature, data: CompileResult) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def enable_disk_cache[Compiled: CFunc | Dispatcher](compiled: Compiled, dependency_digest: str = "") -> Compiled:
    """Caches the machine code of `compiled` on disk, if a directory is writable, and returns `compiled`.

    Args:
        compiled: A numba function that has not been compiled yet.
        dependency_digest: A digest of the code and constants that it uses from other files. numba checks only the
            function's own file.
    """
    function = inspect.unwrap(compiled)
    # An entry's file name contains the qualified name, so entries with different digests share no file.
    function.__qualname__ += f"_{hash_json([dependency_digest, _compute_compiler_digest()])}"
    with contextlib.suppress(RuntimeError):  # no location is writable
        compiled._cache = _FunctionCache(function)  # type: ignore[union-attr]
    return compiled
