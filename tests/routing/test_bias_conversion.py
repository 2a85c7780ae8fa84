"""An expert bias under a change of settings."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import moe
from moe.routing.bias_conversion import ExpertBiasWarning, convert_router_state
from moe.training.fine_tuning import PretrainedResolver
from tests.checkpointing.huggingface.cases import PRETRAINED_DIRECTORY

BIAS = [0.5, -0.25]
SCORES = {"bias_space": "scores"}


@dataclasses.dataclass(frozen=True)
class SquaredRouter(moe.Router):
    def preferences(self, logits_TE, state, config):
        return logits_TE**2


def convert_bias(bias, settings, changes):
    config = moe.LayerConfig(num_experts=2, k=1, **settings)
    state = moe.RouterState(jnp.array(bias), jnp.ones(2, bool))
    return convert_router_state(state, config, dataclasses.replace(config, **changes)).bias.tolist()


@pytest.mark.parametrize(
    ("settings", "changes", "expected_bias"),
    [
        ({}, {"temperature": 0.5}, [1, -0.5]),
        ({}, {"score": "sigmoid"}, BIAS),
        ({}, {"balance": "load_aware", "bias_space": "scores"}, BIAS),
        (SCORES, {"balance": "none"}, BIAS),
        (SCORES, {"balance": "sign"}, BIAS),
        ({"router": SquaredRouter()}, SCORES, BIAS),
    ],
    ids=str,
)
def test_exact_bias_conversion_is_silent(settings, changes, expected_bias):
    with warnings.catch_warnings(action="error", category=ExpertBiasWarning):
        assert convert_bias(BIAS, settings, changes) == expected_bias


@pytest.mark.parametrize(
    ("settings", "changes", "expected_bias", "message"),
    [
        ({}, SCORES, [0, 0], "trained on logits, and the new settings add it to softmax scores"),
        ({}, {"balance": "sign"}, [0, 0], "reset to 0"),
        ({}, {"router": SquaredRouter()}, [0, 0], "add it to SquaredRouter.preferences"),
        (SCORES, {"balance": "load_aware"}, [0, 0], "reset to 0"),
        (SCORES, {"score": "sigmoid"}, [0, 0], "add it to sigmoid scores"),
        (SCORES, {"temperature": 0.5}, BIAS, "temperature=0.5 changes which experts are selected"),
    ],
    ids=str,
)
def test_inexact_bias_conversion_warns_unless_bias_is_zero(settings, changes, expected_bias, message):
    with pytest.warns(ExpertBiasWarning, match=message):
        assert convert_bias(BIAS, settings, changes) == expected_bias
    with warnings.catch_warnings(action="error", category=ExpertBiasWarning):
        assert convert_bias([0.0, 0.0], settings, changes) == [0, 0]


def test_format_1_bias_stays_on_logits_when_fine_tuned_with_default_config():
    path = next((PRETRAINED_DIRECTORY.parent / "format-1" / "checkpoints").glob("*/seed-0"))
    model = moe.load(path)
    config = PretrainedResolver().complete_config(moe.Config(), {"start_from": str(path)})
    assert (config.model.moe.score, config.model.moe.bias_space) == ("softmax", "logits")
    assert model.routers[0].bias.any()
    np.testing.assert_array_equal(model.with_config(config.model).routers[0].bias, model.routers[0].bias)
