"""The Prometheus metrics that `/metrics` exports."""

from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Enum, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily

from moe.serving.circuit_breaker import BREAKER_STATES

_LATENCY_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 100, 300)


class ExpertLoadCollector:
    """A Prometheus collector of token counts by model, layer and expert. One array addition updates all counters."""

    def __init__(self) -> None:
        self._token_counts: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def record_load(self, model_name: str, moe_layers: tuple[int, ...], tokens_per_expert: bytes) -> None:
        """Adds one step's `tokens_per_expert`, an int32 `[len(moe_layers), experts]` array, to the counters."""
        if not moe_layers:
            return
        step_counts_LE = np.frombuffer(tokens_per_expert, np.int32).reshape(len(moe_layers), -1).astype(np.int64)
        key = (model_name, moe_layers)
        self._token_counts[key] = self._token_counts.get(key, 0) + step_counts_LE

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Yields the per-expert token counters. `prometheus_client` calls this method by name, on another thread."""
        family = CounterMetricFamily(
            "moe_expert_tokens", "Tokens routed to each expert", labels=["model", "layer", "expert"]
        )
        for (model_name, moe_layers), token_counts_LE in list(self._token_counts.items()):
            for (moe_layer_index, expert), token_count in np.ndenumerate(token_counts_LE):
                family.add_metric([model_name, str(moe_layers[moe_layer_index]), str(expert)], int(token_count))
        yield family


class ServerMetrics:
    """The Prometheus metrics of one server, in a separate `CollectorRegistry`."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.expert_load = ExpertLoadCollector()  # not in `registry`, because fewer clients may read it
        self.stage_seconds = Histogram(
            "moe_stage_seconds", "Latency by stage", ["model", "stage"], registry=registry, buckets=_LATENCY_BUCKETS
        )
        self.request_seconds = Histogram(
            "moe_request_seconds",
            "End-to-end request latency, by the model that generated the response",
            ["model"],
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self.requests = Counter("moe_requests", "Generation requests, by HTTP status", ["status"], registry=registry)
        self.tokens = Counter("moe_tokens", "Tokens of finished requests", ["model", "kind"], registry=registry)
        self.cached_tokens = Counter(
            "moe_cached_tokens", "Prompt tokens served from the prefix cache", ["model"], registry=registry
        )
        self.unfinished_sequences = Gauge(
            "moe_sequences", "Waiting and running sequences of an engine", ["model"], registry=registry
        )
        self.engine_up = Gauge("moe_engine_up", "Whether an engine is ready", ["model"], registry=registry)
        self.engine_restarts = Counter(
            "moe_engine_restarts", "Restarts of an engine that died or hung", ["model"], registry=registry
        )
        self.rebalances = Counter(
            "moe_placements", "Changes of a layer's expert placement", ["model"], registry=registry
        )
        self.breaker_state = Enum(
            "moe_breaker_state", "The state of the circuit breaker", registry=registry, states=BREAKER_STATES
        )
        self.breaker_trips = Counter("moe_breaker_trips", "Times that the circuit breaker opened", registry=registry)
        self.breaker_limit_seconds = Gauge(
            "moe_breaker_limit_seconds",
            "The P99 latency above which the circuit breaker opens",
            ["stage"],
            registry=registry,
        )
