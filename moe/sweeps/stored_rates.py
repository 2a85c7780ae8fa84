"""Decides whether an experiment's stored `LEARNING_RATES` are valid under the settings of a sweep."""

from collections.abc import Mapping, Sequence

from moe.config.execution import EXECUTION_KEYS
from moe.config.overrides import flatten_config, resolve_key
from moe.config.schema import Config
from moe.config.validation import convert_arrays

# The settings that change neither the shapes, the objective nor the optimizer.
_INDEPENDENT_KEYS = EXECUTION_KEYS | {
    *map(resolve_key, ["dtype", "context", "seed", "seeds", "max_seeds", "learning_rates", "validate_every"]),
    *map(resolve_key, ["text_field", "question_field", "answer_field", "encoding", "quoting"]),
    *map(resolve_key, ["held_out", "held_out_chars", "held_out_problems"]),
}
# The range of `value / tuned value` in which the rates are kept. Adam's best rate grows about as the square root of
# the batch size, so a factor of 4 moves it by one step of a doubling grid. A shortened run previews the full one.
_TOLERATED_RATIOS = {"train.batch_tokens": (1 / 4, 4), "train.steps": (0, 10)}


def _is_within_tolerance(key: str, value: object, tuned_value: object) -> bool:
    if key in _TOLERATED_RATIOS and isinstance(value, int | float) and isinstance(tuned_value, int):
        min_ratio, max_ratio = _TOLERATED_RATIOS[key]
        return min_ratio <= value / tuned_value <= max_ratio
    return key in _INDEPENDENT_KEYS or value == tuned_value


def find_invalidating_setting(
    tuned_config: Config, overrides: Mapping[str, object], sweep: Mapping[str, Sequence[object]]
) -> str | None:
    """Returns a description of the first setting that invalidates the rates tuned under `tuned_config`, or None.

    One swept value invalidates them for the entire sweep, so that tuned arms are never compared with untuned ones.
    """
    tuned_settings = flatten_config(tuned_config)
    values_by_key = {key: [value] for key, value in overrides.items()} | dict(sweep)
    for key, values in values_by_key.items():
        for value in values:
            if not _is_within_tolerance(key, convert_arrays(value), tuned_settings[key]):
                return f"{key}={tuned_settings[key]!r}"
    return None
