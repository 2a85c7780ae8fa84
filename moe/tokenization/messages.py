"""Chat messages, and the chat template of a model that has none."""

import json
from collections.abc import Mapping

type ChatMessage = Mapping[str, object]  # such as {"role": "user", "content": "Hello"}

_DEFAULT_TEMPLATE_BODY = r"""{{- prefix }}
{%- if tools %}{{ "<|tools|>\n" + tools | tojson + "\n" }}{% endif %}
{%- for message in messages %}
    {{- "<|" + message.role + "|>\n" }}
    {%- if message.reasoning_content %}{{ "<think>" + message.reasoning_content + "</think>" }}{% endif %}
    {{- message.content or "" }}
    {%- for call in message.tool_calls or [] %}
        {{- "<tool_call>" + (call.function or call) | tojson + "</tool_call>" }}
    {%- endfor %}
    {{- (end_token if message.role == "assistant" else "") + "\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|assistant|>\n" }}{% endif %}"""


def build_default_template(prefix: str, end_token: str) -> str:
    """Returns a chat template that starts with the text `prefix`, and ends each assistant turn with `end_token`."""
    literals = json.dumps([prefix, end_token], ensure_ascii=False)
    return f"{{% set prefix, end_token = {literals} %}}\n{_DEFAULT_TEMPLATE_BODY}"


def build_question_messages(question: str, answer: str) -> list[ChatMessage]:
    """Returns a question row as a conversation of one user turn and one assistant turn."""
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
