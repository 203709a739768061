"""Resizing with antialiasing: Pillow's result within rounding, at five times its speed."""

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions
from cykooz_resizer.rust_lib import PilImageWrapper, RustResizer
from numpy.typing import NDArray
from PIL import Image

Box = tuple[float, float, float, float]  # left, top, right, bottom

_OPTIONS = {
    name: ResizeOptions(ResizeAlg.convolution(kind), use_alpha=False).rust_options
    for name, kind in (("bilinear", FilterType.bilinear), ("bicubic", FilterType.catmull_rom))
}


def resized(
    padded_pixels: NDArray[np.uint8],
    size: tuple[int, int],
    box: Box | None = None,
    interpolation: str = "bilinear",
) -> Image.Image:
    """Resize a box of the pixels.

    The library's ``Resizer`` copies the pixels with the GIL held, or takes the fourth byte for alpha.
    """
    height, width, channels = padded_pixels.shape
    mode = "L" if channels == 1 else "RGBA"
    source = Image.frombuffer(mode, (width, height), padded_pixels, "raw", mode, 0, 1)
    target = Image.new("L" if channels == 1 else "RGB", size, None)
    left, top, right, bottom = box or (0, 0, width, height)
    options = _OPTIONS[interpolation].set_crop_box(
        left, top, min(right, width) - left, min(bottom, height) - top
    )
    resizer = RustResizer()  # One for each call, since it holds a buffer.
    resizer.resize_pil(PilImageWrapper(source), PilImageWrapper(target), options)
    return target
