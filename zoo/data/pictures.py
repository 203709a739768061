"""Decodes image files. A picture knows its size first, so a crop can be chosen before decoding."""

import io
import struct
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from zoo.data import jpeg_header, plain_png

Pixels = NDArray[np.uint8]

# Decoding more than this would take over 400 MB for one image.
MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")
_UNKNOWN_FORMAT = "it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or PNM image"
_ORIENTATION = 0x0112
# With fewer, two of libjpeg's reductions could round to one size.
_FEWEST_ROWS = 64
_TURNS = {
    number: Image.Transpose[name]
    for number, name in enumerate(
        [
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ],
        2,
    )
}
# Warnings of libjpeg after which it fills the rest of the image with grey or noise
_SIGNS_OF_LOST_PIXELS = ("premature end of data segment", "bad Huffman code")
# What Pillow's decoders raise for a damaged file
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    OverflowError,
    struct.error,
    Image.DecompressionBombError,
)


class UndecodableError(Exception):
    """Says what is wrong with an image; the caller knows where it came from."""


class Picture(ABC):
    size: tuple[int, int]  # (width, height), upright
    channels: int
    # Whether it is a JPEG that has been decoded to its end without a complaint
    is_flawless = False

    @abstractmethod
    def decode(self, channels: int) -> Image.Image: ...

    def pixels(self, channels: int) -> Pixels:
        return to_pixels(self.decode(channels))

    def padded_pixels(self, channels: int, reduction: int = 1) -> tuple[Pixels, int]:
        """Grey, or RGB with a fourth byte, which is what vectorised code works on.

        With it comes the factor that it was reduced by: ``reduction`` where that saves work, or 1.
        """
        return to_padded_pixels(self.decode(channels)), 1

    def top(self, rows: int) -> "Picture":
        """Give at least its first ``rows``.

        Only for a file known to be flawless: damage would go unnoticed.
        """
        return self

    def verify(self) -> None:
        """Raise if ``decode`` would."""
        self.pixels(self.channels)


class RawPicture(Picture):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        height, width, self.channels = pixels.shape
        self.size = width, height

    def decode(self, channels: int) -> Image.Image:
        pixels = self._pixels[..., 0] if self.channels == 1 else self._pixels
        return _with_channels(Image.fromarray(pixels), channels)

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
        if (pixels := self._decoded(channels, 1)) is None:
            return _AnyFormat(self._content).decode(channels)
        # Pillow keeps colour in four bytes a pixel, so it can use an RGBX buffer without a copy.
        mode, size = "L" if channels == 1 else "RGBX", (pixels.shape[1], pixels.shape[0])
        return Image.frombuffer(mode, size, pixels, "raw", mode, 0, 1)

    def padded_pixels(self, channels: int, reduction: int = 1) -> tuple[Pixels, int]:
        pixels = self._decoded(channels, reduction)
        return _AnyFormat(self._content).padded_pixels(channels) if pixels is None else (pixels, reduction)

    def top(self, rows: int) -> Picture:
        rows = max(rows, _FEWEST_ROWS)
        return (
            _Jpeg(jpeg_header.with_height(self._content, rows), strict=False) if rows < self.size[1] else self
        )

    def verify(self) -> None:
        if self._decoded(1, 8) is None:  # The smallest size still reads every byte.
            _AnyFormat(self._content)

    def _decoded(self, channels: int, reduction: int) -> Pixels | None:
        """Decode it, or give None for a harmless flaw, such as stray bytes, which only Pillow accepts."""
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
            return None
        self.is_flawless = self._strict
        return pixels


class _AnyFormat(Picture):
    def __init__(self, content: bytes) -> None:
        try:
            image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
            _within_limit(*image.size)
            if image.format == "TIFF" and image.mode in ("I", "F"):
                raise UndecodableError("its 32-bit pixels have no fixed range; convert it to 8 or 16 bits")
            image = _as_it_looks(image)
        except UnidentifiedImageError as error:
            raise UndecodableError(_UNKNOWN_FORMAT if content else "it is empty") from error
        except _PILLOW_ERRORS as error:
            raise UndecodableError(str(error)) from error
        self._image = image
        self.size, self.channels = image.size, 1 if self._image.mode in ("1", "L", "LA") else 3

    def decode(self, channels: int) -> Image.Image:
        return _with_channels(self._image, channels)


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


def silence_pillows_size_warning() -> None:
    """Switch off Pillow's warning of large images.

    For the commands, where MAX_PIXELS does its job. A library must leave the filters alone.
    """
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def open_picture(content: bytes) -> Picture:
    if content.startswith(b"\xff\xd8") and not is_rotated(content):
        with suppress(ValueError):
            return _Jpeg(content)
    pixels = plain_png.decode(content)
    return _AnyFormat(content) if pixels is None else RawPicture(pixels)


def from_pillow(image: Image.Image) -> Picture:
    try:
        return RawPicture(to_pixels(_with_channels(_as_it_looks(image), 3)))
    except _PILLOW_ERRORS as error:
        raise UndecodableError(str(error)) from error


def to_padded_pixels(image: Image.Image) -> Pixels:
    content = image.tobytes("raw", "L" if image.mode == "L" else "RGBX")
    return np.frombuffer(content, np.uint8).reshape(image.height, image.width, -1)


def to_pixels(image: Image.Image) -> Pixels:
    """Copy an image into an array of (height, width, channels)."""
    content = image.tobytes("raw", "L" if image.mode == "L" else "RGB")
    return np.frombuffer(content, np.uint8).reshape(image.height, image.width, -1)


def is_rotated(jpeg: bytes) -> bool:
    if not jpeg_header.may_have_exif(jpeg) or jpeg.find(b"Exif\0\0", 0, 1 << 16) < 0:
        return False
    try:
        return Image.open(io.BytesIO(jpeg), formats=["JPEG"]).getexif().get(_ORIENTATION, 1) != 1
    except _PILLOW_ERRORS:
        return False


def _within_limit(width: int, height: int) -> tuple[int, int]:
    if not 0 < width * height <= MAX_PIXELS:
        raise UndecodableError(f"its size, {width}x{height}, is empty or above {MAX_PIXELS:,} pixels")
    return width, height


def _as_it_looks(image: Image.Image) -> Image.Image:
    """Turn an image upright and into 8 bits. Pillow's ``exif_transpose`` fails on a flaw in any other tag."""
    image.load()
    turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    image = _eight_bit(image if turn is None else image.transpose(turn))
    return _drawn_in_alpha(image) or image if image.has_transparency_data else image


def _drawn_in_alpha(image: Image.Image) -> Image.Image | None:
    """Put an image of one colour on a background, if only its alpha holds the drawing.

    Any other image's alpha is ignored, as in other loaders.
    """
    rgba = image.convert("RGBA")
    *colours, alpha = (band.getextrema() for band in rgba.split())
    if alpha[0] == alpha[1] or any(low != high for low, high in colours):
        return None
    is_dark = np.mean(rgba.getpixel((0, 0))[:3]) < 128  # type: ignore[index]
    return Image.alpha_composite(Image.new("RGBA", rgba.size, "white" if is_dark else "black"), rgba)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow's own conversion clips it instead."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))


def _with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
