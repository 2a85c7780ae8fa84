"""Compares the experts' activation rates with those of an earlier routing profile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from moe.analysis.calibration import CalibrationSet
from moe.analysis.records import LayerProfile, RateChange
from moe.analysis.results import Profile
from moe.config.schema import ModelConfig
from moe.errors import InputError

# A rate change is reported if it reaches `_MIN_RATE_RATIO` and exceeds `_MIN_STANDARD_ERRORS` standard errors.
_MIN_RATE_RATIO = 2
_MIN_STANDARD_ERRORS = 4

type ProfileSource = Profile | str | os.PathLike[str]


def get_design_effects(layers: Sequence[LayerProfile]) -> np.ndarray:
    """Returns the `[MoE layers, experts]` design effects in `layers`. They are 1 for a profile of format 1."""
    return np.array([[expert.get("design_effect", 1) for expert in layer["experts"]] for layer in layers], float)


@dataclass(frozen=True)
class BaselineProfile:
    """The per-domain token counts of an earlier profile."""

    layers: tuple[int, ...]
    domain_names: list[str]
    token_count_M: np.ndarray
    load_LEM: np.ndarray
    design_effect_LE: np.ndarray
    sample_digest: str | None
    score_definition: int  # another definition turns the same file into other tokens

    @classmethod
    def from_source(cls, source: ProfileSource, config: ModelConfig) -> Self:
        """Loads `source`, a profile or its path, and validates its MoE layers and expert count against `config`."""
        record = (source if isinstance(source, Profile) else Profile.from_path(source)).record
        try:
            layers = tuple(layer["layer"] for layer in record["layers"])
            domains = record["domains"]
            counts = [[expert["domain_counts"] for expert in layer["experts"]] for layer in record["layers"]]
            load_LEM = np.array(counts, int).reshape(len(layers), -1, len(domains))
            design_effect_LE = get_design_effects(record["layers"])
            domain_names = [domain["name"] for domain in domains]
            token_count_M = np.array([domain["tokens"] for domain in domains], int)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"the earlier profile is corrupt: {type(error).__name__}: {error}") from None
        expert_count = load_LEM.shape[1]
        if layers != config.moe_layers or expert_count != config.moe.num_experts:
            raise InputError(
                f"the earlier profile has {len(layers)} MoE layers of {expert_count} experts, and this model "
                f"has {len(config.moe_layers)} of {config.moe.num_experts}; their experts cannot be matched"
            )
        return cls(
            layers,
            domain_names,
            token_count_M,
            load_LEM,
            design_effect_LE,
            record.get("sample_digest"),
            record.get("score_definition", 1),
        )

    def has_domains_of(self, calibration_set: CalibrationSet) -> bool:
        """Returns whether this profile has a domain of the same name for each domain of `calibration_set`."""
        return set(calibration_set.domain_names) <= set(self.domain_names)

    def compute_activation_rates(self, calibration_set: CalibrationSet) -> tuple[np.ndarray, float]:
        """Returns the `[MoE layers, experts]` activation rates, and their effective sample size in tokens.

        The domains are weighted as in `calibration_set` if this profile has them all, and otherwise as in the profile.
        """
        weight_M = self.token_count_M
        if self.has_domains_of(calibration_set):
            token_counts = dict(zip(calibration_set.domain_names, calibration_set.domain_token_counts, strict=True))
            weight_M = np.array([token_counts.get(name, 0) for name in self.domain_names])
        weight_M = weight_M / weight_M.sum()
        rate_LE = self.load_LEM / self.token_count_M @ weight_M
        return rate_LE, 1 / np.sum(weight_M**2 / self.token_count_M)

    def find_rate_changes(
        self,
        calibration_set: CalibrationSet,
        load_LE: np.ndarray,
        design_effect_LE: np.ndarray | float = 1.0,
        sample_digest: str = "",
    ) -> list[RateChange]:
        """Returns the experts whose activation rate halved or doubled significantly, largest decrease first.

        Significance is by a two-proportion z-test. Unless both samples have the same tokens, its variance is multiplied
        by the larger of their design effects, because an expert's tokens may all come from a few documents.

        Args:
            calibration_set: The current sample.
            load_LE: The current token counts.
            design_effect_LE: The current design effects, if they are known.
            sample_digest: The digest of the current sample, if it is known.
        """
        before_LE, baseline_count = self.compute_activation_rates(calibration_set)
        current_count = calibration_set.token_count
        after_LE = load_LE / current_count
        pooled_LE = (before_LE * baseline_count + load_LE) / (baseline_count + current_count)
        standard_error_LE = np.sqrt(np.abs(pooled_LE * (1 - pooled_LE)) * (1 / baseline_count + 1 / current_count))
        if sample_digest != self.sample_digest:
            standard_error_LE *= np.sqrt(np.maximum(self.design_effect_LE, design_effect_LE))
        is_large_LE = np.maximum(before_LE, after_LE) >= _MIN_RATE_RATIO * np.minimum(before_LE, after_LE)
        is_significant_LE = np.abs(after_LE - before_LE) > _MIN_STANDARD_ERRORS * standard_error_LE
        changes = [
            RateChange(
                layer=self.layers[moe_layer_index],
                expert=expert,
                before=before_LE[moe_layer_index, expert],
                after=after_LE[moe_layer_index, expert],
            )
            for moe_layer_index, expert in np.argwhere(is_large_LE & is_significant_LE).tolist()
        ]
        return sorted(changes, key=lambda change: change["after"] - change["before"])
