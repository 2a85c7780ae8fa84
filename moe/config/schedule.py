"""The boundaries of the learning-rate schedule's phases: warmup, a constant rate and decay."""

from moe.config.schema import TrainConfig


def get_warmup_steps(config: TrainConfig) -> int:
    """Returns the number of steps in which the learning rate rises. With `wsd` or `constant` it may exceed `steps`."""
    if config.warmup is not None:
        return int(config.warmup * config.steps)
    if config.schedule == "cosine":
        return min(config.warmup_steps, config.steps - 1)
    return config.warmup_steps


def get_decay_start(config: TrainConfig) -> int:
    """Returns the number of steps before the learning rate decays, which is `steps` for the `constant` schedule."""
    if config.schedule == "cosine":
        return get_warmup_steps(config)
    if config.schedule == "wsd":
        return config.steps - max(1, round(config.decay_fraction * config.steps))
    return config.steps


def count_shared_steps(first: TrainConfig, second: TrainConfig) -> int:
    """Returns the number of leading steps in which the schedules of `first` and `second` are the same."""
    if not isinstance(first.optimizer, str):  # an optax transformation contains its schedule
        return min(first.steps, second.steps) if first.optimizer == second.optimizer else 0
    if first.learning_rate != second.learning_rate or get_warmup_steps(first) != get_warmup_steps(second):
        return 0
    decays = {(config.schedule, get_decay_start(config), config.steps, config.final_rate) for config in (first, second)}
    if len(decays) == 1:
        return first.steps
    return min(get_decay_start(first), get_decay_start(second))
