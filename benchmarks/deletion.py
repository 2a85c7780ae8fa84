"""Does deleting the tokens with the highest attributions lower the selection margin more than deleting random ones?

    python benchmarks/deletion.py FILE... [--model ID] [--texts N]

Each text is the first 30 tokens of a chunk. The texts are spread over the layers from first to last, and the expert is
the one with the highest mean selection score. Each text is explained twice: as the mean over its tokens, and at its
last token.
"""

import itertools
import time
from collections.abc import Sequence

import numpy as np
import scipy.stats
from arguments import build_parser

import moe
from moe.analysis.calibration import open_calibration_set
from moe.report.tables import Document, Table, print_document
from moe.tokenization.token_spans import decode_token_spans

TOKENS_PER_TEXT = 30


def sample_texts(model: moe.Transformer, files: Sequence[str], text_count: int) -> list[str]:
    """Returns the text prefixes of up to `text_count` chunks, drawn round-robin from `files`."""
    calibration_set = open_calibration_set(model, files, 512 * text_count, overlap=False)
    texts_by_domain: list[list[str]] = [[] for _ in calibration_set.domain_names]
    for chunk in calibration_set:
        if len(chunk.ids) > TOKENS_PER_TEXT:
            spans = decode_token_spans(model.tokenizer, chunk.ids[:TOKENS_PER_TEXT].tolist(), is_excerpt=True)
            texts_by_domain[chunk.domain].append("".join(span.text for span in spans))
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*texts_by_domain))
    return [text for text in interleaved if text is not None][:text_count]


def measure_deletions(model: moe.Transformer, texts: Sequence[str], token: int | None) -> list[str]:
    """Explains `token` in each of `texts`, and returns the table cells that summarize the deletion tests."""
    layers = model.config.moe_layers
    moe_layer_indices = np.linspace(0, len(layers) - 1, len(texts)).round().astype(int)
    margin_drops = []
    relative_errors = []
    durations = []
    for text, moe_layer_index in zip(texts, moe_layer_indices, strict=True):
        start_time = time.perf_counter()
        attribution = moe.attribute(model, text, layers[moe_layer_index], token=token, quiet=True)
        durations.append(time.perf_counter() - start_time)
        margin = attribution["margin"]
        margins_after = [(deletion["top"], np.mean(deletion["random"])) for deletion in attribution["deletions"]]
        margin_drops.append(margin["value"] - np.mean(margins_after, 0))
        relative_errors.append(abs(margin["completeness_error"]) / np.abs(margin["attributions"]).sum())
    top_drops, random_drops = np.transpose(margin_drops)
    interval = scipy.stats.ttest_rel(top_drops, random_drops).confidence_interval()
    return [
        *(f"{drops.mean():+.3f} ± {drops.std(ddof=1):.3f}" for drops in (top_drops, random_drops)),
        f"{interval.low:+.3f} to {interval.high:+.3f}",
        f"{np.sum(top_drops > random_drops)} of {len(texts)}",
        f"{np.median(relative_errors):.1%} ({max(relative_errors):.1%})",
        f"{np.median(durations):.0f} ({max(durations):.0f})",
    ]


def main() -> None:
    parser = build_parser(__doc__, reads_files=True)
    parser.add_argument("--texts", type=int, default=12, help="the number of texts to explain")
    options = parser.parse_args()
    model = moe.load(options.model)
    texts = sample_texts(model, options.files, options.texts)
    rows = [
        ["mean over the text", *measure_deletions(model, texts, token=None)],
        ["last token", *measure_deletions(model, texts, token=-1)],
    ]
    header = ["explained", "top", "random", "difference (95% CI)", "top is larger", "completeness error", "seconds"]
    note = (
        "Each drop is the mean over deleting 10, 20 and 30% of the tokens. "
        "The last two columns give the median (and the maximum)."
    )
    print_document(Document(options.model, [], [Table("Drop in the selection margin", header, rows, note)]))


if __name__ == "__main__":
    main()
