"""The files in a Hugging Face model directory, and the location of each tensor in the safetensors files."""

import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from moe.errors import InputError
from moe.storage.versioned_json import read_utf8_text
from moe.tokenization.huggingface_files import FILE_PATTERNS, TOKENIZER_CONFIG_FILE, select_tokenizer_files

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_DTYPES = {"F32": np.dtype(np.float32), "BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16)}
_HEADER_PREFIX_BYTES = 8  # a safetensors file starts with the size of its JSON header


class StoredTensor(NamedTuple):
    """A row-major array that starts `offset` bytes into `file`."""

    file: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def get_slice(self, index: int) -> "StoredTensor":
        """Returns the file location of the slice at `index` along the first axis."""
        stride_bytes = self.nbytes // self.shape[0]
        return self._replace(offset=self.offset + index * stride_bytes, shape=self.shape[1:])

    def iter_chunks(self, max_rows: int) -> Iterator["StoredTensor"]:
        """Yields consecutive slices of the first axis, each with at most `max_rows` rows."""
        for start in range(0, self.shape[0], max_rows):
            row_count = min(max_rows, self.shape[0] - start)
            yield self.get_slice(start)._replace(shape=(row_count, *self.shape[1:]))

    def read_array(self) -> np.ndarray:
        """Reads the tensor into a new array. With mmap, the file's pages would count as the process's memory."""
        array = np.empty(self.shape, self.dtype)
        with self.file.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(array.view(np.uint8).data) != self.nbytes:
                raise InputError(f"{self.file} was truncated while it was being read")
        return array


def read_json_object(path: Path) -> dict[str, object]:
    """Returns the JSON object in `path`, and raises `InputError` if the file contains anything else."""
    try:
        value = json.loads(read_utf8_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is truncated or corrupt: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must contain a JSON object; got {type(value).__name__}")
    return value


def list_tokenizer_files(directory: Path, names: Collection[str] | None = None) -> list[str]:
    """Returns the config and tokenizer files among `names`, which default to the files in `directory`.

    The selection depends on the `tokenizer_config.json` in `directory`, if it has one.
    """
    if names is None:
        paths = [path for pattern in FILE_PATTERNS for path in directory.glob(pattern) if path.is_file()]
        names = [path.relative_to(directory).as_posix() for path in paths]
    config_path = directory / TOKENIZER_CONFIG_FILE
    return select_tokenizer_files(names, read_json_object(config_path) if config_path.is_file() else {})


def select_weights_entry(file_names: Collection[str], source: str | Path) -> str:
    """Returns the first of `WEIGHTS_FILE` and `INDEX_FILE` that is in `file_names`. Error messages name `source`."""
    for name in (WEIGHTS_FILE, INDEX_FILE):
        if name in file_names:
            return name
    pickle_names = [name for name in file_names if name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin"]
    if pickle_names:
        raise InputError(
            f"{source} has its weights only as a pickle ({min(pickle_names)}), which could run code when opened; "
            "convert them to safetensors"
        )
    raise InputError(f"{source} has neither {WEIGHTS_FILE} nor {INDEX_FILE}")


def list_weight_files(directory: Path) -> list[Path]:
    """Returns the paths of the model's safetensors files, which need not exist.

    Other safetensors files in `directory`, such as a copy of the weights under other names, are ignored.
    """
    if select_weights_entry([path.name for path in directory.iterdir()], directory) == WEIGHTS_FILE:
        return [directory / WEIGHTS_FILE]
    index_path = directory / INDEX_FILE
    weight_map = read_json_object(index_path).get("weight_map")
    shard_names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not shard_names or any(Path(name).name != name or not name.endswith(".safetensors") for name in shard_names):
        raise InputError(f"{index_path} must have a weight_map that names .safetensors files in the same directory")
    return [directory / name for name in shard_names]


def _read_safetensors_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise InputError(f"{path} is missing; copy or download the model again")
    try:
        # The library validates the header against the file, but does not expose the offsets.
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated or corrupt ({error}); delete {path.resolve()} and copy or download it again"
        ) from None
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_HEADER_PREFIX_BYTES), "little")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{path} stores {name} as {entry['dtype']}; only {', '.join(_DTYPES)} are implemented")
        offset = _HEADER_PREFIX_BYTES + header_bytes + entry["data_offsets"][0]
        tensors[name] = StoredTensor(path, offset, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return tensors


def locate_tensors(directory: Path) -> dict[str, StoredTensor]:
    """Returns the location of every tensor in `directory`, by name. Only the file headers are read."""
    tensors: dict[str, StoredTensor] = {}
    for path in list_weight_files(directory):
        for name, tensor in _read_safetensors_header(path).items():
            if name in tensors:
                raise InputError(f"{name} is stored in both {tensors[name].file} and {path.name}")
            tensors[name] = tensor
    return tensors
