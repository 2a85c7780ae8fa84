"""The models that `scripts/pretrained_fixtures.py` wrote with transformers, and helpers that modify copies of them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

PRETRAINED_DIRECTORY = Path(__file__).parents[2] / "stored" / "pretrained"
FAMILIES = ["granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "llama"]
with np.load(PRETRAINED_DIRECTORY / "logits.npz") as arrays:
    EXPECTED_LOGITS = dict(arrays)
TOKEN_IDS = EXPECTED_LOGITS.pop("ids")


def copy_fixture_with_overrides(name, parent_directory, tensors=None, **config_entries):
    """Copies the fixture `name` into `parent_directory`, and returns the copy's directory.

    `config_entries` are merged into config.json, and `tensors` into the weights. A None in `tensors` removes a tensor.
    """
    directory = shutil.copytree(PRETRAINED_DIRECTORY / name, parent_directory / name)
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_entries))
    if tensors:
        merged_tensors = load_tensors(directory) | tensors
        kept_tensors = {key: tensor for key, tensor in merged_tensors.items() if tensor is not None}
        safetensors.numpy.save_file(kept_tensors, directory / "model.safetensors")
    return directory


def update_json_files(directory, entries_by_file):
    """Merges entries into each JSON file of `directory`, which is created if necessary. None removes the file."""
    for name, entries in entries_by_file.items():
        path = directory / name
        if entries is None:
            path.unlink()
        else:
            path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | entries))
    return directory


def load_tensors(directory):
    """Returns the tensors of all safetensors files in `directory`, by name."""
    tensors = {}
    for path in directory.glob("*.safetensors"):
        tensors.update(safetensors.numpy.load_file(path))
    return tensors


def assert_trees_equal(actual, expected):
    """Asserts that the corresponding leaves of `actual` and `expected` have equal dtypes and values."""
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert actual_leaf.dtype == expected_leaf.dtype
        np.testing.assert_array_equal(actual_leaf, expected_leaf)
