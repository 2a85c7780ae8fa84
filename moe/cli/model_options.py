"""The command-line options that several commands share, and the functions that load the MODEL argument."""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from moe.config.schema import DataConfig

if TYPE_CHECKING:
    from moe.checkpointing.loading import ModelSource
    from moe.model.transformer import Transformer

type SubcommandFactory = Callable[..., argparse.ArgumentParser]  # (name, handler, summary, epilog=None)

MODEL_HELP = "a checkpoint directory, or a Hugging Face directory or Hub id"
DATA_HELP = "one domain for each [NAME=]PATH: a file, a directory, a quoted glob, or - for standard input"
PAIRS_HELP = 'paraphrases: a table with the fields "a" and "b", or "generated"'
DATA_OPTION_HELP = {
    "text_field": "the field of plain text or of a chat; A,B joins several with newlines",
    "question_field": "the field of a question; A,B joins several",
    "answer_field": "the field of an answer; A,B joins several",
    "encoding": "the encoding of files that are not UTF-8, such as cp1252",
    "quoting": "csv, or none if the quotes in a CSV or TSV file are text",
}
_UNIT_EXPONENTS = {"k": 1, "m": 2, "g": 3}


def to_flag(name: str) -> str:
    """Returns the command-line flag for the option `name`: `text_field` gives `--text-field`."""
    return f"--{name.replace('_', '-')}"


def get_specified_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the attributes of `options` that are listed in `names`, omitting those that are absent or None."""
    return {name: getattr(options, name) for name in names if getattr(options, name, None) is not None}


def _parse_byte_size(text: str) -> float:
    match = re.fullmatch(r"(?P<number>\d*\.?\d+) ?(?P<unit>[kmg])(?P<binary>i?)b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 600MB or 2GiB; got {text!r}")
    base = 1024 if match["binary"] else 1000
    return float(match["number"]) * base ** _UNIT_EXPONENTS[match["unit"]]


def add_list_argument(parser: argparse.ArgumentParser, flag: str, metavar: str, help_text: str) -> None:
    """Adds `flag` to `parser` as a repeatable option that takes one or more values."""
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=help_text)


def add_weight_format_arguments(parser: argparse.ArgumentParser, *, needs_gradients: bool = False) -> None:
    """Adds `--dtype` and `--pool` to `parser`. If `needs_gradients`, `--dtype=int8` and `--pool` are omitted."""
    dtypes = ("float32", "bfloat16") if needs_gradients else ("float32", "bfloat16", "int8")
    parser.add_argument("--dtype", type=str.lower, choices=dtypes, help="default: as stored")
    if not needs_gradients:
        help_text = "offload the experts, with an in-memory cache of this size, such as 0.6GB"
        parser.add_argument("--pool", type=_parse_byte_size, metavar="SIZE", help=help_text)


def add_custom_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--custom`, the Python file that defines a model's router or balancer class, to `parser`."""
    parser.add_argument(
        "--custom", metavar="FILE", help="run this Python file for the model's router or balancer class"
    )


def add_field_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--text-field`, `--question-field`, `--answer-field`, `--encoding` and `--quoting` to `parser`."""
    for name, help_text in DATA_OPTION_HELP.items():
        parser.add_argument(to_flag(name), metavar="NAME", help=help_text)


def override_data_fields(options: argparse.Namespace, config: DataConfig) -> DataConfig:
    """Returns `config` with the field names, the encoding and the quoting that the command line specifies."""
    return dataclasses.replace(config.reset_file_settings(), **get_specified_options(options, *DATA_OPTION_HELP))


def find_source(options: argparse.Namespace) -> "ModelSource":
    """Returns the config and tokenizer of `options.model`, without reading its weights."""
    from moe.checkpointing.loading import find_model_source
    from moe.config.user_files import load_plugin_classes

    return find_model_source(options.model, load_plugin_classes(options.custom) if options.custom else ())


@contextlib.contextmanager
def open_model(options: argparse.Namespace, source: "ModelSource | None" = None) -> Iterator["Transformer"]:
    """Yields `options.model`, sharded over all devices. With `--pool`, uses one device and prints cache statistics."""
    from moe.checkpointing.loading import load_weights_on_devices

    model, pool = load_weights_on_devices(source or find_source(options), options.dtype, options.pool)
    yield model
    if pool:
        print(f"pool: {pool.stats}", file=sys.stderr)
