"""Tests of the values that a sweep accepts, and of the learning rate that each arm gets."""

import json

import numpy as np
import pytest

import moe
from moe.config.overrides import diff_configs
from moe.config.user_files import SHIPPED_EXPERIMENTS
from moe.sweeps.experiment import load_experiment
from moe.sweeps.plan import make_plan

CONFIG_RATE = moe.Config().train.learning_rate
EXPERIMENT = """
import moe

LEARNING_RATES = {"arithmetic": {"a": 0.123, "b": 0.321}}
TUNED_SETTINGS = {"dim": 64, "steps": 1000, "batch_tokens": 1536}

def get_config(size):
    config = moe.default_config(size)
    config.model.moe.dim = 64
    config.train.steps = 1000
    config.train.batch_tokens = 1536
    return config

def get_arms(config):
    return [moe.Arm("a"), moe.Arm("b", {"temperature": 2.0})]
"""


@pytest.fixture
def tuned_experiment(tmp_path):
    path = tmp_path / "tuned.py"
    path.write_text(EXPERIMENT)
    return load_experiment(path)


def get_rates(plan):
    return [arm.config.train.learning_rate for arm in plan.arms.values()]


@pytest.mark.parametrize(
    "overrides",
    [{"dim": 128}, {"num_layers": 7}, {"num_experts": 64}, {"warmup": 0}, {"batch_tokens": 96}, {"steps": 20_000}],
)
def test_stored_rates_are_unused_under_other_settings(overrides, tuned_experiment):
    plan = make_plan(tuned_experiment, overrides)
    assert set(get_rates(plan)) == {CONFIG_RATE}
    (note,) = plan.notes
    assert f"{next(iter(overrides))}=" in note


@pytest.mark.parametrize("overrides", [{"dim": 64}, {"steps": 10, "batch_tokens": 768}, {"seeds": 1, "remat": True}])
def test_stored_rates_are_used_under_equivalent_settings(overrides, tuned_experiment):
    plan = make_plan(tuned_experiment, overrides)
    assert get_rates(plan) == [0.123, 0.321]
    assert not plan.notes


@pytest.mark.parametrize("statement", ["config.model.moe.dim = 128", f"config.train.learning_rate = {CONFIG_RATE}"])
def test_stored_rates_are_unused_after_get_config_is_edited(statement, tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(EXPERIMENT.replace("return config", f"{statement}; return config"))
    assert set(get_rates(make_plan(load_experiment(path)))) == {CONFIG_RATE}


@pytest.mark.parametrize("path", sorted(SHIPPED_EXPERIMENTS.glob("*.py")), ids=lambda path: path.stem)
def test_shipped_experiment_declares_the_settings_of_its_stored_rates(path):
    experiment = load_experiment(path)
    if experiment.learning_rates:
        assert set(diff_configs(experiment.config, experiment.tuned_config)) <= {"sweep.seeds", "sweep.max_seeds"}
    else:
        assert experiment.tuned_config is None


def test_sweep_never_compares_stored_rates_with_the_config_rate(tuned_experiment):
    assert set(get_rates(make_plan(tuned_experiment, sweep={"dim": [64, 128]}))) == {CONFIG_RATE}


def test_rate_of_an_arm_takes_precedence_over_stored_rate(tmp_path):
    path = tmp_path / "experiment.py"
    path.write_text(
        "import moe\nLEARNING_RATES = {'arithmetic': {'*': 0.04}}\n"
        "def get_arms(config): return [moe.Arm('stored'), moe.Arm('own', {'learning_rate': 0.01})]"
    )
    plan = make_plan(load_experiment(path))
    assert get_rates(plan) == [0.04, 0.01]
    assert plan.arms["own"].owns_first_phase


def test_numpy_values_give_the_same_plan_as_python_values():
    experiment = load_experiment("train:smoke")
    sweep = {"k": [1, 2], "temperature": [0.5], "score": ["sigmoid"]}
    python_plan = make_plan(experiment, {"num_layers": 2, "dense_layers": [0], "tied": True}, sweep)
    numpy_plan = make_plan(
        experiment,
        {"num_layers": np.int64(2), "dense_layers": np.arange(1), "tied": np.True_},
        {key: np.array(values) for key, values in sweep.items()},
    )
    assert list(numpy_plan.arms) == ["k=1, temperature=0.5, score=sigmoid", "k=2, temperature=0.5, score=sigmoid"]
    assert [arm.config for arm in numpy_plan.arms.values()] == [arm.config for arm in python_plan.arms.values()]
    assert json.dumps(numpy_plan.user_settings) == json.dumps(python_plan.user_settings)


def test_swept_list_keeps_its_text_in_the_arm_name():
    plan = make_plan(load_experiment("train:smoke"), sweep={"dense_layers": [[], (0,)]})
    assert list(plan.arms) == ["dense_layers=[]", "dense_layers=(0,)"]


@pytest.mark.parametrize("values", [[], np.arange(0), 2, np.int64(2), np.array(2), "none", {1, 2}, None])
def test_sweep_requires_a_list_of_values(values):
    with pytest.raises(moe.InputError, match=r"the sweep of model.moe.k requires a list of at least one value"):
        make_plan(load_experiment("train:smoke"), sweep={"k": values})
