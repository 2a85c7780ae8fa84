"""`moe eval --tasks`, which scores a model on tasks of lm-evaluation-harness."""

import argparse
import json
from pathlib import Path

import msgspec

from moe.cli import model_options
from moe.errors import InputError
from moe.evaluation.harness.api import open_tasks, run_tasks
from moe.evaluation.harness.results import TaskResults, list_task_scores
from moe.evaluation.harness.selection import Tasks
from moe.report.progress import show_progress
from moe.report.tables import Document, Table, print_document
from moe.storage.atomic import write_text_atomically
from moe.storage.paths import expand_user_path


def _resolve_samples_path(name: str) -> Path:
    path = expand_user_path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--log-samples must be a file in an existing directory; got {name!r}")
    return path


def _write_samples(path: Path, samples_by_task: dict[str, list[dict[str, object]]]) -> None:
    records = [{"task": task, **sample} for task, samples in samples_by_task.items() for sample in samples]
    write_text_atomically(path, "".join(json.dumps(record) + "\n" for record in records))


def _format_number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.4f}" if abs(value) < 1e9 else f"{value:.4e}"


def _print_results(model_name: str, results: TaskResults) -> None:
    header = ["task", "version", "filter", "shots", "documents", "metric", "value", "stderr"]
    rows = []
    for score in list_task_scores(results):
        version = results["versions"].get(score.task)
        cells = [
            score.task,
            None if version == "Yaml" else version,  # the harness's value for a task that declares none
            score.filter_name,
            results["n-shot"].get(score.task),
            results["results"][score.task].get("sample_len"),
            score.metric,
            _format_number(score.value),
            _format_number(score.standard_error),
        ]
        rows.append(["–" if cell is None else str(cell) for cell in cells])
    print_document(Document(model_name, results["notes"], [Table("Tasks", header, rows)]))


def evaluate_on_tasks(options: argparse.Namespace, tasks: Tasks) -> None:
    """Prints the scores of `options.model` on `tasks`, which are validated before the weights are read."""
    samples_path = None if options.log_samples is None else _resolve_samples_path(options.log_samples)
    with show_progress(quiet=False) as on_progress:
        on_progress("loading the tasks", None)
        loaded_tasks = open_tasks(tasks)
        on_progress("loading the model", None)
        source = model_options.find_source(options)
        loaded_tasks.check_tokenizer(source.tokenizer)
        with model_options.open_model(options, source) as model:
            results = run_tasks(model, loaded_tasks, on_progress, log_samples=samples_path is not None)
    samples = results.pop("samples", {})
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(results), indent=0).decode())  # NaN and infinity become null
    else:
        _print_results(options.model, results)
    if samples_path:
        _write_samples(samples_path, samples)
