"""The base of the config dataclasses, which records the fields that the caller specified.

A value alone cannot show whether the user chose it: `learning_rate=0.01` equals the default, and must still take
precedence over the default for fine-tuning.
"""

import dataclasses
import itertools
import typing
from dataclasses import InitVar, dataclass
from typing import Self

from moe.config.validation import ValidatedConfig, get_field_annotations

_RECORD_ARGUMENT = "_specified_fields"


@dataclass(frozen=True)
class _RecordArgument:
    """Declares the record as an `InitVar`: `dataclasses.replace` forwards it, and `asdict`, `==` and `hash` omit it."""

    _specified_fields: InitVar[frozenset[str]] = dataclasses.field(default=frozenset(), kw_only=True)

    def __post_init__(self, _specified_fields: frozenset[str]) -> None:
        """Ignores the record, which `ConfigSection.__new__` has stored."""


class ConfigSection(_RecordArgument, ValidatedConfig):
    """A validated, frozen dataclass that records which fields its constructor or `dataclasses.replace` received."""

    __slots__ = (_RECORD_ARGUMENT,)  # a slot, so that `vars` contains only the fields

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        section = super().__new__(cls)
        section_class: type = cls
        # `dataclasses.replace` passes the changes, and then the other fields in order, of which the record is first.
        names = set(itertools.takewhile(lambda name: name != _RECORD_ARGUMENT, kwargs))
        names.update(itertools.islice(get_field_annotations(section_class), len(args)))
        names.update(typing.cast(frozenset[str], kwargs.get(_RECORD_ARGUMENT, ())))
        object.__setattr__(section, _RECORD_ARGUMENT, frozenset(names))
        return section

    def __post_init__(self, _specified_fields: frozenset[str] = frozenset()) -> None:
        section_class: type = type(self)
        for name, annotation in get_field_annotations(section_class).items():
            if getattr(self, name) is None and typing.get_origin(annotation) is tuple:  # None and () both mean unset
                object.__setattr__(self, name, ())
        self._normalize_fields()
        ValidatedConfig.__post_init__(self)
        self._check_fields()

    def __setstate__(self, state: tuple[dict[str, object], dict[str, object]]) -> None:
        """Restores the fields and the slot for `copy` and `pickle`, whose default cannot assign to a frozen slot."""
        fields, slots = state
        for name, value in (fields | slots).items():
            object.__setattr__(self, name, value)

    def _normalize_fields(self) -> None:
        """Converts alternative forms of a value before validation."""

    def _check_fields(self) -> None:
        """Raises `InputError` if the individually valid fields are inconsistent."""


def get_specified_fields(section: ConfigSection) -> frozenset[str]:
    """Returns the names of the fields of `section` that were specified, even with their default value."""
    return getattr(section, _RECORD_ARGUMENT)


def build_section[Section: ConfigSection](
    section_class: type[Section], values: dict[str, object], specified_fields: frozenset[str]
) -> Section:
    """Returns a `section_class` with `values`, of which only `specified_fields` are recorded as specified."""
    return section_class(_specified_fields=specified_fields, **values)


def clear_specified_fields[Section: ConfigSection](section: Section) -> Section:
    """Returns a copy of `section` in which no field, at any depth, is recorded as specified."""
    values = {
        name: clear_specified_fields(value) if isinstance(value, ConfigSection) else value
        for name, value in vars(section).items()
    }
    return build_section(type(section), values, frozenset())
