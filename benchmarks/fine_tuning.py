"""``python -m benchmarks.fine_tuning SETS``: what default settings make of a few images, beside peers."""

import csv
import filecmp
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import click
import numpy as np

import zoo
from benchmarks import synthetic_sets
from benchmarks.exports import markdown
from benchmarks.harness import SideFailedError, python
from benchmarks.release import REPOSITORY, released_source, unpack
from train.command.auto.search import CANDIDATES
from zoo.pretrained import catalog
from zoo.pretrained.store import fetch
from zoo.system.outputs import PARAMS_FILE
from zoo.tasks.figures import calibration, calibration_error

# The zoo's name for each, whose default weights every column starts from
BACKBONES = {"resnet18": "resnet18_v1b", "mobilenetv3_small": "mobilenetv3_small_100"}
COLUMNS = ("ours", "release", "fastai", "probe", "auto")

Figures = dict[str, float]


@dataclass(frozen=True)
class Cell:
    """One training command."""

    set: str
    # None for auto, which chooses its own
    backbone: str | None
    column: str
    seed: int
    # fastai's epochs, or auto's minutes
    budget: float | None


@dataclass(frozen=True)
class Grid:
    """What to measure."""

    sets: Sequence[str]
    backbones: Sequence[str]
    columns: Sequence[str]
    seeds: Sequence[int]
    fastai_epochs: int
    minutes: float

    def cell(self, name: str, backbone: str, column: str, seed: int) -> Cell:
        if column == "auto":
            return Cell(name, None, column, seed, self.minutes)
        if column == "fastai":
            return Cell(name, backbone, column, seed, self.fastai_epochs)
        return Cell(name, backbone, column, seed, None)

    def cells(self) -> list[Cell]:
        """List each cell once, seed by seed, so that an unfinished benchmark already has every column."""
        places = product(self.seeds, self.sets, self.backbones, self.columns)
        cells = (self.cell(name, backbone, column, seed) for seed, name, backbone, column in places)
        return list(dict.fromkeys(cells))


@click.command()
@click.argument("folder", metavar="SETS", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--set", "sets", multiple=True, help="One in SETS, or a synthetic one.  [default: all in SETS]")
@click.option("--backbone", "backbones", type=click.Choice([*BACKBONES]), multiple=True, default=[*BACKBONES])
@click.option("--column", "columns", type=click.Choice(COLUMNS), multiple=True, default=COLUMNS)
@click.option("--seed", "seeds", type=int, multiple=True, default=[0, 1, 2], show_default=True)
@click.option("--fastai-epochs", type=click.IntRange(1), default=10, show_default=True)
@click.option("--minutes", default=4.0, show_default=True, help="For model=auto.")
@click.option(
    "--results",
    type=click.Path(dir_okay=False, path_type=Path),
    default="runs/fine_tuning.jsonl",
    show_default=True,
    help="Each finished command adds a line, and is not run again.",
)
def main(folder: Path, sets: Sequence[str], results: Path, **choices: Any) -> None:
    """SETS holds a folder or a .tar file for each set, with train/ and test/ in it.

    --set, --backbone, --column and --seed may be repeated. Exits with 1 if a command fails.
    """
    present = {path.parent.name for path in folder.glob("*/train")} | {
        one.stem for one in folder.glob("*.tar")
    }
    grid = Grid(sets or sorted(present), **choices)
    if not grid.sets or set(grid.sets) - present - set(synthetic_sets.SETS):
        known = ", ".join(sorted(present | set(synthetic_sets.SETS)))
        raise click.UsageError(f"Pass a folder that holds the sets, or choose --set from {known}.")
    results.parent.mkdir(parents=True, exist_ok=True)
    results.touch()
    finished = read_results(results)
    with tempfile.TemporaryDirectory() as scratch:
        for cell in grid.cells():
            if cell not in finished:
                _add_result(cell, _folder_of(cell.set, folder, Path(scratch)), results)
    finished = read_results(results)
    print(f"\n{table(grid, finished)}")
    failed = set(grid.cells()) - set(finished)
    if failed:
        raise SystemExit(f"\n{len(failed)} of the commands failed. The next call tries them again.")


def read_results(path: Path) -> dict[Cell, Figures]:
    results = {}
    for record in map(json.loads, path.read_text().splitlines()):
        cell = Cell(*(record.pop(field.name) for field in fields(Cell)))
        results[cell] = record
    return results


def table(grid: Grid, results: dict[Cell, Figures]) -> str:
    """Give the means over the seeds, and then over the sets. A mean that lacks one of its cells is a dash."""
    extras = {"last": "last", "calibration_error": "calibration error"}
    our_columns = [column for column in grid.columns if column in ("ours", "auto")]
    templates = [(column, column, "{accuracy:.1%} in {seconds:.0f} s") for column in grid.columns]
    for column, (key, title) in product(our_columns, extras.items()):
        templates.append((f"{column}: {title}", column, f"{{{key}:.1%}}"))

    def row(title: str, names: Sequence[str], backbone: str) -> list[str]:
        texts = [title, backbone]
        for _, column, template in templates:
            cells = [grid.cell(name, backbone, column, seed) for name, seed in product(names, grid.seeds)]
            if all(cell in results for cell in cells):
                means = {key: mean(results[cell][key] for cell in cells) for key in results[cells[0]]}
                texts.append(template.format(**means).replace("%", " %"))
            else:
                texts.append("-")
        return texts

    rows = [["Set", "Backbone", *(title for title, _, _ in templates)]]
    for backbone in grid.backbones:
        rows += [row(name, [name], backbone) for name in grid.sets]
        rows.append(row("**Mean**", grid.sets, backbone))
    return markdown(rows)


def _folder_of(name: str, sets: Path, scratch: Path) -> Path:
    """Find a set's folder, or else unpack or draw it."""
    if (sets / name / "train").is_dir():
        return (sets / name).resolve()
    target, archive = scratch / name, sets / f"{name}.tar"
    if not target.exists():
        if archive.is_file():
            unpack(archive.read_bytes(), target)
        else:
            synthetic_sets.SETS[name](target)
    return next(target.rglob("train")).parent


def _add_result(cell: Cell, folder: Path, results: Path) -> None:
    try:
        if cell.column in ("fastai", "probe"):
            figures = _run_peer(cell, folder)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                figures = _run_zoo(cell, folder, Path(scratch))
    except SideFailedError as error:
        click.echo(str(error), err=True)
        return
    line = json.dumps(asdict(cell) | figures)
    with results.open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def _run_peer(cell: Cell, folder: Path) -> Figures:
    weights = catalog.find(BACKBONES[str(cell.backbone)])
    timm_name = weights.file.partition("-")[0]
    arguments = [cell.column, folder, timm_name, fetch(weights), cell.seed]
    if cell.budget:
        arguments.append(cell.budget)
    start = time.time()
    output = python(["-m", "benchmarks.fine_tuning_peers", *arguments])
    trained_at, accuracy = map(float, output.split()[-2:])
    return {"accuracy": accuracy, "seconds": trained_at - start}


def _run_zoo(cell: Cell, folder: Path, scratch: Path) -> Figures:
    """Time the command with the weights downloaded and nothing else cached, and test its checkpoints."""
    if cell.backbone:
        model = [f"model={BACKBONES[cell.backbone]}", "pretrained=true"]
        needed = [catalog.find(BACKBONES[cell.backbone])]
    else:
        model = ["model=auto", f"minutes={cell.budget}"]
        needed = [catalog.find(name) for name in CANDIDATES]
    home, run = scratch / "home", scratch / "run"
    (home / "weights").mkdir(parents=True)
    for weights in needed:
        (home / "weights" / weights.file).symlink_to(fetch(weights))
    source = REPOSITORY
    if cell.column == "release":
        source = released_source(scratch / "release")
    settings = [*model, "data=folder", f"data.root={folder / 'train'}", f"seed={cell.seed}", f"run_dir={run}"]
    start = time.monotonic()
    python(["-m", "train", *settings], sys.executable, source, ZOO_HOME=str(home), PYTHONPATH=str(source))
    seconds = time.monotonic() - start
    best, last = run / "checkpoints" / "best", run / "checkpoints" / "last"
    of_best = of_last = _test(best, folder / "test", scratch)
    if not filecmp.cmp(best / PARAMS_FILE, last / PARAMS_FILE, shallow=False):
        of_last = _test(last, folder / "test", scratch)
    return of_best | {"seconds": seconds, "last": of_last["accuracy"]}


def _test(checkpoint: Path, images: Path, scratch: Path) -> Figures:
    answers = scratch / f"{checkpoint.name}.csv"
    zoo.import_model(checkpoint).evaluate(images, csv=answers)
    with answers.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    probabilities = np.array([row["probability"] for row in rows], float)
    are_right = np.array([row["label"] == row["true_label"] for row in rows])
    bins = calibration([(probabilities, are_right)])
    return {"accuracy": float(are_right.mean()), "calibration_error": calibration_error(bins)}


if __name__ == "__main__":
    main()
