"""``python -m zoo evaluate``"""

import csv
import io
import json
from pathlib import Path
from typing import Any

import click
import numpy as np

from zoo.cli.options import device_option, json_option, model_options, open_trained
from zoo.cli.output import echo_table
from zoo.errors import ZooError
from zoo.scoring.evaluation import Evaluation
from zoo.system.storage import atomic_file, writing_to
from zoo.system.text import read_text

_ROWS_SHOWN = 20
_CORNER = "true \\ predicted"
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


@click.command()
@model_options
@click.argument("data", nargs=-1, required=True)
@click.option("--batch-size", default=32, show_default=True, type=click.IntRange(1))
@click.option(
    "--confusion", type=click.Path(path_type=Path), metavar="FILE.csv", help="Write the whole matrix."
)
@device_option
@json_option
def evaluate(
    data: tuple[str, ...], batch_size: int, confusion: Path | None, device: str, as_json: bool, **source: Any
) -> None:
    """Score a model on labelled images.

    DATA is .rec files, a folder with a subfolder for each class, or a list.
    """
    if confusion and not _may_write(confusion):
        raise ZooError(f"Cannot write {confusion}. Name a new file in a folder that exists.")
    model = open_trained(source).to(device)
    result = model.evaluate(data[0] if len(data) == 1 else data, batch_size)
    (_echo_as_json if as_json else _describe)(result)
    if confusion:
        _write_csv(confusion, result)


def _may_write(path: Path) -> bool:
    """Say whether the matrix may go there. It replaces only an earlier matrix."""
    return read_text(path).startswith(_CORNER) if path.exists() else path.parent.is_dir()


def _rows(result: Evaluation) -> list[dict[str, Any]]:
    counts = zip(result.confusion.sum(axis=1).tolist(), result.confusion.diagonal().tolist(), strict=True)
    return [
        {"label": label, "name": name, "samples": total, "accuracy": right / total if total else None}
        for label, name, (total, right) in zip(result.labels, result.classes, counts, strict=True)
    ]


def _echo_as_json(result: Evaluation) -> None:
    figures = {key: getattr(result, key) for key in ("top1", "top5", "samples", "unreadable")}
    click.echo(json.dumps({**figures, "per_class": _rows(result), "confusion": result.confusion.tolist()}))


def _describe(result: Evaluation) -> None:
    lacking = f", WITHOUT {len(result.unreadable):,} that cannot be read" if result.unreadable else ""
    click.echo(f"top-1 {result.top1:.2%}  top-5 {result.top5:.2%}  on {result.samples:,} images{lacking}\n")
    rows = [row for row in _rows(result) if row["samples"]]
    if len(rows) > _ROWS_SHOWN:
        click.echo(f"The {_ROWS_SHOWN} weakest of {len(rows):,} classes; --json has all.")
        rows = sorted(rows, key=lambda row: row["accuracy"])[:_ROWS_SHOWN]
    cells = [
        (str(row["label"]), row["name"], f"{row['samples']:,}", f"{row['accuracy']:.1%}") for row in rows
    ]
    echo_table([("label", "class", "images", "accuracy"), *cells], "><>>")
    (_describe_matrix if len(result.labels) <= _ROWS_SHOWN else _describe_mistakes)(result)


def _describe_matrix(result: Evaluation) -> None:
    click.echo("\nEach row is a true class, and each column the label that its images were given.")
    rows = [
        (str(label), name, *(str(count or ".") for count in counts))
        for label, name, counts in zip(result.labels, result.classes, result.confusion, strict=True)
    ]
    echo_table([("", "", *map(str, result.labels)), *rows], "><" + ">" * len(rows))


def _describe_mistakes(result: Evaluation) -> None:
    wrong = [(true, given) for true, given in np.argwhere(result.confusion).tolist() if true != given]
    commonest = sorted(wrong, key=lambda pair: -result.confusion[pair])[: _ROWS_SHOWN // 2]
    if commonest:
        click.echo("\nThe commonest mistakes; --confusion FILE.csv writes the whole matrix.")
        rows = [(result.classes[a], result.classes[b], f"{result.confusion[a, b]:,}") for a, b in commonest]
        echo_table([("class", "taken for", "images"), *rows], "<<>")


def _write_csv(path: Path, result: Evaluation) -> None:
    names = [f"'{name}" if name.startswith(_STARTS_A_FORMULA) else name for name in result.classes]
    text = io.StringIO()
    rows = ([name, *counts] for name, counts in zip(names, result.confusion.tolist(), strict=True))
    csv.writer(text).writerows([[_CORNER, *names], *rows])
    with writing_to(path), atomic_file(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark.
