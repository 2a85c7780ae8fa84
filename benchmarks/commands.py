"""Measures the wall time of each command with a cold cache, with a warm cache, and on ten times the input.

    python benchmarks/commands.py TEXT [--model MODEL] [--only profile eval]

TEXT is a .txt file. Without --model, small models are trained first. Each time covers an entire process. A cold run
has empty compilation and token caches. The CPU kernels are compiled once, and are reported in a separate row.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from arguments import build_parser

from moe.report.tables import Document, Table, to_markdown

_OUTPUT_PLACEHOLDER = "OUT"  # replaced by a new directory in each run
# Generation stops at the context length, so it has a model whose context fits the prompt and 1,000 tokens.
_SMALL_MODEL_OVERRIDES = {
    "trained": {"steps": 200, "balance": "aux_loss"},
    "long-context": {"steps": 2, "balance": "aux_loss", "context": 1536},
}
_KERNELS_SCRIPT = """
import importlib, pkgutil, moe.kernels.cpu as package
for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")
"""
_LAYER_SCRIPT = """
import jax, moe
config = moe.LayerConfig(dim=200, hidden=120, num_experts=24, k=3)
layer, state = moe.MoELayer.init(jax.random.key(0), config), moe.RouterState.init(config)
jax.block_until_ready(jax.grad(lambda x: layer(x, state)[0].sum())(jax.numpy.ones(({tokens}, 200))))
"""


class Workload(NamedTuple):
    input_size: str
    arguments: list[str]  # of the Python interpreter


class Measurement(NamedTuple):
    seconds: float
    peak_gigabytes: float


def build_workloads(text_path: Path, large_model: str | None, directory: Path, scale: int) -> dict[str, Workload]:
    """Returns each feature's workload at `scale` times the base input size, which is smaller for a `large_model`."""
    model = large_model or str(directory / "trained")
    generation_model = large_model or str(directory / "long-context")
    character_count = (6_000 if large_model else 100_000) * scale
    token_count = (32 if large_model else 100) * scale
    step_count = (2 if large_model else 100) * scale
    text = text_path.read_text()
    data_path = directory / f"{scale}.txt"
    data_path.write_text((text * math.ceil(character_count / len(text)))[:character_count])
    sentence = text[: 12 * scale]
    prompt = text[:50]

    def build_command(name: str, *arguments: object) -> list[str]:
        return ["-m", "moe", name, *map(str, arguments)]

    def build_script(model_name: str, call: str) -> list[str]:
        return ["-c", f"import moe; model = moe.load({model_name!r}); {call}"]

    characters = f"{character_count:,} characters"
    tokens = f"{token_count} tokens"
    output = ("--out", _OUTPUT_PLACEHOLDER)
    training = [
        "--config=train",
        f"--data={data_path}",
        f"--config.steps={step_count}",
        "--workdir",
        _OUTPUT_PLACEHOLDER,
    ]
    if large_model:
        training += ["--from", model, "--config.trainable=routers", "--config.batch_tokens=512"]
    return {
        "run": Workload(f"{step_count} steps", build_command("run", *training)),
        "eval": Workload(characters, build_command("eval", model, data_path)),
        "generate": Workload(
            tokens, build_command("generate", generation_model, prompt, f"--max-tokens={token_count}")
        ),
        "export": Workload("", build_command("export", model, *output)),
        "profile": Workload(characters, build_command("profile", model, data_path, *output)),
        "explain": Workload(f"{len(sentence)} characters", build_command("explain", model, sentence, *output)),
        "diagnose": Workload(characters, build_command("diagnose", model, data_path, *output)),
        "prune": Workload(
            characters, build_command("prune", model, data_path, "--share=25%", "--budget=100%", *output)
        ),
        "repair": Workload(
            characters, build_command("repair", model, data_path, "--layer=1", "--expert=0", "--budget=100%", *output)
        ),
        "layer": Workload(f"{999 * scale} tokens", ["-c", _LAYER_SCRIPT.format(tokens=999 * scale)]),
        "moe.generate": Workload(
            tokens, build_script(generation_model, f"moe.generate(model, {prompt!r}, max_tokens={token_count})")
        ),
        "moe.evaluate": Workload(characters, build_script(model, f"moe.evaluate(model, {str(data_path)!r})")),
    }


def measure_process(arguments: list[str], directory: Path, cache_name: str = "") -> Measurement:
    """Runs Python with `arguments`, with its caches and log under `directory`."""
    environment = os.environ | {
        "MOE_CACHE_DIR": str(directory / cache_name),
        "NUMBA_CACHE_DIR": str(directory / "kernels"),
    }
    log_path = directory / "log"
    with tempfile.TemporaryDirectory(dir=directory) as output_directory, log_path.open("w") as log:
        arguments = [output_directory if argument == _OUTPUT_PLACEHOLDER else argument for argument in arguments]
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        raise RuntimeError(f"{arguments} failed:\n{log_path.read_text()[-2000:]}")
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    return Measurement(seconds, usage.ru_maxrss * rss_unit_bytes / 1e9)


def train_small_models(text_path: Path, directory: Path) -> None:
    for name, overrides in _SMALL_MODEL_OVERRIDES.items():
        call = f"moe.train(data={str(text_path)!r}, overrides={overrides!r}, workdir={str(directory / name)!r})"
        measure_process(["-c", f"import moe; {call}"], directory)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", help="a large model, which gets smaller inputs")
    parser.add_argument("--only", nargs="+", metavar="FEATURE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        kernel_times = [f"{measure_process(['-c', _KERNELS_SCRIPT], directory).seconds:.1f}" for _ in range(2)]
        rows = [["Compiling the kernels", "", *kernel_times, "", ""]]
        if not options.model:
            train_small_models(options.text, directory)
        small_workloads = build_workloads(options.text, options.model, directory, 1)
        large_workloads = build_workloads(options.text, options.model, directory, 10)
        for feature in options.only or small_workloads:
            workload = small_workloads[feature]
            cold = measure_process(workload.arguments, directory, f"cache-{feature}")
            warm = measure_process(workload.arguments, directory, f"cache-{feature}")
            large = measure_process(large_workloads[feature].arguments, directory, f"cache-{feature}")
            times = [f"{measurement.seconds:.1f}" for measurement in (cold, warm, large)]
            rows.append(
                [feature, workload.input_size, *times, f"{warm.peak_gigabytes:.1f}, {large.peak_gigabytes:.1f}"]
            )
            print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Feature", "Input", "Cold", "Warm", "Ten times the input", "GB at both sizes"]
    print(to_markdown(Document("Command latency", [], [Table("Seconds", header, rows)])))


if __name__ == "__main__":
    main()
