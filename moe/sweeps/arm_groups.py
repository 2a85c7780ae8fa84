"""Splits a sweep's runs into groups of arms whose compiled programs are in memory at the same time."""

from collections.abc import Hashable, Iterable, Sequence

from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.schedule import RunSpec
from moe.training.compilation import get_step_config

# On a CPU, the programs of one training phase take about 20 MB and 250 memory mappings. Linux allows 65,530 mappings.
MAX_COMPILATIONS_PER_GROUP = 16


def _get_compilation_keys(arm: PlannedArm) -> set[Hashable]:
    """Returns one key per compilation that `arm` needs. Arms that share a key share its programs."""
    keys: set[Hashable] = {get_step_config(phase.config) for phase in arm.phases}
    if arm.phases[-1].following_stages or not arm.trained_by:  # a stage or a measure may compile for this arm alone
        keys.add(arm.name)
    return keys


def count_compilations(arms: Iterable[PlannedArm]) -> int:
    """Returns the number of distinct compilations that `arms` need."""
    return len({key for arm in arms for key in _get_compilation_keys(arm)})


def group_runs_by_arm(runs: Sequence[RunSpec], arms: Iterable[PlannedArm]) -> list[list[RunSpec]]:
    """Splits `runs` into groups of consecutive `arms` that need at most `MAX_COMPILATIONS_PER_GROUP` compilations.

    All the runs of an arm are in one group, in their order in `runs`. An arm is never in an earlier group than the
    owner of its first phase, whose learning-rate trials it depends on.
    """
    pending_arms = {run.arm for run in runs}
    group_index_by_arm = {}
    group_index = 0
    group_keys: set[Hashable] = set()
    for arm in arms:
        if arm not in pending_arms:
            continue
        keys = _get_compilation_keys(arm)
        if group_keys and len(group_keys | keys) > MAX_COMPILATIONS_PER_GROUP:
            group_index += 1
            group_keys = set()
        group_keys |= keys
        group_index_by_arm[arm] = group_index
    groups: list[list[RunSpec]] = [[] for _ in range(group_index + 1)]
    for run in runs:
        groups[group_index_by_arm[run.arm]].append(run)
    return groups
