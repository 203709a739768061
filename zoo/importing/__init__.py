"""The ways to a Model: by name, or from any supported source, exactly or not at all."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from zoo.builders.initialize import checked_seed, initial_arrays
from zoo.builders.registry import class_count
from zoo.card import MULTI_LABEL, Card, Preprocess, image_shape, numbered
from zoo.card.state import STATE_KEY
from zoo.errors import ZooError, out_of_memory, suggest
from zoo.formats import limits
from zoo.formats.darknet.importer import BATCHNORM_FORMULAS, imagenet_order
from zoo.formats.files import model_file
from zoo.formats.imported import Imported, Request
from zoo.graph import Arrays, Graph, array_shapes
from zoo.graph.heads import before_probabilities, ends_in_embedding, find_heads
from zoo.importing.checking import check_import
from zoo.importing.fresh import build_model
from zoo.importing.heads import reorder_classes, with_new_head, without_head
from zoo.importing.named import require_same_model
from zoo.importing.preprocessing import Stated, preprocess_for
from zoo.importing.pretrained import choose_source
from zoo.importing.resolver import SAVED, resolve
from zoo.importing.spec import (
    KERAS_FORMATS,
    PREFIXED_LIBRARIES,
    Format,
    HubRepository,
    ModelFile,
    ModelName,
    Spec,
    has_weights,
    parse,
    parse_name,
)
from zoo.model import Model
from zoo.model.classes import class_names_from, with_labels_beside
from zoo.model.migration import has_moved_statistics, upgraded
from zoo.model.quantized import QuantizedModel
from zoo.runtime import Symbol, mx
from zoo.system.storage import PathLike
from zoo.system.text import check_encoding
from zoo.tasks import TASKS

log = logging.getLogger(__name__)

_NON_COMMERCIAL = re.compile(r"\bnc\b|non.?commercial", re.IGNORECASE)


@out_of_memory("Ask for a smaller model or input.")
def get_model(
    name: str,
    *,
    pretrained: bool | PathLike = False,
    num_classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    seed: int | None = None,
    **options: Any,
) -> Model:
    """Build a model by name, with random or pretrained weights.

    Args:
        name: A name from ``list_models``, or another library's as "timm:NAME", "torchvision:NAME" or
            "gluoncv:NAME". "NAME.TAG" also selects pretrained weights.
        pretrained: True for the default weights, or a tag, a Hugging Face repository or a safetensors file.
        num_classes: The number of outputs. A pretrained model with another number gets a new head. With 0,
            the model ends in its embedding.
        input_shape: (channels, height, width). The default is that of the weights or of the architecture.
        seed: Seeds MXNet's random generator before any weights are initialised.
        **options: Arguments for the model's builder, such as ``drop_path_rate``.

    Returns:
        The model.

    Raises:
        ZooError: If the name or an option is unknown, or the weights cannot be downloaded or do not fit.
    """
    if _is_zero(num_classes):
        return without_head(
            get_model(name, pretrained=pretrained, input_shape=input_shape, seed=seed, **options)
        )
    named = parse_name(str(name))
    spec, weights, options = choose_source(named, pretrained, options)
    is_fresh = not has_weights(spec) and not weights
    if is_fresh and isinstance(spec, ModelName) and spec.library not in PREFIXED_LIBRARIES:
        return build_model(name, num_classes=num_classes, input_shape=input_shape, seed=seed, **options)
    request = _request(weights, input_shape, num_classes, seed, options=options)
    model = _imported(spec, request, Stated())
    if isinstance(named, ModelName) and isinstance(spec, HubRepository | ModelFile):
        require_same_model(str(named), str(spec), model.name)
    return _with_class_count(model, request)


@out_of_memory("Check the input shape, or free some.")
def import_model(
    definition: Any,
    weights: PathLike | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    output: str | int | None = None,
    num_classes: int | None = None,
    classes: Sequence[str] | PathLike | None = None,
    encoding: str | None = None,
    mean: Any = None,
    scale: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    channel_order: str | None = None,
    window: Sequence[float] | None = None,
    backbone_only: bool = False,
    batchnorm: str = "standard",
    class_order: str | None = None,
    seed: int | None = None,
) -> Model:
    """Open a saved model, or import one from another framework. docs/import-formats.md describes each format.

    Args:
        definition: The folder of a saved model or of a run; a Caffe, Darknet, MXNet, ONNX, ``.pt2``, Keras
            (``.h5``, ``.hdf5``, ``.keras``, JSON) or LiteRT (``.tflite``) file; a PyTorch module or a Gluon
            block; or a name such as "timm:resnet50" or "hf-hub:OWNER/NAME".
        weights: The weights file, for a definition that holds none. Without it, the weights are random.
        input_shape: (channels, height, width), in place of the shape that the files state.
        output: The name of the layer to end at, or its index in a Darknet cfg. The default is the logits.
        num_classes: If it differs from the model's, the model gets a new head. With 0, the model ends in its
            embedding.
        classes: The class names: a list, a dict, or a file with a name on each line.
        encoding: The encoding of the file of class names, if it is not UTF-8.
        mean: What is subtracted from pixels of 0 to 255: numbers in the network's channel order, or a
            ``.binaryproto`` or ``.npy`` file.
        scale: What the pixels are multiplied by, after the mean is subtracted.
        std: What the pixels are divided by, in place of ``scale``.
        channel_order: The order in which the network takes the colours, "rgb" or "bgr".
        window: For images of more than 8 bits, the two values that become black and white.
        backbone_only: Initialise the layers that the weights lack at random, instead of refusing.
        batchnorm: For Darknet, BatchNorm's formula: "standard", or "pjreddie_cpu" for pjreddie's CPU build.
        class_order: For Darknet's ImageNet models, "imagenet" puts the classes into the usual order.
        seed: Seeds MXNet's random generator before any weights are initialised.

    Returns:
        The model.

    Raises:
        ZooError: If a layer is not supported, the weights do not fit, or the result differs from the source.
    """
    if batchnorm not in BATCHNORM_FORMULAS:
        raise ZooError(f"batchnorm cannot be {batchnorm!r}. {suggest(str(batchnorm), BATCHNORM_FORMULAS)}")
    if class_order not in (None, "imagenet"):
        raise ZooError(f"class_order can only be 'imagenet', not {class_order!r}.")
    check_encoding(encoding)
    request = _request(
        weights,
        input_shape,
        None if _is_zero(num_classes) else num_classes,
        seed,
        output=output,
        backbone_only=backbone_only,
        batchnorm=batchnorm,
        has_mean=mean is not None,
    )
    spec = parse(definition)
    is_darknet = isinstance(spec, ModelFile) and spec.format is Format.DARKNET
    if not is_darknet and (class_order or batchnorm != "standard"):
        raise ZooError("batchnorm and class_order are for Darknet models. Leave them out.")
    source = _imported(spec, request, Stated(mean, scale, std, channel_order, window), classes is not None)
    if classes is None and isinstance(spec, ModelFile) and spec.format in (*KERAS_FORMATS, Format.LITERT):
        source.card = with_labels_beside(source.card, spec.path, encoding)
    model = without_head(source) if _is_zero(num_classes) else _with_class_count(source, request)
    if classes is not None:
        model.classes = class_names_from(classes, len(model.classes), encoding)
    if class_order and model is source:  # A new head has no order.
        reorder_classes(model, imagenet_order())
    return model


def import_trained(definition: Any, weights: Any = None, **options: Any) -> Model:
    """Import a model to predict, evaluate or teach with. A bare name means its default weights."""
    spec = parse(definition)
    if isinstance(spec, ModelName) and not weights:
        spec = choose_source(spec, pretrained=True, options={}).spec
    model = import_model(spec, weights, **options)
    if not weights and not has_weights(spec):
        raise ZooError(f"{definition} holds no weights. Pass them with --weights.")
    return model


def _is_zero(num_classes: Any) -> bool:
    return isinstance(num_classes, Integral) and num_classes is not False and num_classes == 0


def _request(weights: Any, input_shape: Any, num_classes: Any, seed: int | None, **others: Any) -> Request:
    if weights is not None:
        weights = model_file(weights, limits.WEIGHTS_BYTES)
    if input_shape is not None:
        input_shape = image_shape(input_shape)
    if num_classes is not None:
        num_classes = class_count(num_classes)
    return Request(weights, input_shape, num_classes=num_classes, seed=checked_seed(seed), **others)


def _imported(spec: Spec, request: Request, stated: Stated, has_class_names: bool = False) -> Model:
    with mx.name.NameManager():  # Numbers unnamed operators from 0: the same files give the same graph.
        imported = resolve(spec, request)
    name = spec.path.stem if isinstance(spec, ModelFile) else str(spec)
    preprocess = preprocess_for(imported, stated)
    if imported.program:
        card = imported.card or _new_card(imported, name, imported.program.class_count, preprocess)
        model: Model = QuantizedModel(imported.program, replace(card, preprocess=preprocess))
    else:
        model = _assemble(imported, request, name, preprocess, has_class_names)
    if imported.reference:
        check_import(imported.reference, model.name)
    _show_licence(model, is_saved=imported.format == SAVED or imported.program is not None)
    return model


def _show_licence(model: Model, is_saved: bool) -> None:
    """Warn of a non-commercial licence, since a script shows nothing less than a warning."""
    licence = model.card.licence or ""
    notice = f"The weights of {model.name} are under the licence {licence}"
    if _NON_COMMERCIAL.search(licence):
        log.warning(f"{notice}, which allows no commercial use.")
    elif licence and not is_saved:
        log.info(f"{notice}.")


def _with_class_count(model: Model, request: Request) -> Model:
    """Give the model a new head if another number of classes is asked for."""
    if request.num_classes is None or request.num_classes == len(model.classes):
        return model
    return with_new_head(model, request.num_classes, request.seed)


def _assemble(
    imported: Imported, request: Request, name: str, preprocess: Preprocess, has_class_names: bool
) -> Model:
    """Make the model, and establish the facts of its model card."""
    card, shape = imported.card, imported.input_shape
    if request.output is None and not (card or imported.task):
        symbol, task = before_probabilities(imported.symbol, shape)
        imported = replace(imported, symbol=symbol, task=task)
    if request.output is not None and not imported.is_own_output:
        gives_features = True
    elif card:
        gives_features = not card.classes
    else:
        is_classifier = has_class_names or imported.task is not None
        gives_features = not is_classifier and ends_in_embedding(imported.symbol)
    symbol, count = _with_logits(imported, gives_features)
    weights = _all_weights(symbol, imported, request)
    if card:
        if shape != card.input_shape:
            card = card.for_other_weights()
        card = upgraded(replace(card, input_shape=shape, preprocess=preprocess), symbol, weights)
        card = replace(card, trained=card.trained and _is_trained(imported))
        if imported.task == MULTI_LABEL and not card.thresholds:
            card = TASKS[MULTI_LABEL].untuned(card)
    else:
        card = _new_card(imported, name, count, preprocess)
    if not count:
        card = card.with_outputs(())
    elif imported.format != SAVED:  # Any other format may have renamed the layers and weights.
        card = replace(card, heads=find_heads(symbol, shape))
        if _lacks_novelty_layer(symbol, card):
            card = replace(card, novelty=None)
    return Model(symbol, weights, replace(card, origin=card.origin | imported.origin))


def _lacks_novelty_layer(symbol: Symbol, card: Card) -> bool:
    """Say whether the model card's novelty summary names a layer that the graph does not have."""
    if not card.novelty or card.novelty.layer is None:
        return False
    return all(node.name != card.novelty.layer for node in Graph(symbol).nodes)


def _new_card(imported: Imported, name: str, count: int, preprocess: Preprocess) -> Card:
    card = Card(
        name=name,
        input_shape=imported.input_shape,
        classes=_class_names(imported, count),
        preprocess=preprocess,
        trained=_is_trained(imported),
        origin={"format": imported.format},
    )
    return TASKS[MULTI_LABEL].untuned(card) if imported.task == MULTI_LABEL else card


def _class_names(imported: Imported, count: int) -> tuple[str, ...]:
    """Take the source's names if it has one for each output."""
    if imported.class_names.keys() != set(range(count)):
        return numbered(count)
    return tuple(imported.class_names[number] for number in range(count))


def _is_trained(imported: Imported) -> bool:
    """Take any weights for trained, but those of a PyTorch module whose BatchNorm has seen no data."""
    if imported.arrays is None:
        return False
    if STATE_KEY in imported.origin and imported.symbol.list_auxiliary_states():
        return has_moved_statistics(imported.symbol, imported.arrays)
    return True


def _with_logits(imported: Imported, is_cut: bool) -> tuple[Symbol, int]:
    """Flatten a classifier's output.

    Gives the symbol and its class count, which is 0 unless it is a classifier.
    """
    symbol = imported.symbol
    nodes = Graph(symbol, (1, *imported.input_shape)).nodes
    for node in nodes:
        limits.check_tensor(node.name, node.shape)
    limits.check_total(node.shape for node in nodes if node.is_variable)
    ((batch, *sizes),) = array_shapes(symbol, (2, *imported.input_shape))[1]
    if batch != 2:
        raise ZooError(
            f"For 2 images the model gives {(batch, *sizes)}. Cut it before its reshape with output=."
        )
    if is_cut or not sizes or any(size != 1 for size in sizes[1:]):
        return symbol, 0
    if len(sizes) > 1:
        symbol = mx.sym.flatten(symbol, name="logits")
    return symbol, sizes[0]


def _all_weights(symbol: Symbol, imported: Imported, request: Request) -> Arrays:
    loaded = imported.arrays or {}
    for name, array in loaded.items():
        if not np.isfinite(array).all():
            raise ZooError(
                f"{name} holds NaN or infinity. The weights are damaged, or their training diverged."
            )
    unfilled = [node.name for node in Graph(symbol).trainable() if node.name not in loaded]
    if imported.arrays is not None and unfilled:
        if not request.backbone_only:
            raise ZooError(
                f"The weights leave {', '.join(unfilled)} unset. A converter must use layer.weight."
            )
        log.warning(f"The weights hold only a backbone. These start afresh: {', '.join(unfilled)}.")
    # A model must check a view of other memory for edits on every call.
    owned = {name: array if array.base is None else array.copy() for name, array in loaded.items()}
    return owned | initial_arrays(symbol, imported.input_shape, request.seed, skip=loaded)
