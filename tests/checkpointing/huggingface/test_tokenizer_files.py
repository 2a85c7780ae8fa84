"""How a model's tokenizer files combine. The tests marked `transformers` compare the same cases with transformers.

In each fixture, the ids 0, 1 and 2 are `<unk>`, `<s>` and `</s>`. granitemoe has 33 tokens, and `cat` is 19.
"""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.checkpointing.huggingface.pretrained import open_pretrained
from moe.tokenization.serialization import deserialize_tokenizer
from tests.checkpointing.huggingface.cases import copy_fixture_with_overrides, update_json_files

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
GENERATION_CONFIG = "generation_config.json"
BASE_DECODER = {
    str(token_id): {"content": content, "special": True, "normalized": False}
    for token_id, content in enumerate(["<unk>", "<s>", "</s>"])
}


def make_directory(tmp_path, entries_by_file, name="granitemoe", template=None):
    directory = update_json_files(copy_fixture_with_overrides(name, tmp_path), entries_by_file)
    if template is not None:
        (directory / "chat_template.jinja").write_text(template)
    return directory


def open_tokenizer(*arguments, **options):
    return open_pretrained(make_directory(*arguments, **options)).tokenizer


def configure_decoder(**fields):
    return {TOKENIZER_CONFIG: {"added_tokens_decoder": BASE_DECODER | {"33": {"content": "<mat>", **fields}}}}


# The modified files, and the ids of "cat <mat></s>". Without an added token they are 19, 17, 7, 23, 8 and 2.
ADDED_TOKEN_CASES = {
    "decoder": (configure_decoder(), [19, 17, 33, 2]),
    "decoder with lstrip": (configure_decoder(lstrip=True, special=True), [19, 33, 2]),
    "added_tokens.json": ({"added_tokens.json": {"<mat>": 33}}, [19, 17, 33, 2]),
    "decoder over added_tokens.json": (
        {"added_tokens.json": {"<mat>": 33}, TOKENIZER_CONFIG: {"added_tokens_decoder": BASE_DECODER}},
        [19, 17, 7, 23, 8, 2],
    ),
    "named token": ({TOKENIZER_CONFIG: {"pad_token": "<mat>"}}, [19, 17, 33, 2]),
    "additional token": ({SPECIAL_TOKENS_MAP: {"additional_special_tokens": ["<sat>", "<mat>"]}}, [19, 17, 34, 2]),
    "extra token": ({TOKENIZER_CONFIG: {"extra_special_tokens": {"image_token": "<mat>"}}}, [19, 17, 33, 2]),
    "split_special_tokens": (
        {"added_tokens.json": {"<sat>": 33, "<mat>": 34}}
        | {TOKENIZER_CONFIG: {"split_special_tokens": True, "pad_token": "<sat>"}},
        [19, 17, 34, 7, 12, 8],
    ),
}


@pytest.mark.parametrize("case", ADDED_TOKEN_CASES)
def test_added_token_from_any_file_is_one_id(case, tmp_path):
    entries_by_file, expected_ids = ADDED_TOKEN_CASES[case]
    assert open_tokenizer(tmp_path, entries_by_file).encode("cat <mat></s>").tolist() == expected_ids


def test_special_token_ids_include_only_special_added_tokens(tmp_path):
    assert open_tokenizer(tmp_path / "a", configure_decoder(special=True)).special_token_ids == {0, 1, 2, 33}
    assert open_tokenizer(tmp_path / "b", configure_decoder(special=False)).special_token_ids == {0, 1, 2}


# The modified files, and the ids that stop generation. Training appends the first.
EOS_CASES = {
    "generation config over config": (
        {GENERATION_CONFIG: {"eos_token_id": 5}, "config.json": {"eos_token_id": 6}},
        (5,),
    ),
    "config": ({GENERATION_CONFIG: None, "config.json": {"eos_token_id": [6, 7]}}, (6, 7)),
    "tokenizer's token first": ({GENERATION_CONFIG: {"eos_token_id": [5, 2]}}, (2, 5)),
    "special tokens map over tokenizer config": ({SPECIAL_TOKENS_MAP: {"eos_token": "<unk>"}}, (0, 2)),
    "decoder disables special tokens map": (
        {SPECIAL_TOKENS_MAP: {"eos_token": "<unk>"}, TOKENIZER_CONFIG: {"added_tokens_decoder": BASE_DECODER}},
        (2, 0),
    ),
}


@pytest.mark.parametrize("case", EOS_CASES)
def test_eos_ids_follow_file_precedence_and_survive_serialization(case, tmp_path):
    entries_by_file, expected_ids = EOS_CASES[case]
    tokenizer = open_tokenizer(tmp_path, entries_by_file)
    assert tokenizer.eos_token_ids == expected_ids
    assert tokenizer.eos_token_id == expected_ids[0]
    assert deserialize_tokenizer(json.loads(json.dumps(tokenizer.to_json()))) == tokenizer


def test_model_without_declared_eos_or_vocabulary_never_stops(tmp_path):
    files = {GENERATION_CONFIG: None, "config.json": {"eos_token_id": None}}
    assert open_tokenizer(tmp_path, files, "qwen2_moe").eos_token_ids == ()


def test_format_1_tokenizer_keeps_its_special_tokens_and_exports_its_eos(tmp_path):
    files = {GENERATION_CONFIG: {"eos_token_id": 5}, SPECIAL_TOKENS_MAP: {"bos_token": "<unk>", "eos_token": "<unk>"}}
    model = moe.load(make_directory(tmp_path, files))
    assert (model.tokenizer.bos_token_id, model.tokenizer.eos_token_ids) == (0, (5,))
    stored = {"kind": "HubTokenizer", "questions": False, "documents": True, "files": model.tokenizer.files}
    tokenizer = deserialize_tokenizer(stored)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_ids) == (1, (2, 5))
    moe.export(model.replace(tokenizer=tokenizer), tmp_path / "out")
    assert json.loads((tmp_path / "out" / GENERATION_CONFIG).read_text())["eos_token_id"] == [2, 5]
    assert open_pretrained(tmp_path / "out").tokenizer.bos_token_id == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"files": [], "format": 3}, "format 3"), ({"files": [["../config.json", "{}"]]}, "only tokenizer and config")],
)
def test_stored_tokenizer_with_unknown_format_or_file_is_rejected(fields, message):
    with pytest.raises(moe.InputError, match=message):
        deserialize_tokenizer({"kind": "HubTokenizer", **fields})


@pytest.mark.parametrize(
    "template",
    [
        "{{ dict.update(messages[0], content='cat') }}",
        "{{ namespace(_private=1) }}",
        "{% set state = namespace() %}{% set state._private = 1 %}",
        "{{ messages[0].attachment.exists() }}",
    ],
)
def test_chat_template_cannot_mutate_messages_or_call_their_objects(template, tmp_path):
    with pytest.raises(moe.InputError, match="chat template failed"):
        open_tokenizer(tmp_path, {}, template=template).encode_chat([{"role": "sam", "attachment": Path()}])


TURN_TEMPLATE = "{% for message in messages %}{{ message.content }}<mat></s>{% endfor %}"
SANITIZED_CONFIG = configure_decoder()[TOKENIZER_CONFIG] | {"sanitize_control_tokens": True}
# The entries of tokenizer_config.json, the template, the entries of one message, and the expected ids.
CHAT_CASES = {
    "dict and namespace": (
        {},
        "{% set state = namespace(text=dict(a='cat').a) %}{% set state.text = state.text + '1' %}{{ state.text }}",
        {},
        [19, 4],
    ),
    "reasoning alias": ({}, "{{ messages[0].reasoning_content }}", {"reasoning": "cat"}, [19]),
    "unsanitized": (configure_decoder()[TOKENIZER_CONFIG], TURN_TEMPLATE, {"content": "<s><mat>"}, [1, 33, 33, 2]),
    "sanitized": (SANITIZED_CONFIG, TURN_TEMPLATE, {"content": "<s>cat<mat>"}, [7, 12, 8, 19, 7, 23, 8, 33, 2]),
    "marker in message": (SANITIZED_CONFIG, TURN_TEMPLATE, {"content": "<\U000f0001s>"}, [7, 12, 8, 33, 2]),
    "chat_control_tokens": (
        SANITIZED_CONFIG | {"chat_control_tokens": []},
        TURN_TEMPLATE,
        {"content": "<s><mat>"},
        [7, 12, 8, 33, 33, 2],
    ),
}


@pytest.mark.parametrize("case", CHAT_CASES)
def test_chat_ids(case, tmp_path):
    settings, template, entries, expected_ids = CHAT_CASES[case]
    tokenizer = open_tokenizer(tmp_path, {TOKENIZER_CONFIG: settings}, template=template)
    assert tokenizer.encode_chat([{"role": "user", **entries}]).tolist() == expected_ids


def test_no_sanitized_message_produces_a_control_token(tmp_path):
    tokenizer = open_tokenizer(tmp_path, {TOKENIZER_CONFIG: SANITIZED_CONFIG}, template=TURN_TEMPLATE)

    @given(st.lists(st.sampled_from(["<", "s>", "<s>", "</s>", "<mat>", "mat>", "\U000f0000", "\U000f0001"])))
    def check_message(fragments):
        ids = tokenizer.encode_chat([{"role": "user", "content": "".join(fragments)}]).tolist()
        assert [token_id for token_id in ids if token_id in (0, 1, 2, 33)] == [33, 2]

    check_message()


@pytest.mark.parametrize(
    "settings", [{"additional_special_tokens": "<mat>"}, {"added_tokens_decoder": {"33": {"text": "<mat>"}}}]
)
def test_malformed_added_tokens_are_rejected(settings, tmp_path):
    with pytest.raises(moe.InputError, match=r"additional_special_tokens must be a list|added tokens are invalid"):
        open_tokenizer(tmp_path, {TOKENIZER_CONFIG: settings}).encode("cat")


@pytest.mark.transformers
@pytest.mark.parametrize("case", ADDED_TOKEN_CASES)
def test_expected_added_token_ids_match_transformers(case, tmp_path):
    transformers = pytest.importorskip("transformers")
    entries_by_file, expected_ids = ADDED_TOKEN_CASES[case]
    reference = transformers.AutoTokenizer.from_pretrained(make_directory(tmp_path, entries_by_file))
    assert reference("cat <mat></s>").input_ids == expected_ids


@pytest.mark.transformers
@pytest.mark.parametrize("case", EOS_CASES)
def test_special_tokens_match_transformers(case, tmp_path):
    transformers = pytest.importorskip("transformers")
    entries_by_file, expected_ids = EOS_CASES[case]
    directory = make_directory(tmp_path, entries_by_file)
    stop_ids = transformers.AutoModelForCausalLM.from_pretrained(directory).generation_config.eos_token_id
    assert set(stop_ids if isinstance(stop_ids, list) else [stop_ids]) == set(expected_ids)
    messages = [{"role": "sam", "content": "cat"}]  # the template writes `bos_token` and `eos_token`
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    expected_chat = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert open_pretrained(directory).tokenizer.encode_chat(messages).tolist() == expected_chat


@pytest.mark.transformers
@pytest.mark.parametrize("case", CHAT_CASES)
def test_expected_chat_ids_match_transformers(case, tmp_path):
    transformers = pytest.importorskip("transformers")
    settings, template, entries, expected_ids = CHAT_CASES[case]
    directory = make_directory(tmp_path, {TOKENIZER_CONFIG: settings}, template=template)
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    assert reference.apply_chat_template([{"role": "user", **entries}])["input_ids"] == expected_ids


@pytest.mark.transformers
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "llama"])
@pytest.mark.parametrize(
    ("vocabulary_fixture", "settings"),
    [
        ("granitemoe", {"tokenizer_class": None}),
        ("granitemoe", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("granitemoe", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("granitemoe", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("granitemoe", {"tokenizer_class": "GPTNeoXTokenizerFast"}),
        ("granitemoe", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", {"sanitize_control_tokens": True}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
    ],
)
def test_tokenizer_class_matches_transformers(family, vocabulary_fixture, settings, tmp_path):
    transformers = pytest.importorskip("transformers")
    directory = copy_fixture_with_overrides(family, tmp_path / "model")
    tokenizer_directory = make_directory(tmp_path, {TOKENIZER_CONFIG: settings}, vocabulary_fixture)
    for path in [*tokenizer_directory.glob("tokenizer*.json"), *tokenizer_directory.glob("*.jinja")]:
        path.replace(directory / path.name)
    tokenizer = open_pretrained(directory).tokenizer
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    for text in ['a cat  12 "<s>" mats\n\n 4', " cate\N{COMBINING ACUTE ACCENT}</s>a<|endoftext|><|padding|>"]:
        ids = reference(text).input_ids
        assert tokenizer.encode_prompt(text).tolist() == ids
        assert tokenizer.decode(ids) == reference.decode(ids)
        messages = [{"role": "sam", "content": text}]
        expected_chat = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode_chat(messages).tolist() == expected_chat
    assert tokenizer.special_token_ids == set(reference.all_special_ids)
