"""Selects the data files of a directory or a glob, and records why each other file is skipped."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from moe.data.formats import is_text_file, read_head, remove_compression_suffix
from moe.errors import InputError
from moe.storage.hashing import hash_file
from moe.storage.workdir_files import is_workdir

type SourceSplit = Literal["train", "test"]

_CONTROL_BYTE = re.compile(rb"[\x00-\x06\x0e-\x19]")
_UNICODE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_INDENTED_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{[ \t]*\r?\n")
_METADATA_NAME = re.compile(r"dataset_(infos?|dict)\.json")  # which may be on one line
_DOCUMENTATION_NAME = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?", re.IGNORECASE)
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|devtest|dev|validation|valid|val|evaluation|eval|h[eo]ld[-_]?out)"
    r"(?:ing)?(?:set|data)?(?![a-z])"
)
_CORPUS_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens")
_MIN_DATASET_SIZE_RATIO = 10  # of a dataset's tables to its scripts


def _is_binary(path: Path) -> bool:
    head = read_head(path)
    return bool(_CONTROL_BYTE.search(head)) and not head.startswith(_UNICODE_BOMS)


def _is_json_metadata(path: Path) -> bool:
    """Returns whether `path` is a `.json` file that holds one object, such as a configuration, and no rows."""
    if path.suffix.lower() != ".json":
        return False
    return bool(_METADATA_NAME.fullmatch(path.name) or _INDENTED_JSON_OBJECT.match(read_head(path)))


def _is_documentation(path: Path) -> bool:
    return bool(_DOCUMENTATION_NAME.fullmatch(path.name))


def _has_corpus_suffix(path: Path) -> bool:
    return remove_compression_suffix(path).suffix in _CORPUS_SUFFIXES


def _is_link_to_ancestor(path: Path) -> bool:
    return path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


def _get_total_bytes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


class FileSelection:
    """The data files among `matches` and in the directories among them, in the byte order of their paths.

    Args:
        argument: The directory or glob, for error messages.
        matches: Each matched file or directory, and whether it is hidden.
        split: The split to select if the file names distinguish training data from held-out data.

    Attributes:
        files: Only text files, or only tables.
        skipped_files: The other files, by the reason. A hidden directory or a workdir counts as one.
    """

    def __init__(self, argument: str, matches: Iterable[tuple[Path, bool]], split: SourceSplit) -> None:
        self._argument = argument
        self._visited_directories: set[Path] = set()  # with links resolved
        self._visited_paths: set[Path] = set()
        self.skipped_files: dict[str, list[Path]] = {}
        self.files = sorted(self._walk_matches(matches), key=lambda path: tuple(map(os.fsencode, path.parts)))
        self._skip_files("empty", lambda path: path.stat().st_size == 0)
        self._skip_files("binary", lambda path: is_text_file(path) and _is_binary(path))
        self._skip_files("metadata", _is_json_metadata)
        self._select_text_or_tables()
        self._select_split(split)
        self._skip_duplicates()

    def _walk_matches(self, matches: Iterable[tuple[Path, bool]]) -> Iterator[Path]:
        for path, is_hidden in sorted(matches, key=lambda match: (match[0].is_symlink(), os.fsencode(match[0]))):
            if path in self._visited_paths:  # `**` matches a directory and also its contents
                continue
            self._visited_paths.add(path)
            if is_hidden:
                self.skipped_files.setdefault("hidden", []).append(path)
            elif path.is_file():
                yield path
            elif not path.is_dir():
                self.skipped_files.setdefault("unreadable", []).append(path)  # a broken link, a socket or a FIFO
            elif is_workdir(path):  # a run inside its data directory must not change its own data
                self.skipped_files.setdefault("workdir", []).append(path)
            elif path.resolve() not in self._visited_directories and not _is_link_to_ancestor(path):
                self._visited_directories.add(path.resolve())
                yield from self._walk_matches((child, child.name.startswith(".")) for child in path.iterdir())

    def _skip_files(self, reason: str, is_skipped: Callable[[Path], bool]) -> None:
        remaining_files = []
        for path in self.files:
            if is_skipped(path):
                self.skipped_files.setdefault(reason, []).append(path)
            else:
                remaining_files.append(path)
        self.files = remaining_files

    def _select_text_or_tables(self) -> None:
        """Keeps the tables of a dataset, or the text files of a source tree. Raises `InputError` if it is unclear."""
        tables = {path for path in self.files if not is_text_file(path)}
        texts = [path for path in self.files if path not in tables and not _is_documentation(path)]
        if not tables:
            if not texts and "binary" in self.skipped_files:  # a dataset in an unsupported format
                self._skip_files("metadata", _is_documentation)
            return
        table_bytes = _get_total_bytes(tables)
        text_bytes = _get_total_bytes(texts)
        if len(texts) <= len(tables) + 1 and table_bytes >= _MIN_DATASET_SIZE_RATIO * text_bytes:
            self._skip_files("non-table", lambda path: path not in tables)
        elif len(texts) >= len(tables) and table_bytes <= text_bytes:
            self._skip_files("table", tables.__contains__)
        else:
            raise InputError(
                f"{self._argument} has both tables, such as {min(tables)}, and text files, such as {texts[0]}; "
                f"select one type with a glob, such as '**/*{min(tables).suffix}' or '**/*{texts[0].suffix}'"
            )

    def _select_split(self, split: SourceSplit) -> None:
        """Keeps the files of `split` if some are named as training data and others as held-out data."""
        data_files = [path for path in self.files if not _is_documentation(path)]
        if not data_files:
            return
        root = os.path.commonpath([os.path.abspath(path) for path in data_files])
        words = {}
        for path in data_files:
            path_words = _SPLIT_WORD.findall(os.path.abspath(path).removeprefix(root).lower())
            if path_words:
                words[path] = path_words[-1]
        if is_text_file(data_files[0]):  # train.py and test_model.py are not splits
            if len(words) < len(data_files) or "train" not in words.values():  # unlike train.en and test.en
                words = {path: word for path, word in words.items() if _has_corpus_suffix(path)}
            if 2 * len(words) <= len(data_files):
                return
            self._skip_files("metadata", _is_documentation)
        all_words = set(words.values())
        if split == "train":
            if "train" in all_words or len(words) < len(data_files):
                self._skip_files("held-out", lambda path: words.get(path, "train") != "train")
        elif all_words - {"train"}:
            test_words = {"test"} if "test" in all_words else all_words - {"train"}
            self._skip_files("non-test", lambda path: words.get(path) not in test_words)

    def _skip_duplicates(self) -> None:
        """Keeps the first of identical text files, of which one could be trained on and another held out."""
        sizes = {path: path.stat().st_size for path in self.files if is_text_file(path)}
        size_counts = Counter(sizes.values())
        digests = {path: hash_file(path) for path, size in sizes.items() if size_counts[size] > 1}
        first_paths = {digest: path for path, digest in reversed(digests.items())}
        self._skip_files("duplicate", lambda path: path in digests and first_paths[digests[path]] != path)
