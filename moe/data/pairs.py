"""Paraphrase pairs for contrastive training, read from a user's file or generated from the dataset."""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from moe.config.schema import Config, DataConfig
from moe.data.dataset import Batch, Dataset, Split, sample_domains
from moe.data.pipes import is_pipe
from moe.data.progress import log_note
from moe.data.readers import FileReport, describe_source, read_pairs
from moe.data.sources import DataSource, resolve_data_sources
from moe.errors import InputError
from moe.storage.hashing import hash_json
from moe.tokenization.arithmetic import ArithmeticTokenizer
from moe.tokenization.backend import MAX_ENCODE_CHARS
from moe.tokenization.tokenizer import Tokenizer

GENERATED_PAIRS = "generated"  # the value of `recipe.pairs` that selects `Dataset.sample_paraphrases`
_PAIRS_PER_TEST_PAIR = 10
_MIN_TEST_PAIRS = 2

type TextPair = tuple[str, str]


class PairDataset(Protocol):
    """A source of paraphrase pairs."""

    @property
    def fingerprint(self) -> dict[str, str]:
        """The content digest of the pairs, by name. It is empty for generated pairs."""

    @property
    def exact_fingerprint(self) -> dict[str, str]:
        """The digest of the pairs if a text has outer whitespace, which `fingerprint` ignores. Otherwise empty."""

    def sample_batch(
        self,
        rng: np.random.Generator,
        pair_count: int,
        context_length: int,
        split: Split,
        domain_weights: np.ndarray | None = None,
    ) -> Batch[np.ndarray]:
        """Samples pairs as a batch of shape `[2, pairs, time]`.

        Args:
            rng: The source of randomness.
            pair_count: The number of pairs. It is capped at the number of pairs in `split` of a file.
            context_length: The maximum sequence length.
            split: The split to sample from. In a file, the validation split is the test split.
            domain_weights: The sampling weight of each domain for generated pairs. None means uniform.
        """


@dataclass(frozen=True, eq=False)
class _GeneratedPairDataset:
    """A `PairDataset` that generates its pairs from `dataset`."""

    dataset: Dataset

    @property
    def fingerprint(self) -> dict[str, str]:
        return {}

    @property
    def exact_fingerprint(self) -> dict[str, str]:
        return {}

    def sample_batch(
        self,
        rng: np.random.Generator,
        pair_count: int,
        context_length: int,
        split: Split,
        domain_weights: np.ndarray | None = None,
    ) -> Batch[np.ndarray]:
        if domain_weights is None:
            domain_weights = np.ones(len(self.dataset.get_split(split)))
        pair_domains = sample_domains(rng, pair_count, domain_weights)
        return self.dataset.sample_paraphrases(rng, pair_domains, context_length, split)


@dataclass(frozen=True, eq=False)
class _FilePairDataset:
    """A `PairDataset` that stores the tokenized pairs of a table in memory."""

    fingerprint: dict[str, str]
    exact_fingerprint: dict[str, str]
    ids_by_text: dict[str, np.ndarray]
    train_pairs: list[TextPair]
    test_pairs: list[TextPair]
    max_sequence_length: int

    def sample_batch(
        self,
        rng: np.random.Generator,
        pair_count: int,
        context_length: int,
        split: Split,
        domain_weights: np.ndarray | None = None,
    ) -> Batch[np.ndarray]:
        pairs = self.train_pairs if split == "train" else self.test_pairs
        pair_indices = rng.choice(len(pairs), min(pair_count, len(pairs)), replace=False)
        sequence_length = min(self.max_sequence_length, context_length)
        side_batches = []
        for side in (0, 1):
            sequences = [self.ids_by_text[pairs[index][side]] for index in pair_indices]
            side_batches.append(Batch.from_sequences(sequences, sequence_length))
        return Batch.from_batches(side_batches)


def _strip_pair(pair: TextPair) -> TextPair:
    """Returns the form of `pair` that identifies it. It is not tokenized."""
    return pair[0].strip(), pair[1].strip()


def _resolve_pair_source(argument: str) -> DataSource:
    (source,) = resolve_data_sources(argument)
    if source.is_text:
        raise InputError(f'{argument} must be a table of pairs, such as a .jsonl file, with the fields "a" and "b"')
    return source


_resolve_pair_pipe = functools.cache(_resolve_pair_source)  # every config that names a pipe needs its only copy
_log_note_once = functools.cache(log_note)  # a command opens its pairs several times


def _iter_pairs(argument: str, config: DataConfig) -> Iterator[TextPair]:
    names_pipe = is_pipe(Path(argument)) or is_pipe(Path(argument.partition("=")[2]))
    source = _resolve_pair_pipe(argument) if names_pipe else _resolve_pair_source(argument)
    reports = [FileReport() for _ in source.files]
    for path, report in zip(source.files, reports, strict=True):
        yield from read_pairs(path, config, report)
        report.unread_columns.clear()  # no option selects other fields
    for note in describe_source(source, reports):
        _log_note_once(note)


def read_distinct_pairs(argument: str, config: DataConfig) -> list[TextPair]:
    """Returns the pairs of the `[NAME=]PATH` `argument` in hash order, ignoring their order and outer whitespace."""
    pairs_by_key: dict[TextPair, TextPair] = {}
    for texts in _iter_pairs(argument, config):
        first_text, second_text = sorted(texts, key=lambda text: (text.strip(), text))
        pair = (first_text, second_text)
        key = _strip_pair(pair)
        pairs_by_key[key] = min(pair, pairs_by_key.get(key, pair))
    return [pairs_by_key[key] for key in sorted(pairs_by_key, key=_hash_pair)]


def _hash_pair(pair: TextPair) -> bytes:
    return hashlib.sha256("\0".join(pair).encode()).digest()


def _split_pairs(pairs: list[TextPair]) -> tuple[list[TextPair], list[TextPair]]:
    """Returns the train and test pairs. The test pairs are a prefix of `pairs`, and share no text with a train pair."""
    test_pairs = pairs[: max(_MIN_TEST_PAIRS, len(pairs) // _PAIRS_PER_TEST_PAIR)]
    test_texts = {text for pair in test_pairs for text in _strip_pair(pair)}
    train_pairs = [pair for pair in pairs if test_texts.isdisjoint(_strip_pair(pair))]
    return train_pairs, test_pairs


def _tokenize_texts(texts: Iterable[str], tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """Returns the ids of each distinct text in `texts`, with the special tokens of a training document."""
    prefix_ids = tokenizer.document_prefix_ids
    ids_by_text = {}
    for text in dict.fromkeys(texts):
        text_ids = tokenizer.encode(text[:MAX_ENCODE_CHARS])  # enough to fill the context, to which rows are truncated
        ids_by_text[text] = np.array([*prefix_ids, *text_ids, tokenizer.eos_token_id], np.int32)
    return ids_by_text


def _load_pair_file(path: str, config: DataConfig, tokenizer: Tokenizer, pairs_per_step: int) -> _FilePairDataset:
    """Reads and tokenizes the distinct pairs in `path`, and holds out those with the lowest hashes."""
    pairs = read_distinct_pairs(path, config)
    train_pairs, test_pairs = _split_pairs(pairs)
    if len(train_pairs) < pairs_per_step:
        raise InputError(
            f"{path} has {len(train_pairs)} distinct pairs besides the {len(test_pairs)} that are held out, "
            f"which is fewer than pairs_per_step={pairs_per_step}"
        )
    try:
        ids_by_text = _tokenize_texts((text for pair in pairs for text in pair), tokenizer)
    except InputError:
        if isinstance(tokenizer, ArithmeticTokenizer):
            raise InputError(f"{path} contains text that the built-in task cannot tokenize; add --data") from None
        raise
    stripped_pairs = [_strip_pair(pair) for pair in pairs]
    return _FilePairDataset(
        fingerprint={"pairs": hash_json(stripped_pairs)},
        exact_fingerprint={} if pairs == stripped_pairs else {"pairs": hash_json(pairs)},
        ids_by_text=ids_by_text,
        train_pairs=train_pairs,
        test_pairs=test_pairs,
        max_sequence_length=max(map(len, ids_by_text.values())),
    )


def open_pairs(config: Config, dataset: Dataset) -> PairDataset | None:
    """Returns the pairs that `config.recipe.pairs` names, in the tokens of `dataset`, or None if it is unset."""
    source = config.recipe.pairs
    if not source:
        return None
    if source == GENERATED_PAIRS:
        return _GeneratedPairDataset(dataset)
    return _load_pair_file(source, config.data, dataset.tokenizer, config.recipe.pairs_per_step)
