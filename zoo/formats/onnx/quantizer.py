"""Drives onnxruntime's quantiser: calibrated once, it gives the graph with any set of layers in INT8."""

import copy
import io
import logging
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import CalibrationMethod, QuantType, create_calibrator
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from zoo.formats.files import INT8_PRODUCER
from zoo.formats.onnx.running import explained, write_simplified
from zoo.graph import INPUT

_WEIGHTED = ("Conv", "Gemm", "MatMul")
# These go with the convolution before them, so that a residual net stays in INT8 from end to end.
_FOLLOWERS = ("Relu", "Clip", "MaxPool", "Add", "Concat")
# The rarest values are clipped, which gives all others finer steps.
_PERCENTILE = 99.99
# A dense layer gives floats. Logits of 8 bits would tie.
_OPTIONS = {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}
# TensorRT takes only zero points of 0 and no int32, so the bias stays float. Only a layer's inputs are
# quantised, since TensorRT fuses the layer with what follows it and picks the output's precision itself.
_SYMMETRIC_OPTIONS = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "OpTypesToExcludeOutputQuantization": list(_WEIGHTED),
}
# The first with a scale for each channel
LOWEST_OPSET = 13


class Quantizer:
    def __init__(self, model: Any, batches: Iterable[NDArray[Any]], symmetric: bool) -> None:
        """Fold BatchNorm away, and record the range of each value over the batches."""
        self._symmetric = symmetric
        with TemporaryDirectory() as folder:
            path = Path(folder, "float.onnx")
            write_simplified(model, path)
            self._model = onnx.shape_inference.infer_shapes(onnx.load(path))
            self._ranges = _calibrated(path, batches, symmetric)
        # onnxruntime has listed all of its own domains.
        del self._model.opset_import[:]
        self._model.opset_import.extend(model.opset_import)
        self._owners = _owners(self._model.graph)
        if symmetric:
            self._owners = {node: owner for node, owner in self._owners.items() if node == owner}

    def weight_counts(self) -> dict[str, int]:
        """Count the weights of each layer that can be INT8, in running order."""
        sizes = {one.name: math.prod(one.dims) for one in self._model.graph.initializer}
        return {
            node.name: sizes[node.input[1]]
            for node in self._model.graph.node
            if self._owners.get(node.name) == node.name
        }

    def with_int8(self, layers: Collection[str]) -> Any:
        """Return the graph with these layers, of which there must be some, in INT8."""
        with _quietly():
            quantizer = QDQQuantizer(
                copy.deepcopy(self._model),
                per_channel=True,
                # Without VNNI, an x86 processor's sums of full 8-bit products overflow.
                reduce_range=True,
                weight_qType=QuantType.QInt8,
                activation_qType=QuantType.QInt8 if self._symmetric else QuantType.QUInt8,
                tensors_range=copy.deepcopy(self._ranges),
                nodes_to_quantize=[node for node, owner in self._owners.items() if owner in layers],
                nodes_to_exclude=[],
                op_types_to_quantize=[*_WEIGHTED, *_FOLLOWERS],
                extra_options=_SYMMETRIC_OPTIONS if self._symmetric else _OPTIONS,
            )
            quantizer.quantize_model()
            quantizer.model.topological_sort()
        model = quantizer.model.model
        model.producer_name, model.producer_version = INT8_PRODUCER, ""
        return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the quantiser, which prints its progress and warns of each dead channel."""
    root = logging.getLogger()
    level = root.level
    root.setLevel(logging.ERROR)
    handler = logging.NullHandler()
    root.addHandler(handler)  # Or its first message would configure logging.
    try:
        with explained(), redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)


def _calibrated(path: Path, batches: Iterable[NDArray[Any]], symmetric: bool) -> Any:
    with _quietly():
        calibrator = create_calibrator(
            path,
            [*_WEIGHTED, *_FOLLOWERS],
            str(path.with_name("observed.onnx")),
            CalibrationMethod.Percentile,
            extra_options={"percentile": _PERCENTILE, "symmetric": symmetric},
        )
    for batch in batches:  # One at a time, since the calibrator keeps every feature map of a reader in memory
        reader = SimpleNamespace(get_next=partial(next, iter([{INPUT: batch}]), None))
        with _quietly():
            calibrator.collect_data(reader)
    with _quietly():
        return calibrator.compute_data()


def _owners(graph: Any) -> dict[str, str]:
    """Name, for each node that can be INT8, the layer whose precision it has."""
    constants = {one.name for one in graph.initializer}
    owners: dict[str, str] = {}
    # The place and the name of the convolution that a value has come from
    origins: dict[str, tuple[int, str]] = {}
    for place, node in enumerate(graph.node):
        if node.op_type in _WEIGHTED and node.input[1] in constants and node.input[0] not in constants:
            owners[node.name] = node.name
            if node.op_type == "Conv":
                origins[node.output[0]] = place, node.name
        elif node.op_type in _FOLLOWERS and _reads_only_convolutions(node, origins):
            latest = origins[node.output[0]] = max(origins[name] for name in node.input if name in origins)
            owners[node.name] = latest[1]
    return owners


def _reads_only_convolutions(node: Any, origins: Collection[str]) -> bool:
    return all(name in origins for name in (node.input[:1] if node.op_type == "Clip" else node.input))
