"""Resolves a model's tokenizer files as transformers' `AutoTokenizer` does. `tokenizer.json` is only one input."""

import functools
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, cast

from moe.errors import InputError
from moe.tokenization.backend import TokenizerSpec
from moe.tokenization.huggingface_classes import DEFAULT_TOKENS, apply_tokenizer_class, select_tokenizer_class

MODEL_CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
SPEC_FILE = "tokenizer.json"
# The order is that of `HuggingFaceTokenizer.files`, whose hash identifies the tokenizer in manifests.
ESSENTIAL_FILES = (
    MODEL_CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    CHAT_TEMPLATE_FILE,
    SPEC_FILE,
)
FILE_PATTERNS = (*ESSENTIAL_FILES, ADDED_TOKENS_FILE, "additional_chat_templates/*.jinja")
# An export stores these boolean fields of `Tokenizer` in `tokenizer_config.json`.
CONFIG_KEYS_BY_FIELD = {"questions": "moe_questions", "chat_questions": "moe_chat_questions"}

# transformers assigns ids in this order to the named tokens that are not in the vocabulary.
_STANDARD_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip")

type AddedToken = dict[str, Any]  # an entry of `added_tokens` in tokenizer.json


def select_tokenizer_files(names: Collection[str], tokenizer_config: Mapping[str, object]) -> list[str]:
    """Returns the relative paths in `names` that match `FILE_PATTERNS` and that `tokenizer_config` leaves in use."""
    selected_names = [
        name
        for pattern in FILE_PATTERNS
        for name in sorted(names)
        if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") and "\\" not in name
    ]
    if "added_tokens_decoder" in tokenizer_config:
        return [name for name in selected_names if name != ADDED_TOKENS_FILE]
    return selected_names


def get_named_tokens(settings: Mapping[str, object]) -> dict[str, str]:
    """Returns the text of each entry of `settings` whose key ends in `_token`, such as `bos_token`."""
    named_tokens = {}
    for key, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            named_tokens[key] = text
    return named_tokens


def _get_token_list(settings: Mapping[str, object], key: str) -> list[object]:
    tokens = settings.get(key) or []
    if not isinstance(tokens, list):
        raise InputError(f"the tokenizer's {key} must be a list of tokens; got {tokens!r}")
    return tokens


def _parse_added_token(entry: str | Mapping[str, Any], *, is_special: bool = False) -> AddedToken:
    """Returns `entry`, which is a token's text or its fields, with transformers' default for each missing field."""
    fields = {"content": entry} if isinstance(entry, str) else entry
    is_special = is_special or bool(fields.get("special"))
    return {
        "content": fields["content"],
        **{flag: bool(fields.get(flag)) for flag in _MATCHING_FLAGS},
        "normalized": bool(fields.get("normalized", not is_special)),
        "special": is_special,
    }


def _get_model_vocabulary(spec: TokenizerSpec) -> dict[str, int]:
    """Returns the id of each token of `spec["model"]`. A Unigram model lists pairs of a token and its score."""
    vocabulary = cast(dict[str, int] | list[tuple[str, float]], spec["model"]["vocab"])
    if isinstance(vocabulary, dict):
        return vocabulary
    return {token: token_id for token_id, (token, _) in enumerate(vocabulary)}


def disable_special_token_matching(spec: TokenizerSpec) -> TokenizerSpec:
    """Returns `spec` with the same ids, such that the text of a special token is encoded as ordinary text."""
    vocabulary = _get_model_vocabulary(spec)
    added_tokens = []
    for token in spec["added_tokens"]:
        if not token["special"]:
            added_tokens.append(token)
        elif token["content"] not in vocabulary:  # ids are consecutive, so an unmatchable token must keep this one
            added_tokens.append(token | {"content": f"\U0010ffff{token['id']}\U0010fffe"})
    return spec | {"added_tokens": added_tokens}


@dataclass(frozen=True, eq=False)
class TokenizerFiles:
    """The files of a model that match `FILE_PATTERNS`.

    Attributes:
        texts: The text of each file, by its relative path.
    """

    texts: Mapping[str, str]

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the parsed contents of the file `name`, or `{}` if the model has no such file."""
        return json.loads(self.texts.get(name, "{}"))

    def update_json(self, name: str, entries: Mapping[str, object]) -> "TokenizerFiles":
        """Returns a copy in which the JSON file `name` has `entries`. The text of an unchanged file is preserved."""
        original_content = self.read_json(name)
        content = original_content | dict(entries)
        if content == original_content:
            return self
        return TokenizerFiles({**self.texts, name: json.dumps(content, indent=2)})

    @property
    def generation_file(self) -> str:
        """The name of the file from which transformers reads the ids that stop generation."""
        return GENERATION_CONFIG_FILE if GENERATION_CONFIG_FILE in self.texts else MODEL_CONFIG_FILE

    @functools.cached_property
    def tokenizer_class(self) -> str | None:
        """The transformers class that replaces components of `tokenizer.json`, or None if they are used unchanged."""
        return select_tokenizer_class(
            self.read_json(MODEL_CONFIG_FILE), self.read_json(TOKENIZER_CONFIG_FILE), self.texts.get(SPEC_FILE, "")
        )

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The entries of `tokenizer_config.json`, over the default tokens of `tokenizer_class`.

        `special_tokens_map.json` overrides them, unless they include `added_tokens_decoder`, which replaced that file.
        """
        settings: dict[str, Any] = {**DEFAULT_TOKENS[self.tokenizer_class], **self.read_json(TOKENIZER_CONFIG_FILE)}
        layers = [dict(settings)]
        if "added_tokens_decoder" not in settings:
            layers.append(self.read_json(SPECIAL_TOKENS_FILE))
        extra_tokens = []
        for layer in layers:
            settings.update(layer)
            layer_extra_tokens = layer.get("extra_special_tokens")
            if isinstance(layer_extra_tokens, dict):  # named tokens, such as `image_token`
                settings.update(layer_extra_tokens)
            else:
                extra_tokens += _get_token_list(layer, "extra_special_tokens")
            if not layer_extra_tokens and not extra_tokens:
                extra_tokens += _get_token_list(layer, "additional_special_tokens")  # the older name
        return settings | {"extra_special_tokens": extra_tokens}

    def set_named_tokens(self, named_tokens: Mapping[str, str]) -> "TokenizerFiles":
        """Returns a copy in which `get_named_tokens(settings)` is `named_tokens`."""
        current_tokens = get_named_tokens(self.settings)
        changed_keys = [
            key for key in {**current_tokens, **named_tokens} if current_tokens.get(key) != named_tokens.get(key)
        ]
        entries = {key: named_tokens.get(key) for key in changed_keys}
        files = self.update_json(TOKENIZER_CONFIG_FILE, entries)
        return files.update_json(SPECIAL_TOKENS_FILE, entries) if SPECIAL_TOKENS_FILE in self.texts else files

    def _iter_special_tokens(self) -> Iterator[AddedToken]:
        """Yields the named special tokens, and then the unnamed ones."""
        named_tokens = get_named_tokens(self.settings)
        for key in dict.fromkeys([*_STANDARD_TOKEN_KEYS, *named_tokens]):
            if named_tokens.get(key):
                yield _parse_added_token(self.settings[key], is_special=True)
        for entry in self.settings["extra_special_tokens"]:
            yield _parse_added_token(entry, is_special=True)

    def _merge_added_tokens(self, spec: TokenizerSpec) -> list[AddedToken]:
        """Returns the added tokens of all files, with ids. A token outside the vocabulary takes the next unused id."""
        special_tokens = list(self._iter_special_tokens())
        special_texts = {token["content"] for token in special_tokens}
        spec_entries: dict[Any, AddedToken] = {entry["id"]: entry for entry in spec.get("added_tokens") or ()}
        if "added_tokens_decoder" in self.settings:
            decoder = self.settings["added_tokens_decoder"] or {}
            declared_entries = {int(key): entry for key, entry in decoder.items()}
        else:
            legacy_ids = self.read_json(ADDED_TOKENS_FILE)
            declared_entries = {token_id: {"content": text} for text, token_id in legacy_ids.items()} | spec_entries

        tokens: dict[str, AddedToken] = {}
        for entries in (spec_entries, declared_entries):
            for _, entry in sorted(entries.items()):
                tokens[entry["content"]] = _parse_added_token(entry, is_special=entry["content"] in special_texts)
        for token in special_tokens:
            tokens.setdefault(token["content"], token)

        vocabulary = _get_model_vocabulary(spec)
        new_texts = [text for text in tokens if text not in vocabulary]
        ids = vocabulary | {text: token_id for token_id, text in enumerate(new_texts, len(vocabulary))}
        return [{"id": ids[text], **token} for text, token in tokens.items()]

    def build_spec(self) -> TokenizerSpec:
        """Returns the `tokenizer.json` that alone describes the tokenizer which transformers builds from the files."""
        spec = apply_tokenizer_class(json.loads(self.texts[SPEC_FILE]), self.tokenizer_class, self.settings)
        return spec | {"added_tokens": self._merge_added_tokens(spec)}

    @property
    def chat_template(self) -> str | None:
        """The default chat template. `chat_template.jinja` takes precedence over `tokenizer_config.json`."""
        template = self.texts.get(CHAT_TEMPLATE_FILE) or self.settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        return template.get("default") if isinstance(template, dict) else template
