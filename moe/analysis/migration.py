"""Converts the records of an earlier format to the current one, for rendering."""

import copy

import numpy as np

from moe.analysis.integrated_gradients import compute_error_scale
from moe.analysis.records import AttributionRecord, TokenSpanRecord
from moe.analysis.validation import COMPLETENESS_TOLERANCE
from moe.tokenization.token_spans import TokenSpan, merge_spans_into_words


def migrate_attribution_record(record: AttributionRecord) -> AttributionRecord:
    """Returns `record` in the current format. Format 1 has no words, and adds the baseline value to the tokens."""
    if record["format"] > 1:
        return record
    record = copy.deepcopy(record)
    words = merge_spans_into_words([TokenSpan(**piece) for piece in record["pieces"]])
    record["words"] = [TokenSpanRecord(text=word.text, begin=word.begin, end=word.end) for word in words]
    record["method"] = record["method"].replace(" The tokens share the value at that baseline equally.", "")
    record["converged"] = True
    attributed_count = len(record["tokens"]) if record["token"] is None else record["token"] + 1
    for output in (record["margin"], record["lead"]):
        attribution_T = np.array(output["attributions"])
        attribution_T[:attributed_count] -= output["baseline"] / attributed_count
        output["attributions"] = attribution_T.tolist()
        output["word_attributions"] = [float(attribution_T[word.begin : word.end].sum()) for word in words]
        if abs(output["completeness_error"]) >= COMPLETENESS_TOLERANCE * compute_error_scale(attribution_T):
            record["converged"] = False
    return record
