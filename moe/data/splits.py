"""Divides domains into train, validation and test splits.

Of rows, those with the lowest hashes in the domain are held out. The hash ignores differences in whitespace, so
duplicates share a split, and a row that is held out in any domain is excluded from training in all domains.
A domain of one text file holds out its end. In a domain of several, each file is a row; but if most of the text is in
files that are larger than a held-out split, some of those hold out their ends.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from moe.config.schema import DataConfig
from moe.data.dataset import SPLITS, Split
from moe.data.normalization import find_exact_offsets
from moe.data.summaries import DomainSummary
from moe.errors import InputError

_TRAIN_INDEX = SPLITS.index("train")
_TEST_INDEX = SPLITS.index("test")
_EXCLUDED_INDEX = len(SPLITS)  # of a row that belongs to no split
_MIN_DIVIDED_FILES = 8  # so that a held-out split represents several long files

type Segments = dict[Split, int]  # the number of characters in each split of a text file, in file order


def _check_distinct_content(domains: Sequence[DomainSummary]) -> None:
    """Raises `InputError` if two domains have the same content, or a training domain has that of a test file."""
    test_paths_by_digest = {
        file.digest: path
        for domain in domains
        if domain.files.is_test
        for path, file in zip(domain.files.paths, domain.file_summaries, strict=True)
    }
    labels_by_digest: dict[str, str] = {}
    for domain in domains:
        label = domain.files.label
        if domain.digest in labels_by_digest:
            raise InputError(f"{labels_by_digest[domain.digest]} and {label} have the same content; pass only one")
        if not domain.files.is_test and domain.digest in test_paths_by_digest:
            raise InputError(f"{label} and {test_paths_by_digest[domain.digest]} have the same content; pass only one")
        labels_by_digest[domain.digest] = label


class Splitter:
    """An assignment of the content of `domains` to splits. The training domains precede the test domains."""

    def __init__(self, domains: Sequence[DomainSummary], config: DataConfig) -> None:
        self._config = config
        test_domains = [domain for domain in domains if domain.files.is_test]
        train_domains = [domain for domain in domains if not domain.files.is_test]
        # The splits that are held out from each training domain.
        self._held_out_splits: tuple[Split, ...] = ("validation",) if test_domains else ("validation", "test")
        self._split_indices_by_hash: dict[int, int] = {}  # rows that are absent belong to the train split
        # The files that hold out their ends, and the hashes by which copies of all such files are excluded.
        self._segments_by_file: dict[tuple[DomainSummary, int], Segments] = {}
        self._single_text_hashes = {
            domain.file_summaries[0].text_hash for domain in domains if domain.files.is_single_text
        }
        if train_domains:
            _check_distinct_content(domains)
            for domain in test_domains:
                self._split_indices_by_hash.update(dict.fromkeys(domain.read_distinct_hashes().tolist(), _TEST_INDEX))
        for domain in train_domains:
            if domain.files.is_single_text:
                self._segments_by_file[domain, 0] = self._find_exact_segments(domain)
            elif domain.files.is_text:
                self._hold_out_files(domain)
            else:
                hashes = domain.read_distinct_hashes()
                self._hold_out_hashes(hashes, self._get_held_out_size(domain, len(hashes), "distinct rows"))
        assignments = np.array(sorted(self._split_indices_by_hash.items()), np.uint64).reshape(-1, 2)
        self._assigned_hashes = assignments[:, 0].copy()
        self._assigned_indices = assignments[:, 1].astype(np.uint8)

    def _get_held_out_fraction(self, domain: DomainSummary) -> float:
        return min(self._config.held_out, self._config.held_out_chars / domain.char_count)

    def _get_held_out_size(self, domain: DomainSummary, total_size: int, unit: str) -> int:
        """Returns the size of each held-out split of `domain`, in the `unit` (such as rows) of `total_size`."""
        if total_size <= len(self._held_out_splits):
            raise InputError(
                f"{domain.files.label} has too few {unit} ({total_size}) to split into training and held-out data"
            )
        return max(1, int(total_size * self._get_held_out_fraction(domain)))

    def _hold_out_hashes(self, sorted_hashes: np.ndarray, row_count: int) -> None:
        """Assigns the `row_count` lowest unassigned of `sorted_hashes` to each held-out split in turn."""
        candidate_hashes = sorted_hashes[: 2 * row_count + len(self._split_indices_by_hash)].tolist()
        unassigned_hashes = [row_hash for row_hash in candidate_hashes if row_hash not in self._split_indices_by_hash]
        for index, split in enumerate(self._held_out_splits):
            split_hashes = unassigned_hashes[index * row_count : (index + 1) * row_count]
            self._split_indices_by_hash.update(dict.fromkeys(split_hashes, SPLITS.index(split)))

    def _hold_out_files(self, domain: DomainSummary) -> None:
        """Holds out short files of the text `domain` by hash, and the ends of long ones if they are most of it."""
        file_indices_by_hash: dict[int, int] = {}
        for file_index, file in enumerate(domain.file_summaries):
            if file.char_count and file.text_hash not in self._single_text_hashes:
                file_indices_by_hash.setdefault(file.text_hash, file_index)
        sizes = {
            text_hash: domain.file_summaries[file_indices_by_hash[text_hash]].exact_char_count
            for text_hash in sorted(file_indices_by_hash)
        }
        fraction = self._get_held_out_fraction(domain)
        max_size = fraction * domain.char_count
        long_sizes = {text_hash: size for text_hash, size in sizes.items() if size > max_size}
        if 2 * sum(long_sizes.values()) > sum(sizes.values()):
            file_count = int((len(sizes) - len(long_sizes)) * fraction)
            for text_hash, segments in self._divide_long_files(long_sizes, fraction).items():
                self._segments_by_file[domain, file_indices_by_hash[text_hash]] = segments
                self._split_indices_by_hash[text_hash] = _EXCLUDED_INDEX
        else:
            file_count = self._get_held_out_size(domain, len(sizes), "distinct files")
            max_size = self._config.held_out_chars
        short_hashes = [text_hash for text_hash, size in sizes.items() if size <= max_size]
        self._hold_out_hashes(np.array(short_hashes, np.uint64), file_count)

    def _divide_long_files(self, sizes: Mapping[int, int], fraction: float) -> dict[int, Segments]:
        """Returns the segments by which the first files of `sizes` hold out `fraction` of all, for each split."""
        sizes = {text_hash: size for text_hash, size in sizes.items() if text_hash not in self._split_indices_by_hash}
        held_out_chars = fraction * sum(sizes.values())
        selected_hashes = []
        selected_chars = 0
        for text_hash, size in sizes.items():
            selected_hashes.append(text_hash)
            selected_chars += size
            if len(selected_hashes) >= _MIN_DIVIDED_FILES and selected_chars * self._config.held_out >= held_out_chars:
                break
        return {
            text_hash: self._build_segments(sizes[text_hash], int(held_out_chars * sizes[text_hash] / selected_chars))
            for text_hash in selected_hashes
        }

    def _build_segments(self, char_count: int, held_out_chars: int) -> Segments:
        train_chars = char_count - held_out_chars * len(self._held_out_splits)
        return {"train": train_chars, **dict.fromkeys(self._held_out_splits, held_out_chars)}

    def get_normalized_segments(self, domain: DomainSummary) -> Segments:
        """Returns the segments of the normalized form of `domain`, which is one training text file."""
        return self._build_segments(domain.char_count, self._get_held_out_size(domain, domain.char_count, "characters"))

    def _find_exact_segments(self, domain: DomainSummary) -> Segments:
        """Returns the segments of `domain`, which is one training text file."""
        exact_char_count = domain.file_summaries[0].exact_char_count
        normalized_counts = self.get_normalized_segments(domain)
        normalized_starts = list(itertools.accumulate(normalized_counts.values()))[:-1]
        starts = find_exact_offsets(domain.files.paths[0], normalized_starts, self._config)
        # The normalized form may end with a newline that the file lacks, which must not leave a split empty.
        starts = [min(start, exact_char_count - len(starts) + index) for index, start in enumerate(starts)]
        counts = np.diff([0, *starts, exact_char_count]).tolist()
        return dict(zip(normalized_counts, counts, strict=False))  # fewer counts if the file has changed

    def get_splits(self, domain: DomainSummary) -> tuple[Split, ...]:
        """Returns the splits that `domain` is divided into. It drops a row that is assigned to another split."""
        return ("test",) if domain.files.is_test else ("train", *self._held_out_splits)

    def assign_rows(self, domain: DomainSummary, rows: np.ndarray) -> np.ndarray:
        """Returns the index in `SPLITS` of each row in `rows`, the row table of a part of `domain`."""
        if domain.files.is_text:
            return rows["split"]
        if domain.files.is_test:
            return np.full(len(rows), _TEST_INDEX)
        positions = self._assigned_hashes.searchsorted(rows["hash"]).clip(max=len(self._assigned_hashes) - 1)
        is_assigned = self._assigned_hashes[positions] == rows["hash"]
        return np.where(is_assigned, self._assigned_indices[positions], _TRAIN_INDEX)

    def get_segments(self, domain: DomainSummary, file_index: int) -> Segments:
        """Returns the segments of one file of the text `domain`. There are none if it is empty or excluded."""
        file = domain.file_summaries[file_index]
        if (domain, file_index) in self._segments_by_file:
            return {split: size for split, size in self._segments_by_file[domain, file_index].items() if size}
        if not file.char_count:
            return {}
        if domain.files.is_test:
            return {"test": file.exact_char_count}
        split_index = self._split_indices_by_hash.get(file.text_hash, _TRAIN_INDEX)
        if file.text_hash in self._single_text_hashes:
            split_index = _EXCLUDED_INDEX
        return {split: file.exact_char_count for split in self.get_splits(domain) if SPLITS.index(split) == split_index}
