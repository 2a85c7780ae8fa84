"""A server with an API key, a short queue and no fallback. The SIGTERM test stops the server, so it runs last."""

import asyncio
import contextlib
import functools
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from aiohttp import web
from clients import MOE_SERVE_COMMAND

from moe.checkpointing.checkpoint import save_model
from moe.serving import api_server
from tests.serving.cases import (
    CYCLE_TEXT,
    count_cached_tokens,
    create_openai_client,
    get_health,
    get_port,
    launch_small_server,
    make_cyclic_model,
    post_request,
    stall_primary_engine,
    wait_until,
)

pytestmark = pytest.mark.slow

API_KEY = "sesame"
METRICS_KEY = "prometheus"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}"}


@pytest.fixture(scope="module")
def model_name(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cyclic")
    save_model(directory, make_cyclic_model())
    return str(directory)


@pytest.fixture(scope="module")
def server(model_name):
    with launch_small_server(
        model_name, "--queue", 1, MOE_API_KEY=API_KEY, MOE_METRICS_KEY=METRICS_KEY
    ) as server_process:
        server_process.headers = AUTH_HEADERS
        yield server_process
        assert "Traceback" not in server_process.read_log()


@pytest.fixture
def create_completion(server, model_name):
    """The OpenAI client's `completions.create`, with the `model` and `prompt` arguments bound."""
    with create_openai_client(server, API_KEY) as client:
        yield functools.partial(client.completions.create, model=model_name, prompt="x")


def can_serve_request(server):
    return post_request(server, {"prompt": "x", "max_tokens": 1}, headers=AUTH_HEADERS).status_code == 200


def join_stream_text(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


def test_api_key_is_required_except_for_health(server, monkeypatch):
    invalid_headers = [
        {},
        {"Authorization": "Bearer sesam"},
        {"Authorization": "sesame"},
        {"Authorization": "Bearer é".encode()},
    ]
    for headers in invalid_headers:
        assert post_request(server, {"prompt": "x"}, headers=headers).status_code == 401
    assert post_request(server, {"prompt": "x"}, headers=AUTH_HEADERS).status_code == 200
    monkeypatch.setattr(server, "headers", {})
    assert get_health(server) == {"status": "ok", "breaker": "closed"}
    with pytest.raises(OSError, match="401"):
        server.fetch_path("/metrics")


def test_metrics_key_authorizes_only_metrics(server, monkeypatch):
    assert b"moe_expert_tokens" not in server.fetch_path("/metrics")
    monkeypatch.setattr(server, "headers", {"Authorization": f"Bearer {METRICS_KEY}"})
    assert b"moe_expert_tokens" in server.fetch_path("/metrics")
    assert post_request(server, {"prompt": "x"}, headers=server.headers).status_code == 401


@pytest.mark.parametrize(
    ("first_fields", "second_fields", "expected_count"),
    [
        ({}, {}, 0),
        ({"user": ""}, {"user": ""}, 0),
        ({"user": "a"}, {}, 0),
        ({"user": "a"}, {"user": "b"}, 0),
        ({"user": "a"}, {"user": "a"}, 32),
    ],
)
def test_clients_with_one_api_key_share_prefix_cache_only_by_user(server, first_fields, second_fields, expected_count):
    assert count_cached_tokens(server, (first_fields, AUTH_HEADERS), (second_fields, AUTH_HEADERS)) == expected_count


def test_stream_omits_partial_characters(create_completion):
    chunks = list(create_completion(max_tokens=902, stream=True))
    assert join_stream_text(chunks) == CYCLE_TEXT * 100
    assert len(chunks) > 1


def test_stream_omits_partial_stop_strings(create_completion):
    *text_chunks, usage_chunk = create_completion(
        max_tokens=900, stream=True, stop=["é汉", "none"], stream_options={"include_usage": True}
    )
    assert join_stream_text(text_chunks) == "汉😀"
    assert text_chunks[-1].choices[0].finish_reason == "stop"
    assert usage_chunk.usage.completion_tokens == 12


def test_client_disconnect_aborts_request(server, create_completion):
    def get_step_count():
        return server.get_metric("moe_stage_seconds_count", stage="combining")

    initial_step_count = get_step_count()
    with create_completion(max_tokens=4000, n=2, stream=True) as stream:
        next(stream)
    wait_until(lambda: server.get_metric("moe_sequences") == 0)
    assert can_serve_request(server)
    assert get_step_count() - initial_step_count < 3000
    assert server.get_metric("moe_requests_total", status="499") == 1


def test_full_queue_returns_429_and_stall_returns_503(server, create_completion):
    with ThreadPoolExecutor(4) as executor, stall_primary_engine(server):
        responses = list(executor.map(lambda _: post_request(server, {"prompt": "x"}, headers=AUTH_HEADERS), range(4)))
        with pytest.raises(openai.InternalServerError, match="stalled"):
            create_completion(stream=True)
        with pytest.raises(OSError, match="503"):
            server.fetch_path("/health")
    assert sorted(response.status_code for response in responses) == [429, 503, 503, 503]
    assert {response.headers["Retry-After"] for response in responses} == {"1"}
    wait_until(lambda: can_serve_request(server))


def test_active_stream_completes_after_engine_stall(server, create_completion):
    first_stream = create_completion(max_tokens=3996, stream=True)
    second_stream = create_completion(max_tokens=3996, stream=True)
    with stall_primary_engine(server):
        wait_until(lambda: server.get_metric("moe_breaker_state", moe_breaker_state="open"))
    wait_until(lambda: server.get_metric("moe_breaker_state", moe_breaker_state="closed"))
    assert server.get_metric("moe_sequences") == 2  # the streams' steps were the trial, so there is no probe request
    assert join_stream_text(first_stream) == CYCLE_TEXT * 444
    second_stream.close()
    wait_until(lambda: can_serve_request(server))


def test_stream_ends_with_error_when_engine_is_killed(server, create_completion):
    (engine_process,) = server.get_engine_processes()
    stream = create_completion(max_tokens=4000, stream=True)
    engine_process.kill()
    with pytest.raises(openai.APIError, match="truncated, because the engine process exited"):
        list(stream)
    wait_until(lambda: can_serve_request(server), timeout_seconds=120)


def test_serve_exits_with_one_error_when_port_is_in_use(server, model_name):
    command = [*MOE_SERVE_COMMAND, model_name, "--port", str(get_port(server))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("moe: cannot listen")
    assert result.stderr.count("\n") == 1


def test_sigterm_drains_active_requests_and_rejects_new_requests(server, create_completion):
    (engine_process,) = server.get_engine_processes()
    stream = create_completion(max_tokens=3996, stream=True)
    with stall_primary_engine(server):
        engine_process.terminate()
        server.process.terminate()
        wait_until(lambda: "draining" in post_request(server, {"prompt": 1}, headers=AUTH_HEADERS).text)
    assert join_stream_text(stream) == CYCLE_TEXT * 444
    assert server.process.wait(30) == 0
    assert not psutil.pid_exists(engine_process.pid)


def test_write_timeout_disconnects_stalled_client(monkeypatch):
    monkeypatch.setattr(api_server, "CLIENT_TIMEOUT_SECONDS", 0.1)

    async def run_scenario():
        dropped_event = asyncio.Event()

        async def write_until_dropped(request):
            response = web.StreamResponse()
            await response.prepare(request)
            with contextlib.suppress(ConnectionResetError):
                while True:
                    await api_server._write_with_timeout(request, response.write(bytes(1 << 20)))
            dropped_event.set()
            return response

        runner = web.ServerRunner(web.Server(write_until_dropped))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        with socket.create_connection(runner.addresses[0]) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await asyncio.wait_for(dropped_event.wait(), 30)
        await runner.cleanup()
        return dropped_event.is_set()

    assert asyncio.run(run_scenario())
