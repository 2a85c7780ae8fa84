"""Reads what a sweep logs through TensorBoard's own backend."""

import math
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

import moe
from moe.data.loading import open_dataset
from moe.report.load_chart import draw_load_chart
from moe.report.tensorboard import EventWriter
from moe.sweeps.experiment import load_experiment
from moe.sweeps.hparams import write_hparams
from moe.sweeps.plan import make_plan
from moe.sweeps.schedule import RunSpec
from moe.sweeps.workdir_layout import WorkdirLayout
from moe.training.validation import Validator
from tests.helpers import TINY_SETTINGS, make_random_model, make_tiny_config

BAR_COLOR = (0, 114, 178)


def read_hparams_dashboard(logdir):
    """Returns the experiment and the session groups that TensorBoard serves for `logdir`."""
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(logdir))
    multiplexer.Reload()
    provider = MultiplexerDataProvider(multiplexer, str(logdir))
    routes = HParamsPlugin(TBContext(data_provider=provider)).get_plugin_apps()
    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 100}
    groups = Client(routes["/session_groups"]).post(json=request).json["sessionGroups"]
    return Client(routes["/experiment"]).post(json={}).json, groups


def log_sweep(workdir, sweep, loss):
    """Logs two seeds of each arm of `sweep` without training. Their losses average to `loss`."""
    plan = make_plan(load_experiment("train:smoke"), sweep=sweep)
    layout = WorkdirLayout(workdir, plan)
    runs = [RunSpec(arm, seed) for arm in plan.arms.values() for seed in (0, 1)]
    write_hparams(layout, runs)
    for run in runs:
        with EventWriter(layout.get_row_event_directory(run), resume_at=1) as writer:
            writer.add_scalars({"result/loss": loss + run.seed - 0.5}, 20)


def test_hparams_averages_seeds_but_not_sweeps_with_equal_names(tmp_path):
    log_sweep(tmp_path / "a/run", {"k": [1, 2]}, loss=1)
    log_sweep(tmp_path / "b/run", {"k": [1, 2]}, loss=3)
    _, groups = read_hparams_dashboard(tmp_path)
    rows = [(group["hparams"]["model.moe.k"], group["metricValues"][0]["value"]) for group in groups]
    assert sorted(rows) == [(1, 1), (1, 3), (2, 1), (2, 3)]


def test_hparams_lists_settings_that_vary_in_any_sweep(tmp_path):
    log_sweep(tmp_path / "k", {"k": [1, 2]}, loss=1)
    log_sweep(tmp_path / "capacity", {"capacity_factor": [None, 1.5]}, loss=1)
    experiment, groups = read_hparams_dashboard(tmp_path)
    assert {info["name"]: info["type"] for info in experiment["hparamInfos"]} == {
        "arm": "DATA_TYPE_STRING",
        "model.moe.k": "DATA_TYPE_FLOAT64",
        "model.moe.capacity_factor": "DATA_TYPE_FLOAT64",
    }
    assert len(groups) == 4


def test_hparams_of_finished_runs_gain_setting_that_new_arm_varies(tmp_path):
    def log_arms(arms_source, pending_names):
        path = tmp_path / f"{pending_names[0]}.py"
        path.write_text(f"import moe\ndef get_arms(config):\n    return [{arms_source}]\n")
        plan = make_plan(load_experiment(path))
        write_hparams(WorkdirLayout(tmp_path, plan), [RunSpec(plan.arms[name], 0) for name in pending_names])
        return [group["hparams"] for group in read_hparams_dashboard(tmp_path)[1]]

    assert log_arms('moe.Arm("a")', ["a"]) == [{"arm": "a"}]
    assert log_arms('moe.Arm("a"), moe.Arm("b", {"noise": 1}, [moe.Train({"noise": 2})])', ["b"]) == [
        {"arm": "a", "model.moe.noise": 0},
        {"arm": "b", "model.moe.noise": 1, "phase_2.model.moe.noise": 2},
    ]


@pytest.mark.parametrize("load", [[30, 10, 20, 20], [900, 0, 60, 40]])
def test_load_chart_has_labels_and_bars_to_scale(load):
    pixels = np.asarray(draw_load_chart(np.array(load)).convert("RGB"))
    bar_rows, bar_columns = np.nonzero((pixels == BAR_COLOR).all(-1))
    bottom = bar_rows.max()
    (mean_row,) = np.flatnonzero((pixels == (213, 94, 0)).all(-1)[:, bar_columns.min()])
    center_columns = np.linspace(bar_columns.min(), bar_columns.max(), 9).astype(int)[1::2]
    heights = [bottom + 1 - bar_rows[bar_columns == column].min(initial=bottom + 1) for column in center_columns]
    np.testing.assert_allclose(heights, np.array(load) / np.mean(load) * (bottom + 1 - mean_row), atol=1)
    is_text = (pixels == 0).all(-1)
    assert is_text[: bottom - 5, : bar_columns.min() - 6].any()
    assert is_text[bottom + 3 :].any()


@pytest.mark.parametrize("has_tensorboard", [True, False])
def test_default_validation_costs_one_percent_of_flops_and_stays_out_of_history(has_tensorboard, monkeypatch):
    evaluate = mock.Mock(return_value={"domains": {}})
    monkeypatch.setattr("moe.training.validation.evaluate_domains", evaluate)
    config = make_tiny_config(steps=1010, batch_tokens=1536, log_every=25)
    logger = mock.Mock()
    validator = Validator(config, open_dataset(config.data), None, logger, has_tensorboard=has_tensorboard)
    model = make_random_model()
    validator.validate_initial_model(model)
    for step in range(10, 1011, 10):
        validator.validate_if_due(model, step, 10)
    # A forward pass over 4,096 tokens has the FLOPs of 0.89 steps.
    expected_steps = [*range(100, 1001, 100), 1010] if has_tensorboard else []
    assert [call.args[1] for call in logger.write_validation_scalars.call_args_list] == expected_steps
    assert evaluate.call_count == len(expected_steps)
    logger.log_validation.assert_not_called()


@dataclass(frozen=True)
class UniformRouter(moe.Router):
    """Gives all experts one logit, so the entropy is maximal and every token selects the first k experts."""

    def logits(self, x, gate_DE):
        return 0 * (x @ gate_DE)


@pytest.fixture
def compilation_log(caplog):
    jax.config.update("jax_log_compiles", True)  # `jax.log_compiles` would miss the sweep's threads
    yield caplog
    jax.config.update("jax_log_compiles", False)


@pytest.mark.slow
def test_sweep_logs_loss_first_and_validates_without_further_compilation(tmp_path, compilation_log, monkeypatch):
    monkeypatch.setattr("moe.evaluation.costs.compile_decode_loop", lambda _: lambda _: None)
    schedule = {"schedule": "cosine", "warmup_steps": 0, "learning_rate": 0.01, "log_every": 1}
    routing = {"router": UniformRouter(), "balance": "none", "num_experts": 8}
    overrides = TINY_SETTINGS | schedule | routing | {"task": "domains", "batch_tokens": 384}
    workdir = tmp_path / "work"
    (row,) = moe.run_sweep("train", workdir, overrides=overrides, quiet=True)["rows"]
    assert sum(message.startswith("Compiling jit(evaluate_batch)") for message in compilation_log.messages) == 1

    experiment, (group,) = read_hparams_dashboard(workdir)
    tags = [info["name"]["tag"] for info in experiment["metricInfos"]]  # the dashboards sort by name
    assert tags[:4] == ["loss/train", "loss/validation", "optimization/learning_rate", "optimization/router_entropy"]
    assert group["hparams"] == {"arm": "train"}
    events = EventAccumulator(str(workdir / "tensorboard/train/seed-0")).Reload()
    assert min(events.Tags()["images"]) > tags[3]

    def get_values(tag):
        return [event.value for event in events.Scalars(tag)]

    assert get_values("loss/train") == pytest.approx([loss for _, loss in row["curve"]], abs=1e-5)
    assert get_values("result/loss") == pytest.approx([row["loss"]])
    expected_rates = optax.cosine_decay_schedule(0.01, 4)(np.arange(4))
    np.testing.assert_allclose(get_values("optimization/learning_rate"), expected_rates, rtol=1e-5)
    assert get_values("optimization/router_entropy") == pytest.approx([math.log(8)] * 4, abs=1e-3)
    (warning_event,) = events.Tensors("health/dominant/layer_0")
    assert warning_event.tensor_proto.string_val[0].decode() in row["health"]
    model = moe.load(workdir / row["checkpoint"], custom=[UniformRouter])
    domains = open_dataset(model.data).get_split("validation")
    assert get_values("loss/validation") == pytest.approx([moe.evaluate_domains(model, domains, 1)["loss"]])
