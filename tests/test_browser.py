"""Every kind of report in real Chromium."""

import shutil

import pytest
from conftest import HOSTILE
from playwright.sync_api import sync_playwright

import unecho

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="Chromium is not on the PATH, so reports are not tested in a browser"
)
SHOWN_AS_TEXT = {
    "audit_run": HOSTILE,
    "study_run": HOSTILE,
    "induction_run": "class=",
    "explain_run": HOSTILE,
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def explain_run(model_folder, tmp_path):
    return unecho.explain(
        model_folder, f"</pre></script>{HOSTILE}", "It is", "L0H0", tmp_path / "page.html", quiet=True
    )


@pytest.fixture
def comparison_run(study_run, audit_run, tmp_path):
    return unecho.report(study_run.folder, audit_run.folder, out=tmp_path)


@pytest.mark.parametrize("name", [*SHOWN_AS_TEXT, "patch_run", "fix_run", "retrieval_run", "comparison_run"])
def test_a_report_draws_offline_on_a_phone_and_in_print(browser, request, name):
    result, problems = request.getfixturevalue(name), []
    page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on(
        "request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or problems.append(sent.url)
    )
    page.goto(result.report.as_uri())
    charts = page.locator(".chart")
    assert charts.count() == len(result.figures) > 0
    for chart in charts.all():
        chart.locator(".trace .point, .hm image").first.wait_for(state="attached", timeout=10_000)
    assert page.locator(".verdict li").all_text_contents() == result.verdict
    assert page.locator("img").count() == 0
    if name in SHOWN_AS_TEXT:
        assert SHOWN_AS_TEXT[name] in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.set_viewport_size({"width": 700, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print")
    page.wait_for_function("document.documentElement.scrollWidth <= 700", timeout=10_000)
    assert not problems
    page.close()


def test_a_notebook_shows_the_charts_and_they_save_as_svg(browser, audit_run):
    page = browser.new_page(offline=True)
    page.set_content(audit_run._repr_html_())
    chart = page.frame_locator("iframe").locator(".chart").first
    assert HOSTILE in chart.locator(".ytick", has_text="onerror").text_content()
    with page.expect_download() as download:
        chart.locator(".modebar-btn").first.click(force=True)
    assert download.value.suggested_filename == "distraction.svg"
    assert download.value.path().read_text().startswith("<svg")
