"""The limit that the context length sets on offline generation, and the warning that reports it."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from moe.errors import format_truncated_list

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_MAX_LISTED_PROMPTS = 8


class ContextLengthWarning(UserWarning):
    """Generation stopped at the model's context length, before `max_tokens`.

    Attributes:
        prompt_indices: The index of each prompt whose output is truncated.
    """

    prompt_indices: tuple[int, ...] = ()


def get_output_limit(prompt_length: int, max_tokens: int, context_length: int) -> int:
    """Returns `max_tokens`, or the number of tokens that the context allows after the prompt if that is smaller.

    The last output token is never an input, so it needs no position, like the last target of a training sequence.
    """
    return min(max_tokens, context_length - prompt_length + 1)


def warn_of_truncation(prompt_indices: Sequence[int], prompt_count: int, max_tokens: int, context_length: int) -> None:
    """Issues one `ContextLengthWarning` for all of `prompt_indices`, or none if it is empty."""
    if not prompt_indices:
        return
    message = f"generation stopped at the context length of {context_length:,} tokens, before max_tokens={max_tokens}"
    if prompt_count > 1:
        message += f", for the prompts at indices {format_truncated_list(prompt_indices, _MAX_LISTED_PROMPTS)}"
    warning = ContextLengthWarning(message)
    warning.prompt_indices = tuple(prompt_indices)
    warnings.warn(warning, skip_file_prefixes=(_PACKAGE_PREFIX,))
