"""Writes ShuffleNet prototxt from the papers' tables.

Layer names and shapes are those of the public Caffe definitions (farmingyard/ShuffleNet), so that
weights trained for them fit.
"""

import math
from typing import Any

from google.protobuf import text_format

from zoo.builders.layers import is_variant
from zoo.errors import ZooError
from zoo.formats.caffe.schema import new_message

_UNITS = (4, 8, 4)
STEM = 24
# Zhang et al. 2018, table 1: groups -> channels of the first stage. Each later stage doubles them.
V1_CHANNELS = {1: 144, 2: 200, 3: 240, 4: 272, 8: 384}
# Ma et al. 2018, table 5: width -> channels of the first stage, and of the last convolution.
V2_CHANNELS = {0.5: (48, 1024), 1: (116, 1024), 1.5: (176, 1024), 2: (244, 2048)}


def shufflenet_v1_text(width: float = 1, groups: int = 3, variant: str | None = None) -> str:
    """Write the prototxt of a ShuffleNet v1.

    imgclsmob's variant pads its pools, and its strided units are wider and concatenate the other way.
    """
    if not isinstance(groups, int) or groups not in V1_CHANNELS:
        raise ZooError(f"ShuffleNet v1 has 1, 2, 3, 4 or 8 groups, not {groups!r}.")
    if not isinstance(width, int | float) or not 0 < width <= 8:
        raise ZooError(f"ShuffleNet v1's width is a factor above 0 and up to 8, such as 0.5, not {width!r}.")

    def whole_groups(channels: float) -> int:
        return math.ceil(channels / groups) * groups

    net = _Writer(f"shufflenet_v1_{width:g}x_g{groups}", is_variant(variant, "imgclsmob"))
    channels = whole_groups(STEM * width)
    x = net.stem(channels)
    for unit, stage, place in units():
        outputs = whole_groups(V1_CHANNELS[groups] * width) * 2**stage
        # A stage's first unit concatenates its input, so its branch adds only the rest.
        added = outputs - channels if place == 0 else outputs
        narrow = whole_groups(added / 4)
        if net.is_imgclsmob:
            narrow = whole_groups(outputs / 4)
        x = _v1_unit(net, x, unit, narrow, added, groups, downsample=place == 0)
        channels = outputs
    return net.finish(x, f"ShuffleNet v1, {width:g}x, {groups} groups")


def shufflenet_v2_text(width: float = 1) -> str:
    if not isinstance(width, int | float) or width not in V2_CHANNELS:
        raise ZooError(f"ShuffleNet v2 has the widths 0.5, 1, 1.5 and 2, not {width!r}.")
    first_stage, last = V2_CHANNELS[width]
    net = _Writer(f"shufflenet_v2_{width:g}x")
    x, channels = net.stem(STEM), STEM
    for unit, stage, place in units():
        outputs = first_stage * 2**stage
        x = _v2_unit(net, x, unit, channels, outputs // 2, downsample=place == 0)
        channels = outputs
    return net.finish(net.conv("conv5", x, last, relu=True), f"ShuffleNet v2, {width:g}x")


def units() -> list[tuple[int, int, int]]:
    """Give each unit's number, and its stage and its place in that, both from 0."""
    places = [(stage, index) for stage, count in enumerate(_UNITS) for index in range(count)]
    return [(unit, *place) for unit, place in enumerate(places, 1)]


def _v1_unit(
    net: "_Writer", x: str, unit: int, narrow: int, added: int, groups: int, downsample: bool
) -> str:
    name, shortcut = f"resx{unit}", x
    if downsample:
        shortcut = net.pool(f"{name}_match_conv", x, "AVE")
    first_groups = 1 if unit == 1 else groups  # The stem is too narrow to group.
    x = net.conv(f"{name}_conv1", x, narrow, groups=first_groups, relu=True)
    if first_groups > 1 or (net.is_imgclsmob and groups > 1):
        x = net.shuffle(f"shuffle{unit}", x, groups)
    x = net.depthwise(f"{name}_conv2", x, narrow, stride=2 if downsample else 1)
    x = net.conv(f"{name}_conv3", x, added, groups=groups)
    if downsample:
        halves = [x, shortcut] if net.is_imgclsmob else [shortcut, x]
        return net.relu(net.add(f"{name}_concat", "Concat", halves))
    # No BatchNorm follows the sums, and with branches at full strength the first steps diverge.
    net.start_last_scale_at_zero()
    return net.relu(net.add(f"{name}_elewise", "Eltwise", [shortcut, x], eltwise_param={"operation": "SUM"}))


def _v2_unit(net: "_Writer", x: str, unit: int, inputs: int, half: int, downsample: bool) -> str:
    left, right = f"branch{unit}_1", f"branch{unit}_2"
    if downsample:
        shortcut = net.depthwise(f"{left}_conv1", x, inputs, stride=2)
        shortcut = net.conv(f"{left}_conv2", shortcut, half, relu=True)
    else:
        net.add(f"slice{unit}", "Slice", [x], [left, right], slice_param={"slice_point": [half], "axis": 1})
        shortcut, x = left, right
    x = net.conv(f"{right}_conv1", x, half, relu=True)
    x = net.depthwise(f"{right}_conv2", x, half, stride=2 if downsample else 1)
    x = net.conv(f"{right}_conv3", x, half, relu=True)
    return net.shuffle(f"shuffle{unit}", net.add(f"concat{unit}", "Concat", [shortcut, x]), 2)


class _Writer:
    """Appends layers to a net. Each method takes the name of a blob and returns that of its result."""

    def __init__(self, name: str, is_imgclsmob: bool = False) -> None:
        self.is_imgclsmob = is_imgclsmob
        self._net = new_message("Net")
        self._net.name = name
        self._net.input.append("data")
        self._net.input_shape.add(dim=[1, 3, 224, 224])

    def add(
        self, name: str, kind: str, bottoms: list[str], tops: list[str] | None = None, **rest: Any
    ) -> str:
        return self._net.layer.add(name=name, type=kind, bottom=bottoms, top=tops or [name], **rest).top[0]

    def stem(self, channels: int) -> str:
        x = self._conv_bn("conv1", "Convolution", "data", channels, kernel_size=[3], stride=[2], pad=[1])
        return self.pool("pool1", self.relu(x), "MAX")

    def conv(self, name: str, x: str, filters: int, groups: int = 1, relu: bool = False) -> str:
        group = groups if groups > 1 else None
        x = self._conv_bn(name, "Convolution", x, filters, kernel_size=[1], group=group)
        return self.relu(x) if relu else x

    def depthwise(self, name: str, x: str, channels: int, stride: int) -> str:
        return self._conv_bn(
            name, "ConvolutionDepthwise", x, channels, kernel_size=[3], stride=[stride], pad=[1]
        )

    def start_last_scale_at_zero(self) -> None:
        self._net.layer[-1].scale_param.filler.value = 0

    def relu(self, x: str) -> str:
        return self.add(f"{x}_relu", "ReLU", [x], [x])

    def pool(self, name: str, x: str, method: str) -> str:
        edges = {"pad": 1, "round_mode": "FLOOR"} if self.is_imgclsmob else {}
        return self.add(
            name, "Pooling", [x], pooling_param={"pool": method, "kernel_size": 3, "stride": 2, **edges}
        )

    def shuffle(self, name: str, x: str, groups: int) -> str:
        return self.add(name, "ShuffleChannel", [x], shuffle_channel_param={"group": groups})

    def finish(self, x: str, title: str) -> str:
        """Add the classifier, and return the text with one layer on each line."""
        x = self.add("pool_ave", "Pooling", [x], pooling_param={"pool": "AVE", "global_pooling": True})
        head = {"num_output": 1000, "kernel_size": [1], "weight_filler": {"type": "gaussian", "std": 0.01}}
        self.add("fc1000", "Convolution", [x], convolution_param=head)
        lines = [
            f"layer {{ {text_format.MessageToString(layer, as_one_line=True)} }}" for layer in self._net.layer
        ]
        self._net.ClearField("layer")
        header = f"# {title}. Written by `python -m zoo prototxt`; edit it to change the model."
        return "\n".join([header, text_format.MessageToString(self._net, as_one_line=True), *lines, ""])

    def _conv_bn(self, name: str, kind: str, x: str, filters: int, **geometry: Any) -> str:
        settings = {"num_output": filters, "bias_term": False, "weight_filler": {"type": "msra"}, **geometry}
        self.add(name, kind, [x], convolution_param=settings)
        self.add(f"{name}_bn", "BatchNorm", [name], [name])
        return self.add(f"{name}_scale", "Scale", [name], [name], scale_param={"bias_term": True})
