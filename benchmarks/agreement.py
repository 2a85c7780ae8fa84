"""Compares a pretrained model's tokens, logits, routing and greedy text with transformers', both in float32.

    python benchmarks/agreement.py FILE... [--model ID] [--tokens N]

Each .txt or .jsonl file gives one prompt. The exit code is 1 if the two disagree.
"""

import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers
from arguments import build_parser

import moe
from moe.checkpointing.huggingface.pretrained import open_pretrained
from moe.data.formats import is_text_file
from moe.data.readers import read_records, read_text_blocks
from moe.data.sources import resolve_data_sources
from moe.report.tables import Document, Table, print_document

NEW_TOKENS = 64
LOGIT_TOLERANCE = 1e-3  # relative to the largest logit
TIE_TOLERANCE = 1e-3  # between the router logits of the last selected expert and the first unselected one
COLUMNS = ["file", "tokens", "same ids", "logit error", "different experts", "their largest gap", "same greedy text"]


class Reference(NamedTuple):
    """The reference outputs of the transformers model for one prompt."""

    prompt: str
    token_ids: list[int]
    logits_TV: np.ndarray
    router_logits_LTE: np.ndarray
    continuation: list[int]


class Comparison(NamedTuple):
    cells: list[str]
    is_match: bool


def iter_text(path: Path) -> Iterator[str]:
    config = moe.DataConfig()
    if is_text_file(path):
        return read_text_blocks(path, config)
    return (f"{record.question or ''}\n{record.text}\n".lstrip() for record in read_records(path, config))


def read_prompt(path: Path, tokenizer: transformers.PreTrainedTokenizerBase, max_tokens: int) -> str:
    """Returns the longest prefix of the text in `path` that has at most `max_tokens` tokens."""
    text = ""
    for block in iter_text(path):
        text += block
        offsets = tokenizer(text, return_offsets_mapping=True).offset_mapping
        if len(offsets) > max_tokens:
            return text[: offsets[max_tokens][0]]
    return text


def get_model_directory(name: str) -> Path:
    """Returns the directory that `moe.load(name)` reads, so that transformers reads the same files."""
    return open_pretrained(name).tensors["embedding"][0].file.parent


def load_reference_model(name: str) -> tuple[Any, list[np.ndarray]]:
    """Returns transformers' model for `name` in float32, and a list to which each of its routers appends its logits."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        get_model_directory(name), dtype=torch.float32, experts_implementation="eager"
    )
    router_logits: list[np.ndarray] = []

    def record_logits(router: torch.nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        router_logits.append((inputs[0].flatten(0, -2) @ router.weight.T).numpy())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_pre_hook(record_logits)
    return model, router_logits


@torch.inference_mode()
def compute_references(name: str, paths: list[Path], max_tokens: int) -> list[Reference]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(get_model_directory(name))
    model, router_logits = load_reference_model(name)
    references = []
    for path in paths:
        prompt = read_prompt(path, tokenizer, max_tokens)
        inputs = tokenizer(prompt, return_tensors="pt")
        router_logits.clear()
        logits_TV = model(**inputs).logits[0].numpy()
        router_logits_LTE = np.array(router_logits)
        token_ids = inputs.input_ids[0].tolist()
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, repetition_penalty=1.0)
        continuation = output[0, len(token_ids) :].tolist()
        references.append(Reference(prompt, token_ids, logits_TV, router_logits_LTE, continuation))
    return references


@jax.jit
def compute_logits_and_experts(model: moe.Transformer, token_ids_T: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    output = model(token_ids_T[None])
    return output.logits[0], [routing.experts[0] for routing in output.routings]


def compare_outputs(model: moe.Transformer, reference: Reference) -> Comparison:
    has_same_ids = model.tokenizer.encode_prompt(reference.prompt).tolist() == reference.token_ids
    logits_TV, topk_ids_LTK = jax.device_get(compute_logits_and_experts(model, np.array(reference.token_ids)))
    logit_error = np.abs(logits_TV - reference.logits_TV).max() / np.abs(reference.logits_TV).max()
    gaps = np.zeros(0)
    if topk_ids_LTK:  # the reference's kth-highest logit minus its logit for moe's lowest-ranked expert
        lowest_logit_LT = np.take_along_axis(reference.router_logits_LTE, np.array(topk_ids_LTK), -1).min(-1)
        gaps = np.sort(reference.router_logits_LTE)[..., -model.config.moe.k] - lowest_logit_LT
    omitted_ids = {*model.tokenizer.eos_token_ids, *model.tokenizer.special_token_ids}
    expected_ids = [token for token in reference.continuation if token not in omitted_ids]
    has_same_text = moe.generate(model, reference.prompt, max_tokens=NEW_TOKENS) == model.tokenizer.decode(expected_ids)
    cells = [
        f"{len(reference.token_ids):,}",
        "yes" if has_same_ids else "no",
        f"{logit_error:.1e}",
        f"{np.count_nonzero(gaps):,} of {gaps.size:,}",
        f"{gaps.max():.1e}" if gaps.any() else "–",
        f"{'yes' if has_same_text else 'no'}, {len(reference.continuation)} tokens",
    ]
    is_within_tolerance = logit_error < LOGIT_TOLERANCE and gaps.max(initial=0) < TIE_TOLERANCE
    return Comparison(cells, bool(has_same_ids and has_same_text and is_within_tolerance))


def main() -> int:
    parser = build_parser(__doc__, reads_files=True)
    parser.add_argument("--tokens", type=int, default=2000)
    options = parser.parse_args()
    paths = [path for source in resolve_data_sources(options.files, "test") for path in source.files]
    references = compute_references(options.model, paths, options.tokens)
    gc.collect()
    jax.config.update("jax_default_matmul_precision", "highest")
    model = moe.load(options.model, "float32")
    comparisons = [compare_outputs(model, reference) for reference in references]
    rows = [[path.name, *comparison.cells] for path, comparison in zip(paths, comparisons, strict=True)]
    versions = f"jax {jax.__version__}, transformers {transformers.__version__}"
    print_document(Document(options.model, [versions], [Table("Agreement in float32", COLUMNS, rows)]))
    return 0 if all(comparison.is_match for comparison in comparisons) else 1


if __name__ == "__main__":
    sys.exit(main())
