"""The results of the analyses. Each saves as JSON, and renders as tables or as an HTML page."""

import abc
import html
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, cast

from moe.analysis.attribution_tables import build_attribution_document
from moe.analysis.migration import migrate_attribution_record
from moe.analysis.records import AttributionRecord, DiagnosisRecord, ProfileRecord
from moe.analysis.tables import build_diagnosis_document, build_profile_document
from moe.errors import InputError
from moe.evaluation.scores import SCORE_DEFINITION
from moe.report.tables import Document, to_markdown
from moe.storage.atomic import create_directory_atomically
from moe.storage.paths import expand_user_path
from moe.storage.versioned_json import read_versioned_json

FORMAT_VERSION = 2


def _reject_non_finite(constant: str) -> NoReturn:
    raise InputError(f"the model's outputs must be finite; got {constant}, which indicates corrupt weights")


@dataclass(frozen=True, repr=False, eq=False)
class AnalysisResult[Record: Mapping[str, object]](abc.ABC):
    """The record of one analysis. `result[key]` returns an entry as plain JSON data, exactly as it is saved."""

    record: Record
    NAME: ClassVar[str]  # the record's `kind`, and the stem of its JSON file
    TEMPLATE: ClassVar[str] = "report.html"

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Returns a result that contains `record` with a format header, and with NumPy values converted to JSON data.

        Args:
            record: The entries that the analysis computed.

        Raises:
            InputError: If `record` contains NaN or infinity.
        """
        entries = {"format": FORMAT_VERSION, "kind": cls.NAME, "score_definition": SCORE_DEFINITION, **record}
        text = json.dumps(entries, ensure_ascii=False, default=lambda array: array.tolist())
        encoded = text.encode(errors="replace")  # a domain is named after its file, whose name may not be UTF-8
        return cls(json.loads(encoded, parse_constant=_reject_non_finite))

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Loads a result that `save` wrote.

        Args:
            path: The output directory, or the JSON file in it.
        """
        path = expand_user_path(path)
        if path.is_dir():
            path = path / f"{cls.NAME}.json"
        if not path.exists():
            raise InputError(f"{path} does not exist")
        record = read_versioned_json(path, FORMAT_VERSION)
        if record.get("kind") != cls.NAME:
            raise InputError(f"{path} has kind={record.get('kind')!r}; expected {cls.NAME!r}")
        return cls(cast(Record, record))

    def __getitem__(self, key: str) -> Any:
        return self.record[key]

    def _get_current_record(self) -> Record:
        """Returns the record in the current format. `record` itself stays as it was stored."""
        return self.record

    @abc.abstractmethod
    def to_document(self) -> Document:
        """Returns the result's summary and tables."""

    def to_html(self) -> str:
        """Returns the report as a self-contained HTML page with no external resources."""
        from moe.report.html import to_html

        return to_html(self.to_document(), (), self.TEMPLATE, record=self._get_current_record())

    def _write_files(self, directory: Path) -> None:
        text = json.dumps(self.record, ensure_ascii=False)
        (directory / f"{self.NAME}.json").write_text(text, encoding="utf-8")
        (directory / "report.html").write_text(self.to_html(), encoding="utf-8")

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes report.html and the JSON file.

        Args:
            folder: The output directory, which must be new or empty.
        """
        with create_directory_atomically(expand_user_path(folder)) as partial_directory:
            self._write_files(partial_directory)

    def __repr__(self) -> str:
        return to_markdown(self.to_document())

    def _repr_html_(self) -> str:
        """Returns the report in an iframe, which isolates its styles and scripts from the notebook's."""
        style = "width: 100%; height: 46rem; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


class Profile(AnalysisResult[ProfileRecord]):
    """The per-expert routing statistics that `moe.profile_routing` returns."""

    NAME = "profile"
    TEMPLATE = "profile.html"

    def to_document(self) -> Document:
        return build_profile_document(self.record)


class Attribution(AnalysisResult[AttributionRecord]):
    """The token attributions of a routing decision, which `moe.attribute` returns."""

    NAME = "attribution"
    TEMPLATE = "attribution.html"

    def _get_current_record(self) -> AttributionRecord:
        return migrate_attribution_record(self.record)

    def to_document(self) -> Document:
        return build_attribution_document(self._get_current_record())


class Diagnosis(AnalysisResult[DiagnosisRecord]):
    """The ablation test and the verdict for one expert, which `moe.diagnose` returns."""

    NAME = "diagnosis"
    TEMPLATE = "diagnosis.html"

    def to_document(self) -> Document:
        return build_diagnosis_document(self.record)
