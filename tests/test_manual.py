"""The manual's own commands, as a reader would run them, and its links."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY, python, unavailable

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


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
    assert re.findall(r'<td class="name">(.*?)<', Path("report.html").read_text())[0] == "shirt"
    rows = list(csv.DictReader(Path("results.csv").read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows] == ["boot", "pullover", "trouser"]
    assert python("-c", *blocks("tutorial.md", "python")).stdout == "boot\n"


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
