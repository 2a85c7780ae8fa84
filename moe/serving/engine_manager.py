"""Supervises the engines, and sends each request to the primary engine or, if that is unavailable, to the fallback."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from moe.errors import InputError
from moe.inference.messages import EngineCoreRequest
from moe.serving.circuit_breaker import PREPROCESSING_STAGE, QUEUE_STAGE, STAGES, TRIAL_STEP_COUNT, CircuitBreaker
from moe.serving.config import ServerConfig
from moe.serving.engine_client import EngineClient
from moe.serving.errors import APIError
from moe.serving.input_processor import build_engine_requests
from moe.serving.metrics import ServerMetrics
from moe.serving.outputs import RequestOutput
from moe.serving.protocol import GenerationRequest, parse_request

_logger = logging.getLogger("moe.serving")

_HEALTH_CHECK_INTERVAL_SECONDS = 0.05
# Caps the time that one health check adds, so that a pause of this process or of the machine is not an engine stall.
_MAX_HEALTH_CHECK_ELAPSED_SECONDS = 0.5
_LARGE_BODY_BYTES = 1 << 13


class _EngineUnavailableError(Exception):
    """Raised if an engine fails before a response starts, so the request can be retried on the fallback."""


class _PreprocessingExecutor:
    """A thread for validation and tokenization, with a bounded backlog."""

    def __init__(self, max_backlog: int) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._max_backlog = max_backlog
        self._backlog = 0

    async def run_task[Result](self, task: Callable[[], Result]) -> Result:
        """Runs `task` regardless of the backlog. Use this for a request that was already admitted."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, task)

    async def admit_task[Result](self, task: Callable[[], Result]) -> Result:
        """Runs `task`, or raises `APIError` with status 429 if the backlog is full."""
        if self._backlog >= self._max_backlog:
            message = f"the tokenization queue is full, with {self._max_backlog} requests"
            raise APIError(429, "queue_full", message, retry_after_seconds=1)
        self._backlog += 1
        try:
            return await self.run_task(task)
        finally:
            self._backlog -= 1


def _has_chat_template(engine: EngineClient) -> bool:
    try:
        engine.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    except InputError:
        return False
    return True


class EngineManager:
    """The primary engine, the optional fallback engine, and the circuit breaker that chooses between them.

    Attributes:
        engines: The engines by model name, the primary engine first.
        phase: The lifecycle phase of the server. Requests are accepted only while it is "serving".
    """

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self.phase: Literal["starting", "serving", "draining"] = "starting"
        self.metrics = ServerMetrics()
        self.breaker = CircuitBreaker(config.cool_down_seconds)
        self.primary = EngineClient(config.primary_engine, self.metrics, self.breaker.record_latency)
        self.fallback = EngineClient(config.fallback_engine, self.metrics) if config.fallback_engine else None
        self.engines = {engine.model_name: engine for engine in (self.primary, self.fallback) if engine}
        # Large bodies have a separate thread, so that they do not delay small ones.
        max_backlog = config.max_queued_seqs + config.primary_engine.max_num_seqs
        self._small_body_executor = _PreprocessingExecutor(max_backlog)
        self._large_body_executor = _PreprocessingExecutor(max_backlog)
        self._min_stall_timeout_seconds = config.latency_limit_seconds or 0.0

    async def run_engines(self, on_ready: Callable[[], None]) -> None:
        """Starts the engines, calls `on_ready`, and then supervises the engines until the task is canceled."""
        try:
            await self._start_engines()
            async with asyncio.TaskGroup() as task_group:
                for engine in self.engines.values():
                    task_group.create_task(engine.process.supervise_worker())
                self._check_health(0.0)
                self.phase = "serving"
                on_ready()
                while True:
                    sleep_start_time = time.monotonic()
                    await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)
                    self._check_health(min(time.monotonic() - sleep_start_time, _MAX_HEALTH_CHECK_ELAPSED_SECONDS))
        finally:
            for engine in self.engines.values():
                await engine.process.stop_worker("the server is shutting down")

    async def _start_engines(self) -> None:
        """Starts one engine at a time, so that warm-ups are timed in isolation and the primary acquires the TPU."""
        for engine in self.engines.values():
            await engine.process.start_worker()
        if self.fallback and _has_chat_template(self.primary) and not _has_chat_template(self.fallback):
            _logger.warning(
                "%s has no chat template, so it is a fallback only for /v1/completions.", self.fallback.model_name
            )

    def _check_health(self, elapsed_seconds: float) -> None:
        """Advances the engines' watchdogs by `elapsed_seconds`, and handles any engine fault."""
        for engine in self.engines.values():
            engine.advance_watchdog(elapsed_seconds, self._min_stall_timeout_seconds)
        if self.fallback:
            fallback_fault = self.fallback.get_fault(self._min_stall_timeout_seconds)
            if fallback_fault:
                self.fallback.abort_retryable_requests(fallback_fault)
        if self._config.enable_circuit_breaker:
            self._update_latency_limits()
            self._update_circuit_breaker()

    def _update_latency_limits(self) -> None:
        """Sets the circuit breaker's limits from `--latency-limit`, or else from the engine's latest warm-up."""
        if self._config.latency_limit_seconds is not None:
            limits = dict.fromkeys(STAGES, self._config.latency_limit_seconds)
        else:
            limits = dict.fromkeys(STAGES, self.primary.step_latency_limit_seconds)
            # A long wait in these stages indicates overload, not a fault, and both of their queues are bounded.
            limits[PREPROCESSING_STAGE] = math.inf
            limits[QUEUE_STAGE] = math.inf
        if limits != self.breaker.latency_limits:
            self.breaker.latency_limits = limits
            for stage, limit in limits.items():
                self.metrics.breaker_limit_seconds.labels(stage).set(limit)

    def _update_circuit_breaker(self) -> None:
        previous_state = self.breaker.state
        fault = self.primary.get_fault(self._min_stall_timeout_seconds)
        self.breaker.update_state(time.monotonic(), self.primary.get_in_flight_ages(), fault)
        if self.breaker.state != previous_state:
            self._handle_breaker_transition()
        if fault:
            self.primary.abort_retryable_requests(fault)
        elif self.breaker.state == "half_open" and self.primary.num_unfinished_requests == 0:
            self._submit_probe_request()

    def _submit_probe_request(self) -> None:
        """Submits a synthetic request, so that a half-open trial requires no client traffic and fails no client."""
        max_tokens = min(TRIAL_STEP_COUNT, self.primary.info.max_model_len)
        RequestOutput(self.primary, [EngineCoreRequest(0, prompt_token_ids=[0], max_tokens=max_tokens)])

    def _handle_breaker_transition(self) -> None:
        state = self.breaker.state
        self.metrics.breaker_state.state(state)
        if state == "open":
            self.metrics.breaker_trips.inc()
            _logger.warning("The circuit breaker is open: %s.", self.breaker.open_reason)
            if self._is_fallback_available():
                self.primary.fail_queued_requests(self._get_unavailable_reason(self.primary))
        elif state == "closed":
            _logger.warning("The circuit breaker has closed.")

    def _get_unavailable_reason(self, engine: EngineClient) -> str:
        """Returns the reason that `engine` is unavailable for new requests, or "" if it is available."""
        if engine is not self.primary:
            return engine.get_fault(self._min_stall_timeout_seconds)
        if self.breaker.state != "closed":
            return f"the circuit breaker is open, because {self.breaker.open_reason}"
        return engine.get_fault(math.inf)  # only the circuit breaker reacts to a stall of the primary engine

    def _is_fallback_available(self) -> bool:
        return self.fallback is not None and not self._get_unavailable_reason(self.fallback)

    def get_health_status(self) -> str:
        """Returns "starting", "draining", "ok", "degraded" (only the fallback is available) or "unavailable"."""
        if self.phase != "serving":
            return self.phase
        if self._get_unavailable_reason(self.primary) or self.primary.get_fault(self._min_stall_timeout_seconds):
            return "degraded" if self._is_fallback_available() else "unavailable"
        return "ok"

    def create_unavailable_error(self, message: str) -> APIError:
        """Returns a 503 error with `message`, whose `Retry-After` is the circuit breaker's remaining cool-down."""
        return APIError(503, "model_unavailable", message, retry_after_seconds=self.breaker.remaining_cool_down_seconds)

    def get_engine(self, model_name: str | None) -> EngineClient:
        """Returns the engine of `model_name`, or the primary engine for None. An unknown name is a 404 `APIError`."""
        if model_name is None:
            return self.primary
        if model_name not in self.engines:
            message = f"model must be {' or '.join(self.engines)}; got {model_name!r}"
            raise APIError(404, "model_not_found", message, "model")
        return self.engines[model_name]

    def _check_queue_capacity(self, engine: EngineClient, sequence_count: int) -> None:
        """Rejects `sequence_count` new sequences that exceed the queue capacity of `engine`, unless it is idle."""
        capacity = engine.info.max_num_seqs + self._config.max_queued_seqs
        if engine is self.fallback:
            capacity *= 2  # for all of the primary engine's requests at once, and for those that arrive meanwhile
        if engine.num_unfinished_requests == 0 or engine.num_unfinished_requests + sequence_count <= capacity:
            return
        # A stall can fill the queue before it is detected.
        if engine is self.primary and self.fallback and engine.is_heartbeat_late():
            raise _EngineUnavailableError("its queue is full")
        raise APIError(429, "queue_full", f"the queue of {engine.model_name} is full", retry_after_seconds=1)

    async def _generate_on_engine(
        self, request: GenerationRequest, engine: EngineClient, engine_requests: list[EngineCoreRequest]
    ) -> RequestOutput:
        """Submits `engine_requests` to `engine`, and waits until the response can start.

        Raises:
            _EngineUnavailableError: If the engine is unavailable, or fails before the response starts.
            APIError: With status 429, if the engine's queue is full.
        """
        unavailable_reason = self._get_unavailable_reason(engine)
        if unavailable_reason:
            raise _EngineUnavailableError(unavailable_reason)
        self._check_queue_capacity(engine, len(engine_requests))
        stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop
        output = RequestOutput(engine, engine_requests, stop_strings, is_streaming=request.stream)
        try:
            await output.wait_for_update()
            if output.failure_reason:
                raise _EngineUnavailableError(output.failure_reason)
            output.response_started = True
        finally:
            if not output.response_started:
                output.release_sequences()
        return output

    async def _generate_on_fallback(
        self,
        request: GenerationRequest,
        client_id: bytes | None,
        fallback: EngineClient,
        executor: _PreprocessingExecutor,
    ) -> RequestOutput:
        """Tokenizes `request` again for `fallback`, submits it, and waits until the response can start."""
        try:
            engine_requests = await executor.run_task(
                lambda: build_engine_requests(request, client_id, fallback, is_fallback=True)
            )
        except APIError as error:
            # The request is valid for the model that it names, so the client gets a retryable 503 and not a 400.
            raise _EngineUnavailableError(str(error)) from None
        return await self._generate_on_engine(request, fallback, engine_requests)

    async def start_generation(
        self, request_type: type[GenerationRequest], body: bytes, client_id: bytes | None
    ) -> tuple[GenerationRequest, RequestOutput]:
        """Parses `body` as a `request_type`, and runs it on the requested engine or else on the fallback.

        `client_id` scopes the prefix cache, as in `build_engine_requests`.

        Returns:
            The request and its output, which is finished or, for a stream, has started. The caller must call the
            output's `release_sequences`.

        Raises:
            APIError: If the request is invalid, a queue is full, or no engine is available.
        """

        def preprocess_request() -> tuple[GenerationRequest, EngineClient, list[EngineCoreRequest]]:
            request = parse_request(request_type, body)
            engine = self.get_engine(request.model)
            return request, engine, build_engine_requests(request, client_id, engine)

        executor = self._large_body_executor if len(body) > _LARGE_BODY_BYTES else self._small_body_executor
        start_time = time.monotonic()
        request, engine, engine_requests = await executor.admit_task(preprocess_request)
        engine.record_latency(PREPROCESSING_STAGE, time.monotonic() - start_time)
        try:
            return request, await self._generate_on_engine(request, engine, engine_requests)
        except _EngineUnavailableError as error:
            message = f"{engine.model_name} is unavailable: {error}"
        if self.fallback and engine is not self.fallback:
            try:
                return request, await self._generate_on_fallback(request, client_id, self.fallback, executor)
            except _EngineUnavailableError as error:
                message += f". The fallback {self.fallback.model_name} cannot serve the request: {error}"
        raise self.create_unavailable_error(message)
