"""Masks experts, and estimates the loss that masking adds for the tokens that were routed to an expert."""

from collections.abc import Iterable

import numpy as np

from moe.analysis.intervals import estimate_ratio
from moe.analysis.records import AblationCost
from moe.analysis.token_evaluation import TokenResults
from moe.model.transformer import Transformer

ACTIVATION_WINDOW = 8  # the number of tokens after an activation whose loss is attributed to it


def set_enabled_experts(model: Transformer, enabled_LE: np.ndarray) -> Transformer:
    """Returns `model` with its routers restricted to the experts where `enabled_LE` is true."""
    routers = []
    for router, enabled_E in zip(model.routers, enabled_LE, strict=True):
        # The new array is computed from the old one, so that it has the same sharding.
        routers.append(router.replace(enabled=(router.enabled | True) & enabled_E))
    return model.replace(routers=tuple(routers))


def apply_expert_mask(model: Transformer, experts: Iterable[tuple[int, int]]) -> Transformer:
    """Returns `model` with each (layer, expert) pair of `experts` excluded from routing. Weights are unchanged."""
    enabled_LE = np.array([router.enabled for router in model.routers])
    for layer, expert in experts:
        enabled_LE[model.config.moe_layers.index(layer), expert] = False
    return set_enabled_experts(model, enabled_LE)


def assign_tokens_to_activations(results: TokenResults, moe_layer_index: int, expert: int) -> np.ndarray:
    """Returns, for each token, the index of the latest token routed to `expert` within `ACTIVATION_WINDOW`, or -1.

    That activation is the token itself or an earlier token of the same chunk. Later tokens are included because they
    attend to the expert's output, and may be the only ones in the loss mask.
    """
    index_T = np.arange(len(results.loss_T))
    latest_T = np.maximum.accumulate(np.where(results.is_routed_to(moe_layer_index, expert), index_T, -1))
    is_same_chunk_T = results.chunk_id_T[latest_T] == results.chunk_id_T
    return np.where(is_same_chunk_T & (index_T - latest_T <= ACTIVATION_WINDOW), latest_T, -1)


def estimate_ablation_cost(results: TokenResults, loss_change_T: np.ndarray, activation_T: np.ndarray) -> AblationCost:
    """Returns the sum of `loss_change_T` per activation, with a 95% interval that is clustered by document.

    `activation_T` is the result of `assign_tokens_to_activations`. With fewer than two documents there is no interval.
    """
    is_activation_T = activation_T == np.arange(len(activation_T))
    estimate = estimate_ratio(np.where(activation_T >= 0, loss_change_T, 0), is_activation_T, results.document_id_T)
    return AblationCost(
        activations=int(is_activation_T.sum()),
        documents=estimate.document_count,
        added_loss=estimate.mean,
        interval=estimate.interval,
    )


def is_significantly_above(cost: AblationCost, margin: float) -> bool:
    """Returns whether the confidence interval of `cost` lies entirely above `margin`."""
    return cost["interval"] is not None and cost["interval"][0] > margin
