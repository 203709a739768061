import base64
import csv
import io
import json
import shutil
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

import train
import zoo
from tests.support import encoded, first, put, python, zoo_command
from zoo.data.datasets import open_dataset
from zoo.scoring.evaluate import ScoredSet
from zoo.scoring.report.evaluation import write_report
from zoo.tasks import figures
from zoo.tasks.multi_label import MultiLabelMetrics

AWKWARD = ["=1+1", "<b>", 'a,"b"', "猫"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        is_continued = self.tags and self.tags[-1][0] == "wbr" and self.texts[-1].endswith("/")
        self.texts.append((self.texts.pop() if is_continued else "") + data.strip())


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    model = zoo.get_model("mlp", seed=0)
    train.fit(model, digits, epochs=6, run_dir=tmp_path_factory.mktemp("run"))
    return model


def test_the_figures_are_scikit_learns_and_scipys(digits):
    model = zoo.get_model("mlp", seed=0)
    train.fit(model, first(digits, 100), epochs=2)
    result = model.evaluate(digits)
    expected = precision_recall_fscore_support(
        digits[1], model(digits[0]).argmax(axis=1), average=None, zero_division=0
    )
    for ours, theirs in zip((result.precision, result.recall, result.f1), expected, strict=False):
        assert list(ours.values()) == pytest.approx(theirs)
    for right, total in [(0, 5), (8, 9), (9, 9), (700, 1000)]:
        interval = binomtest(right, total).proportion_ci(method="wilson")
        assert figures.wilson_interval(right, total) == pytest.approx(tuple(interval), abs=1e-6)


def test_changed_labels_lead_the_page_with_their_pictures(trained, digits):
    images, labels = digits[0], digits[1].copy()
    changed = np.random.default_rng(0).choice(1000, 20, replace=False)
    labels[changed] = (labels[changed] + 3) % 10
    trained.evaluate((images, labels), report="page.html")
    page = Page("page.html")
    sources = [
        attributes["src"] for _, attributes in page.tags if "src" in attributes and "class" not in attributes
    ]
    shown = [Image.open(io.BytesIO(base64.b64decode(one.partition(",")[2]))).tobytes() for one in sources]
    assert len({images[index].tobytes() for index in changed} & set(shown[:24])) >= 18
    assert all(attributes["href"][0] == "#" for _, attributes in page.tags if "href" in attributes)


def test_awkward_names_stay_text(digits):
    for label, name in enumerate(AWKWARD):
        for number, file in enumerate(AWKWARD):
            put(f"{name}/{file}.png", encoded(digits[0][4 * label + number, ..., 0]))
    model = zoo.get_model("mlp", num_classes=4, seed=0)
    model.classes = AWKWARD
    model.save("model")
    paths = [f"{name}/{file}.png" for name in AWKWARD for file in AWKWARD]
    model.evaluate((paths, np.repeat(AWKWARD, 4)), csv="each.csv", report="page.html")
    zoo_command("predict", "model", *paths, "--csv", "guesses.csv")

    def as_cell(text):
        return f"'{text}" if text[0] == "=" else text

    each, guesses = rows_of("each.csv"), rows_of("guesses.csv")
    assert [row["file"] for row in each] == [row["file"] for row in guesses] == list(map(as_cell, paths))
    assert [row["true_label"] for row in each] == [as_cell(name) for name in np.repeat(AWKWARD, 4)]
    assert [(row["label"], row["probability"]) for row in each] == [
        (row["label"], row["probability"]) for row in guesses
    ]
    assert {guesses[0][key] for key in ("label", "label_2", "label_3", "label_4")} == set(
        map(as_cell, AWKWARD)
    )
    wrong = {path for path, row in zip(paths, each, strict=True) if row["label"] != row["true_label"]}
    assert len(wrong) > 8
    assert {*AWKWARD, *wrong} <= set(Page("page.html").texts)


def test_an_output_never_replaces_another_file(trained, digits):
    trained.evaluate(first(digits, 5), csv="a.csv", report="a.html")
    trained.evaluate(first(digits, 9), csv="a.csv", report="a.html")
    assert len(rows_of("a.csv")) == 9
    for option, name in (("csv", "labels.csv"), ("report", "index.html")):
        with pytest.raises(zoo.ZooError, match="Name a new file"):
            trained.evaluate(digits, **{option: put(name, b"mine")})
        assert Path(name).read_bytes() == b"mine"


def test_a_run_names_the_class_that_it_neglects_and_is_scored_on_its_own_split(digits, capsys, monkeypatch):
    for name, label, count in (("dog", 9, 80), ("cat", 4, 4)):
        for number, image in enumerate(digits[0][digits[1] == label][: count + 10]):
            put(f"pets/{'val' if number < 10 else 'train'}/{name}/{number}.png", encoded(image[..., 0]))
    summary = train.fit(zoo.get_model("mlp", num_classes=2, seed=0), "pets", epochs=2, run_dir="run")
    output = capsys.readouterr().out
    assert "classes dog (80), cat (4)" in output
    assert "by recall: cat at 0.0% (0 of 10)" in output
    assert "Try balanced=true" in output
    better = train.fit(zoo.get_model("mlp", num_classes=2, seed=0), "pets", epochs=9, balanced=True)
    assert better["best_val_top1"] > summary["best_val_top1"]
    assert "balanced=true" not in capsys.readouterr().out

    monkeypatch.chdir("pets")
    assert (
        zoo_command("evaluate", "../run", "--json", "--csv", "../each.csv")["top1"]
        == summary["best_val_top1"]
    )
    assert {Path("..", row["file"]).resolve() for row in rows_of("../each.csv")} == set(
        Path.cwd().glob("val/*/*")
    )


@pytest.mark.thorough
def test_a_sweep_ends_with_a_table_that_names_its_failed_jobs():
    result = python("-m", "train", "-m", "run_dir=sweep", "max_steps=5", "lr=0.01,-1,0.1")
    assert result.returncode == 1
    table = result.stdout.partition("The runs in sweep:\n")[2]
    assert table == zoo_command("runs", "sweep")
    assert table.split()[:3] == ["run", "lr", "state"]
    assert "Run 1 failed: lr must be a number of at least 0" in table
    runs = zoo_command("runs", "sweep", "--json")
    assert [(run["settings"], run["state"]) for run in runs] == [
        ({"lr": 0.01}, "stopped"),
        ({"lr": -1}, "failed"),
        ({"lr": 0.1}, "stopped"),
    ]
    assert runs[2]["best"] == json.loads(Path("sweep/2/summary.json").read_text())["best_val_top1"]
    Path("sweep/0/summary.json").unlink()
    shutil.copytree(Path(zoo.__file__).parents[1] / "tests/released/v1/stopped/mxnet", "sweep/old")
    assert [run["state"] for run in zoo_command("runs", "sweep", "--json")] == [
        "killed",
        "failed",
        "stopped",
        "stopped",
    ]


@pytest.mark.thorough
def test_a_multi_label_report_takes_little_more_memory_than_its_scores():
    images, classes, generator = 6000, 1000, np.random.default_rng(0)
    model = zoo.get_model("mlp", num_classes=classes, seed=0)
    model.thresholds = 0.5
    logits = generator.standard_normal((images, classes), np.float32)
    has = generator.random((images, classes)) < 0.004
    dataset = open_dataset((np.zeros((images, 2, 2), np.uint8), np.zeros(images, int)))
    tracemalloc.start()
    metrics = MultiLabelMetrics(model.card)
    metrics.reserve(images)
    for rows in np.array_split(np.arange(images), 30):
        metrics.add(rows, logits[rows], has[rows].astype(np.float32))
    write_report(Path("page.html"), ScoredSet(dataset, metrics, metrics.evaluation({})))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * logits.nbytes
    pairs = (has & (logits < 0)).T.astype("f4") @ (~has & (logits >= 0)).astype("f4")
    commonest = metrics.confusions(15).most_common(15)
    assert [count for _, count in commonest] == np.sort(pairs, axis=None)[:-16:-1].tolist()
    assert all(pairs[pair] == count for pair, count in commonest)
    assert sum(one.answers for one in metrics.calibration()) == logits.size
