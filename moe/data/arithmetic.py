"""The built-in task: four chained operations modulo `data.modulus`, with each intermediate result in the sequence.

    12 + 7 = 19 * 5 = 31 gcd 62 = 31 / 4 = 7

A problem is a row of token ids: an initial value, then (operation, operand, result) for each step. A hash of the
row determines its split, so a held-out problem is never trained on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from moe.config.schema import DataConfig
from moe.data.dataset import IGNORED_TARGET, Batch, RowMaskFunction, Split, Window, sample_domains, select_all_rows
from moe.errors import InputError
from moe.tokenization.arithmetic import OPERATIONS, ArithmeticTokenizer

STEP_COUNT = 4
SEQUENCE_LENGTH = 3 * STEP_COUNT  # the last result is only a target
_PROBLEM_LENGTH = SEQUENCE_LENGTH + 1

# The columns of a problem that contain, for each step, its left-hand value, operation, operand and result.
_LEFT_COLUMNS = slice(0, -1, 3)
_OPERATION_COLUMNS = slice(1, None, 3)
_OPERAND_COLUMNS = slice(2, None, 3)
_RESULT_COLUMNS = slice(3, None, 3)

# The operands of each domain, by task, as a slice of the integers. The two parities are about equally difficult.
DOMAIN_OPERANDS = {
    "arithmetic": {"arithmetic": slice(None)},
    "domains": {"even": slice(0, None, 2), "odd": slice(1, None, 2)},
}

_BUCKET_RANGES = {"test": (0, 1), "validation": (1, 2), "train": (2, 16)}  # a bucket is the hash's top four bits
_HASH_COEFFICIENTS = np.array([pow(0x9E3779B97F4A7C15, i + 1, 2**64) for i in range(_PROBLEM_LENGTH)], np.uint64)
_IS_DIVISION = np.isin(OPERATIONS, ("/", "%"))


def _compute_results(operations: np.ndarray, left: np.ndarray, right: np.ndarray, modulus: int) -> np.ndarray:
    """Returns `left operation right` modulo `modulus`, with broadcasting. `operations` indexes `OPERATIONS`."""
    left = left.astype(np.int64)
    divisor = np.maximum(right, 1)  # 0 is never sampled as a divisor
    results = [left + right, left - right, left * right, left // divisor, left % divisor, np.gcd(left, right)]
    return np.choose(operations, results) % modulus


def _is_in_split(problems: np.ndarray, split: Split) -> np.ndarray:
    """Returns whether each row of `problems` hashes to a bucket of `split`."""
    first_bucket, end_bucket = _BUCKET_RANGES[split]
    buckets = (problems.astype(np.uint64) @ _HASH_COEFFICIENTS) >> 60
    return (first_bucket <= buckets) & (buckets < end_bucket)


@dataclass(frozen=True)
class ProblemDistribution:
    """The distribution of one domain's problems.

    Attributes:
        modulus: The number of integers.
        operands: The right-hand operands of the domain.
        skew: The Zipf exponent: the operand of rank r has a probability proportional to `r ** -skew`. With a skew,
            a model learns the facts one after another and not in a few jumps, so seeds differ less.
    """

    modulus: int
    operands: range
    skew: float

    @cached_property
    def _cumulative_weights(self) -> np.ndarray:
        """The cumulative weights of `operands`. A hash orders their ranks, since small operands are easier."""
        hashes = np.arange(1, len(self.operands) + 1, dtype=np.uint64) * _HASH_COEFFICIENTS[0]
        ranks = 1 + hashes.argsort().argsort()
        return np.cumsum(ranks**-self.skew)

    def _sample_operands(self, rng: np.random.Generator, operations: np.ndarray) -> np.ndarray:
        """Samples a right-hand operand for each of `operations`."""
        excludes_zero = _IS_DIVISION[operations] & (0 in self.operands)  # 0 is the first operand
        if self.skew:
            weights = self._cumulative_weights
            indices = weights.searchsorted(rng.uniform(excludes_zero * weights[0], weights[-1]), side="right")
        else:
            indices = rng.integers(excludes_zero, len(self.operands))
        return self.operands.start + self.operands.step * indices

    def _sample_candidates(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Samples `count` problems of any split."""
        problems = np.empty((count, _PROBLEM_LENGTH), np.int32)
        problems[:, 0] = rng.integers(self.modulus, size=count)
        operations = rng.integers(len(OPERATIONS), size=(count, STEP_COUNT))
        problems[:, _OPERATION_COLUMNS] = self.modulus + operations
        problems[:, _OPERAND_COLUMNS] = self._sample_operands(rng, operations)
        for step in range(STEP_COUNT):
            column = 3 * step
            problems[:, column + 3] = _compute_results(
                operations[:, step], problems[:, column], problems[:, column + 2], self.modulus
            )
        return problems

    def sample_problems(self, rng: np.random.Generator, count: int, split: Split) -> np.ndarray:
        """Returns `[count, SEQUENCE_LENGTH + 1]` problems of `split`, by rejection sampling."""
        first_bucket, end_bucket = _BUCKET_RANGES[split]
        candidate_count = count * 20 // (end_bucket - first_bucket)  # 1.25 times the expected number needed
        problems = np.empty((0, _PROBLEM_LENGTH), np.int32)
        while len(problems) < count:
            candidates = self._sample_candidates(rng, candidate_count)
            problems = np.concatenate([problems, candidates[_is_in_split(candidates, split)]])
        return problems[:count]

    def paraphrase_problems(self, rng: np.random.Generator, problems: np.ndarray) -> np.ndarray:
        """Replaces each step by another with the same result, if one exists: `5 + 60` may become `5 - 4`."""
        left_values = problems[:, _LEFT_COLUMNS]
        results = problems[:, _RESULT_COLUMNS]
        values = np.arange(self.modulus)
        operations = np.arange(len(OPERATIONS))[:, None]
        is_valid = np.isin(values, self.operands) & ~(
            _IS_DIVISION[operations] & (values == 0)
        )  # [operations, operands]
        candidate_results = _compute_results(operations, left_values[..., None, None], values, self.modulus)
        is_equivalent = is_valid & (candidate_results == results[..., None, None])

        # An equivalent step gets a random score in [1, 2), the original step 0.5 as the fallback, and any other 0.
        scores = (is_equivalent * (1 + rng.random(is_equivalent.shape))).reshape(*left_values.shape, -1)
        original_operations = problems[:, _OPERATION_COLUMNS] - self.modulus
        original_indices = original_operations * self.modulus + problems[:, _OPERAND_COLUMNS]
        np.put_along_axis(scores, original_indices[..., None], 0.5, axis=-1)
        new_operations, new_operands = np.divmod(scores.argmax(-1), self.modulus)

        paraphrases = problems.copy()
        paraphrases[:, _OPERATION_COLUMNS] = self.modulus + new_operations
        paraphrases[:, _OPERAND_COLUMNS] = new_operands
        return paraphrases


def _build_batch(problems: np.ndarray, eos_token_id: int, *, include_eos_loss: bool) -> Batch[np.ndarray]:
    """Returns a batch whose targets are the results of `problems`.

    With `include_eos_loss`, the loss also includes an EOS target after each result, so that generation stops there.
    """
    batch = Batch.create_empty(len(problems), SEQUENCE_LENGTH)
    batch.inputs[:] = problems[:, :-1]
    batch.attention_mask[:] = True
    batch.targets[:] = eos_token_id
    batch.targets[:, _OPERAND_COLUMNS] = problems[:, _RESULT_COLUMNS]
    batch.loss_mask[:, _OPERAND_COLUMNS] = True
    batch.loss_mask[:, _RESULT_COLUMNS] = include_eos_loss
    return batch


def _check_context_length(context_length: int) -> None:
    if context_length < SEQUENCE_LENGTH:
        raise InputError(f"context={context_length} is shorter than an arithmetic problem's {SEQUENCE_LENGTH} tokens")


@dataclass(frozen=True)
class ArithmeticDomain:
    """A `Domain` that contains a fixed set of arithmetic problems."""

    problems: np.ndarray
    name: str
    eos_token_id: int
    questions = True
    scored_bytes = None
    lossy_reason = None

    def get_truncated_question_fraction(self, context_length: int) -> float:
        return 0.0

    def iter_batches(
        self, context_length: int, batch_tokens: int, get_local_row_mask: RowMaskFunction = select_all_rows
    ) -> Iterator[tuple[Batch[np.ndarray], np.ndarray]]:
        problem_count = len(self.problems)
        row_count = min(problem_count, max(1, batch_tokens // SEQUENCE_LENGTH))
        for start in range(0, problem_count, row_count):
            problem_indices = np.arange(start, start + row_count)
            problems = self.problems.take(problem_indices, axis=0, mode="clip")
            batch = _build_batch(problems, self.eos_token_id, include_eos_loss=False)
            is_padding = problem_indices >= problem_count
            batch.loss_mask[is_padding] = False
            batch.attention_mask[is_padding] = False
            yield batch, problem_indices

    def get_windows(
        self, max_length: int, *, overlap: bool = True, indices: np.ndarray | None = None
    ) -> Sequence[Window]:
        _check_context_length(max_length)
        batch = _build_batch(self.problems, self.eos_token_id, include_eos_loss=False)
        targets = np.where(batch.loss_mask, batch.targets, IGNORED_TARGET)
        selected_indices = range(len(targets)) if indices is None else indices.tolist()
        return [Window(index, batch.inputs[index], targets[index], 0) for index in selected_indices]


@dataclass(frozen=True)
class ArithmeticDataset:
    """The built-in task as a `Dataset`. Training problems are generated on demand.

    Attributes:
        held_out_problems: The number of problems in each domain that `get_split` returns.
        task: A key of `DOMAIN_OPERANDS`.
        modulus: The number of integers.
        operand_skew: The Zipf exponent of the right-hand operands.
    """

    held_out_problems: int
    task: str = "arithmetic"
    modulus: int = DataConfig.modulus
    operand_skew: float = DataConfig.operand_skew
    trained_on = ()
    packs_documents = False

    @classmethod
    def from_config(cls, config: DataConfig) -> Self:
        """Returns the dataset with the task settings of `config`."""
        return cls(config.held_out_problems, config.task, config.modulus, config.operand_skew)

    @property
    def tokenizer(self) -> ArithmeticTokenizer:
        return ArithmeticTokenizer(self.modulus)

    @cached_property
    def distributions(self) -> dict[str, ProblemDistribution]:
        """The distribution of each domain, by name."""
        return {
            name: ProblemDistribution(self.modulus, range(self.modulus)[operands], self.operand_skew)
            for name, operands in DOMAIN_OPERANDS[self.task].items()
        }

    @property
    def fingerprint(self) -> dict[str, str]:
        return dict.fromkeys(self.distributions, "built-in")

    @property
    def exact_fingerprint(self) -> dict[str, str]:
        return {}

    @property
    def domain_fractions(self) -> np.ndarray:
        return np.ones(len(self.distributions))

    def get_sequence_length(self, context_length: int) -> int:
        _check_context_length(context_length)
        return SEQUENCE_LENGTH

    def sample_batch(
        self,
        rng: np.random.Generator,
        row_count: int,
        context_length: int,
        get_local_row_mask: RowMaskFunction = select_all_rows,
        row_domains: np.ndarray | None = None,
        *,
        document_mask: bool = True,
    ) -> Batch[np.ndarray]:
        if row_domains is None:
            if len(self.distributions) > 1:
                row_domains = sample_domains(rng, row_count, self.domain_fractions)
            else:
                row_domains = np.zeros(row_count, int)
        problems = np.empty((row_count, _PROBLEM_LENGTH), np.int32)
        for domain_index, distribution in enumerate(self.distributions.values()):
            is_in_domain = row_domains == domain_index
            problems[is_in_domain] = distribution.sample_problems(rng, int(np.sum(is_in_domain)), "train")
        return _build_batch(problems, self.tokenizer.eos_token_id, include_eos_loss=True)

    def sample_paraphrases(
        self, rng: np.random.Generator, pair_domains: np.ndarray, context_length: int, split: Split
    ) -> Batch[np.ndarray]:
        """Generates pairs of problems with equal results, resampling each pair until both problems are in `split`."""
        originals = np.empty((len(pair_domains), _PROBLEM_LENGTH), np.int32)
        paraphrases = np.empty_like(originals)
        for domain_index, distribution in enumerate(self.distributions.values()):
            pending_rows = np.flatnonzero(pair_domains == domain_index)
            while len(pending_rows):
                originals[pending_rows] = distribution.sample_problems(rng, len(pending_rows), split)
                paraphrases[pending_rows] = distribution.paraphrase_problems(rng, originals[pending_rows])
                pending_rows = pending_rows[~_is_in_split(paraphrases[pending_rows], split)]
        eos_token_id = self.tokenizer.eos_token_id
        sides = [_build_batch(side, eos_token_id, include_eos_loss=True) for side in (originals, paraphrases)]
        return Batch.from_batches(sides)

    def get_split(self, split: Split) -> list[ArithmeticDomain]:
        domains = []
        for name, distribution in self.distributions.items():
            problems = distribution.sample_problems(np.random.default_rng(0), self.held_out_problems, split)
            domains.append(ArithmeticDomain(problems, name, self.tokenizer.eos_token_id))
        return domains

    def compute_unigram_loss(self) -> None:
        return None
