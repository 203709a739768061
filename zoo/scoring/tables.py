"""Writes predictions and evaluations as CSV files, a row at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo.card import Card
from zoo.errors import ZooError
from zoo.scoring.evaluation import Evaluation
from zoo.scoring.outcomes import Outcomes
from zoo.scoring.prediction import USUAL_GUESSES, Prediction
from zoo.system.atomic import atomic_file
from zoo.system.spreadsheets import CSV_START, csv_file, csv_line
from zoo.system.storage import reading, writing_to

_FIRST_COLUMNS = ("file", "label", "probability")
_CORNER = "true \\ predicted"
_WITHIN_START = 400


def check_csv_path(path: Path) -> None:
    check_output(path, ",".join(_FIRST_COLUMNS))


def check_matrix_path(path: Path) -> None:
    check_output(path, _CORNER)


def check_output(path: Path, mark: str) -> None:
    """Refuse a path before the slow work. A file replaces only an earlier one of its kind, with that mark."""
    may_write = not path.exists() and path.parent.is_dir()
    if path.is_file():
        with reading(path), path.open("rb") as file:
            may_write = mark.encode() in file.read(_WITHIN_START)
        if not may_write:
            raise ZooError(f"Cannot write {path}: it exists, and holds no earlier results. Name a new file.")
    if not may_write:
        raise ZooError(f"Cannot write {path}. Name a new file in a folder that exists.")


def write_predictions(
    path: Path, results: Iterable[tuple[Any, list[Prediction]]], card: Card, top_k: int | None
) -> int:
    """Write a row for each image, and count them. ``top_k`` is what the results were made with."""
    is_one_cell = bool(card.thresholds) and top_k is None
    further = range(2, 1 + (0 if is_one_cell else min(top_k or USUAL_GUESSES, len(card.classes))))
    header = [*_FIRST_COLUMNS, *(f"{title}_{rank}" for rank in further for title in _FIRST_COLUMNS[1:])]
    count = 0
    with csv_file(path, header) as write:
        for file, guesses in results:
            groups = [guesses] if is_one_cell else [[guess] for guess in guesses]
            write([str(file), *(cell for group in groups for cell in _cells_of(group))])
            count += 1
    return count


def write_verdicts(path: Path, outcomes: Outcomes) -> None:
    with csv_file(path, [*_FIRST_COLUMNS, "true_label"]) as write:
        for sample, truth, guesses in outcomes.verdicts():
            write([outcomes.source.file_name(sample), *_cells_of(guesses), ",".join(truth)])


def write_matrix(path: Path, result: Evaluation) -> None:
    with writing_to(path), atomic_file(path) as file:
        file.write(CSV_START + csv_line([_CORNER, *result.classes]))
        for name, line in zip(result.classes, matrix_lines(result, ","), strict=True):
            file.write(csv_line([name]).removesuffix(b"\r\n") + f",{line}\r\n".encode())


def matrix_lines(result: Evaluation, separator: str) -> Iterator[str]:
    """Give the confusion matrix as text, a row at a time."""
    counts: dict[int, dict[int, int]] = defaultdict(dict)
    for (row, column), count in result.pairs.items():
        counts[row][column] = count
    for row in range(len(result.labels)):
        cells = ["0"] * len(result.labels)
        for column, count in counts[row].items():
            cells[column] = str(count)
        yield separator.join(cells)


def _cells_of(guesses: Sequence[Prediction]) -> tuple[str, str]:
    """Give the names between commas, and the probability of the least certain."""
    probability = f"{min(guess.probability for guess in guesses):.6f}" if guesses else ""
    return ",".join(guess.label for guess in guesses), probability
