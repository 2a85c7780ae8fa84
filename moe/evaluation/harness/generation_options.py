"""Translates a task's `generation_kwargs` to the arguments of our generation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from moe.errors import InputError

_DEFAULT_MAX_TOKENS = 256  # as in HFLM
_SAMPLING_KEYS = ("top_k", "min_p", "typical_p")  # greedy decoding ignores them
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "top_k": (0, -1),
    "min_p": (0,),
    "typical_p": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "no_repeat_ngram_size": (0,),
}


class GenerationOptions(NamedTuple):
    """The settings of one `generate_until` request."""

    stop_sequences: tuple[str, ...]
    max_tokens: int
    max_total_tokens: int | None  # `max_length`, which includes the prompt and replaces `max_tokens`
    temperature: float
    top_p: float


def parse_generation_kwargs(generation_kwargs: Mapping[str, Any]) -> GenerationOptions:
    """Returns the options in `generation_kwargs`, or raises `InputError` for one that cannot be applied."""
    kwargs: dict[str, Any] = dict(normalize_gen_kwargs(dict(generation_kwargs), _DEFAULT_MAX_TOKENS))
    temperature = float(kwargs.pop("temperature", 0.0))
    top_p = kwargs.pop("top_p", None) or 1.0
    is_sampled = kwargs.pop("do_sample") and temperature > 0
    options = GenerationOptions(
        stop_sequences=tuple(filter(None, kwargs.pop("until"))),
        max_tokens=kwargs.pop("max_gen_toks"),
        max_total_tokens=kwargs.pop("max_length", None),
        temperature=temperature if is_sampled else 0.0,
        top_p=top_p if is_sampled else 1.0,
    )
    for key, value in kwargs.items():
        is_neutral = value is None or value in _NEUTRAL_VALUES.get(key, ())
        if not is_neutral and (is_sampled or key not in _SAMPLING_KEYS):
            raise InputError(
                f"generation_kwargs has {key}={value!r}, which is not supported; "
                "use until, max_gen_toks, do_sample, temperature and top_p"
            )
    return options
