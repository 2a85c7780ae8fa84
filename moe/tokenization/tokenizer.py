"""The tokenizer base class and the byte-level tokenizer.

Every tokenizer except `HuggingFaceTokenizer` uses its last id as both the BOS and the EOS token, and no text
outside a chat encodes to that id.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from moe.errors import InputError
from moe.tokenization.chunking import EncodedBatch, encode_continuation
from moe.tokenization.messages import ChatMessage, build_default_template

if TYPE_CHECKING:  # Jinja is imported only for chats
    from moe.tokenization.chat_template import ChatTemplate
    from moe.tokenization.conversation import ConversationEncoder

REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what an incomplete UTF-8 sequence decodes to
EXPORTED_EOS_TOKEN = "<|moe_end|>"  # the text of that last id in a tokenizer that is exported to Hugging Face
_MAX_BYTES_PER_CHARACTER = 4
# The fields that are stored only if they are set, because workdirs store the hash of tokenizers that lack them.
_OPTIONAL_FIELDS = ("chat_questions", "default_chat_template", "chat_date")


def format_question(question: str) -> str:
    """Returns `question` in the plain form, which ends with a newline."""
    return question if question.endswith("\n") else question + "\n"


@dataclass(frozen=True, kw_only=True)
class Tokenizer(abc.ABC):
    """A conversion between text and token ids, with the prompt format that the model was trained on.

    Attributes:
        STORED_NAME: Identifies the class in checkpoints and token caches. It must never change.
        questions: Whether the model was trained only on question-answer pairs.
        documents: Whether the model was trained on rows, each of which starts with the BOS token.
        chat_questions: Whether a question and its answer are formatted as a user turn and an assistant turn.
        default_chat_template: The template that a model without one got when it was trained on chats.
        chat_date: The ISO date that the chat template prints in a dataset. A prompt always has the current date.
    """

    STORED_NAME: ClassVar[str]

    questions: bool = False
    documents: bool = False
    chat_questions: bool = False
    default_chat_template: str | None = dataclasses.field(default=None, repr=False)
    chat_date: str | None = None

    @property
    @abc.abstractmethod
    def eos_token_id(self) -> int:
        """The id of the token that ends a document."""

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Returns the `[tokens]` int32 ids of `text`, without adding special tokens.

        Args:
            text: The text to tokenize.
        """

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`. An incomplete UTF-8 sequence becomes U+FFFD.

        Args:
            ids: Token ids. Only a pretrained model's tokenizer can decode `eos_token_id`.
        """

    def encode_batch(self, texts: Sequence[str]) -> EncodedBatch:
        """Returns the result of `encode` for each of `texts`.

        Args:
            texts: At least one text. Each must have a UTF-8 encoding.
        """
        return EncodedBatch.from_arrays([self.encode(text) for text in texts])

    @property
    def vocab_size(self) -> int:
        """The number of token ids, including special tokens."""
        return self.eos_token_id + 1

    @property
    def bos_token_id(self) -> int:
        """The id of the token that precedes a document."""
        return self.eos_token_id

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The ids of all tokens that stop generation."""
        return (self.eos_token_id,)

    @property
    def special_token_ids(self) -> frozenset[int]:
        """The ids that generated text omits."""
        return frozenset(self.eos_token_ids)

    @functools.cached_property
    def prompt_prefix_ids(self) -> tuple[int, ...]:
        """The ids that `encode_prompt` puts before a text, such as a BOS token. Every window starts with them."""
        text_ids = self.encode("0").tolist()
        prompt_ids = self.encode_prompt("0").tolist()
        return tuple(prompt_ids[: prompt_ids.index(text_ids[0])] if text_ids else prompt_ids)

    @property
    def document_prefix_ids(self) -> tuple[int, ...]:
        """The ids that start a document in training and evaluation.

        For a pretrained model they are `prompt_prefix_ids`, which may be empty. A model that was trained with the BOS
        token keeps it: one with `documents`, and one that was trained from scratch, also after it is exported.
        """
        if self.prompt_prefix_ids:
            return self.prompt_prefix_ids
        is_exported = self.decode([self.bos_token_id]) == EXPORTED_EOS_TOKEN
        return (self.bos_token_id,) if self.documents or is_exported else ()

    def get_decoding_context(self, prompt_ids: Sequence[int]) -> list[int]:
        """Returns the shortest suffix of `prompt_ids` that decodes to complete characters, or `[]` if none is found.

        The suffix can change how the next token is decoded, such as whether it keeps a leading space.

        Args:
            prompt_ids: The token ids that precede the tokens to decode.
        """
        for length in range(1, _MAX_BYTES_PER_CHARACTER + 1):
            suffix = [token_id for token_id in prompt_ids[-length:] if token_id != self.eos_token_id]
            if REPLACEMENT_CHARACTER not in self.decode(suffix):
                return suffix
        return []

    @property
    def chat_template(self) -> str | None:
        """The source of the model's chat template, or None if it has none."""
        return self.default_chat_template

    def _get_token_text(self, token_id: int) -> str:
        """Returns the text that represents the special token `token_id` in a chat."""
        return EXPORTED_EOS_TOKEN if token_id == self.eos_token_id else self.decode([token_id])

    def build_default_template(self) -> str:
        """Returns the chat template for a model without one. It starts as a document does, and ends turns with EOS."""
        prefix = "".join(map(self._get_token_text, self.document_prefix_ids))
        return build_default_template(prefix, self._get_token_text(self.eos_token_id))

    def _bind_template(self, source: str) -> "ChatTemplate":
        """Returns the template `source` with this tokenizer's variables, for `encode_chat_text`."""
        from moe.tokenization.chat_template import ChatTemplate

        return ChatTemplate(source, {})

    def encode_chat_text(self, text: str) -> np.ndarray:
        """Returns the ids of a rendered chat, which spells out its special tokens.

        Args:
            text: The result of `render_chat`, which further text may follow.
        """
        eos_ids = np.array([self.eos_token_id], np.int32)
        arrays = [ids for part in text.split(EXPORTED_EOS_TOKEN) for ids in (eos_ids, self.encode(part))]
        return np.concatenate(arrays[1:])

    def render_chat(self, messages: Sequence[ChatMessage], *, add_generation_prompt: bool = True) -> str:
        """Returns the text of `messages` in the chat template, which `encode_chat_text` tokenizes.

        Args:
            messages: The conversation, as mappings with the keys `role` and `content`.
            add_generation_prompt: Whether to append the text that starts an assistant turn.

        Raises:
            InputError: If the tokenizer has no chat template, or the template fails on `messages`.
        """
        if not self.chat_template:
            raise InputError("this model has no chat template; pass a plain-text prompt")
        template = self._bind_template(self.chat_template)
        return template.render_messages(messages, add_generation_prompt=add_generation_prompt).text

    def encode_chat(self, messages: Sequence[ChatMessage]) -> np.ndarray:
        """Returns the ids of `messages` in the chat template, followed by the assistant's generation prompt.

        Args:
            messages: The conversation, as mappings with the keys `role` and `content`.

        Raises:
            InputError: If the tokenizer has no chat template, or the template fails on `messages`.
        """
        return self.encode_chat_text(self.render_chat(messages))

    @functools.cached_property
    def _conversation_encoder(self) -> "ConversationEncoder":
        from moe.tokenization.conversation import ConversationEncoder

        template = self._bind_template(self.chat_template or self.build_default_template())
        special_ids = self.special_token_ids.union(self.eos_token_ids)
        return ConversationEncoder(
            dataclasses.replace(template, date=self.chat_date),
            self.encode_chat_text,
            {token_id: self._get_token_text(token_id) for token_id in special_ids},
            self.eos_token_ids,
        )

    def encode_conversation(
        self, messages: Sequence[ChatMessage], tools: Sequence[object] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokenizes a conversation for training, in the chat template or else in `build_default_template()`.

        Args:
            messages: The conversation in OpenAI's format. An assistant message with `weight` 0 has no targets.
            tools: The JSON schemas of the functions that the assistant may call.

        Returns:
            The `[tokens]` int32 ids, and whether each is a target. The targets are each assistant turn from the end of
            the generation prompt through its end token. The ids are those of transformers' `apply_chat_template`,
            except that an end token is appended if the template leaves a final assistant turn without one.

        Raises:
            InputError: If the template fails on `messages`, or cannot represent them.
        """
        return self._conversation_encoder.encode_messages(messages, tools)

    def add_turn_end_to_eos_ids(self) -> Self:
        """Returns a tokenizer whose `eos_token_ids` include the token that ends an assistant turn."""
        return self

    def has_chat_questions(self, use_chat_template: bool) -> bool:
        """Returns whether the existing model gets a question as a user turn. One trained on plain questions does not.

        Args:
            use_chat_template: The setting `data.chat_template`.
        """
        has_plain_questions = self.questions and not self.chat_questions
        return use_chat_template and bool(self.chat_template) and not has_plain_questions

    def encode_prompt(self, text: str) -> np.ndarray:
        """Returns the ids of `text` as the start of a document.

        The BOS token is prepended only if `documents` is true: a model trained on one long `.txt` file has not
        learned that token.

        Args:
            text: The prompt.
        """
        ids = self.encode(text)
        return np.concatenate([[self.bos_token_id], ids]) if self.documents else ids

    def encode_question(self, question: str) -> np.ndarray:
        """Returns the ids that precede a plain answer: `document_prefix_ids`, and `question` with a final newline.

        Args:
            question: The text of the question. A newline is appended unless it ends with one.
        """
        return np.concatenate([np.array(self.document_prefix_ids, np.int32), self.encode(format_question(question))])

    def encode_answer(self, question: str, answer: str) -> np.ndarray:
        """Returns the ids of `answer` that follow `encode_question(question)`, without the EOS token.

        Args:
            question: The text of the question.
            answer: The text of the answer.
        """
        return encode_continuation(self.encode, format_question(question), answer)

    def __getstate__(self) -> dict[str, object]:
        """Returns the fields to pickle, without the cached backends and compiled templates."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def to_json(self) -> dict[str, object]:
        """Returns `STORED_NAME` and the dataclass fields, in the format that `deserialize_tokenizer` reads."""
        fields = {key: value for key, value in dataclasses.asdict(self).items() if value or key not in _OPTIONAL_FIELDS}
        return {"kind": self.STORED_NAME, **fields}


@dataclass(frozen=True)
class ByteTokenizer(Tokenizer):
    """A tokenizer whose ids 0 to 255 are the bytes of UTF-8 text."""

    STORED_NAME: ClassVar[str] = "Bytes"

    @property
    def eos_token_id(self) -> int:
        return 256

    @property
    def document_prefix_ids(self) -> tuple[int, ...]:
        return (self.bos_token_id,)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int32)

    def encode_batch(self, texts: Sequence[str]) -> EncodedBatch:
        encoded_texts = [text.encode(errors="surrogateescape") for text in texts]
        ids = np.frombuffer(b"".join(encoded_texts), np.uint8).astype(np.int32)
        return EncodedBatch(ids, np.fromiter(map(len, encoded_texts), np.int64))

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(list(ids)).decode(errors="replace")
