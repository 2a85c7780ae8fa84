"""Assigns a sweep's runs to groups of devices, creates their trainers, and compiles them."""

import platform
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from moe.distributed import multihost
from moe.distributed.host_resources import get_cpu_count
from moe.distributed.mesh import build_mesh_for_config, split_device_groups
from moe.evaluation import costs
from moe.evaluation.evaluator import evaluate_batch, iter_evaluation_batches
from moe.report.progress import StatusLine
from moe.sweeps.futures import iter_completed
from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.results import Environment
from moe.sweeps.schedule import RunSpec, TimeEstimator
from moe.training.memory_estimate import check_host_memory
from moe.training.trainer import Trainer

_CPU_CORE_COUNT = get_cpu_count()
_COMPILE_THREAD_COUNT = min(4, _CPU_CORE_COUNT)
# A small model's step gains little from a second core, so on a CPU several runs train concurrently.
# With one more thread than cores, no core is idle while another finishes its part of an operation.
_CPU_TRAINING_THREAD_COUNT = _CPU_CORE_COUNT + 1
# A batch keeps its models until it is timed, and has no rows before that. Each batch ends with some cores idle.
_BATCH_WEIGHT_BYTES = 128 << 20
_MAX_BATCH_RUNS = 32
_FLOAT32_BYTES = 4


def _is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def describe_environment() -> Environment:
    """Returns the hardware and the software versions, for `results.json`."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        unit = "cores" if _CPU_CORE_COUNT > 1 else "core"
        device_name = f"{platform.machine()} CPU ({_CPU_CORE_COUNT} {unit})"
    else:
        device_name = device.device_kind
    return Environment(
        device=device_name,
        jax=jax.__version__,
        python=platform.python_version(),
        devices=jax.device_count(),
        processes=multihost.get_process_count(),
    )


def check_arms_fit_devices(arms: Iterable[PlannedArm]) -> None:
    """Rejects any of `arms` whose mesh or weights do not fit this machine, before an earlier arm trains."""
    for config in (phase.config for arm in arms if arm.trained_by for phase in arm.phases):
        build_mesh_for_config(config)
        if jax.default_backend() == "cpu" and multihost.get_process_count() == 1:
            check_host_memory(config)


class DeviceGroup:
    """The trainers on one group of devices: one per training phase, by arm name."""

    def __init__(self, devices: Sequence[jax.Device] | None) -> None:
        self.trainers: dict[str, list[Trainer]] = {}
        self._devices = devices
        self._trainer_by_phase: dict[tuple[str, int], Trainer] = {}

    def add_arm(self, arm: PlannedArm) -> None:
        """Creates those trainers of `arm` that do not exist yet."""
        if not arm.trained_by:
            return
        self.trainers[arm.name] = []
        for index, phase in enumerate(arm.phases):
            key = (arm.get_phase_owner(index), index)
            if key not in self._trainer_by_phase:
                earlier_configs = [earlier_phase.config for earlier_phase in arm.phases[:index]]
                self._trainer_by_phase[key] = Trainer(
                    phase.config, arm.dataset, arm.source, phase.pairs, earlier_configs, self._devices
                )
            self.trainers[arm.name].append(self._trainer_by_phase[key])

    @property
    def allows_concurrent_runs(self) -> bool:
        """Whether runs may train concurrently: only on a CPU without a mesh, where no collective can be reordered."""
        has_mesh = any(trainer.mesh for trainers in self.trainers.values() for trainer in trainers)
        return _is_cpu_backend() and not has_mesh


def _create_device_groups(plan: Plan) -> list[DeviceGroup]:
    """Returns one group per disjoint mesh of `plan` that fits on the devices, and at most one per seed."""
    has_uniform_mesh = all(arm.config.mesh == plan.config.mesh for arm in plan.arms.values())
    # Simulated CPU devices share the same cores, so using more of them would gain nothing.
    if has_uniform_mesh and not _is_cpu_backend():
        devices_per_group = split_device_groups(plan.config.mesh)[: len(plan.possible_seeds)]
        if len(devices_per_group) > 1:
            return [DeviceGroup(devices) for devices in devices_per_group]
    return [DeviceGroup(None)]


def _compile_evaluation(trainer: Trainer, arm: PlannedArm) -> None:
    """Compiles the decoding and the evaluation of the model of `trainer`."""
    with jax.set_mesh(trainer.mesh):
        model = trainer.abstract_model
        costs.compile_decode_loop(model)
        first_domain = arm.dataset.get_split("test")[0]
        batch, _ = next(iter_evaluation_batches(first_domain, model))
        evaluate_batch.lower(model, batch).compile()


class TrainerPool:
    """The trainers of some arms of `plan`, on all its device groups. A run's seed selects its group."""

    def __init__(self, plan: Plan, estimator: TimeEstimator) -> None:
        self.groups = _create_device_groups(plan)
        self.arms: set[PlannedArm] = set()
        self._estimator = estimator
        self._compile_semaphore = threading.Semaphore(_COMPILE_THREAD_COUNT)
        self._compile_locks: dict[Trainer, threading.Lock] = {}
        self._compiled_trainers: set[Trainer] = set()
        self._evaluated_trainers: set[Trainer] = set()

    def add_arms(self, arms: Iterable[PlannedArm]) -> None:
        """Creates the trainers of `arms`, without compiling them."""
        for arm in arms:
            self.arms.add(arm)
            for group in self.groups:
                group.add_arm(arm)

    @property
    def max_concurrent_runs(self) -> int:
        """The maximum number of runs that execute at the same time."""
        return _CPU_TRAINING_THREAD_COUNT if _is_cpu_backend() else len(self.groups)

    def get_group_index(self, run: RunSpec) -> int:
        """Returns the index in `groups` of the devices that execute `run`."""
        return run.seed % len(self.groups)

    def get_trainers(self, run: RunSpec) -> list[Trainer]:
        """Returns one trainer per training phase of `run`."""
        group = self.groups[self.get_group_index(run)]
        return [group.trainers[run.arm.name][index] for index in run.phase_indices]

    def get_max_runs_per_group(self, runs: Sequence[RunSpec]) -> int:
        """Returns the maximum number of `runs` per device group in a batch."""
        param_counts = [run.arm.phases[index].config.model.params for run in runs for index in run.phase_indices]
        if not param_counts or not self.groups[0].allows_concurrent_runs:
            return 1
        return max(1, min(_MAX_BATCH_RUNS, _BATCH_WEIGHT_BYTES // (_FLOAT32_BYTES * max(param_counts))))

    def _compile_trainer(self, trainer: Trainer, arm: PlannedArm, is_evaluated: bool) -> None:
        """Compiles the steps of `trainer` and, if `is_evaluated`, its evaluation, unless another call has done so."""
        with self._compile_locks.setdefault(trainer, threading.Lock()):
            if trainer not in self._compiled_trainers:
                with self._compile_semaphore:
                    trainer.compile_steps()
                self._compiled_trainers.add(trainer)
                self._estimator.record_compilation()
            if is_evaluated and trainer not in self._evaluated_trainers:
                with self._compile_semaphore:
                    _compile_evaluation(trainer, arm)
                self._evaluated_trainers.add(trainer)

    def compile_run(self, run: RunSpec) -> None:
        """Compiles the programs of `run` in the calling thread. Several threads may call it."""
        trainers = self.get_trainers(run)
        for trainer in trainers:
            self._compile_trainer(trainer, run.arm, is_evaluated=trainer is trainers[-1])

    def compile_runs(self, runs: Sequence[RunSpec], progress: StatusLine) -> None:
        """Compiles the programs of `runs` in parallel, each once."""
        run_by_trainers = {tuple(self.get_trainers(run)): run for run in runs if run.phase_indices}
        # Processes share the autotuning of GPU kernels, so they must all compile in the same order.
        executor = ThreadPoolExecutor(_COMPILE_THREAD_COUNT if multihost.get_process_count() == 1 else 1)
        try:
            futures = {run: executor.submit(self.compile_run, run) for run in run_by_trainers.values()}
            for run, future in futures.items():
                progress.update(f"compiling {run.arm.name}", self._estimator.remaining_seconds, announce=True)
                next(iter_completed([future])).result()
        finally:
            executor.shutdown(cancel_futures=True)

    def prepare_last_trainer(self, run: RunSpec) -> Trainer:
        """Returns the trainer of the last phase of `run`, whose arm need not be in `arms`, for timing."""
        for group in self.groups:
            group.add_arm(run.arm)
        return self.get_trainers(run)[-1]
