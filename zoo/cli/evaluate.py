"""``python -m zoo evaluate``"""

import json
from pathlib import Path
from typing import Any

import click

from zoo.cli.options import csv_option, device_option, json_option, model_options
from zoo.cli.output import echo_json, echo_table
from zoo.diagnostics.runs import validation_set_of
from zoo.errors import ZooError
from zoo.importing.trained import import_trained
from zoo.scoring.evaluation import Evaluation, MultiLabelEvaluation, class_scores
from zoo.scoring.figures import ClassScore
from zoo.scoring.tables import check_matrix_path, matrix_lines, write_matrix
from zoo.system.storage import user_path

_ROWS_SHOWN = 20
_NO_MATRIX = "A multi-label model has no confusion matrix. --report lists the classes that it confuses."


@click.command()
@model_options
@click.argument("data", nargs=-1)
@click.option("--batch-size", default=32, show_default=True, type=click.IntRange(1))
@click.option(
    "--report",
    type=click.Path(path_type=Path),
    metavar="FILE.html",
    help="Write a page about where it fails.",
)
@csv_option
@click.option(
    "--confusion", type=click.Path(path_type=Path), metavar="FILE.csv", help="Write the whole matrix."
)
@device_option
@json_option
def evaluate(
    data: tuple[str, ...],
    batch_size: int,
    report: Path | None,
    csv_path: Path | None,
    confusion: Path | None,
    device: str,
    as_json: bool,
    **source: Any,
) -> None:
    """Score a model on labelled images.

    DATA is .rec files, or whatever `pack` takes, such as a folder with a subfolder for each class. For a
    run's folder it may be left out: its best checkpoint is then scored on its own validation set.
    """
    if confusion:
        check_matrix_path(confusion)
    if confusion and csv_path and confusion.resolve() == csv_path.resolve():
        raise ZooError("--csv and --confusion write two files. Give each its own name.")
    model = import_trained(**source).to(device)
    if confusion and model.thresholds:
        raise ZooError(_NO_MATRIX)
    images = data or validation_set_of(user_path(source["definition"]), bool(model.thresholds))
    result = model.evaluate(images, batch_size, csv=csv_path, report=report)
    if isinstance(result, MultiLabelEvaluation):
        (_echo_multi_label_as_json if as_json else _describe_multi_label)(result)
    else:
        (_echo_as_json if as_json else _describe)(result)
    if confusion and not isinstance(result, Evaluation):
        raise ZooError(_NO_MATRIX)
    if confusion and isinstance(result, Evaluation):
        write_matrix(confusion, result)
    for path in filter(None, (csv_path, report)):
        click.echo(f"Wrote {path}.", err=as_json)


def _as_json(score: ClassScore, **more: float | None) -> dict[str, Any]:
    shares = {key: getattr(score, key) if score.occurs else None for key in ("precision", "recall", "f1")}
    return {"label": score.label, "name": score.name, "samples": score.images, **more, **shares}


def _echo_as_json(result: Evaluation) -> None:
    figures = {key: getattr(result, key) for key in ("top1", "top5", "samples", "unreadable")}
    rows = [_as_json(one, accuracy=one.recall if one.images else None) for one in class_scores(result)]
    without_end = json.dumps({**figures, "per_class": rows, "confusion": []}).removesuffix("]}")
    click.echo(without_end, nl=False)
    for number, line in enumerate(matrix_lines(result, ", ")):
        click.echo(f"{', ' if number else ''}[{line}]", nl=False)
    click.echo("]}")


def _echo_multi_label_as_json(result: MultiLabelEvaluation) -> None:
    figures = {key: getattr(result, key) for key in ("map", "exact_match", "samples", "unreadable")}
    rows = [
        _as_json(one, average_precision=one.average_precision, threshold=one.threshold)
        for one in class_scores(result)
    ]
    echo_json({**figures, "per_class": rows})


def _describe(result: Evaluation) -> None:
    click.echo(f"top-1 {result.top1:.2%}  top-5 {result.top5:.2%}  {_scope(result)}\n")
    rows = list(map(_cells, _weakest(result)))
    echo_table([("label", "class", "images", "precision", "recall", "F1"), *rows], "><>>>>")
    (_describe_matrix if len(result.labels) <= _ROWS_SHOWN else _describe_mistakes)(result)


def _describe_multi_label(result: MultiLabelEvaluation) -> None:
    click.echo(f"mAP {result.map:.2%}  exact match {result.exact_match:.2%}  {_scope(result)}\n")
    rows = [
        (*_cells(one), f"{one.average_precision:.1%}", f"{one.threshold:.3f}") for one in _weakest(result)
    ]
    header = ("label", "class", "images", "precision", "recall", "F1", "AP", "threshold")
    echo_table([header, *rows], "><>>>>>>")


def _scope(result: Evaluation | MultiLabelEvaluation) -> str:
    lacking = f", WITHOUT {len(result.unreadable):,} that cannot be read" if result.unreadable else ""
    return f"on {result.samples:,} images{lacking}"


def _weakest(result: Evaluation | MultiLabelEvaluation) -> list[ClassScore]:
    """Choose the classes to show, and say so if they are not all."""
    scores = [one for one in class_scores(result) if one.images]
    if len(scores) <= _ROWS_SHOWN:
        return scores
    click.echo(f"The {_ROWS_SHOWN} weakest of {len(scores):,} classes; --json has all.")
    return sorted(scores, key=lambda one: one.f1)[:_ROWS_SHOWN]


def _cells(score: ClassScore) -> tuple[str, ...]:
    precision = f"{score.precision:.1%}" if score.guessed else "-"
    return (
        str(score.label),
        score.name,
        f"{score.images:,}",
        precision,
        f"{score.recall:.1%}",
        f"{score.f1:.1%}",
    )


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
