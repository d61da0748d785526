"""HTML pages in a real browser, plots, and the escaping of metric names."""

import base64
import os
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

import parity
from parity.report import plots
from parity.report.figures import StopCell, StopMap
from tests.helpers.data import RECORDED_CURVE

MARKUP_NAME = "<script>document.title='run'</script>[red]$\\x$\x1b[2J_loss"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(
            executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")), args=flags
        )


def open_page(browser, path, width):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def extract_texts(svg):
    return [
        "".join(element.itertext())
        for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    ]


@pytest.mark.parametrize("width", [1280, 375])
def test_page_renders_a_disagreement(browser, cli, tmp_path, monkeypatch, width):
    from tests.suite.test_broken_ports import ties_improve

    ties_improve(monkeypatch)
    path = tmp_path / "page.html"
    flags = "--monitor ties --mode min --patience 1,2,5 --min-delta 0,0.1 --baseline 0.9 --direct 0"
    assert cli("run", "scripted", *flags.split(), "--html", path).code == 1
    page = open_page(browser, path, width)
    assert page.inner_text("body").startswith("different: keras and torch differ in")
    assert page.inner_text("h2") == "stopping: decisions-differ"
    curves, stops = (
        extract_texts(base64.b64decode(encoded))
        for encoded in re.findall(r'base64,([^"]+)', path.read_text())
    )
    assert {"keras", "torch", "baseline", "patience window", "relative gap"} <= set(curves)
    assert {"patience", "min_delta", "the two disagree"} <= set(stops)


def test_metric_names_are_escaped(browser, tmp_path):
    report = parity.replay_report(
        {MARKUP_NAME: RECORDED_CURVE, "other": RECORDED_CURVE}, monitor=MARKUP_NAME, patience=[1, 3]
    )
    report.save_html(tmp_path / "page.html")
    page = open_page(browser, tmp_path / "page.html", 375)
    assert (page.title(), page.locator("script").count()) == ("2 replays, 2 outcomes", 0)
    assert "<script>document.title" in page.inner_text("body")
    assert "\x1b" not in str(report)
    assert "[red]" in str(report)
    report.save_plot(tmp_path / "figure.svg")
    assert any(
        text.startswith("<script>") for text in extract_texts((tmp_path / "figure.svg").read_text())
    )


def test_ten_thousand_results_make_a_small_page(browser, tmp_path):
    report = parity.replay_report(
        RECORDED_CURVE, patience=range(100), min_delta=[n / 1000 for n in range(100)]
    )
    report.save_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 300_000
    assert "10,000 replays" in open_page(browser, tmp_path / "page.html", 1280).inner_text("h1")


@pytest.mark.parametrize("values", ["1", "nan nan", "inf 1e308 -1e308 nan 0", "1e16 1e33 inf"])
def test_extreme_curves_can_be_plotted(cli, tmp_path, values):
    assert cli("replay", "--values", values, "--plot", tmp_path / "figure.PNG").code == 0
    assert (tmp_path / "figure.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_map_shows_the_slice_that_disagrees():
    cells = [
        StopCell(settings, 7 + settings.start_from_epoch, not settings.start_from_epoch)
        for settings in parity.grid(patience=[1, 2], start_from_epoch=[0, 90])
    ]
    assert extract_texts(plots.render_figure(StopMap("problem", cells), "svg")).count("97") == 2


def test_a_page_never_replaces_the_log(cli, tmp_path):
    (log := tmp_path / "log.txt").write_text("3 2 1")
    assert (cli("replay", log, "--html", log).code, log.read_text()) == (2, "3 2 1")


def test_the_first_figure_of_a_run_shows_a_validation_curve():
    report = parity.run(["diverging", "plateau"], direct=0)
    first = next(report.build_figures())
    assert (first.title, first.settings.monitor) == ("plateau", "val_loss")
