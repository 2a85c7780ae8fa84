"""Failures inside the API server's process, with mocks in place of the engines."""

import asyncio
from unittest import mock

from aiohttp.test_utils import TestClient, TestServer

from moe.inference.messages import INVALID_TOKEN_ID, EngineCoreRequest
from moe.serving.access import AccessPolicy
from moe.serving.api_server import APIServer
from moe.serving.outputs import RequestOutput
from moe.tokenization.tokenizer import ByteTokenizer


def test_invalid_token_id_fails_request():
    engine = mock.Mock(tokenizer=ByteTokenizer())
    output = RequestOutput(engine, [EngineCoreRequest(7, [97], max_tokens=4)])
    output.completions[0].add_token(INVALID_TOKEN_ID)
    assert output.failure_reason == "the model's logits are NaN or infinite"
    assert not output.is_finished()
    engine.remove_request.assert_called_once_with(7, is_finished_in_engine=True)


def test_internal_error_log_omits_exception_message(caplog):
    async def raise_with_body(request_type, body, client_id):
        raise KeyError(body)

    async def post_request():
        engine_manager = mock.Mock(phase="serving", start_generation=raise_with_body)
        async with TestClient(TestServer(APIServer(engine_manager, AccessPolicy(None, None)).app)) as client:
            return (await client.post("/v1/completions", json={"prompt": "confidential"})).status

    assert asyncio.run(post_request()) == 500
    assert "KeyError" in caplog.text
    assert "raise_with_body" in caplog.text
    assert "confidential" not in caplog.text
