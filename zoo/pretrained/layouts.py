"""What the publishers call each layer of the zoo's networks."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from zoo.builders import darknet, shufflenet_prototxt
from zoo.builders.resnet import resnet_units
from zoo.graph import Arrays, Graph
from zoo.runtime import Symbol

# For each operator: Gluon's word for it, and its arrays in the order of its inputs
_KINDS = {
    "Convolution": ("conv", ("weight", "bias")),
    "FullyConnected": ("dense", ("weight", "bias")),
    "BatchNorm": ("batchnorm", ("gamma", "beta", "running_mean", "running_var")),
}
_IN_PYTORCH = {"gamma": "weight", "beta": "bias"}


class Layer(NamedTuple):
    """``path`` is its chain of attributes. Older Gluon files instead number the layers of a ``scope``."""

    ours: str
    path: str
    scope: str = ""


def renamed(saved: Arrays, model: str, symbol: Symbol) -> Arrays:
    """Give the arrays under our names, in any of the namings. One that has no place keeps its name."""
    namings = _namings(model, symbol)
    prefixes = {name.partition("_")[0] + "_" for name in saved}
    if len(prefixes) == 1:
        saved = {name.partition("_")[2]: array for name, array in saved.items()}
    naming = max(namings, key=lambda names: len(names.keys() & saved.keys()))
    return {naming.get(name, name): array for name, array in saved.items()}


def _namings(model: str, symbol: Symbol) -> tuple[dict[str, str], ...]:
    graph, counts = Graph(symbol), Counter[tuple[str, str]]()
    nodes = {node.name: node for node in graph.operators}
    by_path, by_scope, in_pytorch = {}, {}, {}
    for ours, path, scope in _layers(model):
        kind, arrays = _KINDS[nodes[ours].op]
        for (variable, _), array in zip(nodes[ours].inputs[1:], arrays, strict=False):
            by_path[f"{path}.{array}"] = variable.name
            by_scope[f"{scope}{kind}{counts[scope, kind]}_{array}"] = variable.name
            in_pytorch[f"{path}.{_IN_PYTORCH.get(array, array)}"] = variable.name
        counts[scope, kind] += 1
    return by_path, by_scope, in_pytorch


def _layers(model: str) -> Iterator[Layer]:
    if resnet := re.fullmatch(r"resnet(\d+)_(v1b|v2)", model):
        return (_resnet_v1b if resnet[2] == "v1b" else _resnet_v2)(int(resnet[1]))
    return {
        "darknet_tiny": lambda: _plain_darknet(darknet.TINY),
        "darknet_ref": lambda: _plain_darknet(darknet.REFERENCE),
        "darknet53": _darknet53,
        "shufflenet_v1": _shufflenet_v1,
        "shufflenet_v2": _shufflenet_v2,
    }[model]()


def _resnet_v1b(depth: int) -> Iterator[Layer]:
    yield from (Layer("stem_conv", "conv1"), Layer("stem_bn", "bn1"), Layer("fc", "fc"))
    for name, stage, unit, parts, has_projection in _resnet_places(depth):
        path = f"layer{stage}.{unit}"
        for part in parts:
            yield Layer(f"{name}_{part}", f"{path}.{part}", f"layers{stage}_")
        if has_projection:
            yield Layer(f"{name}_shortcut", f"{path}.downsample.0", f"down{stage}_")
            yield Layer(f"{name}_shortcut_bn", f"{path}.downsample.1", f"down{stage}_")


def _resnet_v2(depth: int) -> Iterator[Layer]:
    for ours, place in (("data_bn", 0), ("stem_conv", 1), ("stem_bn", 2), ("final_bn", 9)):
        yield Layer(ours, f"features.{place}")
    yield Layer("fc", "output")
    for name, stage, unit, parts, has_projection in _resnet_places(depth):
        path = f"features.{4 + stage}.{unit}"
        for part in parts:
            yield Layer(f"{name}_{part}", f"{path}.{part}", f"stage{stage}_")
        if has_projection:
            yield Layer(f"{name}_shortcut", f"{path}.downsample", f"stage{stage}_")


def _resnet_places(depth: int) -> Iterator[tuple[str, int, int, list[str], bool]]:
    for name, branch, projection_stride in resnet_units(depth):
        stage, unit = map(int, re.findall(r"\d+", name))
        parts = [f"{kind}{index + 1}" for index in range(len(branch)) for kind in ("conv", "bn")]
        yield name, stage, unit - 1, parts, bool(projection_stride)


def _plain_darknet(stages: darknet.Stages) -> Iterator[Layer]:
    for stage, layers in enumerate(stages):
        for index in range(len(layers)):
            for kind in ("conv", "bn"):
                yield Layer(f"stage{stage + 1}_{index + 1}_{kind}", f"features.{stage}.{index}.{kind}")
    yield Layer("fc", "output.0")


def _darknet53() -> Iterator[Layer]:
    blocks, place = [("stem", "features.0")], 0
    for stage, (_, units) in enumerate(darknet.DARKNET53, 1):
        blocks.append((f"stage{stage}_down", f"features.{place + 1}"))
        for unit in range(1, units + 1):
            blocks += [
                (f"stage{stage}_unit{unit}_{n + 1}", f"features.{place + 1 + unit}.body.{n}") for n in (0, 1)
            ]
        place += 1 + units
    for name, path in blocks:
        yield from (Layer(f"{name}_conv", f"{path}.0"), Layer(f"{name}_bn", f"{path}.1"))
    yield Layer("fc", "output")


def _shufflenet_v1() -> Iterator[Layer]:
    yield from (*_caffe_pair("conv1", "features.0.{}"), Layer("fc1000", "output.1"))
    for unit, path in _shufflenet_places():
        for index, role in enumerate(("compress", "dw", "expand"), 1):
            yield from _caffe_pair(f"resx{unit}_conv{index}", f"{path}.{role}_{{}}{index}")


def _shufflenet_v2() -> Iterator[Layer]:
    yield from (*_caffe_pair("conv1", "features.0.conv.{}"), *_caffe_pair("conv5", "features.4.{}"))
    yield Layer("fc1000", "output.1")
    parts = {"2_conv1": "compress_{}1", "2_conv2": "dw_{}2", "2_conv3": "expand_{}3"}
    shortcut = {"1_conv1": "dw_{}4", "1_conv2": "expand_{}5"}
    for unit, path in _shufflenet_places():
        for ours, theirs in (parts | shortcut if path.endswith(".0") else parts).items():
            yield from _caffe_pair(f"branch{unit}_{ours}", f"{path}.{theirs}")


def _shufflenet_places() -> Iterator[tuple[int, str]]:
    counts = enumerate(shufflenet_prototxt.UNITS, 1)
    return enumerate((f"features.{stage}.{index}" for stage, count in counts for index in range(count)), 1)


def _caffe_pair(ours: str, path: str) -> tuple[Layer, Layer]:
    return Layer(ours, path.format("conv")), Layer(f"{ours}_bn", path.format("bn"))
