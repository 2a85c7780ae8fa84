"""The on-disk cache of tokenized files.

An entry is a directory named by a hash of the files' contents, the data settings, the tokenizer and the version of
the `tokenizers` library. It contains `about.json` and the shard files. Until it is complete, its parts are in a work
directory, which is named by the files' paths instead, so that a run resumes also after one file is corrected.
"""

import importlib.metadata
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec

from moe.config.schema import DataConfig
from moe.data.entry_builder import EntryBuilder
from moe.data.formats import get_compression, get_format
from moe.data.job_runner import get_thread_count, remove_work_directory, use_work_directory
from moe.data.progress import track_progress
from moe.data.readers import FileReport
from moe.data.shard_writer import StoredShard
from moe.data.sources import DataSource
from moe.data.summaries import DomainSummary, inspect_domain
from moe.errors import InputError
from moe.storage.atomic import create_directory_atomically
from moe.storage.hashing import FileState, hash_json, read_file_states
from moe.storage.io_errors import WriteError, translate_write_errors
from moe.storage.paths import CACHE_DIRECTORY_HINT, get_cache_directory
from moe.tokenization.prompt_format import ContentKind, fit_prompt_format
from moe.tokenization.tokenizer import Tokenizer

_CACHE_FORMAT = 4  # increment it whenever the same inputs give other tokens
_MANIFEST_NAME = "about.json"


class CachedDomain(msgspec.Struct, frozen=True):
    """One domain of an entry.

    Attributes:
        kind: The content of its files.
        digest: The domain's entry in the dataset's fingerprint.
        exact_digest: The digest of the content that was tokenized.
        file_digests: The digests that identify each non-empty file.
        shards: The shard of each split that the domain has.
        reports: What the reader of each table skipped.
    """

    kind: ContentKind
    digest: str
    exact_digest: str
    file_digests: list[tuple[str, ...]]
    shards: list[StoredShard]
    reports: list[FileReport]


class CacheManifest(msgspec.Struct, frozen=True):
    """The contents of an entry's `about.json`.

    Attributes:
        tokenizer: The result of `Tokenizer.to_json`.
        tokenizer_digest: The tokenizer's entry in the dataset's fingerprint.
        domains: The training domains, followed by the test domains.
        sizes: The size in bytes of each shard file, by its name.
    """

    tokenizer: dict[str, object]
    tokenizer_digest: str
    domains: list[CachedDomain]
    sizes: dict[str, int]


class CacheEntry(NamedTuple):
    """A complete entry of the token cache."""

    directory: Path
    manifest: CacheManifest


class CacheInputs(NamedTuple):
    """The arguments that determine an entry.

    Attributes:
        train_sources: The domains that are divided into training and held-out data.
        test_sources: The domains that are entirely test data.
        config: The settings for reading and splitting the files.
        tokenizer: The tokenizer, or None to train a BPE on the train split.
        keep_prompt_format: Whether the tokenizer keeps its prompt format. Otherwise it gets that of `train_sources`.
    """

    train_sources: Sequence[DataSource]
    test_sources: Sequence[DataSource]
    config: DataConfig
    tokenizer: Tokenizer | None
    keep_prompt_format: bool

    @property
    def sources(self) -> list[DataSource]:
        return [*self.train_sources, *self.test_sources]

    def fit_tokenizer(self, tokenizer: Tokenizer, kinds: Sequence[ContentKind]) -> tuple[Tokenizer, str]:
        """Returns `tokenizer` with the prompt format for domains of `kinds`, and its digest."""
        return fit_prompt_format(
            tokenizer,
            kinds[: len(self.train_sources)],
            kinds[len(self.train_sources) :],
            use_chat_template=self.config.chat_template,
            keep_prompt_format=self.keep_prompt_format,
        )


type _SourceStates = Sequence[Sequence[FileState]]  # the state of each file of each source


def _read_source_states(inputs: CacheInputs) -> _SourceStates:
    states = []
    for source in inputs.sources:
        size_bytes = sum(path.stat().st_size for path in source.files)
        with track_progress(f"checking {source.name} for changes", size_bytes) as report_progress:
            states.append(read_file_states(source.files, get_thread_count(), report_progress))
    return states


def _check_files_unchanged(inputs: CacheInputs, expected_states: _SourceStates) -> None:
    for source, states, old_states in zip(inputs.sources, _read_source_states(inputs), expected_states, strict=True):
        for path, state, old_state in zip(source.files, states, old_states, strict=True):
            # The modification time also reveals a change that was reverted.
            if (state.digest, state.modified_ns) != (old_state.digest, old_state.modified_ns):
                raise InputError(f"{path} changed while it was being read; run the command again when it is complete")


def _get_directories(inputs: CacheInputs, states: _SourceStates) -> tuple[Path, Path]:
    """Returns the directory of the entry for `inputs`, and its work directory."""
    tokenizer_json = None if inputs.tokenizer is None else inputs.tokenizer.to_json()
    versions = [_CACHE_FORMAT, importlib.metadata.version("tokenizers")]
    settings = [vars(inputs.config), tokenizer_json, inputs.keep_prompt_format, len(inputs.train_sources)]
    settings_key = hash_json([versions, settings])
    contents = [
        [
            [get_format(path), get_compression(path), state.digest]
            for path, state in zip(source.files, source_states, strict=True)
        ]
        for source, source_states in zip(inputs.sources, states, strict=True)
    ]
    paths = [[os.path.abspath(path) for path in source.files] for source in inputs.sources]
    return (
        get_cache_directory("tokens") / hash_json([settings_key, contents]),
        get_cache_directory("token-parts") / hash_json([settings_key, paths]),
    )


def _get_file_sizes(directory: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in directory.iterdir()}


def _read_valid_manifest(directory: Path, inputs: CacheInputs) -> CacheManifest | None:
    """Returns the manifest of the entry in `directory`, or None if the entry is missing, truncated or outdated."""
    try:
        manifest = msgspec.json.decode((directory / _MANIFEST_NAME).read_bytes(), type=CacheManifest)
        is_complete = manifest.sizes.items() <= _get_file_sizes(directory).items()
    except (FileNotFoundError, UnicodeError, msgspec.DecodeError):
        return None
    stored_date = manifest.tokenizer.get("chat_date")  # which a chat template printed into the tokens
    if stored_date is not None and inputs.tokenizer is not None:
        tokenizer, _ = inputs.fit_tokenizer(inputs.tokenizer, [domain.kind for domain in manifest.domains])
        if tokenizer.chat_date != stored_date:
            return None
    return manifest if is_complete else None


def _describe_domain(summary: DomainSummary, shards: list[StoredShard]) -> CachedDomain:
    reports = [file.report for file in summary.file_summaries if file.report is not None]
    file_digests = list(summary.file_digests)
    return CachedDomain(summary.files.kind, summary.digest, summary.exact_digest, file_digests, shards, reports)


def _build_entry(directory: Path, work_directory: Path, inputs: CacheInputs, states: _SourceStates) -> CacheManifest:
    """Tokenizes the files, together with other processes that do, and writes the entry unless one of those has."""
    domains = [
        inspect_domain(source, states[index], inputs.config, is_test=index >= len(inputs.train_sources))
        for index, source in enumerate(inputs.sources)
    ]
    kinds = [files.kind for files in domains]
    if inputs.tokenizer is None:
        builder = EntryBuilder(work_directory, domains, inputs.config, None)
        tokenizer, tokenizer_digest = inputs.fit_tokenizer(builder.train_tokenizer(), kinds)
    else:
        tokenizer, tokenizer_digest = inputs.fit_tokenizer(inputs.tokenizer, kinds)
        builder = EntryBuilder(work_directory, domains, inputs.config, tokenizer)
    builder.tokenize_domains(tokenizer)
    with filelock.FileLock(directory.with_suffix(".lock")):
        manifest = _read_valid_manifest(directory, inputs)
        if manifest is None:
            shutil.rmtree(directory, ignore_errors=True)
            with create_directory_atomically(directory) as staging_directory:
                shards = builder.write_domains(staging_directory, tokenizer)
                _check_files_unchanged(inputs, states)
                cached_domains = list(map(_describe_domain, builder.summaries, shards))
                sizes = _get_file_sizes(staging_directory)
                manifest = CacheManifest(tokenizer.to_json(), tokenizer_digest, cached_domains, sizes)
                (staging_directory / _MANIFEST_NAME).write_text(json.dumps(msgspec.to_builtins(manifest)))
    return manifest


def open_cache_entry(inputs: CacheInputs) -> CacheEntry:
    """Returns the cache entry for `inputs`, and first builds it if it is missing or incomplete.

    Raises:
        InputError: If a file is invalid, or changes while it is tokenized. No entry is written then.
        WriteError: If the cache is not writable, or its disk is full. The parts are removed then.
    """
    states = _read_source_states(inputs)
    directory, work_directory = _get_directories(inputs, states)
    manifest = _read_valid_manifest(directory, inputs)
    if manifest is None:
        try:
            with translate_write_errors(directory.parent, CACHE_DIRECTORY_HINT), use_work_directory(work_directory):
                manifest = _build_entry(directory, work_directory, inputs, states)
        except WriteError:
            remove_work_directory(work_directory)
            raise
    remove_work_directory(work_directory)  # also on a hit, because a process may have been killed before this line
    return CacheEntry(directory, manifest)
