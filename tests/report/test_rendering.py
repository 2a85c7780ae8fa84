import csv
import io
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe.report.files import write_report_files
from moe.report.html import to_html
from moe.report.latex import escape_latex, to_latex
from moe.report.metrics import DOMAIN_METRICS, METRICS, select_distinct_metrics
from moe.report.plots import Curve, Estimate, Plot, draw_dot_plot, draw_line_plot
from moe.report.spreadsheet import to_csv
from moe.report.tables import Document, Finding, Table, print_document, to_markdown

NAME_WITH_MARKUP = "<script>a|b</script> [bold]$x^$\x1b[2J"
DOCUMENT = Document(
    "t",
    [NAME_WITH_MARKUP],
    [Table(NAME_WITH_MARKUP, ["arm", "x"], [[NAME_WITH_MARKUP, "1"]])],
    findings=[Finding("holds", NAME_WITH_MARKUP)],
    setup=[NAME_WITH_MARKUP],
    definitions={"x": NAME_WITH_MARKUP},
)


def parse_csv(text):
    """Returns the lines of `text` after its byte order mark, with unquoted cells as floats."""
    assert text.startswith("\ufeff")
    return list(csv.reader(io.StringIO(text[1:], newline=""), quoting=csv.QUOTE_NONNUMERIC))


def test_html_escapes_user_text():
    assert "<script>" not in to_html(DOCUMENT, [Plot("x", NAME_WITH_MARKUP, b"<svg/>", b"")])


def test_markdown_escapes_user_text():
    assert r"| \<script\>a\|b\</script\> \[bold\]\$x^\$ \[2J | 1 |" in to_markdown(DOCUMENT)


def test_terminal_output_ignores_markup_and_removes_escape_characters(capsys):
    print_document(DOCUMENT)
    output = capsys.readouterr().out
    assert "[bold]" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("text", "expected"), [("# a", r"\# a"), ("- a", r"\- a"), ("    1. a", r"1\. a"), ("1.5", "1.5")]
)
def test_markdown_paragraph_opens_no_other_block(text, expected):
    assert to_markdown(Document("t", [text], [])).splitlines()[-1] == expected


def test_terminal_ends_with_findings_and_markdown_starts_with_them(capsys):
    tables = [Table(title, ["x"], [["1"]]) for title in ("FIRST", "SECOND")]
    document = Document("t", ["QUESTION"], tables, [Finding("holds", "ANSWER")], ["SETUP"], {"x": "DEFINITION"})
    words = ["QUESTION", "ANSWER", "SETUP", "FIRST", "SECOND", "DEFINITION"]
    assert sorted(words, key=to_markdown(document).index) == words
    print_document(document)
    expected_order = ["DEFINITION", "SECOND", "FIRST", "SETUP", "QUESTION", "ANSWER"]
    assert sorted(words, key=capsys.readouterr().out.index) == expected_order


def test_plot_legend_renders_label_as_literal_text():
    curve = Curve("_<b>a|b</b> $x^$\x1b专家", 0, np.arange(2), np.ones((1, 2)))
    svg = ElementTree.fromstring(draw_line_plot("name", "caption", "x", "y", [curve]).svg)
    assert "_<b>a|b</b> $x^$ 专家" in "".join(svg.itertext())


def test_report_removes_its_stale_figures_and_keeps_other_files(tmp_path):
    plot = draw_dot_plot("loss", "caption", "x", [Estimate("a", 0, [1, 2], (0, 3))])
    write_report_files(tmp_path, DOCUMENT, [plot], "")
    figures = tmp_path / "figures"
    assert {path.name for path in figures.iterdir()} == {"loss.svg", "loss.pdf"}
    assert (figures / "loss.pdf").read_bytes().startswith(b"%PDF")
    shutil.copy(figures / "loss.pdf", figures / "loss-draft.pdf")
    (figures / "accuracy.svg").write_text("<svg/>")
    write_report_files(tmp_path, DOCUMENT, [], "")
    assert {path.name for path in figures.iterdir()} == {"loss-draft.pdf", "accuracy.svg"}


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", "\t=1", "\r\n=1", "\N{FULLWIDTH EQUALS SIGN}1"])
def test_csv_marks_formula_as_text_and_keeps_negative_number(text):
    assert parse_csv(to_csv([text, "x"], [{text: text, "x": -0.5}])) == [[f"'{text}", "x"], [f"'{text}", -0.5]]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text('a,;"\r\n 专='), st.floats(allow_nan=False))
def test_csv_round_trips_text_and_numbers(suffix, number):
    record = {"text": f"a{suffix}", "number": number, "list": [1, 2]}
    assert parse_csv(to_csv(list(record), [record]))[1] == [f"a{suffix}", number, "[1, 2]"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50% a_b & #1 $x$ {y}", r"50\% a\_b \& \#1 \$x\$ \{y\}"),
        (r"\input~^", r"\textbackslash{}input\textasciitilde{}\textasciicircum{}"),
        ("[a]*", "{[}a{]}{*}"),
        ("--flag top-2 -0.5", "-{}-flag top-2 $-$0.5"),
        ("2×4 “é”\n\n专", r"2$\times$4 \textquotedblleft{}\'{e}\textquotedblright{}  \moeunicode{专}{4E13}"),
    ],
)
def test_latex_escapes_user_text(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex on the PATH")
def test_latex_compiles_with_any_character(tmp_path):
    characters = "".join(map(chr, [*range(0x180), *range(0x391, 0x3CA), *range(0x2010, 0x2030), 0x4E13, 0x1F600]))
    names = ["[a]", "*b", *(characters[start : start + 30] for start in range(0, len(characters), 30))]
    table = Table("a_b\n\n%", ["[arm]", "x"], [[name, "-1.0 ± 0.1"] for name in names], "≤ ≥ ≠ ≈ → ← ∞ √")
    (tmp_path / "table.tex").write_text(to_latex(Document("t", [], [table])), encoding="utf-8")
    source = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("scores", "preferred_keys", "expected"),
    [
        ({"accuracy": 0.5, "exact_match": 0.5, "token_accuracy": 0.7}, [], ["accuracy", "token_accuracy"]),
        ({"accuracy": 0.7, "token_accuracy": 0.7}, [], ["accuracy"]),
        ({"accuracy": 0.5, "exact_match": 0.5}, ["exact_match"], ["exact_match"]),
        ({"accuracy": 0.6, "exact_match": 0.5}, [], ["accuracy", "exact_match"]),
    ],
)
def test_accuracy_has_one_name(scores, preferred_keys, expected):
    assert select_distinct_metrics(DOMAIN_METRICS, [scores], preferred_keys) == expected


def test_metric_formats_mean_and_sample_standard_deviation():
    assert METRICS["accuracy"].format_mean_and_std([0.5, 0.6, 0.7]) == "60.0 ± 10.0"
    assert METRICS["params"].format_mean_and_std([1000, 1000]) == "1,000"
