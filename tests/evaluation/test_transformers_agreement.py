"""Compares `moe.evaluate` with transformers, on windows that benchmarks/eval_agreement.py selects independently."""

from pathlib import Path

import pytest

import moe
from tests.data.helpers import write_file

pytestmark = pytest.mark.transformers

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["llama", "granitemoe"], ids=["Metaspace with BOS", "byte-level without BOS"])
def test_loss_matches_transformers_over_several_windows(tmp_path, name):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from eval_agreement import compute_reference_scores

    directory = str(ROOT / "tests/stored/pretrained" / name)
    path = write_file(tmp_path, "a.txt", 'a cat sat\n\n\n  12 mats "<é>" 4\n' * 15 + "a mat")
    (expected,) = compute_reference_scores(directory, [path])

    scores = moe.evaluate(moe.load(directory, "float32"), path)["domains"]["a"]
    assert scores["tokens"] == expected.token_count > 2 * 64
    assert scores["loss"] == pytest.approx(expected.loss, abs=1e-5)
