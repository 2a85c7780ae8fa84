"""A status line that a background thread refreshes while the main thread compiles or trains."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import Progress, ProgressColumn, Task
from rich.table import Column
from rich.text import Text

from moe.data.progress import active_display

_REFRESHES_PER_SECOND = 2  # on a terminal
_LOG_INTERVAL_SECONDS = 10.0  # in a file, a pipe or a notebook

type ProgressCallback = Callable[[str, float | None], None]  # takes a task's name and its completed fraction, if known


def _format_duration(seconds: float) -> str:
    """Returns `seconds` as MM:SS, or as H:MM:SS if it is at least one hour."""
    return str(timedelta(seconds=int(seconds))).removeprefix("0:")


class _StatusColumn(ProgressColumn):
    """A column that renders a task as `[elapsed, about remaining left] description`, without parsing markup."""

    def render(self, task: Task) -> Text:
        times = _format_duration(task.elapsed or 0)
        status, estimated_end_time = task.fields["subtask"] or (task.description, task.fields["estimated_end_time"])
        if estimated_end_time is not None:
            seconds_left = max(1, round(estimated_end_time - task.get_time()))
            times += f", about {_format_duration(seconds_left)} left"
        return Text(f"[{times}] {status}")


class StatusLine:
    """A context manager that shows the elapsed time, the remaining time and a status on standard error.

    A terminal gets one live line, which is erased on exit. Any other output gets a new line every 10 seconds. That
    includes notebooks, where a live line would require ipywidgets. With `quiet`, nothing is written.
    Data that is loaded inside the context reports its progress here.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False, soft_wrap=True)
        # A live display redirects standard output to its console, and a quiet console would discard it.
        self._is_live = self._console.is_terminal and not quiet
        self._column = _StatusColumn(Column(no_wrap=True))
        self._progress = Progress(
            self._column, console=self._console, refresh_per_second=_REFRESHES_PER_SECOND, transient=True
        )
        self._task_id = self._progress.add_task("starting", total=None, estimated_end_time=None, subtask=None)
        self._stop_event = threading.Event()
        self._log_thread = threading.Thread(target=self._log_status_periodically, daemon=True)

    def __enter__(self) -> Self:
        self._context_token = active_display.set(self)
        if self._is_live:
            self._progress.start()
        else:
            self._log_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        active_display.reset(self._context_token)
        if self._is_live:
            self._progress.live.stop()  # `Progress.stop` would also print a blank line on a dumb terminal
        else:
            self._stop_event.set()
            self._log_thread.join()

    def update(self, status: str, seconds_left: float | None = None, *, announce: bool = False) -> None:
        """Replaces the status and the estimate of the remaining time.

        Args:
            status: A description of the current work.
            seconds_left: The estimated remaining time, which counts down until the next update. None hides it.
            announce: Whether to write the line immediately instead of at the next refresh.
        """
        self._progress.update(
            self._task_id, description=status, estimated_end_time=self._get_end_time(seconds_left), refresh=announce
        )
        if announce and not self._is_live:
            self._log_status()

    def show_subtask(self, status: str | None, seconds_left: float | None = None) -> None:
        """Shows `status` and `seconds_left` instead of those of `update`, or restores those if `status` is None."""
        subtask = None if status is None else (status, self._get_end_time(seconds_left))
        self._progress.update(self._task_id, subtask=subtask)

    def _get_end_time(self, seconds_left: float | None) -> float | None:
        return None if seconds_left is None else self._progress.get_time() + seconds_left

    def log_message(self, message: str) -> None:
        """Prints `message` as a permanent line, without parsing markup."""
        self._console.print(Text(message))

    def _log_status(self) -> None:
        (task,) = self._progress.tasks
        self._console.print(self._column.render(task))

    def _log_status_periodically(self) -> None:
        while not self._stop_event.wait(_LOG_INTERVAL_SECONDS):
            self._log_status()


def ignore_progress(task_name: str, completed_fraction: float | None) -> None:
    """Discards `task_name` and `completed_fraction`. It is the default `ProgressCallback`."""


@contextlib.contextmanager
def show_progress(quiet: bool) -> Iterator[ProgressCallback]:
    """Yields a callback that shows the progress of consecutive tasks on a `StatusLine`, unless `quiet`.

    The speed of each task is measured from its first nonzero fraction, which excludes the compilation before it.
    """
    estimator = Progress(disable=True, speed_estimate_period=math.inf)  # only estimates times; it is never displayed
    task_id = estimator.add_task("", total=1)
    (task,) = estimator.tasks

    def report_progress(task_name: str, completed_fraction: float | None) -> None:
        fraction = completed_fraction or 0.0
        if task_name != task.description or fraction < task.completed:
            estimator.reset(task_id, description=task_name)
        estimator.update(task_id, completed=fraction)
        status = f"{task_name}, {fraction:.0%}" if fraction else task_name
        status_line.update(status, task.time_remaining)

    with StatusLine(quiet=quiet) as status_line:
        yield report_progress
