import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.data import arithmetic
from moe.data.arithmetic import DOMAIN_OPERANDS, ArithmeticDataset, ProblemDistribution
from moe.tokenization.arithmetic import ArithmeticTokenizer

# In the order of their token ids, which start at the modulus.
REFERENCE_OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "gcd": math.gcd,
}


def sample_problem_set(split, count):
    distribution = ProblemDistribution(64, range(64), 1.0)
    return {problem.tobytes() for problem in distribution.sample_problems(np.random.default_rng(0), count, split)}


@given(st.sampled_from([4, 37, 64, 65_536]), st.sampled_from([0.0, 0.5, 2.0]))
def test_problem_results_match_reference_operations(modulus, skew):
    distribution = ProblemDistribution(modulus, range(modulus), skew)
    for problem in distribution.sample_problems(np.random.default_rng(0), 200, "train"):
        symbols = ArithmeticTokenizer(modulus).decode(problem).split()
        assert len(symbols) == 13
        for start in range(0, 12, 3):
            left, operation, right, result = symbols[start : start + 4]
            assert REFERENCE_OPERATIONS[operation](int(left), int(right)) % modulus == int(result)


@pytest.mark.parametrize("skew", [0.0, 1.0])
def test_operand_frequencies_follow_zipf_law(skew):
    problems = ProblemDistribution(16, range(1, 16, 2), skew).sample_problems(np.random.default_rng(0), 20_000, "train")
    operands, counts = np.unique(problems[:, 2::3], return_counts=True)
    expected_weights = np.arange(1, 9) ** -skew
    assert operands.tolist() == list(range(1, 16, 2))
    np.testing.assert_allclose(
        np.sort(counts)[::-1] / counts.sum(), expected_weights / expected_weights.sum(), rtol=0.05
    )


def test_arithmetic_splits_are_disjoint_for_equal_seeds():
    # With these counts, each split filters the same 20,000 candidates.
    train_problems = sample_problem_set("train", 14_000)
    validation_problems = sample_problem_set("validation", 1000)
    test_problems = sample_problem_set("test", 1000)
    assert train_problems.isdisjoint(test_problems)
    assert train_problems.isdisjoint(validation_problems)
    assert test_problems.isdisjoint(validation_problems)


def test_evaluation_batches_include_each_result_once():
    (domain,) = ArithmeticDataset(50).get_split("test")
    targets = np.concatenate([batch.targets[batch.loss_mask] for batch, _ in domain.iter_batches(128, 240)])
    np.testing.assert_array_equal(targets, domain.problems[:, 3::3].ravel())


@given(st.integers(0, 999), st.sampled_from(["arithmetic", "domains"]))
def test_paraphrases_preserve_results_with_different_valid_steps(seed, task):
    pair_domains = np.arange(8) % len(DOMAIN_OPERANDS[task])
    batch = ArithmeticDataset(1, task, modulus=64).sample_paraphrases(
        np.random.default_rng(seed), pair_domains, 32, "train"
    )
    problems = np.concatenate([batch.inputs, batch.targets[..., -1:]], -1)
    originals, paraphrases = problems
    assert (originals[:, ::3] == paraphrases[:, ::3]).all()
    assert (originals != paraphrases).any(1).mean() > 0.5
    assert arithmetic._is_in_split(problems.reshape(16, -1), "train").all()
    operations = list(REFERENCE_OPERATIONS.values())
    for problem in paraphrases.tolist():
        for start in range(0, 12, 3):
            left, operation_id, right, result = problem[start : start + 4]
            assert operations[operation_id - 64](left, right) % 64 == result
