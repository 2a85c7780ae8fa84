"""Compares the loss of `moe eval` with that of transformers on the same windows, both in float32.

    python benchmarks/eval_agreement.py MODEL FILE...

Each file is one UTF-8 document, whatever its extension. The reference shares no code with the package: it tokenizes
and selects windows by the rule in docs/data.md. The exit code is 1 if a loss or a token count differs.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from arguments import build_parser

MAX_WINDOW = 2048
TOLERANCE = 1e-4  # in nats per token


class Score(NamedTuple):
    loss: float
    token_count: int


def iter_windows(
    tokenizer: transformers.PreTrainedTokenizerBase, text: str, window_length: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the inputs of each window of `text`, and the targets that its last positions are scored on."""
    text_ids = tokenizer(text, add_special_tokens=False).input_ids
    prompt_ids = tokenizer(text).input_ids
    prefix_ids = prompt_ids[: len(prompt_ids) - len(text_ids)]
    if not prefix_ids:
        yield [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id], text_ids[:1]
    input_count = len(prompt_ids) - 1
    last_start = max(0, input_count - window_length)
    next_target = max(1, len(prefix_ids))
    for start in [*range(0, last_start, window_length // 2), last_start]:
        end = min(start + window_length, input_count)
        yield prefix_ids + prompt_ids[start + len(prefix_ids) : end], prompt_ids[next_target : end + 1]
        next_target = end + 1


@torch.inference_mode()
def compute_reference_scores(model_name: str, paths: Sequence[Path]) -> list[Score]:
    """Returns the score of each of `paths` under the transformers model `model_name`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, experts_implementation="eager"
    )
    window_length = min(model.config.max_position_embeddings, MAX_WINDOW)
    scores = []
    for path in paths:
        losses = []
        for inputs, targets in iter_windows(tokenizer, path.read_text(encoding="utf-8-sig"), window_length):
            logits_TV = model(torch.tensor([inputs]), use_cache=False).logits[0, -len(targets) :]
            losses += torch.nn.functional.cross_entropy(logits_TV, torch.tensor(targets), reduction="none").tolist()
        scores.append(Score(sum(losses) / len(losses), len(losses)))
    return scores


def run_eval_command(model_name: str, paths: Sequence[Path]) -> list[Score]:
    """Returns the score that `moe eval` prints for each of `paths`. Its process frees the weights when it exits."""
    with tempfile.TemporaryDirectory() as directory:
        copies = [shutil.copyfile(path, f"{directory}/{index}.txt") for index, path in enumerate(paths)]
        command = [sys.executable, "-m", "moe", "eval", model_name, *copies, "--dtype", "float32", "--json"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return [Score(scores["loss"], scores["tokens"]) for scores in json.loads(output)["domains"].values()]


def main() -> int:
    parser = build_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face model id or directory")
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    actual_scores = run_eval_command(options.model, options.files)
    expected_scores = compute_reference_scores(options.model, options.files)

    print("| file | tokens | moe eval | transformers | difference |\n| --- | --- | --- | --- | --- |")
    exit_code = 0
    for path, actual, expected in zip(options.files, actual_scores, expected_scores, strict=True):
        difference = abs(actual.loss - expected.loss)
        print(f"| {path.name} | {actual.token_count} | {actual.loss:.6f} | {expected.loss:.6f} | {difference:.1e} |")
        if actual.token_count != expected.token_count or not difference <= TOLERANCE:
            print(f"{path}: expected {expected}; got {actual}", file=sys.stderr)
            exit_code = 1
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
