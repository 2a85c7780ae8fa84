"""A generation prompt has the token ids that precede the answer in training and evaluation."""

import numpy as np
import pytest

import moe
from moe.checkpointing.loading import find_model_source
from moe.data.corpus import open_corpus
from moe.tokenization.prompts import tokenize_prompt
from moe.tokenization.tokenizer import ByteTokenizer
from tests.checkpointing.huggingface.cases import PRETRAINED_DIRECTORY
from tests.helpers import write_jsonl
from tests.tokenization.chat_templates import STYLES, build_tokenizer

CONTEXT_LENGTH = 64
CHAT_STYLES = ["granite", "mixtral", "glm"]  # the other tokenizers get plain questions


def get_answer_prefix(batch):
    """Returns the inputs of the first row of `batch`, up to the first position that predicts an answer token."""
    return batch.inputs[0, : batch.loss_mask[0].argmax() + 1].tolist()


@pytest.mark.parametrize("question", ["a cat", "a cat  ", "a cat\n\n"])
@pytest.mark.parametrize("name", ["bytes", "granitemoe", "llama", "llama-gpt2", *CHAT_STYLES])
def test_question_prompt_equals_prefix_of_answer_in_batches(tmp_path, name, question):
    if name in CHAT_STYLES:
        tokenizer = build_tokenizer(STYLES[name].template, STYLES[name].eos_tokens)
    elif name == "bytes":
        tokenizer = ByteTokenizer()
    else:
        tokenizer = find_model_source(PRETRAINED_DIRECTORY / name).tokenizer
    questions = [f"{index} {question}" for index in range(4)]
    rows = [{"question": text, "answer": "  sat"} for text in questions]
    train_path = write_jsonl(tmp_path / "train.jsonl", rows[:3])
    test_path = write_jsonl(tmp_path / "test.jsonl", rows[3:])
    corpus = open_corpus(train_path, test_path, moe.DataConfig(chat_template=name in CHAT_STYLES), tokenizer)
    training_batch = corpus.sample_batch(np.random.default_rng(0), 1, CONTEXT_LENGTH)
    evaluation_batch, _ = next(corpus.get_split("test")[0].iter_batches(CONTEXT_LENGTH, CONTEXT_LENGTH))

    prompts = [tokenize_prompt(corpus.tokenizer, CONTEXT_LENGTH, text, question=True) for text in questions]
    assert get_answer_prefix(training_batch) in prompts[:3]
    assert get_answer_prefix(evaluation_batch) == prompts[3]
