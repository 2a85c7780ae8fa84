"""Compares the rate at which Parquet files are loaded with the rate of the bare tokenizer.

    python benchmarks/loading.py plays.txt rows.jsonl --megabytes 2000 --file-count 2000

The corpus consists of random sentences of the given files. Each load runs in a new process with an empty token cache
and a limit of 256 descriptors. The bare tokenizer is the library's `encode_batch` on all cores at its best batch size,
on texts from the same corpus that are already in memory. The script also reads the Parquet files and copies the ids to
NumPy, but stores and splits nothing. Rates are in UTF-8 bytes of text per second.
"""

import functools
import itertools
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from arguments import build_parser

from moe.config.schema import DataConfig
from moe.data.corpus import open_corpus
from moe.data.job_runner import get_thread_count
from moe.data.sources import DataSource
from moe.tokenization.backend import create_backend, encode_text_batch

_MAX_DESCRIPTORS = 256
_BARE_BATCH_SIZES = (64, 1024, 16_384)
_BARE_SAMPLE_BYTES = 100_000_000  # for each batch size
_SENTENCE_END_PATTERN = re.compile(r"(?<=[.!?。\n])")


class Load(NamedTuple):
    """The cost of one call to `open_corpus`."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int


def run_in_new_process[Result](function: Callable[[], Result]) -> Result:
    """Returns the result of `function`, computed in a process that shares no memory or word cache with this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function).result()


def read_sentences(files: list[str]) -> list[str]:
    """Returns the sentences of the documents in `files`."""
    corpus = open_corpus((), files, DataConfig())
    ids = np.concatenate([shard.tokens for shard in corpus.shards["test"]])
    ids[ids == corpus.tokenizer.eos_token_id] = ord("\n")
    text = ids.astype(np.uint8).tobytes().decode()
    return [sentence for sentence in _SENTENCE_END_PATTERN.split(text) if sentence]


def write_corpus(files: list[str], paths: list[Path], file_bytes: float, row_chars: int) -> list[int]:
    """Writes a Parquet file of about `file_bytes` to each of `paths`, and returns the size of each one's text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sentences = np.array(read_sentences(files), object)
    sentences_per_row = max(1, row_chars / np.mean([len(sentence) for sentence in sentences]))
    rng = np.random.default_rng(0)
    row_count = file_bytes / row_chars
    text_sizes: list[int] = []
    for path in [paths[0], *paths]:  # the first write measures the compression ratio
        sentence_counts = rng.geometric(1 / sentences_per_row, max(1, round(row_count)))
        texts = ["".join(sentences[rng.integers(len(sentences), size=count)]) for count in sentence_counts]
        pq.write_table(pa.table({"text": texts}), path)
        if not text_sizes:
            row_count *= file_bytes / path.stat().st_size
        text_sizes.append(sum(len(text.encode()) for text in texts))
    return text_sizes[1:]


def measure_bare_rates(tokenizer_path: str, paths: list[Path], batch_size: int) -> tuple[float, float]:
    """Returns the bytes per second, and per CPU second, of `encode_batch` on the first texts of `paths`."""
    import pyarrow.parquet as pq

    backend = create_backend(Path(tokenizer_path).read_text(encoding="utf-8"))
    texts: list[str] = []
    byte_count = 0
    for path in paths:
        file_texts = pq.read_table(path)["text"].to_pylist()
        texts += file_texts
        byte_count += sum(len(text.encode()) for text in file_texts)
        if byte_count >= _BARE_SAMPLE_BYTES:
            break
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    for batch in itertools.batched(texts, batch_size):
        backend.encode_batch(list(batch), add_special_tokens=False)
    return byte_count / (time.perf_counter() - start_time), byte_count / (time.process_time() - start_cpu_time)


def measure_script_seconds(tokenizer_path: str, paths: list[Path]) -> float:
    """Returns the time to only read `paths` and get their ids in NumPy, with one file on each core at a time."""
    import pyarrow.parquet as pq

    backend = create_backend(Path(tokenizer_path).read_text(encoding="utf-8"))

    def tokenize_file(path: Path) -> None:
        encode_text_batch(backend, pq.read_table(path)["text"].to_pylist())

    start_time = time.perf_counter()
    with ThreadPoolExecutor(get_thread_count()) as executor:
        list(executor.map(tokenize_file, paths))
    return time.perf_counter() - start_time


def measure_load(tokenizer: str, paths: list[Path], cache_directory: Path) -> Load:
    """Opens `paths` as one training domain."""
    os.environ["MOE_CACHE_DIR"] = str(cache_directory)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_DESCRIPTORS, _MAX_DESCRIPTORS))
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    open_corpus([DataSource("corpus", tuple(paths))], (), DataConfig(tokenizer=tokenizer))
    seconds = time.perf_counter() - start_time
    if resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime:
        sys.exit("loading started worker processes, whose memory and CPU time this benchmark does not measure")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Load(seconds, time.process_time() - start_cpu_time, peak_bytes)


def find_tokenizer(name: str) -> str:
    """Returns `name` as a value of `data.tokenizer`. A Hub model is replaced by the path of its `tokenizer.json`."""
    if name in ("bytes", "bpe") or Path(name).is_file():
        return name
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, "tokenizer.json")


def report_tokenizer(name: str, paths: list[Path], text_sizes: list[int], directory: Path) -> None:
    """Prints the measurements of the tokenizer `name` on the corpus in `paths`."""
    tokenizer = find_tokenizer(name)
    with tempfile.TemporaryDirectory(dir=directory) as cache_name:
        load = functools.partial(measure_load, tokenizer, cache_directory=Path(cache_name))
        full_load = run_in_new_process(functools.partial(load, paths))
        cached_load = run_in_new_process(functools.partial(load, paths))
    with tempfile.TemporaryDirectory(dir=directory) as cache_name:
        tenth_paths = paths[: max(1, len(paths) // 10)]
        tenth_load = run_in_new_process(functools.partial(measure_load, tokenizer, tenth_paths, Path(cache_name)))
    rate = sum(text_sizes) / full_load.seconds
    cpu_rate = sum(text_sizes) / full_load.cpu_seconds
    print(name)
    print(f"  load       {full_load.seconds:.1f} s, {rate / 1e6:.1f} MB/s, {cpu_rate / 1e6:.1f} MB per CPU second")
    print(f"  peak       {full_load.peak_bytes / 1e6:,.0f} MB")
    print(f"  a tenth    {tenth_load.seconds:.1f} s, {tenth_load.seconds / full_load.seconds:.1%} of the time")
    print(f"  cache hit  {cached_load.seconds:.2f} s", flush=True)
    if tokenizer not in ("bytes", "bpe"):
        measurements = [
            run_in_new_process(functools.partial(measure_bare_rates, tokenizer, paths, batch_size))
            for batch_size in _BARE_BATCH_SIZES
        ]
        bare_rate, bare_cpu_rate = np.max(measurements, axis=0)
        print(f"  bare       {bare_rate / 1e6:.1f} MB/s, {bare_cpu_rate / 1e6:.1f} MB per CPU second")
        print(f"  ratio      {rate / bare_rate:.0%}, and {cpu_rate / bare_cpu_rate:.0%} by CPU time")
        script_seconds = run_in_new_process(functools.partial(measure_script_seconds, tokenizer, tenth_paths))
        script_rate = sum(text_sizes[: len(tenth_paths)]) / script_seconds
        print(f"  script     {script_rate / 1e6:.1f} MB/s; the ratio to it is {rate / script_rate:.0%}", flush=True)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--megabytes", type=float, default=200, help="the total size of the Parquet files")
    parser.add_argument("--file-count", type=int, default=200)
    parser.add_argument("--row-chars", type=int, default=3000, help="the mean length of a row")
    parser.add_argument(
        "--tokenizers",
        nargs="+",
        default=["HuggingFaceTB/SmolLM2-135M-Instruct"],
        help="Hub models, tokenizer.json files, bytes or bpe",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ["MOE_CACHE_DIR"] = str(directory / "cache")
        paths = [directory / f"{index:05}.parquet" for index in range(options.file_count)]
        file_bytes = options.megabytes * 1e6 / options.file_count
        write_files = functools.partial(write_corpus, options.files, paths, file_bytes, options.row_chars)
        text_sizes = run_in_new_process(write_files)
        parquet_bytes = sum(path.stat().st_size for path in paths)
        print(
            f"{len(paths):,} files, {parquet_bytes / 1e6:,.0f} MB of Parquet, {sum(text_sizes) / 1e6:,.0f} MB of text"
        )
        for name in options.tokenizers:
            report_tokenizer(name, paths, text_sizes, directory)


if __name__ == "__main__":
    main()
