"""Renders a report as one self-contained HTML file that needs no network access."""

import base64
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jinja2

from moe.report.tables import Document

if TYPE_CHECKING:
    from moe.report.plots import Plot


def _load_plotly_script() -> str:
    """Returns the source of plotly.js. Only templates with interactive plots call this, so the import is lazy."""
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()


def to_html(document: Document, plots: Iterable["Plot"], template: str = "report.html", **variables: object) -> str:
    """Returns `document` as an HTML page, with all text escaped.

    Args:
        document: The title, paragraphs and tables.
        plots: The first is shown beside the findings. Each is embedded as an `<img>`, which cannot execute scripts.
        template: The name of a file in `moe/report/templates`.
        **variables: Additional variables for `template`.
    """
    environment = jinja2.Environment(loader=jinja2.PackageLoader("moe.report"), autoescape=True, trim_blocks=True)
    environment.globals["plotly"] = _load_plotly_script
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(template).render(document=document, plots=list(plots), **variables)
