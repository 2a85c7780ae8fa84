"""The ids and the loss mask of a conversation."""

import dataclasses
import functools
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe
from moe.tokenization.bpe import train_bpe
from moe.tokenization.conversion import build_export_files, to_huggingface_tokenizer
from moe.tokenization.huggingface import HuggingFaceTokenizer
from moe.tokenization.prompt_format import fit_prompt_format
from moe.tokenization.tokenizer import ByteTokenizer
from tests.tokenization.chat_templates import QWEN3, STYLES, build_tokenizer

TOOL_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
FRAGMENTS = ["a", "é", " ", "\n", "assistant\n", "[/INST]", "<|assistant|>", "<|user|>", "<|im_end|>", "</s>"]


@functools.cache
def get_tokenizer(style_name):
    style = QWEN3 if style_name == "qwen3" else STYLES[style_name]
    return build_tokenizer(style.template, style.eos_tokens)


def make_messages(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


def decode_targets(tokenizer, messages, tools=None):
    """Returns the text of each run of consecutive targets."""
    ids, loss_mask = tokenizer.encode_conversation(messages, tools)
    runs = itertools.groupby(zip(ids.tolist(), loss_mask, strict=True), key=lambda pair: pair[1])
    reader = to_huggingface_tokenizer(tokenizer, tokenizer.vocab_size)
    return [reader.decode([token_id for token_id, _ in run]) for is_target, run in runs if is_target]


def write_tokenizer(tokenizer, directory):
    """Writes the tokenizer files of an export to `directory`."""
    converted = to_huggingface_tokenizer(tokenizer, tokenizer.vocab_size)
    hf_config = converted.read_json_file("config.json") | {"model_type": "llama"}
    for name, text in build_export_files(converted, hf_config).items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory


def fit_to_chats(tokenizer):
    return fit_prompt_format(tokenizer, ["chats"], [], use_chat_template=True)[0]


@pytest.mark.parametrize("style_name", STYLES)
@settings(max_examples=20)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join), min_size=1, max_size=3))
def test_targets_are_assistant_contents_and_end_tokens(style_name, contents):
    style = STYLES[style_name]
    messages = make_messages(*(content for content in contents for _ in range(2)))  # each answer repeats its question
    targets = decode_targets(get_tokenizer(style_name), messages)
    assert len(targets) == len(contents)
    for target, content in zip(targets, contents, strict=True):
        expected = style.target_format.format(content.strip() if style.strips_content else content)
        # The token that joins a header's newline with leading whitespace is a target.
        assert target == expected or (content[:1].isspace() and target == "\n" + expected)


def test_reasoning_and_tool_calls_are_targets_where_template_prints_them():
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "first", "reasoning_content": "dropped"},
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": None, "reasoning_content": "kept", "tool_calls": [TOOL_CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "last"},
    ]
    assert decode_targets(get_tokenizer("qwen3"), messages) == [
        "first<|im_end|>",
        '<think>kept</think><call>{"name": "add", "arguments": {"a": 1}}<|im_end|>',
        "<think></think>last<|im_end|>",
    ]


@pytest.mark.parametrize("following_messages", [[], [{"role": "tool", "content": "2"}]])
def test_next_role_header_ends_tool_call_without_end_token(following_messages):
    messages = [*make_messages("q"), {"role": "assistant", "tool_calls": [TOOL_CALL]}, *following_messages]
    assert decode_targets(get_tokenizer("glm"), messages) == ["\n<think></think><call>add<|observation|>"]


@pytest.mark.parametrize("style_name", ["smollm2", "glm"])
def test_turn_with_weight_zero_has_no_targets(style_name):
    messages = make_messages("q", "first", "q", "second", "q")
    messages[1]["weight"] = 0
    assert decode_targets(get_tokenizer(style_name), messages) == [STYLES[style_name].target_format.format("second")]


@pytest.mark.parametrize("style_name", ["smollm2", "llama3"])
def test_text_before_opening_assistant_turn_is_not_target(style_name):
    messages = make_messages("q", "hello", "q", "bye")[1:]
    expected = [STYLES[style_name].target_format.format(content) for content in ("hello", "bye")]
    assert decode_targets(get_tokenizer(style_name), messages) == expected


@pytest.mark.parametrize("style_name", ["smollm2", "glm", "qwen3"])
def test_tokenized_text_is_linear_in_turn_count(style_name, monkeypatch):
    tokenizer = dataclasses.replace(get_tokenizer(style_name))
    lengths = []
    encode = HuggingFaceTokenizer.encode
    monkeypatch.setattr(HuggingFaceTokenizer, "encode", lambda *args: lengths.append(len(args[1])) or encode(*args))
    messages = make_messages(*["some words"] * 200)
    tokenizer.encode_conversation(messages)
    assert sum(lengths) < 4 * len(tokenizer.render_chat(messages))


@pytest.mark.parametrize(
    ("style_name", "messages", "message"),
    [
        ("mixtral", make_messages("q", "a")[::-1], "roles must alternate"),
        (
            "smollm2",
            [*make_messages("q"), {"role": "assistant", "tool_calls": [TOOL_CALL]}],
            "message 1 has tool_calls",
        ),
    ],
)
def test_conversation_that_template_cannot_represent_is_rejected(style_name, messages, message):
    with pytest.raises(moe.InputError, match=message):
        get_tokenizer(style_name).encode_conversation(messages)


def test_turn_end_that_does_not_stop_base_model_becomes_eos_token(tmp_path):
    base = build_tokenizer(STYLES["smollm2"].template, ["</s>"])
    assert decode_targets(base, make_messages("q", "a")) == ["a<|im_end|>"]
    tokenizer = fit_to_chats(base)
    assert tokenizer.decode(tokenizer.eos_token_ids) == "</s><|im_end|>"
    exported_config = json.loads((write_tokenizer(tokenizer, tmp_path) / "config.json").read_text())
    assert exported_config["eos_token_id"] == list(tokenizer.eos_token_ids)


WITHOUT_TEMPLATE = {
    "bytes": (ByteTokenizer(), "<|moe_end|>"),
    "bpe": (train_bpe(["user assistant"] * 2, 280), "<|moe_end|>"),
    "pretrained": (build_tokenizer(None, ["</s>"]), "</s>"),
}


@pytest.mark.parametrize("name", WITHOUT_TEMPLATE)
def test_model_without_template_gets_default_template(name):
    base, end_token = WITHOUT_TEMPLATE[name]
    tokenizer = fit_to_chats(base)
    messages = make_messages("q", "a", "q", "b")
    messages[1] |= {"reasoning_content": "r", "tool_calls": [TOOL_CALL]}
    first_target = '<think>r</think>a<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    assert decode_targets(tokenizer, messages, TOOLS) == [first_target + end_token, "b" + end_token]
    ids, _ = tokenizer.encode_conversation(messages)
    assert ids.tolist()[:-3] == tokenizer.encode_chat(messages[:3]).tolist()
    assert tuple(ids[: len(base.document_prefix_ids)]) == base.document_prefix_ids
    assert ids[-2] == base.eos_token_id
    with pytest.raises(moe.InputError, match="no chat template"):
        base.encode_chat(messages)


@pytest.mark.transformers
@pytest.mark.parametrize("name", [*STYLES, "qwen3", *WITHOUT_TEMPLATE])
def test_conversation_ids_match_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = fit_to_chats(WITHOUT_TEMPLATE[name][0] if name in WITHOUT_TEMPLATE else get_tokenizer(name))
    reference = transformers.AutoTokenizer.from_pretrained(write_tokenizer(tokenizer, tmp_path))
    messages = make_messages("a q ", "\n a</s>", "", " é")
    expected_ids = reference.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    if name == "glm":
        expected_ids += reference.encode("<|user|>", add_special_tokens=False)
    assert tokenizer.encode_conversation(messages, TOOLS)[0].tolist() == expected_ids
