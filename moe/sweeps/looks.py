"""The looks of a group sequential test, which are the seed counts at which claims are tested, and their boundaries.

The boundaries give repeated confidence intervals (Jennison and Turnbull, 1989) by error spending (Lan and DeMets,
1983): for normal differences, the probability that the interval of any look misses the true mean is at most 5%.
"""

import functools

import numpy as np

MIN_SEEDS = 3
ERROR_RATE = 0.05

_PATH_COUNT = 100_000
# Two standard errors of the simulation lower, so that its own error does not raise the rate above `ERROR_RATE`.
_SIMULATED_ERROR_RATE = ERROR_RATE - 2 * (ERROR_RATE / _PATH_COUNT) ** 0.5

type Looks = tuple[int, ...]


def get_looks(seed_count: int, max_seed_count: int) -> Looks:
    """Returns `seed_count`, the numbers of 3, 4, 6, 8, 12, 16, 24, ... between the two, and `max_seed_count`."""
    geometric_counts = [base * 2**power for power in range(max_seed_count.bit_length()) for base in (3, 4)]
    inner_counts = [count for count in geometric_counts if seed_count < count < max_seed_count]
    return tuple(sorted({seed_count, *inner_counts, max_seed_count}))


def _get_spent_fraction(seed_count: int) -> float:
    """Returns the fraction of the error rate that the looks up to `seed_count` spend: 5% at 3, 64% at 8, 91% at 16.

    An interval from 3 seeds is too wide to decide most claims at any level, so that look gets little.
    """
    return (seed_count - 2) ** 2 / ((seed_count - 2) ** 2 + 20)


def get_final_error_rate(looks: Looks) -> float:
    """Returns the part of the error rate that the last of `looks` spends."""
    earlier_counts = [count for count in looks[:-1] if count >= MIN_SEEDS]
    return ERROR_RATE * (1 - _get_spent_fraction(max(earlier_counts, default=2)))


@functools.cache
def compute_critical_values(looks: Looks) -> dict[int, float]:
    """Returns the critical value of |t| at each of `looks` with at least `MIN_SEEDS`, from a seeded simulation.

    The last look spends the rest of the error rate. The values of the others do not depend on later looks.
    """
    generator = np.random.RandomState(0)  # unlike `Generator`, it gives the same stream in every NumPy version
    sums = np.zeros(_PATH_COUNT)
    square_sums = np.zeros(_PATH_COUNT)
    has_crossed = np.zeros(_PATH_COUNT, dtype=bool)
    critical_values = {}
    previous_count = 0
    for count in looks:
        if count < MIN_SEEDS:
            continue
        # The sum of n standard normal values and their squared deviations are independent: normal and chi-squared.
        added_count = count - previous_count
        normal_values = generator.standard_normal(_PATH_COUNT)
        sums += added_count**0.5 * normal_values
        square_sums += normal_values**2 + 2 * generator.standard_gamma((added_count - 1) / 2, _PATH_COUNT)
        variances = (square_sums - sums**2 / count) / (count - 1)
        t_values = np.abs(sums) / np.sqrt(count * variances)

        spent_fraction = 1 if count == looks[-1] else _get_spent_fraction(count)
        crossing_count = int(spent_fraction * _SIMULATED_ERROR_RATE * _PATH_COUNT) - int(has_crossed.sum())
        index = -crossing_count - 1
        critical_values[count] = float(np.partition(t_values[~has_crossed], index)[index])
        has_crossed |= t_values > critical_values[count]
        previous_count = count
    return critical_values
