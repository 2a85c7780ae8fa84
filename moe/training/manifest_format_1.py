"""Recomputes a manifest of format 1, whose hashes cover less. A workdir is checked against it once, then migrated."""

import copy
import dataclasses
import itertools
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from moe.checkpointing.huggingface.pretrained import PretrainedModel
from moe.config.overrides import apply_overrides, flatten_config, get_short_key, get_specified_settings
from moe.config.plugins import get_plugin_source
from moe.config.schema import Config, normalize_source_name
from moe.config.serialization import fill_format_1_defaults
from moe.data.dataset import Dataset
from moe.data.pairs import PairDataset
from moe.storage.hashing import hash_json
from moe.storage.versioned_json import read_utf8_text
from moe.tokenization.huggingface import HuggingFaceTokenizer
from moe.tokenization.huggingface_files import ESSENTIAL_FILES
from moe.tokenization.tokenizer import Tokenizer
from moe.training.fine_tuning import PretrainedResolver, Source
from moe.training.manifest import NON_IDENTITY_KEYS, Manifest, collect_plugins
from moe.training.manifest_growth import describe_conflict, get_arm_entries, get_unused_settings, resolve_settings

_STRENGTH_KEY = "model.moe.balance_strength"
_SOURCE_TOKENIZERS_ENTRY = "source_tokenizers"
# The shipped experiments' stages that were rewritten after format 1, with the same effect on later training phases.
# Each maps the start and the hash of the stored description to those of the current source.
_REWRITTEN_STAGES = {
    ("ReverseGates(", "183eddda0f39ab71"): ("ReverseGateColumns(", "4f87be2b7f986ea0"),
    ("Prune(", "c6ffec4c84d2b8d1"): ("PruneExperts(", "643f94b52571f468"),
    ("Damage(remedy", "95d8f7b806e25fca"): ("PerturbAndRepair(method", "000449f0c1cd17df"),
    ("Collapse(", "706a50ad30251d2b"): ("CollapseRouting(", "54ca811ce49d3d1d"),
}


def _read_format_1_tokenizer(source: PretrainedModel) -> HuggingFaceTokenizer:
    """Returns the tokenizer of `source` with the files that format 1 read, before its migration."""
    names = [name for name in ESSENTIAL_FILES if (source.path / name).is_file()]
    files = tuple((name, read_utf8_text(source.path / name)) for name in names)
    return dataclasses.replace(source.tokenizer, files=files)


class Format1Resolver(PretrainedResolver):
    """The resolver for a workdir that was created with format 1, whose runs must keep what they inherited."""

    def _open_source(self, name: str) -> Source:
        source = super()._open_source(name)
        if not isinstance(source, PretrainedModel):
            return source
        tokenizer = _read_format_1_tokenizer(source).migrate_from_format_1()
        return dataclasses.replace(source, config=source.format_1_config, tokenizer=tokenizer)

    def build_config(self, base: Config, overrides: Mapping[str, object]) -> Config:
        """Returns the config with the source model's `balance_strength` for any balancer, unless one is specified."""
        config = super().build_config(base, overrides)
        source = self.find_source(config)
        if source is None or _STRENGTH_KEY in get_specified_settings(config):
            return config
        return apply_overrides(config, {_STRENGTH_KEY: source.config.model.moe.balance_strength})


def _list_tokenizer_digests(source: Source) -> list[str]:
    """Returns the format 1 digest of the tokenizer of `source` for each prompt format that data files may give it."""
    if isinstance(source, PretrainedModel):
        stored = Tokenizer.to_json(_read_format_1_tokenizer(source))
    else:
        stored = dict(source.stored_tokenizer)
    return [
        hash_json(stored | {"questions": has_questions, "documents": has_documents})
        for has_questions, has_documents in itertools.product((False, True), repeat=2)
    ]


def build_format_1_entries(
    configs: Iterable[Config], sources: Mapping[str, Source | None], datasets: Iterable[Dataset | PairDataset | None]
) -> dict[str, object]:
    """Returns the "start", "code" and "data" entries of a format 1 manifest. `sources` are by name.

    A further entry has the digests that the sources' tokenizers had, because a migration may change them.
    """
    source_fingerprints = {
        name: source.format_1_fingerprint if isinstance(source, PretrainedModel) else source.fingerprint
        for name, source in sources.items()
        if source is not None
    }
    data_fingerprints: dict[str, str] = {}
    for dataset in datasets:
        if dataset is not None:
            data_fingerprints |= dataset.fingerprint
    return {
        "start": source_fingerprints,
        "code": {type(plugin).__name__: hash_json(get_plugin_source(plugin)) for plugin in collect_plugins(configs)},
        "data": data_fingerprints,
        _SOURCE_TOKENIZERS_ENTRY: [
            digest for source in sources.values() if source is not None for digest in _list_tokenizer_digests(source)
        ],
    }


def translate_stages(descriptions: Iterable[str]) -> list[str]:
    """Returns the stage `descriptions` of a format 1 manifest, with each of `_REWRITTEN_STAGES` in its current form."""
    translated = []
    for description in descriptions:
        for (stored_prefix, stored_hash), (prefix, code_hash) in _REWRITTEN_STAGES.items():
            if description.startswith(stored_prefix) and description.endswith(stored_hash):
                description = prefix + description.removeprefix(stored_prefix).removesuffix(stored_hash) + code_hash
        translated.append(description)
    return translated


def describe_format_1_conflict(stored: Manifest, current: Manifest, format_1_entries: Manifest) -> str | None:
    """Returns why the workdir with the format 1 manifest `stored` cannot hold the runs of `current`, or None.

    `format_1_entries` has the entries of `current` that format 1 computed differently.
    """
    stored = copy.deepcopy(dict(stored))
    expected: dict[str, Any] = {**current, **format_1_entries}
    stored_config = stored.get("config", {})
    if flatten_config(stored_config).get("data.keep_blank_lines"):  # the digests then covered the exact text
        expected["data"] = current["data"]
    source_tokenizer_digests = expected.pop(_SOURCE_TOKENIZERS_ENTRY, ())
    if stored.get("data", {}).get("tokenizer") in source_tokenizer_digests:
        stored["data"]["tokenizer"] = expected["data"].get("tokenizer")
    stored["config"] = fill_format_1_defaults(stored_config)
    train = stored["config"]["train"]
    train["start_from"] = normalize_source_name(train["start_from"])
    stored["start"] = {normalize_source_name(name): digest for name, digest in stored.get("start", {}).items()}
    for name, arm in stored.get("arms", {}).items():
        arm.pop("measure", None)
        stages = translate_stages(arm.get("then", ()))
        if stages == expected.get("arms", {}).get(name, {}).get("then"):  # a user's copy may have the stored source
            arm["then"] = stages
        if "train.start_from" in arm:
            arm["train.start_from"] = normalize_source_name(arm["train.start_from"])
    conflict = describe_conflict(stored, expected)
    missing_arms = [name for name in get_arm_entries(stored) if name not in get_arm_entries(current)]
    if conflict is None and missing_arms:  # the migration recomputes the hashes of each arm from its definition
        return f"an earlier version wrote it, so the first command must have all its arms, and lacks {missing_arms}"
    return conflict


def has_format_1_origin(stored: Manifest) -> bool:
    """Returns whether the manifest `stored` has format 1, or was migrated from it."""
    return stored.get("migrated_from", stored["format"]) == 1


def find_changed_settings(stored: Manifest, current: Manifest) -> dict[str, object]:
    """Returns the base settings of `stored` that `current` does not sweep and has another value for, by full key."""
    current_settings = resolve_settings(current)
    ignored_keys = {*NON_IDENTITY_KEYS, *current.get("swept", ()), *get_unused_settings(current), "model.vocab_size"}
    return {
        key: value
        for key, value in resolve_settings(stored).items()
        if key not in ignored_keys and value != current_settings[key]
    }


def _format_flag(key: str, value: object) -> str:
    text = f"({','.join(map(str, value))})" if isinstance(value, list) else str(value)
    return shlex.quote(f"--config.{get_short_key(key)}={text}")


def describe_resuming_settings(stored: Manifest, current: Manifest) -> str | None:
    """Returns a sentence with the settings that give `current` the base config of `stored`, or None if it has it."""
    settings = find_changed_settings(stored, current)
    if not settings or stored.get("experiment") != current.get("experiment"):
        return None
    if "arms" not in stored:
        overrides = {get_short_key(key): value for key, value in settings.items()}
        return f"Defaults have changed since it was started. To resume it, add these overrides: {overrides}"
    seed_count = resolve_settings(stored)["sweep.seeds"]
    current_settings = resolve_settings(current)
    if current_settings["sweep.seeds"] != seed_count or current_settings["sweep.max_seeds"] is not None:
        settings["sweep.seeds"] = seed_count
    flags = " ".join(_format_flag(key, value) for key, value in settings.items())
    return f"Defaults have changed since it was started. To resume it, set: {flags}"
