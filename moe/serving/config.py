"""The configuration of the server. `docs/serving.md` describes each flag."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from moe.config.validation import PositiveFloat, PositiveInt, ValidatedConfig
from moe.distributed.multihost import is_loopback
from moe.errors import InputError
from moe.inference.config import EngineConfig

_FLAGS = {
    "primary_engine": "MODEL",
    "fallback_engine": "--fallback",
    "host": "--host",
    "port": "--port",
    "api_key": "MOE_API_KEY",
    "metrics_key": "MOE_METRICS_KEY",
    "max_queued_seqs": "--queue",
    "enable_circuit_breaker": "--no-breaker",
    "latency_limit_seconds": "--latency-limit",
    "cool_down_seconds": "--cool-down",
}


@dataclass(frozen=True)
class ServerConfig(ValidatedConfig):
    """The engines, address and overload handling of the server. Error messages name the flags of `moe serve`.

    Attributes:
        primary_engine: The engine that receives requests while the circuit breaker is closed.
        fallback_engine: The engine that receives requests while the primary engine is unavailable.
        host: The address to listen on. A non-loopback address requires `api_key`.
        port: The port to listen on, or 0 for any free port.
        api_key: The Bearer token that clients must send.
        metrics_key: The Bearer token for `/metrics` with the per-expert counters.
        max_queued_seqs: The number of sequences that may wait for a slot.
        enable_circuit_breaker: If False, requests wait for a stalled engine.
        latency_limit_seconds: The P99 limit of every stage, or None to derive limits from the warm-up.
        cool_down_seconds: The minimum time for which the circuit breaker stays open.
    """

    primary_engine: EngineConfig
    fallback_engine: EngineConfig | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    api_key: str | None = field(default=None, repr=False)
    metrics_key: str | None = field(default=None, repr=False)
    max_queued_seqs: PositiveInt = 512
    enable_circuit_breaker: bool = True
    latency_limit_seconds: PositiveFloat | None = None
    cool_down_seconds: PositiveFloat = 5.0

    def get_display_name(self, field_name: str) -> str:
        return _FLAGS[field_name]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.api_key and not is_loopback(self.host):
            raise InputError(
                f"--host {self.host!r} is not a loopback address, so it requires an API key; set MOE_API_KEY"
            )
        has_breaker_options = (
            self.latency_limit_seconds is not None or self.cool_down_seconds != ServerConfig.cool_down_seconds
        )
        if has_breaker_options and not self.enable_circuit_breaker:
            raise InputError(
                "--latency-limit and --cool-down configure the circuit breaker, so they cannot be used with "
                "--no-breaker"
            )
        if self.fallback_engine and self.fallback_engine.model == self.primary_engine.model:
            raise InputError(
                "--fallback must differ from MODEL, because a response names the model that generated it; "
                f"got {self.primary_engine.model!r} for both"
            )
