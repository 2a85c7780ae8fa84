"""Runs a user's optax transformation as the train step's optimizer."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from moe.errors import InputError


def _is_prng_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _to_plain_array(leaf: Any) -> jax.Array:
    """Returns a copy of `leaf` that a checkpoint can store: neither a PRNG key nor weakly typed."""
    array = jnp.asarray(leaf)
    return jnp.copy(jax.random.key_data(array)) if _is_prng_key(array) else jnp.array(array, array.dtype)


def _restore_prng_key(array: jax.Array, template: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.random.wrap_key_data(array, dtype=template.dtype) if _is_prng_key(template) else array


@dataclass(frozen=True)
class OptaxAdapter:
    """An `Optimizer` that is exactly `transformation`: it adds no learning rate, clipping or weight decay."""

    transformation: optax.GradientTransformation

    def init(self, weights: optax.Params) -> optax.OptState:
        # A state may contain the weights themselves, and a step cannot donate one buffer twice, so it is copied.
        return jax.tree.map(_to_plain_array, self.transformation.init(weights))

    def update[Params](
        self, gradients: Params, state: Any, weights: Params, peak_learning_rates: Params
    ) -> tuple[Params, optax.OptState]:
        state = jax.tree.map(_restore_prng_key, state, jax.eval_shape(self.transformation.init, weights))
        try:
            updates, state = self.transformation.update(gradients, state, weights)
        except TypeError as error:  # such as a line search, which needs the loss function
            raise InputError(f"optimizer.update(gradients, state, params) failed: {error}") from error
        updates = jax.tree.map(lambda update, rate: jnp.where(rate > 0, update, 0), updates, peak_learning_rates)
        return optax.apply_updates(weights, updates), jax.tree.map(_to_plain_array, state)
