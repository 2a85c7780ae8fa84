"""A dataset of users' files, memory-mapped from the token cache."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from moe.config.schema import DataConfig
from moe.data.dataset import SPLITS, Batch, RowMaskFunction, Split, sample_domains, select_all_rows
from moe.data.progress import log_note
from moe.data.readers import describe_source
from moe.data.sampler import RowSampler
from moe.data.shard import Shard
from moe.data.shard_files import ShardFiles
from moe.data.sources import DataSource, Paths, resolve_data_sources
from moe.data.token_cache import CachedDomain, CacheEntry, CacheInputs, open_cache_entry
from moe.errors import InputError
from moe.storage.paths import expand_user_path
from moe.tokenization.serialization import deserialize_tokenizer
from moe.tokenization.subword import SubwordTokenizer
from moe.tokenization.tokenizer import ByteTokenizer, Tokenizer

_MAX_PARAPHRASE_TOKENS = 64  # in each sequence of a generated pair
_MAX_TRAINED_FILE_DIGESTS = 10_000  # per domain, because a model stores them

_logged_notes: set[tuple[Path, str, str]] = set()


@dataclass(frozen=True, eq=False)
class Corpus:
    """A `Dataset` of users' files. A domain is a file, a directory or a glob.

    Attributes:
        tokenizer: The tokenizer that produced the token ids.
        fingerprint: The digest of each domain and of the tokenizer, by label.
        exact_fingerprint: The digest of each domain whose content differs from its normalized form, by label.
        trained_on: The content digests of the training domains and their files.
        test_domains: The domains that are entirely test data.
        shards: The shards of each split, in domain order.
    """

    tokenizer: Tokenizer
    fingerprint: dict[str, str]
    exact_fingerprint: dict[str, str]
    trained_on: tuple[str, ...]
    test_domains: Sequence[CachedDomain]
    shards: dict[Split, list[Shard]]
    _samplers: dict[int, list[RowSampler]] = field(default_factory=dict, init=False, repr=False)  # by row length

    @property
    def domain_fractions(self) -> np.ndarray:
        return np.array([len(shard.tokens) for shard in self.shards["train"]])

    @property
    def packs_documents(self) -> bool:
        return any(len(shard.spans) > 1 or shard.metadata.has_final_eos for shard in self.shards["train"])

    def get_sequence_length(self, context_length: int) -> int:
        return context_length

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
        """Samples `row_count` training rows of `context_length` tokens, each packed with documents of one domain.

        `row_domains` gives each row's domain index, and is sampled if None.
        """
        if context_length not in self._samplers:
            self._samplers[context_length] = [RowSampler(shard, context_length) for shard in self.shards["train"]]
        batch = Batch.create_empty(row_count, context_length)
        if document_mask and self.packs_documents:
            batch = batch._replace(segment_ids=np.zeros_like(batch.inputs))
        if row_domains is None:
            row_domains = sample_domains(rng, row_count, self.domain_fractions)
        local_row_mask = get_local_row_mask(row_count)
        for domain_index in np.unique(row_domains):
            rows = np.flatnonzero(row_domains == domain_index)
            self._samplers[context_length][domain_index].fill_rows(batch, rows, rng, local_row_mask)
        return batch

    def sample_paraphrases(
        self, rng: np.random.Generator, pair_domains: np.ndarray, context_length: int, split: Split
    ) -> Batch[np.ndarray]:
        """Samples from `split` one pair of token windows that overlap by half for each domain in `pair_domains`.

        The windows share a topic, which approximates a paraphrase. Their length is `context_length`, capped at
        `_MAX_PARAPHRASE_TOKENS`.
        """
        length = min(context_length, _MAX_PARAPHRASE_TOKENS)
        first_windows = []
        second_windows = []
        for domain_index in pair_domains:
            tokens = self.shards[split][domain_index].tokens
            shift = min(length // 2, len(tokens) - 2)
            start = rng.integers(max(1, len(tokens) - length - shift))
            first_windows.append(tokens[start : start + length + 1])
            second_windows.append(tokens[start + shift : start + shift + length + 1])
        prefix_ids = np.array(self.tokenizer.prompt_prefix_ids, np.int32)
        side_batches = []
        for windows in (first_windows, second_windows):
            sequences = [np.concatenate([prefix_ids, ids[len(prefix_ids) :]]) for ids in windows]
            side_batches.append(Batch.from_sequences(sequences, length))
        return Batch.from_batches(side_batches)

    def get_split(self, split: Split) -> list[Shard]:
        return self.shards[split]

    def mark_trained_domains(self, trained_on: Collection[str]) -> list[Shard]:
        """Returns the shards of `test_domains`, with a suffix on the names of those whose files `trained_on` lists."""
        trained_digests = set(trained_on)
        shards = []
        for shard, domain in zip(self.shards["test"], self.test_domains, strict=True):
            is_trained = [not trained_digests.isdisjoint(digests) for digests in domain.file_digests]
            if domain.digest in trained_digests or all(is_trained):
                shard = dataclasses.replace(shard, name=f"{shard.name} (trained on)")
            elif any(is_trained):
                shard = dataclasses.replace(shard, name=f"{shard.name} (partly trained on)")
            shards.append(shard)
        return shards

    def compute_unigram_loss(self) -> float:
        """Returns the test loss of a unigram model with add-one smoothing, averaged over the domains."""
        counts_V = 1 + np.sum([shard.target_counts for shard in self.shards["train"]], axis=0)
        losses_V = np.log(counts_V.sum() / counts_V)
        domain_losses = [shard.target_counts @ losses_V / shard.target_counts.sum() for shard in self.shards["test"]]
        return float(np.mean(domain_losses))


def _load_configured_tokenizer(config: DataConfig) -> Tokenizer | None:
    """Returns the tokenizer that `config.tokenizer` names, or None for a BPE that has yet to be trained."""
    if config.tokenizer == "bpe":
        return None
    if config.tokenizer == "bytes":
        return ByteTokenizer()
    return SubwordTokenizer.from_file(expand_user_path(config.tokenizer))


def _get_domain_labels(domain_names: Sequence[str], train_domain_count: int) -> list[str]:
    """Returns the label of each domain in a fingerprint.

    Workdirs store the labels, so they must not change. The order of the domains affects the batches, so each label
    includes the position of its domain. Those after the first `train_domain_count` are labeled as held out.
    """
    labels = []
    for domain_index, name in enumerate(domain_names):
        role = "file" if domain_index < train_domain_count else "held-out file"
        labels.append(f"{name} ({role} {domain_index + 1})")
    return labels


def _open_shards(entry: CacheEntry, domain_names: Sequence[str]) -> dict[Split, list[Shard]]:
    """Opens the shards of each split of `entry`, in domain order."""
    shard_files = ShardFiles(entry.directory)
    shards: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
    for name, domain in zip(domain_names, entry.manifest.domains, strict=True):
        for shard in domain.shards:
            shards[shard.split].append(shard_files.open_shard(shard, name))
    return shards


def _exclude_test_files(train_sources: Sequence[DataSource], test_sources: Sequence[DataSource]) -> list[DataSource]:
    """Returns `train_sources` without the files of `test_sources`. Raises `InputError` if that leaves one empty."""
    test_paths = {path.resolve() for source in test_sources for path in source.files}
    sources = []
    for source in train_sources:
        excluded_paths = {path for path in source.files if test_paths and path.resolve() in test_paths}
        if excluded_paths:
            files = tuple(path for path in source.files if path not in excluded_paths)
            if not files:
                raise InputError(f"{source.files[0].name} cannot be both training data and held-out data")
            skipped_files = {**source.skipped_files, "in --eval-data": sorted(excluded_paths)}
            source = dataclasses.replace(source, files=files, skipped_files=skipped_files)
        sources.append(source)
    return sources


def _list_trained_digests(train_domains: Sequence[CachedDomain], test_domains: Sequence[CachedDomain]) -> list[str]:
    """Returns the digest of each training domain, and of the files of those that have several."""
    test_digests = {digest for domain in test_domains for digests in domain.file_digests for digest in digests}
    trained_digests = []
    for domain in train_domains:
        trained_digests.append(domain.digest)
        if len(domain.file_digests) > 1:
            file_digests = {digests[0] for digests in domain.file_digests} - test_digests
            trained_digests += sorted(file_digests)[:_MAX_TRAINED_FILE_DIGESTS]
    return trained_digests


def _log_notes(sources: Sequence[DataSource], domains: Sequence[CachedDomain]) -> None:
    """Prints what is skipped in each domain, unless this process has: a command opens its data several times."""
    for source, domain in zip(sources, domains, strict=True):
        for note in describe_source(source, domain.reports):
            if (source.files[0], domain.digest, note) not in _logged_notes:
                _logged_notes.add((source.files[0], domain.digest, note))
                log_note(note)


def open_corpus(
    train_files: Paths,
    test_files: Paths,
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    *,
    keep_prompt_format: bool = False,
) -> Corpus:
    """Opens data files as a dataset, and tokenizes them unless they are in the token cache.

    Args:
        train_files: The domains that are divided into training and validation data, and also into test data if there
            are no `test_files`.
        test_files: The domains that are entirely test data. Their files are removed from `train_files`.
        config: The settings for reading, splitting and tokenizing the files.
        tokenizer: A tokenizer that overrides `config.tokenizer`.
        keep_prompt_format: Whether the tokenizer keeps its prompt format. Otherwise it gets that of `train_files`.

    Raises:
        InputError: If there is no file, or a file is missing, malformed, duplicated or too small to split.
    """
    test_sources = resolve_data_sources(test_files, "test")
    train_sources = _exclude_test_files(resolve_data_sources(train_files), test_sources)
    if not train_sources and not test_sources:
        raise InputError("files must name at least one data file; got none")
    if tokenizer is None:
        tokenizer = _load_configured_tokenizer(config)
    inputs = CacheInputs(train_sources, test_sources, config, tokenizer, keep_prompt_format)
    entry = open_cache_entry(inputs)
    domains = entry.manifest.domains
    _log_notes(inputs.sources, domains)
    domain_names = [source.name for source in inputs.sources]
    domains_by_label = dict(zip(_get_domain_labels(domain_names, len(train_sources)), domains, strict=True))
    digests = {label: domain.digest for label, domain in domains_by_label.items()}
    exact_digests = {label: domain.exact_digest for label, domain in domains_by_label.items()}
    test_domains = domains[len(train_sources) :]
    return Corpus(
        tokenizer=deserialize_tokenizer(entry.manifest.tokenizer),
        fingerprint=digests | {"tokenizer": entry.manifest.tokenizer_digest},
        exact_fingerprint={label: digest for label, digest in exact_digests.items() if digest != digests[label]},
        trained_on=tuple(_list_trained_digests(domains[: len(train_sources)], test_domains)),
        test_domains=test_domains,
        shards=_open_shards(entry, domain_names),
    )
