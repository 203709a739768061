"""The files that the cases read."""

import io
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from zoo.data.records.recordio import write_records

# Enough that the loader cannot keep them in memory
RECORDS = 3072


@dataclass(frozen=True)
class Inputs:
    scratch: Path
    photos: Path | None
    mnist: Path | None = None
    fashion: Path | None = None
    # A Python that has timm and torchvision
    peer_python: str = sys.executable

    @property
    def kind(self) -> str:
        return "photographs" if self.photos else "noise JPEGs"

    @cached_property
    def jpegs(self) -> list[bytes]:
        if self.photos:
            return [path.read_bytes() for path in sorted(self.photos.iterdir())[:1000]]
        return [_jpeg(Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)))]

    def records(self, short_side: int | None = None, count: int = RECORDS) -> Path:
        """The images, repeated. With ``short_side``, as ``im2rec --resize --quality 95`` stores them."""
        path = self.scratch / f"{count}_at_{short_side}.rec"
        if not path.exists():
            jpegs = [_resized(one, short_side) for one in self.jpegs] if short_side else self.jpegs
            write_records(path, ((index % 1000, jpegs[index % len(jpegs)]) for index in range(count)))
        return path

    def folder(self, count: int = RECORDS) -> Path:
        """Write the images of ``records`` as a folder of one class."""
        folder = self.scratch / f"folder_of_{count}/class"
        folder.mkdir(parents=True, exist_ok=True)
        for index, jpeg in enumerate(self.jpegs[:count]):
            (folder / f"{index}.jpg").write_bytes(jpeg)
        for index in range(len(self.jpegs), count):
            (folder / f"{index}.jpg").symlink_to(f"{index % len(self.jpegs)}.jpg")
        return folder.parent


def _resized(jpeg: bytes, short_side: int) -> bytes:
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    width, height = (side * short_side // min(image.size) for side in image.size)
    return _jpeg(image.resize((width, height), Image.Resampling.BILINEAR))


def _jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()
