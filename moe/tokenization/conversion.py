"""Converts this package's tokenizers to the files that transformers reads, preserving all token ids."""

import json
from collections.abc import Mapping

from moe.errors import InputError
from moe.tokenization.arithmetic import SYMBOL_PATTERN, ArithmeticTokenizer
from moe.tokenization.backend import TokenizerSpec
from moe.tokenization.bpe import train_bpe
from moe.tokenization.eos_token import add_eos_token
from moe.tokenization.huggingface import HuggingFaceTokenizer
from moe.tokenization.huggingface_files import (
    CHAT_TEMPLATE_FILE,
    CONFIG_KEYS_BY_FIELD,
    MODEL_CONFIG_FILE,
    SPEC_FILE,
    TOKENIZER_CONFIG_FILE,
    TokenizerFiles,
    get_named_tokens,
)
from moe.tokenization.subword import SubwordTokenizer
from moe.tokenization.tokenizer import EXPORTED_EOS_TOKEN, ByteTokenizer, Tokenizer

_GENERIC_CLASS = "PreTrainedTokenizerFast"


def _build_arithmetic_spec(tokenizer: ArithmeticTokenizer) -> TokenizerSpec:
    vocab = {tokenizer.decode([token_id]): token_id for token_id in range(tokenizer.eos_token_id)}
    vocab[EXPORTED_EOS_TOKEN] = tokenizer.eos_token_id
    return {
        "version": "1.0",
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": SYMBOL_PATTERN}, "behavior": "Removed", "invert": True},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": EXPORTED_EOS_TOKEN},
    }


def _build_spec(tokenizer: Tokenizer) -> TokenizerSpec:
    """Returns the `tokenizer.json` of `tokenizer`, built as JSON because the library's classes vary by version."""
    if isinstance(tokenizer, ByteTokenizer):
        tokenizer = train_bpe((), tokenizer.vocab_size)  # with no merges, the id of each byte is its value
    if isinstance(tokenizer, SubwordTokenizer):
        return json.loads(tokenizer.spec)
    assert isinstance(tokenizer, ArithmeticTokenizer)
    return _build_arithmetic_spec(tokenizer)


def to_huggingface_tokenizer(tokenizer: Tokenizer, vocab_size: int) -> HuggingFaceTokenizer:
    """Returns `tokenizer` in the Hugging Face format, for a model with `vocab_size` tokens.

    The result has no files if `tokenizer.vocab_size` exceeds `vocab_size`, as it can for a model that was created
    without a tokenizer.

    Raises:
        InputError: If the conversion would change the id of the EOS token.
    """
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    if tokenizer.vocab_size > vocab_size:
        return HuggingFaceTokenizer(())
    eos_token_id = tokenizer.eos_token_id
    contents_by_name = {
        "config.json": {"vocab_size": vocab_size, "bos_token_id": eos_token_id, "eos_token_id": eos_token_id},
        "tokenizer_config.json": {
            "tokenizer_class": _GENERIC_CLASS,
            "bos_token": EXPORTED_EOS_TOKEN,
            "eos_token": EXPORTED_EOS_TOKEN,
        },
        "tokenizer.json": add_eos_token(_build_spec(tokenizer), eos_token_id, prepend_as_bos=tokenizer.documents),
    }
    files = tuple((name, json.dumps(content)) for name, content in contents_by_name.items())
    converted = HuggingFaceTokenizer(
        files,
        questions=tokenizer.questions,
        chat_questions=tokenizer.chat_questions,
        default_chat_template=tokenizer.default_chat_template,
    )
    (converted_eos_id,) = converted.encode(EXPORTED_EOS_TOKEN)
    if converted_eos_id != eos_token_id:  # an added token takes the next unused id
        raise InputError(
            f"the tokenizer's ids are not contiguous, so eos_token_id={eos_token_id} would become "
            f"{converted_eos_id} in tokenizer.json"
        )
    return converted


def build_export_files(tokenizer: HuggingFaceTokenizer, hf_config: Mapping[str, object]) -> Mapping[str, str]:
    """Returns the text files of an export by relative path, including `hf_config` as config.json.

    transformers then produces the ids of `tokenizer`, and stops generating at each of its `eos_token_ids`.
    """
    source_files = tokenizer.source_files
    files = TokenizerFiles({**source_files.texts, MODEL_CONFIG_FILE: json.dumps(hf_config, indent=2, sort_keys=True)})
    if not tokenizer.has_vocabulary:
        return files.texts
    if files.tokenizer_class != source_files.tokenizer_class:  # it depends on the family, which upcycling changes
        files = TokenizerFiles({**files.texts, SPEC_FILE: json.dumps(source_files.build_spec())})
        files = files.update_json(TOKENIZER_CONFIG_FILE, {"tokenizer_class": _GENERIC_CLASS})
        files = files.set_named_tokens(get_named_tokens(source_files.settings))
    declared_eos_ids = tokenizer.replace_files(files).get_declared_ids(files.generation_file, "eos_token_id")
    if set(declared_eos_ids) != set(tokenizer.eos_token_ids):
        files = files.update_json(files.generation_file, {"eos_token_id": list(tokenizer.eos_token_ids)})
    for field, key in CONFIG_KEYS_BY_FIELD.items():
        if getattr(tokenizer, field) != files.settings.get(key, False):
            files = files.update_json(TOKENIZER_CONFIG_FILE, {key: getattr(tokenizer, field)})
    if tokenizer.default_chat_template:
        return {**files.texts, CHAT_TEMPLATE_FILE: tokenizer.default_chat_template}
    return files.texts
