"""Builds the tables of an attribution record, for the terminal and the HTML report."""

from collections.abc import Sequence

import numpy as np

from moe.analysis.integrated_gradients import compute_error_scale
from moe.analysis.records import AttributionRecord, OutputAttribution, TokenSpanRecord
from moe.analysis.tables import EMPTY_CELL, format_title, quote_text
from moe.analysis.validation import COMPLETENESS_TOLERANCE
from moe.report.tables import Document, Table

_TOP_WORD_COUNT = 5


def _format_top_words(output: OutputAttribution, words: Sequence[TokenSpanRecord]) -> str:
    top_words = sorted(zip(output["word_attributions"], words, strict=True), key=lambda item: -item[0])
    cells = [f"{quote_text(word['text'])} {value:+.3f}" for value, word in top_words[:_TOP_WORD_COUNT] if value > 0]
    return ", ".join(cells) or EMPTY_CELL


def _format_attribution_row(label: str, output: OutputAttribution, words: Sequence[TokenSpanRecord]) -> list[str]:
    error = output["completeness_error"]
    return [
        label,
        f"{output['value']:+.3f}",
        f"{output['baseline']:+.3f}",
        f"{sum(output['attributions']):+.3f}",
        f"{error:+.3f} ({abs(error) / compute_error_scale(output['attributions']):.1%})",
        _format_top_words(output, words),
    ]


def _build_attribution_table(record: AttributionRecord) -> Table:
    rows = [
        _format_attribution_row(f"expert {record['expert']}'s selection margin", record["margin"], record["words"]),
        _format_attribution_row(f"its lead over expert {record['versus']}", record["lead"], record["words"]),
    ]
    header = ["output", "value", "at the baseline", "sum of attributions", "completeness error", "top words"]
    note = (
        "The margin is the expert's selection score minus that of the expert that would replace it, so it is positive "
        "where the expert is selected. The value at the baseline is common to all tokens, and is attributed to none. "
        "The completeness error is that value plus the attributions minus the output's value, and also as a percentage "
        "of the attributions' absolute sum."
    )
    return Table("Attribution", header, rows, note)


def _build_deletion_table(record: AttributionRecord) -> Table:
    margin = record["margin"]["value"]
    rows = [
        [
            str(deletion["deleted"]),
            f"{deletion['top'] - margin:+.3f}",
            f"{np.mean(deletion['random']) - margin:+.3f} ± {np.std(deletion['random'], ddof=1):.3f}",
        ]
        for deletion in record["deletions"]
    ]
    note = (
        "The change in the margin after the deletion. If the attributions are faithful, the top tokens lower it more."
    )
    return Table("Deletion test", ["tokens deleted", "top tokens", "random tokens"], rows, note)


def _build_audit_table(record: AttributionRecord) -> Table:
    expert_bias, versus_bias = record["bias"]
    biases = f"{expert_bias:+.4f} for expert {record['expert']}, {versus_bias:+.4f} for expert {record['versus']}"
    rows = [
        ["model", record["model"] or "passed in Python"],
        ["fingerprint (SHA-256)", record["fingerprint"]],
        ["computed", f"in {record['dtype']}, with {record['environment']}"],
        ["expert bias", biases],
        ["method", record["method"]],
        ["to reproduce", record["command"]],
    ]
    return Table("Audit record", ["", ""], rows)


def _format_attribution_summary(record: AttributionRecord) -> str:
    expert = record["expert"]
    tokens = record["tokens"]
    routed_positions = [position for position, token in enumerate(tokens) if expert in token["experts"]]
    summary = f"In layer {record['layer']}, {len(routed_positions)} of {len(tokens)} tokens selected expert {expert}."
    if record["token"] is None:
        return f"{summary} The attribution is of the mean over all tokens."
    outcome = "did" if record["token"] in routed_positions else "did not"
    return f"{summary} The attribution is of token {record['token']}, which {outcome}."


def build_attribution_document(record: AttributionRecord) -> Document:
    """Returns a document with the attribution totals, the deletion test and the audit details of `record`."""
    tables = [_build_attribution_table(record)]
    if record["deletions"]:
        tables.append(_build_deletion_table(record))
    tables.append(_build_audit_table(record))
    title = format_title(f"Attribution for expert {record['expert']} of layer {record['layer']}", record["model"])
    paragraphs = [_format_attribution_summary(record)]
    if not record["converged"]:
        paragraphs.append(
            f"These attributions are unreliable: with {record['steps']} points, the integration error is not under "
            f"{COMPLETENESS_TOLERANCE:.0%}. Raise --steps."
        )
    return Document(title, paragraphs, tables)
