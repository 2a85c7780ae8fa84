"""Tests of the record of which settings the user specified."""

import copy
import dataclasses
import pickle

import pytest
from ml_collections import ConfigDict

import moe
from moe.config.overrides import apply_overrides, get_specified_settings, to_config


def get_specified(**sections):
    return get_specified_settings(moe.Config(**sections))


def test_constructor_records_keyword_and_positional_defaults():
    assert get_specified() == {}
    assert get_specified(train=moe.TrainConfig(1000, learning_rate=0.01)) == {
        "train.steps": 1000,
        "train.learning_rate": 0.01,
    }


def test_replace_records_its_changes_and_keeps_earlier_ones():
    train = dataclasses.replace(moe.TrainConfig(warmup=0.1), learning_rate=0.01)
    assert get_specified(train=train) == {"train.warmup": 0.1, "train.learning_rate": 0.01}


def test_record_does_not_affect_equality_or_fields():
    train = moe.TrainConfig(steps=moe.TrainConfig.steps)
    assert train == moe.TrainConfig()
    assert hash(train) == hash(moe.TrainConfig())
    assert dataclasses.asdict(train) == vars(moe.TrainConfig())


@pytest.mark.parametrize("copy_config", [copy.copy, copy.deepcopy, lambda config: pickle.loads(pickle.dumps(config))])
def test_record_survives_copying(copy_config):
    assert get_specified(train=copy_config(moe.TrainConfig(steps=1000))) == {"train.steps": 1000}
    config_dict = moe.default_config("smoke")
    config_dict.model.moe.k = 2
    assert get_specified_settings(to_config(copy_config(config_dict))) == {"model.moe.k": 2}


def test_config_dict_records_assignments_but_not_its_preset():
    config = moe.tuned_config()
    config.update_from_flattened_dict({"train.steps": 1000})
    config.model.update({"moe": {"k": 2}})
    config.recipe = {"revival": "none"}
    expected = {"train.steps": 1000, "model.moe.k": 2, "recipe.revival": "none"}
    assert get_specified_settings(to_config(config)) == expected
    assert get_specified_settings(to_config(config.copy_and_resolve_references())) == expected


def test_dump_of_a_config_specifies_only_its_changes():
    tree = dataclasses.asdict(moe.Config(train=moe.TrainConfig(steps=5)))
    assert get_specified_settings(to_config(ConfigDict(tree))) == {"train.steps": 5}


def test_internal_override_is_not_recorded():
    config = apply_overrides(moe.Config(train=moe.TrainConfig(steps=5, seed=1)), {"seed": 2, "k": 1})
    assert get_specified_settings(config) == {"train.steps": 5}
