"""The interface between data sources and training or evaluation: `Batch`, `Domain` and `Dataset`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from moe.tokenization.tokenizer import Tokenizer

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
IGNORED_TARGET = -1  # a target of a `Window` that is excluded from the loss
CONTEXT_TARGET = -2  # in an evaluation batch, the target at a position that an earlier window covers

type RowMaskFunction = Callable[[int], np.ndarray]  # maps a batch's row count to the mask of this process's rows


def select_all_rows(row_count: int) -> np.ndarray:
    """Returns a mask that selects all `row_count` rows, which is the local row mask of a single process."""
    return np.ones(row_count, bool)


def sample_domains(rng: np.random.Generator, row_count: int, domain_weights: np.ndarray) -> np.ndarray:
    """Returns `[row_count]` domain indices, sampled in proportion to `domain_weights`."""
    return rng.choice(len(domain_weights), row_count, p=domain_weights / domain_weights.sum()).astype(np.int32)


class Batch[Array](NamedTuple):
    """Token sequences, as arrays of shape `[..., time]`: NumPy arrays from a dataset, JAX arrays on a device.

    Attributes:
        inputs: The input token ids.
        targets: The token id to predict at each position.
        loss_mask: Whether each target is included in the loss.
        attention_mask: False at padding positions.
        segment_ids: Each position's example in its row, counted from 1, and 0 for padding. None if each row is one
            sequence.
    """

    inputs: Array
    targets: Array
    loss_mask: Array
    attention_mask: Array
    segment_ids: Array | None = None

    def map_arrays[Result](self, function: Callable[[Array], Result]) -> "Batch[Result]":
        """Returns the batch with `function` applied to each array.

        Args:
            function: Maps one array to its replacement. A field that is None stays None.
        """
        return Batch._make(None if array is None else function(array) for array in self)

    @staticmethod
    def create_empty(row_count: int, sequence_length: int) -> "Batch[np.ndarray]":
        """Returns a batch that consists only of padding.

        Args:
            row_count: The number of sequences.
            sequence_length: The number of positions in each sequence.
        """
        shape = (row_count, sequence_length)
        return Batch(
            inputs=np.zeros(shape, np.int32),
            targets=np.zeros(shape, np.int32),
            loss_mask=np.zeros(shape, bool),
            attention_mask=np.zeros(shape, bool),
        )

    @staticmethod
    def from_batches(batches: Sequence["Batch[np.ndarray]"]) -> "Batch[np.ndarray]":
        """Stacks batches along a new leading axis.

        Args:
            batches: Batches of equal shape, without segment ids.
        """
        return Batch(*(np.stack(arrays) for arrays in zip(*batches, strict=True) if arrays[0] is not None))

    @staticmethod
    def from_sequences(sequences: Sequence[np.ndarray], sequence_length: int) -> "Batch[np.ndarray]":
        """Returns a next-token prediction batch with one row for each sequence.

        Args:
            sequences: Arrays of token ids. The last id of each is only a target.
            sequence_length: The length to which each row is truncated or padded.
        """
        batch = Batch.create_empty(len(sequences), sequence_length)
        for row, ids in enumerate(sequences):
            length = min(len(ids) - 1, sequence_length)
            batch.inputs[row, :length] = ids[:length]
            batch.targets[row, :length] = ids[1 : length + 1]
            batch.loss_mask[row, :length] = True
            batch.attention_mask[row, :length] = True
        return batch


class Window(NamedTuple):
    """Consecutive tokens of one document, which the model processes with no earlier context."""

    document: int  # the index of the document in its domain
    ids: np.ndarray
    targets: np.ndarray  # `IGNORED_TARGET` where no target is scored
    context_count: int  # the leading positions that are only context, because the previous window covers them


class _HasContextCount(Protocol):
    @property
    def context_count(self) -> int: ...


def get_counted_mask(batch: Batch[np.ndarray], windows: Sequence[_HasContextCount]) -> np.ndarray:
    """Returns the attention mask of `batch` without the context positions of `windows`, which are its first rows."""
    mask_BT = batch.attention_mask.copy()
    for row, window in enumerate(windows):
        mask_BT[row, : window.context_count] = False
    return mask_BT


class Domain(Protocol):
    """One split of one data source, such as a file. Each domain is evaluated separately."""

    @property
    def name(self) -> str:
        """The name of the domain in results."""

    @property
    def questions(self) -> bool:
        """Whether the examples are questions, each of which is an exact match only if all its targets are predicted."""

    @property
    def scored_bytes(self) -> int | None:
        """The UTF-8 size of the text that is included in the loss, or None if the data is not text."""

    @property
    def lossy_reason(self) -> str | None:
        """Why the scored tokens do not decode to their text, or None if they do."""

    def get_truncated_question_fraction(self, context_length: int) -> float:
        """Returns the fraction of questions that are longer than the context.

        Args:
            context_length: The maximum sequence length.
        """

    def iter_batches(
        self, context_length: int, batch_tokens: int, get_local_row_mask: RowMaskFunction = select_all_rows
    ) -> Iterator[tuple[Batch[np.ndarray], np.ndarray]]:
        """Yields the windows of `get_windows(context_length)` in order, in batches of equal shape.

        Windows of one token come last, in batches of sequence length 1. Context positions have `CONTEXT_TARGET`.

        Args:
            context_length: The maximum sequence length.
            batch_tokens: The approximate number of tokens in a batch.
            get_local_row_mask: Maps the row count to the mask of this process's rows. Other rows may be left empty.

        Yields:
            A batch, and the `[rows]` index of the example that each row belongs to.
        """

    def get_windows(
        self, max_length: int, *, overlap: bool = True, indices: np.ndarray | None = None
    ) -> Sequence[Window]:
        """Returns the windows of the documents in file order. A file's windows are read on access.

        Args:
            max_length: The maximum number of tokens in a window.
            overlap: If true, the windows are those of evaluation: they overlap by half, and score each target once.
                Otherwise they contain each token once, which halves the time to measure routing.
            indices: The windows to return, in this order, which is faster than indexing. None selects all.
        """


class Dataset(Protocol):
    """Tokenized data in one or more domains, with a train, a validation and a test split."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that produced the token ids."""

    @property
    def fingerprint(self) -> dict[str, str]:
        """The content digest of each data source, by name. It ignores blank lines and the whitespace around answers."""

    @property
    def exact_fingerprint(self) -> dict[str, str]:
        """The digest of each data source that contains whitespace which `fingerprint` ignores, by the same name."""

    @property
    def trained_on(self) -> tuple[str, ...]:
        """The content digests of the training files."""

    @property
    def domain_fractions(self) -> np.ndarray:
        """The `[domains]` relative size of each domain's training data. The values are not normalized."""

    @property
    def packs_documents(self) -> bool:
        """Whether a training row can hold several examples. If not, `document_mask` has no effect."""

    def get_sequence_length(self, context_length: int) -> int:
        """Returns the length of a training sequence.

        Args:
            context_length: The model's context length.

        Raises:
            InputError: If the examples have a fixed length that exceeds `context_length`.
        """

    def sample_batch(
        self,
        rng: np.random.Generator,
        row_count: int,
        context_length: int,
        get_local_row_mask: RowMaskFunction = select_all_rows,
        row_domains: np.ndarray | None = None,
        *,
        document_mask: bool = True,
    ) -> Batch[np.ndarray]:
        """Samples a training batch of shape `[row_count, get_sequence_length(context_length)]`.

        Args:
            rng: The source of randomness.
            row_count: The number of sequences.
            context_length: The model's context length.
            get_local_row_mask: Maps `row_count` to the mask of this process's rows. Other rows may be left empty.
                The contents of the selected rows do not depend on the mask.
            row_domains: The `[row_count]` domain index of each row. None samples them by `domain_fractions`.
            document_mask: If `packs_documents`, whether rows hold whole examples, with `segment_ids` and padding.
                Otherwise examples are concatenated, and the last of each row is truncated.
        """

    def sample_paraphrases(
        self, rng: np.random.Generator, pair_domains: np.ndarray, context_length: int, split: Split
    ) -> Batch[np.ndarray]:
        """Generates pairs of sequences with similar meaning, as a batch of shape `[2, pairs, time]`.

        Args:
            rng: The source of randomness.
            pair_domains: The `[pairs]` domain index of each pair.
            context_length: The model's context length.
            split: The split that both sequences of each pair belong to.
        """

    def get_split(self, split: Split) -> Sequence[Domain]:
        """Returns the domains of a split.

        Args:
            split: "train", "validation" or "test".
        """

    def compute_unigram_loss(self) -> float | None:
        """Returns the test loss of a unigram model of the training tokens, or None if the data is not text."""
