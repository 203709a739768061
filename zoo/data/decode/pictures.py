"""Decodes image files. A picture knows its size first, so a crop can be chosen before decoding."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from zoo.card.pixels import Window
from zoo.data.decode import jpeg_header, plain_png
from zoo.data.decode.pillow_images import (
    ORIENTATION,
    Shown,
    as_it_looks,
    open_header,
    pillows_errors,
    upright_size,
    with_channels,
)
from zoo.data.decode.pillow_images import UndecodableError as UndecodableError
from zoo.system.memory import GB, free_memory

Pixels = NDArray[np.uint8]

# Decoding more than this would take over 400 MB for one image.
MAX_PIXELS = 100_000_000
# A larger image is decoded no larger than it is needed, and is not kept.
_HUGE_PIXELS = 16_000_000
_ROOM_FOR_A_HUGE_IMAGE = 2 * GB
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
# With fewer, two of libjpeg's reductions could round to one size.
_FEWEST_ROWS = 64
# Warnings of libjpeg after which it fills the rest of the image with grey or noise
_SIGNS_OF_LOST_PIXELS = ("premature end of data segment", "bad Huffman code")
_this_thread = threading.local()


class Picture(ABC):
    size: tuple[int, int]  # (width, height), upright
    channels: int
    # Whether it is a JPEG that has been decoded to its end without a complaint
    is_flawless = False
    # Once decoded, the highest value of a 16-bit image that is read without a window
    peak: int | None = None

    @abstractmethod
    def decode(self, channels: int) -> Image.Image: ...

    def pixels(self, channels: int) -> Pixels:
        return to_pixels(self.decode(channels))

    def padded_pixels(self, channels: int, reduction: int = 1) -> tuple[Pixels, int]:
        """Grey, or RGB with a fourth byte, which is what vectorised code works on.

        With it comes the factor that it was reduced by: ``reduction`` where that saves work, or 1.
        """
        return to_pixels(self.decode(channels), "RGBX"), 1

    def top(self, rows: int) -> "Picture":
        """Give at least its first ``rows``.

        Only for a file known to be flawless: damage would go unnoticed.
        """
        return self

    def verify(self) -> int:
        """Raise if ``decode`` would, and give about the brightest value."""
        return int(self.pixels(self.channels).max())


class RawPicture(Picture):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        height, width, self.channels = pixels.shape
        self.size = width, height

    def decode(self, channels: int) -> Image.Image:
        pixels = self._pixels[..., 0] if self.channels == 1 else self._pixels
        return with_channels(Image.fromarray(pixels), channels)

    def pixels(self, channels: int) -> Pixels:
        return self._pixels if channels == self.channels else super().pixels(channels)


class _Jpeg(Picture):
    """libjpeg-turbo without the GIL. It can skip most of the work for a 1/2, 1/4 or 1/8 size."""

    def __init__(self, content: bytes, strict: bool = True) -> None:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(content)
        if colorspace in ("CMYK", "YCCK"):
            raise ValueError("left to Pillow")
        self._content, self._strict = content, strict
        self.size, self.channels = _within_limit(width, height), 1 if colorspace == "Gray" else 3

    def decode(self, channels: int) -> Image.Image:
        pixels, _ = self.padded_pixels(channels)
        # Pillow keeps colour in four bytes a pixel, so it can use an RGBX buffer without a copy.
        mode, size = "L" if channels == 1 else "RGBX", (pixels.shape[1], pixels.shape[0])
        return Image.frombuffer(mode, size, pixels, "raw", mode, 0, 1)

    def padded_pixels(self, channels: int, reduction: int = 1) -> tuple[Pixels, int]:
        width, height = (-(-side // reduction) for side in self.size)
        wanted = {"min_height": height, "min_width": width} if reduction > 1 else {}
        colors = "GRAY" if channels == 1 else "RGBX"
        try:
            pixels = simplejpeg.decode_jpeg(self._content, colors, strict=self._strict, **wanted)
        except ValueError as error:
            # GluonCV and others tell Pillow, for the whole process, to fill in a file that is cut short.
            if "Premature end of JPEG" in str(error):
                raise UndecodableError("the JPEG is cut short") from error
            if any(sign in str(error) for sign in _SIGNS_OF_LOST_PIXELS):
                raise UndecodableError("part of the JPEG is damaged") from error
            # Only Pillow accepts a harmless flaw, such as stray bytes.
            return _with_pillow(self._content).padded_pixels(channels, reduction)
        self.is_flawless = self._strict
        return pixels, reduction

    def top(self, rows: int) -> Picture:
        rows = max(rows, _FEWEST_ROWS)
        if rows >= self.size[1]:
            return self
        return _Jpeg(jpeg_header.with_height(self._content, rows), strict=False)

    def verify(self) -> int:
        pixels, _ = self.padded_pixels(1, 8)  # The smallest size still reads every byte.
        return int(pixels.max())


class _AnyFormat(Picture):
    def __init__(self, shown: Shown) -> None:
        self._image, self.peak = shown
        self.size, self.channels = self._image.size, 1 if self._image.mode in _GREY_MODES else 3

    def decode(self, channels: int) -> Image.Image:
        return with_channels(self._image, channels)


class _Huge(Picture):
    """Decodes anew for each use, and reduces the image before anything else gets to hold it."""

    def __init__(self, content: bytes, header: Image.Image, window: Window | None) -> None:
        self._content, self._window = content, window
        self.size, self.channels = upright_size(header), 1 if header.mode in _GREY_MODES else 3

    def decode(self, channels: int) -> Image.Image:
        return self._reduced(channels, 1)

    def padded_pixels(self, channels: int, reduction: int = 1) -> tuple[Pixels, int]:
        return to_pixels(self._reduced(channels, reduction), "RGBX"), reduction

    def verify(self) -> int:
        return int(to_pixels(self._reduced(self.channels, 8)).max())

    def _reduced(self, channels: int, reduction: int) -> Image.Image:
        with pillows_errors():
            image = open_header(self._content)
            width, height = image.size
            image.draft(None, (max(1, width // reduction), max(1, height // reduction)))  # Only a JPEG can.
            left_to_reduce = reduction // round(width / image.width)
            with room_for(image.size):
                shown, self.peak = as_it_looks(image, self._window, self._content)
                shown = with_channels(shown, self.channels)
                return with_channels(shown.reduce(left_to_reduce) if left_to_reduce > 1 else shown, channels)


class KeptPicture(Picture):
    """Decodes at most once for each reduction."""

    def __init__(self, picture: Picture) -> None:
        self.size, self.channels = picture.size, picture.channels
        self._picture, self._padded_pixels = picture, cache(picture.padded_pixels)

    def decode(self, channels: int) -> Image.Image:
        return self._picture.decode(channels)

    def padded_pixels(self, channels: int, reduction: int = 1) -> tuple[Pixels, int]:
        return self._padded_pixels(channels, reduction)

    @staticmethod
    def cost(picture: Picture) -> int:
        """Estimate the bytes of the pixels, the reductions, the file or Pillow's copy, and the objects."""
        return (6 if isinstance(picture, _Jpeg) else 8) * picture.size[0] * picture.size[1] + 2048


def open_picture(content: bytes, window: Window | None = None) -> Picture:
    if content.startswith(b"\xff\xd8") and not is_rotated(content):
        with suppress(ValueError):
            return _Jpeg(content)
    pixels = plain_png.decode(content)
    return _with_pillow(content, window) if pixels is None else RawPicture(pixels)


def from_pillow(image: Image.Image, window: Window | None = None) -> Picture:
    """Copy a PIL image, whose owner may then change or close it."""
    _within_limit(image.width, image.height, most=math.inf)
    with pillows_errors():
        shown = _AnyFormat(as_it_looks(image, window))
        picture = RawPicture(shown.pixels(shown.channels))
    picture.peak = shown.peak
    return picture


def is_huge(size: tuple[int, int]) -> bool:
    return size[0] * size[1] > _HUGE_PIXELS


@contextmanager
def room_for(size: tuple[int, int]) -> Iterator[None]:
    """Wait until few enough other threads hold a huge image, if this is one."""
    if not is_huge(size) or getattr(_this_thread, "has_room", False):
        yield
        return
    with _room_for_huge_images():
        _this_thread.has_room = True
        try:
            yield
        finally:
            _this_thread.has_room = False


@cache
def _room_for_huge_images() -> threading.Semaphore:
    return threading.Semaphore(max(1, free_memory() // _ROOM_FOR_A_HUGE_IMAGE))


def _with_pillow(content: bytes, window: Window | None = None) -> Picture:
    with pillows_errors():
        header = open_header(content)
        if is_huge(_within_limit(*header.size)):
            return _Huge(content, header, window)
        return _AnyFormat(as_it_looks(header, window, content))


def to_pixels(image: Image.Image, colour_layout: str = "RGB") -> Pixels:
    """Copy an image into an array of (height, width, channels). "RGBX" gives padded pixels."""
    content = image.tobytes("raw", "L" if image.mode == "L" else colour_layout)
    return np.frombuffer(content, np.uint8).reshape(image.height, image.width, -1)


def is_rotated(jpeg: bytes) -> bool:
    if jpeg.find(b"Exif\0\0", 0, 1 << 16) >= 0:
        with suppress(UndecodableError), pillows_errors():
            return open_header(jpeg).getexif().get(ORIENTATION, 1) != 1
    return False


def _within_limit(width: int, height: int, most: float = MAX_PIXELS) -> tuple[int, int]:
    if not 0 < width * height <= most:
        raise UndecodableError(
            f"its size, {width}x{height}, is empty or above {MAX_PIXELS:,} pixels; resize it"
        )
    return width, height
