"""From whatever a user passes to the batches that a model takes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.card.pixels import as_nhwc_pixels
from zoo.data.augment.transforms import central_crop
from zoo.data.decode.bit_depth import how_to_brighten, is_dim
from zoo.data.decode.pictures import Picture, UndecodableError
from zoo.data.samples import inputs
from zoo.data.samples.arrays import check_floats
from zoo.errors import OutOfMemoryError, ZooError
from zoo.system.once import warn_once
from zoo.system.parallel import map_in_order

log = logging.getLogger(__name__)

_BATCH_SIZE = 32
# Of a batch of pixels that is run at once
_MOST_VALUES = 1 << 24
Floats = NDArray[np.float32]


class _Crop(NamedTuple):
    path: Any
    pixels: NDArray[np.uint8]
    peak: int | None


def batches_of(given: Any, card: Card) -> Iterator[Floats]:
    """Give the batches for ``model(given)``. Floats count as preprocessed, and anything else as images."""
    values = inputs.numbers_in(given)
    if values is not None and not _are_pixels(values, card):
        yield _checked(values, card)
    elif values is not None and _has_input_size(values, card):
        count = max(1, _MOST_VALUES // values[0].size)
        yield from (card.preprocess.normalize(values[at : at + count]) for at in range(0, len(values), count))
    else:
        yield from (batch for _, batch in image_batches(given, card))


def image_batches(
    images: Any, card: Card, skip: Callable[[str], None] | None = None
) -> Iterator[tuple[list[Any], Floats]]:
    """Give each batch with its images' paths, if any. A bad image goes to ``skip``, or raises."""
    _require_image_channels(card)
    crops = _crops(images, card, skip)
    while batch := list(islice(crops, _BATCH_SIZE)):
        yield (
            [crop.path for crop in batch],
            card.preprocess.normalize(np.stack([crop.pixels for crop in batch])),
        )


def only_picture(image: Any, card: Card) -> Picture:
    """Open what must be one image."""
    images = list(islice(inputs.each_image(image, card.input_shape), 2))
    if len(images) != 1:
        raise ZooError("A heat map is for exactly one image. Pass them one by one.")
    _require_image_channels(card)
    try:
        picture = inputs.picture_of(images[0], card.preprocess.window)
        picture.verify()
    except UndecodableError as error:
        raise _undecodable(images[0], error) from error
    return picture


def _require_image_channels(card: Card) -> None:
    if card.input_shape[0] not in (1, 3):
        raise ZooError(f"{card.name} takes {card.input_shape[0]} channels. Call it on a batch of floats.")


def _are_pixels(values: NDArray[Any], card: Card) -> bool:
    """Say whether an array needs the model card's preprocessing. One that a net takes raw needs none."""
    preprocess = card.preprocess
    if card.input_shape[0] not in (1, 3):
        return False
    if values.dtype != np.uint8:
        return bool(preprocess.window) and values.dtype.kind in "iu"
    is_nchw = values.ndim == 4 and values.shape[1] == card.input_shape[0]
    if not is_nchw or not _takes_raw_pixels(card):
        return True
    if preprocess.channel_order == "bgr" and values.shape[1] == 3:
        doubt = f"{card.name} takes raw pixels, so this NCHW batch counts as BGR. Pass RGB images as NHWC."
        warn_once(log, preprocess, doubt)
    return False


def _takes_raw_pixels(card: Card) -> bool:
    mean, std = card.preprocess.mean_and_std()
    return not mean.any() and bool((std == 1).all())


def _has_input_size(values: NDArray[Any], card: Card) -> bool:
    """Say whether it is a batch that is cropped already, as a loader's is."""
    channels, height, width = card.input_shape
    with suppress(ZooError):
        stand_in = np.broadcast_to(np.uint8(0), values.shape)
        return values.size > 0 and as_nhwc_pixels(stand_in).shape[1:] == (height, width, channels)
    return False


def _checked(values: NDArray[Any], card: Card) -> Floats:
    if values.ndim != 4 or not values.size or values.shape[1] != card.input_shape[0]:
        raise ZooError(
            f"{card.name} takes a batch of shape (N, {', '.join(map(str, card.input_shape))}), not "
            f"{values.shape}. Pass preprocessed floats of that shape, or images as uint8."
        )
    if values.dtype.kind == "c":
        raise ZooError("The batch holds complex numbers. Pass floats.")
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    check_floats(floats, card.preprocess)
    return floats


def _crops(images: Any, card: Card, skip: Callable[[str], None] | None) -> Iterator[_Crop]:
    """Crop each image. Files are decoded on threads, and anything else at once: its owner may reuse it."""

    def crop_now_or_later(image: Any) -> Any:
        return image if inputs.is_encoded(image) else _crop(image, card)

    def finish(image: Any) -> _Crop | ZooError:
        return _crop(image, card) if inputs.is_encoded(image) else image

    started = map(crop_now_or_later, inputs.each_image(images, card.input_shape))
    has_warned = False
    for crop in map_in_order(finish, started, None, per_task=4):
        if isinstance(crop, ZooError):
            if not skip:
                raise crop
            skip(str(crop))
            continue
        if is_dim(crop.peak) and not has_warned:
            has_warned = True
            log.warning(f"{crop.path or 'An image'} is nearly black. {how_to_brighten(crop.peak)}")
        yield crop


def _crop(image: Any, card: Card) -> _Crop | ZooError:
    try:
        picture = inputs.picture_of(image, card.preprocess.window)
        pixels = np.array(central_crop(picture, card.input_shape, card.preprocess))
    except UndecodableError as error:
        return _undecodable(image, error)
    except MemoryError:
        return OutOfMemoryError(f"There is not enough memory for {inputs.describe(image)}. Shrink it first.")
    except ZooError as error:
        return error
    return _Crop(image if inputs.is_path(image) else None, pixels, picture.peak)


def _undecodable(image: Any, error: UndecodableError) -> ZooError:
    remedy = "" if ";" in str(error) else " Pass a whole image file."  # Some reasons bring their own.
    return ZooError(f"Cannot decode {inputs.describe(image)}: {error}.{remedy}")
