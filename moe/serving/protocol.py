"""The request bodies of OpenAI's completion and chat APIs. A parameter that the server would ignore is rejected."""

import codecs
import re
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

from moe.serving.errors import APIError

MAX_CHOICE_COUNT = 32  # in one request: the number of prompts times `n`
_DEFAULT_COMPLETION_MAX_TOKENS = 16  # OpenAI's default

type RequestPrompt = str | list[int] | list[dict[str, str]]  # text, token ids or chat messages

type _TokenCount = Annotated[int, Meta(ge=1)]
type _EmptyList = Annotated[tuple[Any, ...], Meta(max_length=0)]
type _StopString = Annotated[str, Meta(min_length=1, max_length=1000)]

# Unsupported parameters that clients send by default, each with the value at which it has no effect.
_NO_OP_VALUES: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "suffix": "",
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
    "top_logprobs": 0,
    "parallel_tool_calls": False,
}

# Matches the path or the field name at the end of a msgspec validation message.
_ERROR_LOCATION_PATTERN = re.compile(r"`\$\.([^`]*)`$|field `(\w+)`$")


class _StrictStruct(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _StreamOptions(_StrictStruct):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _TextPart(_StrictStruct):
    type: Literal["text"]
    text: str


class _ChatMessage(_StrictStruct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    # Clients include these two fields when they send an earlier assistant message back.
    tool_calls: _EmptyList = ()
    annotations: _EmptyList = ()

    def to_template_message(self) -> dict[str, str]:
        """Returns the message as the `role` and `content` dict that a chat template expects."""
        role = "system" if self.role == "developer" else self.role
        if isinstance(self.content, str):
            return {"role": role, "content": self.content}
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class GenerationRequest(_StrictStruct, kw_only=True):
    """The parameters that completion requests and chat requests have in common."""

    model: str | None = None
    max_tokens: _TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICE_COUNT)] = 1
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str = ""  # determines the cache salt, because a fast response reveals a prefix-cache hit
    routing: bool = False

    def get_prompts(self) -> list[RequestPrompt]:
        """Returns the prompts of the request. The response has `n` choices for each prompt."""
        raise NotImplementedError

    def get_max_tokens(self) -> int | None:
        """Returns `max_tokens` or the endpoint's default. None means the rest of the context."""
        return self.max_tokens


class CompletionRequest(GenerationRequest, kw_only=True):
    """The body of `POST /v1/completions`."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]

    def get_prompts(self) -> list[RequestPrompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        item_types = set(map(type, self.prompt))
        if len(item_types) > 1:
            raise APIError(400, "invalid_value", "prompt must be text, token ids, or a list of either", "prompt")
        if item_types == {int}:
            return [cast(list[int], self.prompt)]
        return cast(list[RequestPrompt], self.prompt)

    def get_max_tokens(self) -> int:
        return self.max_tokens or _DEFAULT_COMPLETION_MAX_TOKENS


class ChatCompletionRequest(GenerationRequest, kw_only=True):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[_ChatMessage], Meta(min_length=1)]
    max_completion_tokens: _TokenCount | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is None:
            self.max_tokens = self.max_completion_tokens
        elif self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError(
                f"max_tokens={self.max_tokens} and max_completion_tokens={self.max_completion_tokens} differ"
            )

    def get_prompts(self) -> list[RequestPrompt]:
        return [[message.to_template_message() for message in self.messages]]


def _drop_null_fields(fields: dict[str, object]) -> dict[str, object]:
    """Returns `fields` without its null values, which the API treats as omitted."""
    return {name: value for name, value in fields.items() if value is not None}


def _decode_fields(body: bytes) -> dict[str, object]:
    """Decodes the JSON object in `body`, without the null fields of the object and of its chat messages."""
    try:
        fields = _drop_null_fields(msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict))
    except (ValueError, RecursionError) as error:
        raise APIError(400, "invalid_json", f"the body must be a JSON object in UTF-8: {error}") from None
    messages = fields.get("messages")
    if isinstance(messages, list):
        fields["messages"] = [
            _drop_null_fields(message) if isinstance(message, dict) else message for message in messages
        ]
    return fields


def _check_no_op_parameter(name: str, value: object) -> None:
    """Raises `APIError` unless the unsupported parameter `name` has a `value` at which it has no effect."""
    if name not in _NO_OP_VALUES:
        raise APIError(400, "unsupported_parameter", f"this server does not support {name}", name)
    if name == "tool_choice" and value == "auto":  # has no effect, because `tools` must be empty
        return
    no_op_value = _NO_OP_VALUES[name]
    if value != no_op_value or isinstance(value, bool) != isinstance(no_op_value, bool):  # 0 == False in Python
        no_op_json = msgspec.json.encode(no_op_value).decode()
        raise APIError(400, "unsupported_value", f"this server supports {name} only as {no_op_json}", name)


def _find_invalid_parameter(error: msgspec.ValidationError) -> str | None:
    """Returns the parameter that `error` names, or None if it names none."""
    match = _ERROR_LOCATION_PATTERN.search(str(error))
    if match is None:
        return None
    return match[1] or match[2]


def parse_request(request_type: type[GenerationRequest], body: bytes) -> GenerationRequest:
    """Decodes and validates the JSON `body` as a `request_type`.

    Raises:
        APIError: With status 400, if the body is malformed, or a parameter is invalid or unsupported.
    """
    supported_fields = {}
    for name, value in _decode_fields(body).items():
        if name in request_type.__struct_fields__:
            supported_fields[name] = value
        else:
            _check_no_op_parameter(name, value)
    try:
        request = msgspec.convert(supported_fields, request_type)
    except msgspec.ValidationError as error:
        raise APIError(400, "invalid_value", str(error), _find_invalid_parameter(error)) from None
    if request.stream_options and not request.stream:
        raise APIError(400, "invalid_value", "stream_options requires stream=true", "stream_options")
    choice_count = request.n * len(request.get_prompts())
    if choice_count > MAX_CHOICE_COUNT:
        message = f"the number of prompts times n must be at most {MAX_CHOICE_COUNT}; got {choice_count:,}"
        raise APIError(400, "invalid_value", message, "prompt")
    return request
