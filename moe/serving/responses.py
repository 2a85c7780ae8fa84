"""Encodes a request's outputs in the format of the OpenAI API, as one JSON body or as server-sent events."""

import secrets
import time

import msgspec
from msgspec import UNSET, UnsetType

from moe.serving.outputs import CompletionOutput, RequestOutput, RoutingOutput
from moe.serving.protocol import ChatCompletionRequest, GenerationRequest

_DONE_EVENT = b"data: [DONE]\n\n"


class UsageInfo(msgspec.Struct):
    """The token counts of a request."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _AssistantMessage(msgspec.Struct, kw_only=True):
    """The text of a chat choice. A stream has `role` only in the choice's first chunk."""

    role: str | UnsetType = UNSET
    content: str


class _ResponseChoice(msgspec.Struct, kw_only=True):
    """One choice. It has `text` in a completion, `message` in a chat, and `delta` in a streamed chat."""

    index: int
    logprobs: None = None
    finish_reason: str | None
    stop_reason: str | UnsetType = UNSET
    text: str | UnsetType = UNSET
    message: _AssistantMessage | UnsetType = UNSET
    delta: _AssistantMessage | UnsetType = UNSET
    routing: RoutingOutput | UnsetType = UNSET


class _ResponseBody(msgspec.Struct):
    """A complete response, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[_ResponseChoice]
    usage: UsageInfo | UnsetType | None


def encode_event(payload: msgspec.Struct) -> bytes:
    """Returns `payload` as one server-sent event."""
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def _get_object_type(request: GenerationRequest) -> str:
    if not isinstance(request, ChatCompletionRequest):
        return "text_completion"
    return "chat.completion.chunk" if request.stream else "chat.completion"


class ResponseEncoder:
    """Encodes the response to one request, and tracks which parts of a stream have been encoded."""

    def __init__(self, request: GenerationRequest, output: RequestOutput) -> None:
        self._request = request
        self._output = output
        self._is_chat = isinstance(request, ChatCompletionRequest)
        id_prefix = "chatcmpl-" if self._is_chat else "cmpl-"
        self._response_id = id_prefix + secrets.token_hex(12)
        self._object_type = _get_object_type(request)
        self._created_time = int(time.time())
        self._started_indices: set[int] = set()
        self._finished_indices: set[int] = set()

    def compute_usage(self) -> UsageInfo:
        """Returns the token counts so far. Each prompt counts once, regardless of `n`."""
        completions = self._output.completions
        first_completions = completions[:: self._request.n]
        prompt_tokens = sum(len(completion.engine_request.prompt_token_ids) for completion in first_completions)
        completion_tokens = sum(len(completion.token_ids) for completion in completions)
        return UsageInfo(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)

    def _get_length_limit_name(self, completion: CompletionOutput) -> str:
        """Returns the limit that `completion` reached. OpenAI's `finish_reason` is "length" for all of them."""
        output_length = len(completion.token_ids)
        if output_length == self._request.get_max_tokens():
            return "max_tokens"
        if len(completion.engine_request.prompt_token_ids) + output_length == self._output.engine.info.max_model_len:
            return "context_length"
        return "routing_trace_length"

    def _build_choice(self, index: int, completion: CompletionOutput) -> _ResponseChoice:
        """Returns choice `index`, with the text that `completion` has generated since the previous call."""
        choice = _ResponseChoice(index=index, finish_reason=completion.finish_reason)
        text = completion.pop_unsent_text()
        if not self._is_chat:
            choice.text = text
        elif not self._request.stream:
            choice.message = _AssistantMessage(role="assistant", content=text)
        elif index in self._started_indices:
            choice.delta = _AssistantMessage(content=text)
        else:
            choice.delta = _AssistantMessage(role="assistant", content=text)
        self._started_indices.add(index)
        if completion.finish_reason:
            self._finished_indices.add(index)
            if completion.finish_reason == "length":
                choice.stop_reason = self._get_length_limit_name(completion)
            if self._request.routing:
                choice.routing = completion.build_routing_output()
        return choice

    def _build_body(self, choices: list[_ResponseChoice], usage: UsageInfo | UnsetType | None) -> _ResponseBody:
        model_name = self._output.engine.model_name
        return _ResponseBody(self._response_id, self._object_type, self._created_time, model_name, choices, usage)

    def encode_full_response(self) -> bytes:
        """Returns the JSON body for a finished request that is not streaming."""
        choices = [self._build_choice(index, completion) for index, completion in enumerate(self._output.completions)]
        return msgspec.json.encode(self._build_body(choices, self.compute_usage()))

    def encode_new_events(self) -> bytes:
        """Returns the events since the previous call, followed by the end of the stream if all choices finished."""
        stream_options = self._request.stream_options
        include_usage = stream_options is not None and bool(stream_options.include_usage)
        chunk_usage = None if include_usage else UNSET  # null in each chunk before the last, or else omitted
        events = []
        for index, completion in enumerate(self._output.completions):
            is_newly_finished = completion.finish_reason is not None and index not in self._finished_indices
            if completion.has_unsent_text() or is_newly_finished:
                events.append(encode_event(self._build_body([self._build_choice(index, completion)], chunk_usage)))
        if self._output.is_finished():
            if include_usage:
                events.append(encode_event(self._build_body([], self.compute_usage())))
            events.append(_DONE_EVENT)
        return b"".join(events)
