"""Builds the parts of a workdir's manifest that `moe.train` and sweeps share, and compares two manifests."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from moe.config.code_identity import fingerprint_code
from moe.config.execution import EXECUTION_KEYS
from moe.config.overrides import flatten_config
from moe.config.plugins import Plugin
from moe.config.schema import Config
from moe.data.dataset import Dataset
from moe.data.pairs import PairDataset
from moe.storage.hashing import hash_json

type Manifest = Mapping[str, Any]

_MAX_LISTED_DIFFERENCES = 4
# A manifest identifies a stage as "<its class and fields> with code <its hash>".
_CODE_HASH_SUFFIX = re.compile(r" with code \w+$")
_PLUGIN_HASH_KEY = re.compile(r"(^|\.)code\.\w+$")
# The settings that change no run's model, and so may differ between the commands that share a workdir.
NON_IDENTITY_KEYS = EXECUTION_KEYS | {"sweep.seeds", "sweep.max_seeds"}
_IGNORED_KEYS = {f"config.{key}" for key in NON_IDENTITY_KEYS}
_ABSENT = "absent"
CHAT_DATE_ENTRY = "chat_date"  # a resumed run gives the chat template this date again
UNUSED_SETTINGS_ENTRY = "unused_settings"  # the full keys whose stored value a command need not repeat


def to_json_types(manifest: Manifest) -> Manifest:
    """Returns `manifest` as it would be read from its file, in which tuples are lists."""
    return json.loads(json.dumps(manifest))


def _merge_digests(labeled_digests: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns one digest per label. If a label has different digests, its result covers all of them, in order."""
    digests_by_label: dict[str, list[str]] = {}
    for label, digest in labeled_digests:
        digests_by_label.setdefault(label, []).append(digest)
    return {
        label: digests[0] if len(set(digests)) == 1 else hash_json(digests)
        for label, digests in digests_by_label.items()
    }


def _fingerprint_data(datasets: Iterable[Dataset | PairDataset | None]) -> dict[str, str]:
    """Returns a manifest's "data" entry: the digests of the files and tokenizers of `datasets`, by label."""
    fingerprints = [dataset.fingerprint | dataset.exact_fingerprint for dataset in datasets if dataset is not None]
    return _merge_digests(item for fingerprint in fingerprints for item in fingerprint.items())


def _list_unused_settings(datasets: Sequence[Dataset]) -> list[str]:
    """Returns the settings whose default differs from format 1's, and that have no effect on any of `datasets`."""
    is_used_by_key = {
        "data.chat_template": any(
            domain.questions
            for dataset in datasets
            if dataset.tokenizer.chat_template
            for domain in (*dataset.get_split("train"), *dataset.get_split("test"))
        ),
        "train.document_mask": any(dataset.packs_documents for dataset in datasets),
    }
    return [key for key, is_used in is_used_by_key.items() if not is_used]


def describe_data(datasets: Sequence[Dataset], pair_datasets: Sequence[PairDataset | None]) -> dict[str, object]:
    """Returns the manifest entries that `datasets` and `pair_datasets` determine."""
    entries: dict[str, object] = {
        "data": _fingerprint_data([*datasets, *pair_datasets]),
        UNUSED_SETTINGS_ENTRY: _list_unused_settings(datasets),
    }
    chat_dates = [dataset.tokenizer.chat_date for dataset in datasets if dataset.tokenizer.chat_date]
    return entries | {CHAT_DATE_ENTRY: chat_dates[0]} if chat_dates else entries


def collect_plugins(configs: Iterable[Config]) -> list[Plugin]:
    """Returns the user-defined routers and balancers of `configs`, in order."""
    return [plugin for config in configs for plugin in config.model.moe.plugins]


def fingerprint_plugins(plugins: Iterable[Plugin]) -> dict[str, dict[str, str]]:
    """Returns a manifest's "code" entry: the hash of the class of each of `plugins` by name, or {} if there is none."""
    hashes = _merge_digests((type(plugin).__name__, fingerprint_code(type(plugin))) for plugin in plugins)
    return {"code": hashes} if hashes else {}


class _Difference(NamedTuple):
    """A dotted manifest key whose stored value differs from the current run's."""

    key: str
    stored_value: object
    current_value: object


def _find_differences(stored: Manifest, current: Manifest, section: str) -> list[_Difference]:
    """Returns the differences between the manifests `stored` and `current` under the top-level key `section`."""
    stored_values = flatten_config(stored.get(section, {}), f"{section}.")
    current_values = flatten_config(current.get(section, {}), f"{section}.")
    return [
        _Difference(key, stored_values.get(key, _ABSENT), current_values.get(key, _ABSENT))
        for key in stored_values | current_values
        if key not in _IGNORED_KEYS and stored_values.get(key, ...) != current_values.get(key, ...)
    ]


def _strip_code_hashes(value: object) -> object:
    """Returns the manifest value `value` without the hashes of its stages."""
    if isinstance(value, list):
        return [_strip_code_hashes(item) for item in value]
    if isinstance(value, str):
        return _CODE_HASH_SUFFIX.sub("", value)
    return value


def _is_code_change(difference: _Difference) -> bool:
    """Returns whether `difference` is only in the hash of a stage, router or balancer."""
    if _ABSENT in (difference.stored_value, difference.current_value):
        return False
    if _PLUGIN_HASH_KEY.search(difference.key):
        return True
    return _strip_code_hashes(difference.stored_value) == _strip_code_hashes(difference.current_value)


def _join_descriptions(descriptions: list[str]) -> str:
    """Joins the first `_MAX_LISTED_DIFFERENCES` of `descriptions`, and counts the rest."""
    text = "; ".join(descriptions[:_MAX_LISTED_DIFFERENCES])
    omitted_count = len(descriptions) - _MAX_LISTED_DIFFERENCES
    return f"{text}; and {omitted_count} more" if omitted_count > 0 else text


def describe_mismatch(stored: Manifest, current: Manifest) -> str | None:
    """Returns how the manifests `stored` and `current` differ, or None if they describe the same run."""
    differences_by_section = [_find_differences(stored, current, section) for section in {**current, **stored}]
    all_differences = [difference for differences in differences_by_section for difference in differences]
    if not all_differences:
        return None
    if all(map(_is_code_change, all_differences)):
        keys = _join_descriptions([difference.key for difference in all_differences])
        return (
            "the settings and the data match, but the code of a stage, router or balancer, or a value that it uses, "
            f"changed ({keys}). The workdir is unmodified, and moe.load can still load its checkpoints"
        )
    # The first section that differs is the cause of the differences in later sections.
    differences = next(differences for differences in differences_by_section if differences)
    return _join_descriptions([f"{key} was {old} and is now {new}" for key, old, new in differences])
