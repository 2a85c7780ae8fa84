"""Samples each training step's data and shards it. A process reads only the rows that its local devices compute."""

import jax
import numpy as np
from jax.sharding import Mesh

from moe.config.overrides import apply_overrides
from moe.config.schema import Config
from moe.data.dataset import Batch, Dataset, sample_domains
from moe.data.pairs import PairDataset
from moe.distributed.batch_sharder import BatchSharder
from moe.distributed.mesh import get_array_mesh
from moe.model.transformer import Transformer
from moe.training.preparation import get_batch_shape, get_domain_weights
from moe.training.recipes import RecipeInputs


def _merge_leading_axes(batch: Batch) -> Batch:
    """Converts the `[groups, rows, time]` arrays of `batch` to `[groups × rows, time]`."""
    return batch.map_arrays(np.concatenate)


class DataLoader:
    """A stateless sampler of training batches. A step's data depends only on the seed and the step index."""

    def __init__(self, config: Config, dataset: Dataset, pairs: PairDataset | None, mesh: Mesh | None) -> None:
        self._config = config
        self._dataset = dataset
        self._pairs = pairs
        self._sharder = BatchSharder(mesh)
        self.batch_shape = get_batch_shape(config, dataset.get_sequence_length(config.model.context))
        self._domain_weights_M = get_domain_weights(config, dataset)

    def sample_step(self, seed: int, step: int) -> tuple[Batch, RecipeInputs]:
        """Returns the `[microbatches, rows, time]` batch and the recipe inputs of `step`, as NumPy arrays."""
        if self._config.train.repeat_after:
            step %= self._config.train.repeat_after
        microbatch_count, microbatch_rows, _ = self.batch_shape
        row_count = microbatch_count * microbatch_rows
        rng = np.random.default_rng([seed, step])
        domain_index_B = None
        if len(self._domain_weights_M) > 1:
            domain_index_B = sample_domains(rng, row_count, self._domain_weights_M)
        is_local_B = np.tile(self._sharder.get_local_row_mask(microbatch_rows), microbatch_count)
        context = self._config.model.context
        document_mask = self._config.train.document_mask
        batch = self._dataset.sample_batch(
            rng,
            row_count,
            context,
            lambda _: is_local_B,
            domain_index_B,
            document_mask=document_mask,
        )
        recipe_inputs = RecipeInputs(self._encode_domains(domain_index_B), self._sample_pairs(seed, step))
        return batch.map_arrays(lambda array: array.reshape(self.batch_shape)), recipe_inputs

    def load_steps(self, seed: int, first_step: int, step_count: int) -> tuple[Batch, RecipeInputs]:
        """Returns the batches and recipe inputs of `step_count` steps, stacked on a new first axis and sharded."""
        steps = [self.sample_step(seed, step) for step in range(first_step, first_step + step_count)]
        batches, recipe_inputs = self._sharder.shard_batch(jax.tree.map(lambda *arrays: np.stack(arrays), *steps))
        has_padding_rows = batches.inputs.shape[-2] > self.batch_shape.row_count
        if not has_padding_rows and batches.segment_ids is None:  # only packed rows end in padding
            batches = batches._replace(attention_mask=None)
        return batches, recipe_inputs

    def get_abstract_steps(self, step_count: int) -> tuple[Batch, RecipeInputs]:
        """Returns the shapes and shardings of `load_steps` for `step_count` steps. It loads only one step."""

        def to_abstract_array(array: jax.Array | np.ndarray) -> jax.ShapeDtypeStruct:
            sharding = array.sharding if isinstance(array, jax.Array) else None
            return jax.ShapeDtypeStruct((step_count, *array.shape[1:]), array.dtype, sharding=sharding)

        return jax.tree.map(to_abstract_array, self.load_steps(seed=0, first_step=0, step_count=1))

    def _encode_domains(self, domain_index_B: np.ndarray | None) -> np.ndarray | None:
        """Returns `domain_index_B` one-hot as `[microbatches, rows, domains]`, or None if no recipe reads it."""
        recipe = self._config.recipe
        if not (recipe.domain_kl or recipe.domain_tuning):
            return None
        domain_count = len(self._domain_weights_M)
        shape = (self.batch_shape.microbatch_count, self.batch_shape.row_count, domain_count)
        if domain_index_B is None:
            return np.ones(shape, bool)
        return np.eye(domain_count, dtype=bool)[domain_index_B].reshape(shape)

    def _sample_pairs(self, seed: int, step: int) -> Batch | None:
        """Returns the paraphrase pairs of `step`, from a separate RNG stream, or None if there is no pair dataset."""
        if self._pairs is None:
            return None
        rng = np.random.default_rng([seed, step, 1])
        pair_count = self._config.recipe.pairs_per_step
        pairs = self._pairs.sample_batch(rng, pair_count, self._config.model.context, "train", self._domain_weights_M)
        return _merge_leading_axes(pairs)


def get_training_batch(config: Config, dataset: Dataset, model: Transformer, step: int) -> Batch:
    """Returns the batch that training samples at `step`.

    Args:
        config: The training settings, including the seed. `repeat_after` is ignored, so a later step gives a batch
            that such a run never trained on.
        dataset: The training data.
        model: The model whose devices the batch is sharded over.
        step: The step index, counted from 0.

    Returns:
        A batch of `[rows, time]` arrays, in which the microbatches are concatenated.
    """
    loader = DataLoader(apply_overrides(config, {"repeat_after": None}), dataset, pairs=None, mesh=None)
    batch, _ = loader.sample_step(config.train.seed, step)
    return BatchSharder(get_array_mesh(model)).shard_batch(_merge_leading_axes(batch))
