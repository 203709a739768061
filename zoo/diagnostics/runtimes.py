"""Runs an export as its users would: in a program that we did not write, where one is installed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from zoo.card.state import CONSTANT
from zoo.execution import node_by_node, upload
from zoo.formats.array_files import read_npz
from zoo.formats.files import is_npz
from zoo.formats.plain.written import Written, ends_in_softmax
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.translation import value_names
from zoo.model import Model, stored
from zoo.model.exporting import CAFFE, ONNX, TORCH, files_of
from zoo.runtime import Symbol, mx

READ_BACK = "the zoo's own reader"
Array = NDArray[Any]


@dataclass(frozen=True)
class Side:
    title: str
    # From uint8 NHWC images to the batch that the other two take
    prepare: Callable[[Array], Array]
    run: Callable[[Array], Array]
    # Each layer's output in running order, if it has the model's own layers
    layers: Callable[[Array], list[Array]] | None = None


class NoRuntimeError(Exception):
    """Says why OpenCV cannot check an export."""


def layer_outputs(symbol: Symbol, params: Arrays, batch: Array) -> Iterator[tuple[str, Array]]:
    variables = {name: upload(array, mx.cpu()) for name, array in (params | {INPUT: batch}).items()}
    for node, outputs in node_by_node(Graph(symbol), variables):
        if not node.is_variable:
            yield f"{node.name} ({node.op})", outputs[0].asnumpy()


def for_one_file(model: Model, path: Path, preprocess: bool) -> Side:
    if path.suffix.lower() in ONNX:
        return _in_onnxruntime(model, path, preprocess)
    if path.suffix.lower() in TORCH:
        return _in_pytorch(model, path)
    symbol, params, card = stored(model)
    zeros = {name: np.zeros_like(one) for name, one in params.items() if not name.startswith(CONSTANT)}
    again = Model(symbol, params | zeros, card)
    read = read_npz if is_npz(path) else safetensors.numpy.load_file
    again.load_state_dict(read(path))
    return Side(READ_BACK, card.preprocess.normalize, again)


def in_opencv(model: Model, path: Path, written: Written) -> Side:
    if written.misleads_opencv:
        raise NoRuntimeError(f"OpenCV cannot check it, since {written.misleads_opencv}")
    try:
        import cv2

        read = cv2.dnn.readNetFromCaffe if path.suffix.lower() == CAFFE else cv2.dnn.readNetFromDarknet
    except (ImportError, AttributeError) as error:
        raise NoRuntimeError("`pip install 'opencv-python-headless<5'` would let OpenCV check it") from error
    contents = [np.frombuffer(written.files[file.suffix.lower()], np.uint8) for file in files_of(path)[:2]]

    def run(batch: Array) -> Array:
        level = cv2.getLogLevel()
        cv2.setLogLevel(0)
        try:
            net = read(*contents)
            net.enableWinograd(False)  # It rounds more than an export may differ.
            net.setInput(batch)
            logits_layer = -2 if ends_in_softmax(model.card) else -1
            return net.forward(net.getLayerNames()[logits_layer])
        except cv2.error as error:
            raise NoRuntimeError(f"OpenCV cannot run it ({' '.join(str(error.err).split())})") from error
        finally:
            cv2.setLogLevel(level)

    return Side("OpenCV", written.preprocess.normalize, run)


def _in_onnxruntime(model: Model, written: Path, preprocess: bool) -> Side:
    from zoo.formats.onnx.running import Session

    session = Session(written)
    names = [own[0] for node, own in value_names(Graph(model.symbol)).items() if not node.is_variable]
    return Side(
        "onnxruntime",
        np.asarray if preprocess else model.preprocess.normalize,
        lambda batch: session.run(batch)[0],
        lambda batch: Session(written, names).run(batch),
    )


def _in_pytorch(model: Model, written: Path) -> Side:
    import torch

    from zoo.formats.torch.files import read_torch

    loaded = read_torch(written, written.suffix.lower())

    @torch.no_grad()
    def layers(batch: Array) -> list[Array]:
        found: list[Array] = []
        model.to_torch().run((torch.tensor(batch),), lambda _, one: found.append(one.numpy().copy()))
        return found

    run = torch.no_grad()(lambda batch: loaded(torch.tensor(batch)).numpy())
    return Side("PyTorch", model.preprocess.normalize, run, layers)
