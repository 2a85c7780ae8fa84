"""Adds processes to work that the GIL limits to one core, such as parsing JSON or rendering chat templates."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable

_PROBE_SECONDS = 3.0  # shorter work would end before a worker has started
_GIL_BOUND_CORES = 1.5


class WorkerProcesses(contextlib.ExitStack):
    """A context manager whose `worker_count` processes each call the picklable `function`, and end with the block.

    A worker's failure is ignored, so the caller must complete the same work itself.
    """

    def __init__(self, function: Callable[[], object], worker_count: int) -> None:
        super().__init__()
        self._function = function
        self._unstarted_count = worker_count
        self._start_time = time.perf_counter()
        self._start_cpu_time = time.process_time()

    def start_if_gil_bound(self) -> None:
        """Starts the workers if this process has used about one core for `_PROBE_SECONDS`."""
        seconds = time.perf_counter() - self._start_time
        cpu_seconds = time.process_time() - self._start_cpu_time
        if self._unstarted_count and seconds >= _PROBE_SECONDS and cpu_seconds < _GIL_BOUND_CORES * seconds:
            payload = pickle.dumps(self._function)
            processes = [self._start_process() for _ in range(self._unstarted_count)]
            self._unstarted_count = 0
            for process in processes:
                assert process.stdin is not None
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(payload)

    def _start_process(self) -> subprocess.Popen[bytes]:
        # `multiprocessing` would run the user's script again in each worker.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def _run_worker() -> None:
    """Calls the function that is pickled on standard input, until that pipe closes, as when the parent is killed."""
    function = pickle.load(sys.stdin.buffer)

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    function()


if __name__ == "__main__":
    _run_worker()
