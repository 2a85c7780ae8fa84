"""Compares the default recipe with the AdamW recipe of version 0.1.0, by validation loss and wall time.

    python benchmarks/recipe.py [TEXT_FILE] [--steps 400] [--seeds 4]

Without a file, both train on version 0.1.0's arithmetic task. The two recipes alternate, seed by seed.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field

import jax

import moe
from moe.data.loading import open_dataset

ADAMW_RECIPE = {
    "optimizer": "adamw",
    "steps": 1000,
    "schedule": "cosine",
    "warmup": 0.1,
    "beta1": 0.9,
    "score": "softmax",
    "bias_space": "logits",
    "init_scale": 1,
    "embedding_init_scale": 1,
    "residual_scale": 1,
    "rope_theta": 10_000,
}
UNIFORM_TASK = {"modulus": 64, "operand_skew": 0}
# The tuned rates of that version's k=2 arm, which both recipes use.
ARITHMETIC_RATE = 0.02
TEXT_RATE = 0.01


@dataclass
class Recipe:
    """A recipe's settings, and its measurements for each seed."""

    name: str
    settings: dict[str, object]
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def measure_run(self, files: list[str], seed: int) -> None:
        """Trains with `seed`, and records the validation loss and the wall time of `moe.train`."""
        start_time = time.perf_counter()
        model = jax.block_until_ready(moe.train(data=files or None, overrides=self.settings | {"seed": seed}))
        self.seconds.append(time.perf_counter() - start_time)
        domains = open_dataset(model.data, files).get_split("validation")
        self.losses.append(moe.evaluate_domains(model, domains)["loss"])


def format_spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--steps", type=int, default=400, help="steps of the default recipe")
    parser.add_argument("--seeds", type=int, default=4, help="at least 3; the first includes compilation")
    arguments = parser.parse_args()
    if arguments.seeds < 3:
        parser.error(f"--seeds must be at least 3; got {arguments.seeds}")

    task = {"learning_rate": TEXT_RATE} if arguments.files else {**UNIFORM_TASK, "learning_rate": ARITHMETIC_RATE}
    baseline = Recipe("AdamW, 1000 steps", {**task, **ADAMW_RECIPE})
    default = Recipe(f"default, {arguments.steps} steps", {**task, "steps": arguments.steps})
    for seed in range(arguments.seeds):
        for recipe in (baseline, default):
            recipe.measure_run(arguments.files, seed)

    print("| recipe | validation loss | seconds | first run, with compilation |")
    print("| --- | --- | --- | --- |")
    for recipe in (baseline, default):
        losses = format_spread(recipe.losses, 3)
        print(f"| {recipe.name} | {losses} | {format_spread(recipe.seconds[1:], 1)} | {recipe.seconds[0]:.1f} |")
    ratios = [
        seconds / baseline_seconds for seconds, baseline_seconds in zip(default.seconds, baseline.seconds, strict=True)
    ]
    print(f"Time ratio without compilation: {format_spread(ratios[1:], 2)}")


if __name__ == "__main__":
    main()
