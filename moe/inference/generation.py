"""Offline text generation, as complete strings or as a stream of text deltas."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TypedDict, Unpack, cast, overload

from moe.config.validation import validate_value
from moe.errors import InputError
from moe.inference.context_limit import get_output_limit, warn_of_truncation
from moe.inference.decoding import iter_generated_tokens
from moe.model.transformer import Transformer
from moe.tokenization.detokenizer import IncrementalDetokenizer
from moe.tokenization.prompts import Prompt, check_encodable, is_prompt, tokenize_prompt


class _GenerationOptions(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`."""

    temperature: float
    top_p: float
    seed: int
    stop: str | Sequence[str]
    chat: bool
    question: bool | None


def _validate_stop_sequences(stop: str | Sequence[str] | None) -> list[str]:
    if stop is None:
        return []
    stop_sequences = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    for sequence in stop_sequences:
        if not isinstance(sequence, str) or not sequence:
            raise InputError(f"stop must be a non-empty string or a list of non-empty strings; got {stop!r}")
        check_encodable("stop", sequence)
    return stop_sequences


def _iter_text_deltas(
    model: Transformer,
    prompt_ids: Sequence[Sequence[int]],
    tokens: Generator[tuple[int, int], bool | None],
    max_tokens: int,
    stop_sequences: Sequence[str],
) -> Iterator[tuple[int, str]]:
    """Yields `(prompt_index, text_delta)` for `tokens`, the result of `iter_generated_tokens`. A delta may be empty."""
    detokenizers = [IncrementalDetokenizer(model.tokenizer, stop_sequences, token_ids) for token_ids in prompt_ids]
    is_finished = None
    while True:
        try:
            prompt_index, token_id = tokens.send(is_finished)
        except StopIteration:
            break
        yield prompt_index, detokenizers[prompt_index].add_token(token_id)
        is_finished = detokenizers[prompt_index].is_finished

    context_length = model.config.context
    truncated_indices = []
    for prompt_index, detokenizer in enumerate(detokenizers):
        if detokenizer.is_finished:
            continue
        yield prompt_index, detokenizer.add_token(None)
        if get_output_limit(len(prompt_ids[prompt_index]), max_tokens, context_length) < max_tokens:
            truncated_indices.append(prompt_index)
    warn_of_truncation(truncated_indices, len(prompt_ids), max_tokens, context_length)


def _start_generation(
    model: Transformer,
    prompts: Sequence[Prompt],
    max_tokens: int,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    chat: bool = False,
    question: bool | None = None,
) -> Iterator[tuple[int, str]]:
    """Validates the arguments of `generate` before any token is generated, and returns `_iter_text_deltas` for them."""
    stop_sequences = _validate_stop_sequences(stop)
    chat = validate_value("chat", chat, bool)
    question = validate_value("question", question, bool | None)
    model.check_vocabulary_decodable("use generate_ids")
    prompt_ids = [
        tokenize_prompt(
            model.tokenizer,
            model.config.context,
            prompt,
            chat=chat,
            question=question,
            use_chat_template=model.data.chat_template,
        )
        for prompt in prompts
    ]
    tokens = iter_generated_tokens(model, prompt_ids, max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    return _iter_text_deltas(model, prompt_ids, tokens, max_tokens, stop_sequences)


@overload
def generate(  # type: ignore[overload-overlap]
    model: Transformer, prompt: Prompt, max_tokens: int = ..., **options: Unpack[_GenerationOptions]
) -> str: ...


@overload
def generate(
    model: Transformer, prompt: Sequence[Prompt], max_tokens: int = ..., **options: Unpack[_GenerationOptions]
) -> list[str]: ...


def generate(
    model: Transformer,
    prompt: Prompt | Sequence[Prompt],
    max_tokens: int = 32,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    chat: bool = False,
    question: bool | None = None,
) -> str | list[str]:
    """Generates a completion of `prompt`.

    Args:
        model: The model to generate with.
        prompt: A string, a list of chat messages, or a list of such prompts.
        max_tokens: The maximum number of tokens to generate for each prompt. A sequence that reaches the context length
            first stops there, with a `ContextLengthWarning`.
        temperature: The sampling temperature. 0 means greedy decoding.
        top_p: The probability mass for nucleus sampling. 1 allows every token; other values need a `temperature`.
        seed: The sampling seed. In a list of prompts, prompt `i` uses `seed + i`.
        stop: One or more stop sequences. The text ends before the first that occurs.
        chat: Whether to format a string as a user message with the model's chat template.
        question: Whether to format a string as questions are formatted in training, with the chat template or without
            it. None means true for a model that was trained only on questions.

    Returns:
        The generated text without the prompt or special tokens, or a list of texts for a list of prompts.

    Raises:
        InputError: If an argument is invalid or has no effect, a prompt exceeds the context, the KV cache does not fit
            in memory, or the logits are NaN.
    """
    is_batch = isinstance(prompt, list | tuple) and not is_prompt(prompt)
    prompts = cast(Sequence[Prompt], prompt if is_batch else [prompt])
    options = _GenerationOptions(
        temperature=temperature, top_p=top_p, seed=seed, stop=stop, chat=chat, question=question
    )
    texts = [""] * len(prompts)
    for prompt_index, delta in _start_generation(model, prompts, max_tokens, **options):
        texts[prompt_index] += delta
    return texts if is_batch else texts[0]


def stream(
    model: Transformer, prompt: Prompt, max_tokens: int = 32, **settings: Unpack[_GenerationOptions]
) -> Iterator[str]:
    """Generates a completion of `prompt`, and yields it incrementally.

    Args:
        model: The model to generate with.
        prompt: A string, or a list of chat messages.
        max_tokens: The maximum number of tokens to generate.
        **settings: `temperature`, `top_p`, `seed`, `stop`, `chat` and `question`, as documented in `generate`.

    Returns:
        An iterator of non-empty text deltas whose concatenation equals the result of `generate`.
    """
    return (delta for _, delta in _start_generation(model, [prompt], max_tokens, **settings) if delta)
