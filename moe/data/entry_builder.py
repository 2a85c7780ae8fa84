"""Reads, splits and tokenizes the domains of one entry of the token cache.

Rows are read once: their tokens and hashes are stored in parts, from which the splits are then chosen and copied.
Text files are read before they are tokenized, because a split may end inside one. So are all files for a new BPE,
which is trained on the train split.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from moe.config.schema import DataConfig
from moe.data.assembly import StoredPart, write_shards
from moe.data.dataset import SPLITS
from moe.data.formats import get_format
from moe.data.job_runner import Job, JobOutput, run_jobs
from moe.data.normalization import iter_text_blocks
from moe.data.parts import read_row_table
from moe.data.progress import track_progress
from moe.data.readers import read_text_blocks
from moe.data.row_jobs import RowJob
from moe.data.shard_writer import StoredShard
from moe.data.splits import Splitter
from moe.data.summaries import DomainFiles, DomainSummary, FileSummary, summarize_domain
from moe.data.text_jobs import TextJob, TextSummaryJob, iter_segment_slices
from moe.storage.hashing import hash_json
from moe.tokenization.bpe import train_bpe
from moe.tokenization.tokenizer import Tokenizer

_BPE_SAMPLE_CHARS = 8_000_000


def _has_rows_parsed_in_python(files: DomainFiles) -> bool:
    """Returns False for text files and for plain text in Parquet, whose time is spent in libraries without the GIL."""
    return not files.is_text and (files.kind != "documents" or get_format(files.paths[0]) != "parquet")


class EntryBuilder:
    """The steps that turn files into shards. The constructor reads the files, and chooses the splits.

    Args:
        work_directory: Where the parts are stored.
        domains: The training domains, followed by the test domains.
        config: The settings for reading and splitting the files.
        tokenizer: The tokenizer that `tokenize_domains` will get, or None if it has yet to be trained.

    Attributes:
        summaries: The summary of each domain.
    """

    def __init__(
        self, work_directory: Path, domains: Sequence[DomainFiles], config: DataConfig, tokenizer: Tokenizer | None
    ) -> None:
        self._work_directory = work_directory
        self._config = config
        self._may_be_gil_bound = any(map(_has_rows_parsed_in_python, domains))
        self._outputs: dict[str, JobOutput] = {}
        self._parts: list[list[StoredPart]] = []  # of each domain
        tokenizer_key = "" if tokenizer is None else hash_json(tokenizer.to_json())
        jobs_by_domain = [self._create_summary_jobs(files, tokenizer, tokenizer_key) for files in domains]
        is_tokenizing = tokenizer is not None and not all(files.is_text for files in domains)
        self._run_jobs(jobs_by_domain, "tokenizing the data" if is_tokenizing else "reading the data")
        with track_progress("splitting the data"):
            self.summaries = list(map(self._summarize_domain, domains, jobs_by_domain))
            self._splitter = Splitter(self.summaries, config)

    def _create_row_jobs(self, files: DomainFiles, tokenizer: Tokenizer | None, tokenizer_key: str) -> list[RowJob]:
        return [RowJob(group, self._config, tokenizer, tokenizer_key) for group in files.iter_groups()]

    def _create_summary_jobs(
        self, files: DomainFiles, tokenizer: Tokenizer | None, tokenizer_key: str
    ) -> Sequence[Job]:
        if files.is_text:
            return [TextSummaryJob(group, self._config) for group in files.iter_groups()]
        return self._create_row_jobs(files, tokenizer, tokenizer_key)

    def _create_tokenizing_jobs(
        self, domain: DomainSummary, tokenizer: Tokenizer, tokenizer_key: str
    ) -> Sequence[RowJob | TextJob]:
        if not domain.files.is_text:
            return self._create_row_jobs(domain.files, tokenizer, tokenizer_key)
        jobs = []
        for group in domain.files.iter_groups():
            segments = [self._splitter.get_segments(domain, file_index) for file_index in group.file_indices]
            jobs.append(TextJob(group, self._config, segments, tokenizer, tokenizer_key))
        return jobs

    def _run_jobs(self, jobs_by_domain: Iterable[Sequence[Job]], description: str) -> None:
        jobs = [job for jobs in jobs_by_domain for job in jobs if job.key not in self._outputs]
        self._outputs |= run_jobs(self._work_directory, jobs, description, may_be_gil_bound=self._may_be_gil_bound)

    def _summarize_domain(self, files: DomainFiles, jobs: Sequence[Job]) -> DomainSummary:
        outputs = [self._outputs[job.key] for job in jobs]
        summaries = [msgspec.msgpack.decode(output.summary, type=list[FileSummary]) for output in outputs]
        part_paths = [path for output in outputs for path in output.part_paths]
        return summarize_domain(files, list(itertools.chain(*summaries)), part_paths)

    def _iter_training_texts(self, domain: DomainSummary) -> Iterator[str]:
        """Yields the train split of `domain` as a BPE is trained on it: as rows, or as slices of text files."""
        if not domain.files.is_text:
            jobs = self._create_row_jobs(domain.files, None, "")
            part_texts = itertools.chain.from_iterable(job.iter_normalized_texts() for job in jobs)
            for texts, path in zip(part_texts, domain.part_paths, strict=False):  # they differ if a file has changed
                rows = read_row_table(path)
                is_train = self._splitter.assign_rows(domain, rows) == SPLITS.index("train")
                yield from itertools.compress(texts, (is_train & (rows["char_count"] > 0)).tolist())
            return
        for file_index, path in enumerate(domain.files.paths):
            if domain.files.is_single_text:
                blocks: Iterator[str] = (block.normalized for block in iter_text_blocks(path, self._config))
                segments = self._splitter.get_normalized_segments(domain)
            else:
                blocks = read_text_blocks(path, self._config)
                segments = self._splitter.get_segments(domain, file_index)
            for _, text in iter_segment_slices(path, blocks, {"train": segments.get("train", 0)}):
                yield f"\n{text}"

    def _sample_training_texts(self) -> Iterator[str]:
        """Yields about `_BPE_SAMPLE_CHARS` characters, sampled at even intervals from the train split."""
        domains = [domain for domain in self.summaries if not domain.files.is_test]
        sample_ratio = _BPE_SAMPLE_CHARS / max(1, sum(domain.char_count for domain in domains))
        char_budget = 0.0
        for domain in domains:
            for text in self._iter_training_texts(domain):
                if char_budget >= 0:
                    char_budget -= len(text)
                    yield text[:_BPE_SAMPLE_CHARS]
                char_budget += sample_ratio * len(text)

    def train_tokenizer(self) -> Tokenizer:
        """Returns a BPE that is trained on a sample of the train split."""
        with track_progress("training the BPE tokenizer"):
            return train_bpe(self._sample_training_texts(), self._config.bpe_vocab)

    def tokenize_domains(self, tokenizer: Tokenizer) -> None:
        """Tokenizes into parts what the constructor did not."""
        tokenizer_key = hash_json(tokenizer.to_json())
        jobs_by_domain = [self._create_tokenizing_jobs(domain, tokenizer, tokenizer_key) for domain in self.summaries]
        self._run_jobs(jobs_by_domain, "tokenizing the data")
        self._parts = [
            [
                StoredPart(path, functools.partial(job.read_part_texts, part_index))
                for job in jobs
                for part_index, path in enumerate(self._outputs[job.key].part_paths)
            ]
            for jobs in jobs_by_domain
        ]

    def write_domains(self, directory: Path, tokenizer: Tokenizer) -> list[list[StoredShard]]:
        """Writes the result of `tokenize_domains` to `directory`, and returns the shards of each domain."""
        written_counts = itertools.count(1)
        with track_progress("storing the tokens", sum(map(len, self._parts))) as report_progress:
            return [
                write_shards(
                    directory, domain, parts, self._splitter, tokenizer, lambda: report_progress(next(written_counts))
                )
                for domain, parts in zip(self.summaries, self._parts, strict=True)
            ]
