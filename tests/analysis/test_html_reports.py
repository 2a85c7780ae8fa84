"""Tests of the HTML reports in the Chromium browser on the PATH."""

import contextlib
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import moe
from tests.helpers import make_random_model, write_jsonl
from tests.report.cases import create_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TEXTS = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>&lt;",
    "专家 👩\u200d🔬 e\u0301",
    "שלום مرحبا\n  end",
]
MARKUP_NAME = "<b>&amp;<img src=x>"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")]


@pytest.fixture(scope="module")
def model():
    return make_random_model(num_layers=3, dense_layers=(1,), context=64)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    texts_by_domain = {MARKUP_NAME: TEXTS[:2], "中文": TEXTS[2:]}
    return [
        write_jsonl(directory / f"{name}.jsonl", [{"text": text} for text in texts])
        for name, texts in texts_by_domain.items()
    ]


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS) as chromium,
    ):
        yield chromium


@contextlib.contextmanager
def open_report(browser, directory, html, **page_options):
    """Opens `html` offline, and fails on any error, warning, dialog or network request."""
    path = directory / "report.html"
    path.write_text(html, encoding="utf-8")
    problems = []

    def record_console_message(message):
        if message.type in ("error", "warning"):
            problems.append(message)

    def record_request(request):
        if not request.url.startswith(("data:", "blob:", path.as_uri())):
            problems.append(request)

    def record_dialog(dialog):
        problems.append(dialog)
        dialog.dismiss()

    with browser.new_page(offline=True, **page_options) as page:
        page.on("console", record_console_message)
        page.on("request", record_request)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", record_dialog)
        page.goto(path.as_uri())
        yield page
    assert not problems


def click_plot_area(page, plot_id, x_fraction, y_fraction):
    plot_area = page.locator(f"#{plot_id} .nsewdrag")
    plot_area.scroll_into_view_if_needed()
    box = plot_area.bounding_box()
    page.mouse.click(box["x"] + box["width"] * x_fraction, box["y"] + box["height"] * y_fraction)


def click_heatmap_cell(page, row, column):
    click_plot_area(page, "heatmap", (column + 0.5) / 4, (row + 0.5) / 2)


def get_color_range(page, plot_id):
    """Returns the color range that Plotly resolved, which may differ from the one that the page requested."""
    return page.locator(f"#{plot_id}").evaluate("({ _fullData: [trace] }) => [trace.zmin, trace.zmax]")


def test_profile_report_escapes_text_and_selects_expert_on_click(browser, tmp_path, model, files):
    profile = moe.profile_routing(model, files, name=MARKUP_NAME)
    with open_report(browser, tmp_path, profile.to_html()) as page:
        page.wait_for_selector("body[data-ready]")
        assert sorted(page.locator("#samples p").all_text_contents()) == sorted(TEXTS)
        assert {"专", "👩\u200d🔬", "e\u0301"} <= set(page.locator("#samples span").all_text_contents())
        assert page.locator("#samples h3").all_text_contents() == [MARKUP_NAME, "中文"]
        assert MARKUP_NAME in page.title()
        assert page.locator("img, b").count() == 0

        for row, column in ((1, 2), (0, 3)):
            click_heatmap_cell(page, row, column)
            expert = profile["layers"][row]["experts"][column]
            expect(page.locator("#expert-title")).to_contain_text(f"Layer {2 * row}, expert {column}:")
            expect(page.locator("#expert-summary")).to_contain_text(f"{expert['count']} tokens")
            expected_examples = ["".join(token["example"]) for token in expert["tokens"]]
            assert page.locator(".example").all_text_contents() == expected_examples
            assert page.locator(".token-name").all_text_contents() == [token["name"] for token in expert["tokens"]]

        token_span = page.locator("#samples span:not([data-expert='3'])").first
        expert_id = token_span.get_attribute("data-expert")
        token_span.click()
        expect(page.locator("#expert-title")).to_contain_text(f"Layer 0, expert {expert_id}:")

        page.select_option("#metric", label=f"load in {MARKUP_NAME}")
        domain_token_count = profile["domains"][0]["tokens"]
        rates = [expert["domain_counts"][0] / domain_token_count for expert in profile["layers"][0]["experts"]]
        heatmap_row = page.evaluate("document.getElementById('heatmap').data[0].z[0]")
        assert heatmap_row == pytest.approx([2 * rate for rate in rates])


def test_profile_report_selects_clicked_cell_while_hover_is_throttled(browser, tmp_path, model, files):
    """Plotly updates its hover state at most every 50 ms. The paused clock puts all clicks in one such interval."""
    with open_report(browser, tmp_path, moe.profile_routing(model, files).to_html()) as page:
        page.wait_for_selector("body[data-ready]")
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        for row, column in ((1, 2), (0, 3), (1, 0)):
            click_heatmap_cell(page, row, column)
            assert page.locator("#expert-title").text_content().startswith(f"Layer {2 * row}, expert {column}:")

        expert_ids = page.locator("#load-chart .xtick").all_text_contents()
        for column in (3, 1):
            click_plot_area(page, "load-chart", (column + 0.5) / 4, 0.95)
            assert f"expert {expert_ids[column]}:" in page.locator("#expert-title").text_content()


def test_profile_report_color_scales_start_at_zero(browser, tmp_path, model, files):
    profile = moe.profile_routing(model, files)
    for layer in profile["layers"]:
        for expert, load in zip(layer["experts"], (0.83, 0.95, 1.0, 1.22), strict=True):
            expert["load"] = load
    with open_report(browser, tmp_path, profile.to_html()) as page:
        page.wait_for_selector("body[data-ready]")
        assert get_color_range(page, "heatmap") == [0, 2]
        assert get_color_range(page, "coactivation")[0] == 0
        page.select_option("#metric", label="domain specialization")
        assert get_color_range(page, "heatmap") == [0, 1]


def test_profile_report_renders_in_notebook_iframe_in_dark_mode(browser, tmp_path, model, files):
    html = moe.profile_routing(model, files)._repr_html_()
    with open_report(browser, tmp_path, html, color_scheme="dark") as page:
        frame = page.frame_locator("iframe")
        frame.locator("body[data-ready]").wait_for()
        frame.locator("#expert").select_option("1")
        expect(frame.locator("#expert-title")).to_contain_text("expert 1:")
        expect(frame.locator("#heatmap .xtick text").first).to_have_css("fill", "rgb(255, 255, 255)")


@pytest.mark.parametrize("text", TEXTS)
def test_attribution_report_renders_text_verbatim(browser, tmp_path, model, text):
    attribution = moe.attribute(model, text, source=[MARKUP_NAME])
    with open_report(browser, tmp_path, attribution.to_html()) as page:
        assert [page.locator(f"#{name}").text_content() for name in ("margin", "lead", "input")] == [text] * 3
        assert {attribution["fingerprint"], attribution["command"]} <= set(page.locator("td").all_text_contents())
        assert page.locator("#tokens tr").count() == 1 + len(text.encode())
        assert page.locator("img, b, script").count() == 0
        if text.startswith("ש"):  # right-to-left text starts on the right
            spans = page.locator("#margin span")
            assert spans.nth(0).bounding_box()["x"] > spans.nth(1).bounding_box()["x"]


def test_diagnosis_report_renders_examples_verbatim(browser, tmp_path, model, files):
    diagnosis = moe.diagnose(model, files, 2, 0, name=MARKUP_NAME)
    examples = ["".join(example) for topic in diagnosis["topics"] for example in topic["examples"]]
    assert examples
    with open_report(browser, tmp_path, diagnosis.to_html()) as page:
        assert page.locator(".example").all_text_contents() == examples
        assert all(any(example in text for text in TEXTS) for example in examples)
        assert page.locator("img, b, script").count() == 0


def test_sweep_report_leads_with_answer_and_is_usable_on_a_dark_phone(browser, tmp_path):
    long_name = f"{MARKUP_NAME} {'a_long_setting=1,' * 5}"
    create_report(tmp_path / "run", extra_arms=[(long_name, 4)])
    html = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    options = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "color_scheme": "dark"}
    with open_report(browser, tmp_path, html, **options) as page:
        plot = page.get_by_alt_text("accuracy against training compute")
        for element in (page.get_by_text("Does a second expert help?"), plot, page.locator(".findings li").first):
            expect(element).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert np.median(Image.open(io.BytesIO(plot.screenshot())).convert("L")) < 40

        page.get_by_role("button", name="accuracy %").tap()
        expect(page.locator(":popover-open")).to_contain_text("exact match")
        page.keyboard.press("Escape")

        table = page.locator(".table").first
        assert table.evaluate("element => { element.scrollLeft = 1000; return element.scrollLeft }") > 0
        box = table.locator("td", has_text=long_name).bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] < 390 / 2
