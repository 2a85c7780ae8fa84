"""Writes local task files of lm-evaluation-harness."""

import json

from tests.helpers import write_jsonl

DOCUMENTS = [
    {"text": "a cat sat on ", "choices": ["a mat", "a hat", "12"], "label": 0},
    {"text": "a cat ate", "choices": ["a rat", "a", "<é>"], "label": 2},
    {"text": "", "choices": ["the sun", "the sea", "t"], "label": 1},
    {"text": "the dog ran 4 miles and then " * 9, "choices": ["sat", "ran on", "ate"], "label": 1},
]
TASK_CONFIGS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metadata": {"version": 3},
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}.",
        "metric_list": [{"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{text}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "at"], "max_gen_toks": 6},
    },
}


def write_task(directory, name, documents=DOCUMENTS, **changes):
    """Writes the task `name` of `TASK_CONFIGS` with `changes`, and its data."""
    (directory / "cache").mkdir(parents=True, exist_ok=True)
    data_path = directory / f"{name}.jsonl"
    write_jsonl(data_path, documents)
    dataset_kwargs = {"data_files": {"test": str(data_path)}, "cache_dir": str(directory / "cache")}
    config = {"task": name, "dataset_path": "json", "dataset_kwargs": dataset_kwargs, "test_split": "test"}
    (directory / f"{name}.yaml").write_text(json.dumps(config | TASK_CONFIGS[name] | changes))
    return directory
