"""Offline generation of token ids with a contiguous KV cache.

Each prompt is prefilled separately, in chunks, and the prompts are then decoded as one batch. Every shape is rounded
up to one of a few bucket sizes, so a new prompt rarely causes a compilation.
"""

from collections.abc import Generator, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from moe.data.windows import round_up_to_power_of_two
from moe.distributed.memory import check_memory
from moe.distributed.sharding import constrain_sharding
from moe.errors import InputError
from moe.inference.context_limit import get_output_limit, warn_of_truncation
from moe.inference.messages import INVALID_LOGITS_MESSAGE, INVALID_TOKEN_ID
from moe.inference.sampling import SamplingConfig, SamplingParams, sample_tokens
from moe.layer.offloading import jit_unless_offloaded
from moe.model.inputs import validate_id_array
from moe.model.kv_cache import KVCache, get_kv_bytes_per_token
from moe.model.transformer import Transformer
from moe.tokenization.prompts import check_prompt_length

_MAX_CHUNK_LENGTH = 512
_MIN_CHUNK_LENGTH = 64
_MIN_CACHE_LENGTH = 1024
_MAX_UNCHECKED_BYTES = 1 << 26  # a smaller allocation does not justify a query of the free memory
_MAX_BATCH_SIZE = 32

type Caches = tuple[KVCache, ...]
type TokenIds = Sequence[int] | np.ndarray


def _get_cache_length(token_count: int, context_length: int) -> int:
    """Returns the bucket size for a cache of `token_count` tokens.

    A short cache is rounded up to a power of two. To limit padding, a long cache is rounded up to a multiple of one
    eighth of the next power of two, or of 4,096 tokens if that is larger.
    """
    min_length = max(min(context_length, _MIN_CACHE_LENGTH), _MIN_CHUNK_LENGTH)
    power_of_two = round_up_to_power_of_two(max(token_count, min_length))
    granularity = min(power_of_two, max(4 * _MIN_CACHE_LENGTH, power_of_two // 8))
    return -(-token_count // granularity) * granularity


def _check_cache_memory(model: Transformer, token_count: int) -> None:
    required_bytes = token_count * get_kv_bytes_per_token(model.config)
    if required_bytes > _MAX_UNCHECKED_BYTES:
        check_memory(required_bytes, f"a KV cache for {token_count:,} tokens")


def _allocate_caches(model: Transformer, batch_size: int, cache_length: int) -> Caches:
    _check_cache_memory(model, batch_size * cache_length)
    return tuple(KVCache.init(model.config, batch_size, cache_length) for _ in model.weights.blocks)


def prefill_caches(model: Transformer, token_ids: Sequence[int], cache_length: int) -> Caches:
    """Returns single-sequence caches of `cache_length` positions that contain the keys and values of `token_ids`.

    The blocks run one at a time, so a new shape compiles one block instead of all blocks.
    """
    caches = _allocate_caches(model, 1, cache_length)
    for start in range(0, len(token_ids), _MAX_CHUNK_LENGTH):
        chunk = token_ids[start : start + _MAX_CHUNK_LENGTH]
        padded_length = round_up_to_power_of_two(max(len(chunk), _MIN_CHUNK_LENGTH))
        ids_BT = np.zeros((1, padded_length), np.int32)
        ids_BT[0, : len(chunk)] = chunk
        mask_BT = np.arange(padded_length)[None] < len(chunk)
        start_B = np.array([start], np.int32)
        caches = cast(Caches, model.compute_hidden_states(ids_BT, mask_BT, caches=caches, start=start_B)[2])
        # Without this wait, asynchronous dispatch would queue every chunk, each with its own buffers.
        jax.block_until_ready(caches[0])
    return caches


def run_decode_step(
    model: Transformer,
    caches: Sequence[KVCache | None],
    token_ids_B: jax.Array | np.ndarray,
    positions_B: jax.Array | np.ndarray,
    active_mask_B: jax.Array | np.ndarray,
    sampling: SamplingParams | None,
) -> tuple[jax.Array, Caches]:
    """Runs one token of each sequence through `model`, and returns the next token ids and the updated `caches`."""
    output = model(token_ids_B[:, None], active_mask_B[:, None], caches=caches, start=positions_B)
    return constrain_sharding(sample_tokens(output.logits[:, 0], sampling)), cast(Caches, output.caches)


_run_compiled_decode_step = jit_unless_offloaded(run_decode_step, donate_argnames="caches")


@jax.jit(donate_argnums=0)
def _insert_sequence(batch_cache: KVCache, sequence_cache: KVCache, row: int) -> KVCache:
    def insert_row(batch_array: jax.Array, sequence_array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(batch_array, sequence_array, (row, 0, 0, 0))

    return jax.tree.map(insert_row, batch_cache, sequence_cache)


@jax.jit(static_argnums=1)
def _pad_cache(cache: KVCache, cache_length: int) -> KVCache:
    padding = ((0, 0), (0, 0), (0, cache_length - cache.keys_BGSH.shape[2]), (0, 0))
    return jax.tree.map(lambda array: jnp.pad(array, padding), cache)


class DecodeBatch:
    """A batch of sequences to decode. The caller must stop each sequence at the context length."""

    def __init__(self, model: Transformer, prompts: Sequence[Sequence[int]], max_tokens: int) -> None:
        self._model = model
        self._context_length = model.config.context
        self._sequences = [list(prompt) for prompt in prompts]
        self.padded_size = round_up_to_power_of_two(len(prompts))
        expected_length = max(map(len, prompts)) + min(max_tokens, _MAX_CHUNK_LENGTH)
        self._cache_length = _get_cache_length(min(self._context_length, expected_length), self._context_length)
        self._caches: list[KVCache] = []
        if self.padded_size > 1:  # a single sequence uses its prefill caches directly
            self._caches.extend(_allocate_caches(model, self.padded_size, self._cache_length))
        for row in range(len(prompts)):
            self._prefill_row(row)

    def _prefill_row(self, row: int) -> None:
        """Caches the sequence in `row` except for its last token, which is the input of the next decode step."""
        token_ids = self._sequences[row]
        if self.padded_size == 1:
            self._caches.extend(prefill_caches(self._model, token_ids[:-1], self._cache_length))
            return
        cache_length = _get_cache_length(len(token_ids), self._context_length)
        for layer, sequence_cache in enumerate(prefill_caches(self._model, token_ids[:-1], cache_length)):
            self._caches[layer] = _insert_sequence(self._caches[layer], sequence_cache, row)

    def _grow_caches(self) -> None:
        """Pads the caches to the next bucket size, one layer at a time, so that two full copies never coexist."""
        old_length = self._cache_length
        self._cache_length = _get_cache_length(old_length + 1, self._context_length)
        _check_cache_memory(self._model, self.padded_size * (self._cache_length - old_length))
        for layer in range(len(self._caches)):
            self._caches[layer] = jax.block_until_ready(_pad_cache(self._caches[layer], self._cache_length))

    def decode_next_tokens(self, active_rows: Sequence[int], sampling: SamplingParams | None) -> list[int]:
        """Runs one decode step, and returns the new token id of each of `active_rows`."""
        token_ids_B = np.zeros(self.padded_size, np.int32)
        positions_B = np.zeros(self.padded_size, np.int32)
        active_mask_B = np.zeros(self.padded_size, bool)
        for row in active_rows:
            sequence = self._sequences[row]
            token_ids_B[row] = sequence[-1]
            positions_B[row] = len(sequence) - 1
            active_mask_B[row] = True
        if positions_B.max() >= self._cache_length:
            self._grow_caches()
        next_ids_B, caches = _run_compiled_decode_step(
            self._model, tuple(self._caches), token_ids_B, positions_B, active_mask_B, sampling
        )
        self._caches = list(caches)
        next_ids = np.asarray(next_ids_B)[list(active_rows)].tolist()
        if INVALID_TOKEN_ID in next_ids:
            raise InputError(f"cannot generate, because {INVALID_LOGITS_MESSAGE}")
        for row, token_id in zip(active_rows, next_ids, strict=True):
            self._sequences[row].append(token_id)
        return next_ids


def _validate_prompts(model: Transformer, prompts: Sequence[TokenIds]) -> list[list[int]]:
    """Returns `prompts` as lists, after checking their shapes, token ids and lengths."""
    prompt_ids = [
        validate_id_array(f"prompts[{index}]", prompt, ("time",), model.config.vocab_size).tolist()
        for index, prompt in enumerate(prompts)
    ]
    for index, token_ids in enumerate(prompt_ids):
        name = "the prompt" if len(prompt_ids) == 1 else f"the prompt at index {index}"
        check_prompt_length(len(token_ids), model.config.context, name=name)
    return prompt_ids


def _iter_batch_tokens(
    model: Transformer, prompts: Sequence[Sequence[int]], first_index: int, config: SamplingConfig
) -> Generator[tuple[int, int], bool | None]:
    """Yields `(prompt_index, token_id)` for one batch of `prompts`, whose indices start at `first_index`."""
    batch = DecodeBatch(model, prompts, config.max_tokens)
    padded_indices = range(first_index, first_index + batch.padded_size)
    output_limits = [get_output_limit(len(prompt), config.max_tokens, model.config.context) for prompt in prompts]
    active_rows = list(range(len(prompts)))
    output_token_count = 0
    while active_rows:
        token_ids = batch.decode_next_tokens(active_rows, config.build_params(padded_indices, output_token_count))
        output_token_count += 1
        for row, token_id in zip(active_rows.copy(), token_ids, strict=True):
            is_finished = yield first_index + row, token_id
            if is_finished or output_token_count == output_limits[row]:
                active_rows.remove(row)


def _iter_tokens(
    model: Transformer, prompts: Sequence[Sequence[int]], config: SamplingConfig
) -> Generator[tuple[int, int], bool | None]:
    if config.max_tokens == 0:
        return
    batch_size = 1 if model.has_capacity_limit else _MAX_BATCH_SIZE
    for first_index in range(0, len(prompts), batch_size):
        yield from _iter_batch_tokens(model, prompts[first_index : first_index + batch_size], first_index, config)


def iter_generated_tokens(
    model: Transformer,
    prompts: Sequence[TokenIds],
    max_tokens: int,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Generator[tuple[int, int], bool | None]:
    """Validates the arguments, and returns a generator of `(prompt_index, token_id)` for each generated token.

    A sequence finishes at `max_tokens`, at the context length, or when True is sent in reply to its token.
    `prompts[i]` generates the same tokens as in a batch of size 1 with the seed `seed + i`.
    """
    config = SamplingConfig(max_tokens, temperature, top_p, seed)
    return _iter_tokens(model, _validate_prompts(model, prompts), config)


def generate_ids(
    model: Transformer,
    prompts: Sequence[TokenIds],
    max_tokens: int = 32,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[list[int]]:
    """Generates token ids without a tokenizer. An end-of-sequence token does not stop generation.

    Args:
        model: The model to generate with.
        prompts: One list of token ids for each prompt.
        max_tokens: The number of tokens to generate for each prompt. A sequence that reaches the context length first
            stops there, with a `ContextLengthWarning`.
        temperature: The sampling temperature. 0 means greedy decoding.
        top_p: The probability mass for nucleus sampling. 1 allows every token; other values need a `temperature`.
        seed: The sampling seed. `prompts[i]` uses `seed + i`.

    Returns:
        The generated token ids of each prompt, without the prompt.

    Raises:
        InputError: If an argument is invalid or has no effect, a prompt exceeds the context, the KV cache does not fit
            in memory, or the logits are NaN.
    """
    if not np.iterable(prompts):
        raise InputError(f"prompts must be a list of lists of token ids; got {type(prompts).__name__}")
    prompts = list(prompts)
    outputs: list[list[int]] = [[] for _ in prompts]
    tokens = iter_generated_tokens(model, prompts, max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    for prompt_index, token_id in tokens:
        outputs[prompt_index].append(token_id)
    truncated_indices = [index for index, output in enumerate(outputs) if len(output) < max_tokens]
    warn_of_truncation(truncated_indices, len(outputs), max_tokens, model.config.context)
    return outputs
