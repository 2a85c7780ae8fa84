"""Binds expanded arms to their datasets and directory names, and splits them into training phases."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moe.config.schema import Config, DataConfig
from moe.data.dataset import Dataset
from moe.data.pairs import PairDataset, open_pairs
from moe.data.sources import Paths
from moe.errors import IncompatibleConfigError
from moe.storage.hashing import hash_json
from moe.sweeps.expansion import LEARNING_RATE_KEY, ExpandedArm
from moe.sweeps.experiment import Arm, MetricFunction, ModelStage, Train
from moe.training.fine_tuning import PretrainedResolver, Source
from moe.training.preparation import fit_config_to_dataset

_MAX_SLUG_LENGTH = 60


@dataclass(frozen=True, eq=False)
class TrainingPhase:
    """An arm's initial training, or one of its `Train` stages."""

    config: Config
    pairs: PairDataset | None
    following_stages: Sequence[ModelStage]  # applied between this phase and the next phase or the evaluation
    overrides_learning_rate: bool  # whether this or an earlier `Train` stage replaces the arm's learning rate


@dataclass(frozen=True, eq=False)
class PlannedArm:
    """A validated arm, with its open dataset and its configs resolved against that dataset."""

    name: str
    directory_name: str
    phases: Sequence[TrainingPhase]
    dataset: Dataset
    stages: Sequence[Train | ModelStage]  # `Arm.then`
    reference: str
    trained_by: str | None  # the name of the first arm with the same first phase; None if the arm has no model
    metric_function: MetricFunction | None  # `Arm.measure`
    source: Source | None  # the pretrained model in `train.start_from`
    expanded: ExpandedArm  # the settings from which the phases were built

    @property
    def config(self) -> Config:
        """The config of the first training phase."""
        return self.phases[0].config

    @property
    def owns_first_phase(self) -> bool:
        """Whether the arm trains its first phase. False if it reuses an earlier arm's phase or has no model."""
        return self.trained_by == self.name

    @property
    def owns_any_phase(self) -> bool:
        """Whether the arm has a training phase that no earlier arm runs."""
        return self.owns_first_phase or len(self.phases) > 1

    def get_phase_owner(self, phase_index: int) -> str:
        """Returns the name of the arm whose checkpoints and learning-rate trials phase `phase_index` uses."""
        assert self.trained_by is not None
        return self.trained_by if phase_index == 0 else self.name

    def get_run_subdirectory(self, seed: int) -> str:
        """Returns the path of the run with `seed`, relative to the `checkpoints` and `tensorboard` directories."""
        return f"{self.directory_name}/seed-{seed}"


class DatasetCache:
    """A cache of datasets and paraphrase-pair files, which opens each once for all arms."""

    def __init__(self, resolver: PretrainedResolver, data: Paths, eval_data: Paths) -> None:
        self._resolver = resolver
        self._data = data
        self._eval_data = eval_data
        self._datasets: dict[tuple[DataConfig, str], Dataset] = {}
        self._pairs: dict[tuple[int, str, int], PairDataset | None] = {}

    @property
    def tokenizer_count(self) -> int:
        """The number of distinct tokenizers among the open datasets."""
        return len({dataset.tokenizer for dataset in self._datasets.values()})

    def get_dataset(self, config: Config) -> Dataset:
        key = (config.data, config.train.start_from)
        if key not in self._datasets:
            self._datasets[key] = self._resolver.open_dataset(config, self._data, self._eval_data)
        return self._datasets[key]

    def get_pairs(self, config: Config, dataset: Dataset) -> PairDataset | None:
        key = (id(dataset), config.recipe.pairs, config.recipe.pairs_per_step)
        if key not in self._pairs:
            self._pairs[key] = open_pairs(config, dataset)
        return self._pairs[key]


def to_slug(text: str) -> str:
    """Returns `text` as a directory name of at most `_MAX_SLUG_LENGTH` characters."""
    return re.sub(r"[^\w=.+]+", "-", text).strip("-.")[:_MAX_SLUG_LENGTH]


def get_directory_names(arm_names: Sequence[str], stored_names: Mapping[str, str] | None = None) -> dict[str, str]:
    """Maps each of `arm_names` to a directory name that is unique even on a case-insensitive file system.

    `stored_names` has the directory names that a workdir already uses, by arm name. They do not change.
    """
    directory_names = dict(stored_names or {})
    new_slugs = {name: to_slug(name) for name in arm_names if name not in directory_names}
    slug_counts = Counter(slug.casefold() for slug in (*directory_names.values(), *new_slugs.values()))
    for name, slug in new_slugs.items():
        is_unique = slug and slug_counts[slug.casefold()] == 1
        directory_names[name] = slug if is_unique else slug + hash_json(name)[:6]
    return directory_names


def _group_stages_by_phase(arm: Arm) -> list[list[ModelStage]]:
    """Returns the model stages that follow each training phase of `arm`."""
    groups: list[list[ModelStage]] = [[]]
    for stage in arm.then:
        if isinstance(stage, Train):
            groups.append([])
        else:
            groups[-1].append(stage)
    return groups


def _build_phases(expanded: ExpandedArm, dataset: Dataset, cache: DatasetCache) -> list[TrainingPhase]:
    stage_groups = _group_stages_by_phase(expanded.arm)
    phases = []
    for index, config in enumerate(expanded.configs):
        pairs = cache.get_pairs(config, dataset)
        fitted_config = fit_config_to_dataset(config, dataset, is_continuation=index > 0)
        train_stage_settings = expanded.arm.phase_settings[1 : index + 1]
        overrides_learning_rate = any(LEARNING_RATE_KEY in settings for settings in train_stage_settings)
        phases.append(TrainingPhase(fitted_config, pairs, stage_groups[index], overrides_learning_rate))
    return phases


def plan_arms(
    expanded_arms: Sequence[ExpandedArm], cache: DatasetCache, resolver: PretrainedResolver
) -> tuple[dict[str, PlannedArm], dict[str, str]]:
    """Validates `expanded_arms` against their datasets.

    Returns:
        The planned arms by name, and the reason by name for each optional arm that is incompatible with its dataset.
    """
    directory_names = get_directory_names([expanded.arm.name for expanded in expanded_arms])
    planned_arms = {}
    skipped_arms = {}
    # If the owner of a shared first phase is skipped, the next arm that shares the phase becomes its owner.
    phase_owners: dict[str, str] = {}
    for expanded in expanded_arms:
        arm = expanded.arm
        dataset = cache.get_dataset(expanded.configs[0])
        try:
            phases = _build_phases(expanded, dataset, cache)
        except IncompatibleConfigError as error:
            if not arm.optional:
                raise
            skipped_arms[arm.name] = error.reason
            continue
        trained_by = expanded.trained_by
        if trained_by:
            trained_by = phase_owners.setdefault(trained_by, arm.name)
        planned_arms[arm.name] = PlannedArm(
            name=arm.name,
            directory_name=directory_names[arm.name],
            phases=phases,
            dataset=dataset,
            stages=arm.then,
            reference=arm.reference,
            trained_by=trained_by,
            metric_function=arm.measure,
            source=resolver.find_source(expanded.configs[0]),
            expanded=expanded,
        )
    return planned_arms, skipped_arms
