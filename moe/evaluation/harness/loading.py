"""Loads and validates tasks and their datasets. It needs no model, and does not import JAX."""

import contextlib
import functools
import inspect
import json
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import lm_eval.api.task
import numpy as np
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks.manager import TaskDict

from moe.errors import InputError
from moe.evaluation.harness.generation_options import parse_generation_kwargs
from moe.evaluation.harness.results import DEFAULT_FILTER, format_metric_key
from moe.evaluation.harness.selection import Tasks
from moe.evaluation.harness.task_index import resolve_task_names
from moe.storage.hashing import hash_json
from moe.tokenization.tokenizer import Tokenizer

_MAX_ERROR_LENGTH = 500


@contextlib.contextmanager
def isolate_harness() -> Iterator[None]:
    """Seeds the global generators as `lm_eval` does and restores them, and keeps the harness off standard output."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            mock.patch.object(lm_eval.api.task, "tqdm", functools.partial(lm_eval.api.task.tqdm, disable=True)),
            mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),  # a process pool would fork JAX or rerun `__main__`
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _translate_task_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot run the task {name}: {error}") from None
    except Exception as error:  # a task file has templates and functions, which can raise any exception
        reason = " ".join(str(error.__cause__ or error).split())[:_MAX_ERROR_LENGTH]
        raise InputError(f"cannot load the task {name} or its dataset: {type(error).__name__}: {reason}") from None


def _serialize_object(value: object) -> str:
    """Returns a text for a value that JSON lacks, without the memory address that a function's `repr` has."""
    if not callable(value):
        return str(value)
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):
        return type(value).__name__


def _hash_object(value: object) -> str:
    return hash_json(json.dumps(value, default=_serialize_object))


def _list_metrics(task: Task) -> list[tuple[str, str]]:
    """Returns the name and the filter of each metric that `task` declares."""
    filter_names = [entry["name"] for entry in task.config.filter_list or [{"name": DEFAULT_FILTER}]]
    return [(metric, filter_name) for metric in task.aggregation() for filter_name in filter_names]


@dataclass(frozen=True)
class LoadedTasks:
    """Validated tasks with their datasets, which can evaluate any number of models."""

    selection: Tasks
    task_dict: TaskDict
    fingerprint: str  # of the options, the task definitions, the documents and the prompts

    @property
    def metric_keys(self) -> list[str]:
        """The row keys of the metrics that the tasks and the groups declare."""
        metrics = {name: _list_metrics(task) for name, task in self.task_dict["tasks"].items()}
        for name, group in self.task_dict["groups"].items():
            aggregated_names = {entry.metric for entry in group.aggregate_metric_list or ()}
            member_metrics = [metric for task in group.get_all_tasks() for metric in _list_metrics(task)]
            metrics[name] = [metric for metric in dict.fromkeys(member_metrics) if metric[0] in aggregated_names]
        return [format_metric_key(name, *metric) for name in metrics for metric in metrics[name]]

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raises `InputError` if `tokenizer` lacks a required chat template, or cannot encode a task's first prompt."""
        if self.selection.apply_chat_template and not tokenizer.chat_template:
            raise InputError("apply_chat_template requires a chat template, and this model has none")
        for name, task in self.task_dict["tasks"].items():
            with _translate_task_errors(name):
                tokenizer.encode("".join(text for text in task.instances[0].args if isinstance(text, str)))


def _prepare_task(task: Task, selection: Tasks) -> str:
    """Applies `selection` to `task`, validates it by building its requests, and returns its fingerprint."""
    if getattr(task, "UNSAFE_CODE", False) and not selection.confirm_run_unsafe_code:
        raise InputError("it executes generated code; allow that with --confirm-run-unsafe-code")
    if getattr(task, "MULTIMODAL", False):
        raise InputError("it has images or audio")
    if task.get_config("num_fewshot") != 0:
        fewshot_count = task.get_config("num_fewshot") if selection.num_fewshot is None else selection.num_fewshot
        task.set_config("num_fewshot", fewshot_count or 0)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    task.build_all_requests(limit=selection.limit)
    for request in task.instances:
        if request.request_type == "generate_until":
            parse_generation_kwargs(request.args[1])
    config: dict[str, Any] = task.dump_config()
    for key in ("metadata", "dataset_path", "dataset_kwargs"):  # they have local paths; the documents replace them
        config.pop(key, None)
    requests = [(request.doc, request.args) for request in task.instances]
    return hash_json([_hash_object(item) for item in (config, *requests)])


def load_tasks(selection: Tasks) -> LoadedTasks:
    """Loads the tasks of `selection`, and downloads their datasets if they are not cached.

    Raises:
        InputError: If a task is unknown, invalid or not allowed, or its dataset cannot be read.
    """
    if not selection.names:
        raise InputError("tasks must name at least one task")
    with isolate_harness():
        manager, names = resolve_task_names(selection)
        task_dict = TaskDict(tasks={}, groups={})
        for name in names:
            with _translate_task_errors(name):
                loaded = manager.load([name])
            task_dict["tasks"].update(loaded["tasks"])
            task_dict["groups"].update(loaded["groups"])
        fingerprints = {}
        for name, task in task_dict["tasks"].items():
            with _translate_task_errors(name):
                fingerprints[name] = _prepare_task(task, selection)
    for name, group in task_dict["groups"].items():
        aggregations = [vars(entry) for entry in group.aggregate_metric_list or ()]
        fingerprints[name] = _hash_object([group.child_names, aggregations])
    description = [sorted(fingerprints.items()), selection.apply_chat_template]
    return LoadedTasks(selection, task_dict, hash_json(description))
