"""Tests whether an expert is needed: clusters its activations into topics, and measures the loss with it masked."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moe.analysis.ablation import (
    ACTIVATION_WINDOW,
    apply_expert_mask,
    assign_tokens_to_activations,
    estimate_ablation_cost,
    is_significantly_above,
)
from moe.analysis.calibration import CalibrationSet, DefaultBySize, TokenChunk, open_calibration_set
from moe.analysis.clustering import cluster_activations, sort_by_centroid_distance
from moe.analysis.profiling import classify_expert_load
from moe.analysis.records import AblationTest, ChunkRecord, DiagnosisRecord, OverallAblationTest, Topic
from moe.analysis.results import Diagnosis
from moe.analysis.token_evaluation import TokenResults, evaluate_tokens
from moe.analysis.validation import DEFAULT_MARGIN, check_layer_and_experts, get_model_config
from moe.config.validation import NonNegativeFloat, validate_value
from moe.data.dataset import get_counted_mask
from moe.data.sources import Paths
from moe.errors import InputError
from moe.model.transformer import Transformer
from moe.report.progress import ProgressCallback, show_progress
from moe.routing.records import RouterOverrides
from moe.routing.thresholds import MIN_MEAN_TOKENS_PER_EXPERT
from moe.tokenization.token_spans import decode_token_context, format_token_name

MAX_ACTIVATIONS = 1000
MIN_DOCUMENTS = 8  # the spread of fewer documents is too uncertain to support a verdict
_TEST_TOKEN_LIMITS = DefaultBySize(large_model=4096, small_model=65_536)
_EXAMPLES_PER_TOPIC = 5
_TOKENS_PER_TOPIC = 6


class _Activation(NamedTuple):
    """A token that was routed to the diagnosed expert."""

    priority: float  # uniformly random; the sample contains the activations with the highest priorities
    chunk_id: int
    position: int
    chunk: TokenChunk
    router_input_D: np.ndarray


class _ExpertUsage(NamedTuple):
    """Where the diagnosed expert is used in a calibration set."""

    activations: list[_Activation]  # a uniform sample of at most `MAX_ACTIVATIONS`, in chunk order
    chunk_lengths: np.ndarray  # by chunk id, the length that covers the last activation's window; 0 without one
    load_E: np.ndarray  # the tokens of each expert in the layer


class _AblationResult(NamedTuple):
    """The effect of masking an expert, overall and per topic, with the test set that it was measured on."""

    test: OverallAblationTest | None
    topics: list[Topic]
    test_chunks: list[TokenChunk]


def find_least_loaded_expert(
    model: Transformer,
    calibration_set: CalibrationSet,
    layer: int | None,
    expert: int | None,
    on_progress: ProgressCallback,
) -> tuple[int, int]:
    """Returns the least loaded enabled (layer, expert) pair that matches the filters `layer` and `expert`.

    None matches any index. Experts with enough activations for an ablation test take precedence over the others.
    """
    layers = model.config.moe_layers
    matches_layer_L = np.array([layer in (None, candidate) for candidate in layers])
    matches_expert_E = np.array([expert in (None, candidate) for candidate in range(model.config.moe.num_experts)])
    enabled_LE = np.array([router.enabled for router in model.routers])
    is_candidate_LE = enabled_LE & matches_layer_L[:, None] & matches_expert_E
    if not is_candidate_LE.any():
        location = "every layer" if layer is None else f"layer {layer}"
        raise InputError(f"expert {expert} is masked in {location}")
    load_LE = np.zeros(is_candidate_LE.shape, np.int64)
    if is_candidate_LE.sum() > 1:
        load_LE = calibration_set.count_tokens_per_expert(
            model, last_layer=layer, task="finding the least loaded expert", on_progress=on_progress
        )
    is_testable_LE = is_candidate_LE & (load_LE >= MIN_MEAN_TOKENS_PER_EXPERT)
    if is_testable_LE.any():
        is_candidate_LE = is_testable_LE
    flat_index = np.where(is_candidate_LE, load_LE, np.inf).argmin()
    moe_layer_index, expert_id = np.unravel_index(flat_index, load_LE.shape)
    return layers[moe_layer_index], int(expert_id)


def _collect_activations(
    model: Transformer, calibration_set: CalibrationSet, layer: int, expert: int, on_progress: ProgressCallback
) -> _ExpertUsage:
    """Runs `model` up to `layer`, and reservoir-samples the tokens of `calibration_set` that are routed to `expert`."""
    model = model.with_router_overrides(lambda _: RouterOverrides(return_inputs=True))
    rng = np.random.default_rng(0)
    heap: list[_Activation] = []
    chunk_lengths = np.zeros(calibration_set.chunk_count, np.int32)
    load_E = np.zeros(model.config.moe.num_experts, np.int64)
    for batch, chunks in calibration_set.iter_batches(task="collecting activations", on_progress=on_progress):
        routing = model.compute_routings(batch.inputs, batch.attention_mask, layer)[-1]
        is_counted_BTK = np.asarray(routing.kept) & get_counted_mask(batch, chunks)[..., None]
        expert_ids_BTK = np.asarray(routing.experts)
        load_E += np.bincount(expert_ids_BTK[is_counted_BTK], minlength=len(load_E))
        is_routed_BT = ((expert_ids_BTK == expert) & is_counted_BTK).any(-1)
        inputs_RD = np.asarray(routing.inputs)[is_routed_BT]
        for (row, position), input_D in zip(np.argwhere(is_routed_BT).tolist(), inputs_RD, strict=True):
            chunk = chunks[row]
            chunk_lengths[chunk.chunk_id] = position + 1 + ACTIVATION_WINDOW
            heapq.heappush(heap, _Activation(rng.random(), chunk.chunk_id, position, chunk, input_D.astype(np.float32)))
            if len(heap) > MAX_ACTIVATIONS:
                heapq.heappop(heap)
    activations = sorted(heap, key=lambda activation: (activation.chunk_id, activation.position))
    return _ExpertUsage(activations, chunk_lengths, load_E)


def _select_uniform_chunks(calibration_set: CalibrationSet, usage: _ExpertUsage, token_budget: int) -> list[TokenChunk]:
    """Returns a uniform sample of the chunks with an activation, each truncated after its last activation window.

    The sample fills `token_budget`, and exceeds it if that is necessary to cover `MIN_DOCUMENTS`.
    """
    chunks = []
    document_ids: set[int] = set()
    for chunk in calibration_set:
        if token_budget <= 0 and len(document_ids) >= MIN_DOCUMENTS:
            break
        is_needed = token_budget > 0 or chunk.document_id not in document_ids
        if is_needed and usage.chunk_lengths[chunk.chunk_id]:
            chunks.append(chunk.truncate(usage.chunk_lengths[chunk.chunk_id]))
            document_ids.add(chunk.document_id)
            token_budget -= len(chunks[-1].ids)
    return chunks


def _select_topic_chunks(
    usage: _ExpertUsage, topic_R: np.ndarray, uniform_chunks: Sequence[TokenChunk], token_budget: int
) -> list[TokenChunk]:
    """Returns further chunks for `token_budget`, each for the topic with the fewest activations in the test set."""
    chunk_id_R = np.array([activation.chunk_id for activation in usage.activations])
    is_tested_R = np.isin(chunk_id_R, [chunk.chunk_id for chunk in uniform_chunks])
    chunks = []
    while token_budget > 0 and not is_tested_R.all():
        tested_count_R = np.bincount(topic_R, is_tested_R)[topic_R]
        chunk = usage.activations[np.where(is_tested_R, np.inf, tested_count_R).argmin()].chunk
        chunks.append(chunk.truncate(usage.chunk_lengths[chunk.chunk_id]))
        is_tested_R |= chunk_id_R == chunk.chunk_id
        token_budget -= len(chunks[-1].ids)
    return chunks


def _compare_losses(unmasked: TokenResults, masked: TokenResults, activation_T: np.ndarray) -> AblationTest:
    """Compares the `masked` and `unmasked` losses of the tokens that `activation_T` assigns to an activation."""
    is_scored_T = unmasked.loss_mask_T & (activation_T >= 0)
    loss = None
    masked_loss = None
    if is_scored_T.any():
        loss = unmasked.loss_T[is_scored_T].mean()
        masked_loss = masked.loss_T[is_scored_T].mean()
    cost = estimate_ablation_cost(unmasked, masked.loss_T - unmasked.loss_T, activation_T)
    return {"loss": loss, "masked_loss": masked_loss, **cost}


def _count_token_names(model: Transformer, members: Sequence[_Activation]) -> list[tuple[str, int]]:
    """Returns the name and the count of the most frequent token ids in `members`."""
    token_ids = [int(member.chunk.ids[member.position]) for member in members]
    counts = []
    for token_id, count in Counter(token_ids).most_common(_TOKENS_PER_TOPIC):
        example = members[token_ids.index(token_id)]
        counts.append((format_token_name(model.tokenizer, example.chunk.ids, example.position), count))
    return counts


def _describe_topic(
    model: Transformer,
    domain_names: Sequence[str],
    activations: Sequence[_Activation],
    member_indices: np.ndarray,
    test: AblationTest,
) -> Topic:
    inputs_RD = np.array([activation.router_input_D for activation in activations])
    members = [activations[index] for index in sort_by_centroid_distance(inputs_RD, member_indices)]
    examples = [decode_token_context(model.tokenizer, member.chunk.ids, member.position) for member in members]
    return Topic(
        size=len(members),
        tokens=_count_token_names(model, members),
        domains=Counter(domain_names[member.chunk.domain] for member in members).most_common(),
        examples=list(dict.fromkeys(examples))[:_EXAMPLES_PER_TOPIC],
        test=test,
    )


def _run_ablation(
    model: Transformer,
    calibration_set: CalibrationSet,
    usage: _ExpertUsage,
    layer: int,
    expert: int,
    on_progress: ProgressCallback,
) -> _AblationResult:
    """Clusters the activations in `usage` into topics, and evaluates a test set with and without `expert`."""
    activations = usage.activations
    if not activations:
        return _AblationResult(test=None, topics=[], test_chunks=[])
    topic_R = cluster_activations(np.array([activation.router_input_D for activation in activations]))
    token_budget = _TEST_TOKEN_LIMITS.get_value(model)
    uniform_chunks = _select_uniform_chunks(calibration_set, usage, token_budget)
    chunks = uniform_chunks + _select_topic_chunks(usage, topic_R, uniform_chunks, token_budget // 2)
    unmasked = evaluate_tokens(model, calibration_set, "evaluating the test set", on_progress, chunks=chunks)
    masked_model = apply_expert_mask(model, [(layer, expert)])
    masked = evaluate_tokens(masked_model, calibration_set, "evaluating the masked model", on_progress, chunks=chunks)

    topic_by_location = {
        (activation.chunk_id, activation.position): topic
        for activation, topic in zip(activations, topic_R, strict=True)
    }
    locations = zip(unmasked.chunk_id_T, unmasked.position_T, strict=True)
    topic_T = np.array([topic_by_location.get(location, -1) for location in locations])
    activation_T = assign_tokens_to_activations(unmasked, model.config.moe_layers.index(layer), expert)
    topics = []
    for topic in range(topic_R.max() + 1):
        topic_test = _compare_losses(unmasked, masked, np.where(topic_T[activation_T] == topic, activation_T, -1))
        member_indices = np.flatnonzero(topic_R == topic)
        topics.append(_describe_topic(model, calibration_set.domain_names, activations, member_indices, topic_test))
    # The chunks that were added for small topics would bias the overall mean.
    is_uniform_T = np.isin(unmasked.chunk_id_T, [chunk.chunk_id for chunk in uniform_chunks])
    test: OverallAblationTest = {
        **_compare_losses(unmasked, masked, np.where(is_uniform_T, activation_T, -1)),
        "passages": len(chunks),
        "tokens": len(activation_T),
    }
    return _AblationResult(test, topics, chunks)


def _decide_unused_verdict(mean_load: float, document_count: int) -> tuple[str, str]:
    """Returns the verdict and its reason for an expert that received no token of `document_count` documents."""
    if mean_load < MIN_MEAN_TOKENS_PER_EXPERT or document_count < MIN_DOCUMENTS:
        return "inconclusive", "no token was routed to it, but in so little text that may be chance; use more text"
    return "redundant", "no token of this text was routed to it, which says nothing of other text"


def _is_costly(test: AblationTest, margin: float) -> bool:
    """Returns whether `test` covers `MIN_DOCUMENTS`, and its interval lies above `margin`."""
    return test["documents"] >= MIN_DOCUMENTS and is_significantly_above(test, margin)


def _decide_verdict(test: AblationTest, topics: Sequence[Topic], margin: float) -> tuple[str, str]:
    """Returns the verdict and its reason, from the intervals of the overall `test` and of the `topics`."""
    threshold = f"{margin:g} nats per activation"
    if _is_costly(test, margin):
        return "needed", f"masking it adds more than {threshold}"
    costly_topics = [str(index) for index, topic in enumerate(topics) if _is_costly(topic["test"], margin)]
    if costly_topics:
        return "needed", f"masking it adds more than {threshold} in topic {', '.join(costly_topics)}"
    if test["loss"] is None:
        return "inconclusive", "no scored token follows its activations; use text in which one does"
    if test["interval"] is None or test["documents"] < MIN_DOCUMENTS:
        return "inconclusive", (
            f"a verdict needs activations in {MIN_DOCUMENTS} distinct documents or segments of a document, and this "
            f"text has them in {test['documents']}; use more text"
        )
    if test["interval"][1] > margin:
        return "inconclusive", f"the interval of the added loss contains the margin of {threshold}; use more text"
    uncertain_topics = [
        str(index)
        for index, topic in enumerate(topics)
        if topic["test"]["added_loss"] > margin or not topic["test"]["activations"]
    ]
    if uncertain_topics:
        return "inconclusive", (
            f"masking it may add more than {threshold} in topic {', '.join(uncertain_topics)}; "
            "use more text of that topic"
        )
    return "redundant", f"masking it adds at most {threshold}"


def diagnose(
    model: Transformer,
    files: Paths = (),
    layer: int | None = None,
    expert: int | None = None,
    *,
    margin: float = DEFAULT_MARGIN,
    max_tokens: int | str | None = None,
    context: int | None = None,
    name: str | None = None,
    quiet: bool = False,
) -> Diagnosis:
    """Tests by ablation whether one expert is "needed" or "redundant" on `files`.

    The expert is needed if the 95% confidence interval of the loss that masking it adds lies above `margin`, overall or
    in a topic. It is redundant if the overall interval and every topic's mean lie below `margin`. Otherwise, and with
    activations in fewer than 8 documents, the verdict is "inconclusive".

    Args:
        model: A model with at least one MoE layer.
        files: One `[NAME=]PATH` per domain, as in `moe.evaluate`. A model of the built-in task takes none.
        layer: The expert's layer, counted from 0 with dense layers included. The default searches every MoE layer.
        expert: The expert's index. The default is the least loaded expert.
        margin: The maximum loss increase for a "redundant" verdict, in nats per activation.
        max_tokens: The token count over all files, or "all". The default is 20,000 for a model of over 100M
            parameters, and all tokens for a smaller one.
        context: The maximum chunk length. The default is the window of `moe eval`.
        name: The model's name in the report.
        quiet: Whether to hide the progress display.

    Returns:
        The diagnosis. `diagnosis[key]` reads an entry of diagnosis.json, such as "verdict" or "reason".
    """
    check_layer_and_experts(get_model_config(model), layer, expert)
    validate_value("margin", margin, NonNegativeFloat)
    calibration_set = open_calibration_set(model, files, max_tokens, context)
    with show_progress(quiet) as on_progress:
        layer, expert = find_least_loaded_expert(model, calibration_set, layer, expert, on_progress)
        usage = _collect_activations(model, calibration_set, layer, expert, on_progress)
        ablation = _run_ablation(model, calibration_set, usage, layer, expert, on_progress)
    load_E = usage.load_E
    enabled_E = np.asarray(model.routers[model.config.moe_layers.index(layer)].enabled)
    mean_load = load_E[enabled_E].mean()
    if ablation.test is None:
        verdict, reason = _decide_unused_verdict(mean_load, calibration_set.document_count)
    else:
        verdict, reason = _decide_verdict(ablation.test, ablation.topics, margin)
    record: DiagnosisRecord = {
        "model": name,
        "layer": layer,
        "expert": expert,
        "verdict": verdict,
        "reason": reason,
        "margin": margin,
        **calibration_set.get_summary(),
        "count": load_E[expert],
        "load": load_E[expert] / (mean_load or 1),
        "status": classify_expert_load(load_E[expert], mean_load, enabled=True),
        "activations": len(usage.activations),
        "test": ablation.test,
        "topics": ablation.topics,
        "test_set": [ChunkRecord(domain=chunk.domain, ids=chunk.ids.tolist()) for chunk in ablation.test_chunks],
    }
    return Diagnosis.from_record(record)
