"""Opens an image with Pillow, and makes it what a viewer would show: upright, and in 8 bits."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from zoo.card.pixels import Window, through_window
from zoo.data.decode.bit_depth import peak_of
from zoo.system import extras

ORIENTATION = 0x0112
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_UNKNOWN_FORMAT = "it is not a JPEG, PNG, WebP, BMP, TIFF, GIF, HEIC, AVIF or PNM image"
_UNKNOWN_TIFF = "this TIFF is damaged, or of a kind such as floats in colour; save it with 8 or 16 bits"
_NEEDS_A_WINDOW = (
    "pixels have no fixed range; name the values for black and white with --window or data.window"
)
_TURN_NAMES = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_TURNS = {number: Image.Transpose[name] for number, name in enumerate(_TURN_NAMES.split(), 2)}
_SIDEWAYS = (5, 6, 7, 8)
# The end of the name of a layout with 16 bits a colour: big-endian, little-endian, or this machine's
_DEEP_COLOUR = re.compile(r";16[BLN]$")
# What Pillow's decoders raise for a damaged file
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    OverflowError,
    RuntimeError,  # From the decoders of AVIF and HEIC
    AssertionError,  # For an image whose file has been closed
    AttributeError,  # The same, in Pillow 11.0
    struct.error,
    Image.DecompressionBombError,
)


class UndecodableError(Exception):
    """Says what is wrong with an image; the caller knows where it came from."""


class Shown(NamedTuple):
    image: Image.Image
    # The highest value of a 16-bit image that was read without a window
    peak: int | None = None


def silence_pillows_size_warning() -> None:
    """Switch off Pillow's warning of large images, in a command. A library leaves the filters alone."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@contextmanager
def pillows_errors() -> Iterator[None]:
    """Turn whatever Pillow raises for a damaged file into an UndecodableError."""
    try:
        yield
    except _PILLOW_ERRORS as error:
        raise UndecodableError(str(error) or "its file is closed") from error


def open_header(content: bytes) -> ImageFile.ImageFile:
    if not content:
        raise UndecodableError("it is empty")
    if heif_kind(content) == "heic" and content[8:12] in _HEIC_BRANDS:
        return _open_heic(content)
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError as error:
        is_tiff = content.startswith((b"II*\0", b"MM\0*"))
        raise UndecodableError(_fault_of_tiff(content) if is_tiff else _UNKNOWN_FORMAT) from error


def _fault_of_tiff(content: bytes) -> str:
    with suppress(*_PILLOW_ERRORS):
        file, tags = io.BytesIO(content), TiffImagePlugin.ImageFileDirectory_v2(content[:8])
        file.seek(tags.next)
        tags.load(file)
        bands = tags[TiffImagePlugin.SAMPLESPERPIXEL]
        if bands not in (1, 3):
            return f"this TIFF has {bands} bands, and an image has 1 or 3; for more, pass float arrays"
    return _UNKNOWN_TIFF


def heif_kind(content: bytes) -> str | None:
    """Say whether a file is "heic" or "avif", which have one container."""
    if content[4:8] != b"ftyp":
        return None
    return "avif" if b"avif" in content[8:32] else "heic"


def _open_heic(content: bytes) -> ImageFile.ImageFile:
    """Open it with the plug-in's class, which leaves the rest of the program's Pillow as it is."""
    if not extras.is_installed("heic"):
        raise UndecodableError("it is a HEIC image; for those, run pip install 'symbol-zoo[heic]'")
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(content))


def upright_size(header: Image.Image) -> tuple[int, int]:
    """Give the size without decoding anything. Pillow turns a TIFF by itself."""
    is_sideways = header.format != "TIFF" and Image.Image.getexif(header).get(ORIENTATION) in _SIDEWAYS
    return (header.height, header.width) if is_sideways else header.size


def as_it_looks(image: Image.Image, window: Window | None, content: bytes | None = None) -> Shown:
    """Decode an image, whose file is ``content`` if that is at hand."""
    has_deep_colour = image.mode in ("RGB", "RGBA") and _DEEP_COLOUR.search(_layout(image))
    stretch = _stretch_of_pnm(image)
    image = _upright(image)
    if window and ((has_deep_colour and not content) or (stretch and image.mode == "RGB")):
        raise UndecodableError("Pillow keeps only 8 bits of its colours; pass it as a PNG or TIFF file")
    if window and stretch:
        window = window[0] * stretch, window[1] * stretch
    if has_deep_colour and window and content:
        return Shown(Image.fromarray(through_window(_deep_colours(image, content), window)))
    if has_deep_colour and not window:  # Pillow has kept the upper byte.
        return Shown(_without_drawing_in_alpha(image), peak_of(np.asarray(image)[..., :3], shift=8))
    if image.mode.startswith(("I", "F")):
        return _grey_in_8_bits(image, window)
    return Shown(_without_drawing_in_alpha(image))


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _upright(image: Image.Image) -> Image.Image:
    """Turn an image as its EXIF data says. Pillow's ``exif_transpose`` fails on a flaw in any other tag."""
    image.load()
    turn = _TURNS.get(image.getexif().get(ORIENTATION, 1))
    return image if turn is None else image.transpose(turn)


def _layout(image: Image.Image) -> str:
    """Name the layout of the file's bytes, which Pillow knows until it has decoded them."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0][3] if tiles else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _stretch_of_pnm(image: Image.Image) -> float | None:
    """Give the factor by which Pillow stretches a deep PNM file's values, to fill 16 bits."""
    tiles = getattr(image, "tile", None)
    highest = tiles[0][3][-1] if tiles and image.format == "PPM" else None
    return 65535 / highest if isinstance(highest, int) and highest > 255 else None


def _deep_colours(upper: Image.Image, content: bytes) -> NDArray[np.uint16]:
    """Add the lower bytes, which Pillow keeps instead if it is told the other byte order."""
    lower = open_header(content)
    layout = _layout(lower)
    swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
    tiles: list[Any] = lower.tile
    lower.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in tiles
    ]
    return np.asarray(upper)[..., :3].astype(np.uint16) << 8 | np.asarray(_upright(lower))[..., :3]


def _grey_in_8_bits(image: Image.Image, window: Window | None) -> Shown:
    """Scale deep grey. Pillow's own conversion clips it instead."""
    values = np.asarray(image)
    if window:
        return Shown(Image.fromarray(through_window(values, window)))
    if image.format == "TIFF" and image.mode in ("I", "F"):
        raise UndecodableError(f"its signed or 32-bit {_NEEDS_A_WINDOW}")
    if image.mode != "F":
        return Shown(Image.fromarray((values >> 8).clip(0, 255).astype(np.uint8)), peak_of(values))
    if not (values.min() >= 0 and 1 < values.max() <= 255):
        raise UndecodableError(f"its floating-point {_NEEDS_A_WINDOW}")
    return Shown(image.convert("L"))


def _without_drawing_in_alpha(image: Image.Image) -> Image.Image:
    """Put an image of one colour on a background, if only its alpha holds the drawing.

    Any other image's alpha is ignored, as in other loaders.
    """
    if not image.has_transparency_data:
        return image
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    extremes: Any = rgba.getextrema()
    *colours, alpha = extremes
    if alpha[0] == alpha[1] or any(low != high for low, high in colours):
        return image
    is_dark = np.mean([low for low, _ in colours]) < 128
    return Image.alpha_composite(Image.new("RGBA", rgba.size, "white" if is_dark else "black"), rgba)
