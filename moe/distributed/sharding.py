"""The sharding of parameters and batches, and `shard_map` wrappers for kernels.

A batch is sharded over both mesh axes. Routed experts are sharded over `expert`. Every other parameter is replicated
or, with fully sharded data parallelism (FSDP), sharded over both axes.
"""

from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jax import P
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import ArrayLike

from moe.distributed.mesh import DATA_AXIS, EXPERT_AXIS, MESH_AXES, check_experts_divisible, get_active_mesh
from moe.distributed.roles import ParameterRole, map_with_role
from moe.errors import InputError

BATCH_SHARDED = P(MESH_AXES)
EXPERT_SHARDED = P(EXPERT_AXIS)
REPLICATED = P()


def _get_fsdp_spec(shape: tuple[int, ...], mesh: AbstractMesh | Mesh) -> P:
    """Returns a spec that shards the longest divisible axis of `shape` over `mesh`, else over `data`, else none."""
    for mesh_axes, shard_count in ((MESH_AXES, mesh.size), (DATA_AXIS, mesh.shape[DATA_AXIS])):
        divisible_axes = [axis for axis, size in enumerate(shape) if size % shard_count == 0]
        if divisible_axes:
            longest_axis = max(divisible_axes, key=shape.__getitem__)
            leading_axes = [None] * longest_axis
            return P(*leading_axes, mesh_axes)
    return REPLICATED


def get_shardings[Tree](tree: Tree, mesh: AbstractMesh | Mesh, *, fsdp: bool = False) -> Tree:
    """Returns a `NamedSharding` for each array in `tree`: parameters, their gradients or their optimizer state."""

    def get_sharding(role: ParameterRole | None, array: jax.Array) -> NamedSharding:
        shape = np.shape(array)
        if role is ParameterRole.ROUTED_EXPERTS:
            if not shape or (len(shape) != 3 and shape[0] % mesh.shape[EXPERT_AXIS]):
                return NamedSharding(mesh, REPLICATED)  # an optimizer's statistic, such as a norm or a factored moment
            check_experts_divisible(shape[0], mesh)
            return NamedSharding(mesh, EXPERT_SHARDED)
        if fsdp and len(shape) > 1:
            return NamedSharding(mesh, _get_fsdp_spec(shape, mesh))
        return NamedSharding(mesh, REPLICATED)

    return map_with_role(get_sharding, tree)


def shard[Tree](tree: Tree, *, fsdp: bool = False) -> Tree:
    """Returns `tree` on the active mesh, with its routed experts sharded over the `expert` axis.

    Args:
        tree: A layer, a model or its optimizer state.
        fsdp: Whether to shard the other matrices too. Otherwise they are replicated.

    Raises:
        InputError: If no mesh from `moe.make_mesh` is active.
    """
    if jax.sharding.get_abstract_mesh().auto_axes != MESH_AXES:
        raise InputError("moe.shard requires an active mesh; got none; call it inside jax.set_mesh(moe.make_mesh())")
    return jax.device_put(tree, get_shardings(tree, jax.sharding.get_mesh(), fsdp=fsdp))


def to_abstract_tree[Tree](tree: Tree, mesh: AbstractMesh | Mesh | None, *, fsdp: bool = False) -> Tree:
    """Returns a `jax.ShapeDtypeStruct` for each array in `tree`, with its sharding on `mesh`."""
    if mesh is None:
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)
    return jax.tree.map(
        lambda array, sharding: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        tree,
        get_shardings(tree, mesh, fsdp=fsdp),
    )


def constrain_sharding[Tree](tree: Tree, *, fsdp: bool = False) -> Tree:
    """Applies `with_sharding_constraint` to `tree` on the active mesh, with the shardings of `get_shardings`.

    With `fsdp=False`, this all-gathers the parameters that FSDP had sharded.
    """
    mesh = get_active_mesh(tree)
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, get_shardings(tree, mesh, fsdp=fsdp))


def constrain_batch_sharding(array: jax.Array, weights: object) -> jax.Array:
    """Shards the first axis of `array` over the mesh that `weights` are on, if the mesh size divides it."""
    mesh = get_active_mesh(array, weights)
    if mesh is None or len(array) % mesh.size:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, BATCH_SHARDED))


def mark_varying[Tree](tree: Tree, axes: Collection[str]) -> Tree:
    """Marks each array in `tree` as varying over the mesh `axes`, inside a `shard_map`."""

    def mark_array(array: jax.Array) -> jax.Array:
        missing_axes = set(axes) - jax.typeof(array).manual_axis_type.varying
        if not missing_axes:
            return array
        return jax.lax.pcast(array, tuple(sorted(missing_axes)), to="varying")

    return jax.tree.map(mark_array, tree)


def make_shard_map[Output](
    function: Callable[..., Output], mesh: AbstractMesh, in_specs: Sequence[P], out_spec: P
) -> Callable[..., Output]:
    """Returns a `jax.shard_map` of `function` in which every argument varies over the axes of `out_spec`.

    A kernel's custom gradient then needs no collective: JAX sums it over the devices that held replicas.
    """
    output_axes = jax.tree.leaves(tuple(out_spec))

    def run_on_shard(*arguments: object) -> Output:
        return function(*mark_varying(arguments, output_axes))

    return jax.shard_map(run_on_shard, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_spec, check_vma=True)


def shard_map_over_batch[Output](
    kernel: Callable[..., Output], *arrays: ArrayLike, replicated: Sequence[ArrayLike] = ()
) -> Output:
    """Returns `kernel(*arrays, *replicated)`, with the first axis of `arrays` sharded over the active mesh.

    XLA cannot partition a custom kernel. `kernel` must compute each row independently of the others.
    """
    mesh = get_active_mesh(arrays, replicated)
    if mesh is None:
        return kernel(*arrays, *replicated)
    batch_spec = REPLICATED if np.shape(arrays[0])[0] % mesh.size else BATCH_SHARDED
    in_specs = [batch_spec if np.ndim(array) else REPLICATED for array in arrays]
    in_specs += [REPLICATED] * len(replicated)
    return make_shard_map(kernel, mesh, in_specs, batch_spec)(*arrays, *replicated)
