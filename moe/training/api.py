"""`moe.train`, which trains one model from Python."""

import functools
import os
import sys
from collections.abc import Collection, Mapping

from moe.config.applicability import check_settings_apply
from moe.config.code_identity import discard_stale_caches
from moe.config.overrides import get_specified_settings, resolve_user_settings, to_config
from moe.config.schema import Config
from moe.config.serialization import serialize_config
from moe.config.user_files import translate_plugin_errors
from moe.data.dataset import Dataset
from moe.data.pairs import PairDataset, open_pairs
from moe.data.sources import Paths
from moe.distributed import multihost
from moe.model.transformer import Transformer
from moe.report.progress import StatusLine
from moe.storage.paths import expand_user_path
from moe.training.export_notice import find_unexportable_settings, format_export_notice
from moe.training.fine_tuning import Source, fingerprint_sources, restore_source_context
from moe.training.manifest import collect_plugins, describe_data, fingerprint_plugins
from moe.training.manifest_format_1 import build_format_1_entries
from moe.training.preparation import build_run_context, fit_config_to_dataset, resolve_data_argument
from moe.training.trainer import Trainer
from moe.training.workdir import Format1Migration, create_resolver, has_manifest, lock_workdir


def _print_health_warning(message: str) -> None:
    if multihost.is_primary_process():
        print(f"routing health: {message}", file=sys.stderr)


def _print_export_notice(config: Config, source: Source | None) -> None:
    settings = find_unexportable_settings([config], source)
    if settings and multihost.is_primary_process():
        print(format_export_notice("This model", settings), file=sys.stderr)


def _build_manifest(
    config: Config, dataset: Dataset, source: Source | None, pairs: PairDataset | None
) -> dict[str, object]:
    """Returns the workdir manifest, which identifies `config`, its plugin code, `source`, `dataset` and `pairs`."""
    return {
        "config": serialize_config(config),
        **fingerprint_sources({config.train.start_from: source}),
        **fingerprint_plugins(collect_plugins([config])),
        **describe_data([dataset], [pairs]),
    }


@translate_plugin_errors()
def train(
    config: Config | None = None,
    data: Paths | None = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    custom: Collection[type] = (),
) -> Transformer:
    """Trains a model from scratch, or fine-tunes the model in `train.start_from`.

    Args:
        config: The settings. The default is `Config()`.
        data: Files, directories or globs, each of which is one domain: one `[NAME=]PATH`, a list of them, or a dict
            from NAME to PATH. None selects the built-in task.
        workdir: A directory for checkpoints and TensorBoard events. An interrupted run resumes from it, and
            `moe.load(workdir)` opens the result. With None, no checkpoint is saved.
        overrides: Settings by key, such as `{"k": 1}`. They apply last, so they also override the settings of the
            model in `train.start_from`.
        custom: The user-defined router and balancer classes of the model in `train.start_from`, if it has any.

    Returns:
        The trained model.

    Raises:
        InputError: If a setting or a file is invalid, if a setting has no effect, if training cannot fit in memory, or
            if `workdir` contains a different run or is in use.
        Diverged: If the loss or the gradient is not finite.
    """
    with multihost.synchronize_errors():
        resolver = create_resolver(None if workdir is None else expand_user_path(workdir), custom)
        data = resolve_data_argument(data)
        overrides = resolve_user_settings("overrides", overrides)
        config = to_config(Config() if config is None else config)
        user_settings = get_specified_settings(config) | overrides
        config = resolver.complete_config(config, overrides)
        source = resolver.find_source(config)
        with StatusLine(quiet=not multihost.is_primary_process()):
            dataset = resolver.open_dataset(config, data)
        config = fit_config_to_dataset(config, dataset)
        pairs = open_pairs(config, dataset)
        is_resumed = workdir is not None and has_manifest(expand_user_path(workdir))
        if not is_resumed:  # a stored run may have been started with unused settings
            check_settings_apply(user_settings, build_run_context(config, dataset, data, source))
    discard_stale_caches([type(plugin) for plugin in collect_plugins([config])])
    trainer = Trainer(config, dataset, source, pairs)
    _print_export_notice(config, source)
    run_training = functools.partial(
        trainer.run_training, config.train.seed, config.train.learning_rate, on_health_warning=_print_health_warning
    )
    if workdir is None:
        model, _ = run_training()
    else:
        directory = expand_user_path(workdir)
        sources = {config.train.start_from: source}
        migration = Format1Migration(functools.partial(build_format_1_entries, [config], sources, [dataset, pairs]))
        with (
            lock_workdir(directory, _build_manifest(config, dataset, source, pairs), migration),
            translate_plugin_errors(),
        ):
            model, _ = run_training(directory, directory / "tensorboard")
    return model.with_config(restore_source_context(config, source).model)
