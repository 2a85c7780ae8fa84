"""An adapter for the `tokenizers` library that works with its versions before and after 1.0."""

import functools
import json
from collections.abc import Sequence
from typing import Protocol, TypedDict, cast

import numpy as np

from moe.tokenization.chunking import EncodedBatch, iter_encoded_chunks

MAX_ENCODE_CHARS = 1 << 20  # per call to the library, which allocates over 100 bytes per character


class TokenizerSpec(TypedDict, total=False):
    """The contents of a `tokenizer.json`. The library defines the schema of each component."""

    version: str
    truncation: dict[str, object] | None
    padding: dict[str, object] | None
    added_tokens: list[dict[str, object]]
    normalizer: dict[str, object] | None
    pre_tokenizer: dict[str, object] | None
    post_processor: dict[str, object] | None
    decoder: dict[str, object] | None
    model: dict[str, object]


class _Encoding(Protocol):
    """The result of `TokenizerBackend.encode`."""

    @property
    def ids(self) -> list[int]: ...


class TokenizerBackend(Protocol):
    """The methods that `tokenizers.Tokenizer` (before 1.0) and `tokenizers.CompiledTokenizer` have in common."""

    def encode(self, text: str, /, *, add_special_tokens: bool) -> _Encoding: ...

    def encode_batch(self, texts: list[str], /, *, add_special_tokens: bool) -> Sequence[_Encoding]: ...

    def decode(self, ids: Sequence[int], /, *, skip_special_tokens: bool) -> str: ...

    def get_vocab(self) -> dict[str, int]: ...

    def token_to_id(self, token: str, /) -> int | None: ...


def serialize_deterministic_spec(spec: TokenizerSpec) -> str:
    """Returns `spec` as JSON without truncation, padding and BPE dropout, so encoding is complete and deterministic."""
    model = spec["model"]
    if model.get("dropout"):
        model = model | {"dropout": None}
    return json.dumps(spec | {"truncation": None, "padding": None, "model": model})


@functools.lru_cache(maxsize=2)  # a tokenizer is copied whenever its prompt format changes
def create_backend(spec_json: str) -> TokenizerBackend:
    """Returns the library's tokenizer for `spec_json`, the text of a `tokenizer.json`."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(spec_json)
    if hasattr(backend, "compile"):  # added in version 1.0
        return backend.compile()
    return cast(TokenizerBackend, backend)


def _get_ids(encoding: _Encoding) -> np.ndarray:
    exporter = getattr(encoding, "ids_dlpack", None)  # added in version 1.0; it creates no Python integers
    return np.array(encoding.ids, np.int32) if exporter is None else np.from_dlpack(exporter)


def encode_in_chunks(backend: TokenizerBackend, text: str) -> np.ndarray:
    """Returns the ids of `text` without special tokens, encoding about `MAX_ENCODE_CHARS` characters at a time."""

    def encode_chunk(chunk_text: str) -> np.ndarray:
        return _get_ids(backend.encode(chunk_text, add_special_tokens=False))

    return np.concatenate(list(iter_encoded_chunks(encode_chunk, text, MAX_ENCODE_CHARS)), dtype=np.int32)


def encode_text_batch(backend: TokenizerBackend, texts: Sequence[str]) -> EncodedBatch:
    """Returns the result of `encode_in_chunks` for each of `texts`. The library encodes them without the GIL."""
    short_texts = [text for text in texts if len(text) <= MAX_ENCODE_CHARS]
    short_ids = map(_get_ids, backend.encode_batch(short_texts, add_special_tokens=False))
    return EncodedBatch.from_arrays(
        [next(short_ids) if len(text) <= MAX_ENCODE_CHARS else encode_in_chunks(backend, text) for text in texts]
    )
