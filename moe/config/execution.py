"""The settings that only determine how a run executes."""

# They change neither the trained weights nor a held-out score, apart from floating-point rounding. They do change the
# measured time and memory, and `log_every` and `checkpoint_every` delimit the intervals of the training log.
# `validate_every` is not among them, because it adds the validation curve to the results.
EXECUTION_KEYS = frozenset(
    {
        "model.moe.dispatch",
        "model.remat",
        "train.log_every",
        "train.checkpoint_every",
        "train.keep_every",
        "mesh.data",
        "mesh.expert",
        "mesh.fsdp",
    }
)
