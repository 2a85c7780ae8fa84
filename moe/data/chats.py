"""Converts a row's conversation, in OpenAI's or ShareGPT's form, to the messages that a chat template takes."""

import json
from decimal import Decimal
from typing import Any, NamedTuple

from moe.data.json_rows import JsonNumber

type Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_COPIED_KEYS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")


class Chat(NamedTuple):
    """A conversation in OpenAI's form, and the definitions of the tools that it may call."""

    messages: list[Message]
    tools: list[Any] | None

    def to_json(self) -> str:
        """Returns a serialization that is equal for all file formats."""
        return json.dumps(self, ensure_ascii=False, sort_keys=True, default=str)


def _restore_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restore_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_numbers(item) for item in value]
    return json.loads(str(value)) if isinstance(value, JsonNumber | Decimal) else value


def _decode_json(value: object, description: str) -> Any:
    """Returns `value`, decoded if it is a JSON string, as in a CSV cell."""
    if not isinstance(value, str):
        return _restore_numbers(value)
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{description} must be JSON ({error.msg}); got {value[:40]!r}") from None


def _normalize_keys(message: dict[str, Any]) -> Message:
    return {key.strip().casefold(): value for key, value in message.items() if value is not None}


def is_message_list(value: object) -> bool:
    """Returns whether `value` is a list that starts with a message."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return not _normalize_keys(value[0]).keys().isdisjoint(("role", "from"))


def is_serialized_message_list(value: object) -> bool:
    """Returns whether `value` is the JSON text of a list that starts with a message."""
    try:
        return isinstance(value, str) and value.startswith("[") and is_message_list(json.loads(value))
    except (ValueError, RecursionError):
        return False


def _get_content_text(content: object) -> str:
    """Returns the text of a message's content, which is a string or a list of text parts."""
    if isinstance(content, list):
        return "\n".join(map(_get_content_text, content))  # the separator of vLLM
    if isinstance(content, dict) and content.get("type", "text") in _TEXT_PART_TYPES and "text" in content:
        return _get_content_text(content["text"])
    if not isinstance(content, str | int | float | Decimal):
        raise ValueError(f"a message's content must be text; got {content!r:.60}")
    return str(content).replace("\r\n", "\n")


def _parse_tool_call(call: object) -> dict[str, Any]:
    """Returns `call` with its arguments as an object, which is what chat templates serialize."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or "name" not in function:
        raise ValueError(f"a tool call must name a function; got {call!r:.60}")
    arguments = _decode_json(function.get("arguments"), "a tool call's arguments") or {}
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_message(value: object) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"a message must be an object with role and content, or from and value; got {value!r:.60}")
    fields = _normalize_keys(value)
    speaker = str(fields.get("role", fields.get("from"))).strip().casefold()
    if speaker not in _ROLES:
        raise ValueError(f"a message's role must be one of {', '.join(_ROLES)}; got {value!r:.60}")
    content = _get_content_text(fields.get("content", fields.get("value", "")))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":
        calls = content
        content = ""
    message: Message = {"role": _ROLES[speaker], "content": content}
    message.update({key: fields[key] for key in _COPIED_KEYS if key in fields})
    calls = _decode_json(calls, "tool_calls")
    if calls:
        message["tool_calls"] = [_parse_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    weight = _restore_numbers(fields.get("weight", 1))
    if weight not in (0, 1):
        raise ValueError(f"a message's weight must be 0 or 1; got {weight!r}")
    if weight == 0:
        message["weight"] = 0
    return message


def _is_target(message: Message) -> bool:
    has_content = bool(message["content"].strip()) or "tool_calls" in message
    return message["role"] == "assistant" and "weight" not in message and has_content


def parse_chat(conversation: object, tools: object = None, system_prompt: str = "") -> Chat | None:
    """Returns a row's chat, or None if it has no assistant turn to train on.

    Args:
        conversation: A list of messages, or its JSON text.
        tools: A list of tool definitions, or its JSON text.
        system_prompt: The system message, unless `conversation` starts with one.

    Raises:
        ValueError: If a message is malformed or is not text.
    """
    if conversation is None or isinstance(conversation, str):
        conversation = _decode_json(conversation, "a list of messages") or []
    if not isinstance(conversation, list):
        raise ValueError(f"expected a list of messages; got {conversation!r:.60}")
    messages = [_parse_message(message) for message in conversation]
    if not any(map(_is_target, messages)):
        return None
    if system_prompt.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    tool_list = _decode_json(tools, "tools") or None
    if tool_list is not None and not isinstance(tool_list, list):
        raise ValueError(f"tools must be a list; got {tool_list!r:.60}")
    return Chat(messages, tool_list)
