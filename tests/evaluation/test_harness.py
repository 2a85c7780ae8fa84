"""Tests `moe eval --tasks` and `moe.evaluate_tasks` on local task files."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import moe
from moe.checkpointing.checkpoint import save_checkpoint
from moe.cli.main import main
from moe.evaluation.harness.api import open_tasks
from tests.evaluation.task_files import DOCUMENTS, TASK_CONFIGS, write_task
from tests.evaluation.test_continuations import CONTEXT, compute_expected_score
from tests.helpers import make_random_model, make_tiny_config

pytest.importorskip("lm_eval")

PRETRAINED = Path(__file__).parents[1] / "stored/pretrained"


@pytest.fixture(scope="module")
def model():
    return make_random_model(context=CONTEXT)


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    for name in TASK_CONFIGS:
        write_task(directory, name)
    return directory


@pytest.fixture(autouse=True)
def built_in_tasks(monkeypatch, tmp_path):
    """Replaces the harness's own task files, which take seconds to index, with an empty directory."""
    directory = tmp_path / "lm_eval/tasks"
    directory.mkdir(parents=True)
    (directory / "manager.py").touch()
    monkeypatch.setattr("lm_eval.__file__", str(directory.parent / "__init__.py"))
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(directory / "manager.py"))
    monkeypatch.setattr("moe.evaluation.continuations._CPU_CHUNK_SIZE", 64)
    return directory


def list_responses(results, task):
    return [response for sample in results["samples"][task] for (response,) in sample["resps"]]


def score_bytes(model, token_ids, scored_count):
    return compute_expected_score(model, np.array(token_ids[-CONTEXT - 1 :]), scored_count)[0]


def test_choices_take_trailing_spaces_and_contexts_are_truncated_on_the_left(model, task_directory):
    random_state = random.getstate()
    results = moe.evaluate_tasks(model, "choice", include_path=task_directory, log_samples=True)
    expected = []
    for document in DOCUMENTS:
        context_ids = list(document["text"].rstrip().encode()) or [256]
        for choice in document["choices"]:
            choice_ids = list(f"{document['text']} {choice}".removeprefix(document["text"].rstrip()).encode())
            expected.append(score_bytes(model, context_ids + choice_ids, len(choice_ids)))
    assert [value for value, _ in list_responses(results, "choice")] == pytest.approx(expected, abs=1e-3)
    predictions = np.reshape(expected, (-1, 3)).argmax(1)
    assert results["results"]["choice"]["acc,none"] == np.mean(predictions == [row["label"] for row in DOCUMENTS])
    assert results["notes"] == ["Some prompts lost their start, to fit the context of 200 tokens."]
    assert random.getstate() == random_state


def test_rolling_windows_score_each_token_once(model, task_directory):
    results = moe.evaluate_tasks(model, ["roll*"], include_path=task_directory, log_samples=True)
    token_ids = [256, *f"{DOCUMENTS[-1]['text']}.".encode()]
    expected = score_bytes(model, token_ids[: CONTEXT + 1], CONTEXT)
    expected += score_bytes(model, token_ids, len(token_ids) - CONTEXT - 1)
    assert list_responses(results, "rolling")[-1] == pytest.approx(expected, abs=1e-2)


def test_continuation_longer_than_the_context_takes_overlapping_windows(model, tmp_path):
    write_task(tmp_path, "choice", [{"text": "a", "choices": ["xyz" * 83, "b"], "label": 0}])
    results = moe.evaluate_tasks(model, str(tmp_path / "choice.yaml"), log_samples=True)
    token_ids = list(b"a " + b"xyz" * 83)
    expected = score_bytes(model, token_ids[:201], 200) + score_bytes(model, token_ids, 50)
    assert list_responses(results, "choice")[0][0] == pytest.approx(expected, abs=1e-2)


@pytest.mark.slow
def test_generation_ends_before_a_stop_string_and_fits_a_short_context(model, tmp_path):
    prompts = [list(f"Q: {document['text']}".encode())[-CONTEXT // 2 :] for document in DOCUMENTS]
    outputs = [[*ids, 256] for ids in moe.generate_ids(model, prompts, CONTEXT // 2)]
    texts = [bytes(ids[: ids.index(256)]).decode(errors="replace") for ids in outputs]
    stop = next(character for character in "".join(texts)[2:] if character.isascii())
    write_task(tmp_path, "writing", generation_kwargs={"until": [stop]})
    results = moe.evaluate_tasks(model, "writing", include_path=tmp_path, log_samples=True)
    assert list_responses(results, "writing") == [text.split(stop)[0] for text in texts] != texts
    assert "max_gen_toks=256 was reduced to 100" in results["notes"][0]


def test_command_prints_a_table_or_only_json(model, task_directory, tmp_path, capsys):
    save_checkpoint(tmp_path / "model", model, make_tiny_config(context=CONTEXT, balance="none"), 0, {})
    command = ["eval", str(tmp_path / "model"), "--tasks=choice", f"--include-path={task_directory}", "--limit=2"]
    assert main([*command, "--num-fewshot=1", "--json", f"--log-samples={tmp_path / 'samples.jsonl'}"]) == 0
    results = json.loads(capsys.readouterr().out)
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert [sample["arguments"][0][0].count("\n\n") for sample in samples] == [1, 1]
    scores = results["results"]["choice"]
    assert scores["acc,none"] == np.mean([sample["acc"] for sample in samples])

    assert main([*command, "--num_fewshot=1"]) == 0
    expected_cells = ["choice", "3", "none", "1", "2", "acc", f"{scores['acc,none']:.4f}"]
    assert [*expected_cells, f"{scores['acc_stderr,none']:.4f}"] in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["--tasks=writng"], "unknown task 'writng'.*did you mean writing"),
        ({}, ["--tasks=writing,"], "non-empty names"),
        ({}, ["--tasks=writing", "--limit=0"], "limit"),
        ({}, ["--limit=3"], "has no effect without tasks"),
        ({}, ["--tasks=writing", "--include-path=absent"], "must be a directory of task files"),
        ({}, ["--tasks=broken"], "broken.yaml is not a valid task file"),
        ({}, ["--tasks=writing", "--log-samples=absent/samples.jsonl"], "existing directory"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, ["--tasks=writing"], "writing or its dataset.*absent"),
        ({"doc_to_text": "{{absent}}"}, ["--tasks=writing"], "'absent' is undefined"),
        ({"unsafe_code": True}, ["--tasks=writing"], "--confirm-run-unsafe-code"),
        ({"generation_kwargs": {"until": [], "num_beams": 4}}, ["--tasks=writing"], "num_beams=4"),
    ],
)
def test_invalid_task_is_reported_before_the_model_is_opened(tmp_path, capsys, changes, arguments, message):
    directory = write_task(tmp_path / "tasks", "writing", **changes)
    (directory / "broken.yaml").write_text("task: [broken")
    assert main(["eval", str(tmp_path / "absent-model"), f"--include-path={directory}", *arguments]) == 2
    output = capsys.readouterr()
    assert not output.out
    assert re.search(f"^moe: .*{message}", output.err.splitlines()[-1])


def test_missing_extra_is_reported_in_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert main(["eval", "model", "--tasks=piqa"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "`eval` extra" in line


def test_local_group_includes_a_built_in_task_from_the_cached_index(model, built_in_tasks, tmp_path, monkeypatch):
    write_task(built_in_tasks / "choice", "choice")
    group = {"group": "suite", "task": ["choice"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "local").mkdir()
    (tmp_path / "local/suite.yaml").write_text(json.dumps(group))
    tasks = moe.Tasks("suite", include_path=tmp_path / "local")
    assert open_tasks(tasks).metric_keys == ["choice/acc", "choice/acc_norm", "suite/acc"]

    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "absent/manager.py"))  # a new index is empty
    scores = moe.evaluate_tasks(model, tasks)["results"]
    assert scores["suite"]["acc,none"] == scores["choice"]["acc,none"]


@pytest.mark.transformers
@pytest.mark.parametrize(("name", "is_chat"), [("llama", False), ("granitemoe", False), ("llama", True)])
def test_responses_match_hflm(task_directory, tmp_path, name, is_chat):
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    directory = shutil.copytree(PRETRAINED / name, tmp_path / name)
    if is_chat:
        turns = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
        template = "{{ bos_token }}" + turns + "{% if add_generation_prompt %}assistant:{% endif %}"
        (directory / "chat_template.jinja").write_text(template)
    options = {"num_fewshot": int(is_chat), "apply_chat_template": is_chat}
    peer = HFLM(str(directory), dtype="float32", device="cpu", experts_implementation="eager")
    manager = TaskManager(include_path=task_directory, include_defaults=False)
    expected = simple_evaluate(peer, tasks=list(TASK_CONFIGS), task_manager=manager, **options)
    model = moe.load(directory, "float32")
    actual = moe.evaluate_tasks(model, list(TASK_CONFIGS), include_path=task_directory, log_samples=True, **options)
    for task in ("choice", "rolling"):
        np.testing.assert_allclose(list_responses(actual, task), list_responses(expected, task), atol=1e-3)
    assert list_responses(actual, "writing") == list_responses(expected, "writing")
    assert actual["results"]["choice"] == expected["results"]["choice"]
