"""The entry point of an engine's subprocess, which exits when the API server closes the socket.

Usage: `python -m moe.serving.worker SOCKET_FD ENGINE_CONFIG_JSON EXPECTED_FINGERPRINT`
"""

import contextlib
import gc
import selectors
import signal
import socket
import sys
import time

import msgspec

from moe.checkpointing.loading import ModelSource, find_model_source, load_weights_on_devices
from moe.config.code_identity import fingerprint_code
from moe.config.user_files import load_plugin_classes
from moe.errors import InputError
from moe.inference.config import EngineConfig
from moe.inference.engine import Engine
from moe.inference.messages import EngineCoreRequest, EngineInfo
from moe.serving import ipc
from moe.storage.hashing import hash_json

_READ_CHUNK_BYTES = 1 << 18


class _EngineConnection:
    """The engine's end of the socket pair."""

    def __init__(self, worker_socket: socket.socket) -> None:
        worker_socket.setblocking(True)
        self._socket = worker_socket
        self._decoder = ipc.create_command_decoder()
        self._last_send_time = 0.0
        self._selector = selectors.DefaultSelector()
        self._selector.register(worker_socket, selectors.EVENT_READ)

    def send_report(self, report: ipc.Report) -> None:
        self._socket.sendall(ipc.encode_message(report))
        self._last_send_time = time.monotonic()

    def send_heartbeat(self) -> None:
        """Sends a heartbeat, unless a report was sent within the heartbeat interval."""
        if time.monotonic() >= self._last_send_time + ipc.HEARTBEAT_INTERVAL_SECONDS:
            self.send_report(ipc.Heartbeat())

    def receive_commands(self, timeout_seconds: float) -> list[ipc.Command]:
        """Waits up to `timeout_seconds` for commands. Raises `ConnectionResetError` if the socket has closed."""
        if not self._selector.select(timeout_seconds):
            return []
        chunk = self._socket.recv(_READ_CHUNK_BYTES)
        if not chunk:
            raise ConnectionResetError
        return self._decoder.decode_chunk(chunk)


def resolve_model(config: EngineConfig, expected_fingerprint: str) -> tuple[ModelSource, str]:
    """Returns the source of `config.model`, and a fingerprint of its weights, tokenizer and plugins.

    Args:
        config: The configuration of the engine.
        expected_fingerprint: The fingerprint that the engine had before a restart, or "" at the first start.

    Raises:
        InputError: If the fingerprint has changed, because one model name would then refer to two models.
    """
    plugin_classes = load_plugin_classes(config.plugin_file) if config.plugin_file else ()
    source = find_model_source(config.model, plugin_classes)
    layer_config = source.config.model.moe
    code_fingerprint = fingerprint_code((layer_config.router, layer_config.balance))
    fingerprint = hash_json([source.fingerprint, source.tokenizer.to_json(), code_fingerprint])
    if expected_fingerprint and fingerprint != expected_fingerprint:
        raise InputError(f"{config.model} has changed since the server started; restore it, or restart the server")
    return source, fingerprint


def _start_engine(
    connection: _EngineConnection, config: EngineConfig, expected_fingerprint: str
) -> tuple[Engine, EngineInfo]:
    """Loads the model of `config`, checked against `expected_fingerprint`, and warms up an engine for it."""
    source, fingerprint = resolve_model(config, expected_fingerprint)
    model, _ = load_weights_on_devices(source, config.dtype, config.pool_bytes)
    engine = Engine(model, config, connection.send_heartbeat)
    del model  # the warm-up replaces the expert weights, and this reference would keep the old ones in memory
    return engine, msgspec.structs.replace(engine.warm_up(), fingerprint=fingerprint)


def _run_engine_loop(connection: _EngineConnection, engine: Engine) -> None:
    """Alternates between applying commands and running steps of `engine`, until `connection` closes."""
    scheduler = engine.scheduler
    while True:
        timeout_seconds = 0 if scheduler.has_unfinished_requests() else ipc.HEARTBEAT_INTERVAL_SECONDS
        for command in connection.receive_commands(timeout_seconds):
            if isinstance(command, EngineCoreRequest):
                scheduler.add_request(command)
            else:
                scheduler.remove_request(command.request_id)
        if scheduler.has_unfinished_requests():
            connection.send_report(engine.run_step())
        else:
            connection.send_heartbeat()


def _run_worker(connection: _EngineConnection, config: EngineConfig, expected_fingerprint: str) -> None:
    try:
        engine, info = _start_engine(connection, config, expected_fingerprint)
    except (InputError, OSError) as error:
        connection.send_report(ipc.StartupFailure(str(error)))
        return
    gc.collect()
    gc.freeze()  # a full garbage collection over JAX's objects would pause every request
    connection.send_report(info)
    _run_engine_loop(connection, engine)


def main() -> None:
    # A service manager sends SIGTERM to all processes, and the API server needs the engine while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    socket_fd, config_json, expected_fingerprint = sys.argv[1:]
    config = msgspec.json.decode(config_json, type=EngineConfig)
    with contextlib.suppress(ConnectionError), socket.socket(fileno=int(socket_fd)) as worker_socket:
        _run_worker(_EngineConnection(worker_socket), config, expected_fingerprint)


if __name__ == "__main__":
    main()
