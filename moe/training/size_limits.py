"""Rejects sizes whose host arrays cannot fit in memory, before they are allocated. This module does not import JAX."""

from moe.config.schema import Config, TrainConfig
from moe.data.arithmetic import ArithmeticDataset
from moe.data.dataset import Dataset
from moe.distributed.host_resources import get_total_host_bytes
from moe.errors import InputError

# Three int32 arrays and two masks, held once for each step and once stacked.
_BATCH_BYTES_PER_TOKEN = 2 * (4 + 4 + 1 + 1 + 4)
# The measured peak of `sample_problems`, which draws 20 candidates for each held-out problem.
_SAMPLING_BYTES_PER_PROBLEM = 3400


def get_max_steps_per_call(train: TrainConfig) -> int:
    """Returns the step count of the longest compiled call, all of whose batches are loaded together."""
    return min(train.steps, train.log_every, train.checkpoint_every, train.validate_every or train.steps)


def _check_host_bytes(required_bytes: int, subject: str) -> None:
    total_bytes = get_total_host_bytes()
    if required_bytes > total_bytes:
        raise InputError(
            f"{subject} needs {required_bytes / 1e9:,.1f} GB of host memory, and this machine has "
            f"{total_bytes / 1e9:,.1f} GB"
        )


def check_data_sizes(config: Config, dataset: Dataset) -> None:
    """Raises `InputError` if the batches or the held-out problems of `config` exceed the host's memory."""
    train = config.train
    step_count = get_max_steps_per_call(train)
    _check_host_bytes(
        _BATCH_BYTES_PER_TOKEN * train.batch_tokens * step_count,
        f"loading batch_tokens={train.batch_tokens} for {step_count} steps at once (at most log_every)",
    )
    if isinstance(dataset, ArithmeticDataset):
        problem_count = dataset.held_out_problems
        _check_host_bytes(_SAMPLING_BYTES_PER_PROBLEM * problem_count, f"sampling held_out_problems={problem_count}")
