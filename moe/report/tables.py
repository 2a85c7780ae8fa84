"""Documents of plain-text paragraphs and tables, rendered for the terminal or as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*\[\]<>|&~$]|\b_|_\b")
_MARKDOWN_BLOCK_START_PATTERN = re.compile(r"^(?=[#+-])|^\d+(?=[.)](?: |$))")  # ends where the backslash belongs
_NON_TERMINAL_WIDTH = 200  # in columns


@dataclass(frozen=True)
class Table:
    """A table of plain-text cells, with an optional `note` below it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class Finding:
    """A `sentence` that answers a question, and its `outcome` in one word, such as "holds"."""

    outcome: str
    sentence: str


@dataclass(frozen=True)
class Document:
    """A plain-text report. Its order is `title`, `paragraphs`, `findings`, `setup`, `tables` and `definitions`."""

    title: str
    paragraphs: Sequence[str]
    tables: Sequence[Table]
    findings: Sequence[Finding] = ()
    setup: Sequence[str] = ()  # paragraphs on how the results were obtained
    definitions: Mapping[str, str] = field(default_factory=dict)  # by column header


def replace_unprintable_characters(text: str) -> str:
    """Replaces unprintable characters in `text` by spaces.

    Users' names may contain line breaks and terminal escapes.
    """
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", replace_unprintable_characters(text))


def _format_markdown_paragraph(text: str) -> str:
    """Returns `text` escaped, also where its start would open a heading, a list or a code block."""
    return _MARKDOWN_BLOCK_START_PATTERN.sub(r"\g<0>\\", _escape_markdown(text).strip())


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def to_markdown(document: Document) -> str:
    """Returns `document` as Markdown, with any Markdown syntax in its text escaped."""
    blocks = [f"# {_escape_markdown(document.title)}", *map(_format_markdown_paragraph, document.paragraphs)]
    if document.findings:
        items = [
            f"- **{_escape_markdown(item.outcome)}**: {_escape_markdown(item.sentence)}" for item in document.findings
        ]
        blocks.append("\n".join(items))
    blocks += map(_format_markdown_paragraph, document.setup)
    for table in document.tables:
        separator_row = ["---"] * len(table.header)
        blocks.append(f"## {_escape_markdown(table.title)}")
        blocks.append("\n".join(map(_format_markdown_row, (table.header, separator_row, *table.rows))))
        if table.note:
            blocks.append(_format_markdown_paragraph(table.note))
    if document.definitions:
        items = [
            f"- **{_escape_markdown(term)}**: {_escape_markdown(text)}" for term, text in document.definitions.items()
        ]
        blocks += ["## Definitions", "\n".join(items)]
    return "\n\n".join(blocks) + "\n"


def _to_rich_text(text: str, style: str = "") -> Text:
    """Returns `text` in `style`, without unprintable characters and without parsing markup."""
    return Text(replace_unprintable_characters(text), style)


def _to_rich_table(table: Table) -> RichTable:
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column_name in table.header:
        rich_table.add_column(_to_rich_text(column_name), overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(_to_rich_text, row))
    return rich_table


def _print_table(console: Console, table: Table) -> None:
    console.print()
    console.print(_to_rich_text(table.title, "bold"), _to_rich_table(table))
    if table.note:
        console.print(_to_rich_text(table.note, "dim"))


def _print_terms(console: Console, terms: Iterable[tuple[str, str]], style: str = "") -> None:
    """Prints each (term, text) of `terms` with the text indented beside the term."""
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(overflow="fold")
    grid.add_column(overflow="fold")
    for term, text in terms:
        grid.add_row(_to_rich_text(term, "bold"), _to_rich_text(text), style=style)
    console.print(grid)


def _print_introduction(console: Console, document: Document) -> None:
    console.print(_to_rich_text(document.title, "bold"))
    for paragraph in document.paragraphs:
        console.print(_to_rich_text(paragraph))
    _print_terms(console, [(finding.outcome, finding.sentence) for finding in document.findings])


def _print_setup(console: Console, document: Document) -> None:
    for paragraph in document.setup:
        console.print()
        console.print(_to_rich_text(paragraph))


def print_document(document: Document) -> None:
    """Prints `document` to standard output.

    A terminal shows the end of the output, so the sections of a document with findings are in reverse order.
    """
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _NON_TERMINAL_WIDTH
    if document.findings:
        _print_terms(console, document.definitions.items(), "dim")
        for table in reversed(document.tables):
            _print_table(console, table)
        _print_setup(console, document)
        console.print()
        _print_introduction(console, document)
    else:
        _print_introduction(console, document)
        _print_setup(console, document)
        for table in document.tables:
            _print_table(console, table)
        if document.definitions:
            console.print()
            _print_terms(console, document.definitions.items(), "dim")
