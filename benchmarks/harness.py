"""Compares `moe eval --tasks` with `lm_eval --model hf` on tasks that it builds from local files.

    python benchmarks/harness.py MODEL --intents pairs.jsonl --questions gsm8k.jsonl --text a.txt

| Task | File | Form |
| --- | --- | --- |
| choice_text | --intents | Zero-shot. The four choices are the continuations, as in ARC, PIQA and HellaSwag. |
| choice_letter | --intents | Five fixed examples. The continuations are the letters A to D, as in MMLU. |
| perplexity | --text | Documents of 2,000 characters. |
| generation | --questions | Greedy decoding of up to 32 tokens, with stop strings. |

Each task runs in one process per side, one after the other, and ours has an empty XLA cache. "Evaluation" is
the time from loaded weights to results, which includes our compilation. "Process" adds the imports and the loading.
The peer's time is at the fastest dtype and batch size of a probe. Scores are compared in float32.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

type Document = dict[str, object]

DOCUMENT_COUNTS = {"choice_text": 100, "choice_letter": 32, "perplexity": 4, "generation": 4}
LETTERS = "ABCD"
SHOT_COUNT = 5
DOCUMENT_LENGTH = 2000
PROBE_COUNTS = {"choice_text": 16, "choice_letter": 4}  # documents; they make 64 and 4 sequences
PROBE_BATCH_SIZES = {"choice_text": (4, 8, 16, 32), "choice_letter": (1, 2, 4)}
UNPROBED_BATCH_SIZE = 4
TOLERANCE = 1e-3
ACCURACY_METRICS = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
TASK_CONFIGS: dict[str, dict[str, object]] = {
    "choice_text": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: A bank's customer writes: {{query}} What is this message about?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": ACCURACY_METRICS,
    },
    "choice_letter": {
        "output_type": "multiple_choice",
        "description": "The following are multiple choice questions (with answers) about messages to a bank.\n\n",
        "doc_to_text": "{{query}}\nA. {{choices[0]}}\nB. {{choices[1]}}\nC. {{choices[2]}}\nD. {{choices[3]}}\nAnswer:",
        "doc_to_choice": list(LETTERS),
        "doc_to_target": "label",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": SHOT_COUNT,
        "metric_list": ACCURACY_METRICS,
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer.split('#### ')[-1]}}",
        "generation_kwargs": {"until": ["Question:", "\n\n"], "do_sample": False, "max_gen_toks": 32},
    },
}


class Run(NamedTuple):
    """The result of one task in one process."""

    scores: dict[str, Any]
    responses: list[Any]  # a log-likelihood or a generated text for each request
    evaluation_seconds: float
    process_seconds: float


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def build_choice_documents(path: Path) -> list[Document]:
    """Returns each query in `path` with its intent and three random others, in random order."""
    generator = random.Random(0)
    rows = read_rows(path)
    intents = sorted({row["intent"] for row in rows})
    documents: list[Document] = []
    for row in rows:
        choices = generator.sample([intent for intent in intents if intent != row["intent"]], len(LETTERS) - 1)
        label = generator.randrange(len(LETTERS))
        choices.insert(label, row["intent"])
        documents.append({"query": row["a"], "choices": [name.replace("_", " ") for name in choices], "label": label})
    return documents


def build_documents(task: str, path: Path) -> list[Document]:
    if task == "generation":
        return read_rows(path)
    if task == "perplexity":
        text = path.read_text(encoding="utf-8")
        return [{"text": text[start : start + DOCUMENT_LENGTH]} for start in range(0, len(text), DOCUMENT_LENGTH)]
    return build_choice_documents(path)


def write_task(directory: Path, task: str, documents: Sequence[Document], document_count: int) -> None:
    """Writes the task file and its data. The few-shot examples are the last `documents`."""
    data_files = {}
    for split, rows in {"test": documents[:document_count], "train": documents[-SHOT_COUNT:]}.items():
        data_files[split] = str(directory / f"{task}-{split}.jsonl")
        Path(data_files[split]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"task": task, "dataset_path": "json", "dataset_kwargs": {"data_files": data_files}, "test_split": "test"}
    (directory / f"{task}.yaml").write_text(json.dumps(config | TASK_CONFIGS[task]))  # JSON is valid YAML


def evaluate_ours(job: dict[str, Any]) -> dict[str, Any]:
    import jax
    import lm_eval.evaluator  # noqa: F401  (neither side's evaluation time includes this import)

    import moe

    model = jax.block_until_ready(moe.load(job["model"], "float32"))
    start_time = time.perf_counter()
    results = moe.evaluate_tasks(model, job["task"], include_path=job["directory"], log_samples=True)
    return results | {"seconds": time.perf_counter() - start_time}


def evaluate_peer(job: dict[str, Any]) -> dict[str, Any]:
    """Runs what `lm_eval --model hf` runs, except that it skips the slow index of the harness's own tasks."""
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(job["model"], dtype=job["dtype"], softmax_dtype=job.get("softmax_dtype"), device="cpu")

    def run_task(batch_size: int, limit: int | None) -> dict[str, Any]:
        model.batch_size_per_gpu = batch_size
        start_time = time.perf_counter()
        manager = TaskManager(include_path=job["directory"], include_defaults=False)
        results = simple_evaluate(model, tasks=[job["task"]], task_manager=manager, limit=limit)
        return results | {"seconds": time.perf_counter() - start_time}

    if "batch_size" in job:
        return run_task(job["batch_size"], None)
    run_task(1, 1)  # the first call reads the memory-mapped weights
    seconds = {}
    for batch_size in job["batch_sizes"]:
        seconds[batch_size] = run_task(batch_size, job["limit"])["seconds"]
    return {"seconds": seconds}


def run_worker(python: str, job: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Runs `job` in a new process, and returns its result and the duration of the process."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory) / "output.json"
        command = [python, __file__, "--worker", json.dumps(job), str(output_path)]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": directory, "JAX_PLATFORMS": "cpu"}
        start_time = time.perf_counter()
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if process.returncode:
            sys.exit(f"{job} failed:\n{process.stderr[-3000:]}")
        return json.loads(output_path.read_text()), time.perf_counter() - start_time


def run_task(python: str, job: dict[str, Any]) -> Run:
    results, process_seconds = run_worker(python, job)
    samples = sorted(results["samples"][job["task"]], key=lambda sample: sample["doc_id"])
    responses = [response for sample in samples for (response,) in sample["resps"]]
    responses = [response[0] if isinstance(response, list) else response for response in responses]
    return Run(results["results"][job["task"]], responses, results["seconds"], process_seconds)


def find_fastest_settings(python: str, job: dict[str, Any]) -> tuple[str, int]:
    """Returns the peer's fastest batch size in float32, and the faster dtype at that batch size."""
    probe = job | {"limit": PROBE_COUNTS[job["task"]], "batch_sizes": PROBE_BATCH_SIZES[job["task"]]}
    seconds = {}
    for dtype in ("float32", "bfloat16"):
        for batch_size, duration in run_worker(python, probe | {"dtype": dtype})[0]["seconds"].items():
            seconds[dtype, int(batch_size)] = duration
            print(f"  probe of the peer, {dtype}, batch size {batch_size}: {duration:.1f} s", flush=True)
        fastest_settings = min(seconds, key=seconds.__getitem__)
        probe["batch_sizes"] = [fastest_settings[1]]
    return fastest_settings


def print_agreement(ours: Run, peer: Run) -> None:
    pairs = list(zip(ours.responses, peer.responses, strict=True))
    if isinstance(ours.responses[0], str):
        print(f"  equal generations: {sum(first == second for first, second in pairs)} of {len(pairs)}")
    else:
        differences = [abs(first - second) for first, second in pairs]
        outlier_count = sum(difference > TOLERANCE for difference in differences)
        print(
            f"  {outlier_count} of {len(pairs)} log-likelihoods differ by over {TOLERANCE}; "
            f"median {statistics.median(differences):.1e}, maximum {max(differences):.1e}"
        )
    for key in ours.scores:
        if key.endswith(",none") and "_stderr" not in key:
            print(f"  {key.removesuffix(',none')}: ours {ours.scores[key]:.4f}, peer {peer.scores[key]:.4f}")


def compare_task(options: argparse.Namespace, task: str, directory: Path) -> None:
    job = {"model": options.model, "task": task, "directory": str(directory)}
    dtype, batch_size = "float32", options.peer_batch_size or UNPROBED_BATCH_SIZE
    if task in PROBE_COUNTS and not options.peer_batch_size:
        dtype, batch_size = find_fastest_settings(options.peer_python, job)
    peer_job = job | {"dtype": "float32", "batch_size": batch_size}
    peer = run_task(options.peer_python, peer_job)
    ours = run_task(sys.executable, job)
    print_agreement(ours, peer)
    if task == "perplexity":  # the rounding error of the peer's float32 log-softmax accumulates over a document
        print("  with the peer's softmax_dtype=float64:")
        print_agreement(ours, run_task(options.peer_python, peer_job | {"softmax_dtype": "float64"}))
    if dtype != "float32":
        peer = run_task(options.peer_python, peer_job | {"dtype": dtype})
    durations = {
        "evaluation": (ours.evaluation_seconds, peer.evaluation_seconds),
        "process": (ours.process_seconds, peer.process_seconds),
    }
    for name, (our_seconds, peer_seconds) in durations.items():
        print(
            f"  {name}: ours {our_seconds:.1f} s, peer {peer_seconds:.1f} s ({dtype}, batch size {batch_size}), "
            f"ratio {peer_seconds / our_seconds:.2f}",
            flush=True,
        )


def main() -> None:
    if sys.argv[1:2] == ["--worker"]:
        job = json.loads(sys.argv[2])
        results = evaluate_peer(job) if "dtype" in job else evaluate_ours(job)
        Path(sys.argv[3]).write_text(json.dumps(results, default=str))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face directory or Hub id")
    parser.add_argument("--intents", type=Path, help='JSON Lines with a query under "a" and its "intent"')
    parser.add_argument("--questions", type=Path, help='JSON Lines with "question" and "answer", as in GSM8K')
    parser.add_argument("--text", type=Path, help="a text file")
    parser.add_argument("--tasks", nargs="+", choices=DOCUMENT_COUNTS, help="default: those whose file is named")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of documents")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter with lm-eval[hf]")
    parser.add_argument("--peer-batch-size", type=int, help="run the peer in float32 at this size, without a probe")
    options = parser.parse_args()
    paths = dict(zip(DOCUMENT_COUNTS, (options.intents, options.intents, options.text, options.questions), strict=True))
    tasks = options.tasks or [task for task, path in paths.items() if path]
    if not tasks or not all(paths[task] for task in tasks):
        parser.error("each task needs its file: --intents, --text or --questions")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["HF_DATASETS_CACHE"] = str(Path(directory) / "datasets")
        for task in tasks:
            document_count = max(1, round(DOCUMENT_COUNTS[task] * options.scale))
            write_task(Path(directory), task, build_documents(task, paths[task]), document_count)
            print(f"{task}, {document_count} documents", flush=True)
            compare_task(options, task, Path(directory))


if __name__ == "__main__":
    main()
