"""The pending runs of a sweep, their grouping into concurrent batches, and the estimate of the remaining time."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.results import Results

# Typical of a laptop. The measured throughput replaces `_DEFAULT_FLOPS_PER_SECOND` after the first steps.
_IMPORT_SECONDS = 12.0
_COMPILE_SECONDS = 4.0
_DEFAULT_FLOPS_PER_SECOND = 1e11

_FLOPS_PER_PARAMETER = 6  # per token, for the forward and the backward pass
_LAYER_OVERHEAD_PARAMS = 40_000  # a layer's operations other than matmuls, as an equivalent parameter count
_UNTRAINED_PHASE_STEPS = 20  # the cost of a first phase that a run does not train, as an equivalent step count


@dataclass(frozen=True, eq=False)
class RunSpec:
    """One arm with one seed: a reported run, or a learning-rate trial if `trial_learning_rate` is set."""

    arm: PlannedArm
    seed: int
    trial_learning_rate: float | None = None

    def __str__(self) -> str:
        label = f"{self.arm.name}, seed {self.seed}"
        if self.is_trial:
            label += f", trial at learning rate {self.trial_learning_rate:g}"
        return label

    @property
    def is_trial(self) -> bool:
        return self.trial_learning_rate is not None

    @property
    def phase_indices(self) -> range:
        """The indices of the training phases that the run trains or restores. Empty if the arm has no model."""
        return range(len(self.arm.phases) if self.arm.trained_by else 0)

    def estimate_phase_flops(self, phase_index: int) -> float:
        """Returns the approximate FLOP count of phase `phase_index`, for progress reporting and scheduling."""
        config = self.arm.phases[phase_index].config
        model = config.model
        lookup_params = 0 if model.tied else model.embedding_params // 2  # the input embedding needs no matmul
        params = model.active_params - lookup_params + model.num_layers * _LAYER_OVERHEAD_PARAMS
        is_trained = phase_index > 0 or self.arm.owns_first_phase
        step_count = config.train.steps if is_trained else _UNTRAINED_PHASE_STEPS
        return _FLOPS_PER_PARAMETER * params * config.train.batch_tokens * step_count

    @property
    def estimated_flops(self) -> float:
        """The approximate FLOP count of all training phases of the run."""
        return sum(self.estimate_phase_flops(index) for index in range(len(self.arm.phases)))


def _needs_trials(arm: PlannedArm) -> bool:
    """Returns whether the grid applies to `arm`. A user's optax transformation has its own learning rate."""
    return arm.owns_any_phase and any(isinstance(phase.config.train.optimizer, str) for phase in arm.phases)


def get_pending_runs(plan: Plan, results: Results, seed_counts: Mapping[str, int] | None = None) -> list[RunSpec]:
    """Returns the runs of `plan` that are not in `results`: the learning-rate trials, then the reported runs.

    `seed_counts` has the number of seeds by arm name. The default is that of `plan.seeds`.
    Reported runs are ordered by seed, so a temporary slowdown of the machine adds variance and biases no arm's timing.
    """
    arms = plan.arms.values()
    learning_rates = dict.fromkeys(plan.config.sweep.learning_rates)
    runs = []
    finished_trials = {(row["arm"], row["learning_rate"], row["seed"]) for row in results.find_rows("tuning")}
    finished_runs = {(row["arm"], row["seed"]) for row in results.find_rows("rows")}
    for arm, learning_rate, seed in itertools.product(arms, learning_rates, plan.trial_seeds):
        if _needs_trials(arm) and (arm.name, learning_rate, seed) not in finished_trials:
            runs.append(RunSpec(arm, seed, learning_rate))
    seed_counts = seed_counts or dict.fromkeys(plan.arms, len(plan.seeds))
    for index, seed in enumerate(plan.possible_seeds[: max(seed_counts.values())]):
        for arm in arms:
            if index < seed_counts[arm.name] and (arm.name, seed) not in finished_runs:
                runs.append(RunSpec(arm, seed))
    return runs


def _split_evenly(runs: Sequence[RunSpec], max_size: int) -> Iterator[tuple[RunSpec, ...]]:
    chunk_count = math.ceil(len(runs) / max_size)
    return itertools.batched(runs, math.ceil(len(runs) / chunk_count))


def batch_concurrent_runs(
    runs: Sequence[RunSpec], max_runs_per_group: int, group_count: int = 1
) -> Iterator[list[RunSpec]]:
    """Yields evenly sized batches of `runs` that may train concurrently.

    A batch has at most `max_runs_per_group` runs for each of `group_count` device groups, and a run's seed selects its
    group. Trials never share a batch with reported runs, because they select the learning rates of those runs.
    """
    for _, consecutive_runs in itertools.groupby(runs, lambda run: run.is_trial):
        runs_by_group: dict[int, list[RunSpec]] = {}
        for run in consecutive_runs:
            runs_by_group.setdefault(run.seed % group_count, []).append(run)
        chunks_by_group = [_split_evenly(group_runs, max_runs_per_group) for group_runs in runs_by_group.values()]
        for chunks in itertools.zip_longest(*chunks_by_group, fillvalue=()):
            yield list(itertools.chain(*chunks))


class TimeEstimator:
    """Estimates a sweep's remaining time from its remaining FLOPs and its throughput so far."""

    def __init__(self, runs: Sequence[RunSpec] = ()) -> None:
        self._total_flops = 0.0
        self._completed_flops = 0.0
        self._training_seconds = 0.0  # of the finished `measure_training` blocks
        self._start_time: float | None = None  # of the current block
        self._known_phases: set[tuple[str, int]] = set()
        self._pending_compilation_count = 0
        self.set_pending_runs(runs)

    def set_pending_runs(self, runs: Sequence[RunSpec]) -> None:
        """Makes `runs` the remaining work. The measured throughput and the compiled phases are kept."""
        self._total_flops = self._completed_flops + sum(run.estimated_flops for run in runs)
        phases = {(run.arm.get_phase_owner(index), index) for run in runs for index in run.phase_indices}
        self._pending_compilation_count = len(phases - self._known_phases)
        self._known_phases |= phases

    def record_compilation(self) -> None:
        """Records that one trainer has finished compiling."""
        self._pending_compilation_count = max(0, self._pending_compilation_count - 1)

    @contextlib.contextmanager
    def measure_training(self) -> Iterator[None]:
        """Counts the duration of the `with` block, which must exclude compilation, toward the measured throughput."""
        self._start_time = time.monotonic()
        yield
        self._training_seconds += time.monotonic() - self._start_time
        self._start_time = None

    def record_completed_flops(self, flops: float) -> None:
        self._completed_flops += flops

    def record_skipped_flops(self, flops: float) -> None:
        """Subtracts `flops` from the remaining work, such as for steps restored from a checkpoint."""
        self._total_flops -= flops

    @property
    def remaining_seconds(self) -> float:
        if self._completed_flops:
            current_seconds = 0.0 if self._start_time is None else time.monotonic() - self._start_time
            seconds_per_flop = (self._training_seconds + current_seconds) / self._completed_flops
        else:
            seconds_per_flop = 1 / _DEFAULT_FLOPS_PER_SECOND
        remaining_flops = max(0, self._total_flops - self._completed_flops)
        return self._pending_compilation_count * _COMPILE_SECONDS + remaining_flops * seconds_per_flop

    @property
    def remaining_seconds_with_imports(self) -> float:
        """`remaining_seconds` plus the estimated seconds to import JAX and compile the CPU kernels."""
        return _IMPORT_SECONDS + self.remaining_seconds
