"""Arrays of pixels in the layouts, depths and frameworks that people have them in."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError

# The values that become black and white, in an image of more than 8 bits
Window = tuple[float, float]
_ROWS_AT_ONCE = 256


def is_array(value: Any) -> bool:
    """Say whether it is an array of NumPy, MXNet, PyTorch or another such library."""
    return hasattr(value, "shape") and (hasattr(value, "asnumpy") or hasattr(value, "__array__"))


def as_array(value: Any) -> NDArray[Any]:
    """Turn any library's array, or a list of them, into NumPy's. Uneven lists raise a ValueError."""
    if isinstance(value, list | tuple) and value and is_array(value[0]):
        return np.asarray([as_array(one) for one in value])
    if hasattr(value, "asnumpy"):
        return value.asnumpy()
    if hasattr(value, "detach"):  # NumPy takes a tensor only from the CPU, and without gradients or bfloat16.
        return (value.float() if value.is_floating_point() else value).detach().cpu().to_dense().numpy()
    return np.asarray(value)


def as_window(window: Any) -> Window | None:
    if window is None:
        return None
    try:
        low, high = map(float, np.ravel(window))
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ZooError(f"A window is the values for black and for white, such as (0, 4095), not {window!r}.")
    return low, high


def through_window(values: NDArray[Any], window: Window) -> NDArray[np.uint8]:
    """Spread the values inside a window over 0 to 255. Those outside are clipped, and NaN is black."""
    low, high = window
    pixels = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        levels = (values[rows].astype(np.float64) - low) * (255 / (high - low))
        pixels[rows] = np.nan_to_num(levels).clip(0, 255).round()
    return pixels


def as_bytes(images: NDArray[Any], window: Window | None) -> NDArray[np.uint8]:
    """Give the pixels as uint8, through the window if they have more bits and there is one."""
    if images.dtype == np.uint8:
        return images
    if window and images.dtype.kind in "iuf":
        return through_window(images, window)
    if images.dtype.kind not in "iu" or images.min(initial=0) < 0 or images.max(initial=0) > 255:
        raise ZooError(
            f"The images are {images.dtype}, not whole numbers from 0 to 255. Pass uint8 pixels, or for "
            "deeper ones assign model.preprocess = zoo.Preprocess(window=(BLACK, WHITE), ...), "
            "or pass train.auto that window."
        )
    return images.astype(np.uint8)


def as_nhwc_pixels(images: NDArray[Any], window: Window | None = None) -> NDArray[np.uint8]:
    pixels = as_bytes(images, window)
    if pixels.ndim == 3:
        return pixels[..., None]
    if pixels.ndim == 4 and pixels.shape[3] in (1, 3):
        return pixels
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3):
        return pixels.transpose(0, 2, 3, 1)
    raise ZooError(
        f"The images have shape {images.shape}. Pass (N, H, W), or (N, H, W, C) with 1 or 3 channels."
    )
