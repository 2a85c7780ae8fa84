"""Reads the scores from the results dict of lm-evaluation-harness."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

type TaskResults = dict[str, Any]  # as `lm_eval.evaluate` returns it

DEFAULT_FILTER = "none"


class TaskScore(NamedTuple):
    """One metric of a task or a group, after one of its filters."""

    task: str
    metric: str
    filter_name: str
    value: float
    standard_error: float | None


def format_metric_key(task: str, metric: str, filter_name: str) -> str:
    """Returns the key of a task's metric in a sweep's rows: `TASK/METRIC`, or `TASK/METRIC,FILTER`."""
    return f"{task}/{metric}" if filter_name == DEFAULT_FILTER else f"{task}/{metric},{filter_name}"


def _get_number(values: Mapping[str, object], key: str) -> float | None:
    value = values.get(key)
    return float(value) if isinstance(value, numbers.Real) else None  # a missing standard error is "N/A"


def list_task_scores(results: TaskResults) -> list[TaskScore]:
    """Returns the numeric scores in `results`."""
    scores = []
    for task, values in results["results"].items():
        for key in values:
            metric, separator, filter_name = key.partition(",")
            value = _get_number(values, key)
            if separator and value is not None and not metric.endswith("_stderr"):
                standard_error = _get_number(values, f"{metric}_stderr,{filter_name}")
                scores.append(TaskScore(task, metric, filter_name, value, standard_error))
    return scores
