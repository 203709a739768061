"""The confusion matrix and the worst mistakes, drawn for TensorBoard."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from zoo.data.decode.pictures import Picture, Pixels, RawPicture, UndecodableError
from zoo.data.samples import Dataset
from zoo.scoring.sheet import caption_font, draw_sheet, fitted, tile
from zoo.tasks.metrics import Metrics

_CELL, _GAP = 40, 8
_MISTAKES_DRAWN = 18
# With more classes the matrix has no text, and with more than _SIDE they share pixels.
_MOST_NAMED, _SIDE = 25, 1000
_DARKEST = np.array([8, 48, 107])


def as_pixels(images: NDArray[Any]) -> Pixels:
    """Preprocessed NCHW floats are stretched to be visible."""
    if images.dtype == np.uint8:
        return images
    shown = np.nan_to_num(images.transpose(0, 2, 3, 1)[..., : 3 if images.shape[1] == 3 else 1])
    return (255 * (shown - shown.min()) / (np.ptp(shown) or 1)).astype(np.uint8)


def mistakes_picture(metrics: Metrics, val: Dataset) -> Image.Image | None:
    """Draw the most confident mistakes, if there are any."""
    tiles = []
    for mistake in islice(metrics.mistakes(), _MISTAKES_DRAWN):
        sample, truth, guesses = metrics.result(mistake.row)
        guessed = ", ".join(f"{guess.probability:.0%} for {guess.label}" for guess in guesses)
        with suppress(UndecodableError):
            picture = _picture_of(val, sample, metrics)
            if picture:
                tiles.append(tile(picture, f"is {', '.join(truth)}", guessed))
    return draw_sheet(tiles, columns=6) if tiles else None


def _picture_of(val: Dataset, sample: int, metrics: Metrics) -> Picture | None:
    if not val.preprocessed:
        return val.picture(sample)
    floats = val.stacked(metrics.card.input_shape)
    return None if floats is None else RawPicture(as_pixels(floats.take(np.array([sample]), axis=0))[0])


def confusion_picture(pairs: Counter[tuple[int, int]], classes: Sequence[str]) -> Image.Image:
    """Draw the confusion matrix.

    Rows are true classes. A cell's shade is the square root of its share of the row.
    """
    size = min(len(classes), _SIDE)
    counts = np.zeros((size, size), np.int64)
    np.add.at(counts, tuple((np.array(list(pairs)) * size // len(classes)).T), list(pairs.values()))
    shade = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    cells = Image.fromarray((255 + shade[..., None] * (_DARKEST - 255)).astype(np.uint8))
    side = size * (_CELL if size <= _MOST_NAMED else _SIDE // size)
    matrix = cells.resize((side, side), Image.Resampling.NEAREST)
    return _with_text(matrix, counts, shade, classes) if size <= _MOST_NAMED else matrix


def _with_text(
    matrix: Image.Image, counts: NDArray[np.int64], shade: NDArray[Any], classes: Sequence[str]
) -> Image.Image:
    font = caption_font()
    names = [fitted(name, font) for name in classes]
    margin = int(max(map(font.getlength, [*names, "true class"]))) + 2 * _GAP
    rows = Image.new("RGB", (margin, matrix.height), "white")
    columns = rows.copy()
    for index, name in enumerate(names):
        middle = index * _CELL + _CELL // 2
        ImageDraw.Draw(rows).text((margin - _GAP, middle), name, "black", font, "rm")
        ImageDraw.Draw(columns).text((_GAP, middle), name, "black", font, "lm")
    draw = ImageDraw.Draw(matrix)
    for row, column in np.argwhere(counts).tolist():
        centre = (column + 0.5) * _CELL, (row + 0.5) * _CELL
        colour = "white" if shade[row, column] > 0.6 else "black"
        draw.text(centre, str(counts[row, column]), colour, font, "mm")
    picture = Image.new("RGB", (margin + matrix.width + _GAP,) * 2, "white")
    picture.paste(matrix, (margin, margin))
    picture.paste(rows, (0, margin))
    picture.paste(columns.rotate(90, expand=True), (margin, 0))
    draw = ImageDraw.Draw(picture)
    draw.text((margin - _GAP, _GAP), "taken for", "gray", font, "ra")
    draw.text((margin - _GAP, margin - _GAP), "true class", "gray", font, "rs")
    return picture
