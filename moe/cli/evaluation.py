"""The `moe eval` command."""

import argparse
import math
from typing import cast

import msgspec

from moe.cli import model_options, task_options
from moe.errors import InputError
from moe.evaluation.scores import EvaluationResult


def add_command(add_subcommand: model_options.SubcommandFactory) -> None:
    """Registers the subcommand `eval` with `add_subcommand`."""
    parser = add_subcommand("eval", _evaluate_model, "Evaluate a saved model on held-out files or on benchmark tasks.")
    parser.add_argument("model", metavar="MODEL", help=model_options.MODEL_HELP)
    parser.add_argument("files", nargs="*", metavar="FILE", help="none for a model of the built-in task")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    model_options.add_field_arguments(parser)
    model_options.add_weight_format_arguments(parser)
    model_options.add_custom_argument(parser)
    task_options.add_task_arguments(parser).add_argument(
        "--log-samples", metavar="FILE", help="write each document's prompts, outputs and scores as JSON Lines"
    )


def _evaluate_model(options: argparse.Namespace) -> int:
    tasks = task_options.parse_tasks(options)
    if not tasks.names:
        tasks.check_no_options()
        if options.log_samples is not None:
            raise InputError("--log-samples has no effect without tasks; add --tasks")
        return _evaluate_on_files(options)
    if options.files:
        raise InputError(f"pass either FILE or --tasks A,B (with commas); got both {options.files[0]} and --tasks")
    for name in model_options.get_specified_options(options, *model_options.DATA_OPTION_HELP):
        raise InputError(f"{model_options.to_flag(name)} has no effect with --tasks, which read their own data")
    from moe.cli.task_evaluation import evaluate_on_tasks

    evaluate_on_tasks(options, tasks)
    return 0


def _evaluate_on_files(options: argparse.Namespace) -> int:
    from moe.data.sources import resolve_data_sources

    sources = resolve_data_sources(options.files, "test")
    from moe.evaluation.api import evaluate
    from moe.report.progress import StatusLine

    with model_options.open_model(options) as model, StatusLine() as status_line:
        total_bytes = sum(path.stat().st_size for source in sources for path in source.files)
        status_line.update(f"scoring all {total_bytes:,} bytes" if sources else "scoring")
        scores = evaluate(model, sources, model_options.override_data_fields(options, model.data))
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(scores), indent=0).decode())  # NaN and infinity become null
    else:
        _print_scores(options.model, scores)
    for name, domain_scores in scores["domains"].items():
        loss = domain_scores["loss"]
        if not math.isfinite(loss):
            raise InputError(f"{options.model} has loss={loss} on {name}: its weights or activations are not finite")
    return 0


def _print_scores(model_name: str, scores: EvaluationResult) -> None:
    from moe.report.metrics import DOMAIN_METRICS, METRICS, select_distinct_metrics
    from moe.report.tables import Document, Table, print_document

    domains = cast(dict[str, dict[str, float]], scores["domains"])
    keys = select_distinct_metrics([*DOMAIN_METRICS, "tokens"], list(domains.values()))
    header = ["domain", *(METRICS[key].label for key in keys)]
    rows = []
    for name, values in domains.items():
        cells = [METRICS[key].format_value(values[key]) if key in values else "–" for key in keys]
        rows.append([name, *cells])
    notes = [
        f"{name} has no bits per byte, because {values['no_bits_per_byte']}."
        for name, values in scores["domains"].items()
        if "no_bits_per_byte" in values
    ]
    print_document(Document(model_name, notes, [Table("Scores", header, rows)]))
