"""The lifecycle of an engine's subprocess, as the API server manages it: start, messaging, stop and restart."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
from typing import Protocol

import msgspec

from moe.errors import InputError
from moe.inference.config import EngineConfig
from moe.inference.messages import EngineCoreOutputs, EngineInfo
from moe.serving import ipc
from moe.tokenization.serialization import deserialize_tokenizer
from moe.tokenization.tokenizer import Tokenizer

_logger = logging.getLogger("moe.serving")

_WORKER_MODULE = "moe.serving.worker"  # not imported here, because it imports JAX
_READ_CHUNK_BYTES = 1 << 20
_STARTUP_TIMEOUT_FACTOR = 5  # the startup timeout, as a multiple of the previous startup's duration
_MIN_STARTUP_TIMEOUT_SECONDS = 60.0
_INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 30.0
_ENGINE_EXIT_REASON = "the engine process exited"


class EngineEventHandler(Protocol):
    """The receiver of an `EngineProcess`'s events."""

    def record_heartbeat(self) -> None:
        """Records a heartbeat. Any data from the engine counts as one."""

    def process_outputs(self, outputs: EngineCoreOutputs) -> None:
        """Handles the `outputs` of one engine step."""

    def record_restart(self) -> None:
        """Records that the engine exited or hung, and will be restarted."""

    def abort_all_requests(self, reason: str) -> None:
        """Fails all unfinished requests with `reason`, because the engine is stopping."""


def _build_worker_environment() -> dict[str, str]:
    environment = dict(os.environ)
    for name in ("MOE_API_KEY", "MOE_METRICS_KEY"):  # only the API server needs them
        environment.pop(name, None)
    environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # two engines may share a GPU
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return environment


def _preload_tokenizer(tokenizer: Tokenizer) -> None:
    """Triggers the parsing that `tokenizer` defers until its first use, so that no request waits for it."""
    if tokenizer.eos_token_ids and tokenizer.special_token_ids:
        tokenizer.decode([])


class EngineProcess:
    """An engine's subprocess, which is replaced whenever it exits.

    Attributes:
        is_up: Whether the engine is ready for requests.
        info: The `EngineInfo` of the latest start. `start_worker` sets it, and `stop_worker` does not clear it.
        tokenizer: The model's tokenizer. The first `start_worker` sets it.
    """

    info: EngineInfo
    tokenizer: Tokenizer

    def __init__(self, config: EngineConfig, event_handler: EngineEventHandler) -> None:
        self.is_up = False
        self._config = config
        self._event_handler = event_handler
        self._subprocess: asyncio.subprocess.Process | None = None
        self._has_started = False
        self._startup_seconds = 0.0

    @property
    def pid(self) -> int | None:
        """The id of the subprocess, or None if it is not running."""
        if self._subprocess and self._subprocess.returncode is None:
            return self._subprocess.pid
        return None

    def send_command(self, command: ipc.Command) -> None:
        """Sends `command` to the engine, or discards it if the connection is closed."""
        if not self._writer.is_closing():
            self._writer.write(ipc.encode_message(command))

    async def _receive_reports(self) -> list[ipc.Report] | None:
        """Reads one chunk from the socket, and returns the decoded reports, or None if the connection has closed."""
        try:
            chunk = await self._reader.read(_READ_CHUNK_BYTES)
        except ConnectionError:
            return None
        if not chunk:
            return None
        self._event_handler.record_heartbeat()
        return self._decoder.decode_chunk(chunk)

    async def _spawn_subprocess(self) -> asyncio.subprocess.Process:
        """Starts the worker module with one end of a new socket pair, and connects to the other end."""
        server_socket, worker_socket = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=server_socket)
        self._decoder = ipc.create_report_decoder()
        expected_fingerprint = self.info.fingerprint if self._has_started else ""
        with worker_socket:
            return await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",
                "-m",
                _WORKER_MODULE,
                str(worker_socket.fileno()),
                msgspec.json.encode(self._config),
                expected_fingerprint,
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[worker_socket.fileno()],
                env=_build_worker_environment(),
                start_new_session=True,  # so that Ctrl-C reaches only the API server
            )

    async def _wait_for_engine_info(self, subprocess: asyncio.subprocess.Process) -> EngineInfo:
        while not (reports := await self._receive_reports()):
            if reports is None:
                exit_status = await subprocess.wait()
                raise InputError(f"the engine of {self._config.model} exited during startup with status {exit_status}")
        first_report = reports[0]
        if isinstance(first_report, ipc.StartupFailure):
            raise InputError(first_report.reason)
        if not isinstance(first_report, EngineInfo):
            raise InputError(f"the engine sent {type(first_report).__name__} before it was ready")
        return first_report

    async def start_worker(self) -> None:
        """Starts the subprocess, and waits until the engine has loaded the model and compiled all shapes.

        Raises:
            InputError: If the engine reports a startup failure, or exits.
        """
        start_time = time.monotonic()
        self._subprocess = await self._spawn_subprocess()
        info = await self._wait_for_engine_info(self._subprocess)
        if not self._has_started:
            tokenizer = deserialize_tokenizer(info.serialized_tokenizer)
            await asyncio.to_thread(_preload_tokenizer, tokenizer)
            self.tokenizer = tokenizer
        self.info = info
        self.is_up = True
        self._has_started = True
        self._startup_seconds = time.monotonic() - start_time

    def kill_worker(self) -> None:
        """Sends SIGKILL to the subprocess. If `supervise_worker` is running, it restarts the engine."""
        if self._subprocess:
            with contextlib.suppress(ProcessLookupError):
                self._subprocess.kill()

    async def stop_worker(self, reason: str) -> None:
        """Fails all unfinished requests with `reason`, kills the subprocess, and waits for it to exit."""
        self.is_up = False
        self._event_handler.abort_all_requests(reason)
        if self._subprocess:
            self.kill_worker()
            self._writer.close()
            await self._subprocess.wait()

    async def _restart_worker(self) -> None:
        """Starts the engine, and retries with exponential backoff until it is ready for requests."""
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        timeout_seconds = max(_MIN_STARTUP_TIMEOUT_SECONDS, _STARTUP_TIMEOUT_FACTOR * self._startup_seconds)
        while not self.is_up:
            try:
                await asyncio.wait_for(self.start_worker(), timeout_seconds)
            except (InputError, OSError) as error:
                cause = str(error)
                if isinstance(error, TimeoutError):
                    cause = f"startup timed out after {timeout_seconds:.0f} s"
                    timeout_seconds *= 2
                _logger.warning("The engine did not start: %s. Retrying in %.0f s.", cause, backoff_seconds)
                await self.stop_worker(_ENGINE_EXIT_REASON)
                await asyncio.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    async def supervise_worker(self) -> None:
        """Forwards the started engine's outputs, and restarts it whenever it exits. Runs until it is canceled."""
        while True:
            while (reports := await self._receive_reports()) is not None:
                for report in reports:
                    if isinstance(report, EngineCoreOutputs):
                        self._event_handler.process_outputs(report)
            _logger.warning("The engine of %s exited or hung; restarting it.", self._config.model)
            self._event_handler.record_restart()
            await self.stop_worker(_ENGINE_EXIT_REASON)
            await self._restart_worker()
