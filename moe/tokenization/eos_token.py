"""Adds the EOS token of this package's tokenizers to a `tokenizer.json`."""

from moe.tokenization.backend import TokenizerSpec
from moe.tokenization.tokenizer import EXPORTED_EOS_TOKEN


def add_eos_token(spec: TokenizerSpec, eos_token_id: int, *, prepend_as_bos: bool) -> TokenizerSpec:
    """Returns `spec` with `EXPORTED_EOS_TOKEN` as a special token, which starts each prompt if `prepend_as_bos`."""
    added_token = {
        "id": eos_token_id,
        "content": EXPORTED_EOS_TOKEN,
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }
    single_template = [{"Sequence": {"id": "A", "type_id": 0}}]
    if prepend_as_bos:
        single_template.insert(0, {"SpecialToken": {"id": EXPORTED_EOS_TOKEN, "type_id": 0}})
    post_processor: dict[str, object] = {
        "type": "TemplateProcessing",
        "single": single_template,
        "pair": [*single_template, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            EXPORTED_EOS_TOKEN: {"id": EXPORTED_EOS_TOKEN, "ids": [eos_token_id], "tokens": [EXPORTED_EOS_TOKEN]}
        },
    }
    return spec | {"added_tokens": [*spec.get("added_tokens", ()), added_token], "post_processor": post_processor}
