"""Tests that workdirs from released versions can be reopened and resumed. See tests/stored/README.md."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import moe
from moe.config.format_1 import FORMAT_1_DEFAULTS
from moe.sweeps.scoreboard import read_verdicts
from tests.compatibility.cases import (
    EXPECTED,
    STORED,
    assert_json_matches,
    assert_outputs_match,
    assert_scores_match,
    get_resuming_overrides,
    read_files,
    read_json,
    resume_command,
    run_command,
)

pytestmark = pytest.mark.slow

MACHINE_DEPENDENT_METRICS = ["decode_tokens_per_s", "train_tokens_per_s", "peak_bytes"]
RENAMED_TAG_PREFIXES = {
    "train/loss": "loss/train",
    "max_vio/": "routing/max_vio/",
    "load_cv/": "routing/load_cv/",
}


def get_current_tag(stored_tag):
    for stored_prefix, prefix in RENAMED_TAG_PREFIXES.items():
        if stored_tag.startswith(stored_prefix):
            return prefix + stored_tag.removeprefix(stored_prefix)
    return stored_tag


def list_event_files(workdir):
    return set(Path(workdir).rglob("events.out.*"))


def read_scalars(event_files):
    """Returns the `[step, value]` pairs of each TensorBoard scalar tag in `event_files`."""
    scalars = {}
    for path in sorted(event_files):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    scalars.setdefault(value.tag, []).append([event.step, value.simple_value])
    return scalars


def assert_scalars_match(event_files, expected):
    """Asserts that the TensorBoard scalars in `event_files` match `expected`.

    `expected` contains only the steps after the checkpoint, so a run that restarts from step 0 fails.
    """
    ignored_tags = [f"result/{metric}" for metric in MACHINE_DEPENDENT_METRICS]
    expected = {get_current_tag(tag): values for tag, values in expected.items() if tag not in ignored_tags}
    assert_json_matches(read_scalars(event_files), expected, allow_new_keys=True)


def assert_rows_match(actual, expected):
    """Asserts that the result rows `actual` match `expected`, ignoring the text of the `health` warnings."""
    assert_json_matches(actual, expected, ignored_values=[*MACHINE_DEPENDENT_METRICS, "health"], allow_new_keys=True)


def flatten_config(tree, prefix=""):
    settings = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            settings |= flatten_config(value, f"{prefix}{name}.")
        else:
            settings[prefix + name] = value
    return settings


def rerun_format_1_sweep(workdir, mesh_overrides):
    overrides = FORMAT_1_DEFAULTS | flatten_config(read_json(workdir / "manifest.json")["config"]) | mesh_overrides
    del overrides["model.vocab_size"]
    overrides.pop("data.keep_blank_lines", None)
    return moe.run_sweep("train", workdir, data=STORED / "notes.txt", overrides=overrides, quiet=True)


@pytest.mark.usefixtures("definition_1_expert_load")
def test_format_1_checkpoint_reproduces_result_row(tmp_path):
    """Without results.json, a sweep restores the model, optimizer and history, and evaluates the model again."""
    workdir = shutil.copytree(STORED / "format-1", tmp_path / "workdir")
    (workdir / "results.json").unlink()
    rows = rerun_format_1_sweep(workdir, {})["rows"]
    expected_rows = read_json(STORED / "format-1/results.json")["rows"]
    assert_rows_match(rows, expected_rows)
    assert rows[0]["loss"] == pytest.approx(expected_rows[0]["loss"], rel=1e-5)
    assert read_files(workdir / "checkpoints") == read_files(STORED / "format-1/checkpoints")


def test_format_1_workdir_reopens_on_another_mesh(tmp_path):
    workdir = shutil.copytree(STORED / "format-1", tmp_path / "workdir")
    results = rerun_format_1_sweep(workdir, {"mesh.expert": 2, "dispatch": "ring"})
    assert results["rows"] == read_json(STORED / "format-1/results.json")["rows"]
    assert "stored scores of score definition 1" in (workdir / "table.md").read_text(encoding="utf-8")
    assert (workdir / "results.json").read_bytes() == (STORED / "format-1/results.json").read_bytes()


def test_unfinished_format_1_sweep_evaluates_finished_runs_again(tmp_path):
    workdir = shutil.copytree(STORED / "format-1", tmp_path / "workdir")
    manifest = read_json(workdir / "manifest.json")
    manifest["config"]["sweep"]["seeds"] = 2  # the run with seed 1 is then pending
    (workdir / "manifest.json").write_text(json.dumps(manifest))
    (stored_row,) = read_json(workdir / "results.json")["rows"]

    results = rerun_format_1_sweep(workdir, {})

    assert results["score_definition"] == 2
    assert results["superseded"] == [stored_row | {"score_definition": 1}]
    first_row, _ = results["rows"]
    assert first_row["curve"] == stored_row["curve"]
    assert first_row["loss"] != stored_row["loss"]
    assert read_files(workdir / "checkpoints/train/seed-0") == read_files(STORED / "format-1/checkpoints/train/seed-0")
    assert "as an earlier version read it: train, seed 0." in (workdir / "table.md").read_text(encoding="utf-8")
    assert rerun_format_1_sweep(workdir, {}) == results


@pytest.mark.parametrize("name", EXPECTED["unfinished_runs"])
@pytest.mark.usefixtures("definition_1_prefixes")
def test_interrupted_run_resumes_to_expected_model(name, custom_classes):
    expected = EXPECTED["unfinished_runs"][name]
    overrides = dict(expected["overrides"])
    for key, (class_name, fields) in expected["custom"].items():
        overrides[key] = custom_classes[class_name](**fields)
    workdir = f"unfinished/{name}"
    old_event_files = list_event_files(workdir)
    overrides |= get_resuming_overrides(moe.train, data="notes.txt", workdir=workdir, overrides=overrides)

    model = moe.train(data="notes.txt", workdir=workdir, overrides=overrides)

    assert_scalars_match(list_event_files(workdir) - old_event_files, expected["scalars"])
    assert_outputs_match(model, workdir, tolerance=1e-3)
    expected_scores = copy.deepcopy(expected["scores"])
    if name == "selected-experts":  # its tokenizer is lossy on this text, so score definition 2 has no bits per byte
        del expected_scores["bits_per_byte"], expected_scores["domains"]["documents"]["bits_per_byte"]
        assert "no_bits_per_byte" in moe.evaluate(model, "documents.jsonl")["domains"]["documents"]
    assert_scores_match(model, ["documents.jsonl"], expected_scores)
    assert read_json(f"{workdir}/manifest.json")["format"] == 2
    assert_outputs_match(moe.train(data="notes.txt", workdir=workdir, overrides=overrides), workdir, tolerance=1e-3)


def test_interrupted_sweep_resumes_to_expected_rows(artifacts, capsys):
    expected = EXPECTED["unfinished_sweep"]
    workdir = artifacts / "unfinished/sweep"
    (finished_row,) = read_json(workdir / "results.json")["rows"]
    old_event_files = list_event_files(workdir)

    resume_command(capsys, *expected["arguments"], "--workdir", workdir)

    rows = read_json(workdir / "results.json")["rows"]
    assert rows[0] == finished_row
    assert_rows_match(rows, expected["rows"])
    assert rows[1]["health"][0] == expected["rows"][1]["health"][0]  # from the checkpoint's history
    assert_scalars_match(list_event_files(workdir) - old_event_files, expected["scalars"])


def test_finished_sweep_reopens_without_training(artifacts, capsys):
    workdir = artifacts / "finished-sweep"
    stored_results = read_json(workdir / "results.json")
    stored_verdicts = read_verdicts(workdir)
    stored_checkpoints = read_files(workdir / "checkpoints")
    (workdir / "verdicts.json").unlink()

    resume_command(capsys, *EXPECTED["finished_sweep"]["arguments"], "--workdir", workdir)

    assert read_files(workdir / "checkpoints") == stored_checkpoints
    assert read_json(workdir / "results.json") == stored_results
    for verdict, stored_verdict in zip(read_verdicts(workdir), stored_verdicts, strict=True):
        assert (verdict["text"], verdict["word"]) == (stored_verdict["text"], stored_verdict["word"])


def test_scoreboard_reads_stored_verdicts(artifacts, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # one line for each claim
    run_command("scoreboard", "finished-sweep")
    output = capsys.readouterr().out
    for claim in read_json("finished-sweep/verdicts.json")["claims"]:
        (line,) = [line for line in output.splitlines() if claim["text"] in line]
        assert claim["word"].replace("no clear effect", "inconclusive") in line


def test_scoreboard_labels_earlier_score_definition_on_files(artifacts, capsys):
    verdicts = read_json("finished-sweep/verdicts.json")
    Path("text-sweep").mkdir()
    Path("text-sweep/verdicts.json").write_text(json.dumps(verdicts | {"command": "moe run --data notes.txt"}))
    run_command("scoreboard", "finished-sweep", "text-sweep", "--markdown")
    labeled_lines = [line for line in capsys.readouterr().out.splitlines() if "score definition 1" in line]
    assert len(labeled_lines) == len(verdicts["claims"])
    assert all("notes.txt" in line for line in labeled_lines)
