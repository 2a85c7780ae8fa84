"""cuDNN's fused attention, for Ampere and later NVIDIA GPUs."""

import jax
import jax.numpy as jnp

from moe.kernels.reference import make_attention_mask


def is_attention_supported(queries_BTNH: jax.Array, keys_BSGH: jax.Array, values_BSGH: jax.Array) -> bool:
    """Returns whether cuDNN supports the dtypes and shapes of `queries_BTNH`, `keys_BSGH` and `values_BSGH`.

    They must be bfloat16, with a head size that is a multiple of 8 and at most 128. With a mask, cuDNN requires even
    lengths. That also excludes single-token decoding, which would not benefit.
    """
    _, query_length, _, head_dim = queries_BTNH.shape
    is_bfloat16 = queries_BTNH.dtype == keys_BSGH.dtype == values_BSGH.dtype == jnp.bfloat16
    has_even_lengths = query_length % 2 == 0 and keys_BSGH.shape[1] % 2 == 0
    return is_bfloat16 and head_dim % 8 == 0 and head_dim <= 128 and has_even_lengths and queries_BTNH.size > 0


def compute_causal_attention(
    queries_BTNH: jax.Array,
    keys_BSGH: jax.Array,
    values_BSGH: jax.Array,
    mask_BS: jax.Array,
    start: jax.Array,
    key_ends_BS: jax.Array | None = None,
    *,
    is_aligned: bool,
    has_mask: bool,
) -> jax.Array:
    """Implements `moe.kernels.compute_causal_attention` with cuDNN.

    `is_aligned` guarantees that query `t` is at key position `t`. Unless `has_mask`, `mask_BS` is all True.
    """
    mask_B1TS = None
    if has_mask or key_ends_BS is not None or not is_aligned:
        mask_B1TS = make_attention_mask(mask_BS, start, queries_BTNH.shape[1], key_ends_BS)
    return jax.nn.dot_product_attention(
        queries_BTNH, keys_BSGH, values_BSGH, mask=mask_B1TS, is_causal=is_aligned, implementation="cudnn"
    )
