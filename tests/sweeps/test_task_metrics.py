"""Tasks of lm-evaluation-harness as the metrics of a sweep."""

import csv
import json
from pathlib import Path

import pytest

import moe
from moe.cli.main import main
from moe.evaluation.harness.api import open_tasks
from tests.evaluation.task_files import DOCUMENTS, write_task
from tests.helpers import TINY_SETTINGS, make_prose

pytest.importorskip("lm_eval")

EXPERIMENT = """import moe
TASKS = moe.Tasks(["rolling"], include_path="tasks", limit=3)
CLAIMS = [moe.Claim("it compresses", "rolling/bits_per_byte", "a", "lower", 20)]
def get_arms(config):
    return [moe.Arm("a")]
"""
SETTINGS = TINY_SETTINGS | {"seeds": 1, "tokenizer": "bytes"}
del SETTINGS["held_out_problems"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prose.txt").write_text(make_prose())
    Path("experiment.py").write_text(EXPERIMENT)
    write_task(tmp_path / "tasks", "rolling")


def run_experiment():
    return moe.run_sweep("experiment.py", "workdir", data=["prose.txt"], overrides=SETTINGS, quiet=True)


@pytest.mark.slow
def test_task_metrics_reach_the_reports_and_an_added_task_repeats_no_training(tmp_path):
    (row,) = run_experiment()["rows"]
    checkpoint = Path("workdir", row["checkpoint"])
    scores = moe.evaluate_tasks(moe.load(checkpoint), "rolling", include_path="tasks", limit=3)["results"]["rolling"]
    assert row["rolling/bits_per_byte"] == pytest.approx(scores["bits_per_byte,none"])
    (claim,) = json.loads(Path("workdir/verdicts.json").read_text())["claims"]
    assert f"{row['rolling/bits_per_byte']:.3f}" in claim["ours"]
    assert "superseded" not in run_experiment()

    modification_times = {path: path.stat().st_mtime_ns for path in checkpoint.rglob("*")}
    write_task(tmp_path / "tasks", "choice")
    overrides = [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    command = ["run", "--config=experiment.py", "--workdir=workdir", "--data=prose.txt", *overrides]
    assert main([*command, "--tasks=choice"]) == 0
    assert {path: path.stat().st_mtime_ns for path in checkpoint.rglob("*")} == modification_times
    (line,) = csv.DictReader(Path("workdir/results.csv").read_text(encoding="utf-8-sig").splitlines())
    assert float(line["rolling/bits_per_byte"]) == pytest.approx(row["rolling/bits_per_byte"])
    assert round(3 * float(line["choice/acc"]), 6) in (0, 1, 2, 3)
    assert "choice/acc_norm %" in Path("workdir/report.html").read_text(encoding="utf-8")


def test_claim_on_an_undeclared_task_metric_is_rejected_before_training():
    Path("experiment.py").write_text(EXPERIMENT.replace("rolling/bits_per_byte", "rolling/acc"))
    with pytest.raises(moe.InputError, match="unknown metric 'rolling/acc'; the tasks have rolling/bits_per_byte"):
        run_experiment()
    assert not Path("workdir").exists()


def test_fingerprint_depends_on_documents_and_options_but_not_on_the_directory(tmp_path):
    def get_fingerprint(directory_name, documents=DOCUMENTS, **options):
        directory = write_task(tmp_path / directory_name, "choice", documents)
        return open_tasks(moe.Tasks("choice", include_path=directory, **options)).fingerprint

    fingerprint = get_fingerprint("a")
    assert get_fingerprint("b") == fingerprint
    assert get_fingerprint("a", limit=2) != fingerprint
    assert get_fingerprint("a", num_fewshot=1) != fingerprint
    assert get_fingerprint("c", [document | {"label": 0} for document in DOCUMENTS]) != fingerprint
