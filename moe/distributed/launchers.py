"""Reads a process's rank and its share of the host's GPUs from the environment that Slurm or Open MPI sets."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_DEVICE_DIRECTORY = Path("/dev")


class LaunchedTask(NamedTuple):
    """This process's position in a job."""

    process_count: int
    process_index: int
    local_count: int  # the processes on a host
    local_index: int
    requested_gpu_count: int = 0  # Slurm's `--gpus-per-task`, which by default hides the other tasks' GPUs
    needs_mpi4py: bool = False  # whether JAX needs mpi4py to find the coordinator's address


def _detect_open_mpi_task() -> LaunchedTask | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
    if not all(name in os.environ for name in names):
        return None
    process_count, process_index, local_count, local_index = (int(os.environ[name]) for name in names)
    needs_mpi4py = "OMPI_MCA_orte_hnp_uri" not in os.environ  # Open MPI 5 no longer publishes its launcher's address
    return LaunchedTask(process_count, process_index, local_count, local_index, needs_mpi4py=needs_mpi4py)


def _detect_slurm_task() -> LaunchedTask | None:
    names = ["SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"]
    if not all(name in os.environ for name in (*names, "SLURM_STEP_NODELIST")):  # a batch script itself has no step
        return None
    process_count, process_index, local_index = (int(os.environ[name]) for name in names)
    # "8(x3),4" is three hosts with 8 tasks and one with 4. The maximum gives every process equally many GPUs.
    tasks_per_host = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    local_count = max([local_index + 1, *map(int, tasks_per_host)])
    gpu_request = os.environ.get("SLURM_GPUS_PER_TASK", "0")  # "2" or "a100:2"
    requested_gpu_count = int(gpu_request.rpartition(":")[2])
    return LaunchedTask(process_count, process_index, local_count, local_index, requested_gpu_count)


def detect_launched_task() -> LaunchedTask | None:
    """Returns this process's position under `mpirun` or `srun`, or None. `mpirun` may itself run in a Slurm job."""
    return _detect_open_mpi_task() or _detect_slurm_task()


def _count_visible_gpus() -> int:
    """Returns the number of GPUs that this process sees, without initializing a driver, or 0 if that is unknown."""
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len(re.findall(r"[^,\s]+", os.environ[name]))
    return len(list(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")))


def select_local_device_ids(task: LaunchedTask | None) -> list[int] | None:
    """Returns the `local_device_ids` of `jax.distributed.initialize` that divide a host's GPUs among its processes.

    JAX's default under a launcher is one GPU per process, however many the host has.

    Returns:
        Indices of visible GPUs; an empty list for all of them; or None if `JAX_LOCAL_DEVICE_IDS` selects them.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if task is None or task.local_count == 1:
        return []
    gpu_count = _count_visible_gpus()
    if gpu_count == 0:
        return [task.local_index]
    if gpu_count < task.local_count or gpu_count == task.requested_gpu_count:  # the launcher has divided them
        return []
    gpus_per_process = gpu_count // task.local_count
    return list(range(task.local_index * gpus_per_process, (task.local_index + 1) * gpus_per_process))
