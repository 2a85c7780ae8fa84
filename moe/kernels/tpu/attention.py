"""Fused attention on a TPU, using JAX's splash attention kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from moe.kernels.tpu.vma import disable_vma_check


def _choose_block_sizes(length: int) -> splash.BlockSizes:
    size = next(size for size in (512, 256, 128) if length % size == 0)
    return splash.BlockSizes(
        block_q=size, block_kv=size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
    )


def compute_causal_attention(
    queries_BTNH: jax.Array,
    keys_BSGH: jax.Array,
    values_BSGH: jax.Array,
    mask_BS: jax.Array | None,
    key_ends_BS: jax.Array | None = None,
) -> jax.Array:
    """Implements `moe.kernels.compute_causal_attention` for `start=0`.

    `queries_BTNH` and `keys_BSGH` must have the same length, a multiple of 128. `key_ends_BS` is that of
    `Segments`, so it is a positive id of each token's sequence.
    """
    _, length, num_heads, head_dim = queries_BTNH.shape
    head_mask: splash.Mask = splash.CausalMask((length, length))
    segment_ids = None if key_ends_BS is None else splash.SegmentIds(key_ends_BS, key_ends_BS)
    if mask_BS is not None:
        # A query attends to the key at its position even if that key is masked. The keys are therefore passed twice:
        # masked for later queries, and unmasked for the diagonal. The kernel skips blocks that no query attends to.
        head_mask = splash.NumpyMask(np.hstack([np.tri(length, k=-1, dtype=bool), np.eye(length, dtype=bool)]))
        keys_BSGH = jnp.concatenate([keys_BSGH, keys_BSGH], 1)
        values_BSGH = jnp.concatenate([values_BSGH, values_BSGH], 1)
        ids_BT = jnp.ones_like(mask_BS, jnp.int32) if key_ends_BS is None else key_ends_BS
        segment_ids = splash.SegmentIds(ids_BT, jnp.concatenate([jnp.where(mask_BS, ids_BT, 0), ids_BT], 1))
    block_sizes = _choose_block_sizes(length)

    def call_splash_kernel(segment_ids: splash.SegmentIds | None, *qkv: jax.Array) -> jax.Array:
        mask = splash.MultiHeadMask([head_mask] * num_heads)
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=block_sizes)
        return jax.vmap(kernel)(*qkv, segment_ids)

    qkv = [array.swapaxes(1, 2) for array in (queries_BTNH * head_dim**-0.5, keys_BSGH, values_BSGH)]
    is_in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    kernel = disable_vma_check(call_splash_kernel) if is_in_shard_map else call_splash_kernel
    return kernel(segment_ids, *qkv).swapaxes(1, 2)
