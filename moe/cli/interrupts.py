"""Bounds the time that a command takes to exit after Ctrl-C."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

_GRACE_SECONDS = 1.0


@contextlib.contextmanager
def exit_soon_after_interrupt(exit_code: int, message: str) -> Iterator[None]:
    """Prints `message` and ends the process if the block is still running `_GRACE_SECONDS` after SIGINT.

    Python cannot interrupt a compilation or a compiled call, which may take minutes. No cleanup runs, so the block's
    writes must be atomic.
    """
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set a wakeup descriptor
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    has_finished = threading.Event()

    def watch_signals() -> None:
        while signal_numbers := receiver.recv(64):
            if signal.SIGINT in signal_numbers and not has_finished.wait(_GRACE_SECONDS):
                print(f"\n{message}", file=sys.stderr, flush=True)
                os._exit(exit_code)

    watcher = threading.Thread(target=watch_signals, daemon=True)
    watcher.start()
    previous_descriptor = signal.set_wakeup_fd(sender.fileno())  # written by whichever thread receives a signal
    try:
        yield
    finally:
        has_finished.set()
        signal.set_wakeup_fd(previous_descriptor)
        sender.close()
        watcher.join()
        receiver.close()
