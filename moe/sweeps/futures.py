"""Waits for worker threads in a way that Ctrl-C can interrupt."""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

_POLL_SECONDS = 0.1


def iter_completed[Result](futures: Iterable[Future[Result]]) -> Iterator[Future[Result]]:
    """Yields each of `futures` when it completes.

    The operating system may deliver SIGINT to any thread, and Python handles it only when the main thread next runs.
    `concurrent.futures.as_completed` would block that thread until a future completes.
    """
    pending = set(futures)
    while pending:
        completed, pending = wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
        yield from completed
