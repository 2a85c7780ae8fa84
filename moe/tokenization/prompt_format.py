"""Selects the prompt format in which a tokenizer encodes a dataset, and which a model trained on it then keeps."""

import dataclasses
import datetime
from collections.abc import Sequence
from typing import Literal

from moe.storage.hashing import hash_json
from moe.tokenization.tokenizer import Tokenizer

type ContentKind = Literal["text", "documents", "questions", "chats"]  # "text" is whole files; the others are rows


def _set_chat_date(tokenizer: Tokenizer, kinds: Sequence[ContentKind]) -> Tokenizer:
    """Returns `tokenizer` with a `chat_date` if and only if the tokens of data of `kinds` depend on it."""
    has_conversations = "chats" in kinds or ("questions" in kinds and tokenizer.chat_questions)
    chat_date = None
    if has_conversations and "strftime_now" in (tokenizer.chat_template or ""):
        chat_date = tokenizer.chat_date or datetime.date.today().isoformat()
    return tokenizer if chat_date == tokenizer.chat_date else dataclasses.replace(tokenizer, chat_date=chat_date)


def _compute_digest(tokenizer: Tokenizer, **entries: object) -> str:
    """Returns the hash that workdirs store. It omits `chat_date`, so that a run is the same run on a later day."""
    stored = tokenizer.to_json() | entries
    stored.pop("chat_date", None)
    return hash_json(stored)


def fit_prompt_format(
    tokenizer: Tokenizer,
    train_kinds: Sequence[ContentKind],
    test_kinds: Sequence[ContentKind],
    *,
    use_chat_template: bool,
    keep_prompt_format: bool = False,
) -> tuple[Tokenizer, str]:
    """Returns the tokenizer that encodes a dataset, and its entry in the dataset's fingerprint.

    Args:
        tokenizer: The tokenizer of a new or an existing model.
        train_kinds: What the training files contain.
        test_kinds: What the files that are entirely test data contain.
        use_chat_template: The setting `data.chat_template`.
        keep_prompt_format: Whether the model keeps the format that it was trained with, as it does if there are no
            training files. Otherwise it gets the format of `train_kinds`.
    """
    kinds = [*train_kinds, *test_kinds]
    if keep_prompt_format or not train_kinds:
        if "questions" in kinds:
            tokenizer = dataclasses.replace(tokenizer, chat_questions=tokenizer.has_chat_questions(use_chat_template))
        tokenizer = _set_chat_date(tokenizer, kinds)
        return tokenizer, _compute_digest(tokenizer)

    has_rows = any(kind != "text" for kind in train_kinds)
    if "chats" in train_kinds and not tokenizer.chat_template:
        tokenizer = dataclasses.replace(tokenizer, default_chat_template=tokenizer.build_default_template())
    chat_questions = use_chat_template and "questions" in kinds and bool(tokenizer.chat_template)
    if chat_questions or "chats" in train_kinds:
        tokenizer = tokenizer.add_turn_end_to_eos_ids()
    tokenizer = dataclasses.replace(
        tokenizer,
        questions=all(kind == "questions" for kind in train_kinds),
        documents=has_rows and bool(tokenizer.document_prefix_ids),
        chat_questions=chat_questions,
    )
    tokenizer = _set_chat_date(tokenizer, kinds)
    return tokenizer, _compute_digest(tokenizer, documents=has_rows)
