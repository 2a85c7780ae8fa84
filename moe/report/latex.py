"""Renders the tables of a document as LaTeX that needs only the booktabs package."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from moe.report.tables import Document, Table, replace_unprintable_characters

_PREAMBLE = r"""% Requires \usepackage{booktabs}.
% \moeunicode{character}{code point} prints the character under XeLaTeX and LuaLaTeX, and its code point under pdfLaTeX.
\providecommand{\moeunicode}[2]{\ifdefined\Umathcode#1\else{[U+#2]}\fi\allowbreak}"""

_TABLE_WIDTH = 92  # in characters: at \footnotesize, about the width of a one-column paper
_COLUMN_PADDING = 2
_MIN_COLUMN_WIDTH = 18  # fits a mean with its standard deviation, or an interval
_MIN_HEADER_WIDTH = 8
_EM_PER_CHARACTER = 0.48

_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
_MATH_COMMANDS = {
    **{
        chr(ord("\N{GREEK SMALL LETTER ALPHA}") + index): name
        for index, name in enumerate(_GREEK_NAMES.split())
        if name != "omicron"
    },
    **{"Γ": "Gamma", "Δ": "Delta", "Θ": "Theta", "Λ": "Lambda", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi", "Ω": "Omega"},
    **{"×": "times", "±": "pm", "÷": "div", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx"},
    **{"→": "rightarrow", "←": "leftarrow", "∞": "infty", "√": "surd", "\N{MICRO SIGN}": "mu"},
}
_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # `\\` and `\midrule` read these as arguments
    **{character: f"$\\{name}$" for character, name in _MATH_COMMANDS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",  # the default font encoding has a straight quote only in this family
    "`": r"\texttt{\char18}",
    "“": r"\textquotedblleft{}",
    "”": r"\textquotedblright{}",
    "\N{LEFT SINGLE QUOTATION MARK}": r"\textquoteleft{}",
    "\N{RIGHT SINGLE QUOTATION MARK}": r"\textquoteright{}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "…": r"\dots{}",
    "\N{MINUS SIGN}": "$-$",
    "°": r"$^\circ$",
    "²": "$^2$",
    "³": "$^3$",
    **{"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}"},
    **{"ł": r"\l{}", "Ł": r"\L{}"},
}
# The accent command for each combining character.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)

_MINUS_PATTERN = re.compile(r"(?<![^ (])-(?=\d)")
_LIGATURE_PATTERN = re.compile(r"([-',])(?=\1)")
_NUMBER_PATTERN = re.compile(r"[-+]?\d.*|–|")


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isascii():
        return character
    decomposition = unicodedata.normalize("NFD", character)
    letter = decomposition[0]
    accent = _ACCENTS.get(decomposition[1:])
    if accent and letter.isascii() and letter.isalpha():
        return f"\\{accent}{{{letter}}}"
    return f"\\moeunicode{{{character}}}{{{ord(character):04X}}}"


def escape_latex(text: str) -> str:
    """Returns LaTeX source that typesets `text` literally."""
    text = unicodedata.normalize("NFC", replace_unprintable_characters(text))
    text = _MINUS_PATTERN.sub("\N{MINUS SIGN}", text)
    return _LIGATURE_PATTERN.sub(r"\1{}", "".join(map(_escape_character, text)))


def _estimate_width(text: str) -> int:
    """Returns the width of `text` in characters, where a code point such as [U+4E13] counts in full."""
    return len(text) + len("[U+4E13]") * escape_latex(text).count(r"\moeunicode{")


def _fit_column_widths(table: Table) -> list[int]:
    """Returns each column's width in characters. The widest columns shrink until the table fits `_TABLE_WIDTH`."""
    widths = []
    for header, *cells in zip(table.header, *table.rows, strict=True):
        header_width = max([min(len(header), _MIN_HEADER_WIDTH), *map(len, header.split())])
        widths.append(min(_TABLE_WIDTH, max([header_width, *map(_estimate_width, cells)])))
    while sum(widths) + _COLUMN_PADDING * len(widths) > _TABLE_WIDTH and max(widths) > _MIN_COLUMN_WIDTH:
        widths[widths.index(max(widths))] -= 1
    return widths


def _format_cell(text: str, width: int, alignment: str, position: str) -> str:
    """Returns the source of a cell. If `text` exceeds `width`, it wraps in a box at `position`, "t" or "b"."""
    if _estimate_width(text) <= width:
        return escape_latex(text)
    words = []
    for word in replace_unprintable_characters(text).split():
        parts = [word] if len(word) <= width else textwrap.wrap(word, width // 2)
        words.append(r"\allowbreak{}".join(map(escape_latex, parts)))
    source = " ".join(words)
    if alignment == "r":
        source = r"\raggedleft\strut " + source.replace(" to ", "~to~")  # an interval stays on one line
    else:
        source = r"\raggedright\strut " + source
    return rf"\parbox[{position}]{{{width * _EM_PER_CHARACTER:.1f}em}}{{{source}\strut}}"


def _format_row(cells: Sequence[str], widths: Sequence[int], alignments: str, position: str) -> str:
    columns = zip(cells, widths, alignments, strict=True)
    return " & ".join(_format_cell(*column, position) for column in columns) + r" \\"


def _format_table(table: Table) -> str:
    widths = _fit_column_widths(table)
    alignments = "l"
    for index in range(1, len(table.header)):
        is_numeric = all(_NUMBER_PATTERN.fullmatch(row[index]) for row in table.rows)
        alignments += "r" if is_numeric else "l"
    caption = f"{table.title}. {table.note}".strip()
    lines = [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        r"\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        _format_row(table.header, widths, alignments, "b"),
        r"\midrule",
        *(_format_row(row, widths, alignments, "t") for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines)


def to_latex(document: Document) -> str:
    r"""Returns a float for each table of `document`, as a file for `\input`."""
    return "\n\n".join([_PREAMBLE, *map(_format_table, document.tables)]) + "\n"
