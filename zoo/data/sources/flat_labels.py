"""The labels of a flat folder, in each form in which those of ImageNet's validation set go around."""

import re
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zoo.card import imagenet
from zoo.card.class_names import listed
from zoo.data.sources.cells import whole_number
from zoo.data.sources.class_numbers import ClassList
from zoo.data.sources.groups import GroupColumn
from zoo.data.sources.labels import ASK_FOR_SEVERAL, LabelColumn, NumberedLabels
from zoo.data.sources.listing import Listing
from zoo.data.sources.table import open_table
from zoo.data.sources.walk import IMAGE_ENDINGS
from zoo.errors import ZooError
from zoo.system.storage import user_path
from zoo.system.text import read_text

_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})")
_VALIDATION_IMAGES = 50_000
_SYNSET_WITH_BOXES = re.compile(r"(n\d{8}) \d.*")


def read_flat_labels(positions: Sequence[int], classes: ClassList | None, listing: Listing) -> NumberedLabels:
    """Read those images' labels from ``--labels``. ImageNet's become synsets, whatever the file has."""
    options, skip = listing.options, listing.skip
    names = [listing[position].name for position in positions]
    path, column = user_path(options.labels), LabelColumn(str(options.labels), options, classes)
    stems = [_stem(name) for name in names]
    numbers = [int(match[1]) for stem in stems if (match := _VALIDATION_IMAGE.fullmatch(stem))]
    if path.name.endswith((".tar.gz", ".tgz", ".tar")):
        by_stem: dict[str, Any] = _by_line(path, _devkit_ground_truth(path), numbers, is_devkit=True)
    elif numbers and (lines := _single_words(path, options.encoding)):
        by_stem = _by_line(path, lines, numbers, is_devkit=path.name == _GROUND_TRUTH)
    else:
        by_stem = _from_table(path, dict(zip(stems, positions, strict=True)), column, listing.groups)
        by_stem = _usual_numbers_as_synsets(path, by_stem) if numbers else by_stem
    if not set(stems) & set(by_stem):
        raise ZooError(f"{path} has no label for any image, such as {names[0]}. Pass the labels of this set.")
    owners: dict[str, str] = {}
    for stem, name in zip(stems, names, strict=True):
        if stem in by_stem and owners.setdefault(stem, name) != name:
            raise ZooError(
                f"The label of {stem} in {path} fits both {owners[stem]} and {name}. Pack only "
                "its folder, or pass the list as the source and the folder as --root."
            )
    if unused := [stem for stem in by_stem if stem not in owners]:
        skip(f"{len(unused):,} labels in {path}", f"there is no image for {listed(unused, 3)}")
    for stem in stems:
        column.add(by_stem.get(stem))
    labels = column.read()
    if labels.label_sets is not None:
        raise ZooError(f"{options.labels} gives some images several classes, or none. {ASK_FOR_SEVERAL}")
    for row, problem in column.problems.items():
        skip(names[row], f"in {options.labels} {problem}")
    return labels


def _stem(name: str) -> str:
    name = name.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def _single_words(path: Path, encoding: str | None) -> list[str]:
    """Read the lines of a file that has nothing but a label on each. Any other file gives none."""
    text = read_text(path, encoding).strip()
    words = text.split()
    return words if len(words) == len(text.split("\n")) and "," not in words[-1] else []


def _from_table(
    path: Path, positions: dict[str, int], column: LabelColumn, groups: GroupColumn
) -> dict[str, Any]:
    """Read the label of each stem, and note the group of the image at its position."""
    by_stem: dict[str, Any] = {}
    table = open_table(path, column.options, positions.__contains__)
    groups.titles = table.titles
    column.name_columns(table.classes)
    for row in table.rows(lambda *_: None):  # Its image is reported.
        if _stem(row.path) in positions:
            groups.note(positions[_stem(row.path)], row.group)
        label = row.label[0] if table.keeps_label_arrays else row.label
        if isinstance(label, str):
            label = _SYNSET_WITH_BOXES.sub(r"\1", label)
        if by_stem.setdefault(_stem(row.path), label) != label:
            raise ZooError(
                f"{path}, line {row.line} gives {_stem(row.path)} a second label. If the files are in "
                f"subfolders, pass the list as the source, and the folder as --root. {ASK_FOR_SEVERAL}"
            )
    return by_stem


def _by_line(path: Path, lines: list[str], numbers: list[int], is_devkit: bool) -> dict[str, str]:
    """Take line n for the label of validation image n."""
    if numbers and len(lines) not in (_VALIDATION_IMAGES, max(numbers)):
        raise ZooError(
            f"{path} has {len(lines):,} labels, one a line, for images numbered up to {max(numbers):,}. "
            "Download it again."
        )
    by_stem = {f"ILSVRC2012_val_{number:08}": line for number, line in enumerate(lines, 1)}
    if not is_devkit:
        return _usual_numbers_as_synsets(path, by_stem, needs_zero=True)
    synsets = {str(one.devkit_id): one.synset for one in imagenet.classes()}
    if strays := set(lines) - set(synsets):
        raise ZooError(
            f"{path} holds {min(strays)!r}, but the devkit counts from 1 to 1000. Download it again."
        )
    return {stem: synsets[line] for stem, line in by_stem.items()}


def _usual_numbers_as_synsets(
    path: Path, by_stem: dict[str, str], needs_zero: bool = False
) -> dict[str, str]:
    numbers = {
        stem: number for stem, text in by_stem.items() if (number := whole_number(str(text))) is not None
    }
    if not numbers or len(numbers) < len(by_stem):
        return by_stem
    if max(numbers.values()) >= len(imagenet.classes()) or (needs_zero and min(numbers.values()) > 0):
        raise ZooError(
            f"The labels in {path} do not run from 0 to 999, and ImageNet has two orders that count "
            f"from 1. If this is the devkit's file, name it {_GROUND_TRUTH}. Otherwise pass synsets."
        )
    return {stem: imagenet.classes()[number].synset for stem, number in numbers.items()}


def _devkit_ground_truth(path: Path) -> list[str]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if Path(member.name).name == _GROUND_TRUTH and (file := archive.extractfile(member)):
                    return file.read(1 << 20).decode(errors="replace").split()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise ZooError(f"Cannot read {path} as an archive. Check the path, or download it again.") from error
    raise ZooError(f"{path} holds no {_GROUND_TRUTH}. Pass ILSVRC2012_devkit_t12.tar.gz.")
