"""The `moe serve` command."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Callable

from moe.cli import model_options
from moe.errors import InputError
from moe.inference.config import EngineConfig
from moe.serving.config import ServerConfig


def _add_capacity_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("capacity")
    group.add_argument(
        "--slots",
        type=int,
        metavar="N",
        default=EngineConfig.max_num_seqs,
        help="maximum concurrent sequences (max_num_seqs); default: %(default)s",
    )
    group.add_argument(
        "--queue",
        type=int,
        metavar="N",
        default=ServerConfig.max_queued_seqs,
        help="maximum sequences that wait for a slot; default: %(default)s",
    )
    group.add_argument(
        "--step-tokens",
        type=int,
        metavar="N",
        help="token budget of one step (max_num_batched_tokens); default: 256 on a CPU, otherwise 1024",
    )
    group.add_argument(
        "--cache-tokens",
        type=int,
        metavar="N",
        help="size of the KV cache that all sequences share; default: derived from the free memory",
    )


def _add_circuit_breaker_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("circuit breaker")
    group.add_argument(
        "--latency-limit",
        type=float,
        metavar="SECONDS",
        help="limit on each stage's P99 latency, such as 0.2; default: measured at startup",
    )
    group.add_argument(
        "--cool-down",
        type=float,
        metavar="SECONDS",
        default=ServerConfig.cool_down_seconds,
        help="minimum time that the circuit breaker stays open; default: %(default)s",
    )
    group.add_argument(
        "--no-breaker",
        action="store_false",
        dest="enable_circuit_breaker",
        help="disable the circuit breaker, so that requests wait for a stalled engine",
    )


def add_command(create_subparser: Callable[..., argparse.ArgumentParser]) -> None:
    """Registers `moe serve`. `create_subparser` takes a command's name, handler, summary and epilog."""
    epilog = "If MOE_API_KEY is set, clients must send it as a Bearer token. A non-loopback --host requires it."
    parser = create_subparser("serve", _run_serve_command, "Serve a model with an OpenAI-compatible API.", epilog)
    parser.add_argument("model", metavar="MODEL", help=model_options.MODEL_HELP)
    parser.add_argument(
        "--fallback", metavar="MODEL", help="a dense model that serves requests while the circuit breaker is open"
    )
    parser.add_argument("--host", default=ServerConfig.host, help="default: %(default)s")
    parser.add_argument(
        "--port", type=int, default=ServerConfig.port, metavar="P", help="default: %(default)s; 0 for any free port"
    )
    model_options.add_weight_format_arguments(parser)
    model_options.add_custom_argument(parser)
    _add_capacity_arguments(parser)
    _add_circuit_breaker_arguments(parser)


def _build_server_config(options: argparse.Namespace) -> ServerConfig:
    primary_engine = EngineConfig(
        model=options.model,
        dtype=options.dtype,
        pool_bytes=options.pool,
        plugin_file=options.custom,
        max_num_seqs=options.slots,
        max_num_batched_tokens=options.step_tokens,
        kv_cache_tokens=options.cache_tokens,
    )
    fallback_engine = None
    if options.fallback is not None:
        fallback_engine = dataclasses.replace(primary_engine, model=options.fallback, dtype=None, pool_bytes=None)
    return ServerConfig(
        primary_engine=primary_engine,
        fallback_engine=fallback_engine,
        host=options.host,
        port=options.port,
        api_key=os.environ.get("MOE_API_KEY", "").strip(),
        metrics_key=os.environ.get("MOE_METRICS_KEY", "").strip(),
        max_queued_seqs=options.queue,
        enable_circuit_breaker=options.enable_circuit_breaker,
        latency_limit_seconds=options.latency_limit,
        cool_down_seconds=options.cool_down,
    )


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("moe.serving")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _run_serve_command(options: argparse.Namespace) -> int:
    config = _build_server_config(options)
    if sys.platform == "win32":
        raise InputError("moe serve requires Linux or macOS; on Windows, run it under WSL")
    from moe.serving.server import run_server

    _configure_logging()
    run_server(config)
    return 0
