"""TensorBoard's event file."""

import io
import math
import os
import re
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from train.reporting.pictures import as_pixels
from zoo import Model
from zoo.graph import Arrays, Graph
from zoo.graph.node import Node
from zoo.system.extras import hidden

# It would spend two seconds on importing PyTorch, which a run on MXNet does not need.
with nullcontext() if "torch" in sys.modules else hidden("torch"):
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.graph_pb2 import GraphDef
    from tensorboardX.proto.summary_pb2 import Summary

_IMAGES_SHOWN = 16
_BINS = 40


class Board:
    """Writes each event at once. SummaryWriter's queue needs /dev/shm, and loses its tail in a crash."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder.resolve() / "events"), f".{time.time_ns()}.{os.getpid()}")
        # Makes TensorBoard drop what an earlier process logged after its last checkpoint.
        self._write(Event(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, group: str, values: dict[str, float], step: int) -> None:
        self._summarize(step, *(summary.scalar(f"{group}/{name}", value) for name, value in values.items()))

    def hyperparameters(self, values: dict[str, Any], score: str) -> None:
        flat = {key: value if isinstance(value, int | float) else str(value) for key, value in _flat(values)}
        experiment, start, _ = summary.hparams(
            flat, dict.fromkeys((f"val/{score}", "val/loss", "train/loss"))
        )
        self._summarize(0, experiment, start)

    def graph(self, model: Model) -> None:
        graph, definition = Graph(model.symbol, (1, *model.input_shape)), GraphDef()
        names = _scoped_names(graph.nodes)
        for node in graph.nodes:
            kind = "Variable" if node.name in model.params else "Placeholder"
            inputs = [names[source] + (f":{output}" if output else "") for source, output in node.inputs]
            entry = definition.node.add(
                name=names[node], op=kind if node.is_variable else node.op, input=inputs
            )
            entry.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in node.shape])
            for key, value in ({} if node.is_variable else node.attrs).items():
                entry.attr[key].s = value.encode()
        self._write(Event(graph_def=definition.SerializeToString()))

    def batch(self, images: NDArray[Any], step: int) -> None:
        """Draw the first images of a batch as the network gets them, in a grid."""
        shown = as_pixels(images[:_IMAGES_SHOWN])
        columns = math.ceil(math.sqrt(len(shown)))
        padded = np.pad(shown, ((0, -len(shown) % columns), (1, 1), (1, 1), (0, 0)), constant_values=128)
        grid = np.vstack([np.hstack(list(row)) for row in np.split(padded, len(padded) // columns)])
        self._summarize(step, summary.image("train/batch", grid, dataformats="HWC"))

    def picture(self, tag: str, picture: Image.Image, step: int) -> None:
        file = io.BytesIO()
        picture.convert("RGB").save(file, "PNG", compress_level=1)  # tensorboardX's takes four times as long.
        width, height = picture.size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=file.getvalue())
        self._summarize(step, Summary(value=[Summary.Value(tag=tag, image=image)]))

    def histograms(self, group: str, arrays: Arrays, step: int) -> None:
        histograms = []
        for name, array in arrays.items():
            if (values := array[np.isfinite(array)]).size:
                tag = re.sub(r"[^-/\w.]", "_", f"{group}/{name}")
                histograms.append(summary.histogram(tag, values, _BINS))
        self._summarize(step, *histograms)

    def close(self) -> None:
        self._writer.close()

    def _summarize(self, step: int, *summaries: Any) -> None:
        self._write(*(Event(step=step, summary=one) for one in summaries))

    def _write(self, *events: Event) -> None:
        for event in events:
            event.wall_time = time.time()
            self._writer.write_event(event)
        self._writer.flush()  # It waits for the disk, so it comes once for all of them.


def _scoped_names(nodes: list[Node]) -> dict[Node, str]:
    """Name the nodes for TensorBoard's graph.

    TensorBoard folds names at slashes, so stage1_unit2_conv1 becomes a box inside two boxes.
    """
    names: dict[Node, str] = {}
    taken: set[str] = set()
    for node in nodes:
        name = node.name.replace("_", "/", 2).strip("/")
        names[node] = f"{name}.{len(names)}" if name in taken else name
        taken.add(name)
    return names


def _flat(values: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    pairs = []
    for key, value in values.items():
        if isinstance(value, dict):
            pairs += _flat(value, f"{prefix}{key}.")
        elif value is not None:
            pairs.append((f"{prefix}{key}", value))
    return pairs
