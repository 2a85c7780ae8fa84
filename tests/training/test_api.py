"""Tests of how `moe.train` resolves and validates its arguments, without training."""

import dataclasses
import tracemalloc

import pytest

import moe
from moe.sweeps.experiment import load_experiment
from moe.sweeps.plan import make_plan
from tests.checkpointing.huggingface.cases import copy_fixture_with_overrides


class StopBeforeTraining(BaseException):
    """Carries the config with which `moe.train` would have trained."""


@pytest.fixture
def resolve_config(monkeypatch, text_path):
    def stop_before_training(config, *_):
        raise StopBeforeTraining(config)

    def get_training_config(config, data=text_path, **options):
        with pytest.raises(StopBeforeTraining) as stop_info:
            moe.train(config, data, **options)
        return stop_info.value.args[0]

    monkeypatch.setattr("moe.training.api.Trainer", stop_before_training)
    return get_training_config


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    """A Hugging Face model with k=3, where the default is 2."""
    return str(copy_fixture_with_overrides("granitemoe", tmp_path_factory.mktemp("source"), num_experts_per_tok=3))


def get_rate_and_k(config):
    return config.train.learning_rate, config.model.moe.k


def test_unspecified_settings_come_from_the_source_model(resolve_config, source_path):
    config = resolve_config(moe.Config(train=moe.TrainConfig(start_from=source_path)))
    assert get_rate_and_k(config) == (pytest.approx(0.03 / config.model.moe.dim, rel=0.5), 3)


def test_constructor_argument_equal_to_its_default_is_used(resolve_config, source_path):
    train = moe.TrainConfig(start_from=source_path, learning_rate=0.01)
    assert get_rate_and_k(resolve_config(moe.Config(train=train))) == (0.01, 3)
    config = resolve_config(moe.Config(moe.ModelConfig(moe.LayerConfig(k=2)), train))
    assert get_rate_and_k(config) == (0.01, 2)
    assert config.model.moe.balance == "aux_loss"  # the source's
    assert resolve_config(config) == config


def test_replaced_field_equal_to_its_default_is_used(resolve_config, source_path):
    train = dataclasses.replace(moe.TrainConfig(), start_from=source_path)
    assert resolve_config(moe.Config(train=train)).train.learning_rate != 0.01
    train = dataclasses.replace(train, learning_rate=0.01)
    assert resolve_config(moe.Config(train=train)).train.learning_rate == 0.01


def test_override_equal_to_its_default_is_used(resolve_config, source_path):
    overrides = {"start_from": source_path, "learning_rate": 0.01, "k": 2}
    assert get_rate_and_k(resolve_config(None, overrides=overrides)) == (0.01, 2)


@pytest.mark.parametrize(
    ("overrides", "expected_strength"),
    [
        ({"balance": "aux_loss"}, 3 * 0.001),  # k * router_aux_loss_coef
        ({"balance": "load_aware"}, None),
        ({"balance": "load_aware", "balance_strength": 2}, 2),
    ],
)
def test_balance_strength_is_inherited_only_with_its_balancer(
    resolve_config, source_path, overrides, expected_strength
):
    config = resolve_config(None, overrides={"start_from": source_path, **overrides})
    assert config.model.moe.balance_strength == expected_strength


def test_default_shape_that_contradicts_the_source_model_is_rejected(source_path, text_path):
    config = moe.Config(moe.ModelConfig(moe.LayerConfig(num_experts=16)), moe.TrainConfig(start_from=source_path))
    with pytest.raises(moe.InputError, match="num_experts=16 would change the weight shapes"):
        moe.train(config, text_path)


@pytest.mark.parametrize("file_names_source", [True, False])
def test_assignment_in_experiment_file_equal_to_its_default_is_used(
    file_names_source, source_path, text_path, tmp_path
):
    path = tmp_path / "experiment.py"
    path.write_text(f"""
import moe
def get_config(size):
    config = moe.default_config("smoke")
    config.train.start_from = {source_path if file_names_source else ""!r}
    config.train.learning_rate = 0.01
    config.model.moe.k = 2
    return config
""")
    plan = make_plan(load_experiment(path), {} if file_names_source else {"start_from": source_path}, data=text_path)
    assert get_rate_and_k(plan.arms["experiment"].config) == (0.01, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((data, r"data=.* is not a list of one or more paths") for data in ([], (), "", iter([]))),
        ([None], "must be a file, a directory or a glob; got None"),
        (3, "must be a file, a directory or a glob; got 3"),
    ],
)
def test_data_without_files_is_rejected(data, message):
    with pytest.raises(moe.InputError, match=message):
        moe.train(data=data)
    with pytest.raises(moe.InputError, match=message):
        moe.run_sweep("train:smoke", data=data, quiet=True)


def test_data_may_be_a_glob_iterator_or_omitted(resolve_config, text_path):
    assert resolve_config(None, text_path.parent.glob(text_path.name)).model.vocab_size == 257
    assert resolve_config(None, None).model.vocab_size < 257


def test_setting_under_two_names_is_rejected():
    with pytest.raises(moe.InputError, match=r"overrides contains model.moe.k under 2 names"):
        moe.train(overrides={"k": 1, "moe.k": 2})


@pytest.mark.parametrize(
    "overrides",
    [
        {"batch_tokens": 200_000_000},
        {"batch_tokens": 200_000_000, "steps": 1},
        {"batch_tokens": 10**11, "accumulate": 10**8},
        {"log_every": 10**9, "steps": 10**9, "checkpoint_every": 10**9},
        {"pairs_per_step": 10**9, "pairs": "generated"},
        {"held_out_problems": 10**10},
        {"dim": 10**6},
        {"num_experts": 10**9},
        {"num_layers": 10**9},
        {"gate_layers": 10**9},
        {"steps": 10**12},
        {"seeds": 10**9},
    ],
    ids=lambda overrides: "-".join(overrides),
)
def test_oversized_setting_is_rejected_before_allocation(overrides, monkeypatch):
    def fail_on_sampling(*_):
        pytest.fail("a batch was sampled")

    monkeypatch.setattr("moe.data.arithmetic.ProblemDistribution.sample_problems", fail_on_sampling)
    run_training = moe.train  # imports JAX before the allocations are traced
    tracemalloc.start()
    try:
        with pytest.raises(moe.InputError, match=next(iter(overrides))):
            run_training(overrides=overrides)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6


def test_context_longer_than_the_batch_is_rejected(text_path):
    with pytest.raises(moe.InputError, match="sequence length of 1000000000; got 1536"):
        moe.train(data=text_path, overrides={"context": 10**9})
