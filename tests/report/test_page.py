import shutil
from dataclasses import replace

import pandas as pd
import pytest

from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.files import write_page, write_report
from orchestrator.results.folder import Folder
from orchestrator.results.tables import Tables, empty
from tests.needs import require
from tests.report.sweeps import frame, sweep, trial, with_failure

NAME = "<i>my</i> sweep & co</title><script>document.title = 'ran'</script>"
ERROR = 'ValueError: expected <b>3</b> in <img src="missing.png"> {{ 6 * 7 }}'
SETTING = '<u>a</u> "b" id="c"'


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(chromium, "needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    tables = with_failure(sweep(batches=(32, 512), workload=SETTING), ERROR)
    node = {"address": "10.0.0.1", "gpus": ["K80"] * 2, "peer_to_peer": ["YN", "NY"], "versions": {"torch": "2.13"}}
    link = {"device": "cpu", "transport": "gloo", "workers": 2, "nodes": 1, "message_bytes": 1e6, "all_reduce_s": 0.08}
    links = pd.DataFrame([link | {"bus_bytes_per_s": 12.5e6}])
    tables = replace(tables, name=NAME, environment={"nodes": [node]}, links=links)
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_page(tables, summarize(tables), str(path))
    return path


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_in_a_browser(browser, report, width):
    page, requested, complaints = browser.new_page(viewport={"width": width, "height": 800}, offline=True), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())

    assert (requested, complaints) == ([report.as_uri()], [])
    assert page.title() == f"{NAME}: scaling report"
    assert page.inner_text("h1") == NAME
    first_screen = [page.locator(name).bounding_box() for name in (".sentence", "#lead svg", "#next")]
    assert all(box["y"] + box["height"] < 800 for box in first_screen) and not page.locator("details[open]").count()
    for fold in page.locator("summary").all():
        fold.click()
    assert ERROR in page.inner_text("#failures")
    assert SETTING in page.text_content("#lead svg")
    assert page.locator("script, img, i, u, #failures b").count() == 0

    assert page.evaluate("document.documentElement.scrollWidth") <= width
    boxes = [chart.bounding_box() for chart in page.locator("figure svg").all()]
    assert len(boxes) >= 5
    assert all(box["width"] > 300 and box["height"] > 100 for box in boxes)
    assert page.locator("#speedup .mark-symbol path > title").count() == 4
    assert "samples per second" in page.text_content("#throughput svg")
    assert page.locator(".matrix td").all_inner_texts() == ["Y", "N", "N", "Y"]
    assert "100 Mbit/s" in page.inner_text("#environment")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"


@pytest.mark.parametrize(
    ("trials", "said"),
    [
        (empty("trials"), "No trial has been measured yet"),
        (
            frame([trial(1, None, status="oom", error="no room")]),
            "does not fit in memory, so nothing could be measured",
        ),
    ],
)
def test_a_sweep_with_no_timing_still_gets_its_page(tmp_path, trials, said):
    write_report(Tables(trials), Folder(tmp_path))
    assert said in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "charts").exists()


@pytest.mark.slow
def test_a_report_of_5000_trials_is_capped_and_says_so(tmp_path):
    places, batches = ((1, 1), (2, 1), (4, 1), (8, 2)), [2**power for power in range(1, 12)]
    tables = sweep(places, batches, range(64, 1280, 64), ("torch-ddp", "tf-multiworker"))
    write_report(tables, Folder(tmp_path))
    html = (tmp_path / "report.html").read_text()
    assert "5,016 trials" in html
    assert "6 of 38 panels are drawn" in html
    assert "1,172 more rows are left out" in html
    assert len(html) < 2_000_000
