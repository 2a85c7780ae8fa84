"""A `Transformer` as a model of lm-evaluation-harness. It tokenizes, truncates and stops as the harness's HFLM does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from moe.errors import InputError
from moe.evaluation.continuations import Continuation, score_continuations
from moe.evaluation.harness.generation_options import GenerationOptions, parse_generation_kwargs
from moe.inference.decoding import iter_generated_tokens
from moe.model.transformer import Transformer
from moe.tokenization.detokenizer import IncrementalDetokenizer
from moe.tokenization.huggingface import HuggingFaceTokenizer
from moe.tokenization.huggingface_files import get_named_tokens
from moe.tokenization.tokenizer import EXPORTED_EOS_TOKEN, Tokenizer

type _TokenPair = tuple[list[int], list[int]]  # a context and its continuation


def _find_prefix_token(tokenizer: Tokenizer) -> tuple[int, str]:
    """Returns the id and the text of the token that replaces an empty context: the tokenizer's BOS, or else its EOS."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.bos_token_id, EXPORTED_EOS_TOKEN
    named_tokens = get_named_tokens(tokenizer.source_files.settings)
    # `bos_token_id` also reads the model's config, which HFLM does not.
    ids = tokenizer.encode(named_tokens.get("bos_token") or named_tokens.get("eos_token") or "")
    token_id = int(ids[0]) if len(ids) == 1 else tokenizer.bos_token_id
    return token_id, tokenizer.decode([token_id])


class HarnessModel(TemplateLM):
    """The harness's interface to `model`.

    Attributes:
        notes: One sentence for each way in which the model's limits changed a request.
    """

    def __init__(
        self, model: Transformer, on_progress: Callable[[str, float], None], *, has_chat_prompts: bool = False
    ) -> None:
        super().__init__()
        self._model = model
        self._on_progress = on_progress
        self._has_chat_prompts = has_chat_prompts
        self._prefix_token_id, self._prefix_text = _find_prefix_token(model.tokenizer)
        self._encode_text = functools.lru_cache(maxsize=4)(self._encode_uncached)  # the choices repeat their context
        self.max_length = model.config.context
        self.notes: list[str] = []
        if model.has_capacity_limit:
            self._add_note(
                f"With capacity_factor={model.config.moe.capacity_factor}, each request ran alone. "
                "Its length, including the continuation, sets the experts' capacity."
            )

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._model.tokenizer.STORED_NAME

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders `chat_history`. Without `add_generation_prompt`, the text ends inside the last message."""
        render_chat = functools.partial(self._model.tokenizer.render_chat, add_generation_prompt=add_generation_prompt)
        try:
            text = render_chat(chat_history)
        except InputError:  # some templates reject the system role
            text = render_chat([message for message in chat_history if message["role"] != "system"])
            self._add_note("The chat template rejects system messages, so they were omitted.")
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"]
        if content.strip() not in text:
            raise InputError(f"the chat template does not print the last message, {content!r}, so it cannot continue")
        start = text.rindex(content.strip())
        is_trimmed = not text.startswith(content.lstrip(), start)
        return text[:start] + (content.strip() if is_trimmed else content.lstrip())

    def _encode_uncached(self, text: str, add_special_tokens: bool | None) -> list[int]:
        tokenizer = self._model.tokenizer
        if add_special_tokens is None:
            add_special_tokens = not text.startswith(self._prefix_text)
        if self._has_chat_prompts:
            prefix_ids = tokenizer.prompt_prefix_ids if add_special_tokens else ()
            return [*prefix_ids, *tokenizer.encode_chat_text(text).tolist()]
        return (tokenizer.encode_prompt(text) if add_special_tokens else tokenizer.encode(text)).tolist()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self._encode_text(string, add_special_tokens)

    def _split_into_windows(self, context_ids: list[int], continuation_ids: list[int]) -> list[Continuation]:
        """Truncates the context on the left. A continuation that exceeds `max_length` takes several windows."""
        token_ids = np.array((context_ids or [self.prefix_token_id]) + continuation_ids, np.int32)
        stride = len(continuation_ids)
        if stride > self.max_length:
            stride = max(1, self.max_length // 2)
            self._add_note(f"Continuations of over {self.max_length:,} tokens were scored in overlapping windows.")
        elif len(token_ids) > self.max_length + 1:
            self._add_note(f"Some prompts lost their start, to fit the context of {self.max_length:,} tokens.")
        windows = []
        for start in range(len(token_ids) - len(continuation_ids), len(token_ids), stride):
            end = min(start + stride, len(token_ids))
            windows.append(Continuation(token_ids[max(0, end - self.max_length - 1) : end], end - start))
        return windows

    def _score_requests(self, pairs_by_request: Sequence[Sequence[_TokenPair]]) -> list[tuple[float, bool]]:
        """Returns the total log-likelihood of each request's pairs, and whether all their tokens are greedy."""
        windows_by_request = [
            [window for pair in pairs for window in self._split_into_windows(*pair)] for pairs in pairs_by_request
        ]
        all_windows = [window for windows in windows_by_request for window in windows]
        scores = iter(score_continuations(self._model, all_windows, functools.partial(self._on_progress, "scoring")))
        results = []
        for windows in windows_by_request:
            window_scores = [next(scores) for _ in windows]
            log_likelihood = sum(score.log_likelihood for score in window_scores)
            results.append((log_likelihood, all(score.is_greedy for score in window_scores)))
        return results

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        self._on_progress("tokenizing", 0)
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        pairs_by_request = []
        for (context, continuation), context_ids, continuation_ids in requests:
            if not continuation_ids:
                raise InputError(f"the continuation {continuation!r} adds no token to the context {context[-40:]!r}")
            pairs_by_request.append([(context_ids, continuation_ids)])
        return self._score_requests(pairs_by_request)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        pairs_by_request = []
        for request in requests:
            token_ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, context_len=1)
            pairs_by_request.append([make_disjoint_window(window) for window in windows])
        return [log_likelihood for log_likelihood, _ in self._score_requests(pairs_by_request)]

    def _prepare_prompt(self, text: str, options: GenerationOptions) -> tuple[list[int], int]:
        """Returns the ids of `text`, truncated on the left, and the number of tokens to generate after them."""
        max_tokens = options.max_tokens
        if max_tokens >= self.max_length:
            max_tokens = self.max_length // 2
            self._add_note(f"max_gen_toks={options.max_tokens} was reduced to {max_tokens}, which is half the context.")
        token_ids = self.tok_encode(text) or [self.prefix_token_id]
        if len(token_ids) + max_tokens > self.max_length:
            token_ids = token_ids[max_tokens - self.max_length :]
            self._add_note(f"Some prompts lost their start, to fit the context of {self.max_length:,} tokens.")
        if options.max_total_tokens is not None:
            max_tokens = max(0, options.max_total_tokens - len(token_ids))
        return token_ids, max_tokens

    def _generate_texts(self, texts: Sequence[str], options: GenerationOptions, seed: int) -> list[str]:
        tokenizer = self._model.tokenizer
        prompts, token_limits = zip(*(self._prepare_prompt(text, options) for text in texts), strict=True)
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        tokens = iter_generated_tokens(
            self._model,
            [prompts[index] for index in order],
            max(token_limits),
            temperature=options.temperature,
            top_p=options.top_p,
            seed=seed,
        )
        detokenizers = [IncrementalDetokenizer(tokenizer, options.stop_sequences, ()) for _ in prompts]
        outputs: list[list[int]] = [[] for _ in prompts]
        finished_count = 0
        is_finished = None
        while True:
            try:
                sorted_index, token_id = tokens.send(is_finished)
            except StopIteration:
                break
            index = order[sorted_index]
            outputs[index].append(token_id)
            detokenizers[index].add_token(token_id)
            is_finished = detokenizers[index].is_finished or len(outputs[index]) >= token_limits[index]
            finished_count += is_finished
            self._on_progress("generating", finished_count / len(prompts))
        # HFLM decodes an output without its prompt, and keeps an incomplete last character.
        omitted_ids = tokenizer.special_token_ids | {self.eot_token_id}
        decoded_texts = [
            tokenizer.decode([token_id for token_id in ids[:limit] if token_id not in omitted_ids])
            for ids, limit in zip(outputs, token_limits, strict=True)
        ]
        return [postprocess_generated_text(text, list(options.stop_sequences), None) for text in decoded_texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        self._model.check_vocabulary_decodable("it cannot run a generation task")
        indices_by_options: dict[GenerationOptions, list[int]] = {}
        for index, request in enumerate(requests):
            indices_by_options.setdefault(parse_generation_kwargs(request.args[1]), []).append(index)
        outputs: dict[int, str] = {}
        for options, indices in indices_by_options.items():
            texts = [requests[index].args[0] for index in indices]
            outputs.update(zip(indices, self._generate_texts(texts, options, seed=len(outputs)), strict=True))
        return [outputs[index] for index in range(len(requests))]
