"""Confidence intervals that treat documents, and not their correlated tokens, as the independent samples."""

from typing import NamedTuple

import numpy as np
import scipy.special


class RatioEstimate(NamedTuple):
    """A ratio of two sums over tokens, such as a loss difference per scored token."""

    mean: float
    interval: list[float] | None  # the 95% confidence interval; None with fewer than two documents
    document_count: int


def estimate_ratio(value_T: np.ndarray, weight_T: np.ndarray, document_id_T: np.ndarray) -> RatioEstimate:
    """Returns `sum(value_T) / sum(weight_T)`, with a t-interval from the jackknife that omits one document at a time.

    For a paired loss difference, pass `after.loss_T - before.loss_T`, `before.loss_mask_T` and `before.document_id_T`.

    Args:
        value_T: Each token's term in the numerator.
        weight_T: Each token's term in the denominator. A document whose weights sum to 0 is ignored.
        document_id_T: Each token's `TokenChunk.document_id`.
    """
    _, document_index_T = np.unique(document_id_T, return_inverse=True)
    document_weights = np.bincount(document_index_T, weight_T)
    document_values = np.bincount(document_index_T, value_T)[document_weights > 0]
    document_weights = document_weights[document_weights > 0]
    document_count = len(document_weights)
    if document_count == 0:
        return RatioEstimate(0.0, None, 0)
    mean = float(document_values.sum() / document_weights.sum())
    if document_count == 1:
        return RatioEstimate(mean, None, 1)
    jackknife_means = (document_values.sum() - document_values) / (document_weights.sum() - document_weights)
    standard_error = np.sqrt((document_count - 1) * jackknife_means.var())
    half_width = float(scipy.special.stdtrit(document_count - 1, 0.975) * standard_error)
    return RatioEstimate(mean, [mean - half_width, mean + half_width], document_count)


def compute_design_effects(group_loads: np.ndarray, group_token_counts: np.ndarray) -> np.ndarray:
    """Returns the variance of each expert's activation rate over documents, divided by that for independent tokens.

    This is the design effect (Kish, 1965, "Survey Sampling") of a sample that is stratified by domain, and at least 1.

    Args:
        group_loads: `[domains, groups, E]`, the tokens of each expert in disjoint groups of documents.
        group_token_counts: `[domains, groups]`, the tokens in each group.
    """
    token_count_M = group_token_counts.sum(1)
    rate_ME = group_loads.sum(1) / token_count_M[:, None]
    residuals = group_loads - rate_ME[:, None] * group_token_counts[..., None]
    group_count_M = np.count_nonzero(group_token_counts, axis=1)
    count_variance_E = group_count_M / np.maximum(group_count_M - 1, 1) @ np.square(residuals).sum(1)
    rate_E = token_count_M @ rate_ME / token_count_M.sum()
    binomial_variance_E = token_count_M.sum() * rate_E * (1 - rate_E)
    return np.maximum(count_variance_E / np.maximum(binomial_variance_E, 1e-9), 1)
