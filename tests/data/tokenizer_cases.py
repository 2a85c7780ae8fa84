"""Lossless tokenizers of each kind that the package reads."""

import json

from moe.tokenization.bpe import train_bpe
from moe.tokenization.huggingface import HuggingFaceTokenizer
from moe.tokenization.subword import SubwordTokenizer
from moe.tokenization.tokenizer import ByteTokenizer
from tests.helpers import make_prose

SPECIAL_TOKENS = ["<s>", "</s>"]
BPE_TOKENIZER = train_bpe([make_prose(), "a\n\n\n   b\n  " * 99, "aaaaaaaa " * 99], 320)


def make_metaspace_spec():
    """Returns a SentencePiece-style BPE with byte fallback, whose merges cross newlines and spaces."""
    merges = [("▁", "a"), ("a", "a"), ("aa", "aa"), ("a", "b"), ("▁", "▁"), ("\n", "▁"), ("\n", "\n"), ("b", "▁a")]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "\n", *map("".join, merges)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: token_id for token_id, token in enumerate(tokens)},
            "merges": merges,
        },
    }


def make_pretrained_tokenizer(spec, *, adds_bos):
    """Returns `spec` as a pretrained model's tokenizer, with `SPECIAL_TOKENS` appended as its BOS and EOS."""
    bos_token_id = len(spec["model"]["vocab"])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added_tokens = [{"id": bos_token_id + index, "content": text, **flags} for index, text in enumerate(SPECIAL_TOKENS)]
    spec = spec | {"added_tokens": added_tokens}
    if adds_bos:
        template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": template,
            "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [bos_token_id], "tokens": ["<s>"]}},
        }
    config = {"vocab_size": bos_token_id + 2, "bos_token_id": bos_token_id, "eos_token_id": bos_token_id + 1}
    return HuggingFaceTokenizer((("config.json", json.dumps(config)), ("tokenizer.json", json.dumps(spec))))


TOKENIZERS = {
    "bytes": ByteTokenizer(),
    "bytes with BOS": ByteTokenizer(documents=True),
    "trained BPE": BPE_TOKENIZER,
    "Metaspace file": SubwordTokenizer(json.dumps(make_metaspace_spec())),
    "byte-level": make_pretrained_tokenizer(json.loads(BPE_TOKENIZER.spec), adds_bos=False),
    "byte-level with BOS": make_pretrained_tokenizer(json.loads(BPE_TOKENIZER.spec), adds_bos=True),
    "Metaspace": make_pretrained_tokenizer(make_metaspace_spec(), adds_bos=False),
    "Metaspace with BOS": make_pretrained_tokenizer(make_metaspace_spec(), adds_bos=True),
}
