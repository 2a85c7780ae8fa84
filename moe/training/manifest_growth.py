"""Checks that the runs of a command fit those that a workdir stores, and merges the two manifests.

A sweep's manifest has an entry under "arms" for every arm that was ever run in the workdir. It holds the settings
that differ from "config", by dotted key, and the other inputs of the arm's models. A workdir accepts further arms, and
further values of `steps` for a run that can continue. "lengths" lists those values, the first one first.
"""

from collections.abc import Mapping
from typing import Any

from moe.config.overrides import flatten_config
from moe.config.serialization import deserialize_config, fill_format_1_defaults
from moe.training.continuation import get_continuation_error
from moe.training.manifest import CHAT_DATE_ENTRY, UNUSED_SETTINGS_ENTRY, Manifest, describe_mismatch

TRAIN_STAGE_PREFIX = "Train "
_STEPS_KEY = "train.steps"
_INPUT_SECTIONS = ("start", "code", "data")


def get_arm_entries(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Returns the entries of `manifest` by arm name. The manifest of `moe.train` has none."""
    return manifest.get("arms", {})


def resolve_settings(manifest: Manifest, arm_name: str | None = None) -> dict[str, Any]:
    """Returns the stored settings of the arm `arm_name` of `manifest`, or its base settings, by full key."""
    settings = flatten_config(fill_format_1_defaults(manifest.get("config", {})))
    if arm_name is None:
        return settings
    return settings | {key: value for key, value in get_arm_entries(manifest)[arm_name].items() if key in settings}


def get_lengths(manifest: Manifest, arm_name: str | None = None) -> list[int]:
    """Returns the values of `steps` at which the arm `arm_name`, or the run of `moe.train`, has been started."""
    entry = manifest if arm_name is None else get_arm_entries(manifest)[arm_name]
    return entry.get("lengths") or [resolve_settings(manifest, arm_name)[_STEPS_KEY]]


def get_unused_settings(manifest: Manifest, arm_name: str | None = None) -> set[str]:
    """Returns the keys in the `UNUSED_SETTINGS_ENTRY` of the arm `arm_name`, or else of the whole `manifest`."""
    entry = {} if arm_name is None else get_arm_entries(manifest)[arm_name]
    return set({**manifest, **entry}.get(UNUSED_SETTINGS_ENTRY, ()))


def _describe_run(manifest: Manifest, arm_name: str | None, ignored_keys: set[str]) -> dict[str, object]:
    """Returns the inputs of the models of one arm, or those that all arms share, without the `ignored_keys`."""
    entry = {} if arm_name is None else get_arm_entries(manifest)[arm_name]
    settings = resolve_settings(manifest, arm_name)
    return {
        "config": {key: value for key, value in settings.items() if key not in ignored_keys},
        **{section: entry.get(section, manifest.get(section, {})) for section in _INPUT_SECTIONS},
        "then": entry.get("then", []),
        "mesh": entry.get("mesh", {}),
        "arm": {key: value for key, value in entry.items() if "." in key and key not in settings},  # such as dispatch
    }


def _describe_length_conflict(stored: Manifest, current: Manifest, arm_name: str | None) -> str | None:
    """Returns why the stored run of `arm_name` cannot continue to the `steps` in `current`, or None if it can."""
    settings = resolve_settings(current, arm_name)
    step_count = settings[_STEPS_KEY]
    lengths = get_lengths(stored, arm_name)
    entry = {} if arm_name is None else get_arm_entries(stored)[arm_name]
    has_model = "mesh" not in entry
    if step_count in lengths or not has_model:
        return None
    change = f"config.{_STEPS_KEY} was {min(lengths)} and is now {step_count}"
    if step_count < min(lengths):
        return f"{change}, and a run continues only to more steps"
    if any(stage.startswith(TRAIN_STAGE_PREFIX) for stage in entry.get("then", ())):
        return f"{change}, and a run with a Train stage cannot continue, because the stage starts from its last step"
    continuation_error = get_continuation_error(deserialize_config(settings | {_STEPS_KEY: min(lengths)}))
    return continuation_error and f"{change}, and a run cannot continue with {continuation_error}"


def _describe_run_conflict(stored: Manifest, current: Manifest, arm_name: str | None) -> str | None:
    ignored_keys = {_STEPS_KEY, *get_unused_settings(current, arm_name)}
    descriptions = [_describe_run(manifest, arm_name, ignored_keys) for manifest in (stored, current)]
    return describe_mismatch(*descriptions) or _describe_length_conflict(stored, current, arm_name)


def list_shared_arms(stored: Manifest, current: Manifest) -> list[str]:
    """Returns the names of the arms of `current` that `stored` also has."""
    return [name for name in get_arm_entries(current) if name in get_arm_entries(stored)]


def describe_conflict(stored: Manifest, current: Manifest) -> str | None:
    """Returns why the workdir with the manifest `stored` cannot hold the runs of `current`, or None if it can."""
    if stored.get("experiment") != current.get("experiment"):
        old_name, new_name = (manifest.get("experiment", "that of moe.train") for manifest in (stored, current))
        return f"the experiment was {old_name} and is now {new_name}"
    if "arms" not in current:
        return _describe_run_conflict(stored, current, None)
    shared_arms = list_shared_arms(stored, current)
    if not shared_arms:
        ignored_keys = {*stored.get("swept", ()), *current.get("swept", ()), *get_unused_settings(current)}
        return describe_mismatch(*(_describe_run(manifest, None, ignored_keys) for manifest in (stored, current)))
    for name in shared_arms:
        conflict = _describe_run_conflict(stored, current, name)
        if conflict is not None:
            return f"in arm {name!r}, {conflict}"
    return None


def _record_lengths(stored: Manifest, current: Manifest, arm_name: str | None) -> dict[str, list[int]]:
    """Returns the "lengths" item for `arm_name`, or {} if the run has only had one length."""
    lengths = list(dict.fromkeys([*get_lengths(stored, arm_name), *get_lengths(current, arm_name)]))
    return {"lengths": lengths} if len(lengths) > 1 else {}


def _rebase_arm_entry(stored: Manifest, arm_name: str, base_settings: Mapping[str, object]) -> dict[str, object]:
    """Returns the entry of `arm_name` in `stored`, with its settings as differences from `base_settings`."""
    settings = resolve_settings(stored, arm_name)
    differences = {key: value for key, value in settings.items() if value != base_settings[key]}
    return differences | {key: value for key, value in get_arm_entries(stored)[arm_name].items() if key not in settings}


def merge_manifests(stored: Manifest, current: Manifest) -> Manifest:
    """Returns `current` with the further arms and the lengths of `stored`, with which it has no conflict."""
    merged = dict(current)
    if stored.get("migrated_from", stored["format"]) == 1:
        merged["migrated_from"] = 1
    if CHAT_DATE_ENTRY in stored:
        merged[CHAT_DATE_ENTRY] = stored[CHAT_DATE_ENTRY]
    if "arms" not in current:
        return merged | _record_lengths(stored, current, None)
    arms = dict(get_arm_entries(current))
    base_settings = resolve_settings(current)
    for name in get_arm_entries(stored):
        if name in arms:
            arms[name] = arms[name] | _record_lengths(stored, current, name)
        else:
            arms[name] = _rebase_arm_entry(stored, name, base_settings)
    return merged | {"arms": arms}
