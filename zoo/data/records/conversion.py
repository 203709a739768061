"""Turns one image file into the bytes of its record."""

import io
from dataclasses import dataclass
from typing import NamedTuple

import simplejpeg

from zoo.card.pixels import Window
from zoo.data.decode.pictures import (
    Picture,
    Pixels,
    UndecodableError,
    is_rotated,
    open_picture,
    room_for,
    to_pixels,
)
from zoo.data.decode.pillow_images import heif_kind
from zoo.data.decode.resample import resized

USUAL_QUALITY = 95
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"
_MAX_JPEG_SIDE = 65_500
_BIT_DEPTH = 24  # Its place in a PNG


class EncodedImage(NamedTuple):
    content: bytes
    # As a picture's
    peak: int | None
    is_reencoded: bool


@dataclass(frozen=True)
class ImageEncoder:
    """Images are never enlarged. One that needs no change keeps its bytes, and so loses nothing."""

    short_side: int | None = None
    quality: int | None = None
    original: bool = False
    window: Window | None = None

    def __call__(self, content: bytes) -> EncodedImage:
        picture = open_picture(content, self.window)
        stored = self._encoded(picture, content)
        return EncodedImage(stored, picture.peak, is_reencoded=stored is not content)

    def _encoded(self, picture: Picture, content: bytes) -> bytes:
        if self.short_side and min(picture.size) > self.short_side:
            return self._jpeg(_resized(picture, self.short_side))
        is_windowed = self.window and content.startswith(_PNG) and content[_BIT_DEPTH] == 16
        if self.original or (not self.quality and not is_windowed and _is_read_alike_everywhere(content)):
            picture.verify()
            return content
        with room_for(picture.size):
            is_lossy = content.startswith(_JPEG) or _is_lossy_webp(content) or heif_kind(content)
            if self.quality or is_lossy:
                return self._jpeg(picture.padded_pixels(picture.channels)[0])
            buffer = io.BytesIO()
            picture.decode(picture.channels).save(buffer, "PNG", compress_level=1, exif=b"")
            return buffer.getvalue()

    def _jpeg(self, pixels: Pixels) -> bytes:
        if max(pixels.shape) > _MAX_JPEG_SIDE:
            raise UndecodableError(f"a JPEG cannot have a side of {max(pixels.shape):,} pixels")
        layout = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGBX", "420")
        return simplejpeg.encode_jpeg(pixels, self.quality or USUAL_QUALITY, *layout)


def mxnet_can_decode(content: bytes) -> bool:
    """Say whether MXNet can decode an image. Its wheels lack WebP, GIF, PNM, HEIC and AVIF."""
    return content.startswith((_JPEG, _PNG, b"BM", b"II", b"MM"))


def _is_read_alike_everywhere(content: bytes) -> bool:
    """Say whether MXNet would see the same image as we do. It ignores EXIF rotation."""
    if content.startswith(_JPEG):
        return not is_rotated(content)
    return content.startswith(_PNG) and b"eXIf" not in content


def _is_lossy_webp(content: bytes) -> bool:
    return content[8:15] == b"WEBPVP8" and content[15:16] != b"L"


def _resized(picture: Picture, short_side: int) -> Pixels:
    shortest = min(picture.size)
    width, height = (side * short_side // shortest for side in picture.size)
    reduction = next(factor for factor in (8, 4, 2, 1) if shortest >= factor * short_side)
    return to_pixels(resized(picture.padded_pixels(picture.channels, reduction)[0], (width, height)), "RGBX")
