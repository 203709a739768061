"""Lists a folder or tar archive of classes, or a flat one whose labels are in a file."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import tidy
from zoo.data.records.options import Options, PackReport
from zoo.data.sources.class_numbers import ClassList, can_be_label, number_labels, sorted_classes
from zoo.data.sources.flat_labels import read_flat_labels
from zoo.data.sources.layout import UNUSED, Layout, Place, find_layout, has_role
from zoo.data.sources.listing import Found, Item, Listing, all_of
from zoo.data.sources.walk import IMAGE_ENDINGS, Folder, Walker, subfolders
from zoo.data.sources.webdataset import SHARD_NAME
from zoo.errors import ZooError
from zoo.system.progress import progress
from zoo.system.storage import user_path

log = logging.getLogger(__name__)

# The files in which a WebDataset keeps each image's label
_SIDECARS = (".cls", ".json", ".txt")
_HOW_TO_UNSHARD = "Name the shards with a wildcard, as 'FOLDER/*.tar', and give each image a .cls file."
_HOW_TO_LABEL = (
    "Put the images into one subfolder for each class, or give `python -m zoo pack` their labels with "
    "--labels FILE: a list of file names and labels, or for ImageNet ILSVRC2012_devkit_t12.tar.gz, "
    "LOC_val_solution.csv or Caffe's val.txt."
)


def list_folders(
    source: Path, listing: Listing, given: ClassList | None, options: Options, report: PackReport
) -> Found:
    folders, counts = _walk(source, listing, report)
    if not options.labels:
        _question_shards(source, listing, folders, report)
    layout = find_layout(dict(zip(folders, counts, strict=True)))
    places = [layout.place(folder) for folder in folders]
    flat = _flat_roots(source, layout, places, counts, options)
    classes = given or _sibling_classes(source) or _own_classes(source, places, flat)

    labels = listing.finish()
    root_of = np.array([place.root for place in places], np.int8)[labels]
    labels[:] = _class_numbers(places, counts, classes, flat)[labels]
    is_flat = np.isin(root_of, flat) if flat else np.False_
    if flat:
        classes = _label_flat(listing, np.flatnonzero(is_flat), labels, classes, options, report)
    for position in np.flatnonzero((labels == UNUSED) & (root_of != UNUSED) & ~is_flat).tolist():
        _report_loose(listing[position].name, report)
    parts = [all_of(listing)[0][(labels != UNUSED) & (root_of == n)] for n in range(len(layout.roots))]
    return Found(labels, classes and classes.names, parts, is_sorted=True)


def _class_numbers(
    places: list[Place], counts: list[int], classes: ClassList | None, flat: list[int]
) -> NDArray[np.int32]:
    """Give the class number of each folder."""
    names = [
        place.name if count and place.root not in flat else ""
        for place, count in zip(places, counts, strict=True)
    ]
    used = sorted(set(names) - {""})
    numbers = dict(zip(used, classes.numbers(used), strict=True)) if classes else {}
    return np.array([numbers.get(name, UNUSED) for name in names], np.int32)


def _walk(source: Path, listing: Listing, report: PackReport) -> tuple[list[Folder], list[int]]:
    """List all folders, and how many files each has. For now, an item's label is its folder's place."""
    numbers: dict[Folder, int] = {}
    counts: Counter[int] = Counter()
    with progress(f"Listing {source.name}", None, "files") as advance:
        for entry in Walker(report.skip, report.passed_over).walk(source):
            number = numbers.setdefault(entry.folder, len(numbers))
            if entry.name:
                listing.add(Item("/".join((*entry.folder, entry.name)), *entry[2:]), number)
                counts[number] += 1
                advance(1)
    if not counts:
        raise ZooError(f"There are no images in {source}. Pass a folder with one subfolder for each class.")
    return list(numbers), [counts[number] for number in numbers.values()]


def _question_shards(source: Path, listing: Listing, folders: list[Folder], report: PackReport) -> None:
    """Question classes that look like the shards of a WebDataset."""
    innermost = [folder for folder in folders if folder]
    are_shards = all(SHARD_NAME.fullmatch(folder[-1]) for folder in innermost)
    sidecars = {ending for ending in _SIDECARS if report.passed_over[ending] >= len(listing) / 2}
    archives = [
        folder[-1] for folder in innermost if source.joinpath(*folder[:-1], f"{folder[-1]}.tar").exists()
    ]
    if innermost and (".cls" in sidecars or (archives and (are_shards or sidecars))):
        log.warning(
            f"Each archive or folder in {source} is taken for a class, such as {innermost[0][-1]}. "
            f"If they are the shards of a WebDataset, that is wrong. {_HOW_TO_UNSHARD}"
        )


def _flat_roots(
    source: Path, layout: Layout, places: list[Place], counts: list[int], options: Options
) -> list[int]:
    """Find the roots whose labels come from ``--labels``."""
    filled = (place for place, count in zip(places, counts, strict=True) if count)
    with_classes = {place.root for place in filled if place.name.lower() not in ("", "images")}
    flat = [root for root in range(len(layout.roots)) if root not in with_classes]
    if flat and not options.labels:
        raise ZooError(f"{source.joinpath(*layout.roots[flat[0]])} has no class folders. {_HOW_TO_LABEL}")
    return (flat or [len(layout.roots) - 1]) if options.labels else []


def _own_classes(source: Path, places: list[Place], flat: list[int]) -> ClassList | None:
    names = sorted_classes(place.name for place in places if place.name and place.root == 0 and 0 not in flat)
    return ClassList(names, f"the training set in {source}") if names else None


def _sibling_classes(source: Path) -> ClassList | None:
    """Read the classes of the training folder beside this one.

    A validation folder may lack classes, and must still number them as the training folder does.
    """
    source = source.absolute()
    if not has_role(source.name, "val") and not has_role(source.name, "test"):
        return None
    siblings = [one for one in source.parent.iterdir() if has_role(one.name, "train") and one.is_dir()]
    names = sorted_classes(map(tidy, subfolders(siblings[0]))) if len(siblings) == 1 else ()
    if not set(map(tidy, subfolders(source))) & set(names):
        return None
    log.info(f"Numbering the classes as in {siblings[0]}.")
    return ClassList(names, str(siblings[0]))


def _label_flat(
    listing: Listing,
    positions: NDArray[np.int64],
    labels: NDArray[np.int32],
    classes: ClassList | None,
    options: Options,
    report: PackReport,
) -> ClassList | None:
    """Fill in ``labels``, and give the classes that they count in."""
    names = [listing[position].name for position in positions.tolist()]
    texts = read_flat_labels(
        user_path(options.labels or ""), names, options.columns, options.encoding, report.skip
    )
    distinct = Counter(text for text in texts if text and (classes or can_be_label(text)))
    numbers, classes = number_labels(distinct, classes, str(options.labels))
    number_of = dict(zip(distinct, numbers, strict=True))
    for position, name, text in zip(positions, names, texts, strict=True):
        if text in number_of:
            labels[position] = number_of[text]
        else:
            report.skip(name, f"{options.labels} has no label for it" + (f" but {text}" if text else ""))
    return classes


def _report_loose(name: str, report: PackReport) -> None:
    if name.lower().endswith(IMAGE_ENDINGS):
        report.skip(name, "it is in no class folder")
    else:
        report.passed_over["other"] += 1
