"""Tokenizes a conversation for training, with a loss mask on the tokens that the assistant generates."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moe.errors import InputError
from moe.tokenization.chat_template import ChatTemplate
from moe.tokenization.chunking import EncodeFunction, count_common_ids
from moe.tokenization.messages import ChatMessage, build_question_messages
from moe.tokenization.template_tracing import MessageSpan, Rendering

# The contents of a probe conversation, whose rendering shows what the template puts around a turn.
_PROBE_QUESTION = "1question"
_PROBE_ANSWER = "2answer"
_PROBE_REPLY = "3reply"


class _TurnFormat(NamedTuple):
    """The text around an assistant turn.

    Attributes:
        generation_prompt: What a prompt has beyond the text of the preceding messages.
        header: The start of `generation_prompt` that a complete turn also has.
        end_token_id: The token that ends the turn.
        contains_end_token: False if that token is the next message's role header, or if the template has none.
    """

    generation_prompt: str
    header: str
    end_token_id: int
    contains_end_token: bool


def _find_common_prefix(first_text: str, second_text: str) -> str:
    while not second_text.startswith(first_text):
        first_text = first_text[:-1]
    return first_text


class ConversationEncoder:
    """Tokenizes conversations in one chat template.

    Args:
        template: The chat template.
        encode: Returns the ids of a text that `template` rendered.
        special_tokens: The text of each special token, by id. It includes `eos_token_ids`.
        eos_token_ids: The ids that stop generation.
    """

    def __init__(
        self,
        template: ChatTemplate,
        encode: EncodeFunction,
        special_tokens: Mapping[int, str],
        eos_token_ids: Sequence[int],
    ) -> None:
        self._template = template
        self._encode = encode
        self._special_tokens = special_tokens
        self._eos_token_ids = eos_token_ids

    def _locate_message(
        self, rendering: Rendering, messages: Sequence[ChatMessage], index: int, tools: object = None
    ) -> MessageSpan:
        """Returns the span of message `index`, also for a template that does not output it directly from a loop."""
        if index in rendering.spans:
            return rendering.spans[index]
        before = self._template.render_messages(messages[:index], tools).text if index else ""
        after = self._template.render_messages(messages[: index + 1], tools).text
        if len(before) >= len(after) or not after.startswith(before) or not rendering.text.startswith(after):
            raise InputError(f"the model's chat template does not output message {index} as a separate turn")
        return MessageSpan(len(before), len(after))

    def _probe_turn_format(self, next_role: str) -> _TurnFormat:
        """Returns the format of an assistant turn that a message of `next_role` follows."""
        messages = build_question_messages(_PROBE_QUESTION, _PROBE_ANSWER)
        messages.append({"role": next_role, "content": _PROBE_REPLY})
        rendering = self._template.render_messages(messages)
        span = self._locate_message(rendering, messages, 1)
        turn = rendering.text[span.start : span.end]
        prompt = self._template.render_messages(messages[:1], add_generation_prompt=True).text
        question_suffix = rendering.text[: span.start].partition(_PROBE_QUESTION)[2]
        generation_prompt = prompt.partition(_PROBE_QUESTION)[2].removeprefix(question_suffix)
        separator = rendering.text.partition(_PROBE_ANSWER)[2].partition(_PROBE_REPLY)[0]
        separator_ids = self._encode(separator).tolist()
        candidate_ids = [
            *(token_id for token_id in separator_ids if token_id in self._eos_token_ids),
            *(token_id for token_id in separator_ids if token_id in self._special_tokens),
            self._eos_token_ids[0],
        ]
        return _TurnFormat(
            generation_prompt=generation_prompt,
            header=_find_common_prefix(generation_prompt, turn),
            end_token_id=candidate_ids[0],
            contains_end_token=self._special_tokens[candidate_ids[0]] in turn.partition(_PROBE_ANSWER)[2],
        )

    @functools.cached_property
    def _turn_format(self) -> _TurnFormat:
        return self._probe_turn_format("user")

    @property
    def end_token_id(self) -> int:
        """The id that ends an assistant turn. A base model may not list it among its EOS ids."""
        return self._turn_format.end_token_id

    @functools.cached_property
    def _tool_call_end_token_id(self) -> int:
        """The id that ends a turn with tool calls, such as GLM's header of a tool's result."""
        if self._turn_format.contains_end_token:
            return self.end_token_id
        token_id = self._probe_turn_format("tool").end_token_id
        return token_id if token_id in self._eos_token_ids else self.end_token_id

    @functools.cached_property
    def _end_token_pattern(self) -> re.Pattern[str]:
        texts = [self._special_tokens[token_id] for token_id in (*self._eos_token_ids, self.end_token_id)]
        return re.compile("|".join(re.escape(text) for text in texts if text) or "(?!)")

    def _find_target_start(self, text: str, span: MessageSpan) -> int:
        """Returns the offset at which generation of the assistant turn in `span` starts."""
        generation_prompt = self._turn_format.generation_prompt
        # The first message's span may also have a BOS token or a default system prompt.
        start = max(span.start, text.find(self._turn_format.header, span.start, span.end))
        start += len(_find_common_prefix(generation_prompt, text[start : start + len(generation_prompt)]))
        return max(start, span.generation_start or 0)

    def _find_end_token(self, text: str, start: int, end: int) -> re.Match[str] | None:
        """Returns the token that ends the turn `text[start:end]`, whose content may spell out end tokens too."""
        matches = list(self._end_token_pattern.finditer(text, start, end))
        if matches and self._turn_format.contains_end_token:
            return matches[-1]
        while text[end : end + 1].isspace():
            end += 1
        return self._end_token_pattern.match(text, end)

    def _check_tool_calls(self, messages: Sequence[ChatMessage]) -> None:
        if "tool_calls" in self._template.source:
            return
        for index, message in enumerate(messages):
            if message.get("tool_calls") and message.get("weight") != 0:
                raise InputError(f"message {index} has tool_calls, which the model's chat template would omit")

    def encode_messages(self, messages: Sequence[ChatMessage], tools: object = None) -> tuple[np.ndarray, np.ndarray]:
        """Implements `Tokenizer.encode_conversation`."""
        self._check_tool_calls(messages)
        messages = [{**message, "content": message.get("content") or ""} for message in messages]
        rendering = self._template.render_messages(messages, tools)
        text = rendering.text
        ids = self._encode(text)
        loss_mask = np.zeros(len(ids), bool)
        # An offset is converted to a token index by encoding the text before it. No token spans a special token, so
        # encoding can restart at the previous end token, which keeps the total time linear.
        restart_offset = 0
        restart_index = 0

        def count_tokens_before(offset: int) -> int:
            return restart_index + count_common_ids(self._encode(text[restart_offset:offset]), ids[restart_index:])

        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            span = self._locate_message(rendering, messages, index, tools)
            start = self._find_target_start(text, span)
            end_token = self._find_end_token(text, start, span.end)
            start_index = count_tokens_before(start)
            if end_token is None and index == len(messages) - 1:
                end_token_id = self._tool_call_end_token_id if message.get("tool_calls") else self.end_token_id
                ids = np.append(ids, np.int32(end_token_id))
                loss_mask = np.append(loss_mask, True)
                end_index = len(ids)
            else:
                end_index = count_tokens_before(end_token.end() if end_token else span.end)
            loss_mask[start_index:end_index] = True
            if end_token and self._special_tokens.get(int(ids[end_index - 1])) == end_token.group():
                restart_offset = end_token.start()
                restart_index = end_index - 1
        loss_mask[:1] = False  # no token predicts it
        return ids, loss_mask
