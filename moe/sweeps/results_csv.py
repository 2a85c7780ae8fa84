"""Flattens result rows and their settings into the lines of `results.csv`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from moe.report.spreadsheet import to_csv
from moe.sweeps.expansion import LEARNING_RATE_KEY
from moe.sweeps.results import Row
from moe.sweeps.scoreboard import format_setting


class ResultLine(NamedTuple):
    """A result `row`, the `settings` of its arm by full config key, and the `labels` that precede them."""

    row: Row
    settings: Mapping[str, object]
    labels: Mapping[str, object]


def _flatten_metrics(row: Row) -> dict[str, object]:
    """Returns the scalars of `row`, with a domain's metrics as `KEY/DOMAIN` if there are several domains."""
    metrics: dict[str, object] = {key: value for key, value in row.items() if isinstance(value, int | float | str)}
    domains = row.get("domains", {})
    if len(domains) > 1:
        metrics |= {f"{key}/{name}": value for name, scores in domains.items() for key, value in scores.items()}
    return metrics


def _get_run_settings(row: Row, arm_settings: Mapping[str, object]) -> dict[str, object]:
    """Returns `arm_settings` with the seed and the learning rate that `row` ran with, and without local paths."""
    settings = {
        key: format_setting(key, value) if isinstance(value, str) else value
        for key, value in arm_settings.items()
        if not key.startswith("sweep.")
    }
    settings["train.seed"] = row["seed"]
    if "learning_rate" in row:
        settings[LEARNING_RATE_KEY] = row["learning_rate"]
    return settings


def _list_keys(records: Iterable[Mapping[str, object]]) -> list[str]:
    return [key for record in records for key in record]


def format_results_csv(lines: Sequence[ResultLine]) -> str:
    """Returns CSV with the labels, the arm, the seed, the metrics and the settings of each of `lines`."""
    labels = [line.labels for line in lines]
    metrics = [_flatten_metrics(line.row) for line in lines]
    settings = [_get_run_settings(line.row, line.settings) for line in lines]
    columns = [*_list_keys(labels), "arm", "seed", "train_flops", *_list_keys(metrics), *_list_keys(settings)]
    records = [{**metrics[index], **settings[index], **labels[index]} for index in range(len(lines))]
    return to_csv(list(dict.fromkeys(columns)), records)
