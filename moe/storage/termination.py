"""Lets cleanup code run before SIGTERM ends the process."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNAL_EXIT_CODE_BASE = 128


@contextlib.contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Raises `SystemExit` in the block on SIGTERM, so that its `finally` clauses run, and then ends the process.

    This has no effect if the program has its own handler, or outside the main thread, which alone can set one.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminating = False

    def raise_system_exit(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_terminating
        if not is_terminating:  # a repeated signal must not interrupt the cleanup
            is_terminating = True
            raise SystemExit(_SIGNAL_EXIT_CODE_BASE + signal_number)

    signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_terminating:
            signal.raise_signal(signal.SIGTERM)
