"""Selects the stored rows and checkpoints that belong to a plan, in a workdir that other commands have also used."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from moe.distributed import multihost
from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.results import Results, Row, Section
from moe.training.manifest_growth import get_lengths
from moe.training.run_lengths import get_final_step_directory, select_run_length
from moe.training.workdir import read_manifest


def _select_checkpoints(workdir: Path, arms: list[PlannedArm]) -> None:
    """Makes the latest checkpoint in each run directory of `arms` that of the arm's current `steps`."""
    with multihost.synchronize_errors():
        if multihost.is_primary_process():
            for arm in arms:
                for run_directory in sorted((workdir / "checkpoints" / arm.directory_name).glob("seed-*")):
                    select_run_length(run_directory, arm.config.train)


def _locate_checkpoint(workdir: Path, row: Row, step_count: int, arm: PlannedArm) -> str:
    """Returns the "checkpoint" of `row`, whose run of `arm` has `step_count` steps."""
    run_directory = PurePosixPath("checkpoints", arm.get_run_subdirectory(row["seed"]))
    if step_count == arm.config.train.steps:
        return str(run_directory)
    return get_final_step_directory(workdir / run_directory, step_count).relative_to(workdir).as_posix()


def select_planned_rows(
    workdir: Path, plan: Plan, results: Results, seed_counts: Mapping[str, int] | None = None
) -> None:
    """Makes the rows and trials in `results` exactly the stored ones of `plan`. The others become inactive.

    `seed_counts` has the number of seeds by arm name. The default is that of `plan.seeds`.
    """
    manifest = read_manifest(workdir)
    assert manifest is not None
    lengths = {name: get_lengths(manifest, name) for name in plan.arms}
    grown_arms = {name: arm for name, arm in plan.arms.items() if len(lengths[name]) > 1}
    _select_checkpoints(workdir, list(grown_arms.values()))

    def get_step_count(row: Row) -> int:
        return row.get("train_steps", lengths[row["arm"]][0])

    def is_planned(section: Section, row: Row) -> bool:
        arm = plan.arms.get(row["arm"])
        if arm is None or get_step_count(row) != arm.config.train.steps:
            return False
        seed_count = len(plan.seeds) if seed_counts is None else seed_counts[arm.name]
        return section == "tuning" or row["seed"] < plan.seeds[0] + seed_count

    has_moved_checkpoint = False
    for row in results.list_stored_rows("rows"):
        if row["arm"] in grown_arms and "checkpoint" in row:
            checkpoint = _locate_checkpoint(workdir, row, get_step_count(row), grown_arms[row["arm"]])
            has_moved_checkpoint |= checkpoint != row["checkpoint"]
            row["checkpoint"] = checkpoint
    steps_by_arm = {name: arm.config.train.steps for name, arm in plan.arms.items()}
    if results.select_rows(is_planned, steps_by_arm) or has_moved_checkpoint:
        results.write_record()
