"""Renders records as CSV for spreadsheets and data frames."""

import csv
import io
import json
import unicodedata
from collections.abc import Mapping, Sequence

_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel decodes the file in the system's code page
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def _to_cell(value: object) -> object:
    """Returns a number or None unchanged, and any other `value` as text that a spreadsheet does not evaluate."""
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{text}" if is_formula else text


def to_csv(columns: Sequence[str], records: Sequence[Mapping[str, object]]) -> str:
    """Returns a header of `columns` and a line for each of `records`. A missing value is an empty cell."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    writer.writerow(map(_to_cell, columns))
    writer.writerows([_to_cell(record.get(column)) for column in columns] for record in records)
    return _BYTE_ORDER_MARK + buffer.getvalue()
