"""The prompt format that a run on chats or questions trains, stores and passes on."""

import datetime
import types

import pytest

import moe
from moe.checkpointing.loading import find_model_source
from moe.sweeps.experiment import load_experiment
from moe.sweeps.identity import build_manifest
from moe.sweeps.plan import make_plan
from moe.sweeps.workdir_selection import plan_in_workdir
from moe.tokenization.prompts import tokenize_prompt
from moe.training.fine_tuning import PretrainedResolver
from moe.training.workdir import create_resolver, lock_workdir
from tests.helpers import make_sum_questions, make_tiny_config, write_jsonl
from tests.stand_ins import SMOLLM2, write_stand_in
from tests.tokenization.chat_templates import CHATML_PROMPT, CHATML_TURN

TEMPLATE = "{% for m in messages %}" + CHATML_TURN + "{% endfor %}" + CHATML_PROMPT
CHAT_PROMPT = "<|im_start|>user\n1+1<|im_end|>\n<|im_start|>assistant\n"
PLAIN_PROMPT = "1+1\n"


@pytest.fixture
def source_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "questions.jsonl", make_sum_questions())
    path = write_stand_in(SMOLLM2, tmp_path, layer_count=1)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


def open_training_data(source_path, resolver=None, **overrides):
    """Returns the config and the dataset of a fine-tuning run on questions.jsonl."""
    resolver = resolver or PretrainedResolver()
    config = resolver.complete_config(moe.Config(), {"start_from": str(source_path), **overrides})
    return config, resolver.open_dataset(config, ["questions.jsonl"])


def decode_first_example(dataset):
    """Returns the text of the first test example, and the text of its targets."""
    window = dataset.get_split("test")[0].get_windows(256)[0]
    return [dataset.tokenizer.decode(ids.tolist()) for ids in (window.ids, window.targets[window.targets >= 0])]


def format_prompt(tokenizer, **options):
    return tokenizer.decode(tokenize_prompt(tokenizer, 256, "1+1", **options))


@pytest.mark.parametrize("chat_template", [True, False])
def test_question_format_survives_export_and_further_fine_tuning(source_path, chat_template):
    expected_prompt = CHAT_PROMPT if chat_template else PLAIN_PROMPT
    _, dataset = open_training_data(source_path, chat_template=chat_template)
    text, target_text = decode_first_example(dataset)
    examples = {
        (expected_prompt.replace("1+1", row["question"]) + row["answer"], row["answer"] + "<|im_end|>")
        for row in make_sum_questions()
    }
    assert (text.removesuffix("<|im_end|>"), target_text) in examples

    moe.export(moe.load(source_path).replace(tokenizer=dataset.tokenizer), "export")
    _, further_dataset = open_training_data("export")
    for tokenizer in (dataset.tokenizer, find_model_source("export").tokenizer, further_dataset.tokenizer):
        assert format_prompt(tokenizer) == expected_prompt


def test_pretrained_model_gets_only_explicit_question_as_user_turn(source_path):
    tokenizer = find_model_source(source_path).tokenizer
    assert format_prompt(tokenizer) == "1+1"
    assert format_prompt(tokenizer, question=True) == CHAT_PROMPT
    assert format_prompt(tokenizer, question=True, use_chat_template=False) == PLAIN_PROMPT


def test_workdir_keeps_date_that_template_prints(source_path, monkeypatch):
    (source_path / "chat_template.jinja").write_text("{{ strftime_now('%d %B %Y') }}" + TEMPLATE)

    def build_plan(experiment, **options):
        return make_plan(experiment, {"start_from": str(source_path)}, data=["questions.jsonl"], **options)

    def plan_on_day(day, workdir):
        clock = types.SimpleNamespace(date=types.SimpleNamespace(today=lambda: datetime.date(2030, 5, day)))
        monkeypatch.setattr("moe.tokenization.prompt_format.datetime", clock)
        plan, path = plan_in_workdir(load_experiment("train:smoke"), workdir, build_plan)
        with lock_workdir(path, build_manifest(plan)):
            return decode_first_example(plan.arms["train"].dataset)[0], path

    first_text, path = plan_on_day(1, None)
    assert first_text.startswith("01 May 2030")
    assert plan_on_day(2, None) == plan_on_day(3, path) == (first_text, path)
    assert decode_first_example(open_training_data(source_path, create_resolver(path, ()))[1])[0] == first_text
    assert plan_on_day(4, "other")[0].startswith("04 May 2030")


@pytest.mark.slow
def test_model_trained_from_scratch_on_chats_answers_and_stops(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"{index}"}, {"role": "assistant", "content": "Hi!"}]}
        for index in range(100)
    ]
    config = make_tiny_config(
        num_layers=1, context=64, batch_tokens=256, steps=100, optimizer="adamw", learning_rate=0.02
    )
    moe.train(config, write_jsonl(tmp_path / "chats.jsonl", rows), workdir=tmp_path / "run")
    assert moe.generate(moe.load(tmp_path / "run"), "42", 8, chat=True) == "Hi!"
