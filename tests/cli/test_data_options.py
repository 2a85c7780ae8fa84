import io
import json
import sys

import pytest

import moe
from moe.checkpointing.checkpoint import save_model
from moe.cli.main import main
from tests.helpers import make_random_model

TEXT = "un café\n" * 4


@pytest.mark.slow
def test_eval_reads_pipe_without_inheriting_training_encoding(tmp_path, monkeypatch, capsys):
    save_model(tmp_path / "model", make_random_model().replace(data=moe.DataConfig(encoding="utf-16", quoting="none")))
    assert moe.load(tmp_path / "model").data == moe.DataConfig()
    scores = []
    for encoding, flags in [("utf-8", []), ("latin-1", ["--encoding", "latin-1"])]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode(encoding))))
        assert main(["eval", str(tmp_path / "model"), "menu=-", "--json", *flags]) == 0
        scores.append(json.loads(capsys.readouterr().out)["domains"]["menu"])
    assert scores[0] == scores[1]
    assert scores[0]["tokens"] == len(TEXT.encode())
