"""Every model is an MXNet symbol, its arrays and a card."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.backends import Backend, Remembered
from zoo.backends.edits import WatchedArrays
from zoo.backends.placement import ON_CPU, placement_for
from zoo.card import Card, ImageShape, Preprocess
from zoo.card.class_names import read_class_names
from zoo.errors import ZooError
from zoo.execution.repairs import with_right_gradients
from zoo.formats import limits
from zoo.formats.files import model_file
from zoo.formats.mxnet.symbol_file import read_symbol
from zoo.formats.params import read_named_arrays, write_params
from zoo.graph import INPUT, Arrays, Graph, Shape, array_shapes
from zoo.graph.summary import Summary, summarize
from zoo.model.exporting import check_target, torch_module, write_export
from zoo.runtime import Symbol, explained, json_of, mx
from zoo.scoring.evaluation import Evaluation, evaluate
from zoo.scoring.prediction import Prediction, classify
from zoo.system.storage import PathLike, atomic_file, json_bytes, writing_to

SYMBOL_FILE, PARAMS_FILE, CARD_FILE = "model-symbol.json", "model-0000.params", "model.json"


class Model:
    """A classifier. Get one from ``zoo.get_model`` or ``zoo.import_model``.

    ``symbol`` reads the variable "data" and ends in logits. ``params`` maps the name of every other
    variable, BatchNorm's statistics included, to a float32 NumPy array that may be edited.
    """

    _placement = ON_CPU

    def __init__(self, symbol: Symbol, params: Mapping[str, Any], card: Card) -> None:
        self.symbol = symbol
        self._watched = WatchedArrays({name: _as_float32(array) for name, array in params.items()})
        self.card = card
        self._remembered = Remembered()
        self._check_params()

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        outputs = len(self.classes) or "features"
        return f"<Model {self.name}: {shape} -> {outputs}, {self.num_parameters:,} parameters>"

    @property
    def params(self) -> Arrays:
        return self._watched.hand_out()

    @params.setter
    def params(self, params: Arrays) -> None:
        self._watched, self._remembered = WatchedArrays(params), Remembered()

    @property
    def _params(self) -> Arrays:
        """The arrays, for code that does not edit them."""
        return self._watched.arrays

    @property
    def name(self) -> str:
        return self.card.name

    @property
    def input_shape(self) -> ImageShape:
        """(channels, height, width)"""
        return self.card.input_shape

    @property
    def classes(self) -> list[str]:
        """Assign a list, or the path of a file with one name on each line."""
        return list(self.card.classes)

    @classes.setter
    def classes(self, source: Sequence[str] | PathLike) -> None:
        names = _class_names(source, len(self.card.classes))
        if len(names) != len(self.card.classes):
            raise ZooError(f"The model has {len(self.card.classes)} classes, but got {len(names)} names.")
        self.card = replace(self.card, classes=tuple(names))

    @property
    def preprocess(self) -> Preprocess:
        return self.card.preprocess

    @preprocess.setter
    def preprocess(self, preprocess: Preprocess) -> None:
        self.card = replace(self.card, preprocess=preprocess)

    @property
    def num_parameters(self) -> int:
        """The number of trainable values."""
        return sum(self._params[node.name].size for node in Graph(self.symbol).trainable())

    def to(self, device: str) -> "Model":
        """Have calls, ``predict``, ``evaluate`` and ``features`` run on "cpu", "gpu" or "gpu:1".

        Returns the model. Arrays in and out stay NumPy, and so does ``params``.
        """
        self._placement, self._remembered = placement_for(device), Remembered()
        return self

    def __call__(self, batch: Any) -> NDArray[np.float32]:
        """Compute the logits for a preprocessed NCHW batch."""
        return self._runner()(batch)

    def predict(self, images: Any, top_k: int = 5) -> list[list[Prediction]]:
        """Give the likeliest classes of each image: a path, a PIL image, or an RGB or grey uint8 array."""
        return [best for _, best in classify(forward_of(self), self.card, images, top_k)]

    def evaluate(self, data: Any, batch_size: int = 32) -> Evaluation:
        """Score it on ``.rec`` files, a folder of classes or an ``(images, labels)`` pair."""
        return evaluate(forward_of(self), self.card, data, batch_size)

    def features(self, batch: Any, layer: str) -> NDArray[np.float32]:
        """Give the output of a layer that ``summary()`` lists."""
        return self._runner(layer)(batch)

    def summary(self) -> Summary:
        return summarize(self.symbol, self.input_shape)

    def to_gluon(self, ctx: Any = None) -> Any:
        """Make a hybridized ``gluon.SymbolBlock`` with a copy of the weights, ready to run or train."""
        contexts = ctx if isinstance(ctx, list | tuple) else [ctx or mx.cpu()]
        on_cpu = any(one.device_type != "gpu" for one in contexts)
        symbol = with_right_gradients(Graph(self.symbol, (1, *self.input_shape)), on_cpu).symbol
        block = mx.gluon.SymbolBlock(symbol, mx.sym.var(INPUT))
        trainable = {node.name: node for node in Graph(self.symbol).trainable()}
        for name, parameter in block.collect_params().items():
            parameter.shape = self._params[name].shape
            # SymbolBlock ignores the multipliers that the symbol states.
            if name in trainable:
                parameter.lr_mult = trainable[name].multiplier("lr_mult")
                parameter.wd_mult = trainable[name].multiplier("wd_mult")
            else:
                parameter.grad_req = "null"
            parameter.initialize(mx.init.Zero(), ctx or mx.cpu())
            parameter.set_data(mx.nd.array(self._params[name]))
        block.hybridize(static_alloc=True, static_shape=True)
        return block

    def to_torch(self) -> Any:
        """Make a ``torch.nn.Module`` in evaluation mode, with a copy of the weights under the same names."""
        self._check_params()
        return torch_module(self.symbol, self._params, self.card)

    def export(self, path: PathLike, *, preprocess: bool = False) -> None:
        """Write an ``.onnx`` file, or for PyTorch alone a ``.pt`` (TorchScript) or ``.pt2`` (torch.export).

        With ``preprocess``, an ONNX graph takes uint8 NHWC RGB images of the input's size.
        """
        self._check_params()
        check_target(target := Path(path).expanduser(), preprocess)
        with writing_to(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(target) as file:
                write_export(self.symbol, self._params, self.card, file, target.suffix, preprocess)

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint that plain MXNet loads, and the card. Other files in the folder stay."""
        self._check_params()
        path = Path(folder).expanduser()
        with writing_to(path):
            write_model(self, path)

    def _runner(self, layer: str | None = None) -> Callable[[Any], NDArray[np.float32]]:
        def new_backend() -> Backend:
            self._check_params()
            graph = Graph(self.symbol)
            symbol = self.symbol if layer is None else graph.output(graph.layer(layer))
            return Backend(symbol, self._placement)

        # The symbol comes as its handle, since comparing two symbols builds a third.
        key = self.symbol.handle, layer, self._placement, self._watched.version()
        run = self._remembered.get(key, new_backend)

        def forward(batch: Any) -> NDArray[np.float32]:
            values = self._checked_batch(batch)
            remedy = f"Pass images of shape {self.input_shape}."
            with explained(f"{self.name} cannot run on a batch of shape {values.shape}", remedy):
                return run(values, self._params)

        return forward

    def _checked_batch(self, batch: Any) -> NDArray[np.float32]:
        values = _as_float32(batch)
        if values.ndim != 4 or not values.size or values.shape[1] != self.input_shape[0]:
            raise ZooError(
                f"{self.name} takes a batch of shape (N, {', '.join(map(str, self.input_shape))}), not "
                f"{values.shape}. For uint8 images in NHWC, pass model.preprocess.normalize(images)."
            )
        return values

    def _check_params(self) -> None:
        self._params.update({name: _as_float32(array) for name, array in self._params.items()})
        shapes, _ = array_shapes(self.symbol, (1, *self.input_shape))
        given: dict[str, Shape] = {name: np.shape(array) for name, array in self._params.items()}
        wrong = [
            f"{name} is {given.get(name, 'missing')} and should be {shapes.get(name, 'absent')}"
            for name in shapes | given
            if shapes.get(name) != given.get(name)
        ]
        if wrong:
            more = f", and {len(wrong) - 5} more" if len(wrong) > 5 else ""
            raise ZooError(
                f"The weights do not fit {self.name}: {'; '.join(wrong[:5])}{more}. "
                "Use weights that were saved with this graph."
            )


def forward_of(model: Model) -> Callable[[Any], NDArray[np.float32]]:
    """Give a function that is like calling the model, but is set up once for many batches."""
    return model._runner()


def _class_names(classes: Sequence[str] | PathLike, count: int) -> list[str]:
    if not isinstance(classes, Iterable | os.PathLike):
        raise ZooError(
            f"classes takes a list of names or a file, not {classes!r}. For a count, use num_classes."
        )
    if not isinstance(classes, str | os.PathLike):
        return list(classes)
    path = model_file(classes, limits.DEFINITION_BYTES)
    names = list(read_class_names(path))
    is_darknets_imagenet = (count, len(names)) == (1000, 21_842)  # Its first 1,000 are the usual classes.
    if len(names) != count and not is_darknets_imagenet:
        raise ZooError(
            f"{path} has {len(names):,} names and the model {count:,} classes. List one on each line."
        )
    return names[:count]


def _as_float32(array: Any) -> NDArray[np.float32]:
    try:
        return np.asarray(array.asnumpy() if isinstance(array, mx.nd.NDArray) else array, np.float32)
    except (TypeError, ValueError) as error:
        raise ZooError(f"Expected an array of numbers: {error}. For image files, use predict.") from error


def write_model(model: Model, folder: Path) -> None:
    states = set(model.symbol.list_auxiliary_states())
    named = {f"{'aux' if name in states else 'arg'}:{name}": array for name, array in model._params.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:  # No file is replaced until all are written.
        files = [
            stack.enter_context(atomic_file(folder / name)) for name in (CARD_FILE, SYMBOL_FILE, PARAMS_FILE)
        ]
        files[0].write(json_bytes(model.card.to_json()))
        files[1].write(json_of(model.symbol).encode())
        write_params(files[2], named)
        for file in files:
            file.flush()


def read_model(folder: Path) -> Model:
    """Open a folder that ``Model.save`` or the trainer wrote."""
    if not (folder / CARD_FILE).is_file():
        raise ZooError(
            f"{folder} holds no {CARD_FILE}. Pass the folder of Model.save, or a run's checkpoints/best."
        )
    card = Card.read(folder / CARD_FILE)
    symbol = read_symbol(folder / SYMBOL_FILE)
    model = Model(symbol, read_named_arrays(folder / PARAMS_FILE), card)
    outputs = array_shapes(symbol, (1, *card.input_shape))[1]
    if card.classes and outputs != [(1, len(card.classes))]:
        raise ZooError(
            f"{folder / CARD_FILE} names {len(card.classes)} classes, but the model's output is "
            f"{outputs[0][1:]}. List one name for each class."
        )
    return model
