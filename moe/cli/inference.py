"""The commands that use a saved model without modifying it: `moe export` and `moe generate`."""

import argparse
import sys
import warnings
from collections.abc import Iterator

from moe.cli import model_options
from moe.errors import InputError
from moe.inference.context_limit import ContextLengthWarning
from moe.storage.atomic import check_empty_directory
from moe.storage.paths import expand_user_path


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    # With nargs="?", Python 3.12.6 and older would miss a prompt that follows an option.
    parser.add_argument("prompt", metavar="PROMPT").required = False
    parser.add_argument("--file", metavar="FILE", help="read the prompt from this file")
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help="of --file; default: %(default)s")
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template to the prompt")
    parser.add_argument("--max-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling; needs --temperature")
    parser.add_argument("--seed", type=int, default=0, help="the sampling seed")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="a stop sequence; repeatable")
    parser.add_argument("--question", action=argparse.BooleanOptionalAction, help="format the prompt as a question")


def add_commands(add_subcommand: model_options.SubcommandFactory) -> None:
    """Registers the subcommands `export` and `generate` with `add_subcommand`."""
    parser = add_subcommand("export", _export_model, "Write a model as a directory that transformers loads.")
    parser.add_argument("model", metavar="MODEL", help=model_options.MODEL_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--dtype", type=str.lower, choices=("float32", "bfloat16"), help="default: the compute dtype")
    model_options.add_custom_argument(parser)

    parser = add_subcommand("generate", _generate_text, "Continue a prompt with a saved model.")
    parser.add_argument("model", metavar="MODEL", help=model_options.MODEL_HELP)
    _add_generate_arguments(parser)
    model_options.add_weight_format_arguments(parser)
    model_options.add_custom_argument(parser)


def _export_model(options: argparse.Namespace) -> int:
    output_directory = expand_user_path(options.out)
    check_empty_directory(output_directory)
    from moe.checkpointing.huggingface.exporter import export

    with model_options.open_model(options) as model:
        export(model, output_directory)
    print(f"Exported to {output_directory}")
    return 0


def _print_stream(text_deltas: Iterator[str]) -> None:
    """Prints `text_deltas` as one text, and reports on stderr if it stopped at the context length."""
    try:
        with warnings.catch_warnings(action="error", category=ContextLengthWarning):
            for text_delta in text_deltas:
                print(text_delta, end="", flush=True)
    except ContextLengthWarning as warning:
        print(flush=True)
        print(f"moe: {warning}", file=sys.stderr)
    else:
        print()


def _generate_text(options: argparse.Namespace) -> int:
    if (options.prompt is None) == (options.file is None):
        received = "neither" if options.prompt is None else "both"
        raise InputError(f"pass either a PROMPT or --file; got {received} (see moe generate --help)")
    from moe.data.readers import read_prompt

    prompt = options.prompt if options.file is None else read_prompt(options.file, options.encoding)
    from moe.inference.generation import stream
    from moe.inference.sampling import SamplingConfig

    SamplingConfig(options.max_tokens, options.temperature, options.top_p, options.seed)  # fails before the model loads
    arguments = model_options.get_specified_options(options, "temperature", "top_p", "seed", "stop", "chat", "question")
    with model_options.open_model(options) as model:
        _print_stream(stream(model, prompt, options.max_tokens, **arguments))
    return 0
