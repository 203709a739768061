"""The pictures of a report, each with its caption and its heat map."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from zoo.card import Card
from zoo.data.decode.pictures import Picture, UndecodableError
from zoo.data.samples import Dataset
from zoo.scoring.heat_maps import Explainer, as_batch, in_colour, over_image, shrunk
from zoo.system.parallel import map_in_order
from zoo.system.progress import progress

# The longer side of a picture, by the most pictures that a page may hold at that size
_SIDES = {200: 640, 800: 448}
_SIDE_OF_MANY = 288
# A smaller image is stored without loss, and drawn with sharp pixels.
_TINY = 72
_HEAT_SIDE = 40
_BATCH_SIZE = 16


class Line(NamedTuple):
    """A line of a caption."""

    title: str
    # Each name, with its probability if it has one
    names: Sequence[tuple[str, float | None]] = ()
    is_wrong: bool = False


@dataclass
class Figure:
    # The image's place in its data set
    sample: int
    file: str
    caption: list[Line]
    # The filters that show it
    filters: list[str]
    # The class that its heat map is for
    explained: int | None = None
    # Its line in a file of corrections
    correction: str = ""
    # Data addresses
    picture: str | None = None
    heat: str | None = None


def add_pictures(figures: Sequence[Figure], dataset: Dataset) -> None:
    """Give each figure a copy of its image, without the image's metadata."""
    side = next((side for most, side in _SIDES.items() if len(figures) <= most), _SIDE_OF_MANY)

    def add(figure: Figure) -> None:
        with suppress(UndecodableError):
            image = shrunk(dataset.picture(figure.sample), side)
            figure.picture = _as_address(image, "png" if max(image.size) < _TINY else "jpeg")

    if not dataset.preprocessed:  # Floats are no picture.
        list(map_in_order(add, figures, None))


def add_heat_maps(figures: Sequence[Figure], dataset: Dataset, card: Card, explain: Explainer) -> None:
    shown = [one for one in figures if one.picture]
    with progress("Drawing heat maps", len(shown), "images") as advance:
        for some in _in_batches(shown):
            pictures = [dataset.picture(one.sample) for one in some]
            grids = explain(as_batch(pictures, card), [one.explained or 0 for one in some])
            for figure, picture, grid in zip(some, pictures, grids, strict=True):
                heat = over_image(grid, picture.size, card, _heat_size(picture))
                figure.heat = _as_address(in_colour(heat), "png")
            advance(len(some))


def _in_batches(figures: list[Figure]) -> Iterator[list[Figure]]:
    return (figures[start : start + _BATCH_SIZE] for start in range(0, len(figures), _BATCH_SIZE))


def _heat_size(picture: Picture) -> tuple[int, int]:
    width, height = (max(1, round(side * _HEAT_SIDE / max(picture.size))) for side in picture.size)
    return width, height


def _as_address(image: Image.Image, kind: str) -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=70)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
