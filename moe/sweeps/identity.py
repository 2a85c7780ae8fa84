"""Computes what identifies a sweep's runs: the manifest, the default workdir, and each arm's evaluation."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Collection
from pathlib import Path

from moe.config.code_identity import discard_stale_caches, fingerprint_code
from moe.config.overrides import apply_overrides, diff_configs, flatten_config, get_short_key, resolve_keys, to_config
from moe.config.plugins import Plugin
from moe.config.presets import SIZES, default_config
from moe.config.schema import Config
from moe.config.serialization import serialize_config, serialize_config_compact, serialize_settings
from moe.data.pairs import PairDataset
from moe.storage.hashing import hash_json
from moe.sweeps.experiment import Train
from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm, to_slug
from moe.training.fine_tuning import Source, fingerprint_sources
from moe.training.manifest import (
    NON_IDENTITY_KEYS,
    Manifest,
    collect_plugins,
    describe_data,
    fingerprint_plugins,
    to_json_types,
)
from moe.training.manifest_format_1 import build_format_1_entries
from moe.training.manifest_growth import TRAIN_STAGE_PREFIX


def fingerprint_callable(stage: object) -> str:
    """Returns the class name and the scalar fields of a stage or measure, and the hash of all that it refers to."""
    assert dataclasses.is_dataclass(stage)
    values = {field.name: getattr(stage, field.name, None) for field in dataclasses.fields(stage)}
    # The repr of another value may contain an address or the order of a set.
    fields = [f"{name}={value!r}" for name, value in values.items() if isinstance(value, int | float | str)]
    return f"{type(stage).__name__}({', '.join(fields)}) with code {fingerprint_code(stage)}"


def fingerprint_callable_in_format_1(stage: object) -> str:
    """Returns the repr of a stage or measure, and the hash of the source of its `__call__`."""
    return f"{stage} with code {hash_json(inspect.getsource(type(stage).__call__))}"


def _describe_train_stage(stage: Train) -> str:
    settings = serialize_settings(resolve_keys(stage.settings))
    return f"{TRAIN_STAGE_PREFIX}{json.dumps(settings, sort_keys=True, default=list)}"


def _build_arm_entry(arm: PlannedArm, base_config: Config, fingerprint: Callable[[object], str]) -> dict[str, object]:
    """Returns the settings in which `arm` differs from `base_config`, and its stages as `fingerprint` gives them."""
    entry = serialize_settings(diff_configs(arm.config, base_config))
    entry["then"] = [
        _describe_train_stage(stage) if isinstance(stage, Train) else fingerprint(stage) for stage in arm.stages
    ]
    if not arm.trained_by:  # an arm without a model may benchmark the mesh, so its results depend on the mesh
        entry["mesh"] = vars(arm.config.mesh)
    return entry


def _collect_arm_plugins(arm: PlannedArm) -> list[Plugin]:
    """Returns the user-defined routers and balancers of `arm` and of its source model, which a row also scores."""
    source_configs = [arm.source.config] if arm.source else []
    return collect_plugins([*source_configs, *(phase.config for phase in arm.phases)])


def _get_sources(arms: Collection[PlannedArm]) -> dict[str, Source | None]:
    return {arm.config.train.start_from: arm.source for arm in arms}


def _get_pair_datasets(arms: Collection[PlannedArm]) -> list[PairDataset | None]:
    return [phase.pairs for arm in arms for phase in arm.phases]


def _fingerprint_inputs(arms: Collection[PlannedArm]) -> dict[str, object]:
    """Returns the entries of `arms` that describe their source models and data."""
    data_entries = describe_data([arm.dataset for arm in arms], _get_pair_datasets(arms))
    return {"start": {}, **fingerprint_sources(_get_sources(arms)), **data_entries}


def build_manifest(plan: Plan) -> Manifest:
    """Returns the settings, code and data that determine the models of `plan`, and where its workdir stores them."""
    arm_entries = {
        arm.name: {
            **_build_arm_entry(arm, plan.config, fingerprint_callable),
            **fingerprint_plugins(_collect_arm_plugins(arm)),
            **_fingerprint_inputs([arm]),
            "directory": arm.directory_name,
        }
        for arm in plan.arms.values()
    }
    manifest = {
        "experiment": plan.experiment.name,
        "config": serialize_config(plan.config),
        **_fingerprint_inputs(plan.arms.values()),
        "swept": list(plan.sweep),
        "trial_seeds": list(plan.trial_seeds) if plan.config.sweep.learning_rates else [],
        "planned_arms": list(plan.arms),
        "arms": arm_entries,
    }
    return to_json_types(manifest)


def build_format_1_manifest_entries(plan: Plan) -> Manifest:
    """Returns the entries that format 1 computed differently from `build_manifest(plan)`."""
    arms = plan.arms.values()
    configs = [phase.config for arm in arms for phase in arm.phases]
    arm_entries = {arm.name: _build_arm_entry(arm, plan.config, fingerprint_callable_in_format_1) for arm in arms}
    datasets = [*(arm.dataset for arm in arms), *_get_pair_datasets(arms)]
    return {**build_format_1_entries(configs, _get_sources(arms), datasets), "arms": arm_entries}


def get_default_workdir(plan: Plan, manifest: Manifest) -> Path:
    """Returns the name of a new default workdir, `runs/EXPERIMENT/LABEL-HASH`. It ignores the `NON_IDENTITY_KEYS`."""
    size = plan.experiment.size
    preset_settings = flatten_config(to_config(default_config(size)) if size in SIZES else Config())
    config = apply_overrides(plan.config, {key: preset_settings[key] for key in NON_IDENTITY_KEYS})
    hashed_entries = {**manifest, "config": serialize_config_compact(config), "trial_seeds": None}
    short_keys = [get_short_key(key) for key in plan.user_settings if key in plan.sweep or key not in NON_IDENTITY_KEYS]
    label = "-".join([size, *plan.domain_names, *short_keys])
    return Path("runs", plan.experiment.name, f"{to_slug(label)}-{hash_json(hashed_entries)[:8]}")


def discard_stale_arm_caches(plan: Plan) -> None:
    """Clears the caches of this process if the code of a router, balancer, stage or measure of `plan` has changed."""
    user_objects: list[object] = []
    for arm in plan.arms.values():
        user_objects += [*map(type, _collect_arm_plugins(arm)), *arm.stages, arm.metric_function]
    discard_stale_caches(user_objects)
