"""The options of `moe eval` and `moe run` that select tasks of lm-evaluation-harness."""

import argparse

from moe.evaluation.harness.selection import Tasks


def add_task_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Adds `--tasks` and its options to `parser`, also as `lm_eval` spells them, and returns their group."""
    group = parser.add_argument_group("lm-evaluation-harness", "These options need the `eval` extra.")
    group.add_argument("--tasks", action="append", metavar="A,B", help="tasks, groups, patterns or task files")
    group.add_argument("--include-path", "--include_path", metavar="DIR", help="a directory of further task files")
    group.add_argument("--limit", type=int, metavar="N", help="use only the first N documents of each task")
    group.add_argument("--num-fewshot", "--num_fewshot", type=int, metavar="N", help="default: the task's")
    group.add_argument(
        "--apply-chat-template", "--apply_chat_template", action="store_true", help="format the prompts as chats"
    )
    group.add_argument(
        "--confirm-run-unsafe-code",
        "--confirm_run_unsafe_code",
        action="store_true",
        help="allow tasks that execute generated code",
    )
    return group


def parse_tasks(options: argparse.Namespace) -> Tasks:
    """Returns the tasks that `options` select, which have no names without `--tasks`."""
    return Tasks(
        ",".join(options.tasks) if options.tasks else (),
        include_path=options.include_path,
        limit=options.limit,
        num_fewshot=options.num_fewshot,
        apply_chat_template=options.apply_chat_template,
        confirm_run_unsafe_code=options.confirm_run_unsafe_code,
    )
