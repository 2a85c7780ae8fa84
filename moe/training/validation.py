"""Computes validation losses during training."""

import functools
import math
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from moe.config.schema import Config
from moe.data.dataset import Dataset, Domain
from moe.evaluation.evaluator import evaluate_domains
from moe.evaluation.token_evaluator import get_batch_tokens
from moe.model.transformer import Transformer
from moe.training.run_logger import RunLogger

_REQUESTED_BATCHES_PER_DOMAIN = 2
_DEFAULT_FLOPS_FRACTION = 0.01
_FORWARD_PASSES_PER_TRAIN_STEP = 3  # the backward pass has twice the FLOPs of the forward pass


class Validator:
    """Logs the validation losses of one training stage, with the compiled program of the final evaluation.

    With `train.validate_every`, they go to the history and to TensorBoard. Otherwise, if `has_tensorboard`, they go to
    TensorBoard alone: one batch per domain, after the last step and at intervals that cost 1% of the training FLOPs.
    `has_tensorboard` must be equal on all hosts, because every host takes part in an evaluation.
    """

    def __init__(
        self, config: Config, dataset: Dataset, mesh: Mesh | None, logger: RunLogger, *, has_tensorboard: bool
    ) -> None:
        self._config = config
        self._dataset = dataset
        self._mesh = mesh
        self._logger = logger
        self._has_tensorboard = has_tensorboard

    @functools.cached_property
    def _domains(self) -> Sequence[Domain]:
        return self._dataset.get_split("validation")

    def validate_initial_model(self, model: Transformer) -> None:
        """Logs the losses of `model` at step 0, if `train.validate_every` is set."""
        if self._config.train.validate_every:
            self._logger.log_validation(self._compute_losses(model, _REQUESTED_BATCHES_PER_DOMAIN), 0)

    def validate_if_due(self, model: Transformer, step: int, step_count: int) -> None:
        """Logs the losses of `model` at `step`, if it is the last or an interval ended in the last `step_count`."""
        train = self._config.train
        interval = train.validate_every or self._get_default_interval(model)
        if step < train.steps and step % interval >= step_count:
            return
        if train.validate_every:
            self._logger.log_validation(self._compute_losses(model, _REQUESTED_BATCHES_PER_DOMAIN), step)
        elif self._has_tensorboard:
            self._logger.write_validation_scalars(self._compute_losses(model, 1), step)

    def _get_default_interval(self, model: Transformer) -> int:
        """Returns the smallest multiple of `log_every` in which one validation is within the FLOPs budget."""
        train = self._config.train
        device_count = 1 if self._mesh is None else self._mesh.size
        token_count = len(self._dataset.domain_fractions) * get_batch_tokens(model) * device_count
        cost_in_steps = token_count / (_FORWARD_PASSES_PER_TRAIN_STEP * train.batch_tokens)
        return train.log_every * math.ceil(cost_in_steps / _DEFAULT_FLOPS_FRACTION / train.log_every)

    def _compute_losses(self, model: Transformer, batch_count: int) -> dict[str, float]:
        """Returns the loss of `model` on the first `batch_count` validation batches of each domain, by domain name."""
        with jax.set_mesh(self._mesh):
            model = model.with_layer(dtype=self._config.model.moe.dtype)
            result = evaluate_domains(model, self._domains, batch_count)
        return {name: scores["loss"] for name, scores in result["domains"].items()}
