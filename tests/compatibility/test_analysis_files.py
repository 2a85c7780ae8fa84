"""Tests that the analysis files of commit dfbcf8f open, and that the commands still write their keys.

Score definition 2 samples other tokens than the stored files did, so only the values that do not depend on the sample
are equal. See tests/stored/README.md.
"""

from pathlib import Path

import pytest

from moe.analysis.results import Attribution, Diagnosis, Profile
from moe.pruning.results import PruningResult, RepairResult
from tests.compatibility.cases import EXPECTED, assert_json_matches, read_json, run_command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("artifacts")]

RESULT_CLASSES = {
    "profile": Profile,
    "comparison": Profile,
    "attribution": Attribution,
    "diagnosis": Diagnosis,
    "pruning": PruningResult,
    "repair": RepairResult,
}
PROFILE_KEYS = ["kind", "model", "num_experts", "k", "tokens", "context"]
SAMPLE_INDEPENDENT_KEYS = {
    "profile": PROFILE_KEYS,
    "comparison": PROFILE_KEYS,
    "diagnosis": ["kind", "model", "layer", "expert", "verdict", "margin", "tokens", "context", "status"],
    "pruning": ["kind", "model", "num_experts", "context"],
    "repair": ["kind", "model", "layer", "expert", "target_rate", "from_earlier", "steps", "learning_rate"],
}


def list_key_paths(value, path="$"):
    """Returns the path of each key in the JSON tree `value`, without list indices."""
    if isinstance(value, list):
        return set().union(*(list_key_paths(item, path) for item in value))
    if isinstance(value, dict):
        return {path}.union(*(list_key_paths(item, f"{path}.{key}") | {f"{path}.{key}"} for key, item in value.items()))
    return set()


def run_stored_command(name):
    """Runs the command that wrote the stored analysis `name`, and returns the new result and the stored one."""
    run_command(*EXPECTED["analysis_commands"][name], "--out", "output")
    return RESULT_CLASSES[name].from_path("output"), RESULT_CLASSES[name].from_path(Path("analysis", name))


@pytest.mark.parametrize("name", EXPECTED["analysis_commands"])
def test_stored_analysis_opens_unchanged_and_renders(name):
    (path,) = Path("analysis", name).glob("*.json")
    result = RESULT_CLASSES[name].from_path(path)
    assert result["model"] in repr(result)
    assert result["model"] in result.to_html()
    assert result.record == read_json(path)


@pytest.mark.parametrize("name", SAMPLE_INDEPENDENT_KEYS)
def test_analysis_command_writes_stored_keys(name):
    """The `comparison` and `repair` cases also read the stored profile as their `--earlier` baseline."""
    actual, stored = run_stored_command(name)
    assert list_key_paths(stored.record) <= list_key_paths(actual.record)
    for key in SAMPLE_INDEPENDENT_KEYS[name]:
        assert_json_matches(actual[key], stored[key], path=key)
    if name == "comparison":
        assert_json_matches(actual["earlier"], stored["earlier"], ignored_values=["before"], allow_new_keys=True)


def test_attribution_matches_stored_one_without_its_baseline():
    actual, stored = run_stored_command("attribution")
    changed_keys = ["format", "method", "environment", "attributions"]
    assert_json_matches(actual.record, stored.record, ignored_values=changed_keys, allow_new_keys=True)
    for output in ("margin", "lead"):
        baseline_per_token = stored[output]["baseline"] / len(stored["tokens"])
        expected = [attribution - baseline_per_token for attribution in stored[output]["attributions"]]
        assert_json_matches(actual[output]["attributions"], expected)
    assert actual.to_document().tables[0] == stored.to_document().tables[0]
