"""Chat templates, rendered as transformers renders them. A template is untrusted code, so it runs in a sandbox."""

import contextlib
import dataclasses
import datetime
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.sandbox
import jinja2.utils
import numpy as np

from moe.errors import InputError
from moe.tokenization.messages import ChatMessage
from moe.tokenization.template_tracing import (
    MARKER_FILTER,
    GenerationExtension,
    LoopInstrumenter,
    Rendering,
    collect_rendering,
    create_marker,
)

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # synonyms in a message, by precedence


class _DictFactory:
    """Replaces Jinja's `dict` global, the class itself, whose unbound methods such as `dict.update` mutate data."""

    def __call__(self, /, *args: Any, **kwargs: object) -> dict[str, object]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Iterable[object], value: object = None) -> dict[object, object]:
        return dict.fromkeys(keys, value)


class _Namespace(jinja2.utils.Namespace):
    """Replaces Jinja's `namespace` global. It rejects names such as `__html__`, which Python or Jinja would call."""

    def __init__(self, /, *args: Any, **kwargs: object) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace attribute cannot start with an underscore; got {name!r}")
        super().__setitem__(name, value)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _serialize_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Returns `value` as JSON. This replaces Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile_template(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationExtension, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _serialize_json
    environment.filters[MARKER_FILTER] = create_marker
    environment.globals["raise_exception"] = _raise_template_error
    environment.globals["dict"] = _DictFactory()
    environment.globals["namespace"] = _Namespace
    tree = LoopInstrumenter().visit(environment.parse(template))
    return environment.from_string(tree.set_environment(environment))


@contextlib.contextmanager
def _translate_template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an expression in a template can raise any exception
        raise InputError(f"the model's chat template failed on these messages: {error}") from None


@functools.lru_cache(maxsize=8)
def get_template_literals(template: str) -> tuple[str, ...]:
    """Returns the raw text and the string constants of `template`."""
    with _translate_template_errors():
        tree = _compile_template(template).environment.parse(template)
    raw_texts = [node.data for node in tree.find_all(jinja2.nodes.TemplateData)]
    constants = [node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)]
    return (*raw_texts, *constants)


def _to_plain_data(value: object, convert_text: Callable[[str], str]) -> Any:
    """Returns `value` in JSON types, with `convert_text` applied to each string that is not a key.

    Any other object becomes its type's name, because the sandbox would let a template call its methods.
    """
    if type(value) is str:
        return convert_text(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        scalar = json.loads(json.dumps(value))  # a subclass, such as an enum, becomes its base type
        return convert_text(scalar) if isinstance(scalar, str) else scalar
    if isinstance(value, Mapping):
        return {_to_plain_data(key, str): _to_plain_data(item, convert_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item, convert_text) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _to_plain_data(dataclasses.asdict(value), convert_text)
    if hasattr(value, "model_dump"):  # a Pydantic model, such as a tool call from OpenAI's client
        return _to_plain_data(value.model_dump(), convert_text)
    return f"<{type(value).__name__}>"


def _normalize_message(message: Mapping[str, object]) -> dict[str, object]:
    """Returns `message` without None values, and with its reasoning under the keys that templates read."""
    entries = {key: value for key, value in message.items() if value is not None}
    reasoning = next((entries[key] for key in _REASONING_KEYS if key in entries), None)
    if reasoning is None:
        return entries
    return {"thinking": reasoning, **entries, "reasoning_content": reasoning}


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A chat template with the values that it is rendered with.

    Attributes:
        source: The source of the Jinja template.
        named_tokens: Template variables such as `bos_token`, with the text of each token.
        convert_text: Applied to each string in the messages and tools.
        date: The ISO date that `strftime_now` formats, or None for the current time.
    """

    source: str
    named_tokens: Mapping[str, str]
    convert_text: Callable[[str], str] = str
    date: str | None = None

    def render_messages(
        self, messages: Sequence[ChatMessage], tools: object = None, *, add_generation_prompt: bool = False
    ) -> Rendering:
        """Renders a conversation.

        Args:
            messages: The conversation. Keys whose value is None are omitted.
            tools: The JSON schemas of the functions that the assistant may call.
            add_generation_prompt: Whether to append the text that starts an assistant turn.

        Raises:
            InputError: If `messages` is empty, a message has no `role`, or the template fails.
        """
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError(
                'messages must be a list of one or more messages like {"role": "user", "content": "Hello"}'
            )
        time = datetime.datetime.fromisoformat(self.date) if self.date else datetime.datetime.now()
        with _translate_template_errors():
            plain_messages = [_normalize_message(_to_plain_data(message, self.convert_text)) for message in messages]
            chunks = _compile_template(self.source).generate(
                messages=plain_messages,
                tools=_to_plain_data(tools, self.convert_text),
                documents=None,
                add_generation_prompt=add_generation_prompt,
                strftime_now=lambda pattern: time.strftime(pattern),
                **self.named_tokens,
            )
            return collect_rendering(chunks, plain_messages)
