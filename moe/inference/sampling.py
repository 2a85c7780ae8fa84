"""Samples the next token from logits: greedy, or with a temperature and top-p."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moe.config.validation import NonNegativeFloat, NonNegativeInt, PositiveFraction, ValidatedConfig
from moe.errors import InputError
from moe.inference.messages import INVALID_TOKEN_ID

_PROBABILITY_BITS = 30  # a float32 in [0, 1] has zeros in its two highest bits
_MIN_TEMPERATURE = 1e-30
_MAX_TEMPERATURE = 1e30  # within the range of float32


class SamplingParams(NamedTuple):
    """The sampling settings of each sequence, as `[batch]` arrays.

    A sequence's PRNG key depends only on its `seed` and `output_token_count`, and not on the rest of the batch.
    """

    temperature: jax.Array | np.ndarray
    top_p: jax.Array | np.ndarray
    seed: jax.Array | np.ndarray  # uint32
    output_token_count: jax.Array | np.ndarray  # the number of tokens that the sequence has generated


@dataclass(frozen=True)
class SamplingConfig(ValidatedConfig):
    """The validated sampling arguments of one call of `generate`, `stream` or `generate_ids`."""

    max_tokens: NonNegativeInt
    temperature: NonNegativeFloat = 0.0
    top_p: PositiveFraction = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0 and self.top_p < 1:
            raise InputError(
                f"top_p={self.top_p} has no effect with temperature=0, which is greedy decoding; "
                "set a temperature above 0, or omit top_p"
            )

    def build_params(self, prompt_indices: range, output_token_count: int) -> SamplingParams | None:
        """Returns the parameters of one decode step for `prompt_indices`, or None for greedy decoding."""
        if self.temperature == 0:
            return None
        batch_size = len(prompt_indices)
        return SamplingParams(
            temperature=np.full(batch_size, min(self.temperature, _MAX_TEMPERATURE), np.float32),
            top_p=np.full(batch_size, self.top_p, np.float32),
            seed=np.array([(self.seed + index) % 2**32 for index in prompt_indices], np.uint32),
            output_token_count=np.full(batch_size, output_token_count, np.uint32),
        )


def _scale_logits(logits_V: jax.Array, temperature: ArrayLike) -> jax.Array:
    return (logits_V - logits_V.max()) / jnp.maximum(temperature, _MIN_TEMPERATURE)


def compute_top_p_mask(logits_V: jax.Array, top_p: ArrayLike, temperature: ArrayLike = 1.0) -> jax.Array:
    """Returns a mask of the smallest set of tokens whose probability mass is at least `top_p`, including ties.

    Nucleus sampling is from "The Curious Case of Neural Text Degeneration", 2019, arXiv:1904.09751, as in labml_nn.
    """
    probabilities_V = jax.nn.softmax(_scale_logits(logits_V, temperature))

    # Positive floats have the same order as their bit patterns, so a binary search over the bits finds the
    # probability threshold. A sort is many times slower.
    def refine_threshold(step: jax.Array, threshold_bits: jax.Array) -> jax.Array:
        candidate_bits = threshold_bits | (1 << (_PROBABILITY_BITS - 1 - step))
        mass = probabilities_V.sum(where=probabilities_V >= candidate_bits.view(jnp.float32))
        return jnp.where(mass >= top_p, candidate_bits, threshold_bits)

    threshold = jax.lax.fori_loop(0, _PROBABILITY_BITS, refine_threshold, jnp.int32(0)).view(jnp.float32)
    # If the top token suffices, the logits identify it: `top_p` may have underflowed to 0, which every threshold
    # satisfies, and a high temperature rounds all probabilities to one value.
    return jnp.where(probabilities_V.max() < top_p, probabilities_V >= threshold, logits_V == logits_V.max())


def _sample_token(logits_V: jax.Array, sampling: SamplingParams | None) -> jax.Array:
    top_id = logits_V.argmax()  # the index of a NaN, if there is one
    token_id = top_id
    if sampling is not None:
        allowed_V = compute_top_p_mask(logits_V, sampling.top_p, sampling.temperature) | (sampling.top_p == 1)
        scaled_logits_V = jnp.where(allowed_V, _scale_logits(logits_V, sampling.temperature), -jnp.inf)
        key = jax.random.fold_in(jax.random.key(sampling.seed), sampling.output_token_count)
        token_id = jnp.where(sampling.temperature > 0, jax.random.categorical(key, scaled_logits_V), top_id)
    return jnp.where(jnp.isfinite(logits_V[top_id]), token_id, INVALID_TOKEN_ID)


@jax.jit
def sample_tokens(logits_BV: jax.Array, sampling: SamplingParams | None) -> jax.Array:
    """Returns one token id for each row of `logits_BV`. Decoding is greedy if `sampling` is None.

    A row whose maximum is NaN or infinite gives `INVALID_TOKEN_ID`.
    """
    return jax.vmap(_sample_token)(logits_BV, sampling)
