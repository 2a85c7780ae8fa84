"""Small chat templates in the styles of published models, and a byte-level tokenizer to use them with."""

import json
from typing import NamedTuple

from moe.tokenization.huggingface import HuggingFaceTokenizer
from tests.stand_ins import build_tokenizer_json

# Each joins the end of a role header with the start of some contents.
MERGES = [("Ċ", "Ċ"), ("Ċ", "Ġ"), ("Ġ", "a")]
ADDED_TOKENS = ["<s>", "</s>", "<|header|>", "<|eot|>", "<|user|>", "<|assistant|>", "<|observation|>"]


class Style(NamedTuple):
    """A template, the tokens that stop generation, and the text that the assistant generates for some content."""

    template: str
    eos_tokens: list[str]
    target_format: str
    strips_content: bool = False


CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
CHATML_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
STYLES = {
    "smollm2": Style(
        "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n"
        "{% endif %}" + CHATML_TURN + "{% endfor %}" + CHATML_PROMPT,
        ["<|im_end|>"],
        "{}<|im_end|>",
    ),
    "granite": Style(
        "<|header|>system<|eot|>Date: {{ strftime_now('%Y-%m-%d') }}</s>\n"
        "{% if tools %}<|header|>tools<|eot|>{{ tools | tojson }}</s>\n{% endif %}"
        "{% for m in messages %}<|header|>{{ m.role }}<|eot|>{{ m.content }}</s>\n"
        "{% if loop.last and add_generation_prompt %}<|header|>assistant<|eot|>{% endif %}{% endfor %}",
        ["</s>"],
        "{}</s>",
    ),
    "llama3": Style(
        "{% for m in messages %}{% set turn = '<|header|>' + m.role + '\n\n' + m.content | trim + '<|eot|>' %}"
        "{{ (bos_token if loop.first else '') + turn }}{% endfor %}"
        "{% if add_generation_prompt %}<|header|>assistant\n\n{% endif %}",
        ["</s>", "<|eot|>"],
        "{}<|eot|>",
        strips_content=True,
    ),
    "mixtral": Style(
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('roles must alternate') }}{% elif m.role == 'user' %}"
        "{{ ' [INST] ' + m.content | trim + ' [/INST]' }}{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}"
        "{% endfor %}",
        ["</s>"],
        " {}</s>",
        strips_content=True,
    ),
    "olmoe": Style(
        "{{ eos_token }}{% for m in messages %}\n{% if m.role == 'assistant' %}\n"
        "{{ '<|assistant|>\n' + m.content + eos_token }}\n{% else %}\n{{ '<|user|>\n' + m.content }}\n{% endif %}\n"
        "{% if loop.last and add_generation_prompt %}\n<|assistant|>\n{% endif %}\n{% endfor %}",
        ["</s>"],
        "{}</s>",
    ),
    "glm": Style(
        "<s>{% for m in messages %}{% if m.role == 'tool' %}<|observation|>{% else %}<|{{ m.role }}|>{% endif %}"
        "{{ ('\n<think></think>' if m.role == 'assistant' else '\n') + m.content | trim }}"
        "{% for call in m.tool_calls %}<call>{{ call.function.name }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}",
        ["</s>", "<|user|>", "<|observation|>"],
        "\n<think></think>{}<|user|>",
        strips_content=True,
    ),
    "header in the user's turn": Style(
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        ["</s>"],
        "{}</s>",
    ),
    "generation tag": Style(
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>\n{% endfor %}",
        ["</s>"],
        "{}</s>",
    ),
    "loop over indices": Style(
        "{% for i in range(messages | length) %}{% set m = messages[i] %}"
        + CHATML_TURN
        + "{% endfor %}"
        + CHATML_PROMPT,
        ["<|im_end|>"],
        "{}<|im_end|>",
    ),
}
# It prints reasoning only after the last user message, so a longer conversation changes earlier turns.
QWEN3 = Style(
    "{% set state = namespace(last_user=0) %}{% for m in messages %} {% if m.role == 'user' %}"
    "{% set state.last_user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.index0 > state.last_user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    + CHATML_PROMPT,
    ["<|im_end|>"],
    "<think></think>{}<|im_end|>",
)


def build_tokenizer(template, eos_tokens):
    """Returns a tokenizer with `template`, or with none if it is None, whose generation stops at `eos_tokens`."""
    spec = build_tokenizer_json()
    vocab = spec["model"]["vocab"]
    for token in [*map("".join, MERGES), *ADDED_TOKENS]:
        vocab[token] = len(vocab)
    spec["model"]["merges"] = MERGES
    spec["pre_tokenizer"] = spec["pre_tokenizer"] | {"use_regex": False}
    spec["added_tokens"] += [spec["added_tokens"][0] | {"id": vocab[text], "content": text} for text in ADDED_TOKENS]
    contents = {
        "config.json": {"vocab_size": len(vocab), "eos_token_id": [vocab[token] for token in eos_tokens]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": template,
        },
        "tokenizer.json": spec,
    }
    return HuggingFaceTokenizer(tuple((name, json.dumps(content)) for name, content in contents.items()))
