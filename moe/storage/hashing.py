"""Digests of JSON values and files."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from moe.storage.atomic import write_text_atomically
from moe.storage.parallel import map_in_threads
from moe.storage.paths import get_cache_directory

# A file system may give two writes within this interval the same timestamp.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
_CHUNK_BYTES = 1 << 20
_CHUNKS_PER_RANGE = 32  # that one thread reads at a time


class FileState(NamedTuple):
    """The content of a file at one time.

    Attributes:
        digest: A digest of every byte.
        size_bytes: The size of the file.
        modified_ns: The modification time.
        version: A hash of the path and the inode's metadata. It includes the change time, which every write updates
            and which, unlike the modification time, a program cannot set.
    """

    digest: str
    size_bytes: int
    modified_ns: int
    version: str


def hash_json(value: object) -> str:
    """Returns 16 hexadecimal digits that identify the JSON-serializable `value`, in any process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Returns the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_range_checksums(file_range: tuple[Path, int]) -> bytes:
    """Returns the CRC-32 of each chunk in `_CHUNKS_PER_RANGE` chunks of a file, given as its path and an offset."""
    path, offset = file_range
    with path.open("rb") as file:
        file.seek(offset)
        chunks = itertools.islice(iter(functools.partial(file.read, _CHUNK_BYTES), b""), _CHUNKS_PER_RANGE)
        return b"".join(zlib.crc32(chunk).to_bytes(4) for chunk in chunks)


def _hash_chunk_checksums(
    files: Sequence[tuple[Path, int]], thread_count: int, on_progress: Callable[[int], None] | None
) -> list[str]:
    """Returns the SHA-256 of the chunks' CRC-32s for each path and size. It is faster than `hash_file`."""
    range_bytes = _CHUNKS_PER_RANGE * _CHUNK_BYTES
    ranges = [(path, offset) for path, size in files for offset in range(0, size, range_bytes)]
    digests = []
    completed_bytes = 0
    with contextlib.closing(map_in_threads(_compute_range_checksums, ranges, thread_count)) as range_checksums:
        for _, size in files:
            digest = hashlib.sha256()
            for offset in range(0, size, range_bytes):
                digest.update(next(range_checksums))
                completed_bytes += min(range_bytes, size - offset)
                if on_progress is not None:
                    on_progress(completed_bytes)
            digests.append(digest.hexdigest())
    return digests


def _read_cached_digests(cache_name: str) -> dict[str, str]:
    try:
        return msgspec.json.decode((get_cache_directory("fingerprints") / cache_name).read_bytes(), type=dict[str, str])
    except (OSError, UnicodeError, msgspec.DecodeError):
        return {}


def read_file_states(
    paths: Sequence[Path], thread_count: int = 1, on_progress: Callable[[int], None] | None = None
) -> list[FileState]:
    """Returns the state of each of `paths`. A file is read only if it has changed since its digest was cached.

    Args:
        paths: The files. They share one cache entry.
        thread_count: The number of threads that read the files.
        on_progress: Takes the number of bytes that have been read.
    """
    names = [os.path.abspath(path) for path in paths]
    cache_name = hash_json(names)
    cached_digests = _read_cached_digests(cache_name)
    digests = dict(cached_digests)
    start_time_ns = time.time_ns()
    statuses = [path.stat() for path in paths]
    versions = [
        hash_json([name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        for name, status in zip(names, statuses, strict=True)
    ]
    changed_files = {
        version: (path, status.st_size)
        for path, status, version in zip(paths, statuses, versions, strict=True)
        if version not in digests
    }
    if changed_files:
        new_digests = _hash_chunk_checksums(list(changed_files.values()), thread_count, on_progress)
        digests.update(zip(changed_files, new_digests, strict=True))
    states = []
    cacheable_digests = {}
    for status, version in zip(statuses, versions, strict=True):
        states.append(FileState(digests[version], status.st_size, status.st_mtime_ns, version))
        if start_time_ns - status.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS:
            cacheable_digests[version] = digests[version]
    if cacheable_digests != cached_digests:
        with contextlib.suppress(OSError):  # loading a model does not require a writable cache
            write_text_atomically(get_cache_directory("fingerprints") / cache_name, json.dumps(cacheable_digests))
    return states


def fingerprint_large_file(path: Path) -> str:
    """Returns a digest of every byte of the file, which is read only if it has changed since the digest was cached."""
    return read_file_states([path])[0].digest
