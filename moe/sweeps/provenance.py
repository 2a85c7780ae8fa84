"""Keeps a workdir's rows consistent with the current measures and score definition, using `provenance.json`.

A row that is outdated is superseded. Its run is then pending, and is evaluated again from its checkpoints.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from moe.checkpointing.step_directories import list_step_directories
from moe.distributed import multihost
from moe.errors import InputError
from moe.evaluation.scores import SCORE_DEFINITION
from moe.storage.atomic import write_text_atomically
from moe.storage.versioned_json import read_versioned_json
from moe.sweeps.identity import fingerprint_callable, fingerprint_callable_in_format_1
from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.results import Results
from moe.sweeps.schedule import RunSpec, get_pending_runs
from moe.sweeps.workdir_layout import WorkdirLayout
from moe.training.manifest_format_1 import translate_stages
from moe.training.workdir import PROVENANCE_FILE

_FORMAT_VERSION = 1
_RECOVERY_ADVICE = "delete it and rerun the command to measure the runs again"


class Evaluation(msgspec.Struct, frozen=True, omit_defaults=True):
    """The inputs of an arm's rows that do not affect its models."""

    measure: str | None = None  # the fingerprint of `Arm.measure`
    remat: bool = False  # it determines `peak_bytes` and the training throughput
    cpu_device_count: int | None = None  # the experiment's `CPU_DEVICES`
    tasks: str | None = None  # the fingerprint of the tasks of lm-evaluation-harness


class Provenance(msgspec.Struct):
    """The content of `provenance.json`."""

    format: int = _FORMAT_VERSION
    evaluations: dict[str, Evaluation] = {}  # by arm name; an absent arm has the default
    # The arm name and the seed of each run that had a checkpoint when the manifest was migrated from format 1.
    format_1_runs: list[tuple[str, int]] = []


def _describe_evaluation(arm: PlannedArm, plan: Plan) -> Evaluation:
    measure = fingerprint_callable(arm.metric_function) if arm.metric_function else None
    tasks = plan.tasks.fingerprint if plan.tasks and arm.trained_by else None
    return Evaluation(measure, arm.config.model.remat, plan.experiment.cpu_device_count, tasks)


def read_provenance(workdir: Path) -> Provenance:
    """Returns the content of `provenance.json` in `workdir`, or the defaults if the file is absent."""
    path = workdir / PROVENANCE_FILE
    if not path.exists():
        return Provenance()
    try:
        return msgspec.convert(read_versioned_json(path, _FORMAT_VERSION, _RECOVERY_ADVICE), Provenance)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is corrupt ({error}); {_RECOVERY_ADVICE}") from None


def _write_provenance(workdir: Path, provenance: Provenance) -> None:
    if multihost.is_primary_process():
        text = msgspec.json.format(msgspec.json.encode(provenance), indent=1).decode()
        write_text_atomically(workdir / PROVENANCE_FILE, text + "\n")


def _has_checkpoint(run: RunSpec, layout: WorkdirLayout) -> bool:
    return bool(run.phase_indices and list_step_directories(layout.get_phase_checkpoint_directory(run, 0)))


def migrate_provenance(workdir: Path, plan: Plan, format_1_manifest: Mapping[str, Any]) -> None:
    """Writes the provenance of `workdir`, whose manifest `format_1_manifest` is about to be replaced."""
    provenance = Provenance()
    stored_arms = [plan.arms[name] for name in format_1_manifest["arms"]]
    for arm in stored_arms:
        entry = format_1_manifest["arms"][arm.name]
        measure = entry.get("measure")
        if measure and arm.metric_function and measure == fingerprint_callable_in_format_1(arm.metric_function):
            measure = fingerprint_callable(arm.metric_function)
        if translate_stages(entry["then"]) != entry["then"]:  # no measure has this value, so the rows are superseded
            measure = "outdated stage"
        remat = entry.get("model.remat", format_1_manifest["config"]["model"]["remat"])
        provenance.evaluations[arm.name] = Evaluation(measure, remat, plan.experiment.cpu_device_count)
    layout = WorkdirLayout(workdir, plan)
    stored_seeds = range(plan.seeds[0], plan.seeds[0] + format_1_manifest["config"]["sweep"]["seeds"])
    for arm, seed in itertools.product(stored_arms, stored_seeds):
        if _has_checkpoint(RunSpec(arm, seed), layout):
            provenance.format_1_runs.append((arm.name, seed))
    _write_provenance(workdir, provenance)


def _update_score_definition(plan: Plan, results: Results) -> None:
    """Supersedes the rows of an earlier score definition if runs may be added, so that no table has both."""
    definition = results.record["score_definition"]
    pending_runs = get_pending_runs(plan, results)
    may_add_seeds = len(plan.looks) > 1 and bool(plan.claims)
    if definition == SCORE_DEFINITION or not (pending_runs or may_add_seeds):
        return
    if plan.data_sources:  # scores on the built-in task are equal under all definitions
        results.supersede_rows("rows", {row["arm"] for row in results.list_stored_rows("rows")})
        results.supersede_rows("tuning", {run.arm.name for run in pending_runs if run.is_trial})
        if results.record.get("tuning"):  # the checkpoints were trained at the rates that these trials select
            results.record.setdefault("tuning_score_definition", definition)
    results.record["score_definition"] = SCORE_DEFINITION


def supersede_outdated_rows(workdir: Path, plan: Plan, results: Results) -> int:
    """Supersedes the rows in `results` that `plan` would evaluate differently, and returns their count."""
    provenance = read_provenance(workdir)
    multihost.wait_at_barrier()  # every process reads the files before the primary process replaces them
    evaluations = {arm.name: _describe_evaluation(arm, plan) for arm in plan.arms.values()}
    stored_evaluations = {name: provenance.evaluations.get(name, Evaluation()) for name in plan.arms}
    changed_arms = {name for name in plan.arms if evaluations[name] != stored_evaluations[name]}
    evaluated_arms = {row["arm"] for row in results.list_stored_rows("rows")}
    if any(evaluations[name].remat != stored_evaluations[name].remat for name in changed_arms & evaluated_arms):
        changed_arms |= evaluated_arms  # throughputs are ratios to a shared baseline arm
    original_row_count = len(results.record["rows"])
    original_superseded_count = len(results.record.get("superseded", []))
    results.supersede_rows("rows", changed_arms)
    _update_score_definition(plan, results)
    superseded_count = original_row_count - len(results.record["rows"])
    # Written first, so that an interruption never leaves old rows under the new provenance.
    if len(results.record.get("superseded", [])) > original_superseded_count:
        results.write_record()
    if changed_arms:
        provenance.evaluations |= evaluations
        _write_provenance(workdir, provenance)
    return superseded_count
