"""Ctrl-C ends a sweep even if the operating system delivers the signal to a worker thread."""

import signal
import subprocess
import sys
import threading
import time

import pytest

import moe
from tests.helpers import TINY_SETTINGS

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signal.pthread_kill")

# Like a compilation, the worker never returns to Python, and the main thread waits for it.
BLOCKED_SWEEP = """
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import moe.sweeps.runner
from moe.cli.main import main

def block_forever():
    time.sleep(0.5)  # the main thread must already be waiting
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    threading.Event().wait()

def run_sweep(*arguments, **options):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(block_forever).result()

signal.signal(signal.SIGINT, signal.default_int_handler)
moe.sweeps.runner.run_sweep = run_sweep
raise SystemExit(main(["run", "--config", "train"]))
"""


def test_run_command_exits_while_worker_is_blocked():
    process = subprocess.run([sys.executable, "-c", BLOCKED_SWEEP], capture_output=True, text=True, timeout=120)
    assert process.returncode == 130
    assert "interrupted; the same command resumes the run" in process.stderr


@pytest.mark.slow
def test_sigint_in_worker_thread_cancels_training(tmp_path, monkeypatch):
    was_not_cancelled = threading.Event()

    def train_until_cancelled(trainer, seed, learning_rate, checkpoint_directory, event_directory, on_step, *_):
        time.sleep(0.5)  # the main thread must already be waiting
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        for _ in range(100):
            time.sleep(0.1)
            on_step(1, 0.0)
        was_not_cancelled.set()

    monkeypatch.setattr("moe.training.trainer.Trainer.run_training", train_until_cancelled)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            moe.run_sweep("train", tmp_path, overrides=TINY_SETTINGS, quiet=True)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert not was_not_cancelled.is_set()
