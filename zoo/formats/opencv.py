"""A fault of OpenCV 4.11 that it has in every format, and that exports avoid or announce."""

from collections.abc import Sequence

THIN_DEPTHWISE = "it pads a 3 x 3 depthwise convolution wrongly on a feature map of one row or column"


def is_thin_depthwise(weight_shape: Sequence[int], groups: int, input_sizes: Sequence[int]) -> bool:
    """Say whether it is such a convolution, as the last stage of a MobileNet has at 32 px."""
    return tuple(weight_shape) == (groups, 1, 3, 3) and 1 in input_sizes
