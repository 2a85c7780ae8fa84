"""Compares the held-out loss after each stage of pruning with the unpruned model's, and enforces the loss budget."""

from collections.abc import Callable, Sequence

import numpy as np

from moe.analysis.calibration import CalibrationSet
from moe.analysis.token_evaluation import evaluate_tokens
from moe.errors import InputError
from moe.model.transformer import Transformer
from moe.pruning.records import StageLosses
from moe.pruning.validation import compute_relative_increase
from moe.report.progress import ProgressCallback

type FineTuneFunction = Callable[[Transformer], Transformer]


class LossEvaluator:
    """Compares the per-domain validation loss of models with that of one baseline model."""

    def __init__(
        self, baseline_model: Transformer, validation_set: CalibrationSet, on_progress: ProgressCallback
    ) -> None:
        self._baseline_model = baseline_model
        self._validation_set = validation_set
        self._on_progress = on_progress
        self.baseline_loss_M = self._compute_losses(baseline_model, "evaluating the model")

    def _compute_losses(self, model: Transformer, task: str) -> np.ndarray:
        return evaluate_tokens(model, self._validation_set, task, self._on_progress).compute_domain_losses()

    def _compare_losses(self, stage: str, loss_M: np.ndarray, reference_loss_M: np.ndarray) -> StageLosses:
        increase_M = compute_relative_increase(loss_M, reference_loss_M)
        worst_domain = self._validation_set.domain_names[increase_M.argmax()]
        return StageLosses(stage=stage, losses=loss_M.tolist(), worst=worst_domain, rise=increase_M.max())

    def evaluate_stage(self, stage: str, model: Transformer) -> StageLosses:
        """Returns the losses of `model` and their largest relative increase, labeled with `stage`."""
        loss_M = self._compute_losses(model, f"evaluating stage '{stage}'")
        return self._compare_losses(stage, loss_M, self.baseline_loss_M)

    def compare_with_fine_tuned_baseline(self, stage: StageLosses, fine_tune: FineTuneFunction) -> StageLosses:
        """Returns `stage` compared with the baseline model after `fine_tune`, so that adaptation offsets no damage.

        A domain's reference is its loss before `fine_tune` if that is lower, so harmful fine-tuning adds no margin.
        """
        tuned_loss_M = self._compute_losses(fine_tune(self._baseline_model), "evaluating the retuned, unpruned model")
        reference_loss_M = np.fmin(self.baseline_loss_M, tuned_loss_M)
        comparison = self._compare_losses(stage["stage"], np.array(stage["losses"]), reference_loss_M)
        return {**comparison, "reference_losses": reference_loss_M.tolist()}


def check_budget(stages: Sequence[StageLosses], budget: float) -> None:
    """Raises `InputError` if the last of `stages` exceeds `budget`."""
    final_stage = stages[-1]
    if final_stage["rise"] <= budget:  # false for NaN too
        return
    retuning_note = ""
    for stage in stages:
        if "reference_losses" in stage:
            retuning_note = f" (after retuning, by {stage['rise']:.1%} over an equally retuned, unpruned model)"
    raise InputError(
        f"pruning increases the loss on {final_stage['worst']} by {final_stage['rise']:.1%}, which exceeds "
        f"budget={budget:.1%}{retuning_note}; prune fewer experts or increase budget"
    )
