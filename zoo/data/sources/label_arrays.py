"""MXNet's arrays of labels, in im2rec's lists and in records."""

from collections.abc import Iterable, Sequence
from itertools import islice

from zoo.data.sources.labels import ASK_FOR_SEVERAL

ONLY_THE_FIRST_LABEL = f"Training and evaluation use only the first, as the class number. {ASK_FOR_SEVERAL}"
DETECTION_LABELS = (
    "is labelled for object detection, with a box for each object, and the zoo classifies whole images. "
    "Pack the images, or crops of the boxes, with their classes."
)
_ROWS_TO_CHECK = 16


def are_detection_labels(rows: Iterable[Sequence[float]]) -> bool:
    """Say whether rows start with the widths of their header and of an object, as [2, 5, class, box...]."""
    first = list(islice(rows, _ROWS_TO_CHECK))
    starts = {tuple(row[:2]) for row in first}
    if len(starts) != 1 or min(map(len, first)) < 7:
        return False
    header, width = starts.pop()
    return header in range(2, 9) and width >= 5 and all((len(row) - header) % width == 0 for row in first)
