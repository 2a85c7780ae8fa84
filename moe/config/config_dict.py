"""The `ConfigDict` of a size preset, which records the keys that an experiment file assigns."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


class RecordingConfigDict(ConfigDict):
    """A `ConfigDict` that records each existing key that is assigned, even to its current value."""

    assigned_names: frozenset[str] = frozenset()

    @classmethod
    def from_tree(cls, tree: Mapping[str, object]) -> "RecordingConfigDict":
        """Returns the nested dicts `tree` as nested instances, with no key recorded."""
        config = cls(type_safe=False)
        for name, value in tree.items():
            config[name] = cls.from_tree(value) if isinstance(value, dict) else value
        return config

    def _record_names(self, names: frozenset[str]) -> None:
        object.__setattr__(self, "assigned_names", self.assigned_names | names)

    def __setitem__(self, key: str, value: object) -> None:
        if key in self:
            self._record_names(frozenset([key]))
        if isinstance(value, dict):  # the base class would convert it to this class, with no key recorded
            value = ConfigDict(value, type_safe=False)
        super().__setitem__(key, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record_names(state.get("assigned_names", frozenset()))

    def copy_and_resolve_references(self, visit_map: dict[int, ConfigDict] | None = None) -> ConfigDict:
        copy = super().copy_and_resolve_references(visit_map)
        copy._record_names(self.assigned_names)
        return copy
