"""One transformer block: attention, followed by an MoE layer or a dense feed-forward network."""

from typing import IO, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from moe.config.schema import ModelConfig
from moe.distributed.sharding import constrain_sharding
from moe.errors import InputError
from moe.kernels.packed_weights import is_packed_weight, quantize_int8
from moe.layer.experts import Experts
from moe.layer.moe_layer import MoELayer
from moe.layer.offloading import ExpertPool, jit_unless_offloaded
from moe.model.attention import Attention
from moe.model.kv_cache import KVCache, StartPosition
from moe.model.norm import Norm
from moe.routing.records import RouterState, Routing


@jax.jit(static_argnames="scale")
def _add_residual(x_BTD: jax.Array, y_BTD: jax.Array, scale: float) -> jax.Array:
    return (x_BTD + y_BTD.astype(jnp.float32) * scale).astype(x_BTD.dtype)


def _is_experts(node: object) -> bool:
    return isinstance(node, Experts)


def _quantize_experts[Node](node: Node) -> Node:
    """Returns `node` with int8 weights if it is an `Experts`, and otherwise unchanged."""
    return jax.tree.map(quantize_int8, node) if _is_experts(node) else node


class Block(struct.PyTreeNode):
    """A pre-norm transformer block. `ffn` is an `MoELayer`, or a single expert in a dense block."""

    attention_norm: Norm
    attention: Attention
    ffn_norm: Norm
    ffn: MoELayer | Experts
    config: ModelConfig = struct.field(pytree_node=False)

    @classmethod
    def init(cls, key: jax.Array, config: ModelConfig, dense: bool) -> Self:
        """Returns a block with random weights.

        Args:
            key: The PRNG key.
            config: The model's settings.
            dense: Whether the block has a dense feed-forward network instead of an MoE layer.
        """
        attention_key, ffn_key = jax.random.split(key)
        ffn = Experts.init(ffn_key, config.dense_layer_config, 1) if dense else MoELayer.init(ffn_key, config.moe)
        return cls(Norm.init(config), Attention.init(attention_key, config), Norm.init(config), ffn, config)

    @property
    def is_moe(self) -> bool:
        """Whether `ffn` is an MoE layer."""
        return isinstance(self.ffn, MoELayer)

    @property
    def is_offloaded(self) -> bool:
        """Whether the routed experts are offloaded to an `ExpertPool`."""
        return isinstance(self.ffn, MoELayer) and self.ffn.is_offloaded

    @property
    def moe_layer(self) -> MoELayer:
        """The `ffn` of a block for which `is_moe` is true."""
        assert isinstance(self.ffn, MoELayer)
        return self.ffn

    @jit_unless_offloaded(donate_argnames="cache")
    def __call__(
        self,
        x_BTD: jax.Array,
        state: RouterState | None,
        mask_BT: jax.Array | None,
        key: jax.Array | None,
        cache: KVCache | None,
        start: StartPosition,
    ) -> tuple[jax.Array, Routing | None, KVCache | None]:
        """Runs the block.

        Args:
            x_BTD: The hidden states, `[batch, time, dim]`.
            state: The router's state, or None in a dense block.
            mask_BT: False for padding. None means that there is no padding.
            key: The PRNG key for router noise and gate dropout in training, or None for inference.
            cache: This block's KV cache, which is donated, or None.
            start: The position of the first token, the `AttentionMetadata` for a paged cache, or the rows' `Segments`.

        Returns:
            The new hidden states, the routing (None in a dense block), and the updated cache.
        """
        # Under FSDP, the sharding constraint all-gathers this block's weights just before they are used.
        block = self if self.is_offloaded else constrain_sharding(self)
        x_BTD, normalized_BTD, cache = block.replace(ffn=None)._apply_attention(x_BTD, mask_BT, cache, start)
        if isinstance(block.ffn, Experts):
            y_BTD = block.ffn.apply_dense(normalized_BTD, mask_BT)
            routing = None
        else:
            y_BTD, routing = block.ffn(normalized_BTD, state, mask_BT, key)
        return _add_residual(x_BTD, y_BTD, self.config.residual_scale), routing, cache

    def compute_routing(self, x_BTD: jax.Array, state: RouterState, mask_BT: ArrayLike | None) -> Routing:
        """Returns the routing of this MoE block without running any expert.

        Args:
            x_BTD: The block's input, `[batch, time, dim]`.
            state: The router's state.
            mask_BT: False for padding. None means that there is no padding.
        """
        block_without_experts = self.replace(ffn=self.ffn.replace(experts=None))
        return block_without_experts._route_tokens(x_BTD, state, mask_BT)

    @jax.jit
    def _route_tokens(self, x_BTD: jax.Array, state: RouterState, mask_BT: jax.Array | None) -> Routing:
        block = constrain_sharding(self)
        _, normalized_BTD, _ = block.replace(ffn=None)._apply_attention(x_BTD, mask_BT, None, jnp.int32(0))
        return block.moe_layer.route_tokens(normalized_BTD, state, mask_BT, None)[2]

    @jax.jit(donate_argnames="cache")
    def _apply_attention(
        self, x_BTD: jax.Array, mask_BT: jax.Array | None, cache: KVCache | None, start: StartPosition
    ) -> tuple[jax.Array, jax.Array, KVCache | None]:
        """Returns the residual stream after attention, the normalized input of `ffn`, and the updated `cache`."""
        config = self.config
        normalized_BTD = self.attention_norm(x_BTD, config.norm_epsilon)
        output_BTD, cache = self.attention(normalized_BTD, config, mask_BT, cache, start)
        x_BTD = _add_residual(x_BTD, output_BTD, config.residual_scale)
        return x_BTD, self.ffn_norm(x_BTD, config.norm_epsilon), cache

    def with_int8_weights(self) -> Self:
        """Returns the block with int8 attention and expert matrices. The gates and norms are unchanged.

        Raises:
            InputError: If the experts are offloaded and not yet quantized.
        """
        if is_packed_weight(self.attention.qkv):
            return self
        if self.is_offloaded:
            raise InputError("cannot quantize offloaded experts; call quantized() before with_pool()")
        attention = self.attention.replace(qkv=quantize_int8(self.attention.qkv), out=quantize_int8(self.attention.out))
        ffn = jax.tree.map(_quantize_experts, self.ffn, is_leaf=_is_experts)
        return self.replace(attention=attention, ffn=ffn)

    def with_pool(self, pool: ExpertPool, store: IO[bytes] | None = None) -> Self:
        """Returns the block with its routed experts offloaded. A dense block is returned unchanged.

        Args:
            pool: The cache that fetches experts on demand.
            store: The binary file that the experts are written to. None keeps them in host memory.

        Raises:
            InputError: If the experts are already offloaded.
        """
        if self.is_offloaded:
            raise InputError(
                "with_pool() requires resident experts; the experts are already offloaded to an ExpertPool"
            )
        if isinstance(self.ffn, Experts):
            return self
        return self.replace(ffn=self.ffn.replace(experts=pool.offload_experts(self.ffn.experts, store)))
