"""Trains a batch of runs concurrently, on a pool of threads that also compile and evaluate them."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax

from moe.errors import Diverged
from moe.model.transformer import Transformer
from moe.sweeps.context import SweepContext
from moe.sweeps.futures import iter_completed
from moe.sweeps.learning_rates import select_learning_rate
from moe.sweeps.schedule import RunSpec
from moe.sweeps.stages import apply_stages
from moe.training.history import History

# The memory budget of the runs that execute together. A step too large to share it already saturates the cores.
_CONCURRENT_MEMORY_BYTES = 512 << 20


class TrainingResult(NamedTuple):
    """The model after a run's last training phase, and the history of each phase."""

    model: Transformer
    histories: Sequence[History]


class ConcurrentTrainer:
    """A trainer of sweep runs, on a pool of threads. Each training phase resumes from its latest checkpoint."""

    def __init__(self, context: SweepContext) -> None:
        self._context = context
        self._directory_locks: dict[Path, threading.Lock] = {}  # runs that share a phase share its directory
        self._memory_condition = threading.Condition()
        self._reserved_bytes: Counter[int] = Counter()  # by the index of the device group
        self._is_cancelled = False

    def train_runs[Result](
        self, runs: Sequence[RunSpec], finish_run: Callable[[RunSpec, TrainingResult], Result]
    ) -> dict[RunSpec, Future[Result]]:
        """Trains each run in `runs` whose arm has a model, and returns the completed futures of `finish_run` by run.

        A run's thread compiles its programs if necessary, trains it, and calls `finish_run`. The future of a diverged
        run raises `Diverged`. Any other error cancels all the runs and propagates.
        """
        runs_to_train = [run for run in runs if run.phase_indices]
        # The owner of a shared phase starts before the arms that reuse it. Consecutive runs differ in their arm, so
        # that threads do not wait for one compilation, and the last runs are short, so that the threads end together.
        runs_to_train.sort(key=lambda run: (not run.arm.owns_first_phase, run.seed, -run.estimated_flops))
        with ThreadPoolExecutor(self._context.trainer_pool.max_concurrent_runs) as executor:
            try:
                futures = {run: executor.submit(self._execute_run, run, finish_run) for run in runs_to_train}
                for future in iter_completed(futures.values()):
                    if not isinstance(future.exception(), Diverged):
                        future.result()  # reports a full disk or a corrupt checkpoint before the other runs finish
            except BaseException:  # only this thread raises KeyboardInterrupt
                self._is_cancelled = True
                executor.shutdown(cancel_futures=True)
                raise
        return futures

    def _execute_run[Result](self, run: RunSpec, finish_run: Callable[[RunSpec, TrainingResult], Result]) -> Result:
        self._context.trainer_pool.compile_run(run)
        with self._reserve_memory(run):
            training = self._train_run(run)
            self._raise_if_cancelled()
            return finish_run(run, training)

    @contextlib.contextmanager
    def _reserve_memory(self, run: RunSpec) -> Iterator[None]:
        """Waits until the steps of `run` fit in `_CONCURRENT_MEMORY_BYTES`, or until its devices have no other run."""
        trainer_pool = self._context.trainer_pool
        group_index = trainer_pool.get_group_index(run)
        peak_bytes = max(trainer.peak_bytes for trainer in trainer_pool.get_trainers(run))
        max_other_bytes = max(0, _CONCURRENT_MEMORY_BYTES - peak_bytes)
        with self._memory_condition:
            self._memory_condition.wait_for(lambda: self._reserved_bytes[group_index] <= max_other_bytes)
            self._reserved_bytes[group_index] += peak_bytes
        try:
            yield
        finally:
            with self._memory_condition:
                self._reserved_bytes[group_index] -= peak_bytes
                self._memory_condition.notify_all()

    def _train_run(self, run: RunSpec) -> TrainingResult:
        """Trains each phase of `run`, or restores its final checkpoint if another run or command has trained it."""
        context = self._context
        model = None
        histories = []
        for phase_index, trainer in enumerate(context.trainer_pool.get_trainers(run)):
            checkpoint_directory = context.layout.get_phase_checkpoint_directory(run, phase_index)
            event_directory = context.layout.get_phase_event_directory(run, phase_index)
            get_initial_model = None
            if model is not None:
                get_initial_model = functools.partial(self._apply_following_stages, run, phase_index - 1, model)
            with (
                self._directory_locks.setdefault(checkpoint_directory, threading.Lock()),
                self._track_progress(run, phase_index) as record_step,
            ):
                model, history = trainer.run_training(
                    run.seed,
                    select_learning_rate(run, phase_index, context.results),
                    checkpoint_directory,
                    event_directory,
                    record_step,
                    functools.partial(self._log_warning, run),
                    get_initial_model,
                )
            histories.append(history)
        assert model is not None
        return TrainingResult(model, histories)

    def _apply_following_stages(self, run: RunSpec, phase_index: int, model: Transformer) -> Transformer:
        with jax.set_mesh(self._context.trainer_pool.get_trainers(run)[phase_index].mesh):
            return apply_stages(run.arm, phase_index, run.seed, model)

    def _log_warning(self, run: RunSpec, warning: str) -> None:
        self._context.progress.log_message(f"{run}: {warning}")

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    @contextlib.contextmanager
    def _track_progress(self, run: RunSpec, phase_index: int) -> Iterator[Callable[[int, float], None]]:
        """Yields the step callback of phase `phase_index` of `run`.

        On exit, it removes unexecuted steps from the time estimate.
        """
        estimator = self._context.estimator
        train_config = run.arm.phases[phase_index].config.train
        flops_per_step = run.estimate_phase_flops(phase_index) / train_config.steps
        phase_count = len(run.phase_indices)
        phase_label = f"phase {phase_index + 1} of {phase_count}, " if phase_count > 1 else ""
        last_step = 0

        def record_step(step: int, loss: float) -> None:
            nonlocal last_step
            self._raise_if_cancelled()
            executed_steps = min(step - last_step, train_config.log_every)
            restored_steps = step - last_step - executed_steps
            estimator.record_completed_flops(flops_per_step * executed_steps)
            estimator.record_skipped_flops(flops_per_step * restored_steps)
            last_step = step
            self._context.show_run_status(run, f"{phase_label}step {step} of {train_config.steps}, loss {loss:.3f}")

        try:
            self._raise_if_cancelled()
            yield record_step
        finally:
            estimator.record_skipped_flops(flops_per_step * (train_config.steps - last_step))
