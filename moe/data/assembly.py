"""Assembles the parts of a domain into its shards, and checks that the tokens of held-out rows decode to their text.

Decoding takes about as long as encoding, and only bits per byte depends on the check. Of the train split, only the
first rows are checked.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe.data.dataset import SPLITS, Split
from moe.data.job_runner import get_thread_count
from moe.data.parts import Part, compute_checksum, get_token_dtype
from moe.data.shard_writer import ShardWriter, StoredShard
from moe.data.splits import Splitter
from moe.data.summaries import DomainSummary
from moe.errors import InputError
from moe.storage.parallel import map_in_threads
from moe.tokenization.tokenizer import Tokenizer

_CHECKED_TRAIN_ROWS = 64


class StoredPart(NamedTuple):
    """A part's file, and a function that reads the scored text of its rows again."""

    path: Path
    read_texts: Callable[[], Sequence[str]]


class _SplitRows(NamedTuple):
    """The rows of one part that belong to one split."""

    part: Part
    target_counts: np.ndarray
    mismatches: dict[int, str]  # the decoded text of the rows whose checksum it lacks, by index in the whole part


def _find_mismatches(part: Part, row_indices: np.ndarray, tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the decoded text of each row in `row_indices`, unless its end has the row's checksum."""
    rows = part.rows[row_indices]
    ends = np.cumsum(part.rows["token_count"])[row_indices]
    prefix_lengths = np.where(rows["is_continuation"], 0, len(tokenizer.document_prefix_ids))
    starts = ends - rows["token_count"] + prefix_lengths
    mismatches = {}
    for row_index, row, start, end in zip(row_indices.tolist(), rows, starts, ends - rows["has_eos"], strict=True):
        decoded = tokenizer.decode(part.tokens[start:end].tolist())
        if compute_checksum(f" {decoded}".encode()[-row["scored_bytes"] :]) != row["checksum"]:
            mismatches[row_index] = decoded
    return mismatches


def _find_lossy_reason(mismatches: dict[int, str], texts: Sequence[str]) -> str | None:
    """Returns why a decoded text in `mismatches` does not end with its text in `texts`, or None if all do.

    One leading space is exempt, because a SentencePiece decoder removes it from the start of its output.
    """
    for row_index, decoded in mismatches.items():
        expected = texts[row_index].removeprefix(" ")
        if not decoded.endswith(expected):
            pairs = itertools.zip_longest(reversed(expected), reversed(decoded))
            character = next(character for character, decoded_character in pairs if character != decoded_character)
            return f"the tokenizer is lossy: its tokens do not decode to the text at {character!r}"
    return None


def _divide_part(
    domain: DomainSummary, splitter: Splitter, tokenizer: Tokenizer, indexed_part: tuple[int, StoredPart]
) -> dict[Split, _SplitRows]:
    """Reads a part of `domain`, and returns its rows in each split that has any."""
    part_index, stored_part = indexed_part
    part = Part.from_file(stored_part.path, get_token_dtype(tokenizer))
    split_indices = splitter.assign_rows(domain, part.rows)
    rows_by_split = {}
    for split in splitter.get_splits(domain):
        is_selected = split_indices == SPLITS.index(split)
        if not is_selected.any():
            continue
        checked_indices = np.flatnonzero(is_selected & (part.rows["scored_bytes"] > 0))
        if split == "train":
            checked_indices = checked_indices[: _CHECKED_TRAIN_ROWS if part_index == 0 else 0]
        # A chat's scored text is defined by its tokens.
        mismatches = _find_mismatches(part, checked_indices, tokenizer) if part.loss_mask is None else {}
        selected_part = part.select_rows(is_selected)
        rows_by_split[split] = _SplitRows(selected_part, selected_part.count_targets(tokenizer.vocab_size), mismatches)
    return rows_by_split


def write_shards(
    directory: Path,
    domain: DomainSummary,
    parts: Sequence[StoredPart],
    splitter: Splitter,
    tokenizer: Tokenizer,
    on_part_written: Callable[[], None],
) -> list[StoredShard]:
    """Appends the shards of `domain`, whose tokens are in `parts`, to the files in `directory`.

    Raises:
        InputError: If a split has no token to predict.
    """
    with contextlib.ExitStack() as stack:
        writers = {
            split: stack.enter_context(ShardWriter(directory, split, tokenizer))
            for split in splitter.get_splits(domain)
        }
        divide_part = functools.partial(_divide_part, domain, splitter, tokenizer)
        divided_parts = map_in_threads(divide_part, list(enumerate(parts)), get_thread_count())
        for stored_part, rows_by_split in zip(
            parts, stack.enter_context(contextlib.closing(divided_parts)), strict=True
        ):
            for split, rows in rows_by_split.items():
                writer = writers[split]
                writer.write_part(rows.part, rows.target_counts)
                if rows.mismatches and writer.lossy_reason is None:
                    writer.lossy_reason = _find_lossy_reason(rows.mismatches, stored_part.read_texts())
            on_part_written()
        shards = []
        for split, writer in writers.items():
            shard = writer.finalize_shard(has_questions=domain.files.kind == "questions")
            if shard is None:
                raise InputError(
                    f"{domain.files.label} has no tokens left for its {split} split after held-out text is removed"
                )
            shards.append(shard)
        return shards
