"""Lists a folder or tar archive of classes, or a flat one whose labels are in a file."""

import logging
from array import array
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import tidy
from zoo.data.sources.class_numbers import ClassList, sorted_classes
from zoo.data.sources.flat_labels import read_flat_labels
from zoo.data.sources.labels import UNUSED, NumberedLabels
from zoo.data.sources.layout import ClassFolder, find_roots, has_role
from zoo.data.sources.listing import Found, Item, Listing
from zoo.data.sources.options import SourceOptions
from zoo.data.sources.walk import IMAGE_ENDINGS, Folder, Walker, subfolders
from zoo.data.sources.webdataset import SHARD_NAME
from zoo.errors import ZooError
from zoo.system.progress import progress

log = logging.getLogger(__name__)

# The files in which a WebDataset keeps each image's label
_SIDECARS = (".cls", ".json", ".txt")
_HOW_TO_UNSHARD = "For a WebDataset, pass its archives, as 'FOLDER/*.tar', with a .cls file for each image."
_HOW_TO_LABEL = (
    "Put the images into one subfolder for each class, or give `python -m zoo pack` their labels with "
    "--labels FILE: a list of file names and labels, or for ImageNet ILSVRC2012_devkit_t12.tar.gz, "
    "LOC_val_solution.csv or Caffe's val.txt."
)


def list_folders(source: Path, listing: Listing) -> Found:
    options = listing.options
    folders, folder_of = _walk(source, listing)
    counts = np.bincount(folder_of, minlength=len(folders)).tolist()
    if not options.labels:
        _question_shards(source, listing, folders)
    roots = find_roots(dict(zip(folders, counts, strict=True)))
    places = [ClassFolder.of(folder, roots) for folder in folders]
    flat = _flat_roots(source, roots, places, counts, options)
    classes = listing.labels.given or _sibling_classes(source) or _own_classes(source, places, flat)

    root_of = np.array([place.root for place in places], np.int8)[folder_of]
    numbers = _class_numbers(places, counts, classes, flat)[folder_of]
    names = classes.names if classes else None
    is_flat = np.isin(root_of, flat)
    if flat:
        numbers[is_flat], names = read_flat_labels(np.flatnonzero(is_flat).tolist(), classes, listing)[:2]
    for position in np.flatnonzero((numbers == UNUSED) & (root_of != UNUSED) & ~is_flat).tolist():
        _report_loose(listing[position].name, listing)
    root_of[numbers == UNUSED] = UNUSED
    parts = [np.flatnonzero(root_of == root).astype(np.int32) for root in range(len(roots))]
    return Found(NumberedLabels(numbers, names), parts, is_sorted=True)


def _class_numbers(
    places: list[ClassFolder], counts: list[int], classes: ClassList | None, flat: list[int]
) -> NDArray[np.int32]:
    """Give the class number of each folder."""
    names = [
        place.name if count and place.root not in flat else ""
        for place, count in zip(places, counts, strict=True)
    ]
    used = sorted(set(names) - {""})
    numbers = dict(zip(used, classes.numbers(used), strict=True)) if classes else {}
    return np.array([numbers.get(name, UNUSED) for name in names], np.int32)


def _walk(source: Path, listing: Listing) -> tuple[list[Folder], NDArray[np.int32]]:
    """List all files. It gives the folders, and for each file the place of its own among them."""
    numbers: dict[Folder, int] = {}
    folder_of, walker = array("i"), Walker(listing.skip, listing.passed_over)
    with progress(f"Listing {source.name}", None, "files") as advance:
        for entry in walker.walk(source):
            number = numbers.setdefault(entry.folder, len(numbers))
            if entry.name:
                listing.add(Item("/".join((*entry.folder, entry.name)), *entry[2:]))
                folder_of.append(number)
                advance(1)
    if walker.unread_tables and not listing.options.labels:
        raise ZooError(
            f"The labels may be those of {walker.unread_tables[0]}, and not the folders' names. Unpack an "
            "archive, or pass a Parquet file itself. If the folders are the classes, remove that table."
        )
    if not folder_of:
        raise ZooError(f"There are no images in {source}. Pass a folder with one subfolder for each class.")
    listing.finish()
    return list(numbers), np.frombuffer(folder_of, np.int32)


def _question_shards(source: Path, listing: Listing, folders: list[Folder]) -> None:
    """Refuse or question classes that look like the shards of a WebDataset."""
    innermost = [folder for folder in folders if folder]
    if not innermost:
        return
    are_shards = all(SHARD_NAME.fullmatch(folder[-1]) for folder in innermost)
    sidecars = {ending for ending in _SIDECARS if listing.passed_over[ending] >= len(listing) / 2}
    has_archives = any(source.joinpath(*one[:-1], f"{one[-1]}.tar").exists() for one in innermost)
    if len(innermost) == 1 and sidecars - {".txt"}:
        raise ZooError(
            f"All images of {source} are in {innermost[0][-1]}, and the files beside them are not read as "
            f"labels. {_HOW_TO_UNSHARD}"
        )
    if ".cls" in sidecars and are_shards:
        raise ZooError(
            f"{innermost[0][-1]} and the others in {source} are shards and no classes, and the .cls files in "
            f"them are not read as labels. {_HOW_TO_UNSHARD}"
        )
    if ".cls" in sidecars or (has_archives and (are_shards or sidecars)):
        log.warning(
            f"Each archive or folder in {source} is taken for a class, such as {innermost[0][-1]}. "
            f"If they are the shards of a WebDataset, that is wrong. {_HOW_TO_UNSHARD}"
        )


def _flat_roots(
    source: Path, roots: list[Folder], places: list[ClassFolder], counts: list[int], options: SourceOptions
) -> list[int]:
    """Find the roots whose labels come from ``--labels``."""
    filled = (place for place, count in zip(places, counts, strict=True) if count)
    with_classes = {place.root for place in filled if place.name.lower() not in ("", "images")}
    flat = [root for root in range(len(roots)) if root not in with_classes]
    if flat and not options.labels:
        raise ZooError(f"{source.joinpath(*roots[flat[0]])} has no class folders. {_HOW_TO_LABEL}")
    return (flat or [len(roots) - 1]) if options.labels else []


def _own_classes(source: Path, places: list[ClassFolder], flat: list[int]) -> ClassList | None:
    names = sorted_classes(place.name for place in places if place.name and place.root == 0 and 0 not in flat)
    return ClassList(names, f"the training set in {source}") if names else None


def _sibling_classes(source: Path) -> ClassList | None:
    """Read the classes of the training folder beside this one.

    A validation folder may lack classes, and must still number them as the training folder does.
    """
    source = source.absolute()
    if not has_role(source.name, "val", "test"):
        return None
    siblings = [one for one in source.parent.iterdir() if has_role(one.name, "train") and one.is_dir()]
    names = sorted_classes(map(tidy, subfolders(siblings[0]))) if len(siblings) == 1 else ()
    if not set(map(tidy, subfolders(source))) & set(names):
        return None
    log.info(f"Numbering the classes as in {siblings[0]}.")
    return ClassList(names, str(siblings[0]))


def _report_loose(name: str, listing: Listing) -> None:
    if name.lower().endswith(IMAGE_ENDINGS):
        listing.skip(name, "it is in no class folder")
    else:
        listing.passed_over["other"] += 1
