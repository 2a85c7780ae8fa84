"""The sequential rule that adds seeds to the arms of undecided claims, as a deterministic function of the rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from moe.sweeps.experiment import Claim
from moe.sweeps.intervals import is_sequential
from moe.sweeps.looks import ERROR_RATE, Looks, get_final_error_rate
from moe.sweeps.plan import Plan
from moe.sweeps.results import Row
from moe.sweeps.verdict_text import format_difference, format_hypothesis
from moe.sweeps.verdicts import Verdict, evaluate_claim


@dataclass(frozen=True)
class SeedRound:
    """The seed count that each arm must reach, and the claims of the previous round that require it."""

    seed_counts: Mapping[str, int]
    undecided_claims: Sequence[tuple[Claim, Verdict]] = ()


def _get_paired_seed_count(claim: Claim, seed_counts: Mapping[str, int]) -> int:
    return min(seed_counts[name] for name in claim.arm_names)


def _find_undecided_claims(
    plan: Plan, rows: Sequence[Row], seed_counts: Mapping[str, int]
) -> list[tuple[Claim, Verdict]]:
    """Returns the claims that need more seeds and have a look left, with their verdicts."""
    claims = [claim for claim in plan.claims if _get_paired_seed_count(claim, seed_counts) < plan.looks[-1]]
    verdicts = [evaluate_claim(claim, rows, plan.looks) for claim in claims]
    return [(claim, verdict) for claim, verdict in zip(claims, verdicts, strict=True) if verdict.needs_more_seeds]


def _advance_seed_counts(plan: Plan, claims: Sequence[Claim], seed_counts: Mapping[str, int]) -> dict[str, int]:
    """Returns each arm's seed count at the next look of each of `claims`.

    The owner of a shared first phase advances with the arms that use it. All arms advance together if the experiment
    defines `compare`, which reads every row of a seed.
    """
    next_counts = dict(seed_counts)
    for claim in claims:
        paired_count = _get_paired_seed_count(claim, seed_counts)
        next_look = min(count for count in plan.looks if count > paired_count)
        owner_names = [plan.arms[name].trained_by or name for name in claim.arm_names]
        for name in plan.arms if plan.experiment.has_comparison else [*claim.arm_names, *owner_names]:
            next_counts[name] = max(next_counts[name], next_look)
    return next_counts


def iter_seed_rounds(plan: Plan, get_rows: Callable[[], Sequence[Row]]) -> Iterator[SeedRound]:
    """Yields rounds until each claim of `plan` is decided or has reached the last look.

    After each round, `get_rows` must return exactly the rows of its `seed_counts`. A claim is tested on all its paired
    seeds, so a decided claim is tested again when other claims add seeds to its arms.
    """
    seed_counts = dict.fromkeys(plan.arms, len(plan.seeds))
    yield SeedRound(seed_counts)
    while True:
        undecided_claims = _find_undecided_claims(plan, get_rows(), seed_counts)
        if not undecided_claims:
            return
        seed_counts = _advance_seed_counts(plan, [claim for claim, _ in undecided_claims], seed_counts)
        yield SeedRound(seed_counts, undecided_claims)


def describe_round(plan: Plan, seed_round: SeedRound, run_count: int) -> str:
    """Returns a message that says why `seed_round` adds `run_count` runs, with one line per claim."""
    lines = [f"Adding {run_count} runs, within max_seeds={plan.looks[-1]}, for these claims:"]
    for claim, verdict in seed_round.undecided_claims:
        state = "inconclusive" if verdict.word == "inconclusive" else "wider than max_half_width"
        lines.append(
            f"  {format_hypothesis(claim)} is {state} at {format_difference(claim, verdict)}; "
            f"{verdict.seed_count} → {_get_paired_seed_count(claim, seed_round.seed_counts)} seeds"
        )
    return "\n".join(lines)


def describe_earlier_looks(looks: Looks, earlier_looks: Sequence[Looks]) -> list[str]:
    """Returns a caveat if a sequential sweep with other `looks` has finished in the workdir, or else nothing."""
    sequential_looks = [item for item in earlier_looks if is_sequential(item)]
    if not sequential_looks:
        return []
    limits = " and ".join(f"max_seeds={item[-1]}" for item in sequential_looks)
    caveat = f"This workdir has also finished with {limits}. If those verdicts prompted this command, "
    # The looks of an earlier sweep with the same start are shared with this one, except for its last.
    extra_rate = sum(
        get_final_error_rate(item) if item[:-1] == looks[: len(item) - 1] and item[-1] < looks[-1] else ERROR_RATE
        for item in sequential_looks
    )
    return [f"{caveat}a claim's error rate can reach about {ERROR_RATE + extra_rate:.1%} instead of {ERROR_RATE:.0%}."]
