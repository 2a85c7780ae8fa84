import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.config import serialization
from moe.config.format_1 import FORMAT_1_DEFAULTS
from moe.config.overrides import CONFIG_KEYS, apply_overrides, flatten_config
from moe.config.serialization import deserialize_config, serialize_config

UNSTORED_KEYS = {"model.moe.dispatch", "mesh.data", "mesh.expert", "mesh.fsdp"}
FORMAT_1_CONFIG = json.loads((Path(__file__).parents[1] / "stored/format-1/manifest.json").read_text())["config"]


def test_every_setting_except_mesh_and_dispatch_is_stored():
    assert flatten_config(serialize_config(moe.Config())).keys() == set(CONFIG_KEYS) - UNSTORED_KEYS


def test_format_1_defaults_cover_settings_absent_from_format_1_manifest():
    assert FORMAT_1_DEFAULTS.keys() == set(CONFIG_KEYS) - UNSTORED_KEYS - flatten_config(FORMAT_1_CONFIG).keys()


def test_format_1_config_ignores_changed_defaults(monkeypatch):
    changed_defaults = apply_overrides(moe.Config(), {"residual_scale": 0.5, "tied": True})
    monkeypatch.setattr(serialization, "Config", lambda: changed_defaults)
    model_config = deserialize_config(FORMAT_1_CONFIG).model
    assert model_config.residual_scale == 1.0
    assert not model_config.tied


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "tied": st.booleans(),
            "k": st.integers(1, 16),
            "capacity_factor": st.none() | st.floats(0.1, 4),
            "domain_weights": st.lists(st.floats(0.1, 9), max_size=3),
            "pairs": st.text(),
        },
    )
)
def test_config_round_trips_through_json(settings):
    config = apply_overrides(moe.Config(), settings)
    assert deserialize_config(json.loads(json.dumps(serialize_config(config)))) == config


@pytest.mark.parametrize("stored_value", [False, True])
def test_removed_setting_is_dropped_from_stored_config(stored_value):
    stored = FORMAT_1_CONFIG | {"data": FORMAT_1_CONFIG["data"] | {"keep_blank_lines": stored_value}}
    assert vars(deserialize_config(stored).data).items() >= FORMAT_1_CONFIG["data"].items() - {
        ("keep_blank_lines", False)
    }
    assert "keep_blank_lines" not in serialization.fill_format_1_defaults(stored)["data"]
    with pytest.raises(moe.InputError, match="unknown setting keep_blank_lines"):
        apply_overrides(moe.Config(), {"keep_blank_lines": stored_value})
