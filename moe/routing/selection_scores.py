"""Selection scores: the values that the top-k ranks, with the expert bias."""

import jax
import jax.numpy as jnp

from moe.config.schema import LayerConfig
from moe.routing.bias_space import get_bias_space, has_custom_preferences
from moe.routing.expert_choice import compute_log_score_ratios
from moe.routing.plugin_calls import check_result_shape, get_router_plugin
from moe.routing.records import RouterState
from moe.routing.scores import compute_log_scores


def _compute_unbiased_scores(logits_TE: jax.Array, state: RouterState, config: LayerConfig) -> jax.Array:
    """Returns the selection scores of `logits_TE` under `config`, before the expert bias is added."""
    if config.uses_expert_choice:
        return compute_log_score_ratios(logits_TE, config)
    plugin_scores_TE = get_router_plugin(config).preferences(logits_TE, state, config)
    if plugin_scores_TE is not None:
        check_result_shape(plugin_scores_TE, logits_TE.shape, config.router, "preferences")
        return plugin_scores_TE
    if get_bias_space(config) == "logits":
        return logits_TE / config.temperature
    # Without the disabled experts in the softmax, a masked model selects as it does after their removal. A format 1
    # checkpoint with `balance=sign` has `bias_space=logits`, and its softmax includes them.
    if config.bias_space == "scores":
        logits_TE = jnp.where(state.enabled, logits_TE, -jnp.inf)
    return jnp.exp(compute_log_scores(logits_TE, config))


def compute_selection_scores(logits_TE: jax.Array, state: RouterState, config: LayerConfig) -> jax.Array:
    """Returns the `[T, E]` scores of `logits_TE` in the space of `state.bias`, with that bias.

    A disabled expert has -inf.
    """
    unbiased_scores_TE = _compute_unbiased_scores(logits_TE, state, config)
    return jnp.where(state.enabled, unbiased_scores_TE + state.bias, -jnp.inf)


def compute_ranking_scores(logits_TE: jax.Array, state: RouterState, config: LayerConfig) -> jax.Array:
    """Returns `[T, E]` values in the order of `compute_selection_scores`, for the top-k.

    Saturated scores round to 0 or 1, and would tie unless a bias separates them. While `state.bias` is all 0, the
    logits have the same order without those ties.
    """
    selection_scores_TE = compute_selection_scores(logits_TE, state, config)
    if get_bias_space(config) != "scores" or has_custom_preferences(config):
        return selection_scores_TE
    return jnp.where(state.bias.any() | ~state.enabled, selection_scores_TE, logits_TE)
