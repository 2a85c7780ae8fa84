"""Selects the fields of a table's row, and converts their values to a record."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from moe.config.schema import DataConfig
from moe.data.chats import Message, is_message_list, is_serialized_message_list, parse_chat
from moe.data.formats import MAX_ROW_CHARS, ROW_LIMIT_MESSAGE
from moe.data.json_rows import JsonNumber

type RecordType = Literal["plain text", "questions", "chats"]

MAX_REPORTED_FIELDS = 8
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_MIN_POSITIONAL_EXPONENT = -30
_LETTER = re.compile(r"[^\W\d_]")


class Record(NamedTuple):
    """A row of a table, or a chunk of a text file."""

    question: str | None  # None for plain text and for a chat
    text: str  # the plain text or the answer, which is included in the loss; for a chat, its JSON
    messages: list[Message] | None = None  # None unless the row is a chat
    tools: list[Any] | None = None

    @property
    def record_type(self) -> RecordType:
        if self.messages is not None:
            return "chats"
        return "plain text" if self.question is None else "questions"


class MissingFieldError(ValueError):
    """A row that lacks the configured fields."""


class Layout(NamedTuple):
    """The keys of a row that are read."""

    text_keys: tuple[str, ...]  # of the plain text, the answer or the messages
    question_keys: tuple[str, ...] = ()
    is_chat: bool = False  # if false, a single text key may still hold a list of messages
    tools_key: str | None = None
    system_key: str | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.question_keys, *self.text_keys)

    @property
    def chat_keys(self) -> tuple[str, ...]:
        """The keys that are also read if the row is a chat."""
        return tuple(key for key in (self.tools_key, self.system_key) if key is not None)


def _find_key(keys: Sequence[str], field_name: str) -> str | None:
    """Returns the key that equals `field_name`, or else matches it ignoring case and outer whitespace."""
    if field_name in keys:
        return field_name
    matching_keys = [key for key in keys if key.strip().casefold() == field_name.strip().casefold()]
    if len(matching_keys) > 1:
        raise ValueError(f"both {matching_keys[0]!r} and {matching_keys[1]!r} match the field {field_name!r}")
    return matching_keys[0] if matching_keys else None


def find_keys(keys: Sequence[str], setting: str) -> tuple[str, ...]:
    """Returns the key named `setting`, or else those of its comma-separated names, or () if one is missing."""
    for names in ([setting], setting.split(",")):
        matches = [key for name in names if (key := _find_key(keys, name)) is not None]
        if len(matches) == len(names):
            return tuple(matches)
    return ()


def select_layout(keys: Sequence[str], config: DataConfig) -> Layout:
    """Returns what to read from a row with `keys`: a renamed text field, or else a question, plain text or a chat."""
    text_keys = find_keys(keys, config.text_field)
    question_keys = find_keys(keys, config.question_field)
    answer_keys = find_keys(keys, config.answer_field)
    received = f"got {list(keys)[:MAX_REPORTED_FIELDS]}"
    if not text_keys or config.text_field == DataConfig.text_field:
        if question_keys and answer_keys:
            return Layout(answer_keys, question_keys)
        default_fields = (DataConfig.question_field, DataConfig.answer_field)
        if (config.question_field, config.answer_field) != default_fields and (question_keys or answer_keys):
            setting = "answer_field" if question_keys else "question_field"
            raise MissingFieldError(f"{setting}={getattr(config, setting)!r} matches no field; {received}")
    chat_keys = () if text_keys else next(filter(None, (find_keys(keys, name) for name in _CHAT_FIELDS)), ())
    if not text_keys and not chat_keys:
        raise MissingFieldError(
            f"expected the field {config.text_field!r}, or {config.question_field!r} and {config.answer_field!r}, or "
            f"'messages' or 'conversations'; {received}; set other names with text_field, question_field and "
            "answer_field"
        )
    return Layout(text_keys or chat_keys, (), bool(chat_keys), _find_key(keys, "tools"), _find_key(keys, "system"))


def select_pair_layout(keys: Sequence[str]) -> Layout:
    """Returns the layout that reads the fields `a` and `b` of a paraphrase pair as a question and its answer."""
    pair_keys = find_keys(keys, "a,b")
    if len(pair_keys) != 2:
        raise MissingFieldError(f"a pair must have the fields 'a' and 'b'; got {list(keys)[:MAX_REPORTED_FIELDS]}")
    return Layout(pair_keys[1:], pair_keys[:1])


def _to_text(value: object, key: str) -> str:
    """Returns the text of the field `key`: "" for null, and the lines of a list."""
    if isinstance(value, str):
        return str(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and not any(isinstance(item, dict | list | tuple) for item in value):
        return "\n".join(_to_text(item, key) for item in value if item is not None)
    if isinstance(value, dict | list):
        raise ValueError(f"the field {key!r} must be a string, a number or a list of them; got {value!r:.60}")
    if isinstance(value, Decimal) and _MIN_POSITIONAL_EXPONENT < value.adjusted() < 0:
        return f"{value:f}"  # str gives 1E-7 for 0.0000001
    if isinstance(value, bytes):
        return value.decode()
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _join_fields(row: Mapping[str, object], keys: Sequence[str]) -> str:
    """Returns the non-empty values of `keys` on separate lines, with LF line endings."""
    return "\n".join(filter(None, [_to_text(row[key], key) for key in keys])).replace("\r\n", "\n")


def _parse_unchecked_record(row: Mapping[str, object], layout: Layout, *, has_json_cells: bool) -> Record | None:
    if layout.question_keys:
        question = _join_fields(row, layout.question_keys)
        answer = _join_fields(row, layout.text_keys)
        return Record(question, answer) if question.strip() and answer else None
    value = row[layout.text_keys[0]] if len(layout.text_keys) == 1 else None
    if layout.is_chat or is_message_list(value) or (has_json_cells and is_serialized_message_list(value)):
        tools = None if layout.tools_key is None else row[layout.tools_key]
        system_prompt = "" if layout.system_key is None else _join_fields(row, [layout.system_key])
        chat = parse_chat(value, tools, system_prompt)
        return None if chat is None else Record(None, chat.to_json(), chat.messages, chat.tools)
    text = _join_fields(row, layout.text_keys)
    return Record(None, text) if text else None


def parse_record(row: Mapping[str, object], layout: Layout, *, has_json_cells: bool) -> Record | None:
    """Returns `row` as a record, or None if a value is empty or null, or if a chat has no assistant turn.

    Args:
        row: The values by key.
        layout: The keys to read.
        has_json_cells: Whether a string in a text field may be the JSON of a chat, as in a CSV file.

    Raises:
        ValueError: If a value is not text, or the record is too long.
    """
    record = _parse_unchecked_record(row, layout, has_json_cells=has_json_cells)
    if record is not None:
        content = (record.question or "") + record.text
        if len(content) > MAX_ROW_CHARS:
            raise ValueError(ROW_LIMIT_MESSAGE)
        content.encode()  # raises for an unpaired surrogate escape such as \ud83d
    return record


def contains_text(value: object) -> bool:
    """Returns whether `value` has a string with a letter, at any depth."""
    values = [value]
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) and not isinstance(value, JsonNumber) and _LETTER.search(value):
            return True
    return False
