import contextlib

import jax
import pytest

import moe
from moe.analysis.calibration import open_calibration_set
from moe.cli.main import main
from moe.pruning.validation import check_repair_losses
from tests.analysis.cases import (
    COMMON_LETTERS,
    RARE_EXPERT,
    RARE_LETTERS,
    make_alphabet_model,
    replace_ffn_fields,
    write_text_file,
)
from tests.checkpointing.huggingface.cases import assert_trees_equal
from tests.helpers import make_prose, make_random_model, sample_normal, write_jsonl

pytestmark = pytest.mark.slow


def perturb_rare_expert(model):
    """Replaces the weights of `RARE_EXPERT` in `model` with noise, and zeroes its gate weights for the rare letters."""
    layer = model.moe_layers[0]
    (gate,) = layer.gate
    experts = jax.tree.map(
        lambda weight: weight.at[RARE_EXPERT].set(sample_normal(0, *weight.shape[1:]) / 10), layer.experts
    )
    return replace_ffn_fields(model, gate=(gate.at[6:9, RARE_EXPERT].set(0),), experts=experts)


def copy_rare_expert(source_model, target_model):
    """Returns `target_model` with the rare expert's weights and gate column from `source_model`."""
    source_layer = source_model.moe_layers[0]
    target_layer = target_model.moe_layers[0]
    experts = jax.tree.map(
        lambda target, source: target.at[RARE_EXPERT].set(source[RARE_EXPERT]),
        target_layer.experts,
        source_layer.experts,
    )
    gate = target_layer.gate[0].at[:, RARE_EXPERT].set(source_layer.gate[0][:, RARE_EXPERT])
    return replace_ffn_fields(target_model, gate=(gate,), experts=experts)


def test_repair_selects_and_updates_only_perturbed_expert(tmp_path):
    original_model = make_alphabet_model()
    perturbed_model = perturb_rare_expert(original_model)
    common_path = write_text_file(tmp_path / "common.txt", COMMON_LETTERS * 50)
    rare_path = write_text_file(tmp_path / "rare.txt", RARE_LETTERS * 500)
    pairs = [{"a": RARE_LETTERS * repeats, "b": "z" + RARE_LETTERS * repeats} for repeats in range(1, 6)]
    baseline_profile = moe.profile_routing(original_model, [common_path, rare_path])
    with pytest.raises(moe.InputError, match="no expert's activation rate decreased"):
        moe.repair_expert(original_model, common_path, earlier=baseline_profile)

    result = moe.repair_expert(
        perturbed_model,
        rare_path,
        pairs=write_jsonl(tmp_path / "pairs.jsonl", pairs),
        earlier=baseline_profile,
        watch=common_path,
        overrides={"steps": 150, "batch_tokens": 96},
    )
    before = result["before"]
    after = result["after"]
    assert result["expert"] == RARE_EXPERT
    assert result["target_rate"] > 0.99
    assert before["rates"] == [0, 0]
    assert after["rates"][0] > 0.6
    assert after["losses"][0] < 0.6 * before["losses"][0]
    assert after["losses"][1] == pytest.approx(before["losses"][1], rel=0.02)
    assert_trees_equal(copy_rare_expert(perturbed_model, result.model).weights, perturbed_model.weights)
    assert_trees_equal(result.model.routers, perturbed_model.routers)


def test_repair_that_increases_loss_writes_nothing(tmp_path, capsys):
    moe.export(make_alphabet_model(), tmp_path / "model")
    rare_path = write_text_file(tmp_path / "rare.txt", RARE_LETTERS * 500)
    arguments = ["repair", str(tmp_path / "model"), str(rare_path), "--layer=0", f"--expert={RARE_EXPERT}"]
    arguments += ["--steps=1", "--learning-rate=30", "--out", str(tmp_path / "out")]
    assert main(arguments) == 2
    assert "the repair increases the loss on rare" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("losses", "budget", "message"),
    [
        ([2.02, 1.0], None, "on trained from 2.0000 to 2.0200"),
        ([1.5, 1.1], None, r"on watched by 10\.0%, which exceeds budget=5\.0%"),
        ([2.1, 1.0], 0.02, r"on trained by 5\.0%, which exceeds budget=2\.0%"),
        ([1.5, 1.04], None, None),
        ([2.02, 1.0], 0.02, None),
    ],
)
def test_repair_budget_limits_each_domain_and_trained_mean(losses, budget, message):
    with pytest.raises(moe.InputError, match=message) if message else contextlib.nullcontext():
        check_repair_losses([2.0, 1.0], losses, ["trained", "watched"], 1, budget)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_bias_on_scores_reaches_target_activation_rate(score, tmp_path):
    model = make_random_model(score=score, bias_space="scores", temperature=0.5)
    calibration_set = open_calibration_set(model, write_text_file(tmp_path / "a.txt", make_prose(20)), overlap=False)
    biased_model = moe.add_expert_bias(model, 0, 1, moe.compute_bias_for_rate(model, calibration_set, 0, 1, 0.8))
    load_E = calibration_set.count_tokens_per_expert(biased_model)[0]
    assert load_E[1] / load_E.sum() * model.config.moe.k == pytest.approx(0.8, abs=0.01)
