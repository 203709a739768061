"""Notices images that come out nearly black, as 12-bit pixels in a 16-bit file do."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

# Twelve bits of sixteen reach 15, and JPEG's ripples a little further.
_NEARLY_BLACK = 20
# Fourteen bits of sixteen
_DIM_PEAK = 1 << 14


def is_dim(peak: int | None) -> bool:
    """Say whether a 16-bit image with that highest value leaves most of its range unused."""
    return peak is not None and peak < _DIM_PEAK


def peak_of(values: NDArray[Any], shift: int = 0) -> int:
    """Find about the highest value, leaving out a few hot pixels. ``shift`` lower bits are unknown."""
    step = max(1, min(values.shape[:2]) // 256)
    sample = ((values[::step, ::step].astype(int) + 1) << shift) - 1
    is_low = sample < _DIM_PEAK
    return int(sample[is_low].max() if is_low.mean() > 0.98 else sample.max())


def how_to_brighten(peak: int | None) -> str:
    if not peak:
        return "If the files had 16 bits, pack them again with a window, as in --window 0,4095."
    high = (1 << peak.bit_length()) - 1
    return (
        f"The 16-bit values reach only {peak:,}. Name those for black and white: --window 0,{high}, "
        f"in training data.window=[0,{high}], or in a script "
        f"model.preprocess = zoo.Preprocess(window=(0, {high}), ...)."
    )


@dataclass
class BrightnessStats:
    """Counts the dark ones among some images."""

    seen: int = 0
    dark: int = 0
    peak: int | None = None
    # How many have more than 8 bits and no window, and how many of those are dim
    deep: int = 0
    dim: int = 0

    def add(self, peak: int | None, brightest: int = 255) -> None:
        self.seen += 1
        self.deep += peak is not None
        if is_dim(peak):
            self.dim += 1
            self.peak = max(peak or 0, self.peak or 0)
        if is_dim(peak) or brightest < _NEARLY_BLACK:
            self.dark += 1

    def low_bit_depth(self) -> int | None:
        """Give the highest value of the dim images, if they are most of those with more than 8 bits."""
        if self.peak and self.dim > self.deep / 2:
            return self.peak
        return None

    def warning(self) -> str | None:
        """Say what is wrong, if any 16-bit image is dark, or most images."""
        if self.peak is None and self.dark <= self.seen / 2:
            return None
        return f"{self.dark:,} of {self.seen:,} images are nearly black. {how_to_brighten(self.peak)}"


def window_of_same_bits(peak: int) -> tuple[int, int]:
    """Give the black and the white of an image with as many bits as its highest value needs."""
    return 0, 2 ** int(peak).bit_length() - 1
