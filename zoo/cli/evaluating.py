"""``python -m zoo evaluate``"""

import codecs
import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from zoo.cli.options import device_option, json_option, model_options, open_trained
from zoo.cli.output import echo_table
from zoo.errors import ZooError
from zoo.scoring.evaluation import Evaluation, hits_and_totals
from zoo.system.atomic import atomic_file
from zoo.system.storage import writing_to
from zoo.system.text import open_text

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
    if not path.is_file():
        return not path.exists() and path.parent.is_dir()
    with open_text(path) as file:
        return file.read(len(_CORNER)) == _CORNER


def _rows(result: Evaluation) -> list[dict[str, Any]]:
    return [
        {"label": label, "name": name, "samples": total, "accuracy": right / total if total else None}
        for label, name, (right, total) in zip(
            result.labels, result.classes, hits_and_totals(result), strict=True
        )
    ]


def _matrix_lines(result: Evaluation, separator: str) -> Iterator[str]:
    """Give the confusion matrix as text, a row at a time."""
    counts: dict[int, dict[int, int]] = defaultdict(dict)
    for (row, column), count in result.pairs.items():
        counts[row][column] = count
    for row in range(len(result.labels)):
        cells = ["0"] * len(result.labels)
        for column, count in counts[row].items():
            cells[column] = str(count)
        yield separator.join(cells)


def _echo_as_json(result: Evaluation) -> None:
    figures = {key: getattr(result, key) for key in ("top1", "top5", "samples", "unreadable")}
    without_end = json.dumps({**figures, "per_class": _rows(result), "confusion": []}).removesuffix("]}")
    click.echo(without_end, nl=False)
    for number, line in enumerate(_matrix_lines(result, ", ")):
        click.echo(f"{', ' if number else ''}[{line}]", nl=False)
    click.echo("]}")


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
    commonest = [(pair, count) for pair, count in result.pairs.most_common() if pair[0] != pair[1]]
    if commonest:
        click.echo("\nThe commonest mistakes; --confusion FILE.csv writes the whole matrix.")
        rows = [
            (result.classes[a], result.classes[b], f"{count:,}")
            for (a, b), count in commonest[: _ROWS_SHOWN // 2]
        ]
        echo_table([("class", "taken for", "images"), *rows], "<<>")


def _write_csv(path: Path, result: Evaluation) -> None:
    names = [f"'{name}" if name.startswith(_STARTS_A_FORMULA) else name for name in result.classes]
    with writing_to(path), atomic_file(path) as file:
        file.write(codecs.BOM_UTF8 + _as_cells([_CORNER, *names]) + b"\r\n")  # Excel needs the mark.
        for name, line in zip(names, _matrix_lines(result, ","), strict=True):
            file.write(_as_cells([name]) + f",{line}\r\n".encode())


def _as_cells(texts: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(texts)
    return line.getvalue().removesuffix("\r\n").encode(errors="backslashreplace")
