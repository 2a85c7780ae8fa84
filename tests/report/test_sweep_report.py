import csv
import dataclasses
import re

import numpy as np
import pytest
import scipy.stats

from moe.report import plots
from moe.report.tables import Document
from moe.sweeps.experiment import Claim
from moe.sweeps.figures import draw_plots
from moe.sweeps.metric_tables import build_metric_tables
from moe.sweeps.provenance import Provenance
from moe.sweeps.summary import build_summary
from tests.report.cases import create_report, create_workdir, get_table_columns, make_row

FORMULA_NAME = '=1+1,"x"\n$y$'


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("report") / "run"


@pytest.fixture(scope="module")
def summary(workdir):
    extra_rows = [make_row("k=1", 1, 3), {"arm": FORMULA_NAME, "seed": 3, "failed": "the loss is NaN"}]
    return create_report(workdir, extra_arms=[(FORMULA_NAME, 4)], extra_rows=extra_rows)


def test_every_arm_has_a_verdict_and_an_inconclusive_one_gives_the_flag(summary):
    assert [finding.outcome for finding in summary.findings] == ["holds", "holds", "inconclusive"]
    assert FORMULA_NAME in summary.findings[-1].sentence
    assert re.search(r"about (\d+) seeds: --config.seeds=\1", summary.findings[-1].sentence)


def test_table_gives_each_arms_count_of_finished_seeds(summary):
    assert get_table_columns(summary, "Held-out")["seeds"] == {"k=1": "4", "k=2": "3", FORMULA_NAME: "3"}


def test_throughput_table_gives_paired_ratio_with_interval(summary):
    log_ratios = np.log([1.2, 1.1, 1.3, 1.2])
    lower, upper = np.exp(scipy.stats.ttest_1samp(log_ratios, 0).confidence_interval())
    columns = get_table_columns(summary, "Throughput")
    assert columns["training speed ratio"]["k=1"] == f"1.198 ({lower:.3f} to {upper:.3f})"
    assert columns["training speed ratio"]["k=2"] == "1 (baseline)"
    assert columns["training throughput (tokens/s)"]["k=1"] == "12,000 ± 816"


def test_sequential_report_explains_that_its_table_has_a_narrower_interval_than_its_verdict(tmp_path):
    plan, record = create_workdir(tmp_path / "run", overrides={"max_seeds": 8})
    claim = Claim("faster", "train_tokens_per_s", "k=1", "higher", "k=2")
    document = build_summary(dataclasses.replace(plan, claims=[claim]), record, Provenance())
    ratio = get_table_columns(document, "Throughput")["training speed ratio"]["k=1"]
    difference = get_table_columns(document, "Verdicts")["difference (interval)"]["faster"]
    lower_ratio, lower_percent = (float(re.search(r"\(([-+.\d]+)", cell)[1]) for cell in (ratio, difference))
    assert 1 + lower_percent / 100 < lower_ratio - 0.1
    (note,) = [table.note for table in document.tables if table.title == "Verdicts"]
    assert "t-intervals that assume a fixed seed count" in note


def test_ratios_to_different_timing_baselines_are_not_averaged():
    rows = [make_row("a", 1, 0), make_row("a", 1, 1) | {"timing_baseline": "c"}]
    tables = build_metric_tables({"a": rows, "b": [make_row("b", 1, 2)]}, [])
    columns = get_table_columns(Document("t", [], tables), "Throughput")
    assert columns["training speed ratio"] == {"a": "1.100", "b": "1.300"}
    assert columns["timing baseline"] == {"a": "c", "b": "k=2"}


def test_reference_section_says_whether_interval_contains_size(summary):
    columns = get_table_columns(summary, "Reference figures (reported for a 512-expert model on A100s, unverified)")
    assert columns["in our interval"] == {"k=1 is worse": "yes", "k=1 is far worse": "no"}


def test_accuracy_has_one_name_and_a_definition_in_all_files(summary, workdir):
    for name in ("table.md", "table.tex", "report.html", "figures/accuracy_against_cost.svg"):
        text = (workdir / name).read_text(encoding="utf-8").replace(r"\%", "%")
        assert "accuracy %" in text and "exact match %" not in text
    assert "exact match" in summary.definitions["accuracy %"]


def test_csv_has_a_line_per_run_with_metrics_and_settings(summary, workdir):
    with (workdir / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = {(line["arm"], line["seed"]): line for line in csv.DictReader(file)}
    assert len(lines) == 11
    line = lines[f"'{FORMULA_NAME}", "2"]
    assert (line["model.moe.k"], line["train_flops"], line["custom_gap"]) == ("4", "4000000000", "-0.5")
    assert (line["train.seed"], line["train.learning_rate"]) == ("2", "0.125")
    assert lines[f"'{FORMULA_NAME}", "3"]["failed"] == "the loss is NaN"


@pytest.mark.parametrize(
    ("removed_keys", "changes", "expected"),
    [
        ([], {}, "accuracy % against training compute (GFLOP)"),
        (["exact_match", "train_flops"], {}, "loss against active params"),
        ([], {"accuracy": 0.01, "exact_match": 0.01}, "loss against training compute (GFLOP)"),
        ([], {"train_flops": 1, "active_params": 1}, "accuracy %"),
    ],
)
def test_first_plot_has_the_meaningful_score_and_a_cost_that_varies(monkeypatch, removed_keys, changes, expected):
    monkeypatch.setattr(plots, "draw_cost_plot", lambda _name, _caption, x, y, *_: f"{y} against {x}")
    monkeypatch.setattr(plots, "draw_dot_plot", lambda _name, _caption, x, _estimates: x)
    rows = [make_row(f"k={k}", k, 0) | changes for k in (1, 2)]
    rows_by_arm = {row["arm"]: [{key: row[key] for key in row if key not in removed_keys}] for row in rows}
    assert draw_plots(rows_by_arm, [])[0] == expected
