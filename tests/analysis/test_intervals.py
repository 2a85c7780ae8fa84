import numpy as np
import pytest
import scipy.stats

from moe.analysis.intervals import estimate_ratio


def test_ratio_interval_of_equal_documents_is_t_interval_of_their_means():
    value_T = np.array([1.0, 3.0, 4.0, 4.0, 8.0, 10.0, 5.0])
    estimate = estimate_ratio(value_T, np.array([1, 1, 1, 1, 1, 1, 0]), np.array([7, 7, 2, 2, 9, 9, 0]))
    assert estimate.mean == 5
    assert estimate.document_count == 3
    assert estimate.interval == pytest.approx(scipy.stats.ttest_1samp([2, 4, 9], 0).confidence_interval())


def test_ratio_of_one_document_has_no_interval():
    assert estimate_ratio(np.array([1.0, 3.0]), np.ones(2), np.zeros(2, int)) == (2, None, 1)


def test_ratio_interval_covers_mean_of_correlated_tokens_in_unequal_documents():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(500):
        document_id_T = np.repeat(np.arange(8), rng.geometric(0.02, 8))
        value_T = rng.normal(size=8)[document_id_T] + rng.normal(size=len(document_id_T))
        lower_bound, upper_bound = estimate_ratio(value_T, np.ones(len(value_T)), document_id_T).interval
        covered_count += lower_bound < 0 < upper_bound
    assert 0.9 < covered_count / 500 < 0.99
