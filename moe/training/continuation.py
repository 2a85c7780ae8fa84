"""Decides from which step a run can continue with more `steps`, so that it equals a fresh run of that length."""

import dataclasses

from moe.config.schedule import count_shared_steps
from moe.config.schema import Config, TrainConfig

_MAX_STEPS = 2**31 - 1


def get_stop_intervals(train: TrainConfig) -> list[int]:
    """Returns the intervals at whose multiples a compiled call ends, for validation or a checkpoint."""
    return [interval for interval in (train.checkpoint_every, train.keep_every, train.validate_every) if interval]


def _round_down_to_call_boundary(train: TrainConfig, step: int) -> int:
    """Returns the last step up to `step` at which a compiled call ends in a run of any greater length."""
    last_stop = max(step - step % interval for interval in get_stop_intervals(train))
    return step - (step - last_stop) % train.log_every


def _count_shared_steps_by_cause(config: Config) -> dict[str, int]:
    """Returns how many steps `config` shares with every longer run, by a description of each setting that limits it."""
    train = config.train
    recipe = config.recipe
    if train.schedule == "cosine":
        return {"schedule=cosine, whose learning rate depends on steps; wsd and constant can continue": 0}
    schedule_cause = f"schedule={train.schedule}, whose warmup or decay leaves no step independent of steps"
    if train.warmup:
        schedule_cause = f"warmup={train.warmup}, which is a fraction of steps; warmup_steps is not"
    counts = {schedule_cause: count_shared_steps(train, dataclasses.replace(train, steps=_MAX_STEPS))}
    if recipe.domain_kl:
        counts[f"domain_kl={recipe.domain_kl}, which decays over all steps"] = 0
    fractions = {"router_warmup": recipe.router_warmup, "domain_tuning": recipe.domain_tuning}
    if recipe.revival != "none":
        fractions["revival_until"] = recipe.revival_until
    for name, fraction in fractions.items():
        if fraction:
            counts[f"{name}={fraction}, which is a fraction of steps"] = round(fraction * train.steps)
    return counts


def get_continuation_error(config: Config) -> str | None:
    """Returns the setting because of which a longer run shares no step with a run of `config`, or None."""
    return next((cause for cause, count in _count_shared_steps_by_cause(config).items() if count == 0), None)


def get_continuation_step(config: Config) -> int:
    """Returns the step of a run of `config` from whose checkpoint a longer run continues, or 0 if there is none.

    It is the end of a compiled call, so that the longer run also has the logging intervals of a fresh run.
    """
    return _round_down_to_call_boundary(config.train, min(_count_shared_steps_by_cause(config).values()))
