"""Writes an audit as a file of corrections, and as a page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from zoo.data.corrections import classes_of
from zoo.data.sources.corrections import COLUMNS, REMOVE
from zoo.diagnostics.audit.findings import DUPLICATE, LABEL, OUTLIER, Audit, Finding
from zoo.errors import ZooError
from zoo.scoring.report import write_page
from zoo.scoring.report.gallery import Figure, Line, add_pictures
from zoo.scoring.tables import check_output
from zoo.system.private_paths import FileNames, without_folders
from zoo.system.spreadsheets import CSV_START, csv_file, csv_line

# The pictures of each problem, and the further ones that all classes share
_FOR_A_PROBLEM, _FOR_ALL_CLASSES = 400, 600


class Row(NamedTuple):
    file: str
    problem: str
    label: str
    suggested: str
    score: str


def check_corrections_path(path: Path) -> None:
    if path.is_file():
        raise ZooError(
            f"Cannot write {path}: it exists, and may hold your edits. Name a new file, or delete it."
        )
    check_output(path, ",".join(COLUMNS))


def rows_of(audit: Audit, folder: Path | None = None) -> Iterator[Row]:
    """Give a row for each finding, with paths for a file that is written into ``folder``."""
    data, classes = audit.data, classes_of(audit.data)
    shortened = FileNames(audit.root, folder)
    for one in audit.findings:
        suggested = ""
        if one.labels is not None and one.is_safe:
            suggested = classes.as_cell(one.labels)
        elif one.original not in (None, one.sample):
            suggested = f"{REMOVE} copy of {shortened(data.file_name(one.original))}"
        label = classes.as_cell(data.labels_of(one.sample))
        yield Row(shortened(data.file_name(one.sample)), one.problem, label, suggested, f"{one.score:.4f}")


def write_corrections(path: Path, audit: Audit) -> None:
    with csv_file(path, COLUMNS) as write:
        for row in rows_of(audit, path.parent):
            write(row)


def write_report(path: Path, audit: Audit) -> None:
    data, names = audit.data, classes_of(audit.data).names
    for_a_class = max(1, _FOR_ALL_CLASSES // len(names))
    gallery, totals, suggested = [], Counter[str](), [Counter[int]() for _ in names]
    for finding, row in zip(audit.findings, rows_of(audit), strict=True):
        labels = data.labels_of(finding.sample)
        of_classes = [f"class-{label}" for label in labels]
        totals.update([finding.problem, *of_classes, *(f"{finding.problem}-{label}" for label in labels)])
        for label in labels:
            suggested[label].update(set(finding.labels or ()) - set(labels))
        if totals[finding.problem] <= _FOR_A_PROBLEM or any(totals[one] <= for_a_class for one in of_classes):
            caption = _caption(audit, finding, names)
            correction = csv_line(_as_marked(row, finding, audit)).decode()
            gallery.append(
                Figure(finding.sample, row.file, caption, [finding.problem, *of_classes], None, correction)
            )
    add_pictures(gallery, data)
    contents = {
        "data": without_folders(data.title),
        "audit": audit,
        "unreadable": [
            without_folders(f"{name}: {why}", audit.root) for name, why in audit.unreadable.items()
        ],
        "names": names,
        "sizes": data.class_sizes(len(names)).tolist(),
        "totals": totals,
        "suggested": suggested,
        "gallery": gallery,
        "start_of_csv": (CSV_START + csv_line(COLUMNS)).decode(),
    }
    write_page(path, "audit.html", contents)


def _as_marked(row: Row, finding: Finding, audit: Audit) -> Row:
    """Give the correction that someone asks for by marking a finding on the page."""
    if finding.labels is not None:
        return row._replace(suggested=classes_of(audit.data).as_cell(finding.labels))
    return row._replace(suggested=REMOVE) if finding.problem == OUTLIER else row


def _caption(audit: Audit, finding: Finding, names: Sequence[str]) -> list[Line]:
    own = [(names[label], None) for label in audit.data.labels_of(finding.sample)]
    labelled = Line("Labelled", own or [("nothing", None)])
    if finding.problem == LABEL:
        suggested = [(names[label], None) for label in finding.labels or ()] or [("nothing", None)]
        return [labelled, Line("Looks like", suggested, is_wrong=True), Line(f"Score {finding.score:.2f}")]
    if finding.problem != DUPLICATE:
        return [labelled, Line(f"Outlier, score {finding.score:.2f}", is_wrong=True)]
    if finding.original == finding.sample:
        return [labelled, Line("Duplicate: the one to keep with this label")]
    return [labelled, Line("Duplicate: a copy to remove", is_wrong=True)]
