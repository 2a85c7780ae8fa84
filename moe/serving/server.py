"""The lifecycle of the API server's process: listening, starting the engines, and graceful shutdown."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal

import uvloop
from aiohttp import web
from yarl import URL

from moe.errors import InputError
from moe.serving.access import AccessPolicy
from moe.serving.api_server import APIServer
from moe.serving.config import ServerConfig
from moe.serving.engine_manager import EngineManager

_logger = logging.getLogger("moe.serving")

_LISTEN_BACKLOG = 2048
_OPEN_FILE_LIMIT = 10_240
_KEEPALIVE_TIMEOUT_SECONDS = 75  # for a connection without a complete request
_SHUTDOWN_TIMEOUT_SECONDS = 2
_DRAIN_POLL_INTERVAL_SECONDS = 0.02


async def _start_listening(app: web.Application, host: str, port: int) -> web.AppRunner:
    """Serves `app` on `host` and `port`, and returns its runner. Raises `InputError` if the address is unavailable."""
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=logging.Logger("moe.serving.http", logging.CRITICAL),  # aiohttp would log a malformed request's text
        handler_cancellation=True,
        auto_decompress=False,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=_LISTEN_BACKLOG).start()
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return runner


def _log_engine_limits(manager: EngineManager) -> None:
    for engine in manager.engines.values():
        _logger.info(
            "%s: %d concurrent sequences, each of up to %s tokens.",
            engine.model_name,
            engine.info.max_num_seqs,
            f"{engine.info.max_model_len:,}",
        )


async def _drain_after_signal(manager: EngineManager, api_server: APIServer, signals: asyncio.Semaphore) -> None:
    """Waits for one of `signals`, and then drains the active requests until they finish or a second signal arrives."""
    await signals.acquire()
    manager.phase = "draining"
    _logger.info("Draining %d requests. A second signal aborts them.", api_server.active_request_count)
    while api_server.active_request_count and signals.locked():
        await asyncio.sleep(_DRAIN_POLL_INTERVAL_SECONDS)


async def _serve_until_shutdown(config: ServerConfig) -> None:
    manager = EngineManager(config)
    api_server = APIServer(manager, AccessPolicy(config.api_key, config.metrics_key))
    runner = await _start_listening(api_server.app, config.host, config.port)
    url = URL.build(scheme="http", host=config.host or "0.0.0.0", port=runner.addresses[0][1], path="/v1")
    _logger.info("Loading and compiling. %s/health reports when the server is ready.", url.origin())

    def finish_startup() -> None:
        gc.freeze()
        _log_engine_limits(manager)
        print(f"Serving {manager.primary.model_name} at {url}", flush=True)

    signals = asyncio.Semaphore(0)  # counts the shutdown signals that have not been handled
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, signals.release)
    tasks = [
        asyncio.create_task(manager.run_engines(finish_startup)),
        asyncio.create_task(_drain_after_signal(manager, api_server, signals)),
    ]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
    finally:
        await runner.cleanup()


def _increase_open_file_limit() -> None:
    """Increases the soft limit on file descriptors. Each connection uses one, and the default on macOS is 256."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # a negative limit means unlimited
    if 0 <= soft_limit < _OPEN_FILE_LIMIT:
        new_soft_limit = min(hard_limit, _OPEN_FILE_LIMIT) if hard_limit >= 0 else _OPEN_FILE_LIMIT
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft_limit, hard_limit))


def run_server(config: ServerConfig) -> None:
    """Runs the server that `config` describes until SIGTERM or Ctrl-C, and returns when active requests end."""
    _increase_open_file_limit()
    uvloop.run(_serve_until_shutdown(config))
