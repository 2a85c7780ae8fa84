"""Describes which keys each query attends to when a row holds several sequences."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Segments(NamedTuple):
    """The layout of rows that hold several sequences, with one int32 per token in each array.

    Attributes:
        key_ends_BT: The index of the first later query that does not attend to each key: the end of its sequence.
        positions_BT: Each token's position in its sequence.
    """

    key_ends_BT: jax.Array
    positions_BT: jax.Array


@jax.jit
def locate_segments(segment_ids_BT: jax.Array) -> Segments:
    """Returns the layout in which each run of equal `segment_ids_BT` is one sequence."""
    length = segment_ids_BT.shape[1]
    indices_T = jnp.arange(length, dtype=jnp.int32)
    is_first_BT = segment_ids_BT != jnp.roll(segment_ids_BT, 1, axis=1)
    is_last_BT = jnp.roll(is_first_BT, -1, axis=1)
    starts_BT = jax.lax.cummax(jnp.where(is_first_BT, indices_T, 0), axis=1)
    ends_BT = jax.lax.cummin(jnp.where(is_last_BT, indices_T + 1, length), axis=1, reverse=True)
    return Segments(ends_BT, indices_T - starts_BT)
