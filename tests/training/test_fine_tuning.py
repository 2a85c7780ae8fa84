"""Fine-tuning: runs that start from a saved source model."""

import functools
import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import moe
from moe.checkpointing import checkpoint
from moe.cli.main import main
from moe.config.overrides import apply_overrides
from moe.sweeps.experiment import load_experiment
from moe.sweeps.plan import make_plan
from moe.tokenization.arithmetic import ArithmeticTokenizer
from moe.tokenization.tokenizer import ByteTokenizer
from moe.training.fine_tuning import PretrainedResolver
from moe.training.memory_estimate import check_host_memory
from moe.training.preparation import fit_config_to_dataset
from moe.training.step import init_train_state
from moe.training.trainer import Trainer
from tests.helpers import assert_close, make_tiny_config
from tests.training.interruption import train_until_interrupted

pytestmark = pytest.mark.slow

# Like a pretrained model, the source has a long context, unused embedding rows, and non-default settings.
SOURCE_CONFIG = make_tiny_config(
    num_layers=2, context=131_072, vocab_size=260, k=3, normalize=True, balance="sign", dtype="bfloat16"
)
ONE_LAYER_CONFIG = apply_overrides(SOURCE_CONFIG, {"num_layers": 1})  # compiles faster
SHORT_RUN_SETTINGS = {
    "steps": 4,
    "log_every": 2,
    "checkpoint_every": 2,
    "context": 32,
    "batch_tokens": 128,
    "held_out_chars": 100,
}
EXPERT_SUBSET_SETTINGS = {"trainable": "experts", "trainable_layers": (1,), "trainable_experts": (3, 0)}
LEARNING_RATE = 0.003


def save_random_model(directory, config=SOURCE_CONFIG, seed=0, tokenizer=None):
    """Saves a checkpoint with random weights in `directory`, and returns the value for `start_from`."""
    abstract_model = moe.Transformer.init_abstract(config.model, tokenizer or ByteTokenizer())
    rng = np.random.default_rng(seed)
    weights = jax.tree.map(
        lambda array: (rng.standard_normal(array.shape) / 4).astype(array.dtype), abstract_model.weights
    )
    routers = tuple(moe.RouterState.init(config.model.moe) for _ in abstract_model.routers)
    checkpoint.save_checkpoint(directory, abstract_model.replace(weights=weights, routers=routers), config, 1, {})
    return str(directory)


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("source"))


@pytest.fixture
def plan_factory(source_path, text_path):
    def build_plan(experiment_name, **overrides):
        return make_plan(load_experiment(experiment_name), {"start_from": source_path} | overrides, data=text_path)

    return build_plan


@functools.cache
def get_expert_subset_trainer(source_path, text_path, **mesh_settings):
    settings = SHORT_RUN_SETTINGS | EXPERT_SUBSET_SETTINGS | mesh_settings | {"start_from": source_path}
    resolver = PretrainedResolver()
    config = resolver.build_config(moe.Config(), settings)
    dataset = resolver.open_dataset(config, text_path)
    return Trainer(fit_config_to_dataset(config, dataset), dataset, resolver.find_source(config))


def find_changed_arrays(model_before, model_after):
    """Maps the path of each array that differs between `model_before` and `model_after` to its changed expert ids.

    The value is None for an array without an expert axis.
    """
    changes = {}
    leaf_pairs = zip(jax.tree.leaves_with_path(model_before), jax.tree.leaves(model_after), strict=True)
    for (path, old), new in leaf_pairs:
        old = np.asarray(old)
        new = np.asarray(new)
        if old.tobytes() == new.tobytes():
            continue
        changed_experts = np.flatnonzero((old != new).any((1, 2))).tolist() if old.ndim == 3 else None
        changes[jax.tree_util.keystr(path, simple=True, separator=".")] = changed_experts
    return changes


def test_trainable_experts_updates_only_subset_and_resumes_exactly(source_path, text_path, tmp_path):
    trainer = get_expert_subset_trainer(source_path, text_path, data=1, expert=1)
    uninterrupted_model, _ = trainer.run_training(0, LEARNING_RATE)
    expected_changes = {f"weights.blocks.1.ffn.experts.weights.{index}": [0, 3] for index in (0, 1)}
    assert find_changed_arrays(moe.load(source_path), uninterrupted_model) == expected_changes

    train_until_interrupted(trainer.run_training, 0, LEARNING_RATE, tmp_path)
    resumed_model, _ = trainer.run_training(0, LEARNING_RATE, tmp_path)
    assert not find_changed_arrays(resumed_model, uninterrupted_model)

    # The optimizer stores the float32 master weights and two moments of two experts, and a few bytes of counters.
    state_bytes = trainer.compile_steps().memory_analysis().alias_size_in_bytes
    optimizer_bytes = state_bytes - sum(array.nbytes for array in jax.tree.leaves(uninterrupted_model))
    assert 0 <= optimizer_bytes - 12 * 2 * SOURCE_CONFIG.model.moe.expert_params < 64


def test_trainable_experts_trains_and_resumes_on_mesh(source_path, text_path, tmp_path, eight_devices):
    sharded_trainer = get_expert_subset_trainer(source_path, text_path, expert=4, fsdp=True)
    model, _ = sharded_trainer.run_training(0, LEARNING_RATE)
    assert list(find_changed_arrays(moe.load(source_path), model).values()) == [[0, 3], [0, 3]]

    train_until_interrupted(sharded_trainer.run_training, 0, LEARNING_RATE, tmp_path / "sharded")
    resumed_model, _ = sharded_trainer.run_training(0, LEARNING_RATE, tmp_path / "sharded")
    assert not find_changed_arrays(resumed_model, model)

    def load_scaled_first_moments(directory):
        train_config = apply_overrides(SOURCE_CONFIG, EXPERT_SUBSET_SETTINGS | {"optimizer": "adamw"}).train
        abstract_optimizer = jax.eval_shape(lambda: init_train_state(model, train_config)).optimizer
        _, adamw_state = checkpoint.open_latest_checkpoint(directory).restore_tree("optimizer", abstract_optimizer)
        _, (adam_state, _, _) = adamw_state
        return [100 * np.asarray(array) for array in jax.tree.leaves(adam_state.mu)]

    single_device_trainer = get_expert_subset_trainer(source_path, text_path, data=1, expert=1)
    single_device_trainer.run_training(0, LEARNING_RATE, tmp_path / "single")
    assert_close(load_scaled_first_moments(tmp_path / "sharded"), load_scaled_first_moments(tmp_path / "single"), 0.05)


def test_router_fine_tuning_sweep_saves_self_contained_checkpoint(text_path, tmp_path):
    source_path = save_random_model(tmp_path / "source", ONE_LAYER_CONFIG)
    source_copy = shutil.copytree(source_path, tmp_path / "copy")
    workdir = tmp_path / "run"
    command = ["run", "--config", "train", "--from", str(source_copy), "--data", str(text_path)]
    command += ["--workdir", str(workdir)]
    command += [f"--config.{key}={value}" for key, value in (SHORT_RUN_SETTINGS | {"trainable": "routers"}).items()]
    assert main(command) == 0
    (row,) = json.loads((workdir / "results.json").read_text())["rows"]
    assert row["source_loss"] == row["start_loss"] != row["loss"]
    assert row["trained_params"] == 16 * 4
    table = (workdir / "table.md").read_text(encoding="utf-8")
    assert f"| {row['start_loss']:.3f} |" in table
    assert "settings, copy has" in table
    assert tmp_path.name not in table

    save_random_model(source_copy, ONE_LAYER_CONFIG, seed=1)
    assert main(command) == 2  # the source has the same path and different weights
    shutil.rmtree(source_copy)
    model = moe.load(workdir / row["checkpoint"])
    assert model.config == ONE_LAYER_CONFIG.model
    assert find_changed_arrays(moe.load(source_path), model).keys() == {"weights.blocks.0.ffn.gate.0", "routers.0.bias"}


def test_full_fine_tuning_scales_learning_rate_and_preserves_context_length(text_path, tmp_path):
    source_path = save_random_model(tmp_path, ONE_LAYER_CONFIG)
    config = moe.Config(train=moe.TrainConfig(start_from=source_path, steps=1, warmup=0, weight_decay=0))
    model = moe.train(config, text_path, overrides={"k": 2, "dtype": "float32", "context": 16, "batch_tokens": 64})
    assert model.config == apply_overrides(ONE_LAYER_CONFIG, {"k": 2, "dtype": "float32"}).model
    max_updates = jax.tree.map(
        lambda new, old: abs(np.asarray(new) - old).max(),
        jax.tree.leaves(model.weights),
        jax.tree.leaves(moe.load(source_path, "float32").weights),
    )
    # The magnitude of Adam's first update equals the learning rate.
    assert max_updates == pytest.approx([0.002] * len(max_updates), rel=0.02)


def test_overrides_and_arm_settings_take_precedence_over_source_config(plan_factory):
    plan = plan_factory("temperature_sweep:gpu", k=2)
    experiment_settings = {"score": "softmax", "bias_space": "logits"}
    expected = apply_overrides(SOURCE_CONFIG, {"k": 2, "temperature": 3, "context": 1024, **experiment_settings}).model
    assert plan.arms["T=3"].config.model == expected
    assert {arm.config.train.learning_rate for arm in plan_factory("k_sweep").arms.values()} == {0.002}
    assert plan_factory("train", learning_rate=0.01).config.train.learning_rate == 0.01


def test_start_from_preserves_experiment_settings_and_allows_from_scratch_arm(source_path, text_path, tmp_path):
    (tmp_path / "experiment.py").write_text(f"""
import moe
def get_config(size):
    config = moe.default_config(size)
    config.train.start_from = {source_path!r}
    config.model.moe.temperature = 0.5
    return config
def get_arms(config):
    return [moe.Arm("tuned"), moe.Arm("scratch", {{"start_from": ""}})]
""")
    tuned_arm, scratch_arm = make_plan(load_experiment(tmp_path / "experiment.py"), data=text_path).arms.values()
    assert tuned_arm.config.model.moe == apply_overrides(SOURCE_CONFIG, {"temperature": 0.5}).model.moe
    assert scratch_arm.config == apply_overrides(moe.Config(), {"temperature": 0.5})
    assert scratch_arm.source is None


def test_fine_tuning_plan_omits_dense_baselines_and_dependent_claims(plan_factory):
    plan = plan_factory("k_sweep")
    assert list(plan.arms) == ["k=1", "k=2", "k=4"]
    assert {name for claim in plan.claims for name in claim.arm_names} == set(plan.arms)
    assert "“dense, equal FLOPs”" in plan.skipped_arm_messages[0]
    assert "dense_layers" in plan.skipped_arm_messages[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dim": 64}, "dim=64 would change the weight shapes .* which has dim=16; leave that setting out"),
        ({"heads": 4}, "heads=4 would change"),
        ({"tokenizer": "bpe"}, "would replace the tokenizer"),
        ({"trainable_experts": (0,)}, "needs trainable=experts"),
        ({"trainable": "experts", "trainable_experts": (4,)}, "trainable_experts must be between 0 and 3; got 4"),
        ({"trainable": "experts", "trainable_experts": (1, 1)}, "twice"),
        ({"trainable": "routers", "trainable_layers": (2,)}, r"MoE layer indices \(0, 1\); got 2"),
    ],
)
def test_fine_tuning_plan_rejects_incompatible_override(plan_factory, overrides, message):
    with pytest.raises(moe.InputError, match=message):
        plan_factory("train", **overrides)


def test_train_rejects_source_incompatible_with_data_or_settings(source_path, text_path, tmp_path):
    dense_path = save_random_model(tmp_path / "dense", make_tiny_config(dense_layers=(0,)))
    tokenizer = ArithmeticTokenizer()
    arithmetic_config = make_tiny_config(vocab_size=tokenizer.vocab_size)
    arithmetic_path = save_random_model(tmp_path / "arithmetic", arithmetic_config, tokenizer=tokenizer)
    for data, overrides, message in [
        (None, {"start_from": source_path}, "requires --data"),
        (text_path, {"start_from": arithmetic_path}, "cannot read files"),
        (text_path, {"start_from": dense_path, "trainable": "routers"}, "no routers to train"),
        (text_path, {"start_from": dense_path, "k": 1}, "is dense"),
    ]:
        with pytest.raises(moe.InputError, match=message):
            moe.train(data=data, overrides=overrides)


def test_memory_estimate_counts_frozen_weights_once(monkeypatch):
    config = make_tiny_config(dim=1024, hidden=512, num_experts=32, num_layers=2, dtype="bfloat16")
    routers_only_config = apply_overrides(config, {"trainable": "routers"})
    router_params = 2 * 1024 * 32
    total_params = moe.Transformer.init_abstract(config.model, ByteTokenizer()).params
    expected_bytes = 2 * total_params + 14 * router_params
    assert moe.estimate(routers_only_config).state_bytes == pytest.approx(expected_bytes, rel=1e-3)

    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=3 * total_params))
    check_host_memory(routers_only_config)
    with pytest.raises(moe.InputError, match="GB"):
        check_host_memory(config)
