"""The tokenizer classes of transformers that replace components of `tokenizer.json` with their own."""

from collections.abc import Mapping

from moe.tokenization.backend import TokenizerSpec

_END_OF_TEXT = "<|endoftext|>"
# The named tokens that each class uses if no file gives them. None is the generic class.
DEFAULT_TOKENS: dict[str | None, dict[str, str]] = {
    None: {},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT},
    "Qwen2Tokenizer": {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT},
    "GPTNeoXTokenizer": {
        "bos_token": _END_OF_TEXT,
        "eos_token": _END_OF_TEXT,
        "unk_token": _END_OF_TEXT,
        "pad_token": "<|padding|>",
    },
}
_MODEL_TYPES_WITH_GENERIC_CLASS = ("granitemoe", "mixtral", "glm4_moe", "ernie4_5_moe")  # whatever the files declare
_DEFAULT_CLASSES = {"qwen2_moe": "Qwen2Tokenizer", "qwen3_moe": "Qwen2Tokenizer", "olmoe": "GPTNeoXTokenizer"}

_METASPACE = "\u2581"
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PLAIN_BPE_OPTIONS = {
    "unk_token": None,
    "continuing_subword_prefix": None,
    "end_of_word_suffix": None,
    "fuse_unk": False,
    "byte_fallback": False,
    "ignore_merges": False,
}


def select_tokenizer_class(
    model_config: Mapping[str, object], tokenizer_config: Mapping[str, object], spec_json: str
) -> str | None:
    """Returns the key of `DEFAULT_TOKENS` for the class that `AutoTokenizer` selects, given the files' contents."""
    model_type = str(model_config.get("model_type"))
    if model_type in _MODEL_TYPES_WITH_GENERIC_CLASS:
        return None
    declared_class = tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class")
    class_name = str(declared_class or _DEFAULT_CLASSES.get(model_type)).removesuffix("Fast")
    if class_name == "LlamaTokenizer" and '"ByteLevel"' in spec_json:
        return None
    return class_name if class_name in DEFAULT_TOKENS else None


def _build_byte_level(*, add_prefix_space: bool, use_regex: bool = True) -> dict[str, object]:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def _apply_llama_class(spec: TokenizerSpec, settings: Mapping[str, object]) -> TokenizerSpec:
    decoders: list[dict[str, object]] = [
        {"type": "Replace", "pattern": {"String": _METASPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    prepend_scheme = "never"
    if settings.get("add_prefix_space") is not False:
        prepend_scheme = "always" if settings.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return spec | {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _METASPACE,
            "prepend_scheme": prepend_scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": spec["model"] | _PLAIN_BPE_OPTIONS | {"fuse_unk": True, "byte_fallback": True},
    }


def apply_tokenizer_class(spec: TokenizerSpec, class_name: str | None, settings: Mapping[str, object]) -> TokenizerSpec:
    """Returns `spec` with the components that `class_name` builds from `settings`, the tokenizer's config."""
    if class_name is None or "merges" not in spec["model"]:  # every class requires a BPE model
        return spec
    if class_name == "LlamaTokenizer":
        return _apply_llama_class(spec, settings)
    add_prefix_space = bool(settings.get("add_prefix_space"))
    spec = spec | {
        "normalizer": None if class_name == "GPT2Tokenizer" else {"type": "NFC"},
        "pre_tokenizer": _build_byte_level(add_prefix_space=add_prefix_space),
        "decoder": _build_byte_level(add_prefix_space=True),
        "model": spec["model"] | _PLAIN_BPE_OPTIONS,
    }
    if class_name == "Qwen2Tokenizer":
        split = {"type": "Split", "pattern": {"Regex": _QWEN2_PATTERN}, "behavior": "Isolated", "invert": False}
        byte_level = _build_byte_level(add_prefix_space=add_prefix_space, use_regex=False)
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level]}
    if class_name == "GPTNeoXTokenizer":
        spec["post_processor"] = None
    return spec
