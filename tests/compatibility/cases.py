"""The expected results that commit dfbcf8f computed for the stored fixtures, and comparison assertions."""

import ast
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import moe
from moe.cli.main import main
from moe.cli.sweeps import extract_overrides
from tests.helpers import assert_close

STORED = Path(__file__).parents[1] / "stored"
ARTIFACTS = STORED / "artifacts-1"


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


EXPECTED = read_json(ARTIFACTS / "expected.json")


def read_files(directory):
    """Returns the bytes of each file under `directory`, by relative path."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_expected_array(model_path, name):
    with np.load(ARTIFACTS / "expected.npz") as arrays:
        return arrays[f"{model_path}/{name}"]


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def get_resuming_flags(message):
    """Returns the flags that the error `message` of a sweep gives for resuming its workdir, as a shell splits them."""
    return shlex.split(message.partition("To resume it, set: ")[2])


def get_resuming_overrides(run, *arguments, **options):
    """Calls `run`, which is `moe.train` or `moe.run_sweep`, and returns the settings that its error gives."""
    with pytest.raises(moe.InputError, match="To resume it") as error:
        run(*arguments, **options)
    if run is moe.train:
        return ast.literal_eval(str(error.value).partition("add these overrides: ")[2])
    other_arguments, overrides = extract_overrides(get_resuming_flags(str(error.value)))
    assert not other_arguments
    return dict(overrides)


def resume_command(capsys, *arguments):
    """Runs a command of dfbcf8f, and again with the flags that its error gives."""
    assert main([str(argument) for argument in arguments]) == 2
    run_command(*arguments, *get_resuming_flags(capsys.readouterr().err))


def assert_outputs_match(model, model_path, tolerance):
    """Compares the logits and routing of `model` with those recorded for `model_path`."""
    output = model(read_expected_array(model_path, "token_ids"))
    for field in ("experts", "kept"):
        actual = [getattr(routing, field) for routing in output.routings]
        np.testing.assert_array_equal(actual, read_expected_array(model_path, field), err_msg=field)
    routing_weights = np.stack([routing.weights for routing in output.routings])
    assert_close(routing_weights, read_expected_array(model_path, "weights"), tolerance)
    assert_close(output.logits, read_expected_array(model_path, "logits"), tolerance)


def assert_json_matches(actual, expected, *, ignored_values=(), allow_new_keys=False, path="$"):
    """Compares two JSON trees, floats to within 0.1%. A key in `ignored_values` must exist, with any value."""
    options = {"ignored_values": ignored_values, "allow_new_keys": allow_new_keys}
    if isinstance(expected, dict):
        assert not expected.keys() - actual.keys(), f"{path} lacks keys"
        assert allow_new_keys or not actual.keys() - expected.keys(), f"{path} has new keys"
        for key, value in expected.items():
            if key not in ignored_values:
                assert_json_matches(actual[key], value, path=f"{path}.{key}", **options)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_json_matches(actual[index], value, path=f"{path}[{index}]", **options)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4), path
    else:
        assert actual == expected, path


def _remove_bits_per_byte(scores):
    return {key: value for key, value in scores.items() if key != "bits_per_byte"}


def assert_scores_match(model, files, expected):
    """Evaluates `model` on `files` against scores of definition 1. It needs the fixture `definition_1_prefixes`.

    Definition 1 counted the loss of a row's EOS token in `bits_per_byte`, and reported that score for a lossy
    tokenizer, so it is compared only for `.txt`.
    """
    if files != ["notes.txt"]:
        domains = {name: _remove_bits_per_byte(scores) for name, scores in expected["domains"].items()}
        expected = _remove_bits_per_byte(expected) | {"domains": domains}
    assert_json_matches(moe.evaluate(model, files), expected, allow_new_keys=True)
