"""Validates and tokenizes generation prompts."""

import reprlib
from collections.abc import Mapping, Sequence

from moe.errors import ContextLengthError, InputError
from moe.tokenization.messages import ChatMessage
from moe.tokenization.tokenizer import Tokenizer

type Prompt = str | Sequence[ChatMessage]

_MAX_CHARS_PER_TOKEN = 16  # a heuristic bound on the average over a text


def check_prompt_length(
    token_count: int, context_length: int, *, is_lower_bound: bool = False, name: str = "the prompt"
) -> None:
    """Raises `ContextLengthError` if `token_count`, exact unless `is_lower_bound`, exceeds `context_length`."""
    if token_count > context_length:
        count_text = f"over {token_count:,}" if is_lower_bound else f"{token_count:,}"
        raise ContextLengthError(f"{name} has {count_text} tokens, and this model's context is {context_length:,}")


def check_encodable(name: str, text: str) -> None:
    """Raises `InputError` if `text`, the value of the parameter `name`, has no UTF-8 encoding."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid UTF-8: it has the lone surrogate {text[error.start]!r} at index {error.start:,}"
        ) from None


def is_prompt(value: object) -> bool:
    """Returns whether `value` is one prompt: a string, or a non-empty sequence of chat messages."""
    if isinstance(value, str):
        return True
    return isinstance(value, Sequence) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def _validate_message_content(index: int, message: ChatMessage) -> str:
    """Returns the text of `message`. A chat template would omit missing content, and print another type's `repr`."""
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    if not isinstance(content, str):
        raise InputError(f"the content of message {index} must be a string; got {type(content).__name__}")
    check_encodable(f"the content of message {index}", content)
    return content


def _validate_prompt_text(prompt: Prompt) -> str:
    """Returns the text of `prompt`, or the contents of its messages joined by newlines."""
    if isinstance(prompt, str):
        check_encodable("the prompt", prompt)
        return prompt
    if not is_prompt(prompt):
        raise InputError(f"prompt must be text or a non-empty list of messages; got {reprlib.repr(prompt)}")
    return "\n".join(_validate_message_content(index, message) for index, message in enumerate(prompt))


def _reject_oversized_text(tokenizer: Tokenizer, context_length: int, text: str) -> None:
    """Raises if a prefix of `text` already exceeds `context_length`. Tokenizing all of it could take minutes."""
    prefix_length = 2 * _MAX_CHARS_PER_TOKEN * context_length + 4096
    if len(text) > prefix_length:
        min_token_count = len(tokenizer.encode(text[:prefix_length])) // 2
        check_prompt_length(min_token_count, context_length, is_lower_bound=True)


def tokenize_prompt(
    tokenizer: Tokenizer,
    context_length: int,
    prompt: Prompt,
    *,
    chat: bool = False,
    question: bool | None = None,
    use_chat_template: bool = True,
) -> list[int]:
    """Returns the token ids of `prompt`. A plain-text prompt without tokens becomes the BOS token.

    Args:
        tokenizer: The model's tokenizer.
        context_length: The model's context length. Only a prompt that far exceeds it is rejected here; callers check
            the exact length with `check_prompt_length`.
        prompt: Text, or chat messages.
        chat: Whether to apply the chat template to a text prompt, as one user message.
        question: Whether to format a text prompt as a question. None means `tokenizer.questions`.
        use_chat_template: The model's setting `data.chat_template`, which applies to a question.
    """
    text = _validate_prompt_text(prompt)
    if question and (chat or not isinstance(prompt, str)):
        raise InputError("question=True cannot be combined with chat=True or a list of messages")
    _reject_oversized_text(tokenizer, context_length, text)
    if not isinstance(prompt, str):
        check_prompt_length(len(prompt), context_length, is_lower_bound=True)  # each message takes at least one token
        return tokenizer.encode_chat(prompt).tolist()
    is_question = tokenizer.questions if question is None else question
    if chat or (is_question and tokenizer.has_chat_questions(use_chat_template)):
        return tokenizer.encode_chat([{"role": "user", "content": prompt}]).tolist()
    ids = tokenizer.encode_question(prompt) if is_question else tokenizer.encode_prompt(prompt)
    return ids.tolist() if len(ids) else [tokenizer.bos_token_id]
