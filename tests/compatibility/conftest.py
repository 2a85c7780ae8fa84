import runpy
import tarfile

import pytest

from moe.data.dataset import IGNORED_TARGET
from moe.tokenization.tokenizer import Tokenizer
from tests.compatibility.cases import ARTIFACTS


@pytest.fixture
def artifacts(tmp_path, monkeypatch):
    """Extracts the archived files into the working directory. Manifests refer to them by relative path."""
    with tarfile.open(ARTIFACTS / "files.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def custom_classes(artifacts):
    """The archived router and balancer classes, by name."""
    namespace = runpy.run_path(str(artifacts / "user_experiment.py"))
    return {name: namespace[name] for name in ("CappedRouter", "ProportionalBalancer")}


@pytest.fixture
def definition_1_expert_load(monkeypatch):
    """Counts the overlap of two windows twice towards the expert load, as the stored scores did."""
    monkeypatch.setattr("moe.data.shard.CONTEXT_TARGET", IGNORED_TARGET)


@pytest.fixture
def definition_1_prefixes(artifacts, definition_1_expert_load, monkeypatch):
    """Starts every document, and no later window, with a BOS token, as the stored scores and batches did."""
    monkeypatch.setattr(Tokenizer, "prompt_prefix_ids", ())
    monkeypatch.setattr(Tokenizer, "document_prefix_ids", property(lambda tokenizer: (tokenizer.bos_token_id,)))
    monkeypatch.setenv("MOE_CACHE_DIR", str(artifacts / "cache"))  # keeps these tokens from other tests
