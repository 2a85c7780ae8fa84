"""The state that the training and the evaluation of a sweep's runs share."""

from collections.abc import Mapping
from dataclasses import dataclass

from moe.report.progress import StatusLine
from moe.sweeps.device_groups import TrainerPool
from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.results import Results
from moe.sweeps.schedule import RunSpec, TimeEstimator
from moe.sweeps.workdir_layout import WorkdirLayout


@dataclass(frozen=True)
class SweepContext:
    """The plan, the trainers, the output paths and the progress display of an executing sweep."""

    plan: Plan
    trainer_pool: TrainerPool
    layout: WorkdirLayout
    results: Results
    progress: StatusLine
    estimator: TimeEstimator
    run_labels: Mapping[RunSpec, str]  # such as "run 2 of 15: k=2, seed 0"
    timing_baseline: PlannedArm | None  # None if no arm has a model

    def show_run_status(self, run: RunSpec, status: str) -> None:
        """Displays the label of `run`, `status` and the remaining time on the status line."""
        self.progress.update(f"{self.run_labels[run]}, {status}", self.estimator.remaining_seconds)
