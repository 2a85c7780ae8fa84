"""Attributes the output of a chat template to its messages, in one rendering.

Comparing the renderings of a conversation's prefixes takes quadratic time, and fails if a template renders a message
differently once others follow it, as Qwen3's does. Instead, each outermost loop outputs an empty marker before every
iteration and after the last. Jinja yields the markers as separate chunks, and the text is unchanged.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.visitor

MARKER_FILTER = "moe marker"  # not an identifier, so a template cannot name it
_GENERATION_START = "generation"


class Marker(str):
    """An empty chunk of output. `value` is the loop's current item, None after a loop, or `_GENERATION_START`."""

    value: object

    def __new__(cls, value: object) -> Self:
        marker = super().__new__(cls)
        marker.value = value
        return marker

    def __str__(self) -> str:
        return self  # Jinja calls `str` on each output expression


def _build_marker_node(value: jinja2.nodes.Expr, line_number: int) -> jinja2.nodes.Node:
    return jinja2.nodes.Output([jinja2.nodes.Filter(value, MARKER_FILTER, [], [], None, None)]).set_lineno(line_number)


@jinja2.pass_context  # prevents constant folding, which would merge the marker into the adjacent text
def create_marker(context: object, value: object) -> Marker:
    """The filter `MARKER_FILTER`."""
    return Marker(value)


class GenerationExtension(jinja2.ext.Extension):
    """The `{% generation %}` tag, which marks the assistant's text for training and does not change the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        marker = _build_marker_node(jinja2.nodes.Const(_GENERATION_START), line_number)
        return jinja2.nodes.Scope([marker, *body], lineno=line_number)


class LoopInstrumenter(jinja2.visitor.NodeTransformer):
    """Adds markers to the outermost loops of a template's syntax tree."""

    def visit_For(self, loop: jinja2.nodes.For) -> list[jinja2.nodes.Node]:
        if not isinstance(loop.target, jinja2.nodes.Name):
            return [loop]
        loop.body.insert(0, _build_marker_node(jinja2.nodes.Name(loop.target.name, "load"), loop.lineno))
        return [loop, _build_marker_node(jinja2.nodes.Const(None), loop.lineno)]


class MessageSpan(NamedTuple):
    """The offsets of the text that a template outputs for one message."""

    start: int
    end: int
    generation_start: int | None = None  # of the first `{% generation %}` tag


class Rendering(NamedTuple):
    """The output of a template, and the spans by message index. A message that no loop outputs has no span."""

    text: str
    spans: dict[int, MessageSpan]


def collect_rendering(chunks: Iterable[str], messages: Sequence[object]) -> Rendering:
    """Joins the `chunks` that an instrumented template generates for `messages`."""
    indices_by_identity = {id(message): index for index, message in enumerate(messages)}
    texts = []
    iterations: list[tuple[int | None, int]] = []  # the message index and the start offset
    generation_starts: dict[int, int] = {}  # by position in `iterations`
    offset = 0
    for chunk in chunks:
        if not isinstance(chunk, Marker):
            texts.append(chunk)
            offset += len(chunk)
        elif chunk.value == _GENERATION_START:
            generation_starts.setdefault(len(iterations) - 1, offset)
        else:
            iterations.append((indices_by_identity.get(id(chunk.value)), offset))
    text = "".join(texts)
    spans = {}
    for position, (index, start) in enumerate(iterations[:-1]):
        _, end = iterations[position + 1]
        if index is not None and text[start:end].strip():  # a loop that only inspects messages may output whitespace
            spans[index] = MessageSpan(start, end, generation_starts.get(position))
    return Rendering(text, spans)
