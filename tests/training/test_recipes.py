"""The training recipes: their effects, exact resumption, and sharded training. Three scenarios cover all recipes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe
from moe.checkpointing import checkpoint
from moe.config.overrides import apply_overrides
from moe.data.loading import open_dataset
from moe.data.pairs import open_pairs
from moe.sweeps.metrics import compute_pair_metrics
from moe.training.fine_tuning import build_continuation_config
from moe.training.preparation import fit_config_to_dataset
from moe.training.recipes import Recipes, RecipeState
from moe.training.trainer import Trainer
from tests.helpers import assert_close, make_tiny_config
from tests.training.interruption import train_until_interrupted

pytestmark = pytest.mark.slow


class Scenario(NamedTuple):
    """A training stage that continues from a randomly initialized model."""

    initial_config: moe.Config
    overrides: dict[str, object]


KEY = jax.random.key(0)
TOKEN_IDS_BT = np.arange(64).reshape(2, 32)
BASE_SETTINGS = {
    "task": "domains",
    "modulus": 64,
    "steps": 12,
    "checkpoint_every": 2,
    "batch_tokens": 120,
    "vocab_size": 71,
}
REVIVAL_SETTINGS = {"revival_window": 3, "revival_threshold": 0.9, "revival_steps": 2, "balance": "none"}
SCENARIOS = {
    "upcycling": Scenario(
        make_tiny_config(**BASE_SETTINGS, dense_layers=(0,)),
        {"upcycle": True, "router_warmup": 1 / 6, "domain_tuning": 1 / 3, "revival": "clone", **REVIVAL_SETTINGS},
    ),
    "expert_choice": Scenario(make_tiny_config(**BASE_SETTINGS), {"router": "causal_expert_choice"}),
    "distillation": Scenario(
        make_tiny_config(**BASE_SETTINGS, gate_layers=4, score="sigmoid", init_scale=0.1, residual_scale=0.5),
        {
            "fresh_gate": True,
            "gate_layers": 2,
            "distillation": 1,
            "gate_dropout": 0.1,
            "revival": "boost",
            **REVIVAL_SETTINGS,
            "pairs": "generated",
            "pairs_per_step": 3,
            "contrastive": 0.1,
            "domain_kl": 0.1,
            "validate_every": 6,
        },
    ),
}


def init_scenario_model(scenario_name):
    return moe.Transformer.init(KEY, SCENARIOS[scenario_name].initial_config.model)


def build_trainer(scenario_name, **mesh_settings):
    initial_config, overrides = SCENARIOS[scenario_name]
    initial_config = apply_overrides(initial_config, mesh_settings)
    config = build_continuation_config(initial_config, overrides)
    dataset = open_dataset(config.data)
    pairs = open_pairs(config, dataset)
    return Trainer(fit_config_to_dataset(config, dataset, is_continuation=True), dataset, None, pairs, [initial_config])


@functools.cache
def get_training_function(scenario_name, **mesh_settings):
    """Returns `run_training` of `scenario_name` with its seed, learning rate and initial model bound.

    It compiles once.
    """
    trainer = build_trainer(scenario_name, **mesh_settings)
    return functools.partial(
        trainer.run_training, 0, 0.01, get_initial_model=lambda: init_scenario_model(scenario_name)
    )


def train_to_checkpoint(scenario_name, directory, step):
    """Trains the scenario in `directory` until `step`, and returns the checkpoint of that step."""
    train_until_interrupted(get_training_function(scenario_name), directory, at_step=step)
    return checkpoint.open_latest_checkpoint(directory)


def are_leaves_equal(first_tree, second_tree):
    leaf_pairs = zip(jax.tree.leaves(first_tree), jax.tree.leaves(second_tree), strict=True)
    return all(np.array_equal(first, second) for first, second in leaf_pairs)


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_resumed_recipe_run_equals_uninterrupted_run(scenario_name, tmp_path):
    for step in (2, 4, 8):  # inside revival windows and boosts, and at phase boundaries
        train_to_checkpoint(scenario_name, tmp_path, step)
    run_training = get_training_function(scenario_name)
    resumed_model, resumed_history = run_training(tmp_path)
    expected_model, expected_history = run_training()
    assert are_leaves_equal(resumed_model, expected_model)
    assert resumed_history == expected_history
    assert resumed_history.revivals != 0


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_sharded_recipe_run_matches_single_device(scenario_name):
    single_device_model, _ = get_training_function(scenario_name)()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moe.distributed.mesh.get_devices", lambda: jax.devices("cpu")[:4])
        sharded_model, _ = get_training_function(scenario_name, expert=2, fsdp=True)()
        assert_close(sharded_model, single_device_model, 2e-3)


def test_router_warmup_freezes_non_gate_weights_only_during_warmup(tmp_path):
    def get_non_gate_weights(model):
        return model.with_blocks(lambda _, block: block.replace(ffn=block.ffn.replace(gate=()))).weights

    initial_model = build_trainer("upcycling").adapt_model(init_scenario_model("upcycling"), 0)
    initial_weights = get_non_gate_weights(initial_model)
    warmup_model = train_to_checkpoint("upcycling", tmp_path, 2).load_model()
    assert are_leaves_equal(get_non_gate_weights(warmup_model), initial_weights)
    assert not are_leaves_equal(warmup_model.moe_layers[0].gate, initial_model.moe_layers[0].gate)

    later_weights = get_non_gate_weights(train_to_checkpoint("upcycling", tmp_path, 4).load_model())
    assert not any(map(np.array_equal, jax.tree.leaves(later_weights), jax.tree.leaves(initial_weights)))


def test_distillation_teacher_is_frozen_and_excluded_from_saved_model(tmp_path):
    final_checkpoint = train_to_checkpoint("distillation", tmp_path, 12)
    teacher_gate = init_scenario_model("distillation").moe_layers[0].gate
    recipe_state = final_checkpoint.restore_tree("recipes", RecipeState.init(final_checkpoint.config, [teacher_gate]))
    assert are_leaves_equal(recipe_state.teachers, teacher_gate)
    assert len(moe.load(tmp_path).moe_layers[0].gate) == 2


def test_distillation_gradient_updates_student_but_not_teacher():
    config = make_tiny_config(**BASE_SETTINGS, distillation=1)
    model = moe.Transformer.init(KEY, config.model)
    teacher_gate = init_scenario_model("distillation").moe_layers[0].gate

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def compute_loss_and_gradients(weights, teacher_gate):
        recipes = Recipes(RecipeState(teachers=(teacher_gate,)), 0, config)
        output = recipes.apply_router_overrides(model.replace(weights=weights), None)(TOKEN_IDS_BT)
        return recipes.compute_layer_loss(output.routings[0], None)

    initial_loss, (student_gradients, teacher_gradients) = compute_loss_and_gradients(model.weights, teacher_gate)
    assert student_gradients.blocks[0].ffn.gate[0].any()
    assert not any(gradient.any() for gradient in teacher_gradients)

    updated_weights = jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, model.weights, student_gradients)
    updated_loss, _ = compute_loss_and_gradients(updated_weights, teacher_gate)
    assert updated_loss < 0.95 * initial_loss


def test_domain_tuning_restricts_experts_only_during_initial_phase():
    config = make_tiny_config(steps=4, domain_tuning=0.5)
    model = moe.Transformer.init(KEY, config.model)

    def run_forward_pass(step):
        recipes = Recipes(RecipeState(), step, config)
        return recipes.apply_router_overrides(model, jnp.eye(2, dtype=bool))(TOKEN_IDS_BT)

    (routing,) = run_forward_pass(step=1).routings
    assert [np.unique(row).tolist() for row in routing.experts] == [[0, 2], [1, 3]]
    assert are_leaves_equal(run_forward_pass(step=2).logits, model.logits(TOKEN_IDS_BT))


def test_clone_revival_copies_weights_gate_column_and_bias_of_overloaded_expert():
    config = make_tiny_config(revival="clone", revival_window=1, revival_noise=0)
    model = moe.Transformer.init(KEY, config.model)
    model = model.replace(routers=(model.routers[0].replace(bias=jnp.array([0.1, 0.2, 0.3, -99])),))
    (routing,) = model(TOKEN_IDS_BT).routings
    revived_model, recipe_state = Recipes(RecipeState.init(config), 0, config).revive_experts(model, [routing], KEY)

    source_index_E = np.array([0, 1, 2, routing.load.argmax()])
    layer = model.moe_layers[0]
    revived_layer = revived_model.moe_layers[0]
    assert are_leaves_equal(revived_layer.experts, jax.tree.map(lambda weight: weight[source_index_E], layer.experts))
    assert are_leaves_equal(revived_layer.gate, layer.gate[0][:, source_index_E])
    assert are_leaves_equal(revived_model.routers[0].bias, model.routers[0].bias[source_index_E])
    assert recipe_state.revivals[0].revived == 1


def test_contrastive_loss_increases_held_out_pair_margin():
    settings = BASE_SETTINGS | {"steps": 300, "log_every": 100, "checkpoint_every": 300}
    config = make_tiny_config(**settings, pairs="generated", num_experts=8)
    pairs = open_pairs(config, open_dataset(config.data))

    def measure_pair_margin(loss_weight):
        model = moe.train(apply_overrides(config, {"contrastive": loss_weight}))
        return compute_pair_metrics(model, pairs, 32)["pair_margin"]

    baseline_margin = measure_pair_margin(0)
    assert measure_pair_margin(1) > 1.2 * baseline_margin > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distillation": 1}, "distillation requires a source model"),
        ({"upcycle": True}, "upcycle requires a dense source model"),
        ({"contrastive": 1}, "contrastive needs pairs"),
        ({"contrastive": 1, "pairs": "generated", "pairs_per_step": 1}, "no negatives"),
        ({"domain_kl": 1}, "two or more domains"),
        ({"domain_tuning": 1}, "two or more domains"),
        ({"domain_kl": 1, "task": "domains", "accumulate": 8}, "2 sequences per microbatch; got 1"),
        ({"domain_tuning": 1, "task": "domains", "k": 3}, "at least k=3 experts per domain; got 2"),
        ({"domain_weights": (1, 2, 3), "task": "domains"}, "at most 2 values, one per domain; got 3"),
        ({"revival": "clone", "trainable": "routers"}, "requires trainable=all"),
        ({"router_warmup": 0.1, "trainable": "experts"}, "freezes them"),
    ],
)
def test_train_rejects_recipe_with_unmet_requirement(settings, message):
    with pytest.raises(moe.InputError, match=message):
        moe.train(make_tiny_config(**settings))
