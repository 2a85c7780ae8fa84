import enum
import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.config.overrides import CONFIG_KEYS, apply_overrides, flatten_config
from moe.config.validation import FractionBelowOne, PositiveFloat, PositiveInt, validate_value

DEFAULTS = flatten_config(moe.Config())
NUMERIC_KEYS = [key for key in CONFIG_KEYS if type(DEFAULTS[key]) in (int, float) or DEFAULTS[key] is None]


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (np.int64(3), PositiveInt, 3),
        (1e3, PositiveInt, 1000),
        (1e18, PositiveInt, 10**18),
        (np.array(2), PositiveInt, 2),
        (jnp.bfloat16(0.5), PositiveFloat, 0.5),
        (enum.Enum("Activation", {"GELU": "gelu"}, type=str).GELU, str, "gelu"),
        (2, PositiveFloat, 2.0),
        (1e300, PositiveFloat, 1e300),
        (np.float32(0.5), PositiveFloat | None, 0.5),
        (None, PositiveFloat | None, None),
        (range(1, 3), tuple[PositiveInt, ...], (1, 2)),
    ],
)
def test_value_is_converted_to_builtin_type(value, annotation, expected):
    actual = validate_value("name", value, annotation)
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "3", None, math.nan, math.inf, [1]])
def test_invalid_integer_error_includes_parameter_range_and_value(value):
    with pytest.raises(moe.InputError) as error_info:
        validate_value("k", value, PositiveInt)
    assert str(error_info.value) == f"k must be an integer > 0; got {value!r}"


@given(st.floats())
def test_range_annotation_accepts_only_values_in_interval(value):
    if 0 <= value < 1:
        assert validate_value("warmup", value, FractionBelowOne) == value
    else:
        with pytest.raises(moe.InputError, match="warmup must be a finite number >= 0 and < 1"):
            validate_value("warmup", value, FractionBelowOne)


@pytest.mark.parametrize("value", [-1, math.nan, math.inf])
def test_every_numeric_setting_declares_a_range(value):
    for key in NUMERIC_KEYS:
        with pytest.raises(moe.InputError, match=f"^{key.rpartition('.')[2]} must be"):
            apply_overrides(moe.Config(), {key: value})


def test_config_rejects_dict_for_dataclass_section():
    with pytest.raises(moe.InputError, match="model must be a ModelConfig"):
        moe.Config(model={"num_layers": 1})


def test_set_is_rejected_for_an_ordered_setting():
    with pytest.raises(moe.InputError, match="domain_weights must be a list"):
        moe.TrainConfig(domain_weights={3.0, 1.0})


@pytest.mark.parametrize(("name", "expected"), [("runs/base/", "runs/base"), ("./base//", "./base"), ("/", "/")])
def test_start_from_ignores_trailing_slash(name, expected):
    assert moe.TrainConfig(start_from=name).start_from == expected


def test_none_means_an_empty_list():
    assert moe.TrainConfig(domain_weights=None) == moe.TrainConfig()
    assert apply_overrides(moe.Config(), {"domain_weights": None, "dense_layers": None}) == moe.Config()


def test_array_is_accepted_for_a_list_setting():
    assert moe.TrainConfig(domain_weights=np.array([3, 1])).domain_weights == (3.0, 1.0)
