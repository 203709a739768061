"""Reads ``.weights``: a header, then floats in layer order, with no names, shapes or checksum."""

import math
import struct
from pathlib import Path

import numpy as np

from zoo.errors import ZooError
from zoo.formats.darknet.layer import DarknetLayer
from zoo.formats.darknet.layers import BATCH_NORM_EPSILON, untranspose
from zoo.formats.imported import FOR_OTHER_CLASSES
from zoo.formats.layer import StoredTensor
from zoo.graph import Arrays
from zoo.system.storage import read_file

_VERSION = struct.Struct("<iii")
# The revision from which AlexeyAB's fork, which stores a [batchnorm] section's beta, writes its files
_ALEXEYAB_REVISION = 5


def read_weights(path: Path, layers: list[DarknetLayer], may_end_early: bool, may_go_on: bool) -> Arrays:
    """Read the weights. Darknet accepts a file of any length, but only its length shows that it fits."""
    content = read_file(path)
    major, minor, revision = _VERSION.unpack_from(content.ljust(_VERSION.size, b"\0"))
    offset = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16
    with_beta = revision >= _ALEXEYAB_REVISION
    if len(content) == offset + _size(layers, not with_beta):
        with_beta = not with_beta
    expected = offset + _size(layers, with_beta)
    sizes = f"{path} has {len(content):,} bytes, and the cfg needs {expected:,}"
    other_width = _hint_at_other_width(layers, len(content) - expected, with_beta)
    arrays: Arrays = {}
    for layer in (layer for layer in layers if layer.stored):
        needed, left = _size([layer], with_beta), max(0, len(content) - offset)
        if may_end_early and arrays and not left:
            return arrays
        if needed > left:
            hint = "" if left or may_end_early else " If it holds only a backbone, pass backbone_only=True."
            raise ZooError(
                f"{sizes}: layer {layer.name} (line {layer.section.line}) needs {needed:,} and "
                f"{left:,} are left. Pass the whole file that belongs to this cfg.{hint}{other_width}"
            )
        arrays |= _read_layer(content, offset, layer, with_beta, transposed=max(major, minor) > 1000)
        offset += needed
    if len(content) > expected and not may_go_on:
        last = next((layer.name for layer in reversed(layers) if layer.stored), "none")
        raise ZooError(
            f"{sizes}: {len(content) - expected:,} are left after the last layer with weights, {last}. "
            f"Pass the file that belongs to this cfg.{other_width}"
        )
    return arrays


def match_pjreddie_cpu(arrays: Arrays) -> None:
    """Rescale each gamma for pjreddie's CPU build, which divides by sqrt(var) + 1e-6 instead."""
    for name in [name for name in arrays if name.endswith("_bn_moving_var")]:
        variance = arrays[name].astype(np.float64)
        factor = np.sqrt(variance + BATCH_NORM_EPSILON) / (np.sqrt(variance) + 1e-6)
        arrays[name.replace("_moving_var", "_gamma")] *= factor.astype(np.float32)


def _hint_at_other_width(layers: list[DarknetLayer], surplus: int, with_beta: bool) -> str:
    """Say so if the file would fit a last layer of another width, as after editing ``filters=``."""
    last = next((layer for layer in reversed(layers) if layer.stored), None)
    if not last:
        return ""
    width = last.stored[0].shape[0]
    more, rest = divmod(surplus, _size([last], with_beta) // width)
    if rest or width + more < 1:
        return ""
    return f" It fits a cfg whose last layer has {width + more:,} outputs, not {width:,}. {FOR_OTHER_CLASSES}"


def _in_file(layer: DarknetLayer, with_beta: bool) -> list[StoredTensor]:
    if layer.section.kind == "batchnorm" and not with_beta:
        return layer.stored[1:]
    return layer.stored


def _size(layers: list[DarknetLayer], with_beta: bool) -> int:
    return sum(4 * math.prod(array.shape) for layer in layers for array in _in_file(layer, with_beta))


def _read_layer(
    content: bytes, offset: int, layer: DarknetLayer, with_beta: bool, transposed: bool
) -> Arrays:
    first = layer.stored[0]  # It stays zero if it is a beta that the file lacks.
    arrays: Arrays = {first.name: np.zeros(first.shape, np.float32)}
    for name, shape in _in_file(layer, with_beta):
        arrays[name] = np.frombuffer(content, "<f4", math.prod(shape), offset).reshape(shape).copy()
        offset += arrays[name].nbytes
    if transposed and layer.section.kind == "connected":
        untranspose(arrays, f"{layer.name}_weight")
    for edit in layer.after_loading:
        edit(arrays)
    return arrays
