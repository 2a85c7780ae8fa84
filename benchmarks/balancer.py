"""Measures the default balancer's load CV on a fixed, skewed gate, and the duration of its bias update.

    python benchmarks/balancer.py

The logits are standard normal, plus a per-expert offset that is resampled once to simulate a distribution shift.
Run it on an idle machine, because it measures time.
"""

import functools
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import moe
from moe.config.overrides import apply_overrides
from moe.data.loading import open_dataset
from moe.evaluation.timing import measure_throughputs
from moe.report.tables import Document, Table, to_markdown
from moe.routing.statistics import compute_load_cv, compute_sampling_floor
from moe.training.data_loader import get_training_batch
from moe.training.preparation import fit_config_to_dataset
from moe.training.throughput import build_training_workload
from moe.training.trainer import Trainer

type RouterStates = tuple[moe.RouterState, ...]

EXPERT_COUNTS = (16, 64, 512)
TOKEN_COUNTS = (256, 1024, 4096, 16384)
SEED_COUNT = 3
OFFSET_STD = 0.5
CONVERGED_STEP = 20  # the steady state lasts from this step until the shift
SHIFT_STEP = 70
STEP_COUNT = 110
RECOVERY_THRESHOLD = 1.1  # of the load CV over the sampling floor
RECOVERY_WINDOW_STEPS = 5
ROUND_COUNT = 15
STEP_SETTINGS = {"optimizer": "adamw", "score": "sigmoid", "bias_space": "logits", "learning_rate": 0.02, "steps": 200}
UPDATES_PER_CALL = 100


@functools.partial(jax.jit, static_argnames=("config", "token_count"))
def simulate_loads(key: jax.Array, config: moe.LayerConfig, token_count: int) -> jax.Array:
    """Returns the `[steps, experts]` token counts of routing `token_count` random tokens per step."""
    # The first row applies before the shift, and the second after it.
    offsets = OFFSET_STD * jax.random.normal(jax.random.fold_in(key, STEP_COUNT), (2, config.num_experts))

    def simulate_step(state: moe.RouterState, step: jax.Array) -> tuple[moe.RouterState, jax.Array]:
        noise_TE = jax.random.normal(jax.random.fold_in(key, step), (token_count, config.num_experts))
        routing = moe.route(noise_TE + offsets[(step >= SHIFT_STEP).astype(int)], state, config)
        return moe.update_router(state, routing, config), routing.load

    _, loads = jax.lax.scan(simulate_step, moe.RouterState.init(config), jnp.arange(STEP_COUNT))
    return loads


def measure_convergence(expert_count: int, token_count: int) -> list[str]:
    """Returns a table row: the load CV over the sampling floor before and at the shift, and the recovery time.

    Each step routes `token_count` tokens to `expert_count` experts. The recovery time is the number of steps until the
    moving average of that ratio is at most `RECOVERY_THRESHOLD`.
    """
    config = moe.LayerConfig(num_experts=expert_count)
    loads = np.array([simulate_loads(jax.random.key(seed), config, token_count) for seed in range(SEED_COUNT)])
    cv_ratios = compute_load_cv(loads) / compute_sampling_floor(loads, config.k)  # [seeds, steps]
    converged_ratio_by_seed = cv_ratios[:, CONVERGED_STEP:SHIFT_STEP].mean(1)
    ratios_after_shift = cv_ratios[:, SHIFT_STEP:].mean(0)
    moving_average = np.convolve(ratios_after_shift, np.ones(RECOVERY_WINDOW_STEPS) / RECOVERY_WINDOW_STEPS, "valid")
    is_recovered = moving_average <= RECOVERY_THRESHOLD
    return [
        str(expert_count),
        f"{token_count:,}",
        f"{converged_ratio_by_seed.mean():.3f} ± {converged_ratio_by_seed.std(ddof=1):.3f}",
        f"{ratios_after_shift[0]:.1f}",
        str(is_recovered.argmax()) if is_recovered.any() else f"over {len(is_recovered)}",
    ]


def build_convergence_table() -> Table:
    header = ["experts", "tokens", "CV / floor", "at the shift", "steps to recover"]
    rows = [measure_convergence(*counts) for counts in itertools.product(EXPERT_COUNTS, TOKEN_COUNTS)]
    note = (
        f"Over {SEED_COUNT} seeds. The recovery step is the first of {RECOVERY_WINDOW_STEPS} steps whose mean CV is "
        f"at most {RECOVERY_THRESHOLD} times the sampling floor."
    )
    return Table("A fixed gate", header, rows, note)


def measure_update_cost(overrides: dict[str, int]) -> list[str]:
    """Returns a table row that compares all layers' bias update with a full train step, in ms.

    The model is first trained for 200 steps with `overrides`.
    """
    config = apply_overrides(moe.Config(), STEP_SETTINGS | overrides)
    dataset = open_dataset(config.data)
    config = fit_config_to_dataset(config, dataset)
    trainer = Trainer(config, dataset)
    model, _ = trainer.run_training(0, config.train.learning_rate)
    routings = model(get_training_batch(config, dataset, model, 0).inputs).routings

    @jax.jit
    def run_updates(states: RouterStates, routings: tuple[moe.Routing, ...]) -> RouterStates:
        def update_layers(_: int, states: RouterStates) -> RouterStates:
            return tuple(
                moe.update_router(state, routing, config.model.moe)
                for state, routing in zip(states, routings, strict=True)
            )

        return jax.lax.fori_loop(0, UPDATES_PER_CALL, update_layers, states)

    jax.block_until_ready(run_updates(model.routers, routings))  # warmup, which compiles
    training = build_training_workload(trainer, config, jax.tree.map(jax.numpy.copy, model))
    update_seconds = []
    step_seconds = []
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        jax.block_until_ready(run_updates(model.routers, routings))
        update_seconds.append((time.perf_counter() - start_time) / UPDATES_PER_CALL)
        (tokens_per_second,) = measure_throughputs([training], seconds_per_workload=0.5, max_round_count=20)
        step_seconds.append(trainer.tokens_per_step / tokens_per_second)
    step_fraction = statistics.median(update / step for update, step in zip(update_seconds, step_seconds, strict=True))
    return [
        str(config.model.moe.num_experts),
        f"{1e3 * statistics.median(update_seconds):.2f}",
        f"{1e3 * statistics.median(step_seconds):.1f}",
        f"{step_fraction:.1%}",
    ]


def build_cost_table() -> Table:
    header = ["experts", "update ms", "step ms", "fraction of the step"]
    rows = [measure_update_cost({}), measure_update_cost({"num_experts": 512, "hidden": 8})]
    return Table("Cost", header, rows, f"The medians of {ROUND_COUNT} interleaved rounds.")


def main() -> None:
    cost_table = build_cost_table()
    tables = [build_convergence_table(), cost_table]
    print(to_markdown(Document("The default balancer", [jax.devices()[0].device_kind], tables)))


if __name__ == "__main__":
    main()
