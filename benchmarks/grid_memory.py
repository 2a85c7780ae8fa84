"""Does a sweep's memory stay flat over a grid in which every arm needs its own compilation?

    python benchmarks/grid_memory.py [--arms N]

It sweeps a tiny model over N router temperatures with `moe run`, in an empty compilation cache, and samples the
process's resident memory and memory mappings from /proc, so it requires Linux. It fails if the peak reaches 2 GB.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arguments import build_parser

MAX_PEAK_BYTES = 2e9
POLL_SECONDS = 0.5
REPORT_EVERY_ROWS = 16
SETTINGS = {
    "dim": 16,
    "hidden": 8,
    "num_experts": 4,
    "num_layers": 1,
    "steps": 2,
    "batch_tokens": 96,
    "held_out_problems": 16,
}


def count_rows(workdir: Path) -> int:
    path = workdir / "results.json"
    return len(json.loads(path.read_bytes())["rows"]) if path.exists() else 0


def describe_memory(pid: int) -> str:
    resident_pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    mapping_count = len(Path(f"/proc/{pid}/maps").read_bytes().splitlines())
    return f"{resident_pages * resource.getpagesize() / 1e6:,.0f} MB resident, {mapping_count:,} mappings"


def run_grid(arm_count: int, directory: Path) -> None:
    """Runs the sweep in `directory`, and prints its memory at the first row and then every `REPORT_EVERY_ROWS` rows."""
    workdir = directory / "workdir"
    temperatures = ",".join(f"{1 + index / 1000:g}" for index in range(arm_count))
    command = [sys.executable, "-m", "moe", "run", "--config", "train", "--workdir", str(workdir)]
    command += ["--sweep", f"temperature={temperatures}"]
    command += [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / "compiled")}
    log_path = directory / "log.txt"
    start_time = time.monotonic()
    next_row_count = 1
    with log_path.open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
        while process.poll() is None:
            row_count = count_rows(workdir)
            if row_count >= next_row_count:
                seconds = time.monotonic() - start_time
                print(f"{row_count} rows after {seconds:.0f} s: {describe_memory(process.pid)}", flush=True)
                next_row_count += REPORT_EVERY_ROWS
            time.sleep(POLL_SECONDS)
    if process.returncode:
        sys.exit(f"moe run exited with {process.returncode}:\n{log_path.read_text()[-2000:]}")
    print(f"{count_rows(workdir)} rows in {time.monotonic() - start_time:.0f} s")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--arms", type=int, default=300)
    with tempfile.TemporaryDirectory() as directory:
        run_grid(parser.parse_args().arms, Path(directory))
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"peak resident memory: {peak_bytes / 1e6:,.0f} MB")
    if peak_bytes >= MAX_PEAK_BYTES:
        sys.exit(f"the peak must be under {MAX_PEAK_BYTES / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
