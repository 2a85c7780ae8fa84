"""Confidence intervals for the mean of paired differences, and the number of seeds that a verdict needs."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri, ndtr, stdtrit

from moe.sweeps.looks import ERROR_RATE, MIN_SEEDS, Looks, compute_critical_values

MAX_ESTIMATED_SEEDS = 10_000  # the limit of `sweep.seeds`

_POWER = 0.8
_TYPICAL_LOOK_LEVEL = 0.003  # the nominal level of a late look
_QUANTILE_COUNT = 12


def is_sequential(looks: Looks) -> bool:
    """Returns whether more than one of `looks` has enough seeds for an interval."""
    return sum(count >= MIN_SEEDS for count in looks) > 1


def compute_half_width(values: Sequence[float], looks: Looks = ()) -> float:
    """Returns the half-width of the 95% confidence interval of the mean of two or more `values`.

    It is the t-interval, or with several `looks` the repeated confidence interval of the look at `len(values)`.
    """
    count = len(values)
    if is_sequential(looks):
        critical_value = compute_critical_values(looks)[count]
    else:
        critical_value = stdtrit(count - 1, 1 - ERROR_RATE / 2)
    return float(critical_value * np.std(values, ddof=1) / np.sqrt(count))


@functools.cache
def _tabulate_half_widths(level: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns seed counts, and equally likely half-widths of each one's t-interval at `level`, in standard errors."""
    counts = np.unique(np.geomspace(MIN_SEEDS, MAX_ESTIMATED_SEEDS, 120).round())
    degrees_of_freedom = counts[:, None] - 1
    quantiles = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    variance_ratios = chdtri(degrees_of_freedom, quantiles) / degrees_of_freedom
    return counts, stdtrit(degrees_of_freedom, 1 - level / 2) * np.sqrt(variance_ratios)


def estimate_required_seeds(differences: Sequence[float], margin: float, looks: Looks = ()) -> int | None:
    """Returns about how many seeds give a verdict with a probability of 80%, or None above `MAX_ESTIMATED_SEEDS`.

    It takes the mean and the standard deviation of `differences`, which must vary, as the true ones.
    """
    counts, half_widths = _tabulate_half_widths(_TYPICAL_LOOK_LEVEL if is_sequential(looks) else ERROR_RATE)
    standard_errors = np.std(differences, ddof=1) / np.sqrt(counts[:, None])
    means = np.mean(differences) / standard_errors

    def compute_probability_within(bounds: np.ndarray) -> np.ndarray:
        return ndtr(bounds - means) - ndtr(-bounds - means)

    # A verdict is inconclusive if margin - half_width <= |sample mean| <= half_width.
    equivalence_bounds = np.clip(margin / standard_errors - half_widths, 0, half_widths)
    inconclusive_rates = compute_probability_within(half_widths) - compute_probability_within(equivalence_bounds)
    sufficient_counts = counts[(inconclusive_rates.mean(axis=1) <= 1 - _POWER) & (counts > len(differences))]
    return int(sufficient_counts[0]) if sufficient_counts.size else None
