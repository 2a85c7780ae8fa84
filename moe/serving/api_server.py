"""The HTTP routes: the OpenAI-compatible API, `/health` and `/metrics`."""

import asyncio
import logging
import time
import traceback
from collections.abc import Awaitable

import msgspec
import prometheus_client
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from msgspec import UNSET, UnsetType

from moe.serving.access import AccessPolicy
from moe.serving.engine_manager import EngineManager
from moe.serving.errors import APIError
from moe.serving.outputs import RequestOutput
from moe.serving.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from moe.serving.responses import ResponseEncoder, UsageInfo, encode_event

_logger = logging.getLogger("moe.serving")

MAX_BODY_BYTES = 2 << 20
CLIENT_TIMEOUT_SECONDS = 30.0  # for a client to send its body, or to read what the server has written
_CLIENT_CLOSED_REQUEST = 499  # the status that proxies log for a client that disconnected
_EVENT_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class _ModelCard(msgspec.Struct, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "moe"


class _ModelList(msgspec.Struct, kw_only=True):
    object: str = "list"
    data: list[_ModelCard]


class _EngineHealth(msgspec.Struct):
    model: str
    up: bool
    pid: int | None


class _ServerHealth(msgspec.Struct):
    status: str
    breaker: str
    engines: list[_EngineHealth] | UnsetType = UNSET  # only for an authenticated client


def _create_json_response(
    body: msgspec.Struct, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def _create_unknown_route_response(http_request: web.Request, error: web.HTTPClientError) -> web.Response:
    """Converts aiohttp's `error` for an unknown path or method to the API's error format."""
    message = f"{http_request.method} {http_request.path!r}: {error.reason}"
    headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    return _create_json_response(APIError(error.status, "unknown_route", message).body, error.status, headers)


async def _read_body(http_request: web.Request) -> bytes:
    """Returns the body of `http_request`.

    Raises `APIError` if it exceeds `MAX_BODY_BYTES`, takes longer than `CLIENT_TIMEOUT_SECONDS` or is malformed.
    """
    try:
        if (http_request.content_length or 0) <= MAX_BODY_BYTES:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                return await http_request.read()
    except TimeoutError:
        message = f"reading the request body timed out after {CLIENT_TIMEOUT_SECONDS:.0f} s"
        raise APIError(408, "request_timeout", message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise APIError(400, "invalid_body", "the body is not well-formed HTTP") from None
    except web.HTTPRequestEntityTooLarge:
        pass
    raise APIError(413, "request_too_large", f"the body must be at most {MAX_BODY_BYTES:,} bytes")


async def _write_with_timeout(http_request: web.Request, write_operation: Awaitable[None]) -> None:
    """Awaits `write_operation`. If it times out, aborts the connection and raises `ConnectionResetError`."""
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            await write_operation
    except TimeoutError:
        if http_request.transport:
            http_request.transport.abort()
        raise ConnectionResetError from None


class APIServer:
    """The aiohttp application and its request handlers.

    Args:
        engine_manager: The engines that run the requests.
        access_policy: The rules that authenticate and isolate clients.

    Attributes:
        app: The application to serve.
        active_request_count: The number of generation requests in progress.
    """

    def __init__(self, engine_manager: EngineManager, access_policy: AccessPolicy) -> None:
        self._engine_manager = engine_manager
        self._metrics = engine_manager.metrics
        self._created_time = int(time.time())
        self._access_policy = access_policy
        self.active_request_count = 0

        @web.middleware
        async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._handle_request(request, handler)

        self.app = web.Application(client_max_size=MAX_BODY_BYTES + 1, middlewares=[handle_request])
        routes = [
            web.post("/v1/completions", self._create_completion),
            web.post("/v1/chat/completions", self._create_chat_completion),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._retrieve_model),
            web.get("/health", self._get_health),
            web.get("/metrics", self._export_metrics),
        ]
        self.app.add_routes(routes)

    def _authenticate_request(self, http_request: web.Request) -> None:
        error = self._access_policy.get_authentication_error(http_request)
        if error is not None:
            raise error

    async def _handle_request(self, http_request: web.Request, handler: Handler) -> web.StreamResponse:
        """Authenticates the client, calls `handler`, and converts any exception to the API's error format."""
        try:
            if http_request.path != "/health":
                self._authenticate_request(http_request)
            return await handler(http_request)
        except APIError as error:
            return _create_json_response(error.body, error.status, error.headers)
        except web.HTTPClientError as error:
            return _create_unknown_route_response(http_request, error)
        except Exception as error:
            stack = "".join(traceback.format_tb(error.__traceback__))  # the exception's message may quote the request
            _logger.error("A request failed with %s. Traceback:\n%s", type(error).__name__, stack)
            internal_error = APIError(500, "internal_error", "internal server error; the server's log has the cause")
            return _create_json_response(internal_error.body, internal_error.status)

    async def _create_completion(self, http_request: web.Request) -> web.StreamResponse:
        return await self._generate_response(CompletionRequest, http_request)

    async def _create_chat_completion(self, http_request: web.Request) -> web.StreamResponse:
        return await self._generate_response(ChatCompletionRequest, http_request)

    async def _generate_response(
        self, request_type: type[GenerationRequest], http_request: web.Request
    ) -> web.StreamResponse:
        """Runs `http_request` as a `request_type`, writes the response, and counts its final status in the metrics."""
        manager = self._engine_manager
        start_time = time.monotonic()
        status = 500
        output = None
        response: web.StreamResponse = web.Response(status=_CLIENT_CLOSED_REQUEST)
        self.active_request_count += 1
        try:
            if manager.phase != "serving":
                raise manager.create_unavailable_error(f"the server is {manager.phase}")
            client_id = self._access_policy.get_client_id(http_request)
            request, output = await manager.start_generation(request_type, await _read_body(http_request), client_id)
            encoder = ResponseEncoder(request, output)
            if request.stream:
                response = web.StreamResponse(headers=_EVENT_STREAM_HEADERS)
                status = await self._stream_events(http_request, response, output, encoder)
            else:
                response = web.Response(body=encoder.encode_full_response(), content_type="application/json")
                await response.prepare(http_request)
                await _write_with_timeout(http_request, response.write_eof())
                status = 200
            if status == 200:
                self._record_success(output.engine.model_name, encoder.compute_usage(), time.monotonic() - start_time)
        except APIError as error:
            status = error.status
            raise
        except ConnectionError:
            status = _CLIENT_CLOSED_REQUEST
        except asyncio.CancelledError:
            status = _CLIENT_CLOSED_REQUEST
            raise
        finally:
            self.active_request_count -= 1
            self._metrics.requests.labels(status).inc()
            if output is not None:
                output.release_sequences()
        return response

    async def _stream_events(
        self, http_request: web.Request, response: web.StreamResponse, output: RequestOutput, encoder: ResponseEncoder
    ) -> int:
        """Writes `output` as server-sent events. Returns the status for the metrics: 200, or 503 after a failure."""
        await response.prepare(http_request)
        while not (output.is_finished() or output.failure_reason):
            await _write_with_timeout(http_request, response.write(encoder.encode_new_events()))
            await output.wait_for_update()
        final_events = encoder.encode_new_events()
        status = 200
        if not output.is_finished():  # the HTTP status was already sent, so the error is sent as an event
            message = f"the response is truncated, because {output.failure_reason}"
            error = self._engine_manager.create_unavailable_error(message)
            final_events += encode_event(error.body)
            status = error.status
        await _write_with_timeout(http_request, response.write_eof(final_events))
        return status

    def _record_success(self, model_name: str, usage: UsageInfo, latency_seconds: float) -> None:
        self._metrics.request_seconds.labels(model_name).observe(latency_seconds)
        self._metrics.tokens.labels(model_name, "prompt").inc(usage.prompt_tokens)
        self._metrics.tokens.labels(model_name, "completion").inc(usage.completion_tokens)

    async def _list_models(self, _: web.Request) -> web.Response:
        cards = [_ModelCard(id=name, created=self._created_time) for name in self._engine_manager.engines]
        return _create_json_response(_ModelList(data=cards))

    async def _retrieve_model(self, http_request: web.Request) -> web.Response:
        engine = self._engine_manager.get_engine(http_request.match_info["name"])
        return _create_json_response(_ModelCard(id=engine.model_name, created=self._created_time))

    async def _get_health(self, http_request: web.Request) -> web.Response:
        manager = self._engine_manager
        health = _ServerHealth(manager.get_health_status(), manager.breaker.state)
        if self._access_policy.get_authentication_error(http_request) is None:
            health.engines = [
                _EngineHealth(engine.model_name, engine.process.is_up, engine.process.pid)
                for engine in manager.engines.values()
            ]
        return _create_json_response(health, 200 if health.status in ("ok", "degraded") else 503)

    async def _export_metrics(self, http_request: web.Request) -> web.Response:
        body = await asyncio.to_thread(prometheus_client.generate_latest, self._metrics.registry)
        if self._access_policy.can_read_expert_load(http_request):
            body += await asyncio.to_thread(prometheus_client.generate_latest, self._metrics.expert_load)
        return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4})
