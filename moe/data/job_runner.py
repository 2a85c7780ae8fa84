"""Runs jobs on all cores, and on all hosts that share the cache directory, and resumes them after a kill.

A job reads files in one thread, and submits tasks that other threads run. Each task's result is stored atomically as
a part, and is never computed again. Processes claim jobs and parts with file locks, so they need no collective.
"""

import contextlib
import functools
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple, Protocol

import filelock
import msgspec

from moe.data.progress import track_progress
from moe.data.worker_processes import WorkerProcesses
from moe.distributed.host_resources import get_cpu_count
from moe.storage.atomic import write_bytes_atomically

_MAX_THREADS = 8  # more would wait for the GIL. The tokenizer's own threads use the other cores.
_PROGRESS_INTERVAL_SECONDS = 0.2
_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600
_GUARD_NAME = "guard.lock"


class Job(Protocol):
    """Work whose parts and summary are determined by its `key`."""

    @property
    def key(self) -> str: ...

    @property
    def size_bytes(self) -> int:
        """The size of the job's files."""

    def submit_tasks(self, context: "JobContext") -> bytes:
        """Calls `context.submit_task` for each part in order, and returns the job's summary."""


class JobOutput(NamedTuple):
    """The result of a job."""

    summary: bytes
    part_paths: list[Path]


@functools.cache
def get_thread_count() -> int:
    """Returns the number of threads that compute parts."""
    return min(get_cpu_count(), _MAX_THREADS)


@contextlib.contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    """Yields whether the lock file `path` was free, in which case the block holds it."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, timeout=0))
        except filelock.Timeout:
            is_acquired = False
        else:
            is_acquired = True
        yield is_acquired


def _get_part_path(directory: Path, job: Job, part_index: int) -> Path:
    return directory / f"{job.key}-{part_index}.part"


def _read_output(directory: Path, job: Job) -> JobOutput | None:
    """Returns the stored output of `job`, or None if it is incomplete."""
    try:
        content = (directory / f"{job.key}.summary").read_bytes()
    except FileNotFoundError:
        return None
    summary, part_count = msgspec.msgpack.decode(content, type=tuple[bytes, int])
    part_paths = [_get_part_path(directory, job, part_index) for part_index in range(part_count)]
    return JobOutput(summary, part_paths) if all(path.exists() for path in part_paths) else None


class _TaskPool:
    """The threads that compute missing files, with a bounded queue.

    Attributes:
        is_cancelled: Whether the jobs and tasks must stop.
        contended_locks: The lock files of the tasks that were skipped, because another process was running them.
    """

    def __init__(self, executor: ThreadPoolExecutor, max_pending_tasks: int) -> None:
        self._executor = executor
        self._semaphore = threading.Semaphore(max_pending_tasks)
        self.is_cancelled = False
        self.contended_locks: list[Path] = []

    def submit_task(self, path: Path, task: Callable[[], bytes]) -> Future[None]:
        """Writes the result of `task` to `path` in another thread. Blocks while the queue is full."""
        self._semaphore.acquire()
        future = self._executor.submit(self.write_missing_file, path, task)
        future.add_done_callback(lambda _: self._semaphore.release())
        return future

    def write_missing_file(self, path: Path, task: Callable[[], bytes]) -> None:
        """Writes the result of `task` to `path`, unless the file exists or another process is writing it."""
        lock_path = path.with_name(f"{path.name}.lock")
        with _try_lock(lock_path) as is_acquired:
            if not is_acquired:
                self.contended_locks.append(lock_path)
            elif not self.is_cancelled and not path.exists():
                write_bytes_atomically(path, task())


class JobContext:
    """One attempt at a job.

    Attributes:
        completed_bytes: An estimate of how much of the job's `size_bytes` is read.
    """

    def __init__(self, job: Job, directory: Path, pool: _TaskPool) -> None:
        self._job = job
        self._directory = directory
        self._pool = pool
        self._part_count = 0
        self._futures: list[Future[None]] = []
        self.completed_bytes = 0

    def check_cancelled(self) -> None:
        """Raises `CancelledError` after Ctrl-C or another job's error. Any thread may call it."""
        if self._pool.is_cancelled:
            raise CancelledError

    def add_progress(self, byte_count: int) -> None:
        """Records that about `byte_count` more bytes of the files were read, and calls `check_cancelled`."""
        self.check_cancelled()
        self.completed_bytes = min(self.completed_bytes + byte_count, self._job.size_bytes)

    def submit_task(self, task: Callable[[], bytes]) -> None:
        """Stores the result of `task` as the job's next part, unless that part exists."""
        while self._futures and self._futures[0].done():
            self._futures.pop(0).result()
        path = _get_part_path(self._directory, self._job, self._part_count)
        self._part_count += 1
        if not path.exists():
            self._futures.append(self._pool.submit_task(path, task))

    def run_job(self, *, is_exclusive: bool) -> None:
        """Runs the job unless it is complete. If `is_exclusive`, also skips it if another process has claimed it."""
        with _try_lock(self._directory / f"{self._job.key}.lock") as is_acquired:
            if is_exclusive and not is_acquired:
                return
            if _read_output(self._directory, self._job) is None:
                summary = self._job.submit_tasks(self)
                for future in self._futures:
                    future.result()
                content = msgspec.msgpack.encode((summary, self._part_count))
                self._pool.write_missing_file(self._directory / f"{self._job.key}.summary", lambda: content)
        self.completed_bytes = self._job.size_bytes


def _run_round(
    directory: Path,
    jobs: Sequence[Job],
    report_bytes: Callable[[int], None],
    on_poll: Callable[[], None],
    is_exclusive: bool,
) -> None:
    """Makes one attempt at each of `jobs`, and then waits for the parts that other processes were computing."""
    thread_count = get_thread_count()
    with ThreadPoolExecutor(thread_count) as task_executor, ThreadPoolExecutor(thread_count) as job_executor:
        pool = _TaskPool(task_executor, thread_count + 1)
        contexts = [JobContext(job, directory, pool) for job in jobs]
        try:
            futures = [job_executor.submit(context.run_job, is_exclusive=is_exclusive) for context in contexts]
            for future in futures:  # in order, so that the error of the first invalid file is raised
                while not future.done():
                    wait([future], _PROGRESS_INTERVAL_SECONDS)
                    report_bytes(sum(context.completed_bytes for context in contexts))
                    on_poll()
                future.result()
        finally:
            pool.is_cancelled = True
            job_executor.shutdown(cancel_futures=True)
    for lock_path in pool.contended_locks:
        with filelock.FileLock(lock_path):
            pass


def _complete_jobs(
    directory: Path, jobs: Sequence[Job], description: str, on_poll: Callable[[], None] = lambda: None
) -> dict[str, JobOutput]:
    """Runs rounds until all `jobs` have an output, and calls `on_poll` whenever it reports progress.

    The first round runs the jobs that no other process has claimed. Later rounds join the unfinished ones, so that
    processes share the parts of one large file, and complete the work of a process that was killed.
    """
    outputs: dict[str, JobOutput] = {}
    total_bytes = sum(job.size_bytes for job in jobs)
    is_first_round = True
    while True:
        for job in jobs:
            output = outputs.get(job.key) or _read_output(directory, job)
            if output is not None:
                outputs[job.key] = output
        pending_jobs = [job for job in jobs if job.key not in outputs]
        if not pending_jobs:
            return outputs
        with track_progress(description, total_bytes, sum(job.size_bytes for job in pending_jobs)) as report_bytes:
            _run_round(directory, pending_jobs, report_bytes, on_poll, is_exclusive=is_first_round)
        is_first_round = False


def run_jobs(directory: Path, jobs: Sequence[Job], description: str, *, may_be_gil_bound: bool) -> dict[str, JobOutput]:
    """Completes the picklable `jobs` in the work directory `directory`, and returns their outputs by key.

    If `may_be_gil_bound`, worker processes join when this one uses only one core. Each has its own tokenizer in memory.
    """
    complete_jobs = functools.partial(_complete_jobs, directory, jobs, description)
    with WorkerProcesses(complete_jobs, get_thread_count() - 1 if may_be_gil_bound else 0) as workers:
        return complete_jobs(workers.start_if_gil_bound)


def _remove_if_unused(directory: Path) -> None:
    for lease_path in directory.glob("*.lease"):
        with _try_lock(lease_path) as is_acquired:
            if not is_acquired:
                return
    shutil.rmtree(directory, ignore_errors=True)


def remove_work_directory(directory: Path) -> None:
    """Removes `directory`, unless a process is using it."""
    if directory.exists():
        with filelock.FileLock(directory.with_name(_GUARD_NAME)):
            _remove_if_unused(directory)


@contextlib.contextmanager
def use_work_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and prevents its removal during the block. Removes its siblings that were abandoned."""
    with contextlib.ExitStack() as stack:
        with filelock.FileLock(directory.with_name(_GUARD_NAME)):
            directory.mkdir(exist_ok=True)
            stack.enter_context(filelock.FileLock(directory / f"{uuid.uuid4().hex}.lease"))
            for sibling in directory.parent.glob("*/"):
                if time.time() - sibling.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    _remove_if_unused(sibling)
        yield
