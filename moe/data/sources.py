"""Resolves `[NAME=]PATH` arguments to domains. PATH is a file, a directory, a glob or a pipe."""

import dataclasses
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moe.data.directories import FileSelection, SourceSplit
from moe.data.formats import has_format_suffix, is_text_file, remove_compression_suffix
from moe.data.pipes import STANDARD_INPUT, is_pipe, spool_pipe
from moe.data.progress import log_note
from moe.errors import InputError
from moe.storage.paths import expand_user_path

_WILDCARD = re.compile(r"[*?\[]")
_NAMED_PATH = re.compile(r"([^=/]+)=(.+)", re.DOTALL)


@dataclass(frozen=True)
class DataSource:
    """The files of one domain.

    Attributes:
        name: The name of the domain in results.
        files: Regular files in a fixed order. They are all text files or all tables.
        argument: The `[NAME=]PATH` argument without the parent directories of PATH.
        skipped_files: The files of a directory or a glob that are not read, by the reason.
    """

    name: str
    files: tuple[Path, ...]
    argument: str = ""
    skipped_files: Mapping[str, Sequence[Path]] = field(default_factory=dict, compare=False)

    @property
    def is_text(self) -> bool:
        """Whether each file is one document, as opposed to a table of rows."""
        return is_text_file(self.files[0])

    def describe_skipped_files(self) -> str:
        """Returns the number of skipped files for each reason, with the name of the first."""
        return ", ".join(
            f"{len(paths):,} {reason} ({paths[0].name}{', ...' if len(paths) > 1 else ''})"
            for reason, paths in self.skipped_files.items()
        )


type PathArgument = str | os.PathLike[str]
type Paths = PathArgument | DataSource | Sequence[PathArgument | DataSource] | Mapping[str, PathArgument]


def _split_glob(pattern: Path) -> tuple[Path, Path]:
    """Returns the longest leading directory of `pattern` that needs no expansion, and the remaining pattern."""
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
    return root, pattern.relative_to(root)


def _iter_glob_matches(pattern: Path) -> Iterator[tuple[Path, bool]]:
    """Yields each match of `pattern`, and whether a wildcard matched a hidden name in it."""
    if not _WILDCARD.search(str(pattern)):
        return
    root, relative_pattern = _split_glob(pattern)
    explicit_count = sum(part.startswith(".") for part in relative_pattern.parts)
    try:
        for path in root.glob(str(relative_pattern)):
            yield path, sum(part.startswith(".") for part in path.relative_to(root).parts) > explicit_count
    except ValueError as error:
        raise InputError(f"{pattern} is not a valid glob: {error}") from None


def _split_name(argument: PathArgument) -> tuple[str | None, PathArgument]:
    """Returns the NAME and the PATH of `argument`. It has no NAME if all of it matches existing files."""
    match = _NAMED_PATH.fullmatch(argument) if isinstance(argument, str) else None
    if match is None or os.path.lexists(argument) or any(_iter_glob_matches(Path(argument))):
        return None, argument
    return match[1], match[2]


def _get_stem(path: Path) -> str:
    return remove_compression_suffix(path).stem


def _resolve_pipe(name: str | None, path: Path) -> DataSource:
    """Copies the pipe `path`. A suffix of `name`, as in `web.csv.gz=-`, gives its format."""
    default_name = "stdin" if path.name == STANDARD_INPUT else path.name
    label = Path(name or ("pipe" if default_name.isdigit() else default_name))
    argument = STANDARD_INPUT if name is None else f"{name}={STANDARD_INPUT}"
    if has_format_suffix(label):
        return DataSource(_get_stem(label), (spool_pipe(path, label.name),), argument)
    copy_path = spool_pipe(path, default_name if has_format_suffix(path) else "pipe")
    if not copy_path.suffix and is_text_file(copy_path):
        log_note(f"{label}: reading the pipe as plain text; a name such as {label}.csv={path} selects another format")
    return DataSource(str(label), (copy_path,), argument)


def _resolve_source(name: str | None, argument: PathArgument, split: SourceSplit) -> DataSource:
    if not isinstance(argument, str | os.PathLike) or argument == "":
        raise InputError(f"a data path must be a file, a directory or a glob; got {argument!r}")
    path = expand_user_path(argument)
    if is_pipe(path):
        return _resolve_pipe(name, path)
    prefix = "" if name is None else f"{name}="
    if os.path.isfile(path):
        return DataSource(name or _get_stem(path), (path,), prefix + path.name)
    if os.path.isdir(path):
        root = path
        relative_pattern = Path()
        matches = [(path, False)]
    else:
        root, relative_pattern = _split_glob(path)
        matches = list(_iter_glob_matches(path))
    if not matches:
        if os.path.exists(path):
            raise InputError(f"{path} is not a file, a directory or a pipe")
        raise InputError(f"{path} matches no file" if _WILDCARD.search(str(path)) else f"{path} does not exist")
    selection = FileSelection(str(path), matches, split)
    root_name = Path(os.path.abspath(root)).name or "data"
    short_path = str(root_name / relative_pattern)
    source = DataSource(name or root_name, tuple(selection.files), prefix + short_path, selection.skipped_files)
    if not source.files:
        skipped_files = f"; skipped: {source.describe_skipped_files()}" if source.skipped_files else ""
        raise InputError(f"{path} has no text, JSON, CSV, TSV or Parquet file{skipped_files}")
    return source


def _get_qualified_name(source: DataSource, argument: PathArgument, index: int) -> str:
    """Returns the name of a `source` whose default name another one shares: its path from the parent directory."""
    path = expand_user_path(argument)
    if is_pipe(path):
        return f"{source.name}-{index + 1}"
    if not os.path.exists(path):
        return source.argument
    return f"{path.absolute().parent.name}/{path.name}"


def _check_distinct(sources: Sequence[DataSource]) -> None:
    for name, count in Counter(source.name for source in sources).items():
        if count > 1:
            raise InputError(f"{name} is listed more than once; pass each file once, under a unique NAME=PATH")
    paths = itertools.chain.from_iterable(source.files for source in sources)
    for path_name, count in Counter(map(os.path.abspath, paths)).items():
        if count > 1:
            raise InputError(f"{path_name} is in more than one domain; pass each file once")


def resolve_data_sources(paths: Paths, split: SourceSplit = "train") -> list[DataSource]:
    """Returns one domain for each of `paths`. Its own result is returned unchanged, so a pipe is read only once.

    Args:
        paths: One `[NAME=]PATH`, a sequence of them, or a mapping from NAME to PATH.
        split: The files to select where a directory or a glob has both `train` and `test` or `validation` files.

    Raises:
        InputError: If a path has no data file, or if a name or a file is repeated.
    """
    entries: list[tuple[str | None, PathArgument | DataSource]]
    if isinstance(paths, Mapping):
        entries = [(str(name), path) for name, path in paths.items()]
    else:
        items = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
        entries = [(None, item) if isinstance(item, DataSource) else _split_name(item) for item in items]
    sources = [path if isinstance(path, DataSource) else _resolve_source(name, path, split) for name, path in entries]
    name_counts = Counter(source.name for source in sources)
    for index, (name, path) in enumerate(entries):
        if name is None and not isinstance(path, DataSource) and name_counts[sources[index].name] > 1:
            sources[index] = dataclasses.replace(sources[index], name=_get_qualified_name(sources[index], path, index))
    _check_distinct(sources)
    return sources
