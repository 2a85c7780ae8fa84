"""Resolves task names. The index of the harness's own task files is built only if it is needed, and is cached."""

import difflib
import fnmatch
from collections.abc import Sequence
from pathlib import Path

import lm_eval
import msgspec
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from moe.errors import InputError
from moe.evaluation.harness.selection import Tasks
from moe.storage.atomic import write_bytes_atomically
from moe.storage.hashing import hash_json
from moe.storage.paths import expand_user_path, get_cache_directory

type _StoredEntry = tuple[str, str | None, set[str]]  # the name of the `Kind`, the file, and the tags


def _read_built_in_index() -> dict[str, Entry]:
    """Returns the index of the harness's own tasks. Building it parses over 10,000 YAML files."""
    directory = Path(lm_eval.__file__).parent / "tasks"
    # Adding or removing a task file, as in an editable installation, changes the time of its directory.
    modification_time = max(path.stat().st_mtime_ns for path in directory.iterdir() if path.name != "__pycache__")
    key = hash_json([lm_eval.__version__, str(directory), modification_time])
    path = get_cache_directory("tasks") / f"{key}.json"
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict[str, _StoredEntry])
    except (FileNotFoundError, msgspec.DecodeError):
        stored = {
            name: (entry.kind.name, str(entry.yaml_path) if entry.yaml_path else None, entry.tags)
            for name, entry in TaskManager().task_index.items()
        }
        write_bytes_atomically(path, msgspec.json.encode(stored))
    return {
        name: Entry(name, Kind[kind], Path(file) if file else None, tags=tags)
        for name, (kind, file, tags) in stored.items()
    }


def _check_skipped_files(directory: Path, missing_names: Sequence[str]) -> None:
    """Reports an invalid file that mentions one of `missing_names`. The harness skips such a file silently."""
    for path in sorted(directory.rglob("*.yaml")):
        if any(name == path.stem or name.encode() in path.read_bytes() for name in missing_names):
            try:
                load_yaml(path, resolve_func=False)
            except Exception as error:
                raise InputError(f"{path} is not a valid task file: {' '.join(str(error).split())}") from None


def _is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and expand_user_path(name).is_file()


def _may_include_other_tasks(name: str, index: dict[str, Entry]) -> bool:
    if _is_task_file(name):
        return b"group" in expand_user_path(name).read_bytes()
    return name not in index or index[name].kind is Kind.GROUP


def resolve_task_names(tasks: Tasks) -> tuple[TaskManager, list[str]]:
    """Returns a manager that can load `tasks`, and their names with the patterns expanded.

    Raises:
        InputError: If `include_path` is not a directory, a name matches no task, or its file is not valid YAML.
    """
    directory = None if tasks.include_path is None else expand_user_path(tasks.include_path)
    if directory and not directory.is_dir():
        raise InputError(f"include_path must be a directory of task files; got {directory}")
    manager = TaskManager(include_path=directory, include_defaults=False)
    index = manager.task_index
    if directory:
        _check_skipped_files(directory, [name for name in tasks.names if name not in index])
    if any(_may_include_other_tasks(name, index) for name in tasks.names):
        index.update(_read_built_in_index() | index)
    names = []
    for name in tasks.names:
        matches = [name] if name in index or _is_task_file(name) else sorted(fnmatch.filter(index, name))
        if not matches:
            nearest_names = difflib.get_close_matches(name, index, n=3)
            advice = f"did you mean {', '.join(nearest_names)}?" if nearest_names else "`lm_eval ls tasks` lists them"
            raise InputError(f"unknown task {name!r} (include_path={directory}); {advice}")
        names.extend(matches)
    return manager, list(dict.fromkeys(names))
