"""Writes a report's files: `table.md`, `report.html`, `table.tex`, `results.csv` and `figures/`."""

from collections.abc import Sequence
from pathlib import Path

from moe.report.html import to_html
from moe.report.latex import to_latex
from moe.report.plots import Plot, get_creator_tag
from moe.report.tables import Document, to_markdown
from moe.storage.atomic import write_bytes_atomically, write_text_atomically
from moe.storage.io_errors import translate_write_errors

REPORT_FILE_NAMES = ("table.md", "report.html", "table.tex", "results.csv", "figures")


def _is_generated_figure(path: Path) -> bool:
    """Returns whether a report wrote `path`. The tag has the file name, so a user's renamed copy does not match."""
    if path.suffix not in (".svg", ".pdf") or not path.name.isascii() or not path.is_file():
        return False
    return get_creator_tag(path.name).encode() in path.read_bytes()


def _write_figures(directory: Path, plots: Sequence[Plot]) -> None:
    """Writes `plots` to `directory`, and removes the other figures of earlier reports."""
    contents = {}
    for plot in plots:
        contents[directory / f"{plot.name}.svg"] = plot.svg
        contents[directory / f"{plot.name}.pdf"] = plot.pdf
    with translate_write_errors(directory):
        directory.mkdir(exist_ok=True)
        for path in list(directory.iterdir()):
            if path not in contents and _is_generated_figure(path):
                path.unlink()
    for path, content in contents.items():
        write_bytes_atomically(path, content)


def write_report_files(directory: Path, document: Document, plots: Sequence[Plot], results_csv: str) -> None:
    """Writes `document`, `plots` and `results_csv` to the existing `directory`, replacing an earlier report."""
    write_text_atomically(directory / "table.md", to_markdown(document))
    write_text_atomically(directory / "report.html", to_html(document, plots))
    write_text_atomically(directory / "table.tex", to_latex(document))
    write_text_atomically(directory / "results.csv", results_csv)
    _write_figures(directory / "figures", plots)
