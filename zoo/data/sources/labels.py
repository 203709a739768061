"""Says what a column of labels means, for every container: table, data frame, Parquet, JSON and array."""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card import CLASSIFICATION, MULTI_LABEL
from zoo.card.class_names import are_just_numbers, listed, tidy
from zoo.data.sources.cells import Cell, as_cell, is_number, texts_in, whole_number
from zoo.data.sources.class_numbers import ClassList, check_highest, classes_named_by
from zoo.data.sources.options import SourceOptions
from zoo.errors import ZooError

log = logging.getLogger(__name__)

UNUSED = -1
# Every record of a multi-label set holds four bytes for each class.
MOST_FLAGS = 50_000
ASK_FOR_SEVERAL = (
    "If an image may have several classes, pass --multi-label, or multi_label=True in a script, "
    "or data.multi_label=true in training."
)
# Up to this share of images with rows that disagree are slips, rather than a row for each label.
_STRAY_ROWS = 0.1
_MINUS_ONE = 255  # As a byte
_FILLER = re.compile(r"-1(\.0*)?")


class NumberedLabels(NamedTuple):
    """``numbers`` has each row's class number, or UNUSED. In a multi-label set, a place in ``label_sets``."""

    numbers: NDArray[np.int32]
    classes: tuple[str, ...] | None
    label_sets: Sequence[Sequence[int]] | None = None
    # The classes of a multi-label set
    width: int = 0

    @property
    def task(self) -> str:
        return CLASSIFICATION if self.label_sets is None else MULTI_LABEL

    def classes_of(self, number: int) -> Sequence[int]:
        return [number] if self.label_sets is None else self.label_sets[number]

    def of_rows(self, rows: Any) -> NDArray[Any]:
        """Give the labels of those rows as a ``Dataset`` has them."""
        if self.label_sets is None:
            return self.numbers[rows]
        return flags_of(self.label_sets, self.width)[self.numbers[rows]]

    def as_multi_label(self) -> "NumberedLabels":
        if self.label_sets is not None:
            return self
        highest = int(self.numbers.max())
        width = flag_count([len(self.classes) - 1 if self.classes else highest])
        return self._replace(label_sets=[[number] for number in range(highest + 1)], width=width)


class LabelColumn:
    """Takes one label for each row. Only the whole column shows what they mean, and ``read`` says so.

    ``origin`` names the source in messages. ``given`` are classes whose numbering must be followed.
    ``known`` are a model's, which tell that a text such as "1" or "a, b" is the name of one.
    """

    def __init__(
        self, origin: str, options: SourceOptions, given: ClassList | None = None, known: Sequence[str] = ()
    ) -> None:
        self.origin, self.options, self.given = origin, options, given
        # With neither, the labels decide.
        self._is_multi_label = bool(options.multi_label)
        self._is_single_label = options.multi_label is False
        self._separator = (options.label_separator or ",") if options.multi_label else None
        self._known = () if are_just_numbers(known) else tuple(known)
        self._names = set(given.names if given else self._known)
        # What the container calls its class numbers
        self.titles: tuple[str, ...] | None = None
        self._has_class_columns = False
        # After ``read``, why each row that cannot be used is left out
        self.problems: dict[int, str] = {}
        self._cells: dict[Cell, int] = {}
        self._place_of_text: dict[str, int] = {}
        self._places, self._images = array("i"), array("q")

    def name_columns(self, titles: tuple[str, ...] | None) -> None:
        """Say that each row has a yes or no for each of these classes, if there are any."""
        if titles:
            self.titles, self._has_class_columns = titles, True

    def add(self, value: Any, image: object = None) -> None:
        """Add a row. Rows with the same ``image`` may each give one of its classes."""
        if not isinstance(value, str):
            place = self._cells.setdefault(as_cell(value), len(self._cells))
        elif value in self._place_of_text:
            place = self._place_of_text[value]
        else:
            cell = value if value in self._names else as_cell(value, self._separator)
            place = self._place_of_text[value] = self._cells.setdefault(cell, len(self._cells))
        self._places.append(place)
        self._images.append(0 if image is None else hash(image))

    def read(self) -> NumberedLabels:
        """Decide between class numbers, names, lists of either, and rows with a yes or no for each class.

        The set is multi-label if that was asked for, or if any image has not exactly one class.
        """
        if self._holds_names_that_look_like_lists():
            written = {place: text for text, place in self._place_of_text.items()}
            self._cells = {tidy(written[place]): place for place in self._cells.values()}
        places = np.array(self._places, np.int32)
        counts = dict(zip(self._cells, np.bincount(places).tolist(), strict=True))
        width = self._width_of_flags(counts)
        readings = self._read_flags(counts, width) if width else self._read_lists(counts)
        is_bad = np.array([isinstance(reading, str) for reading in readings], bool)[places]
        self.problems = {row: str(readings[places[row]]) for row in np.flatnonzero(is_bad).tolist()}
        if is_bad.all():
            raise ZooError(
                f"No row of {self.origin} can be used: {self.problems.get(0, 'there is none')}. "
                f"Give each image a class name or number. {ASK_FOR_SEVERAL}"
            )
        usable = {place: texts for place, texts in enumerate(readings) if not isinstance(texts, str)}
        text_counts = Counter[str]()
        for texts, count in zip(readings, counts.values(), strict=True):
            text_counts.update({} if isinstance(texts, str) else dict.fromkeys(texts, count))
        number_of, classes = self._number(text_counts, width)

        label_sets = [sorted({number_of[text] for text in usable.get(n, ())}) for n in range(len(counts))]
        has_several = self._is_multi_label or any(len(label_sets[place]) != 1 for place in usable)
        places[is_bad] = UNUSED
        if not self._is_single_label:
            has_several |= self._merge_rows(places, label_sets, has_several)
        has_one_at_most = max(map(len, label_sets)) < 2
        if has_one_at_most and not self._is_single_label:
            self._refuse_combinations(list(text_counts))
        if not has_several:
            firsts = np.array([*(min(labels, default=UNUSED) for labels in label_sets), UNUSED], np.int32)
            return NumberedLabels(firsts[places], classes)
        if self._is_multi_label and self._place_of_text and not width and has_one_at_most:
            log.warning(
                f"No image of {self.origin} has more than one class. If something other than a comma stands "
                "between the classes in a cell, name it with --label-separator."
            )
        highest = [len(classes) - 1] if classes else [width - 1, *number_of.values()]
        return NumberedLabels(places, classes, label_sets, flag_count(highest))

    @property
    def _is_all_text(self) -> bool:
        return len(set(self._place_of_text.values())) == len(self._cells)

    def _holds_names_that_look_like_lists(self) -> bool:
        """Recognise ranges such as (0, 2) and (4, 6), and any list if each image is to have one class."""
        if self._is_multi_label or not self._is_all_text:
            return False
        lists = [texts_in(cell) for cell in self._cells if not isinstance(cell, str)]
        if self._is_single_label and any(isinstance(cell, tuple) and len(cell) > 1 for cell in self._cells):
            return True
        if not lists or not all(len(one) == 2 and all(map(is_number, one)) for one in lists):
            return False
        ranges = [[float(end.replace(",", ".")) for end in one] for one in lists]
        are_rising = all(0 <= low < high for low, high in ranges)
        # Ranges have more different ends than there are ranges. Pairs of classes use the same few again.
        has_own_ends = len(ranges) < len(np.unique(ranges))
        return are_rising and has_own_ends

    def _width_of_flags(self, counts: Mapping[Cell, int]) -> int:
        """Count the classes if the rows have a yes or no for each. Otherwise it gives 0."""
        if self.titles and self._has_class_columns:
            return len(self.titles)
        rows = {cell: count for cell, count in counts.items() if isinstance(cell, bytes)}
        widths = Counter[int]()
        for cell, count in rows.items():
            widths[len(cell)] += count
        width, count = max(widths.items(), key=lambda pair: pair[1], default=(0, 0))
        if width < 2 or (self.titles and len(self.titles) != width):
            return 0
        share = count / (len(self._places) - counts.get("", 0))
        if any(_MINUS_ONE in cell for cell in rows):  # Beside 0, it fills up a list of class numbers.
            return width if share == 1 and not any(0 in cell for cell in rows) else 0
        # Among lists of other lengths, [0, 1] is two class numbers, which [0, 1, 1] cannot be.
        return width if share == 1 or (share > 0.5 and width > 2) else 0

    def _read_flags(self, counts: Mapping[Cell, int], width: int) -> list[list[str] | str]:
        """Give the class numbers that each cell says yes to, or the reason why it cannot be used."""
        # CelebA writes -1 for no. Beside 0, as in CheXpert, it means "uncertain".
        rows = {cell: count for cell, count in counts.items() if isinstance(cell, bytes)}
        with_zero = sum(count for cell, count in rows.items() if 0 in cell)
        only_minus_one = sum(count for cell, count in rows.items() if _MINUS_ONE in cell and 0 not in cell)
        no = _MINUS_ONE if only_minus_one > with_zero else 0
        readings: list[list[str] | str] = []
        for cell in counts:
            if isinstance(cell, bytes) and len(cell) == width and {no, 1}.issuperset(cell):
                readings.append([*map(str, np.flatnonzero(np.frombuffer(cell, np.int8) == 1).tolist())])
                continue
            problem = f"its labels, {_shown(cell)}, are not a 0 or 1 for each of {width} classes"
            if self._has_class_columns and not self._is_multi_label and isinstance(cell, tuple):
                raise ZooError(
                    f"{self.origin} seems to have a column for each class, but one row has {_shown(cell)}. "
                    "Correct or remove that row. If just one column holds the labels, title it 'label'."
                )
            readings.append(problem if cell else "it has no label")
        return readings

    def _read_lists(self, counts: Mapping[Cell, int]) -> list[list[str] | str]:
        """Give the names or class numbers in each cell, or the reason why it cannot be used."""
        are_rows = len({len(cell) for cell in counts if not isinstance(cell, str)}) == 1
        readings: list[list[str] | str] = []
        for cell in counts:
            texts = [text for text in texts_in(cell) if text]
            if not isinstance(cell, str) and len(cell) > 1:
                texts = [text for text in texts if text in self._names or not _FILLER.fullmatch(text)]
            if cell == "" and not self._is_multi_label:
                readings.append("it has no label")
            elif not all(map(self._can_be_label, texts)):
                readings.append(f"the label {_shown(cell)} is no class number")
            elif are_rows and len(set(texts)) < len(texts) and all(map(is_number, texts)):
                raise ZooError(
                    f"The labels {_shown(cell)} in {self.origin} are neither a 0 or 1 for each class, nor "
                    "different class numbers that are filled up with -1. Write them in one of those ways."
                )
            else:
                readings.append(texts)
        return readings

    def _can_be_label(self, text: str) -> bool:
        """Say whether it is a name or a class number, which -1 and 0.5 are not."""
        if is_number(text):
            return text in self._names or whole_number(text) is not None
        return not text.startswith("\0")

    def _number(self, counts: Counter[str], width: int) -> tuple[dict[str, int], tuple[str, ...] | None]:
        """Give the class number of each text, and the classes if they have names."""
        given, titles = self.given, self.titles
        numbers = {text: number for text in counts if (number := whole_number(text)) is not None}
        highest, are_numbers = max(numbers.values(), default=0), len(numbers) == len(counts)
        if are_numbers and (titles or width):
            if titles:
                check_highest(highest, ClassList(titles, self.origin))
            if not given:
                return numbers, titles
            if titles and not are_just_numbers(titles):
                places = given.numbers([titles[number] for number in numbers.values()])
                return dict(zip(numbers, places, strict=True)), given.names
            check_highest(highest, given)
            return numbers, given.names
        if not given and self._known and self._is_all_text and self._names.issuperset(counts):
            given = ClassList(self._known, "the model")
        # Numbers are class numbers, unless the given classes are named by those numbers.
        if are_numbers and not (given and self._names.issuperset(counts)):
            check_highest(highest, given)
            return numbers, given.names if given else None
        classes = given or classes_named_by(counts, self.origin)
        return dict(zip(counts, classes.numbers(list(counts)), strict=True)), classes.names

    def _merge_rows(self, places: NDArray[np.int32], label_sets: list[list[int]], is_sure: bool) -> bool:
        """Give an image's first row the classes of its further rows, and say whether that was done."""
        images = np.frombuffer(self._images, np.int64)
        rows = np.flatnonzero((images != 0) & (places != UNUSED))
        _, firsts, groups = np.unique(images[rows], return_index=True, return_inverse=True)
        disputed = np.unique(groups[places[rows] != places[rows[firsts]][groups]])
        if not len(disputed) or (not is_sure and len(disputed) <= _STRAY_ROWS * len(firsts)):
            return False
        merged: dict[int, set[int]] = {}
        for position in np.flatnonzero(np.isin(groups, disputed)):
            row, first = rows[position], rows[firsts[groups[position]]]
            merged.setdefault(first, set()).update(label_sets[places[row]])
            places[row] = UNUSED
        for first, labels in merged.items():
            places[first] = len(label_sets)
            label_sets.append(sorted(labels))
        if not is_sure:
            log.warning(
                f"{len(merged):,} images of {self.origin} have several rows with different labels, "
                "so the set is multi-label. If each image has one class, remove the wrong rows."
            )
        return True

    def _refuse_combinations(self, names: Sequence[str]) -> None:
        """Refuse names such as "a,b" that are made of other classes."""
        parts_of = {name: set(re.split(r" ?[,;|] ?", name)) for name in names if name not in self._names}
        uses = Counter(part for parts in parts_of.values() for part in parts)
        compounds = [name for name, parts in parts_of.items() if len(parts) > 1]
        combined = [name for name in compounds if parts_of.keys() >= parts_of[name]]
        if all(uses[part] > 1 for name in compounds for part in parts_of[name]):
            combined = compounds
        if not combined:
            return
        separator = next(mark for mark in combined[0] if mark in ",;|")
        remedy = ASK_FOR_SEVERAL
        if separator != ",":
            remedy = f"If they are, pack them with --multi-label --label-separator '{separator}'."
        raise ZooError(
            f"The labels {listed([*map(repr, combined)], 3)} in {self.origin} look like lists of classes. "
            f"{remedy} If each is one class, pass --single-label, or multi_label=False."
        )


def flags_of(label_sets: Sequence[Sequence[int]], count: int) -> NDArray[np.uint8]:
    """Turn each image's class numbers into a row with a 1 for each of them."""
    columns = [label for labels in label_sets for label in labels]
    flags = np.zeros((len(label_sets), count), np.uint8)
    flags[np.repeat(np.arange(len(label_sets)), list(map(len, label_sets))), columns] = 1
    return flags


def flag_count(labels: Iterable[int]) -> int:
    """Count the classes of a multi-label set in which these class numbers occur."""
    count = max(labels, default=-1) + 1
    if not count:
        raise ZooError("No image has any class. Check the labels.")
    if count > MOST_FLAGS:
        raise ZooError(f"A multi-label set has at most {MOST_FLAGS:,} classes, not {count:,}. Number from 0.")
    return count


def _shown(cell: Cell) -> str:
    return repr(listed(texts_in(cell), 12).replace("\0", ""))
