"""Computes the log-likelihoods of continuations. Each distinct prefix runs once, and only scored nodes get logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe.data.windows import round_up_to_power_of_two
from moe.distributed.memory import check_memory
from moe.distributed.sharding import constrain_sharding
from moe.errors import InputError
from moe.evaluation.prefix_tree import KEY_BLOCK_SIZE, PathKVCache, PrefixTree, build_prefix_tree
from moe.model.kv_cache import KVCache, get_kv_bytes_per_token
from moe.model.transformer import Transformer

_MIN_CHUNK_SIZE = 64
_CPU_CHUNK_SIZE = 256  # a larger chunk costs more in masked attention than it gains in the experts' matmuls
_MAX_CHUNK_SIZE = 2048
_LOGIT_ROW_COUNT = 64
_MIN_TARGET_COUNT = 8 * _LOGIT_ROW_COUNT  # a node has one target for each continuation that passes through it
_MAX_UNCHECKED_BYTES = 1 << 26


class Continuation(NamedTuple):
    """An int32 sequence of at most `context + 1` tokens, whose last `scored_count` (not the first) are scored."""

    token_ids: np.ndarray
    scored_count: int


class ContinuationScore(NamedTuple):
    """The log-likelihood of the scored tokens in nats, and whether each of them is the top prediction."""

    log_likelihood: float
    is_greedy: bool


def _pad_to_length(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, (0, length - len(array)))


@jax.jit
def _take_rows(hidden_T1D: jax.Array, rows_R: jax.Array) -> jax.Array:
    return hidden_T1D[rows_R]


@jax.jit
def _score_targets(logits_R1V: jax.Array, rows_Q: jax.Array, targets_Q: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits_RV = logits_R1V[:, 0]
    log_probabilities_Q = logits_RV[rows_Q, targets_Q] - jax.nn.logsumexp(logits_RV, axis=-1)[rows_Q]
    return constrain_sharding((log_probabilities_Q, jnp.argmax(logits_RV, axis=-1)[rows_Q] == targets_Q))


def _iter_hidden_states(model: Transformer, tree: PrefixTree, chunk_size: int) -> Iterator[tuple[int, jax.Array]]:
    """Yields the index of each chunk's first node, and the chunk's `[chunk_size, 1, dim]` hidden states."""
    max_length = int(tree.positions.max()) + 1
    cache_length = max_length + -max_length % (4 * KEY_BLOCK_SIZE)
    cache_bytes = cache_length * get_kv_bytes_per_token(model.config)
    if cache_bytes > _MAX_UNCHECKED_BYTES:
        check_memory(cache_bytes, f"a KV cache for {cache_length:,} tokens")
    caches: Sequence[KVCache | None] = [PathKVCache.init(model.config, 1, cache_length) for _ in model.weights.blocks]
    for first_node in range(0, len(tree.token_ids), chunk_size):
        chunk = slice(first_node, first_node + chunk_size)
        ids_T = _pad_to_length(tree.token_ids[chunk], chunk_size)
        positions_T = _pad_to_length(tree.positions[chunk], chunk_size)  # padding nodes are roots
        mask_T = first_node + np.arange(chunk_size) < len(tree.token_ids)
        hidden_T1D, _, caches = model.compute_hidden_states(
            ids_T[:, None], mask_T[:, None], caches=caches, start=positions_T
        )
        yield first_node, jax.block_until_ready(hidden_T1D)


def _iter_target_scores(
    model: Transformer, hidden_T1D: jax.Array, rows: np.ndarray, targets: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields `[2, targets]` log-probabilities and top-prediction flags, for `targets` at the sorted `rows`."""
    distinct_rows, row_indices = np.unique(rows, return_inverse=True)
    for first_index in range(0, len(distinct_rows), _LOGIT_ROW_COUNT):
        rows_R = _pad_to_length(distinct_rows[first_index : first_index + _LOGIT_ROW_COUNT], _LOGIT_ROW_COUNT)
        logits_R1V = model.compute_output_logits(_take_rows(hidden_T1D, rows_R))
        start, end = np.searchsorted(row_indices, [first_index, first_index + _LOGIT_ROW_COUNT]).tolist()
        padded_count = round_up_to_power_of_two(max(end - start, _MIN_TARGET_COUNT))
        rows_Q = _pad_to_length(row_indices[start:end] - first_index, padded_count)
        scores = _score_targets(logits_R1V, rows_Q, _pad_to_length(targets[start:end], padded_count))
        yield np.stack(jax.device_get(scores))[:, : end - start]


def _score_as_tree(
    model: Transformer, continuations: Sequence[Continuation], max_chunk_size: int, on_progress: Callable[[float], None]
) -> list[ContinuationScore]:
    scored_counts = [continuation.scored_count for continuation in continuations]
    tree = build_prefix_tree([continuation.token_ids[:-1] for continuation in continuations], scored_counts)
    nodes = np.concatenate(tree.suffix_nodes)
    order = np.argsort(nodes, kind="stable")
    nodes = nodes[order]
    targets = np.concatenate([token_ids[-scored_count:] for token_ids, scored_count in continuations])[order]
    continuation_indices = np.repeat(np.arange(len(continuations)), scored_counts)[order]

    node_count = len(tree.token_ids)
    chunk_size = min(max_chunk_size, round_up_to_power_of_two(max(node_count, _MIN_CHUNK_SIZE)))
    scores: list[np.ndarray] = []
    for first_node, hidden_T1D in _iter_hidden_states(model, tree, chunk_size):
        start, end = np.searchsorted(nodes, [first_node, first_node + chunk_size])
        scores.extend(_iter_target_scores(model, hidden_T1D, nodes[start:end] - first_node, targets[start:end]))
        on_progress(min(1, (first_node + chunk_size) / node_count))
    log_probabilities, is_top = np.concatenate(scores, axis=1)
    if np.isnan(log_probabilities).any():
        raise InputError("a log-likelihood is NaN: the model's weights or activations are not finite")
    log_likelihoods = np.bincount(continuation_indices, log_probabilities)
    is_greedy = np.bincount(continuation_indices, is_top) == scored_counts
    return list(map(ContinuationScore, log_likelihoods.tolist(), is_greedy.tolist()))


def score_continuations(
    model: Transformer, continuations: Sequence[Continuation], on_progress: Callable[[float], None] = lambda _: None
) -> list[ContinuationScore]:
    """Returns the score of each of `continuations`, which does not depend on the others.

    With a `capacity_factor`, the tokens of a forward pass compete for the experts, so each distinct input runs alone.
    `on_progress` receives the completed fraction.
    """
    if not continuations:
        return []
    if not model.has_capacity_limit:
        chunk_size = _CPU_CHUNK_SIZE if jax.default_backend() == "cpu" else _MAX_CHUNK_SIZE
        return _score_as_tree(model, continuations, chunk_size, on_progress)
    indices_by_input: dict[bytes, list[int]] = {}
    for index, continuation in enumerate(continuations):
        indices_by_input.setdefault(continuation.token_ids[:-1].tobytes(), []).append(index)
    scores: dict[int, ContinuationScore] = {}
    for indices in indices_by_input.values():
        group = [continuations[index] for index in indices]
        scores.update(zip(indices, _score_as_tree(model, group, _MAX_CHUNK_SIZE, lambda _: None), strict=True))
        on_progress(len(scores) / len(continuations))
    return [scores[index] for index in range(len(continuations))]
