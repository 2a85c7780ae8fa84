"""Tokenizes an API request, checks it against one engine's limits, and converts it to engine requests."""

import hashlib
import secrets
from typing import TypeGuard, cast

import msgspec

from moe.errors import ContextLengthError, InputError
from moe.inference.messages import EngineCoreRequest
from moe.serving.engine_client import EngineClient
from moe.serving.errors import APIError
from moe.serving.protocol import ChatCompletionRequest, GenerationRequest, RequestPrompt
from moe.tokenization.prompts import Prompt, check_prompt_length, tokenize_prompt

_MAX_TRACED_ASSIGNMENTS = 1 << 19  # in one response; encoding more would delay other responses


def _is_token_ids(prompt: RequestPrompt) -> TypeGuard[list[int]]:
    return isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict))


def _get_prompt_token_ids(prompt: RequestPrompt, engine: EngineClient, is_fallback: bool) -> list[int]:
    """Tokenizes `prompt` for `engine`, or validates it if it consists of token ids."""
    info = engine.info
    if _is_token_ids(prompt):
        if is_fallback:
            raise InputError("the prompt consists of another model's token ids")
        if not prompt or min(prompt) < 0 or max(prompt) >= info.vocab_size:
            raise InputError(f"a prompt of token ids must have at least one id, each from 0 to {info.vocab_size - 1}")
        token_ids = prompt
    else:
        token_ids = tokenize_prompt(engine.tokenizer, info.max_model_len, cast(Prompt, prompt))
    check_prompt_length(len(token_ids), info.max_model_len)
    return token_ids


def _compute_max_tokens(
    request: GenerationRequest, prompt_length: int, max_model_len: int, max_trace_length: int, is_fallback: bool
) -> int:
    """Returns the output token limit for a prompt of `prompt_length` tokens.

    The prompt and `request.max_tokens` must fit in `max_model_len`, and in `max_trace_length` if the request asks for
    its routing. If `is_fallback`, only one output token must fit, and the limit is lowered as needed.
    """
    required_tokens = 1 if is_fallback or request.max_tokens is None else request.max_tokens
    description = f"{prompt_length:,} prompt tokens and {required_tokens:,} output tokens"
    if prompt_length + required_tokens > max_model_len:
        raise ContextLengthError(f"{description} exceed the model's context length of {max_model_len:,}")
    max_length = max_model_len
    if request.routing:
        if prompt_length + required_tokens > max_trace_length:
            message = f"{description} exceed the routing trace limit of {max_trace_length:,} tokens"
            raise APIError(400, "invalid_value", message, "routing")
        max_length = min(max_length, max_trace_length)
    available_tokens = max_length - prompt_length
    return min(available_tokens, request.get_max_tokens() or available_tokens)


def _to_api_error(error: InputError, request: GenerationRequest) -> APIError:
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else "invalid_value"
    param = "messages" if isinstance(request, ChatCompletionRequest) else "prompt"
    return APIError(400, code, str(error), param)


def _compute_cache_salt(user: str, client_id: bytes | None) -> bytes:
    """Returns the prefix-cache salt of a request. Without `user` or `client_id`, no other request has the same salt."""
    if not user and client_id is None:
        return secrets.token_bytes(32)
    return hashlib.sha256(msgspec.msgpack.encode([user, client_id])).digest()


def build_engine_requests(
    request: GenerationRequest, client_id: bytes | None, engine: EngineClient, *, is_fallback: bool = False
) -> list[EngineCoreRequest]:
    """Returns one engine request for each choice of `request`. Choice `i` uses the seed `request.seed + i`.

    Args:
        request: The validated API request.
        client_id: The client's identity, or None if it is unknown. Requests share prefix-cache entries only if
            `client_id` and `request.user` are equal, and at least one is set.
        engine: The engine whose tokenizer and limits apply.
        is_fallback: Whether `engine` substitutes for the requested model. It then generates as many of the requested
            tokens as its context length allows, and rejects a prompt of token ids.

    Raises:
        APIError: With status 400, if a prompt is invalid or too long.
    """
    info = engine.info
    prompts = request.get_prompts()
    base_seed = secrets.randbits(32) if request.seed is None else request.seed
    cache_salt = _compute_cache_salt(request.user, client_id)
    assignments_per_position = len(info.moe_layers) * info.top_k * len(prompts) * request.n
    max_trace_length = _MAX_TRACED_ASSIGNMENTS // max(1, assignments_per_position)
    engine_requests: list[EngineCoreRequest] = []
    for prompt in prompts:
        try:
            token_ids = _get_prompt_token_ids(prompt, engine, is_fallback)
            max_tokens = _compute_max_tokens(request, len(token_ids), info.max_model_len, max_trace_length, is_fallback)
        except InputError as error:
            raise _to_api_error(error, request) from None
        for _ in range(request.n):
            engine_request = EngineCoreRequest(
                request_id=0,  # `EngineClient.add_request` assigns it
                prompt_token_ids=token_ids,
                max_tokens=max_tokens,
                temperature=request.temperature,
                top_p=request.top_p,
                seed=(base_seed + len(engine_requests)) % 2**32,
                return_routing=request.routing,
                cache_salt=cache_salt,
            )
            engine_requests.append(engine_request)
    return engine_requests
