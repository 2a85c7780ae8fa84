"""Rebuilds a tokenizer from the JSON that `Tokenizer.to_json` returned."""

from collections.abc import Callable, Mapping

from moe.errors import InputError
from moe.tokenization.arithmetic import ArithmeticTokenizer
from moe.tokenization.huggingface import STORED_FORMAT, HuggingFaceTokenizer
from moe.tokenization.subword import SubwordTokenizer
from moe.tokenization.tokenizer import ByteTokenizer, Tokenizer

_CLASSES_BY_STORED_NAME: dict[object, Callable[..., Tokenizer]] = {
    tokenizer_class.STORED_NAME: tokenizer_class
    for tokenizer_class in (ByteTokenizer, SubwordTokenizer, HuggingFaceTokenizer, ArithmeticTokenizer)
}


def deserialize_tokenizer(stored: Mapping[str, object]) -> Tokenizer:
    """Returns the tokenizer whose `STORED_NAME` is `stored["kind"]`, with the other keys as its fields."""
    fields = dict(stored)
    tokenizer_class = _CLASSES_BY_STORED_NAME[fields.pop("kind")]
    format_version = fields.pop("format", 1)
    if format_version not in (1, STORED_FORMAT):
        raise InputError(f"the tokenizer has format {format_version}, and this version reads up to {STORED_FORMAT}")
    tokenizer = tokenizer_class(**fields)
    if isinstance(tokenizer, HuggingFaceTokenizer) and format_version == 1:
        return tokenizer.migrate_from_format_1()
    return tokenizer
