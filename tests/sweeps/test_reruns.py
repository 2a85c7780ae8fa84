"""What a sweep or `moe.train` reuses when its command is repeated after an edit."""

import dataclasses
import functools
import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import moe
from moe.sweeps.experiment import load_experiment
from moe.sweeps.identity import build_manifest, get_default_workdir
from moe.sweeps.plan import make_plan
from moe.sweeps.results import Results
from tests.compatibility.cases import read_files
from tests.helpers import TINY_SETTINGS, make_prose

EXPERIMENT = """import dataclasses
import moe
ROUTER_SCALE = 1
STAGE_SCALE = 1
OFFSET = 1
@dataclasses.dataclass(frozen=True)
class Scaled(moe.Router):
    def logits(self, x, gate):
        return ROUTER_SCALE * x @ gate
@dataclasses.dataclass(frozen=True)
class Sharpen:
    def __call__(self, model):
        return model.with_layer(temperature=1 / STAGE_SCALE)
@dataclasses.dataclass(frozen=True)
class Measure:
    def __call__(self, config, dataset, model):
        return {"rounds": 6 / OFFSET}
def get_arms(config):
    return [moe.Arm("a", {"router": Scaled()}, [Sharpen()], measure=Measure())]
"""
BUILT_IN_ROUTER_EXPERIMENT = EXPERIMENT.replace('{"router": Scaled()}', "{}")
SCALE = 1.0


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_experiment(source):
    path = Path("experiment.py")
    path.write_text(source)
    return path


def run_source(source, **overrides):
    return moe.run_sweep(write_experiment(source), overrides=TINY_SETTINGS | {"seeds": 1} | overrides, quiet=True)


def plan_default_workdir(source, overrides=None, **options):
    plan = make_plan(load_experiment(write_experiment(source)), overrides, **options)
    return get_default_workdir(plan, build_manifest(plan))


@pytest.mark.parametrize(("constant", "is_new_run"), [("ROUTER_SCALE", True), ("STAGE_SCALE", True), ("OFFSET", False)])
def test_default_workdir_depends_on_constants_of_routers_and_stages_only(constant, is_new_run, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # later tests reuse the compiled programs
    edited_source = EXPERIMENT.replace(f"{constant} = 1", f"{constant} = 2")
    assert (plan_default_workdir(edited_source) != plan_default_workdir(EXPERIMENT)) == is_new_run


def test_default_workdir_ignores_execution_settings():
    overrides = {"checkpoint_every": 7, "log_every": 3, "remat": True}
    assert plan_default_workdir(EXPERIMENT, overrides) == plan_default_workdir(EXPERIMENT)


def test_default_workdir_depends_on_every_swept_pairs_file():
    def plan_with_first_file(word):
        for name, text in (("a.jsonl", word), ("b.jsonl", "same")):
            rows = [json.dumps({"a": f"{text} {index}", "b": f"{index} {text}"}) for index in range(200)]
            Path(name).write_text("\n".join(rows))
        return plan_default_workdir(
            EXPERIMENT, {"contrastive": 1.0}, sweep={"pairs": ["a.jsonl", "b.jsonl"]}, data="a.txt"
        )

    Path("a.txt").write_text(make_prose(), encoding="utf-8")
    assert plan_with_first_file("one") != plan_with_first_file("two")


@pytest.mark.slow
def test_edited_constant_replaces_jitted_and_memoized_results_in_one_process(monkeypatch):
    get_offset = functools.cache(lambda: SCALE)

    @dataclasses.dataclass(frozen=True)
    class ConstantWeights(moe.Router):
        def weights(self, logits, experts, state, config):
            return experts * 0 + SCALE + get_offset()

    route = jax.jit(moe.route, static_argnums=2)

    def compute_weight():
        config = moe.LayerConfig(num_experts=3, router=ConstantWeights())
        return route(np.ones((1, 3), np.float32), moe.RouterState.init(config), config).weights[0, 0]

    assert compute_weight() == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert compute_weight() == 10


def test_edited_comparison_replaces_its_earlier_metrics(tmp_path):
    Results(tmp_path, "a").add_row("rows", {"arm": "a", "seed": 0, "loss": 3.0})
    for _ in range(2):
        Results(tmp_path, "a").add_comparison_metrics(lambda row, rows: {"loss": 2 * row["loss"], "gap": 1})
    assert Results(tmp_path, "a").record["rows"][0]["loss"] == 6
    Results(tmp_path, "a").add_comparison_metrics(lambda row, rows: {})
    assert Results(tmp_path, "a").record["rows"] == [{"arm": "a", "seed": 0, "loss": 3.0}]


def test_router_error_names_file_and_line():
    source = EXPERIMENT.replace("x @ gate", "x @ gaet")
    message = r"experiment\.py, line 9: NameError"
    with pytest.raises(moe.InputError, match=message):
        moe.run_sweep(write_experiment(source), "run", overrides=TINY_SETTINGS, quiet=True)
    assert not Path("run/manifest.json").exists()  # the mended router can use the same workdir
    with pytest.raises(moe.InputError, match=message):
        moe.train(overrides=TINY_SETTINGS | {"router": runpy.run_path("experiment.py")["Scaled"]()})


@pytest.mark.slow
def test_mended_measure_is_computed_from_checkpoints_in_same_default_workdir():
    with pytest.raises(moe.InputError, match=r"arm 'a'.*experiment\.py, line 17: ZeroDivisionError"):
        run_source(BUILT_IN_ROUTER_EXPERIMENT.replace("/ OFFSET", "/ 0"))
    (trained_directory,) = Path().glob("runs/experiment/*/checkpoints/a/seed-0-trained")
    trained_files = read_files(trained_directory)

    (first_row,) = run_source(BUILT_IN_ROUTER_EXPERIMENT)["rows"]
    results = run_source(BUILT_IN_ROUTER_EXPERIMENT.replace("/ OFFSET", "/ 3"))

    (second_row,) = results["rows"]
    assert (first_row["rounds"], second_row["rounds"]) == (6, 2)
    assert second_row["loss"] == first_row["loss"]
    assert [row["rounds"] for row in results["superseded"]] == [6]
    assert Path(results["workdir"]) == trained_directory.parents[2]
    assert read_files(trained_directory) == trained_files
    assert run_source(BUILT_IN_ROUTER_EXPERIMENT.replace("/ OFFSET", "/ 3")) == results


@pytest.mark.slow
def test_train_rejects_workdir_after_router_constant_changes(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # later tests reuse the compiled programs
    monkeypatch.setattr("moe.training.trainer.Trainer.run_training", lambda *_, **__: 1 / 0)

    def train(source):
        router = runpy.run_path(str(write_experiment(source)))["Scaled"]()
        moe.train(workdir="run", overrides=TINY_SETTINGS | {"router": router})

    with pytest.raises(ZeroDivisionError):  # the manifest is written before training
        train(EXPERIMENT)
    with pytest.raises(moe.InputError, match=r"changed \(code\.Scaled\)"):
        train(EXPERIMENT.replace("ROUTER_SCALE = 1", "ROUTER_SCALE = 2"))


@pytest.mark.slow
def test_run_resumes_with_other_checkpoint_interval_and_trailing_slash():
    moe.train(workdir="base", overrides=TINY_SETTINGS)
    overrides = {"steps": 4, "batch_tokens": 96, "log_every": 2, "held_out_problems": 50}
    first = moe.run_sweep("train", overrides=overrides | {"start_from": "base"}, quiet=True)
    second = moe.run_sweep("train", overrides=overrides | {"start_from": "base/", "checkpoint_every": 3}, quiet=True)
    assert second == first
