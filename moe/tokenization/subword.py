"""A subword tokenizer for models trained with this package: a trained BPE, or a user's `tokenizer.json`."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from moe.errors import InputError
from moe.tokenization.backend import (
    TokenizerBackend,
    create_backend,
    encode_in_chunks,
    encode_text_batch,
    serialize_deterministic_spec,
)
from moe.tokenization.chunking import EncodedBatch
from moe.tokenization.eos_token import add_eos_token
from moe.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class SubwordTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, with one id appended to its vocabulary as the BOS and EOS token.

    Attributes:
        spec: The text of the `tokenizer.json`.
    """

    STORED_NAME: ClassVar[str] = "Subwords"

    spec: str = dataclasses.field(repr=False)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Loads a tokenizer, with its truncation, padding and dropout disabled.

        Args:
            path: A `tokenizer.json` file.

        Raises:
            InputError: If `path` is unreadable or is not a valid `tokenizer.json`.
        """
        try:
            tokenizer = cls(serialize_deterministic_spec(json.loads(path.read_bytes())))
            tokenizer.encode("a")  # the backend is created lazily
        except Exception as error:  # the library raises a bare Exception
            raise InputError(f"data.tokenizer must be bytes, bpe or a tokenizer.json; got {path}: {error}") from None
        return tokenizer

    @functools.cached_property
    def _backend(self) -> TokenizerBackend:
        return create_backend(self.spec)

    @functools.cached_property
    def _chat_backend(self) -> TokenizerBackend:
        """The backend with the EOS token as an added token, as in an export."""
        spec = add_eos_token(json.loads(self.spec), self.eos_token_id, prepend_as_bos=False)
        return create_backend(json.dumps(spec))

    @functools.cached_property
    def eos_token_id(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    @functools.cached_property
    def special_token_ids(self) -> frozenset[int]:
        added_tokens = json.loads(self.spec).get("added_tokens", ())
        added_ids = [self._backend.token_to_id(token["content"]) for token in added_tokens if token.get("special")]
        return frozenset(token_id for token_id in (*added_ids, self.eos_token_id) if token_id is not None)

    @property
    def document_prefix_ids(self) -> tuple[int, ...]:
        return (self.bos_token_id,)

    def encode(self, text: str) -> np.ndarray:
        return encode_in_chunks(self._backend, text)

    def encode_batch(self, texts: Sequence[str]) -> EncodedBatch:
        return encode_text_batch(self._backend, texts)

    def encode_chat_text(self, text: str) -> np.ndarray:
        return encode_in_chunks(self._chat_backend, text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)
