"""Finds the workdir of a sweep, and fits the plan to what that workdir has fixed for its stored runs."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from moe.config.overrides import apply_overrides, get_specified_settings
from moe.errors import InputError
from moe.storage.paths import expand_user_path
from moe.sweeps.expansion import LEARNING_RATE_KEY
from moe.sweeps.experiment import Experiment
from moe.sweeps.identity import build_format_1_manifest_entries, build_manifest, get_default_workdir
from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import get_directory_names
from moe.training.manifest import CHAT_DATE_ENTRY, Manifest
from moe.training.manifest_format_1 import find_changed_settings, has_format_1_origin
from moe.training.manifest_growth import get_arm_entries, get_lengths, list_shared_arms, resolve_settings
from moe.training.workdir import describe_workdir_conflict, read_manifest

type PlanBuilder = Callable[..., Plan]  # `make_plan`, bound to all but `experiment` and its keyword-only arguments

_SWEPT_VALUES_SUFFIX = re.compile(r", \w+=.*")
_FORMAT_1_TRIAL_SEED_OFFSET = 1000


def _restore_format_1_learning_rates(experiment: Experiment, stored: Manifest) -> Experiment:
    """Returns `experiment` with the rates in `stored` in place of those that a later release may have changed."""
    if experiment.is_shipped or LEARNING_RATE_KEY not in get_specified_settings(experiment.config):
        config = apply_overrides(experiment.config, {LEARNING_RATE_KEY: resolve_settings(stored)[LEARNING_RATE_KEY]})
        experiment = dataclasses.replace(experiment, config=config)
    if not experiment.is_shipped:
        return experiment
    rates = {}
    for name in get_arm_entries(stored):  # a new swept value gets the rate that its arm has at the stored values
        rate = resolve_settings(stored, name)[LEARNING_RATE_KEY]
        rates[_SWEPT_VALUES_SUFFIX.sub("", name)] = rate
    if len(set(rates.values())) == 1:
        rates["*"] = rate
    return dataclasses.replace(experiment, learning_rates={"arithmetic": rates, "text": rates})


def _get_stored_trial_seeds(stored: Manifest) -> list[int]:
    if "trial_seeds" in stored:
        return stored["trial_seeds"]
    settings = resolve_settings(stored)
    seed_count = settings["sweep.seeds"]
    first_seed = settings["train.seed"] + seed_count + _FORMAT_1_TRIAL_SEED_OFFSET
    return [(first_seed + index) % 2**31 for index in range(seed_count)]


def _fit_plan(plan: Plan, stored: Manifest) -> Plan:
    """Returns `plan` with the directory names and the trial seeds of the manifest `stored`."""
    entries = get_arm_entries(stored)
    if not entries:
        return plan
    derived_names = get_directory_names(list(entries))  # format 1 does not store them
    stored_names = {name: entry.get("directory", derived_names[name]) for name, entry in entries.items()}
    directory_names = get_directory_names(list(plan.arms), stored_names)
    arms = {name: dataclasses.replace(arm, directory_name=directory_names[name]) for name, arm in plan.arms.items()}
    plan = dataclasses.replace(plan, arms=arms)
    trial_seeds = _get_stored_trial_seeds(stored)
    if not plan.config.sweep.learning_rates or trial_seeds == list(plan.trial_seeds):
        return plan
    note = f"All learning rates are selected on the trial seeds {trial_seeds}, with which this workdir was started."
    return dataclasses.replace(plan, trial_seeds=trial_seeds, notes=[*plan.notes, note])


def _build_format_1_plan(experiment: Experiment, stored: Manifest, build_plan: PlanBuilder) -> Plan:
    if stored.get("experiment") == experiment.name:
        experiment = _restore_format_1_learning_rates(experiment, stored)
    return build_plan(experiment, for_format_1_workdir=True)


def _build_stored_plan(experiment: Experiment, stored: Manifest, build_plan: PlanBuilder) -> Plan:
    """Returns the plan of `experiment` for the workdir with the manifest `stored`."""
    build_plan = functools.partial(build_plan, chat_date=stored.get(CHAT_DATE_ENTRY))
    if has_format_1_origin(stored):
        return _fit_plan(_build_format_1_plan(experiment, stored, build_plan), stored)
    return _fit_plan(build_plan(experiment), stored)


def _iter_default_workdirs(parent: Path) -> Iterator[tuple[Path, Manifest]]:
    """Yields each workdir in `parent` that has a readable manifest, with that manifest."""
    for path in sorted(parent.glob("*/")):
        try:
            stored = read_manifest(path)
        except InputError:
            continue
        if stored is not None:
            yield path, stored


def _may_resume_by_default(path: Path, stored: Manifest, plan: Plan, manifest: Manifest) -> bool:
    """Returns whether the format 1 workdir `path` can be the default for `plan`, without planning for it."""
    if plan.data_sources:  # its scores have an earlier definition
        return False
    if "learning_rate-" in path.name and LEARNING_RATE_KEY not in plan.user_settings:  # the stored rate was an override
        return False
    return all(key.startswith("model.") or key == LEARNING_RATE_KEY for key in find_changed_settings(stored, manifest))


def _find_default_workdir(experiment: Experiment, build_plan: PlanBuilder) -> tuple[Plan, Path]:
    """Returns the workdir under `runs/` that stores the most arms of the sweep, or else a new one, and the plan."""
    plan = build_plan(experiment)
    manifest = build_manifest(plan)
    new_path = get_default_workdir(plan, manifest)
    best_match = (plan, new_path)
    best_score = (0, 0)
    for path, stored in _iter_default_workdirs(new_path.parent):
        candidate = plan
        candidate_manifest = manifest
        if has_format_1_origin(stored):
            if not _may_resume_by_default(path, stored, plan, manifest):
                continue
            candidate = _build_format_1_plan(experiment, stored, build_plan)
            candidate_manifest = build_manifest(candidate)
        shared_arms = list_shared_arms(stored, candidate_manifest)
        same_length_count = sum(plan.arms[name].config.train.steps in get_lengths(stored, name) for name in shared_arms)
        score = (same_length_count, len(shared_arms))
        if score <= best_score:
            continue
        build_entries = functools.partial(build_format_1_manifest_entries, candidate)
        if describe_workdir_conflict(stored, candidate_manifest, build_entries) is None:
            is_other_day = stored.get(CHAT_DATE_ENTRY) != candidate_manifest.get(CHAT_DATE_ENTRY)
            fitted = (
                _build_stored_plan(experiment, stored, build_plan) if is_other_day else _fit_plan(candidate, stored)
            )
            best_match = (fitted, path)
            best_score = score
    return best_match


def plan_in_workdir(
    experiment: Experiment, workdir: str | os.PathLike[str] | None, build_plan: PlanBuilder
) -> tuple[Plan, Path]:
    """Returns the plan of `experiment` for `workdir`, and that path. None selects the default workdir."""
    if workdir is None:
        return _find_default_workdir(experiment, build_plan)
    path = expand_user_path(workdir)
    stored = read_manifest(path)
    if stored is None:
        return build_plan(experiment), path
    return _build_stored_plan(experiment, stored, build_plan), path
