"""Arrays of pixels in the layouts that people have them in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError


def as_nhwc_pixels(images: NDArray[Any]) -> NDArray[np.uint8]:
    if images.dtype != np.uint8 and (images.dtype.kind not in "iu" or images.min() < 0 or images.max() > 255):
        raise ZooError(f"The images are {images.dtype}, not whole numbers from 0 to 255. Pass uint8 pixels.")
    pixels = images.astype(np.uint8, copy=False)
    if pixels.ndim == 3:
        return pixels[..., None]
    if pixels.ndim == 4 and pixels.shape[3] in (1, 3):
        return pixels
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3):
        return pixels.transpose(0, 2, 3, 1)
    raise ZooError(
        f"The images have shape {images.shape}. Pass (N, H, W), or (N, H, W, C) with 1 or 3 channels."
    )
