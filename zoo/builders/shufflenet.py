"""ShuffleNet v1 and v2, built by parsing their Caffe definitions."""

from pathlib import Path
from typing import Any

from zoo.builders.registry import register_with_defaults
from zoo.builders.shufflenet_prototxt import shufflenet_v1_text, shufflenet_v2_text
from zoo.errors import ZooError
from zoo.formats.caffe.convert import convert, refuse_unsupported
from zoo.formats.caffe.inputs import declared_shape
from zoo.formats.caffe.layer import CaffeLayer
from zoo.formats.caffe.prototxt import Definition, parse_prototxt
from zoo.formats.caffe.wiring import wire
from zoo.formats.files import read_definition
from zoo.formats.layer import Tensor
from zoo.graph import Shape, shape_of
from zoo.runtime import Symbol, mx
from zoo.system.storage import PathLike, shipped_folder, user_path

GENERATORS: dict[str, Any] = {"v1": shufflenet_v1_text, "v2": shufflenet_v2_text}


def shufflenet_v1(
    data: Symbol,
    num_classes: int,
    *,
    prototxt: PathLike | None = None,
    width: float | None = None,
    groups: int | None = None,
    variant: str | None = None,
) -> Symbol:
    """Build the shipped 1x with 3 groups, a ``prototxt`` of one's own, or a generated variant."""
    definition = _definition("v1", prototxt, width=width, groups=groups, variant=variant)
    return _classifier(definition, data, num_classes)


def shufflenet_v2(
    data: Symbol, num_classes: int, *, prototxt: PathLike | None = None, width: float | None = None
) -> Symbol:
    """Build the shipped 1x, a ``prototxt`` of one's own, or a generated variant."""
    return _classifier(_definition("v2", prototxt, width=width), data, num_classes)


def _definition(version: str, prototxt: PathLike | None = None, **options: Any) -> Definition:
    options = {option: value for option, value in options.items() if value is not None}
    if options and prototxt:
        raise ZooError(f"A prototxt sets its own {' and '.join(options)}. Pass one or the other.")
    if options:
        return parse_prototxt(GENERATORS[version](**options), f"ShuffleNet {version} with {options}")
    shipped = shipped_folder(Path(__file__).parents[1], "prototxt") / f"shufflenet_{version}.prototxt"
    path = user_path(str(prototxt)) if prototxt else shipped
    return parse_prototxt(read_definition(path), str(path))


def _classifier(definition: Definition, data: Symbol, num_classes: int) -> Symbol:
    _head(definition).num_output = num_classes
    wiring = wire(definition, output=None)
    refuse_unsupported(definition, wiring)
    converted = convert(definition, wiring, Tensor(data, shape_of(data)), _pad_odd_shortcut)
    return mx.sym.flatten(converted.symbol, name="logits")


def _head(definition: Definition) -> Any:
    """Find the settings of the last layer with weights."""
    for layer in (entry.message for entry in reversed(definition.entries)):
        if layer.type == "Convolution":
            return layer.convolution_param
        if layer.type == "InnerProduct":
            return layer.inner_product_param
    raise ZooError(f"{definition.source} has no classifier. End it in a Convolution or InnerProduct layer.")


def _pad_odd_shortcut(layer: CaffeLayer) -> None:
    """Pad v1's shortcut pool like the branch beside it, which on an odd size is a pixel larger.

    Caffe cannot run such sizes at all.
    """
    if layer.name.endswith("_match_conv") and any(size % 2 for size in layer.map_shape[1:]):
        settings = layer.message.pooling_param
        settings.pad, settings.round_mode = 1, "FLOOR"


def _stated(definition: Definition) -> tuple[Shape, int]:
    """Read the input shape and class count that the file states."""
    declared = declared_shape(definition, wire(definition, output=None))
    batch_shape = declared or (1, 3, 224, 224)
    return batch_shape[1:], _head(definition).num_output


register_with_defaults("shufflenet_v1", shufflenet_v1, lambda options: _stated(_definition("v1", **options)))
register_with_defaults("shufflenet_v2", shufflenet_v2, lambda options: _stated(_definition("v2", **options)))
