"""The manual's own commands, as a reader would run them, and its links."""

import csv
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import train
import zoo
from tests.caffe_files import caffemodel
from tests.support import (
    REPOSITORY,
    encoded,
    noisy,
    put,
    python,
    randomize,
    relative_error,
    train_command,
    unavailable,
    zoo_command,
)
from train.command.auto import search

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.thorough
def test_the_tutorial_runs_and_says_what_happens():
    debian = Path("/usr/share/datasets/fashion-mnist")
    if not debian.is_dir():
        unavailable("needs Debian's package dataset-fashion-mnist")
    Path("fashion").symlink_to(debian)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = "".join(blocks("tutorial.md", "sh"))
    result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^1 +0\.05 +finished.*\* 8", result.stdout, re.MULTILINE)
    assert re.findall(r'<td class="name"><a .*?>(.*?)<', Path("report.html").read_text())[0] == "shirt"
    rows = list(csv.DictReader(Path("results.csv").read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows] == ["boot", "pullover", "trouser"]
    assert python("-c", *blocks("tutorial.md", "python")).stdout == "boot\n"


@pytest.mark.parametrize(
    ("resize", "shape"), [("cover", (32, 32)), ("cover", (28, 36)), ("stretch", (28, 36))]
)
def test_the_deployment_script_sees_an_image_as_predict_does(normed, resize, shape):
    model = randomize(normed(input_shape=(3, *shape), num_classes=200))
    model.preprocess = zoo.Preprocess(
        mean=(128,), std=(9,), crop_fraction=0.9, resize=resize, interpolation="bicubic"
    )
    model.export("net.onnx", preprocess=True)
    for seed, size in enumerate([(61, 90, 3), (77, 50, 3), (40, 40, 3)]):
        path = put("cat.jpg", noisy(seed, size))
        with mock.patch.object(sys, "argv", ["label.py", str(path)]):
            exec(blocks("deploying.md", "python")[0], script := {})
        assert relative_error(script["logits"], model(path)) < 0.05  # Pillow rounds a crop's box.


# The examples that are run: each page's code blocks, by their places among all of its sh and python blocks.
# No other line of the manual is ever run, since some reach a cloud, a registry or a cluster.
EXAMPLES = {
    "install.md": [0],
    "imagenet.md": [0],
    "cluster.md": [0],
    "pytorch.md": [0, 2],
    "importing.md": [0, 1, 3],
    "choosing.md": [0],
    "evaluating.md": [0, 1, 2, 3],
    "mistakes.md": [0, 1],
    "deploying.md": [0, 2, 3, 4],
    "sharing.md": [0],
    "memory.md": [1],
    "models.md": [0, 2],
    "data.md": [2],
}
# These fetch pretrained weights. What is added to their training commands keeps them short.
WITH_DOWNLOADS = {"fine-tuning.md": [0, 1], "../README.md": [2]}
SHORTER = {
    "fine-tuning.md": ["data.size=56", "epochs=1"],
    "data.md": ["data.size=32"],
    "models.md": ["max_steps=2"],
}
CAFFE_NET = """input: "data" input_dim: 1 input_dim: 3 input_dim: 8 input_dim: 8
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 3 } }"""


@pytest.fixture
def readers_files():
    """What the examples name: two classes of pictures that differ in their colour, and a Caffe model."""
    generator = np.random.default_rng(0)
    for folder, count in (("pets", 20), ("more_pets", 2), ("pets_test", 2), ("new", 1)):
        for name, colour in (("cat", (170, 60, 60)), ("dog", (60, 60, 170))):
            for number in range(count):
                pixels = np.uint8(colour + generator.integers(0, 80, (40, 48, 3)))
                put(f"{folder}/{name}/{number}.jpg", encoded(pixels, "JPEG"))
    shutil.copyfile("new/cat/0.jpg", "cat.jpg")
    put("deploy.prototxt", CAFFE_NET.encode())
    put("net.caffemodel", caffemodel({"fc": [generator.normal(0, 0.001, (3, 192)), np.zeros(3)]}))


def run_example(page, number):
    """Run a block in this process, and give what its commands have printed."""
    text = (REPOSITORY / "docs" / page).read_text()
    language, code = re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)[number]
    if language == "python":
        with redirect_stdout(io.StringIO()) as printed:
            exec(code, {"zoo": zoo})
        return printed.getvalue()
    printed = ""
    for line in code.splitlines():
        program, flag, module, *arguments = shlex.split(line, comments=True)
        assert (program, flag) == ("python", "-m")
        assert "push" not in arguments
        if module == "zoo":
            printed += zoo_command(*arguments)
        else:
            folder = next((one[8:] for one in arguments if one.startswith("run_dir=")), f"runs/{number}")
            others = [one for one in arguments if not one.startswith("run_dir=")]
            printed += train_command(*others, *SHORTER.get(page, ()), run_dir=folder)[0]
    for path in re.findall(r"(?:-o|--csv|--report|--sheet|--heatmaps) (\S+)", code):
        assert list(Path().glob(f"{path.rstrip('/')}*"))
    return printed


@pytest.mark.thorough
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run_and_write_the_files_that_they_name(page, readers_files):
    if page in ("evaluating.md", "mistakes.md", "deploying.md", "sharing.md", "pytorch.md"):
        settings = "model=lenet", "data=folder", "data.root=pets", "data.size=28", "batch_size=8", "epochs=3"
        train_command(*settings, "lr=0.003", run_dir="runs/pets")
    printed = "".join(run_example(page, number) for number in EXAMPLES[page])
    assert printed
    if page in ("evaluating.md", "deploying.md"):
        assert "top-1 100.00%" in printed
    if page == "pytorch.md":
        assert printed.endswith("\ncat\n")
    if page == "sharing.md":
        assert re.search(r"cat\.jpg\n +[\d.]+% +cat", printed)


@pytest.mark.thorough
@pytest.mark.parametrize("page", WITH_DOWNLOADS)
def test_the_first_examples_fine_tune_a_model_that_knows_the_cat(
    page, readers_files, downloaded, monkeypatch
):
    downloaded("resnet18_v1b")
    monkeypatch.setattr(search, "CANDIDATES", {"resnet18_v1b": search.CANDIDATES["resnet18_v1b"]})
    monkeypatch.setattr(train, "fit", partial(train.fit, epochs=1, freeze="backbone"))
    printed = "".join(run_example(page, number) for number in WITH_DOWNLOADS[page])
    assert re.search(r"cat\.jpg\n +[\d.]+% +cat|\[\[Prediction\([^)]*'cat'", printed)


def test_the_version_is_that_of_the_changelog():
    (version,) = re.findall(r'^version = "(.*)"', (REPOSITORY / "pyproject.toml").read_text(), re.MULTILINE)
    assert re.findall(r"^## (.*)", (REPOSITORY / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
