"""Builds a `Transformer` from Hugging Face tensors. Each array is read once, directly into its final buffer."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from moe.checkpointing.huggingface.files import StoredTensor
from moe.checkpointing.huggingface.layout import (
    get_bias_path,
    get_interleaved_qkv_order,
    get_routed_expert_paths,
    is_transposed,
)
from moe.checkpointing.huggingface.pretrained import PretrainedModel
from moe.checkpointing.huggingface.transposition import transpose_into
from moe.config.overrides import apply_overrides
from moe.distributed.host_resources import get_cpu_count
from moe.distributed.memory import allocate_aligned
from moe.distributed.mesh import get_concrete_mesh
from moe.distributed.sharding import to_abstract_tree
from moe.model.block import Block
from moe.model.transformer import Transformer
from moe.routing.records import RouterState

_CHUNK_BYTES = 1 << 19  # a chunk is transposed while it is still in the CPU cache
_CHUNK_ROW_MULTIPLE = 64
_MAX_THREADS = 8


class _Chunk(NamedTuple):
    """Consecutive rows of a stored matrix, which may be the concatenation of several tensors."""

    tensor: StoredTensor
    first_row: int


def format_tree_path(key_path: jax.tree_util.KeyPath) -> str:
    """Returns `key_path` as a key of a `Layout`, such as "blocks.0.attention.qkv"."""
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


def _iter_chunks(tensors: list[StoredTensor]) -> Iterator[_Chunk]:
    """Splits the concatenation of `tensors` into chunks of about `_CHUNK_BYTES`."""
    first_row = 0
    for tensor in tensors:
        row_bytes = tensor.get_slice(0).nbytes
        max_rows = _CHUNK_ROW_MULTIPLE * max(1, _CHUNK_BYTES // (_CHUNK_ROW_MULTIPLE * row_bytes))
        for rows in tensor.iter_chunks(max_rows):
            yield _Chunk(rows, first_row)
            first_row += rows.shape[0]


def _copy_chunks(target: np.ndarray, chunks: list[_Chunk], *, transpose: bool) -> None:
    for tensor, first_row in chunks:
        values = tensor.read_array().astype(target.dtype, copy=False)
        if transpose:
            transpose_into(values, target, first_row)
        else:
            target[first_row : first_row + len(values)] = values


def _read_shard(
    pretrained: PretrainedModel,
    executor: Executor,
    path: str,
    abstract_array: jax.ShapeDtypeStruct,
    shard_index: tuple[slice, ...],
) -> np.ndarray:
    """Reads one device's shard of the array at `path`: a range of stacked experts, or all of any other array."""
    if abstract_array.ndim == 3:
        expert_count = abstract_array.shape[0]
        experts = range(expert_count)[shard_index[0]]
        shard = allocate_aligned((len(experts), *abstract_array.shape[1:]), abstract_array.dtype)
        targets = list(shard)
        chunk_lists = [
            list(_iter_chunks(pretrained.get_matrix_tensors(path, expert, expert_count))) for expert in experts
        ]
    else:
        shard = allocate_aligned(abstract_array.shape, abstract_array.dtype)
        chunk_lists = [[chunk] for chunk in _iter_chunks(pretrained.tensors[path])]
        targets = [shard] * len(chunk_lists)
    copy_chunks = functools.partial(_copy_chunks, transpose=is_transposed(path, abstract_array.ndim))
    list(executor.map(copy_chunks, targets, chunk_lists))  # waits for the copies and raises their errors
    if pretrained.family.has_interleaved_rope and path.endswith(".attention.qkv"):
        shard[:, get_interleaved_qkv_order(pretrained.config.model)] = shard.copy()
    return shard


def _make_array(abstract_array: jax.ShapeDtypeStruct, get_shard: Callable[..., np.ndarray]) -> jax.Array:
    """Returns an array with the sharding of `abstract_array`. `get_shard` maps a tuple of slices to their data."""
    if abstract_array.sharding is None:
        return jax.device_put(get_shard((slice(None),)))
    return jax.make_array_from_callback(abstract_array.shape, abstract_array.sharding, get_shard)


def _make_replicated_array(abstract_array: jax.Array | jax.ShapeDtypeStruct, values: np.ndarray | int) -> jax.Array:
    """Returns `values`, broadcast to the shape of `abstract_array`, with its dtype and sharding."""
    assert isinstance(abstract_array, jax.ShapeDtypeStruct)
    array = np.full(abstract_array.shape, values, abstract_array.dtype)
    return _make_array(abstract_array, lambda shard_index: array[shard_index])


def _read_router_state(pretrained: PretrainedModel, layer: int, abstract_state: RouterState) -> RouterState:
    """Returns the state of block `layer`, with every expert enabled. The expert bias is 0 in a family without one."""
    bias_E: np.ndarray | int = 0
    if pretrained.family.has_expert_bias:
        (tensor,) = pretrained.tensors[get_bias_path(layer)]
        bias_E = tensor.read_array().reshape(-1)
    return RouterState(
        _make_replicated_array(abstract_state.bias, bias_E), _make_replicated_array(abstract_state.enabled, True)
    )


def import_model(
    pretrained: PretrainedModel,
    dtype: DTypeLike | None = None,
    *,
    convert_block: Callable[[Block], Block] | None = None,
    skip_routed_experts: bool = False,
) -> Transformer:
    """Reads the weights onto the active mesh, one block at a time.

    Args:
        pretrained: The result of `open_pretrained`.
        dtype: float32 or bfloat16. The default is the dtype in `pretrained.config`.
        convert_block: Applied to each block before the next block is read, for example to quantize it.
        skip_routed_experts: Whether to skip reading the routed experts, which are then `jax.ShapeDtypeStruct`s.
    """
    config = pretrained.config if dtype is None else apply_overrides(pretrained.config, {"dtype": dtype})
    mesh = get_concrete_mesh()
    abstract_model = to_abstract_tree(Transformer.init_abstract(config.model, pretrained.tokenizer), mesh)
    skipped_paths = set()
    if skip_routed_experts:
        skipped_paths = {path for layer in config.model.moe_layers for path in get_routed_expert_paths(layer)}

    def read_tree[Tree](abstract_tree: Tree, path_prefix: str, executor: Executor) -> Tree:
        def read_leaf(key_path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
            path = path_prefix + format_tree_path(key_path)
            if path in skipped_paths:
                return leaf
            return _make_array(leaf, functools.partial(_read_shard, pretrained, executor, path, leaf))

        return jax.tree.map_with_path(read_leaf, abstract_tree)

    with ThreadPoolExecutor(min(_MAX_THREADS, get_cpu_count())) as executor:
        blocks = []
        for layer, abstract_block in enumerate(abstract_model.weights.blocks):
            block = read_tree(abstract_block, f"blocks.{layer}.", executor)
            if convert_block is not None:
                block = convert_block(block)
            blocks.append(block)
        weights = read_tree(abstract_model.weights.replace(blocks=()), "", executor)
    routers = tuple(
        _read_router_state(pretrained, layer, state)
        for layer, state in zip(config.model.moe_layers, abstract_model.routers, strict=True)
    )
    return abstract_model.replace(weights=weights.replace(blocks=tuple(blocks)), routers=routers)
