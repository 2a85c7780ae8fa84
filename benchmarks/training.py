"""Measures training throughput on this CPU, with the same model in transformers as the baseline.

    python benchmarks/training.py [--size laptop 100M] [--no-compile]

A step is the forward and backward passes, gradient clipping and AdamW; moe's also runs the quantile balancer. Both
implementations start from the same weights, read the same tokens, and must report the same loss. The baseline runs in a
separate process, whose allocator retains freed memory, with `eager` experts, `grouped_mm`, and compiled `grouped_mm`.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from arguments import build_parser
from roofline import ALLOCATORS, measure_matmul_rate, measure_median_seconds

import moe
from moe.config.overrides import apply_overrides
from moe.data.dataset import Batch
from moe.evaluation.costs import count_training_flops_per_token
from moe.report.tables import Document, Table, to_markdown
from moe.training.step import init_train_state, run_train_steps

# Applied to a bare `ModelConfig`, so that both implementations do the same work whatever the default recipe is.
COMMON_SETTINGS = {
    "num_experts": 16,
    "k": 2,
    "score": "softmax",
    "balance": "quantile",
    "optimizer": "adamw",
    "schedule": "constant",
    "beta1": 0.9,
    "beta2": 0.95,
    "weight_decay": 0.1,
    "clip_norm": 1.0,
}
SETTINGS_BY_SIZE: dict[str, dict[str, float]] = {
    "laptop": {"dim": 64, "hidden": 32, "num_layers": 2, "context": 128, "batch_tokens": 1536, "learning_rate": 0.01},
    "100M": {
        "dim": 512,
        "hidden": 512,
        "num_layers": 7,
        "heads": 8,
        "kv_heads": 4,
        "context": 512,
        "vocab_size": 8192,
        "batch_tokens": 2048,
        "learning_rate": 0.0003,
    },
}
ROUND_COUNT = 5
LOSS_TOLERANCE = 1e-3


class Baseline(NamedTuple):
    """A transformers configuration: the experts implementation, and whether `torch.compile` is used."""

    experts_implementation: str
    is_compiled: bool

    @property
    def label(self) -> str:
        return f"{self.experts_implementation}, compiled" if self.is_compiled else self.experts_implementation


class StepSeconds(NamedTuple):
    """The duration of one training step in each implementation, in seconds."""

    moe: float
    dense: float  # the dense model of equal FLOPs
    baselines: dict[Baseline, float]
    roofline: float  # the step's FLOPs at this CPU's best matmul rate


_baseline_step_functions: dict[Baseline, Callable[[], float]] = {}  # filled in the baseline process


def make_step_function(
    config: moe.Config, model: moe.Transformer, token_ids_BT: np.ndarray, step_count: int
) -> Callable[[], float]:
    """Returns a function that runs `step_count` steps in one call, as the trainer does, and returns the first loss."""
    token_ids = np.stack([token_ids_BT.astype(np.int32)[None]] * step_count)  # [steps, microbatches, rows, time]
    targets = token_ids[..., 1:]
    batches = Batch(token_ids[..., :-1], targets, np.ones_like(targets, bool), None)
    state = init_train_state(model, config.train)

    def run_steps() -> float:
        nonlocal state
        state, metrics = run_train_steps(state, batches, 0, step_count, 0, config.train.learning_rate, config)
        return float(jax.block_until_ready(metrics).loss[0])

    return run_steps


def start_baseline(
    baseline: Baseline, model_directory: Path, token_ids_BT: np.ndarray, train: moe.TrainConfig
) -> float:
    """Loads `baseline` in the calling process, runs its first step, and returns that step's loss."""
    import torch
    import transformers

    tokens_BT = torch.from_numpy(token_ids_BT).long()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, experts_implementation=baseline.experts_implementation
    ).train()
    betas = (train.beta1, train.beta2)
    optimizer = torch.optim.AdamW(
        model.parameters(), train.learning_rate, betas, weight_decay=train.weight_decay, fused=True
    )

    def compute_loss(tokens_BT: torch.Tensor) -> torch.Tensor:
        logits_BTV = model(tokens_BT[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits_BTV.flatten(0, 1), tokens_BT[:, 1:].flatten())

    loss_function = torch.compile(compute_loss, dynamic=False) if baseline.is_compiled else compute_loss

    def run_step() -> float:
        loss = loss_function(tokens_BT)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    _baseline_step_functions[baseline] = run_step
    return run_step()


def time_baseline_step(baseline: Baseline) -> float:
    """Returns the seconds per step of `baseline`, which `start_baseline` has loaded in the calling process."""
    return measure_median_seconds(_baseline_step_functions[baseline])


def build_dense_config(config: moe.Config) -> moe.Config:
    """Returns the config of the dense model whose FLOPs per token equal those of `config`."""
    layer = config.model.moe
    dense_hidden = layer.get_hidden_for_params(layer.active_params)
    return apply_overrides(config, {"dense_layers": range(config.model.num_layers), "dense_hidden": dense_hidden})


def measure_rounds(
    config: moe.Config, token_ids_BT: np.ndarray, steps_per_call: int, baselines: Sequence[Baseline]
) -> list[StepSeconds]:
    """Checks that the losses of moe and `baselines` on `token_ids_BT` agree within `LOSS_TOLERANCE`.

    It then times every implementation once in each of `ROUND_COUNT` rounds.
    """
    dense_config = build_dense_config(config)
    moe_model = moe.Transformer.init(jax.random.key(0), config.model)
    dense_model = moe.Transformer.init(jax.random.key(0), dense_config.model)
    step_flops = count_training_flops_per_token(config.model, config.model.context) * token_ids_BT[:, 1:].size
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        model_directory = Path(directory, "model")
        moe.export(moe_model, model_directory)
        run_moe_steps = make_step_function(config, moe_model, token_ids_BT, steps_per_call)
        run_dense_steps = make_step_function(dense_config, dense_model, token_ids_BT, steps_per_call)
        moe_loss = run_moe_steps()
        run_dense_steps()  # warmup, which compiles
        for baseline in baselines:
            future = pool.submit(start_baseline, baseline, model_directory, token_ids_BT, config.train)
            baseline_loss = future.result()
            if abs(baseline_loss - moe_loss) > LOSS_TOLERANCE:
                raise RuntimeError(
                    f"loss mismatch: transformers ({baseline.label}) has {baseline_loss}, moe has {moe_loss}"
                )
        return [
            StepSeconds(
                moe=measure_median_seconds(run_moe_steps) / steps_per_call,
                dense=measure_median_seconds(run_dense_steps) / steps_per_call,
                baselines={baseline: pool.submit(time_baseline_step, baseline).result() for baseline in baselines},
                roofline=step_flops / measure_matmul_rate("float32"),
            )
            for _ in range(ROUND_COUNT)
        ]


def compute_medians(rounds: Sequence[StepSeconds]) -> StepSeconds:
    return StepSeconds(
        moe=statistics.median(seconds.moe for seconds in rounds),
        dense=statistics.median(seconds.dense for seconds in rounds),
        baselines={
            baseline: statistics.median(seconds.baselines[baseline] for seconds in rounds)
            for baseline in rounds[0].baselines
        },
        roofline=statistics.median(seconds.roofline for seconds in rounds),
    )


def print_step_times(size: str, medians: StepSeconds) -> None:
    seconds_by_label = {
        "moe": medians.moe,
        "dense": medians.dense,
        **{baseline.label: seconds for baseline, seconds in medians.baselines.items()},
        "roofline": medians.roofline,
    }
    times = "; ".join(f"{label} {1e3 * seconds:.1f} ms" for label, seconds in seconds_by_label.items())
    print(f"{size}: {times}", file=sys.stderr)


def benchmark_size(size: str, baselines: Sequence[Baseline]) -> list[str]:
    """Returns the table row of the model `size`, in which moe is compared with the fastest of `baselines`."""
    config = apply_overrides(moe.Config(moe.ModelConfig()), COMMON_SETTINGS | SETTINGS_BY_SIZE[size])
    sequence_length = config.model.context
    row_count = config.train.batch_tokens // sequence_length
    token_ids_BT = np.random.default_rng(0).integers(256, size=(row_count, sequence_length + 1))
    steps_per_call = config.train.log_every if size == "laptop" else 5
    rounds = measure_rounds(config, token_ids_BT, steps_per_call, baselines)
    medians = compute_medians(rounds)
    print_step_times(size, medians)

    fastest_baseline = min(baselines, key=medians.baselines.__getitem__)
    baseline_seconds = medians.baselines[fastest_baseline]
    speedups = [seconds.baselines[fastest_baseline] / seconds.moe for seconds in rounds]
    token_count = row_count * sequence_length
    return [
        f"{config.model.params / 1e6:.2f}M",
        f"{token_count / medians.moe:,.0f}",
        f"{token_count / baseline_seconds:,.0f} ({fastest_baseline.label})",
        f"{baseline_seconds / medians.moe:.2f} ({min(speedups):.2f} to {max(speedups):.2f})",
        f"{medians.roofline / medians.moe:.0%}",
        f"{medians.moe / medians.dense:.2f}",
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--size", nargs="+", choices=SETTINGS_BY_SIZE, default=list(SETTINGS_BY_SIZE))
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes")
    options = parser.parse_args()
    os.environ.update(ALLOCATORS["memory kept"])  # affects only the baseline process, which starts later
    baselines = [Baseline("grouped_mm", is_compiled=False), Baseline("eager", is_compiled=False)]
    if not options.no_compile:
        baselines.append(Baseline("grouped_mm", is_compiled=True))
    header = ["parameters", "moe tokens/s", "transformers tokens/s", "speedup", "of roofline", "step time / dense"]
    rows = [benchmark_size(size, baselines) for size in options.size]
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "transformers"))
    print(to_markdown(Document("Training throughput", [versions], [Table("float32", header, rows)])))


if __name__ == "__main__":
    main()
