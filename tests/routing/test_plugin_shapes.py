"""Tests the error for a user-defined router or balancer that returns a wrong shape."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import moe


def return_wrong_shape(self, *arguments):
    return jnp.zeros(3)


@pytest.mark.parametrize(
    ("setting", "method_name", "expected_shape"),
    [
        ("router", "logits", [5, 4]),
        ("router", "preferences", [5, 4]),
        ("router", "weights", [5, 2]),
        ("balance", "loss", []),
        ("balance", "bias", [4]),
    ],
)
def test_wrong_shape_is_reported_with_file_and_line(setting, method_name, expected_shape):
    base = moe.Router if setting == "router" else moe.Balancer
    plugin_class = dataclasses.dataclass(frozen=True)(type("Faulty", (base,), {method_name: return_wrong_shape}))
    config = moe.LayerConfig(dim=8, hidden=4, num_experts=4, **{setting: plugin_class()})

    def run_step():
        state = moe.RouterState.init(config)
        _, routing = moe.MoELayer.init(jax.random.key(0), config)(jnp.ones((5, 8)), state)
        return moe.auxiliary_loss(routing, config), moe.update_router(state, routing, config)

    with pytest.raises(moe.InputError) as error:
        jax.eval_shape(run_step)
    location = f"{__file__}, line {return_wrong_shape.__code__.co_firstlineno}"
    assert str(error.value) == f"{location}: Faulty.{method_name} must return the shape {expected_shape}; got [3]"
