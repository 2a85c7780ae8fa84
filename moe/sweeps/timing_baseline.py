"""Selects a sweep's timing baseline, and puts the throughputs of one seed on a common scale."""

from collections import Counter
from collections.abc import Sequence

from moe.sweeps.plan import Plan
from moe.sweeps.planned_arms import PlannedArm
from moe.sweeps.results import Row, get_metric


def select_timing_baseline(plan: Plan, rows: Sequence[Row]) -> PlannedArm | None:
    """Returns the arm that the others are timed against, or None if no arm has a model.

    It is the baseline of the stored `rows`, or else the baseline of the most claims, or else the first arm.
    """
    stored_names = [row.get("timing_baseline") for row in rows]
    claim_names = [name for name, _ in Counter(claim.baseline for claim in plan.claims).most_common()]
    for name in (*stored_names, *claim_names, *plan.arms):
        if isinstance(name, str) and name in plan.arms and plan.arms[name].trained_by:
            return plan.arms[name]
    return None


def _find_baseline_throughput(kind: str, baseline_name: str, seed_rows: Sequence[Row]) -> float | None:
    """Returns the baseline's `kind` throughput that one of `seed_rows` states or implies, if any does."""
    for row in seed_rows:
        throughput = get_metric(row, f"{kind}_tokens_per_s")
        ratio = get_metric(row, f"{kind}_speed_ratio")
        if throughput and row["arm"] == baseline_name:
            return throughput
        if throughput and ratio and row.get("timing_baseline") == baseline_name:
            return throughput / ratio
    return None


def build_paired_metrics(
    kind: str, throughput: float, baseline_throughput: float, baseline_name: str, seed_rows: Sequence[Row]
) -> dict[str, object]:
    """Returns a row's metrics for `kind`, "train" or "decode", from two throughputs that were measured together.

    The tokens per second are scaled to the baseline's in `seed_rows`, the stored rows of the same seed. The quotient of
    two rows is therefore a paired ratio, even if they were timed at different times or on different machines.
    """
    ratio = throughput / baseline_throughput
    stored_throughput = _find_baseline_throughput(kind, baseline_name, seed_rows)
    return {
        f"{kind}_tokens_per_s": ratio * (stored_throughput or baseline_throughput),
        f"{kind}_speed_ratio": ratio,
        "timing_baseline": baseline_name,
    }
