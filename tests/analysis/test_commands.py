"""Tests of the CLI commands `profile`, `explain`, `diagnose`, `prune` and `repair`."""

import io
import json
import re
import shlex

import pytest

from moe.checkpointing.checkpoint import save_model
from moe.cli.main import main
from tests.analysis.cases import COMMON_LETTERS, make_alphabet_model, write_traffic_file
from tests.checkpointing.huggingface.cases import PRETRAINED_DIRECTORY

pytestmark = pytest.mark.slow

DENSE_MODEL = PRETRAINED_DIRECTORY / "llama"
INVALID_COMMANDS = [
    *(
        (f"{command} {DENSE_MODEL} traffic.txt", "this model is dense")
        for command in ["profile", "explain", "diagnose", "prune", "repair"]
    ),
    *((f"{command} model empty.txt", r"empty\.txt is empty") for command in ["profile", "diagnose", "prune", "repair"]),
    *(
        (f"{command} model traffic.txt {flag}", message)
        for command in ("explain", "diagnose", "repair")
        for flag, message in (("--layer 1", "layer 1 is out of range"), ("--expert 4", "the experts are 0 to 3"))
    ),
    ("profile model", "name at least one"),
    ("profile model nothing.txt", "does not exist"),
    ("profile model traffic.txt --max-tokens 0", "max_tokens must be an integer >= 1"),
    ("profile model traffic.txt --context 33", "exceeds the model's context length of 32"),
    ("profile model traffic.txt --earlier traffic.txt", "corrupt"),
    ("profile model traffic.txt --earlier model", r"profile\.json does not exist"),
    ("diagnose model traffic.txt --margin nan", "margin must be"),
    ("prune model traffic.txt --experts 0:4", "out of range"),
    ("prune model traffic.txt --experts 4", "LAYER:EXPERT"),
    ("prune model traffic.txt --share 75%", "fewer than k=2"),
    ("prune model traffic.txt --share 1%", "share must select at least one"),
    ("prune model traffic.txt --budget 5", "write 5%"),
    ("prune model --unmask", "no masked expert"),
    ("repair model traffic.txt --pairs traffic.txt", "must be a table of pairs"),
    ("repair model traffic.txt --steps 0", "steps must be an integer > 0"),
]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    save_model(directory / "model", make_alphabet_model())
    write_traffic_file(directory)
    (directory / "empty.txt").write_bytes(b"\xef\xbb\xbf\r\n")
    return directory


@pytest.fixture
def working_directory(input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    return input_directory


def read_record(output_directory, name):
    """Returns the JSON record `name`, after checking that `output_directory` contains only that file and the report."""
    assert sorted(path.name for path in output_directory.iterdir()) == sorted([f"{name}.json", "report.html"])
    return json.loads((output_directory / f"{name}.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("command", "message"), INVALID_COMMANDS, ids=lambda text: text.replace(str(DENSE_MODEL), "dense")
)
def test_invalid_command_prints_one_error_line_and_writes_nothing(working_directory, capsys, command, message):
    paths_before = set(working_directory.iterdir())
    assert main([*command.split(), "--out", "out"]) == 2
    (error_line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, error_line)
    assert set(working_directory.iterdir()) == paths_before


def test_profile_is_unchanged_by_bom_crlf_and_expert_offloading(working_directory, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abcxyz"}\n{"text": "fed"}\n')
    (tmp_path / "A.JSONL").write_bytes(b'\xef\xbb\xbf{"Body": "abcxyz"}\r\n\r\n{"Body": "fed"}')
    assert main(["profile", "model", str(tmp_path / "a.jsonl"), "--out", str(tmp_path / "a")]) == 0
    flags = ["--out", str(tmp_path / "b"), "--pool", "1MB", "--text-field", "body"]
    assert main(["profile", "model", *flags, str(tmp_path / "A.JSONL")]) == 0
    assert read_record(tmp_path / "a", "profile")["layers"] == read_record(tmp_path / "b", "profile")["layers"]


def test_repair_checks_renamed_field_in_watched_files(working_directory, tmp_path, capsys):
    path = tmp_path / "watched.jsonl"
    path.write_text('{"question": "a", "answer": "b", "body": "abc"}\n')
    flags = ["--watch", str(path), "--text-field", "boddy", "--out", str(tmp_path / "out")]
    assert main(["repair", "model", "traffic.txt", *flags]) == 2
    assert "no file is read with text_field='boddy'" in capsys.readouterr().err


def test_profile_handles_non_utf8_filename_and_ascii_stdout(working_directory, tmp_path, monkeypatch):
    path = tmp_path / "caf\udce9.txt"
    path.write_text(COMMON_LETTERS)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["profile", "model", str(path), "--out", str(tmp_path / "out")]) == 0
    assert read_record(tmp_path / "out", "profile")["domains"][0]["name"] == "caf?"
    assert main(["profile", "model", str(path), "--out", "traffic.txt/inside"]) == 2


def test_explain_records_command_that_reproduces_result(working_directory, tmp_path):
    text = f"-{COMMON_LETTERS} '$(x)'\nz"
    assert main(["explain", "--out", str(tmp_path / "first"), "--token", "-1", "--", "model", text]) == 0
    record = read_record(tmp_path / "first", "attribution")
    assert main(shlex.split(record["command"])[1:]) == 0
    assert read_record(working_directory / "explained-again", "attribution") == record
    assert record["text"] == text
