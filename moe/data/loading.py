"""Opens either users' files or the built-in task as a dataset."""

import dataclasses

from moe.config.schema import DataConfig
from moe.config.section import get_specified_fields
from moe.data.arithmetic import ArithmeticDataset
from moe.data.corpus import open_corpus
from moe.data.dataset import Dataset
from moe.data.readers import check_fields_used
from moe.data.sources import Paths, resolve_data_sources
from moe.errors import InputError
from moe.tokenization.arithmetic import ArithmeticTokenizer
from moe.tokenization.tokenizer import Tokenizer


def open_training_corpus(
    data: Paths, eval_data: Paths, config: DataConfig, tokenizer: Tokenizer | None = None
) -> Dataset:
    """Opens `data` and `eval_data` as `open_corpus` does, and first checks that they have the fields of `config`."""
    train_sources = resolve_data_sources(data)
    test_sources = resolve_data_sources(eval_data, "test")
    check_fields_used(train_sources + test_sources, config, DataConfig())
    return open_corpus(train_sources, test_sources, config, tokenizer)


def open_dataset(config: DataConfig, data: Paths = (), eval_data: Paths = ()) -> Dataset:
    """Opens the dataset for training a new model.

    Args:
        config: The data settings.
        data: The training files. If there are none, the dataset is the built-in task.
        eval_data: The test files. If there are none, test data is held out from `data`.

    Raises:
        InputError: If `eval_data` or `config.tokenizer` is set without `data`, or a file is invalid.
    """
    if data:
        return open_training_corpus(data, eval_data, config)
    if eval_data:
        raise InputError("--eval-data needs --data, because the built-in task cannot tokenize text; got no --data")
    if config.tokenizer != DataConfig.tokenizer:
        raise InputError(f"data.tokenizer={config.tokenizer} requires --data: the built-in task has a fixed tokenizer")
    return ArithmeticDataset.from_config(config)


def open_model_dataset(tokenizer: Tokenizer, config: DataConfig, files: Paths, *, split: bool = False) -> Dataset:
    """Opens a dataset with the tokenizer of an existing model.

    Args:
        tokenizer: The model's tokenizer.
        config: The data settings.
        files: The data files. There must be none for a model of the built-in task, and at least one otherwise.
        split: Whether to divide `files` into splits as for training. Otherwise they are entirely test data.

    Raises:
        InputError: If `files` is incompatible with `tokenizer`, or a file is invalid.
    """
    if isinstance(tokenizer, ArithmeticTokenizer):
        if files:
            raise InputError("this model was trained on the built-in task and cannot read files; omit them")
        if "modulus" in get_specified_fields(config) and config.modulus != tokenizer.modulus:
            raise InputError(f"modulus={config.modulus} differs from the model's modulus={tokenizer.modulus}")
        return ArithmeticDataset.from_config(dataclasses.replace(config, modulus=tokenizer.modulus))
    if split:
        return open_corpus(files, (), config, tokenizer, keep_prompt_format=True)
    return open_corpus((), files, config, tokenizer)
