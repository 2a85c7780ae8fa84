"""Reports the progress of loading data to the status line of the running command, which no caller has to pass."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from moe.distributed.multihost import is_primary_process

_MIN_ESTIMATE_SECONDS = 1.0


class ProgressDisplay(Protocol):
    """A status line."""

    def show_subtask(self, status: str | None, seconds_left: float | None = None) -> None:
        """Shows `status` instead of the command's own status, or restores that if `status` is None."""

    def log_message(self, message: str) -> None:
        """Prints `message` as a permanent line."""


active_display: contextvars.ContextVar[ProgressDisplay | None] = contextvars.ContextVar("display", default=None)


def log_note(message: str) -> None:
    """Prints `message` above the active status line, or else on the primary process's standard error."""
    display = active_display.get()
    if display is not None:
        display.log_message(message)
    elif is_primary_process():
        print(message, file=sys.stderr)


@contextlib.contextmanager
def track_progress(description: str, total: int = 0, pending: int | None = None) -> Iterator[Callable[[int], None]]:
    """Shows `description` on the active status line, if there is one.

    Args:
        description: The work that the block does.
        total: The amount of work, in any unit.
        pending: The part of `total` that is left, if an earlier run did the rest.

    Yields:
        A callback that takes the amount of work that the block has completed.
    """
    display = active_display.get()
    start_time = time.monotonic()
    initial = 0 if pending is None else total - pending

    def report_progress(completed: int) -> None:
        if display is None:
            return
        elapsed_seconds = time.monotonic() - start_time
        seconds_left = None
        if completed and elapsed_seconds >= _MIN_ESTIMATE_SECONDS:
            seconds_left = elapsed_seconds * (total - initial - completed) / completed
        status = f"{description}, {(initial + completed) / total:.0%}" if total else description
        display.show_subtask(status, seconds_left)

    report_progress(0)
    try:
        yield report_progress
    finally:
        if display is not None:
            display.show_subtask(None)
