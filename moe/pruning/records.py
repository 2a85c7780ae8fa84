"""The schemas of pruning.json and repair.json. The keys are stored in users' files."""

from typing import NotRequired, TypedDict

from moe.analysis.records import AblationCost, CalibrationSummary, RecordHeader


class StageLosses(TypedDict):
    """The validation loss after one stage of pruning."""

    stage: str  # "masked", "retuned" or "removed"
    losses: list[float]  # per domain
    # Only for "retuned": the losses that it is compared with. Other stages are compared with `PruningRecord.losses`.
    reference_losses: NotRequired[list[float]]
    worst: str  # the domain with the largest relative increase
    rise: float  # that increase


class PrunedLayer(TypedDict):
    """The pruned and the retained experts of one layer, by their indices before pruning."""

    layer: int
    pruned: list[int]
    held: list[int]  # the experts whose weights the pruned model keeps


class ProtectedExpert(AblationCost):
    """An underutilized expert that is pruned last, because masking it increases the loss of its tokens."""

    layer: int
    expert: int


class PruningRecord(RecordHeader, CalibrationSummary):
    """The content of pruning.json. The keys of `CalibrationSummary` describe the validation tokens."""

    model: str | None
    method: str | None  # None if no expert was ranked
    budget: float
    params: list[int]  # before and after
    num_experts: list[int]  # before and after
    chosen_on: CalibrationSummary  # the tokens that the experts were ranked on
    losses: list[float]  # per domain, with no expert masked
    stages: list[StageLosses]  # the last describes the returned model
    layers: list[PrunedLayer]
    spared: list[ProtectedExpert]


class DomainMetrics(TypedDict):
    """The loss, and the repaired expert's activation rate, in each domain."""

    losses: list[float]
    rates: list[float]


class RepairRecord(RecordHeader, CalibrationSummary):
    """The content of repair.json. The keys of `CalibrationSummary` describe the validation tokens."""

    model: str | None
    layer: int
    expert: int
    target_rate: float
    from_earlier: bool  # whether `target_rate` is from an earlier profile, or is the uniform rate
    steps: int
    learning_rate: float
    pairs: str | None
    trained_domains: int  # how many of the first `domains` were trained on
    before: DomainMetrics
    after: DomainMetrics
