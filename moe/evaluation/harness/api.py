"""`moe.evaluate_tasks`, which scores a model on tasks of lm-evaluation-harness."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from moe.evaluation.harness.results import TaskResults
from moe.evaluation.harness.selection import TaskNames, Tasks, check_harness_installed, to_tasks

if TYPE_CHECKING:
    from moe.evaluation.harness.loading import LoadedTasks
    from moe.model.transformer import Transformer

_BOOTSTRAP_ITERATIONS = 1000  # the standard error is then accurate to about 2%


def open_tasks(tasks: Tasks) -> "LoadedTasks":
    """Returns `tasks` loaded and validated. It raises `InputError` if the harness is not installed."""
    check_harness_installed()
    from moe.evaluation.harness.loading import load_tasks

    return load_tasks(tasks)


def run_tasks(
    model: "Transformer",
    tasks: "LoadedTasks",
    on_progress: Callable[[str, float], None] = lambda *_: None,
    *,
    log_samples: bool = False,
) -> TaskResults:
    """Returns the results of `model` on `tasks` in JSON types. It is not thread-safe."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED
    from lm_eval.evaluator import evaluate
    from lm_eval.utils import handle_non_serializable

    from moe.evaluation.harness.adapter import HarnessModel
    from moe.evaluation.harness.loading import isolate_harness

    selection = tasks.selection
    harness_model = HarnessModel(model, on_progress, has_chat_prompts=selection.apply_chat_template)
    for task in tasks.task_dict["tasks"].values():
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    with isolate_harness():
        results = evaluate(
            lm=harness_model,
            task_dict=tasks.task_dict,
            limit=selection.limit,
            bootstrap_iters=_BOOTSTRAP_ITERATIONS,
            log_samples=log_samples,
            apply_chat_template=selection.apply_chat_template,
            fewshot_as_multiturn=selection.apply_chat_template,
            confirm_run_unsafe_code=selection.confirm_run_unsafe_code,
        )
    assert results is not None
    return json.loads(json.dumps({**results, "notes": harness_model.notes}, default=handle_non_serializable))


def evaluate_tasks(
    model: "Transformer", tasks: Tasks | TaskNames, *, log_samples: bool = False, **options: Any
) -> TaskResults:
    """Scores `model` on tasks of lm-evaluation-harness, as `lm_eval --model hf` does. It needs the `eval` extra.

    Args:
        model: The model to evaluate. It is not modified.
        tasks: The names of the tasks, or a `Tasks`.
        log_samples: Whether to return each document's prompts, outputs and scores under "samples".
        **options: `include_path`, `limit`, `num_fewshot`, `apply_chat_template` and `confirm_run_unsafe_code`, as
            documented in `Tasks`.

    Returns:
        The harness's results dict, in which a score is `results["results"][TASK]["acc,none"]`. Its additional key
        "notes" lists the ways in which the model's context or expert capacity changed a request.

    Raises:
        InputError: If the harness is not installed, a task is unknown or invalid, or its dataset cannot be read.
    """
    loaded_tasks = open_tasks(to_tasks(tasks).merge_with(Tasks(**options)))
    loaded_tasks.check_tokenizer(model.tokenizer)
    return run_tasks(model, loaded_tasks, log_samples=log_samples)
