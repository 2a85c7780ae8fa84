"""Times workloads in interleaved rounds, so that a change in the machine's speed cancels in their ratios."""

import json
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from moe.distributed import multihost

MIN_ROUND_COUNT = 3
_TRIMMED_FRACTION = 0.25  # at each end, which gives the interquartile mean
_LONG_CALL_SECONDS = 5.0  # a call of this length averages out the noise, and its warmup cost is negligible


class Workload(NamedTuple):
    """A repeatable computation. `run` returns its result as JAX arrays, and processes `token_count` tokens."""

    run: Callable[[], object]
    token_count: int


def _time_round(workloads: Sequence[Workload], round_index: int) -> list[float]:
    """Calls each of `workloads` once, and returns their seconds on the primary process, in the order of `workloads`.

    The order of the calls rotates, and reverses after each full rotation, so no workload has a fixed predecessor.
    """
    rotation_count, first_index = divmod(round_index, len(workloads))
    direction = -1 if rotation_count % 2 else 1
    seconds = [0.0] * len(workloads)
    for position in range(len(workloads)):
        index = (first_index + direction * position) % len(workloads)
        start_time = time.perf_counter()
        jax.block_until_ready(workloads[index].run())
        seconds[index] = time.perf_counter() - start_time
    # The durations decide the number of rounds and of seeds, on which all processes must agree.
    return json.loads(multihost.all_gather_text(json.dumps(seconds))[0])


def estimate_call_seconds(seconds_RW: np.ndarray) -> np.ndarray:
    """Returns each workload's typical duration, from the `[rounds, workloads]` durations `seconds_RW`.

    Each round is divided by its median slowdown, and then each workload takes its interquartile geometric mean. For two
    workloads, the quotient of the results is the interquartile geometric mean of the per-round ratios.
    """
    log_seconds_RW = np.log(seconds_RW)
    log_slowdown_R1 = np.median(log_seconds_RW - np.median(log_seconds_RW, axis=0), axis=1, keepdims=True)
    sorted_RW = np.sort(log_seconds_RW - log_slowdown_R1, axis=0)
    trimmed_count = round(_TRIMMED_FRACTION * len(sorted_RW))
    return np.exp(sorted_RW[trimmed_count : len(sorted_RW) - trimmed_count].mean(axis=0))


def measure_throughputs(
    workloads: Sequence[Workload], seconds_per_workload: float, max_round_count: int
) -> list[float]:
    """Returns the tokens per second of each of `workloads`. Every process must call it, and gets the same result.

    After a warmup round, it times at least `MIN_ROUND_COUNT` rounds, until `seconds_per_workload` or `max_round_count`
    is reached. If the calls average more than `_LONG_CALL_SECONDS`, the warmup round is the only measurement.
    """
    rounds = [_time_round(workloads, 0)]
    if np.mean(rounds) <= _LONG_CALL_SECONDS:
        rounds.clear()
        total_seconds = seconds_per_workload * len(workloads)
        while len(rounds) < MIN_ROUND_COUNT or (len(rounds) < max_round_count and np.sum(rounds) < total_seconds):
            rounds.append(_time_round(workloads, len(rounds)))
    call_seconds = estimate_call_seconds(np.array(rounds)).tolist()
    return [workload.token_count / seconds for workload, seconds in zip(workloads, call_seconds, strict=True)]
