"""Every kind of report in real Chromium."""

import shutil

import pandas as pd
import pytest
from conftest import HOSTILE
from playwright.sync_api import sync_playwright

import unecho
from unecho.pages.page import Page, Section
from unecho.studies.retrieval.failures import failures

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="Chromium is not on the PATH, so reports are not tested in a browser"
)
SHOWN_AS_TEXT = {
    "audit_run": HOSTILE,
    "budget_run": HOSTILE,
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


def test_ten_thousand_failures_are_paged_filtered_and_stay_text(browser, tmp_path):
    attack, numbers = f"</script><!--{HOSTILE}", range(10_000)
    reply = {"edit": "none", "reply": attack, "exact": False, "f1": 0.0, "recites": False, "cut_off": False}
    asked = pd.DataFrame({"number": numbers, "changed": False, "useful": "0", **reply})
    alone = asked.assign(condition="useful alone", passages="0", noise=0, right=asked["number"] >= 9_990)
    given = asked.assign(condition="as given", passages="0 1", noise=1, right=False)
    key = {"number": [9_995], "edit": "none", "condition": "as given"}
    blamed = {"passage": 1, "start": 3, "end": 3 + len(attack), "score": 2.0}
    tables = {
        "answers": pd.concat([given, alone], ignore_index=True),
        "questions": asked[["number"]].assign(
            place="line 1", id=attack, answers='["x"]', question=[f"Is it {n}? {attack}" for n in numbers]
        ),
        "passages": pd.DataFrame({"passage": [0, 1], "title": attack, "text": ["x", f"😀. {attack} End."]}),
        "blame": pd.DataFrame(key | blamed | {"reply_without": attack, "right_without": 1.0}),
        "blame_heads": pd.DataFrame(key | {"token": attack, "head": "L0H0", "effect": 1.0}),
    }
    (path := tmp_path / "page.html").write_text(Page("", "", [], [Section("", [failures(tables)])]).html())
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", problems.append)
    page.goto(path.as_uri())
    cases, status = page.locator(".case h3"), page.get_by_role("status")
    assert (cases.count(), status.text_content()) == (20, "1 to 20 of 10,000")
    assert cases.first.text_content() == f"Is it 9995? {attack}"
    assert page.locator("mark").all_text_contents() == [attack]
    page.locator(".case").first.get_by_role("button", name="useful alone").click()
    assert page.locator(".case").first.locator("li").count() == 1
    page.get_by_role("button", name="Next").click()
    assert status.text_content() == "21 to 40 of 10,000"
    page.get_by_role("combobox").select_option("lost to noise")
    assert status.text_content() == "1 to 10 of 10"
    page.get_by_role("searchbox").fill("IS IT 9992?")
    assert cases.all_text_contents() == [f"Is it 9992? {attack}"]
    assert page.locator("img").count() == 0 and not problems
    page.close()
