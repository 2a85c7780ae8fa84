"""Integrated gradients by an adaptive trapezoid rule.

See Sundararajan et al., 2017, "Axiomatic Attribution for Deep Networks",
https://github.com/ankurtaly/Integrated-Gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from moe.analysis.validation import COMPLETENESS_TOLERANCE

# Maps `[points]` interpolation coefficients in [0, 1] to `[points, outputs]` values and `[points, outputs, tokens]`
# slopes. A slope is one token's term in the derivative of an output along the path.
type PathFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

POINTS_PER_REFINEMENT = 8
_INITIAL_POINTS = 16
# Up to `_MIN_POINTS`, refinement continues unless the intervals' absolute errors sum to `_NEGLIGIBLE_ERROR`.
_MIN_POINTS = 32
_NEGLIGIBLE_ERROR = 0.01
_MIN_ERROR_SCALE = 1e-3  # on a flat path, the attributions and their errors are both rounding noise


class PathIntegral(NamedTuple):
    """The per-token attributions and baseline values that `integrate_path` computes."""

    attributions: np.ndarray  # [outputs, tokens]
    baseline_values: np.ndarray  # [outputs], the values at the start of the path
    input_values: np.ndarray  # [outputs], the values at its end
    point_count: int
    spike_count: int  # the intervals that were rescaled to their true change
    is_converged: bool  # whether the total error and each interval's were under `COMPLETENESS_TOLERANCE`


def compute_error_scale(attributions: ArrayLike) -> np.ndarray:
    """Returns the absolute sum over the last axis of `attributions`, which completeness errors are relative to."""
    return np.maximum(np.abs(attributions).sum(-1), _MIN_ERROR_SCALE)


def integrate_path(evaluate_path: PathFunction, max_points: int) -> PathIntegral:
    """Integrates each token's slope from 0 to 1, with at most `max_points` evaluations of the path.

    The values give each interval's true change, so each refinement bisects the intervals with the largest errors. It
    stops when the total error is under `COMPLETENESS_TOLERANCE` and so is each interval's, since two may cancel.

    A point may coincide with a gradient spike that `max_points` cannot resolve, as where an attention sink forms. Its
    slope would dominate the integral, so an interval that overshoots by a large error is rescaled to its true change.
    """
    alphas = np.linspace(0, 1, min(_INITIAL_POINTS, max_points))
    values, slopes = evaluate_path(alphas)
    while True:
        areas = np.diff(alphas)[:, None, None] * (slopes[1:] + slopes[:-1]) / 2  # [intervals, outputs, tokens]
        estimated_changes = areas.sum(-1)  # [intervals, outputs]
        true_changes = np.diff(values, axis=0)
        signed_errors = (estimated_changes - true_changes) / compute_error_scale(areas.sum(0))
        errors = np.abs(signed_errors)
        is_converged = max(np.abs(signed_errors.sum(0)).max(), errors.max()) < COMPLETENESS_TOLERANCE
        is_final = is_converged and (len(alphas) >= _MIN_POINTS or errors.sum(0).max() <= _NEGLIGIBLE_ERROR)
        new_point_count = min(POINTS_PER_REFINEMENT, max_points - len(alphas))
        if is_final or new_point_count == 0:
            break
        worst_intervals = np.sort(np.argsort(-errors.sum(1))[:new_point_count])
        midpoints = (alphas[worst_intervals] + alphas[worst_intervals + 1]) / 2
        midpoint_values, midpoint_slopes = evaluate_path(midpoints)
        alphas = np.insert(alphas, worst_intervals + 1, midpoints, axis=0)
        values = np.insert(values, worst_intervals + 1, midpoint_values, axis=0)
        slopes = np.insert(slopes, worst_intervals + 1, midpoint_slopes, axis=0)
    is_spike = (errors > COMPLETENESS_TOLERANCE) & (np.abs(estimated_changes) > np.abs(true_changes))
    areas[is_spike] *= np.maximum(true_changes[is_spike] / estimated_changes[is_spike], 0)[:, None]
    return PathIntegral(
        areas.sum(0), values[0], values[-1], len(alphas), int(is_spike.any(1).sum()), bool(is_converged)
    )
