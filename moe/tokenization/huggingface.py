"""The tokenizer of a pretrained Hugging Face model, which produces the same ids as transformers."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from moe.errors import InputError
from moe.tokenization.backend import (
    TokenizerBackend,
    TokenizerSpec,
    create_backend,
    encode_in_chunks,
    encode_text_batch,
    serialize_deterministic_spec,
)
from moe.tokenization.chunking import EncodedBatch
from moe.tokenization.control_tokens import ControlTokenSanitizer
from moe.tokenization.huggingface_files import (
    GENERATION_CONFIG_FILE,
    MODEL_CONFIG_FILE,
    SPEC_FILE,
    SPECIAL_TOKENS_FILE,
    TOKENIZER_CONFIG_FILE,
    AddedToken,
    TokenizerFiles,
    disable_special_token_matching,
    get_named_tokens,
    select_tokenizer_files,
)
from moe.tokenization.prompts import check_encodable
from moe.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from moe.tokenization.chat_template import ChatTemplate

STORED_FORMAT = 2


@dataclass(frozen=True)
class HuggingFaceTokenizer(Tokenizer):
    """A pretrained model's tokenizer, with the configuration files that an export must write again.

    Attributes:
        files: The relative path and text of each file that `select_tokenizer_files` selects.
    """

    STORED_NAME: ClassVar[str] = "HubTokenizer"

    files: tuple[tuple[str, str], ...] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        # JSON deserializes to lists, and a model's tokenizer must be hashable.
        object.__setattr__(self, "files", tuple(map(tuple, self.files)))
        names = {name for name, _ in self.files}
        unknown_names = names.difference(select_tokenizer_files(names, {}))
        if unknown_names:  # an export writes each file under its name
            raise InputError(f"files must contain only tokenizer and config files; got {min(unknown_names)!r}")

    @functools.cached_property
    def source_files(self) -> TokenizerFiles:
        """`files`, with the methods that resolve them."""
        return TokenizerFiles(dict(self.files))

    def read_json_file(self, name: str) -> dict[str, Any]:
        """Returns the parsed contents of a JSON file in `files`, or `{}` if the model has no such file.

        Args:
            name: The file name, such as "config.json".
        """
        return self.source_files.read_json(name)

    @property
    def has_vocabulary(self) -> bool:
        """Whether the model has a `tokenizer.json`. Without one it accepts only token ids."""
        return SPEC_FILE in self.source_files.texts

    @contextlib.contextmanager
    def _open_spec(self) -> Iterator[TokenizerSpec]:
        """Yields the resolved `tokenizer.json`, and converts a failure to build or use it to `InputError`."""
        if not self.has_vocabulary:
            raise InputError("this model has no tokenizer.json, so it accepts token ids but not text")
        try:
            yield self.source_files.build_spec()
        except Exception as error:  # the library raises a bare Exception
            raise InputError(
                f"this model's tokenizer.json is truncated or corrupt, or its added tokens are invalid: {error}"
            ) from None

    @functools.cached_property
    def _backend_and_added_tokens(self) -> tuple[TokenizerBackend, list[AddedToken]]:
        with self._open_spec() as spec:
            return create_backend(serialize_deterministic_spec(spec)), spec["added_tokens"]

    @property
    def _backend(self) -> TokenizerBackend:
        return self._backend_and_added_tokens[0]

    @property
    def _added_tokens(self) -> list[AddedToken]:
        return self._backend_and_added_tokens[1]

    @functools.cached_property
    def _encoding_backend(self) -> TokenizerBackend:
        if not self.source_files.settings.get("split_special_tokens"):
            return self._backend
        with self._open_spec() as spec:
            return create_backend(serialize_deterministic_spec(disable_special_token_matching(spec)))

    @functools.cached_property
    def _backend_without_added_tokens(self) -> TokenizerBackend:
        with self._open_spec() as spec:
            return create_backend(serialize_deterministic_spec(spec | {"added_tokens": [], "post_processor": None}))

    @functools.cached_property
    def _named_tokens(self) -> dict[str, str]:
        """The text of each named special token, by a key such as `bos_token`."""
        return get_named_tokens(self.source_files.settings)

    def _select_valid_ids(self, candidates: Iterable[object]) -> list[int]:
        return [
            token_id
            for token_id in dict.fromkeys(candidates)
            if isinstance(token_id, int) and 0 <= token_id < self.vocab_size
        ]

    def _look_up_token(self, text: str | None) -> list[int]:
        """Returns a list of the id of the token `text`, or `[]` if the model has no such token."""
        return self._select_valid_ids([self._backend.token_to_id(text)]) if text and self.has_vocabulary else []

    def get_declared_ids(self, file_name: str, key: str) -> list[int]:
        """Returns the distinct ids below `vocab_size` that a config file declares.

        Args:
            file_name: "config.json" or "generation_config.json".
            key: The entry, such as "eos_token_id", whose value is an id or a list of ids.
        """
        declared_ids = self.read_json_file(file_name).get(key)
        return self._select_valid_ids(declared_ids if isinstance(declared_ids, list) else [declared_ids])

    @functools.cached_property
    def vocab_size(self) -> int:
        """The model's vocabulary size, which is often padded beyond the number of tokens in `tokenizer.json`."""
        return self.read_json_file(MODEL_CONFIG_FILE)["vocab_size"]

    @functools.cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The EOS ids of `generation_config.json`, or else of `config.json`, or else of the tokenizer.

        The tokenizer's EOS token is first if it is among them. If no file declares one, training appends the last id
        of the vocabulary, so that id stops generation; a model without a vocabulary cannot be trained and has none.
        """
        tokenizer_ids = self._look_up_token(self._named_tokens.get("eos_token"))
        ids = (
            self.get_declared_ids(GENERATION_CONFIG_FILE, "eos_token_id")
            or self.get_declared_ids(MODEL_CONFIG_FILE, "eos_token_id")
            or tokenizer_ids
        )
        if not ids and self.has_vocabulary:
            return (self.vocab_size - 1,)
        return tuple(sorted(ids, key=lambda token_id: token_id not in tokenizer_ids))

    @property
    def eos_token_id(self) -> int:
        return next(iter(self.eos_token_ids), self.vocab_size - 1)

    @functools.cached_property
    def bos_token_id(self) -> int:
        """The id of the BOS token, or `eos_token_id` if the model declares no BOS token."""
        ids = (
            self._look_up_token(self._named_tokens.get("bos_token"))
            or self.get_declared_ids(GENERATION_CONFIG_FILE, "bos_token_id")
            or self.get_declared_ids(MODEL_CONFIG_FILE, "bos_token_id")
        )
        return ids[0] if ids else self.eos_token_id

    @functools.cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The ids that transformers omits with `skip_special_tokens=True`."""
        if not self.has_vocabulary:
            return frozenset()
        return frozenset(token["id"] for token in self._added_tokens if token["special"])

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> np.ndarray:
        check_encodable("the text", text)
        if add_special_tokens:
            ids = np.array(self._encoding_backend.encode(text, add_special_tokens=True).ids, np.int32)
        else:
            ids = encode_in_chunks(self._encoding_backend, text)
        self._check_id_range(ids)
        return ids

    def _check_id_range(self, ids: np.ndarray) -> None:
        if ids.max(initial=0) >= self.vocab_size:
            raise InputError(f"the tokenizer produced id {ids.max()}, but the model has vocab_size={self.vocab_size}")

    def encode_batch(self, texts: Sequence[str]) -> EncodedBatch:
        batch = encode_text_batch(self._encoding_backend, texts)
        self._check_id_range(batch.ids)
        return batch

    def encode(self, text: str) -> np.ndarray:
        return self._encode_text(text, add_special_tokens=False)

    def encode_prompt(self, text: str) -> np.ndarray:
        """Returns the ids of `text` with the special tokens that `tokenizer.json` adds, such as a BOS token.

        Args:
            text: The prompt.
        """
        return self._encode_text(text, add_special_tokens=True)

    @functools.cached_property
    def _control_token_sanitizer(self) -> ControlTokenSanitizer:
        """Covers the special tokens, and the added tokens that `chat_control_tokens` or else the template contains."""
        from moe.tokenization.chat_template import get_template_literals

        control_texts = self.source_files.settings.get("chat_control_tokens")
        if control_texts is None:
            template_text = "\0".join(get_template_literals(self.chat_template or ""))
            added_texts = [token["content"] for token in self._added_tokens]
            control_texts = [text for text in added_texts if text in template_text and not text.isspace()]
        control_tokens = [
            token for token in self._added_tokens if token["special"] or token["content"] in control_texts
        ]
        return ControlTokenSanitizer({token["content"]: token["id"] for token in control_tokens})

    @property
    def chat_template(self) -> str | None:
        return self.source_files.chat_template or self.default_chat_template

    def _get_token_text(self, token_id: int) -> str:
        return self.decode([token_id])

    def _bind_template(self, source: str) -> "ChatTemplate":
        from moe.tokenization.chat_template import ChatTemplate

        if self.source_files.settings.get("sanitize_control_tokens"):
            return ChatTemplate(source, self._named_tokens, self._control_token_sanitizer.mark_text)
        return ChatTemplate(source, self._named_tokens)

    def encode_chat_text(self, text: str) -> np.ndarray:
        if not self.source_files.settings.get("sanitize_control_tokens"):
            return self.encode(text)
        ids = self._control_token_sanitizer.encode_chat(
            text,
            encode=lambda text: self.encode(text).tolist(),
            encode_without_added_tokens=lambda text: encode_in_chunks(
                self._backend_without_added_tokens, text
            ).tolist(),
        )
        return np.array(ids, np.int32)

    def add_turn_end_to_eos_ids(self) -> Self:
        end_token_id = self._conversation_encoder.end_token_id
        if end_token_id in self.eos_token_ids:
            return self
        files = self.source_files
        eos_ids = [*self.eos_token_ids, end_token_id]
        return self.replace_files(files.update_json(files.generation_file, {"eos_token_id": eos_ids}))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def replace_files(self, files: TokenizerFiles) -> Self:
        """Returns this tokenizer with other files.

        Args:
            files: The files, usually a modified copy of `source_files`.
        """
        return self if files is self.source_files else dataclasses.replace(self, files=tuple(files.texts.items()))

    def migrate_from_format_1(self) -> Self:
        """Returns a tokenizer with the special tokens and EOS ids that format 1 derived from `files`.

        A stored model was trained with those. In format 1, `tokenizer_config.json` overrode `special_tokens_map.json`,
        and the EOS ids were those of all files, starting with the tokenizer's.
        """
        files = self.source_files
        named_tokens = get_named_tokens(files.read_json(SPECIAL_TOKENS_FILE) | files.read_json(TOKENIZER_CONFIG_FILE))
        # A class's default tokens, which format 1 lacked, matter only if they change the BOS or EOS token.
        if any(
            named_tokens.get(key) != self._named_tokens.get(key) for key in (*named_tokens, "bos_token", "eos_token")
        ):
            files = files.set_named_tokens(named_tokens)
        tokenizer = self.replace_files(files)
        eos_ids = self._select_valid_ids(
            tokenizer._look_up_token(named_tokens.get("eos_token"))
            + self.get_declared_ids(GENERATION_CONFIG_FILE, "eos_token_id")
            + self.get_declared_ids(MODEL_CONFIG_FILE, "eos_token_id")
        )
        if not eos_ids or tuple(eos_ids) == tokenizer.eos_token_ids:
            return tokenizer
        return self.replace_files(files.update_json(files.generation_file, {"eos_token_id": eos_ids}))

    @functools.cached_property
    def _is_unchanged_by_migration(self) -> bool:
        return self.migrate_from_format_1() is self

    def to_json(self) -> dict[str, object]:
        """Returns the stored form. It has format 1, and so no "format" key, if both formats have the same meaning.

        The hash of an unaffected tokenizer, which manifests store, is then the same in both formats.
        """
        stored = super().to_json()
        return stored if self._is_unchanged_by_migration else stored | {"format": STORED_FORMAT}
