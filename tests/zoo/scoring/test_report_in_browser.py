"""The report as people use it, in Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests import colours
from tests.support import encoded, put, unavailable, zoo_command
from zoo.data.datasets import open_dataset
from zoo.scoring.evaluate import ScoredSet
from zoo.scoring.report.evaluation import write_report
from zoo.tasks import TASKS

pytestmark = pytest.mark.thorough

CLASSES = ["golden_retriever", "Labrador retriever", "<b>tabby</b>", "rare", "never guessed", "zebra"]
CLASSES += [f"filler {number}" for number in range(20)]
# The true class, the guess, and the count of such images. The rare class's mistake is the least confident.
CELLS = [(0, 0, 30), (0, 1, 100), (0, 2, 9), (1, 1, 20), (1, 0, 5), (2, 2, 10), (3, 3, 1), (4, 2, 2)]
CELLS += [(label, label, 1) for label in range(6, 26)] + [(3, 2, 1)]
SHOWN = "figure:visible"


def write(path, model, files, labels, logits):
    dataset = open_dataset((files, labels))
    metrics = TASKS[model.task].new_metrics(model.card)
    metrics.add(np.arange(len(files)), logits, labels)

    def explain(batch, _labels):
        return np.tile(np.eye(3, dtype=np.float32), (len(batch), 1, 1))

    write_report(path, ScoredSet(dataset, metrics, metrics.evaluation({})), explain)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    truths, guesses = (
        np.repeat([cell[side] for cell in CELLS], [cell[2] for cell in CELLS]) for side in (0, 1)
    )
    photo = encoded(np.zeros((480, 640, 3), np.uint8), "JPEG")
    files = [str(put(folder / f"images/two  spaces {number}.jpg", photo)) for number in range(len(truths))]
    logits = (
        np.eye(len(CLASSES), dtype=np.float32)[guesses] * np.linspace(12, 3, len(truths), dtype="f4")[:, None]
    )
    model = zoo.get_model("mlp", num_classes=len(CLASSES))
    model.classes = CLASSES
    write(folder / "single.html", model, files, truths, logits)
    model.thresholds = 0.5
    flags, scores = np.zeros((1, len(CLASSES)), np.uint8), np.full((1, len(CLASSES)), -3, np.float32)
    flags[0, [0, 3]], scores[0, [0, 5]] = 1, 2
    write(folder / "multi.html", model, files[:1], flags, scores)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        unavailable("needs Debian's chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(params=[1280, 390])
def page(browser, pages, request):
    context = browser.new_context(
        viewport={"width": request.param, "height": 800},
        offline=True,
        permissions=["clipboard-read", "clipboard-write"],
    )
    page, errors = context.new_page(), []
    page.set_default_timeout(10_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((pages / "single.html").as_uri())
    yield page
    context.close()
    assert not errors


def reads(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector)).to_have_text(text)


def names(page):
    return page.locator("#scores tbody tr:visible td:first-child").all_inner_texts()


def test_a_class_or_a_pair_shows_its_mistakes_and_back_undoes_that(page):
    reads(page, "#count", "48 of 117")
    page.locator("#scores td:first-child").get_by_role("link", name="golden_retriever").click()
    reads(page, "#pictures", "Missed images of golden_retriever")
    reads(page, "#count", "48 of 109")
    assert all("Labelled golden_retriever" in one for one in page.locator(SHOWN).all_inner_texts())
    page.locator("#confused tbody tr").nth(1).locator("td").last.click()
    reads(page, "#count", "9 of 9")
    assert all("Taken for <b>tabby</b>" in one for one in page.locator(SHOWN).all_inner_texts())
    page.go_back()
    reads(page, "#count", "48 of 109")
    page.locator("#scores tr", has_text="rare").locator(".note a").click()
    reads(page, "#pictures", "rare taken for <b>tabby</b>")
    reads(page, "#count", "1 of 1")
    page.reload()
    reads(page, "#count", "1 of 1")


def test_sorting_and_search(page, pages):
    page.locator("#scores").evaluate("table => table.parentElement.scrollTop = 200")
    for order, first in (("lowest", "Labrador retriever"), ("highest", "rare")):
        page.get_by_role("button", name="Precision").click()
        reads(page, "#classes", f"Classes, by precision, the {order} first")
        assert (names(page)[0], names(page)[-1]) == (first, "never guessed")
        assert page.locator("#scores").evaluate("table => table.parentElement.scrollTop") == 0
    for typed, note in (("Zebra", "The set has no images of zebra."), ("wolf", "No class has that name.")):
        page.fill("#search", typed)
        reads(page, "#found", note)
        assert not names(page)
    for typed, found in (
        ("labrador_retriever", "Labrador retriever"),
        ("golden retriever ", "golden_retriever"),
    ):
        page.fill("#search", typed)
        assert names(page) == [found]
    page.goto((pages / "multi.html").as_uri())
    page.go_back()
    reads(page, "#found", "1 of 25 classes.")
    assert (page.input_value("#search"), names(page)) == ("golden retriever ", ["golden_retriever"])


def test_the_keyboard_enlarges_and_marks_and_the_list_keeps_each_name(page):
    small = page.locator("figure img").first.bounding_box()["width"]
    page.locator("#mark-shown").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    large = page.locator("dialog img").first
    assert large.bounding_box()["width"] > 1.8 * small
    assert large.evaluate("image => image.decode().then(() => image.naturalWidth)") == 640
    assert not page.locator("dialog .heat").is_visible()
    page.check("dialog .heat-switch")
    assert page.locator("dialog .heat").is_visible()
    page.keyboard.press("ArrowRight")
    page.check("#mark")
    page.keyboard.press("Escape")
    page.locator("figure input").first.check()
    reads(page, "#marked", "2 marked")
    with page.expect_download() as download:
        page.click("#save")
    expected = "two  spaces 30.jpg\ntwo  spaces 31.jpg\n"
    assert Path(download.value.path()).read_text() == expected
    page.click("#copy")
    reads(page, "#marked", "2 copied")
    assert page.evaluate("navigator.clipboard.readText()") == expected
    page.locator("figure .file").first.click()
    assert page.evaluate("getSelection().toString()") == "two  spaces 30.jpg"


def test_nothing_is_cut_off_on_the_screen_or_on_paper(page, pages):
    is_cut = "nodes => nodes.filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.outerHTML)"
    # A word that is broken has a box on each of two lines.
    broken_words = """cells => cells.flatMap(cell => [...cell.querySelectorAll("a, button")]).filter(one => {
        const range = document.createRange(), text = one.firstChild;
        range.setStart(text, 0); range.setEnd(text, text.data.search(/\\s|$/));
        return range.getClientRects().length > 1; }).map(one => one.textContent)"""
    for name in ("multi.html", "single.html"):
        page.goto((pages / name).as_uri())
        assert page.locator("html, .scrolls, td, th, figure").evaluate_all(is_cut) == []
        assert page.locator("td, th").evaluate_all(broken_words) == []
    hidden_rows = "table => table.parentElement.scrollHeight - table.parentElement.clientHeight"
    assert page.locator("#scores").evaluate(hidden_rows) > 100
    page.emulate_media(media="print")
    assert page.locator("#scores").evaluate(hidden_rows) == 0


def test_a_threshold_says_what_is_kept_and_a_multi_label_card_what_is_wrong(page, pages):
    assert "over-confident" in page.inner_text("#verdict b")
    page.fill("#threshold", "0")
    reads(page, "#kept", "At 0 %, 100.0 % of the answers are kept, and 40.9 % of those are right.")
    page.goto((pages / "multi.html").as_uri())
    assert "(1 image)" in page.inner_text("body")
    lines = ["Found golden_retriever 88.1 %", "Missed rare", "Wrongly added zebra 88.1 %"]
    reads(page, "figcaption span:not(.file)", lines)
    reads(page, "figcaption .wrong", lines[-1])


def test_marked_findings_of_an_audit_are_saved_as_corrections(browser, register):
    colours.built(colours.residual, ["red", "green"]).save("model")
    colours.folder_of("set", ["red", "green"], 20)
    Path("set/red/0.png").rename("set/green/=wrong, too.png")
    zoo_command("audit", "set", "--model", "model", "--report", "audit.html")
    page = browser.new_page()
    page.goto(Path("audit.html").resolve().as_uri())
    page.get_by_role("link", name="doubtful label").click()
    reads(page, "#count", "1 of 1")
    page.click("#mark-shown")
    with page.expect_download() as download:
        page.click("#save-corrections")
    zoo.data.pack("set", "fixed", corrections=download.value.path())
    assert zoo.data.Records("fixed.rec").class_sizes(2).tolist() == [20, 20]
