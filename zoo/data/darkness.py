"""Notices images that come out nearly black, as 12-bit pixels in a 16-bit file do."""

from dataclasses import dataclass

from zoo.data.pictures import Picture

# Twelve bits of sixteen reach 15, and JPEG's ripples a little further.
_NEARLY_BLACK = 20
# Fourteen bits of sixteen
_DIM_PEAK = 1 << 14


def is_dim(peak: int | None) -> bool:
    """Say whether a 16-bit image with that highest value leaves most of its range unused."""
    return peak is not None and peak < _DIM_PEAK


def how_to_brighten(peak: int | None, option: str) -> str:
    """Advise on a window. ``option`` is how the user sets one, with {} for its two values."""
    if not peak:
        return (
            f"If the files had 16 bits, name the values for black and white, as in {option.format('0,4095')}."
        )
    window = option.format(f"0,{(1 << peak.bit_length()) - 1}")
    return f"The 16-bit values reach only {peak:,}. Name those for black and white, as in {window}."


@dataclass
class Darkness:
    """Counts the dark ones among some images."""

    seen: int = 0
    dark: int = 0
    peak: int | None = None

    def add(self, peak: int | None, brightest: int = 255) -> None:
        self.seen += 1
        if is_dim(peak):
            self.peak = max(peak or 0, self.peak or 0)
        if is_dim(peak) or brightest < _NEARLY_BLACK:
            self.dark += 1

    def look_at(self, picture: Picture) -> None:
        brightest = picture.verify()
        self.add(picture.peak, brightest)

    def warning(self, option: str) -> str | None:
        """Say what is wrong, if any 16-bit image is dark, or most images."""
        if self.peak is None and self.dark <= self.seen / 2:
            return None
        return f"{self.dark:,} of {self.seen:,} images are nearly black. {how_to_brighten(self.peak, option)}"
