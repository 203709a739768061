"""Imports a Darknet cfg and its weights."""

import logging
from pathlib import Path

from zoo.card import CLASSIFICATION, Card, ImageShape, Preprocess, imagenet
from zoo.errors import ZooError, raise_together
from zoo.formats import limits
from zoo.formats.darknet.cfg import CARD_COMMENT, Section, leading_integer, parse_cfg
from zoo.formats.darknet.layer import DarknetLayer
from zoo.formats.darknet.layers import CONVERTERS, logits
from zoo.formats.darknet.weights import match_pjreddie_cpu, read_weights
from zoo.formats.imported import Imported, Request, with_card
from zoo.formats.layer import PLACE_NOTE, Tensor, attach
from zoo.graph import INPUT
from zoo.runtime import Symbol, mx

log = logging.getLogger(__name__)

BATCHNORM_FORMULAS = ("standard", "pjreddie_cpu")
_PREPROCESS = Preprocess(std=(255,), interpolation="darknet")
# These change the arithmetic or the layout of the weights.
_REFUSED_OPTIONS = (
    *("binary", "xnor", "bin_output", "antialiasing", "maxpool_depth", "maxpool_zero_nonmax", "share_index"),
    *("weights_type", "tree", "spatial", "dontload", "dontloadscales", "dontsave", "numload"),
    *("assisted_excitation", "coordconv", "sway", "rotate", "stretch", "stretch_sway"),
)
# Keys that are read as text, or that matter only to Darknet's own training
_OTHER_KEYS = {"activation", "from", "layers", "type", "scale", "noloss", "flip", "angle", "saturation"}
_OTHER_KEYS |= {"exposure", "shift", "stopbackward", "onlyforward", "learning_rate", *_REFUSED_OPTIONS}
_WEIGHTLESS = ("avgpool", "cost", "dropout", "softmax")


def import_darknet(path: Path, text: str, request: Request) -> Imported:
    net, all_sections = parse_cfg(text, str(path))
    sections = _up_to_output(all_sections, request.output, path)
    refusals = [_refusal(path, index, one) for index, one in enumerate(sections)]
    raise_together([problem for problem in refusals if problem])
    shape = request.input_shape or _input_shape(net, path)
    limits.check_tensor(f"The input of {path}", shape)
    drops_softmax = request.output is None and sections[-1].kind == "softmax"
    symbol, layers = _convert(path, sections, shape, drops_softmax)
    _warn_of_unread_keys(path, sections)
    limits.check_total(array.shape for layer in layers for array in layer.stored)
    arrays = None
    if request.weights:
        is_cut = any(section.kind not in _WEIGHTLESS for section in all_sections[len(sections) :])
        arrays = read_weights(request.weights, layers, may_end_early=request.backbone_only, may_go_on=is_cut)
        if request.batchnorm == "pjreddie_cpu":
            match_pjreddie_cpu(arrays)
        used = set(symbol.list_inputs())  # A route may pass a layer by.
        arrays = {name: array for name, array in arrays.items() if name in used}
    imported = Imported(
        symbol, arrays, shape, "darknet", _PREPROCESS, task=CLASSIFICATION if drops_softmax else None
    )
    stated = text.partition(CARD_COMMENT)[2].partition("\n")[0]
    if stated and arrays:
        return with_card(imported, Card.parse(stated, f"The model card in {path}"))
    return imported


def _up_to_output(sections: list[Section], output: str | int | None, path: Path) -> list[Section]:
    if output is None:
        last = max((index for index, section in enumerate(sections) if section.kind != "cost"), default=0)
        return sections[: last + 1]
    digits = str(output).rpartition("_")[2]
    if not digits.isdecimal() or int(digits) >= len(sections):
        raise ZooError(
            f"For {path}, output is a layer's index from 0 to {len(sections) - 1}, not {output!r}."
        )
    return sections[: int(digits) + 1]


def _locate(path: Path, index: int, section: Section) -> str:
    return f"{path}, line {section.line}: layer {index} [{section.kind}]"


def _refusal(path: Path, index: int, section: Section) -> str | None:
    remedy = "Use zoo.register_layer, or cut before it with output=."
    if section.kind not in CONVERTERS:
        return f"{_locate(path, index, section)} is not supported. {remedy}"
    used = [key for key in _REFUSED_OPTIONS if _is_on(section, key)]
    if used and CONVERTERS[section.kind].__module__.startswith("zoo."):  # A user's own may handle them.
        return f"{_locate(path, index, section)} uses {' and '.join(used)}, which is not supported. {remedy}"
    return None


def _warn_of_unread_keys(path: Path, sections: list[Section]) -> None:
    unread: dict[str, int] = {}
    for section in reversed(sections):
        unread |= dict.fromkeys(section.options.keys() - section.read - _OTHER_KEYS, section.line)
    if unread:
        listed = ", ".join(f"{key} (section at line {line})" for key, line in sorted(unread.items()))
        log.warning(f"{path} has keys that change nothing here: {listed}. Check their spelling and case.")


def _is_on(section: Section, key: str) -> bool:
    if key in ("share_index", "tree", "weights_type"):  # These hold a layer, a file and a word.
        return section.options.get(key, "none") != "none"
    return section.options.get(key, "0").partition("#")[0] != "0"


def imagenet_order() -> list[int]:
    """Return Darknet's output for each class in the usual order."""
    return [one.devkit_id - 1 for one in imagenet.classes()]


def _input_shape(net: Section, path: Path) -> ImageShape:
    try:
        channels, height, width = (net.integer(key, 0) for key in ("channels", "height", "width"))
    except ZooError as error:
        raise ZooError(f"{path}, [net]: {error}") from error
    if min(channels, height, width) < 1:
        raise ZooError(
            f"{path} lacks channels, height or width in [net]. Add them in lower case, or pass input_shape=."
        )
    return channels, height, width


def _convert(
    path: Path, sections: list[Section], shape: ImageShape, drops_softmax: bool
) -> tuple[Symbol, list[DarknetLayer]]:
    previous = Tensor(mx.sym.var(INPUT), (1, *shape))
    outputs: list[Tensor] = []
    layers = []
    for index, section in enumerate(sections):
        is_final_softmax = drops_softmax and index == len(sections) - 1
        try:
            if is_final_softmax and section.integer("groups", 1) != 1:
                raise ZooError(f"a softmax in groups is no classifier. Pass output={index} to keep it.")
            inputs = _inputs(section, previous, outputs)
            layers.append(DarknetLayer(f"{section.kind}_{index}", [one.shape for one in inputs], section))
            converter = logits if is_final_softmax else CONVERTERS[section.kind]
            with mx.AttrScope(**{PLACE_NOTE: str(index)}):
                previous = attach(layers[-1], converter, inputs)[0]
            if len(previous.shape) != 4 and not is_final_softmax:
                raise ZooError(f"its converter gives {previous.shape}. Return (N, C, H, W).")
        except ZooError as error:
            raise ZooError(f"{_locate(path, index, section)}: {error}") from error
        outputs.append(previous)
    return previous.symbol, layers


def _inputs(section: Section, previous: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    if section.kind == "route":
        if "layers" not in section.options:
            raise ZooError("it needs layers=. Add it.")
        return _earlier_outputs(section, "layers", outputs)
    if "from" in section.options:
        return [previous, *_earlier_outputs(section, "from", outputs)]
    return [previous]


def _earlier_outputs(section: Section, key: str, outputs: list[Tensor]) -> list[Tensor]:
    """Look up the layers that an option lists. A negative index counts back from this section."""
    stated = section.options[key]
    indices = [leading_integer(text, key) for text in stated.partition("#")[0].rstrip(",").split(",")]
    if not all(-len(outputs) <= index < len(outputs) for index in indices):
        raise ZooError(f"{key}={stated} is not among the {len(outputs)} earlier layers. Correct it.")
    return [outputs[index] for index in indices]
