"""The entry point of the `moe` command: parses the arguments, runs a subcommand, and maps errors to exit codes."""

import argparse
import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from moe.cli import analysis, environment, evaluation, inference, pruning, serving, sweeps
from moe.cli.interrupts import exit_soon_after_interrupt
from moe.config.user_files import translate_plugin_errors
from moe.distributed import multihost
from moe.errors import InputError
from moe.storage.io_errors import WriteError

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_EXIT_INTERRUPTED = 130

_COMMANDS_WITH_OVERRIDES = ("run", "estimate")
_COMMANDS_WITHOUT_DEVICES = ("estimate", "scoreboard", "compare")


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that raises `InputError` instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="moe", description="Mixture-of-Experts research in JAX.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_subcommand(
        name: str, handler: Callable[[argparse.Namespace], int], summary: str, epilog: str | None = None
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        subparser.set_defaults(command=name, handler=handler, dtype=None, pool=None)
        return subparser

    sweeps.add_commands(add_subcommand)
    evaluation.add_command(add_subcommand)
    inference.add_commands(add_subcommand)
    analysis.add_commands(add_subcommand)
    pruning.add_commands(add_subcommand)
    serving.add_command(add_subcommand)
    return parser


def _describe_error(error: BaseException, *, is_resumable: bool) -> tuple[int, str]:
    """Returns the exit code and message for `error`. In a single process, re-raises an unexpected exception."""
    resume_hint = "; the same command resumes the run" if is_resumable else ""
    if isinstance(error, KeyboardInterrupt):
        return _EXIT_INTERRUPTED, f"interrupted{resume_hint}"
    if isinstance(error, WriteError) and is_resumable:
        return _EXIT_INVALID_INPUT, f"{error}; once that is fixed, the same command resumes the run"
    if isinstance(error, OSError) and not isinstance(error, WriteError) and error.filename and not error.filename2:
        return _EXIT_INVALID_INPUT, f"{error.filename}: {error.strerror}"
    if isinstance(error, InputError | OSError):
        return _EXIT_INVALID_INPUT, str(error)
    if multihost.get_process_count() == 1:
        raise error
    if isinstance(error, sys.modules["jax"].errors.JaxRuntimeError):
        return _EXIT_FAILURE, f"a device or another process failed{resume_hint}. {str(error).splitlines()[0]}"
    return _EXIT_FAILURE, "".join(traceback.format_exception(error))


def _limit_interrupt_delay(command: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Ctrl-C soon ends `moe run`. Other commands have partial outputs to remove."""
    if command != "run":
        return contextlib.nullcontext()
    exit_code, message = _describe_error(KeyboardInterrupt(), is_resumable=True)
    return exit_soon_after_interrupt(exit_code, f"moe: {message}")


def _run_command(arguments: list[str]) -> int:
    overrides: list[sweeps.Override] = []
    if arguments and arguments[0] in _COMMANDS_WITH_OVERRIDES:
        arguments, overrides = sweeps.extract_overrides(arguments)
    options = _build_parser().parse_args(arguments, argparse.Namespace(overrides=overrides))
    if options.command not in _COMMANDS_WITHOUT_DEVICES:
        environment.warn_if_gpu_unused()
    with (
        environment.configure_process(),
        _limit_interrupt_delay(options.command),
        translate_plugin_errors(),
    ):
        return options.handler(options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `moe` command with `arguments`, which default to `sys.argv[1:]`.

    Returns:
        The exit code: 0 for success, 1 if a run failed, 2 for invalid input, and 130 after Ctrl-C.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a character
    try:
        return _run_command(arguments)
    except (Exception, KeyboardInterrupt) as error:
        exit_code, message = _describe_error(error, is_resumable=arguments[:1] == ["run"])
        print(f"moe: {message}", file=sys.stderr)
        if multihost.get_process_count() > 1 and not isinstance(error, multihost.SynchronizedError):
            sys.stderr.flush()
            os._exit(exit_code)  # a normal exit would wait for the other processes, which are waiting for this one
        return exit_code
