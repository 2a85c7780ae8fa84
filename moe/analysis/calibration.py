"""The calibration set: the tokens that an analysis runs a model on, in chunks that are batched by length."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple, Self, cast

import numpy as np
from msgspec import Meta

from moe.analysis.records import CalibrationSummary, DomainSummary
from moe.analysis.window_order import order_windows
from moe.config.validation import validate_value
from moe.data.dataset import Batch, Domain, get_counted_mask
from moe.data.loading import open_model_dataset
from moe.data.sources import Paths
from moe.data.windows import round_up_to_power_of_two
from moe.errors import InputError
from moe.evaluation.token_evaluator import get_evaluation_window
from moe.model.transformer import Transformer
from moe.report.progress import ProgressCallback, ignore_progress

LARGE_MODEL_PARAMS = 100_000_000  # a larger model processes a few hundred tokens per second on a laptop
_DISJOINT_CONTEXT = 512
_BATCH_TOKENS = 2048
# Each length bucket requires a compilation. The reduced padding outweighs that cost only for a large model.
_LENGTH_BUCKETS = (64, 128, 192, 256, 384, 512, 768, 1024, 1536)
_SORT_BUFFER_CHUNKS = 1024


def is_large_model(model: Transformer) -> bool:
    """Returns whether `model` has more than `LARGE_MODEL_PARAMS` parameters."""
    return model.params > LARGE_MODEL_PARAMS


class DefaultBySize[Value](NamedTuple):
    """A default with one value for models of over 100M parameters, and another for smaller models."""

    large_model: Value
    small_model: Value

    def get_value(self, model: Transformer) -> Value:
        """Returns the default that applies to `model`."""
        return self.large_model if is_large_model(model) else self.small_model


type TokenLimits = DefaultBySize[int | None]

ANALYSIS_TOKEN_LIMITS: TokenLimits = DefaultBySize(large_model=20_000, small_model=None)


def get_token_limit(
    model: Transformer, max_tokens: int | str | None = None, defaults: TokenLimits = ANALYSIS_TOKEN_LIMITS
) -> int | None:
    """Resolves a user's `max_tokens` to the limit that `CalibrationSet` takes and validates.

    Args:
        model: The model, whose parameter count selects the default.
        max_tokens: A token count, "all", or None for the default.
        defaults: The limits for a large and for a small model, such as `moe.PRUNING_TOKEN_LIMITS`. Without it, a
            model of over 100M parameters gets 20,000 tokens, and a smaller one has no limit.

    Returns:
        The maximum number of tokens, or None for no limit.
    """
    if max_tokens is None:
        return defaults.get_value(model)
    if max_tokens == "all":
        return None
    return cast(int, max_tokens)


class TokenChunk(NamedTuple):
    """Consecutive tokens of one document, which the model processes with no earlier context."""

    chunk_id: int  # the index in the calibration set's iteration order
    domain: int
    ids: np.ndarray
    targets: np.ndarray  # -1 where no target is scored
    context_count: int  # the leading tokens that are only context, because another chunk covers them
    window_index: int  # the index in `Domain.get_windows`
    document_id: int  # chunks with different ids are independent samples; see `WindowOrder.document_ids`

    @property
    def token_count(self) -> int:
        """The number of tokens that are not only context."""
        return len(self.ids) - self.context_count

    def truncate(self, length: int) -> Self:
        """Returns this chunk with at most its first `length` tokens, context included."""
        return self._replace(ids=self.ids[:length], targets=self.targets[:length])


def _split_token_budget(domain_sizes: Sequence[int], token_budget: int) -> list[int]:
    """Splits `token_budget` equally among the domains, and redistributes what a small domain cannot use."""
    quotas = list(domain_sizes)
    for assigned_count, domain in enumerate(np.argsort(domain_sizes, kind="stable")):
        quotas[domain] = min(domain_sizes[domain], token_budget // (len(domain_sizes) - assigned_count))
        token_budget -= quotas[domain]
    return quotas


def _collate_chunks(chunks: Sequence[TokenChunk], row_count: int, sequence_length: int) -> Batch:
    """Returns a padded batch with `chunks` in its first rows."""
    batch = Batch.create_empty(row_count, sequence_length)
    for row, chunk in enumerate(chunks):
        length = len(chunk.ids)
        batch.inputs[row, :length] = chunk.ids
        batch.targets[row, :length] = chunk.targets
        batch.loss_mask[row, :length] = chunk.targets >= 0
        batch.attention_mask[row, :length] = True
    return batch


class CalibrationSet:
    """A deterministic sample of one or more domains, on which routing and loss are measured.

    Iteration yields `TokenChunk`s with the domains interleaved, and counts each token at most once. The chunks are
    selected and ordered by a hash of their document, so the order of a file's rows has no effect, and the first chunks
    are a uniform sample. The tokens are read again on each iteration, and are not cached in memory.

    Args:
        model: The model that supplies the maximum context length.
        domains: The domains to sample, such as `dataset.get_split("train")`.
        max_tokens: The token count over all domains, split equally among them. None selects every token.
        context: The maximum chunk length. The default is the window of `moe eval`, and at most 512 without `overlap`.
        domain_weights: The relative token count of each domain, instead of an equal split. If set, every chunk is
            labeled as domain 0, like unlabeled traffic.
        overlap: Whether the chunks are the half-overlapping windows of `moe eval`, which give its loss. Otherwise they
            are disjoint, which halves the computation on long documents.

    Attributes:
        domains: The sampled domains.
        overlap: Whether the chunks overlap.
        context: The maximum chunk length.
        sequence_length: The padded length of the longest batch.
        domain_names: The name of each domain.
        domain_sizes: The token count of each full domain.
        domain_token_counts: The number of tokens sampled from each domain.
    """

    def __init__(
        self,
        model: Transformer,
        domains: Sequence[Domain],
        max_tokens: int | None = None,
        context: int | None = None,
        domain_weights: Sequence[float] | np.ndarray | None = None,
        *,
        overlap: bool = True,
    ) -> None:
        if max_tokens is not None:
            max_tokens = validate_value("max_tokens", max_tokens, Annotated[int, Meta(ge=len(domains))])
        if context is None:
            context = get_evaluation_window(model) if overlap else min(_DISJOINT_CONTEXT, model.config.context)
        else:
            context = validate_value("context", context, Annotated[int, Meta(ge=2)])
        if context > model.config.context:
            raise InputError(f"context={context} exceeds the model's context length of {model.config.context} tokens")
        self.context = context
        self.domain_names = [domain.name for domain in domains]
        self.domains = domains
        self.overlap = overlap
        self._has_domain_labels = domain_weights is None

        self._window_orders = [order_windows(domain.get_windows(context, overlap=overlap)) for domain in domains]
        self._ordered_windows = [
            domain.get_windows(context, overlap=overlap, indices=order.window_indices)
            for domain, order in zip(domains, self._window_orders, strict=True)
        ]
        self.domain_sizes = [int(order.token_counts.sum()) for order in self._window_orders]
        max_chunk_length = max(order.max_length for order in self._window_orders)
        self.sequence_length = min(context, round_up_to_power_of_two(max_chunk_length))
        self._length_buckets = []
        if is_large_model(model):
            self._length_buckets = [length for length in _LENGTH_BUCKETS if length < self.sequence_length]
        self._length_buckets.append(self.sequence_length)

        self.domain_token_counts = _split_token_budget(self.domain_sizes, max_tokens or sum(self.domain_sizes))
        if domain_weights is not None:
            quota_M = np.ceil(np.divide(domain_weights, sum(domain_weights)) * self.token_count)
            self.domain_token_counts = np.minimum(self.domain_sizes, quota_M).astype(int).tolist()

    @property
    def token_count(self) -> int:
        """The number of tokens sampled from all domains."""
        return sum(self.domain_token_counts)

    @property
    def chunk_count(self) -> int:
        """The number of sampled chunks."""
        return sum(map(len, self._get_sampled_document_ids()))

    @property
    def document_count(self) -> int:
        """The number of distinct `TokenChunk.document_id`s."""
        return sum(len(np.unique(document_ids)) for document_ids in self._get_sampled_document_ids())

    def _get_sampled_document_ids(self) -> list[np.ndarray]:
        """Returns, for each domain, the document id of each sampled chunk."""
        return [
            order.document_ids[order.token_counts.cumsum() - order.token_counts < quota]
            for order, quota in zip(self._window_orders, self.domain_token_counts, strict=True)
        ]

    def get_summary(self) -> CalibrationSummary:
        """Returns the token counts and the context length, as the JSON records store them."""
        rows = zip(self.domain_names, self.domain_token_counts, self.domain_sizes, strict=True)
        domains = [DomainSummary(name=name, tokens=token_count, of=size) for name, token_count, size in rows]
        return CalibrationSummary(tokens=self.token_count, context=self.context, domains=domains)

    def _iter_domain_chunks(self, domain: int) -> Iterator[tuple[float, TokenChunk]]:
        """Yields each sampled chunk of `domain`, after the fraction of the domain's quota that precedes it."""
        order = self._window_orders[domain]
        quota = self.domain_token_counts[domain]
        first_document_id = sum(self.domain_sizes[:domain])  # a domain has no more ids than tokens
        sampled_count = 0
        windows = self._ordered_windows[domain]
        for window, window_index, document_id in zip(windows, order.window_indices, order.document_ids, strict=True):
            if sampled_count == quota:
                return
            chunk = TokenChunk(
                chunk_id=-1,  # assigned when the domains are interleaved
                domain=domain if self._has_domain_labels else 0,
                ids=window.ids,
                targets=window.targets,
                context_count=window.context_count,
                window_index=int(window_index),
                document_id=first_document_id + int(document_id),
            )
            chunk = chunk.truncate(window.context_count + quota - sampled_count)
            yield sampled_count / quota, chunk
            sampled_count += chunk.token_count

    def __iter__(self) -> Iterator[TokenChunk]:
        domain_iterators = map(self._iter_domain_chunks, range(len(self.domains)))
        interleaved = heapq.merge(*domain_iterators, key=lambda item: item[0])
        for chunk_id, (_, chunk) in enumerate(interleaved):
            yield chunk._replace(chunk_id=chunk_id)

    def iter_batches(
        self,
        chunks: Sequence[TokenChunk] | None = None,
        task: str = "",
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[tuple[Batch, Sequence[TokenChunk]]]:
        """Yields padded batches of about 2,048 tokens, each with the chunks in its non-padding rows.

        Args:
            chunks: The chunks to batch. The default is the full calibration set.
            task: The task name that is passed to `on_progress`.
            on_progress: Called before each batch with `task` and the fraction of the tokens already yielded.
        """
        source = iter(self if chunks is None else chunks)
        token_count = self.token_count if chunks is None else sum(chunk.token_count for chunk in chunks)
        yielded_count = 0
        while pending := sorted(itertools.islice(source, _SORT_BUFFER_CHUNKS), key=lambda chunk: -len(chunk.ids)):
            while pending:
                sequence_length = next(length for length in self._length_buckets if length >= len(pending[0].ids))
                row_count = max(1, round(_BATCH_TOKENS / sequence_length))
                batch_chunks = pending[:row_count]
                pending = pending[row_count:]
                batch = _collate_chunks(batch_chunks, row_count, sequence_length)
                on_progress(task, yielded_count / token_count)
                yield batch, batch_chunks
                yielded_count += sum(chunk.token_count for chunk in batch_chunks)

    def count_tokens_per_expert(
        self,
        model: Transformer,
        *,
        last_layer: int | None = None,
        task: str = "",
        on_progress: ProgressCallback = ignore_progress,
    ) -> np.ndarray:
        """Counts the tokens of this calibration set that `model` routes to each expert.

        Args:
            model: The model to run.
            last_layer: The last MoE layer to run. Later layers get counts of 0. The default runs every layer.
            task: The task name that is passed to `on_progress`.
            on_progress: Called with `task` and the fraction of the tokens already processed.

        Returns:
            Integer counts of shape `[MoE layers, num_experts]`, which exclude dropped tokens.
        """
        load_LE = np.zeros((len(model.routers), model.config.moe.num_experts), np.int64)
        for batch, chunks in self.iter_batches(task=task, on_progress=on_progress):
            is_counted_BT = get_counted_mask(batch, chunks)
            routings = model.compute_routings(batch.inputs, batch.attention_mask, last_layer)
            for load_E, routing in zip(load_LE, routings, strict=False):
                is_counted_BTK = np.asarray(routing.kept) & is_counted_BT[..., None]
                load_E += np.bincount(np.asarray(routing.experts)[is_counted_BTK], minlength=len(load_E))
        return load_LE


def open_calibration_set(
    model: Transformer,
    files: Paths,
    max_tokens: int | str | None = None,
    context: int | None = None,
    *,
    overlap: bool = True,
) -> CalibrationSet:
    """Returns a calibration set that samples all of `files`, with no held-out split."""
    domains = open_model_dataset(model.tokenizer, model.data, files).get_split("test")
    return CalibrationSet(model, domains, get_token_limit(model, max_tokens), context, overlap=overlap)
