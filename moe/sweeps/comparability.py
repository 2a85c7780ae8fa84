"""Decides whether an arm's scores in two workdirs measure the same thing."""

from moe.sweeps.scoreboard import format_setting
from moe.sweeps.stored_sweep import StoredArm, StoredSweep

_BUILT_IN_DIGEST = "built-in"
_TOKENIZER_LABEL = "tokenizer"
_PAIRS_LABEL = "pairs"  # training data of a recipe, which determines no test score
_TASK_KEYS = ("data.task", "data.modulus", "data.operand_skew", "data.held_out_problems")
_TOKENIZER_KEYS = ("data.tokenizer", "data.bpe_vocab", "data.chat_template")  # its digest covers their effect


def list_data_labels(arm: StoredArm) -> list[str]:
    """Returns the labels of the data files, or of the built-in task's domains, of `arm`."""
    return [label for label in arm.data_digests if label not in (_TOKENIZER_LABEL, _PAIRS_LABEL)]


def _list_data_digests(arm: StoredArm) -> list[str]:
    return [arm.data_digests[label] for label in list_data_labels(arm)]


def describe_score_mismatch(arm_name: str, sweep: StoredSweep, baseline: StoredSweep) -> str:
    """Returns why the scores of `arm_name` in `sweep` and in `baseline` are not comparable, or "" if they are."""
    arm = sweep.arms[arm_name]
    baseline_arm = baseline.arms[arm_name]
    reasons = []
    if set(_list_data_digests(arm) + _list_data_digests(baseline_arm)) == {_BUILT_IN_DIGEST}:
        keys = list(_TASK_KEYS)  # the built-in task has the same scores under all score definitions
    else:
        if _list_data_digests(arm) != _list_data_digests(baseline_arm):
            return "the data differs"
        keys = [key for key in arm.settings if key.startswith("data.") and key not in _TASK_KEYS + _TOKENIZER_KEYS]
        if arm.data_digests.get(_TOKENIZER_LABEL) != baseline_arm.data_digests.get(_TOKENIZER_LABEL):
            reasons.append("the tokenizer differs")
        if sweep.score_definition != baseline.score_definition:
            reasons.append(f"the score definition is {sweep.score_definition} against {baseline.score_definition}")
    for key in keys:
        value = arm.settings.get(key)
        baseline_value = baseline_arm.settings.get(key)
        if value != baseline_value:
            reasons.append(f"{key} is {format_setting(key, value)} against {format_setting(key, baseline_value)}")
    return ", and ".join(reasons)
