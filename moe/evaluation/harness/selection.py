"""The names and options of the lm-evaluation-harness tasks to run."""

import dataclasses
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

from moe.config.validation import NonNegativeInt, PositiveInt, validate_value
from moe.errors import InputError

type TaskNames = str | Sequence[str]


@dataclass(frozen=True)
class Tasks:
    """Tasks of lm-evaluation-harness, with the options that `lm_eval` has under the same names.

    Args:
        names: Names of tasks, groups or tags, glob patterns of such names, or paths of task files. A string is split
            at commas.
        include_path: A directory of further task files.
        limit: The maximum number of documents of each task.
        num_fewshot: The number of examples before each question. The default is the task's. A task that sets 0 keeps 0.
        apply_chat_template: Whether to format each prompt with the model's chat template, with one turn per example.
        confirm_run_unsafe_code: Whether to allow tasks that execute the code that the model generates.

    Raises:
        InputError: If a name is empty, or an option is out of range.
    """

    names: TaskNames = ()
    _: KW_ONLY
    include_path: str | os.PathLike[str] | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    confirm_run_unsafe_code: bool = False

    def __post_init__(self) -> None:
        names = self.names.split(",") if isinstance(self.names, str) else self.names
        if not isinstance(names, Sequence) or not all(isinstance(name, str) and name.strip() for name in names):
            raise InputError(f"tasks must be non-empty names, such as hellaswag,arc_easy; got {self.names!r}")
        object.__setattr__(self, "names", tuple(dict.fromkeys(name.strip() for name in names)))
        if self.include_path == "" or not isinstance(self.include_path, str | os.PathLike | None):
            raise InputError(f"include_path must be the path of a directory; got {self.include_path!r}")
        option_types = {
            "limit": PositiveInt | None,
            "num_fewshot": NonNegativeInt | None,
            "apply_chat_template": bool,
            "confirm_run_unsafe_code": bool,
        }
        for name, option_type in option_types.items():
            object.__setattr__(self, name, validate_value(name, getattr(self, name), option_type))

    def get_specified_options(self) -> dict[str, object]:
        """Returns the options that differ from their defaults, by name."""
        fields = [field for field in dataclasses.fields(self) if field.kw_only]
        return {field.name: getattr(self, field.name) for field in fields if getattr(self, field.name) != field.default}

    def check_no_options(self) -> None:
        """Raises `InputError` if an option is specified. Call it if there are no `names`."""
        for name, value in self.get_specified_options().items():
            raise InputError(f"{name}={value} has no effect without tasks; add --tasks")

    def merge_with(self, other: "Tasks") -> Self:
        """Returns the tasks of both selections.

        Args:
            other: Its specified options take precedence.
        """
        options = other.get_specified_options()
        return dataclasses.replace(self, names=(*self.names, *other.names), **options)  # type: ignore[arg-type]


def to_tasks(tasks: Tasks | TaskNames) -> Tasks:
    """Returns `tasks`, or the `Tasks` with those names and the default options."""
    return tasks if isinstance(tasks, Tasks) else Tasks(tasks)


def check_harness_installed() -> None:
    """Raises `InputError` if lm-evaluation-harness is not installed."""
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("tasks require lm-evaluation-harness, which is in the `eval` extra: pip install lm-eval")
