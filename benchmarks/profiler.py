"""What does a routing profile cost relative to a forward pass, and do its counts match transformers' routers?

    python benchmarks/profiler.py FILE... [--model ID] [--tokens N] [--rounds N]

The profile and the forward pass alternate on the same batches. The counts are then compared in float32. The exit code
is 1 if they differ by more than the near-ties can explain.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from agreement import TIE_TOLERANCE, load_reference_model
from arguments import build_parser

import moe
from moe.analysis.calibration import open_calibration_set
from moe.report.tables import Document, Table, print_document


def time_profiling(
    model: moe.Transformer, calibration_set: moe.CalibrationSet, files: Sequence[str], round_count: int
) -> Table:
    """Returns a table of the time to profile `files`, and to run the forward pass on the same `calibration_set`."""
    token_count = calibration_set.token_count

    def run_batches(forward_fn: Callable[..., object]) -> None:
        for batch, _ in calibration_set.iter_batches():
            jax.block_until_ready(forward_fn(batch.inputs, batch.attention_mask))

    def run_profile() -> None:
        moe.profile_routing(model, files, max_tokens=token_count, quiet=True).to_html()

    workloads: dict[str, Callable[[], None]] = {
        "forward pass": lambda: run_batches(model),
        "forward pass without logits": lambda: run_batches(model.compute_hidden_states),
        "profile and HTML report": run_profile,
    }
    for run_workload in workloads.values():  # warmup, which compiles
        run_workload()
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count):
        for name, run_workload in workloads.items():
            start_time = time.perf_counter()
            run_workload()
            durations[name].append(time.perf_counter() - start_time)

    forward_seconds = statistics.median(durations["forward pass"])
    rows = []
    for name, seconds in durations.items():
        median = statistics.median(seconds)
        rows.append(
            [name, f"{median:.1f} ({min(seconds):.1f} to {max(seconds):.1f})", f"{median / forward_seconds:.2f}"]
        )
    return Table(f"{token_count:,} tokens", ["", "seconds", "relative to the forward pass"], rows)


def count_profiled_tokens(model: moe.Transformer, files: Sequence[str], max_tokens: int) -> np.ndarray:
    """Returns the `[layers, experts]` token counts in the routing profile of `files`."""
    layers = moe.profile_routing(model, files, max_tokens=max_tokens, quiet=True)["layers"]
    return np.array([[expert["count"] for expert in layer["experts"]] for layer in layers])


def count_reference_tokens(model_id: str, sequences: Sequence[np.ndarray], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns transformers' `[layers, experts]` top-`k` token counts on `sequences`, and each expert's near-tie count.

    In a near-tie, the expert's logit is within `TIE_TOLERANCE` of changing the selection.
    """
    import torch

    model, router_logits = load_reference_model(model_id)
    loads = []
    near_tie_counts = []
    for ids in sequences:
        router_logits.clear()
        with torch.inference_mode():
            model.model(torch.tensor(ids[None]))
        logits_LTE = np.array(router_logits)
        best_unselected_LT1, last_selected_LT1 = np.split(np.sort(logits_LTE)[..., -k - 1 :][..., :2], 2, -1)
        is_selected_LTE = logits_LTE >= last_selected_LT1
        gap_LTE = np.abs(logits_LTE - np.where(is_selected_LTE, best_unselected_LT1, last_selected_LT1))
        loads.append(is_selected_LTE.sum(1))
        near_tie_counts.append((gap_LTE < TIE_TOLERANCE).sum(1))
    return np.sum(loads, 0), np.sum(near_tie_counts, 0)


def main() -> int:
    parser = build_parser(__doc__, reads_files=True)
    parser.add_argument("--tokens", type=int, default=4000, help="the number of tokens to profile")
    parser.add_argument("--rounds", type=int, default=2, help="the number of timed rounds; 0 skips the timing")
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    model = moe.load(options.model)
    calibration_set = open_calibration_set(model, options.files, options.tokens, overlap=False)
    tables = []
    if options.rounds:
        tables.append(time_profiling(model, calibration_set, options.files, options.rounds))

    sequences = [chunk.ids for chunk in calibration_set]
    k = model.config.moe.k
    loads_by_dtype = {}
    for dtype in dict.fromkeys((model.config.moe.dtype, "float32")):
        model = model.with_layer(dtype=dtype)
        loads_by_dtype[dtype] = count_profiled_tokens(model, options.files, options.tokens)
    del model
    gc.collect()

    reference_load_LE, near_tie_count_LE = count_reference_tokens(options.model, sequences, k)
    differences = {dtype: np.abs(load_LE - reference_load_LE) for dtype, load_LE in loads_by_dtype.items()}
    rows = [
        [
            dtype,
            f"{np.count_nonzero(difference_LE)} of {difference_LE.size}",
            f"{difference_LE.sum() // 2:,} of {reference_load_LE.sum():,}",
            str((difference_LE > near_tie_count_LE).sum()),
        ]
        for dtype, difference_LE in differences.items()
    ]
    header = ["moe dtype", "counts that differ", "assignments moved", "counts beyond the near-ties"]
    tables.append(Table("Against transformers in float32", header, rows))
    print_document(Document(options.model, [], tables))
    return int((differences["float32"] > near_tie_count_LE).any())


if __name__ == "__main__":
    sys.exit(main())
