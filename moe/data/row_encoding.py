"""Turns rows of tables into a part: their hashes and sizes, and their tokens."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe.data.chats import Chat
from moe.data.normalization import normalize_batch
from moe.data.parts import Part, add_special_tokens, create_row_table, get_token_dtype
from moe.data.readers import RowBatch
from moe.data.row_hashes import hash_texts
from moe.errors import InputError
from moe.tokenization.chunking import EncodedBatch
from moe.tokenization.messages import build_question_messages
from moe.tokenization.tokenizer import Tokenizer, format_question


class FileBatch(NamedTuple):
    """The rows of `path` that follow the first `start_index` rows that were read."""

    path: Path
    start_index: int
    rows: RowBatch

    def count_chars(self) -> int:
        """Returns the total length of the texts and questions."""
        return sum(map(len, self.rows.texts)) + sum(map(len, self.rows.questions or ()))


def concatenate_batches(batches: Sequence[FileBatch]) -> RowBatch:
    """Returns the rows of `batches`, which are all of one kind."""
    return RowBatch(
        texts=[text for batch in batches for text in batch.rows.texts],
        questions=[question for batch in batches for question in batch.rows.questions or ()] or None,
        chats=[chat for batch in batches for chat in batch.rows.chats or ()] or None,
    )


def _get_prompt(chat: Chat) -> str:
    """Returns the text before the first reply to the user. For one user turn, it is what a question row hashes."""
    contents = []
    has_user_turn = False
    for message in chat.messages:
        if message["role"] == "assistant" and has_user_turn:
            break
        has_user_turn = has_user_turn or message["role"] == "user"
        contents.append(message.get("content") or "")
    return "\n".join(contents)


def _summarize_rows(batch: RowBatch) -> np.ndarray:
    """Returns the row table of `batch`, without the fields that depend on the tokenizer."""
    encoded_texts = [text.encode() for text in batch.texts]
    rows = create_row_table(encoded_texts)
    prompts = batch.questions if batch.chats is None else list(map(_get_prompt, batch.chats))
    rows["hash"] = hash_texts(encoded_texts if prompts is None else [prompt.encode() for prompt in prompts])
    normalized = normalize_batch(batch)
    for column in (normalized.texts, normalized.questions):
        if column is not None:
            rows["char_count"] += np.fromiter(map(len, column), np.int64, len(rows))
    return rows


def _encode_questions(questions: Sequence[str], answers: Sequence[str], rows: np.ndarray, tokenizer: Tokenizer) -> Part:
    """Returns the part whose rows have the ids of `encode_question` and `encode_answer`, computed in two batches."""
    prompts = [format_question(question) for question in questions]
    prompt_batch = tokenizer.encode_batch(prompts)
    arrays = tokenizer.encode_batch(
        [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    ).split_ids()
    for index, prompt_ids in enumerate(prompt_batch.split_ids()):
        if arrays[index][: len(prompt_ids)].tobytes() != prompt_ids.tobytes():  # a token spans the boundary
            arrays[index] = np.concatenate([prompt_ids, tokenizer.encode_answer(questions[index], answers[index])])
    rows["prompt_length"] = prompt_batch.lengths
    rows["has_eos"] = True
    return add_special_tokens(rows, EncodedBatch.from_arrays(arrays), tokenizer)


def _iter_conversations(batches: Sequence[FileBatch], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the ids and the loss mask of each chat or question in the chat template."""
    for batch in batches:
        for row_number, record in enumerate(batch.rows.iter_records(), batch.start_index + 1):
            messages = record.messages or build_question_messages(record.question or "", record.text)
            try:
                yield tokenizer.encode_conversation(messages, record.tools)
            except InputError as error:
                raise InputError(f"{batch.path}, example {row_number}: {error}") from None


def _encode_conversations(
    batches: Sequence[FileBatch], rows: np.ndarray, tokenizer: Tokenizer, check_cancelled: Callable[[], None]
) -> Part:
    """Returns the part in which each row is a conversation up to its last target."""
    eos_ids = frozenset(tokenizer.eos_token_ids)
    arrays = []
    loss_masks = []
    for row, (ids, loss_mask) in zip(rows, _iter_conversations(batches, tokenizer), strict=True):
        check_cancelled()  # rendering a part's templates takes seconds
        target_offsets = np.flatnonzero(loss_mask)
        token_count = target_offsets.max(initial=-1) + 1
        text_ids = [token_id for token_id in ids[target_offsets].tolist() if token_id not in eos_ids]
        row["scored_bytes"] = len(tokenizer.decode(text_ids).encode())
        row["prompt_length"] = target_offsets.min(initial=token_count)
        row["token_count"] = token_count
        arrays.append(ids[:token_count])
        loss_masks.append(loss_mask[:token_count])
    return Part(rows, np.concatenate(arrays).astype(get_token_dtype(tokenizer)), np.concatenate(loss_masks, dtype=bool))


def encode_rows(batches: Sequence[FileBatch], tokenizer: Tokenizer | None, check_cancelled: Callable[[], None]) -> Part:
    """Returns the part of the rows in `batches`. It has no tokens if `tokenizer` is None."""
    batch = concatenate_batches(batches)
    if tokenizer is None:
        return Part(_summarize_rows(batch), np.zeros(0, np.uint16))
    if batch.chats is not None or (batch.questions is not None and tokenizer.chat_questions):
        return _encode_conversations(batches, _summarize_rows(batch), tokenizer, check_cancelled)
    if batch.questions is not None:
        return _encode_questions(batch.questions, batch.texts, _summarize_rows(batch), tokenizer)
    encoded_batch = tokenizer.encode_batch(batch.texts)  # first, because it caches the UTF-8 that the hashes read
    rows = _summarize_rows(batch)
    rows["has_eos"] = True
    return add_special_tokens(rows, encoded_batch, tokenizer)
