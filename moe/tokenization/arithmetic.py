"""The tokenizer of the built-in arithmetic task."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from moe.errors import InputError
from moe.tokenization.tokenizer import Tokenizer

OPERATIONS = ("+", "-", "*", "/", "%", "gcd")
SYMBOL_PATTERN = r"\d+|[a-z]+|[^\s=]"


@dataclass(frozen=True)
class ArithmeticTokenizer(Tokenizer):
    """A tokenizer with one token for each integer below `modulus` and each of the six operations. It ignores `=`."""

    STORED_NAME: ClassVar[str] = "Numbers"

    modulus: int = 64  # format 1 does not store it

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        symbols = (*map(str, range(self.modulus)), *OPERATIONS)
        return {symbol: token_id for token_id, symbol in enumerate(symbols)}

    @property
    def eos_token_id(self) -> int:
        return self.modulus + len(OPERATIONS)

    @property
    def document_prefix_ids(self) -> tuple[int, ...]:
        return ()

    def encode(self, text: str) -> np.ndarray:
        symbols = re.findall(SYMBOL_PATTERN, text.lower())
        for symbol in symbols:
            if symbol not in self._token_ids:
                raise InputError(
                    f"this model was trained on arithmetic and cannot tokenize {symbol!r}; its vocabulary is the "
                    f"integers 0 to {self.modulus - 1} and {' '.join(OPERATIONS)}, as in '12 + 7 ='"
                )
        return np.array([self._token_ids[symbol] for symbol in symbols], np.int32)

    def encode_question(self, question: str) -> np.ndarray:
        return self.encode(question)

    def get_decoding_context(self, prompt_ids: Sequence[int]) -> list[int]:
        return []

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(
            str(token_id) if token_id < self.modulus else OPERATIONS[token_id - self.modulus] for token_id in ids
        )
