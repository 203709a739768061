"""Writes predictions and evaluations as CSV files, a row at a time."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo.card import Card
from zoo.errors import ZooError
from zoo.formats.files import first_bytes
from zoo.scoring.evaluate import ScoredSet
from zoo.scoring.prediction import Predictions, task_of
from zoo.system.atomic import atomic_file
from zoo.system.private_paths import FileNames
from zoo.system.spreadsheets import CSV_START, csv_file, csv_line
from zoo.system.storage import writing_to
from zoo.tasks.classification import Evaluation
from zoo.tasks.metrics import Prediction

log = logging.getLogger(__name__)

_FIRST_COLUMNS = ("file", "label", "probability")
_TRUTH = "true_label"
_CORNER = "true \\ predicted"


def check_csv_path(path: Path) -> None:
    check_output(path, ",".join(_FIRST_COLUMNS))


def check_predictions_path(path: Path) -> None:
    """Refuse also a file that ``evaluate`` wrote, whose true labels may have been corrected by hand."""
    check_csv_path(path)
    if path.is_file() and _TRUTH.encode() in first_bytes(path).partition(b"\n")[0]:
        raise ZooError(f"Cannot write {path}: its column {_TRUTH} would be lost. Name a new file.")


def check_matrix_path(path: Path) -> None:
    check_output(path, _CORNER)


def check_output(path: Path, mark: str) -> None:
    """Refuse a path before the slow work. A file replaces only an earlier one of its kind, with that mark."""
    if path.is_file():
        if mark.encode() not in first_bytes(path):
            raise ZooError(f"Cannot write {path}: it exists, and holds no earlier results. Name a new file.")
    elif path.exists() or not path.parent.is_dir():
        raise ZooError(f"Cannot write {path}. Name a new file in a folder that exists.")


def write_predictions(
    path: Path,
    results: Iterable[tuple[Any, Predictions]],
    card: Card,
    top_k: int | None,
    root: Path | None,
) -> int:
    """Write a row for each image, and count them.

    ``top_k`` is what the results were made with, and ``root`` the folder that holds all the images.
    """
    listed = top_k or task_of(card).usual_top_k  # Without a number, all of an image's classes share a cell.
    further = range(2, 1 + min(listed or 0, len(card.classes)))
    header = [*_FIRST_COLUMNS, *(f"{title}_{rank}" for rank in further for title in _FIRST_COLUMNS[1:])]
    if card.novelty:
        header += ["novelty", "foreign"]
    count, name_of = 0, FileNames(root, path.parent)
    with csv_file(path, header) as write:
        for file, guesses in results:
            groups = [[guess] for guess in guesses] if listed else [guesses]
            cells = [name_of(str(file)), *(cell for group in groups for cell in _cells_of(group))]
            if guesses.novelty is not None:
                cells += [f"{guesses.novelty:.6f}", "yes" if guesses.is_foreign else "no"]
            write(cells)
            count += 1
    return count


def write_results(path: Path, scored: ScoredSet) -> None:
    has_commas = any("," in name for name in scored.metrics.card.classes)
    root = scored.root()
    name_of = FileNames(root, path.parent)
    with csv_file(path, [*_FIRST_COLUMNS, _TRUTH]) as write:
        for sample, truth, guesses in scored.metrics.results():
            # The file can be read as labels again, so the cell must show where each name ends.
            is_unclear = len(truth) > 1 and (has_commas or truth[0].startswith("["))
            cell = json.dumps(truth, ensure_ascii=False) if is_unclear else ",".join(truth)
            write([name_of(scored.dataset.file_name(sample)), *_cells_of(guesses), cell])
    if name_of.has_dropped_root:
        log.info(f"The paths in {path} start from {root}. To read it as data, pass that folder as --root.")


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
