"""Every model is an MXNet symbol, its weights and a model card."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from zoo.backends import Backend, Remembered
from zoo.backends.edits import WatchedArrays
from zoo.backends.placement import FASTEST, Placement, placement_for
from zoo.backends.runner import Runner
from zoo.card import Card, ImageShape, Preprocess, state
from zoo.card.scales import doubt_about
from zoo.errors import ZooError, out_of_memory
from zoo.graph import Arrays, Graph
from zoo.graph.novelty import layer_for_novelty
from zoo.graph.structure import Structure
from zoo.graph.summary import Summary, summarize
from zoo.model.classes import class_names_from, class_number
from zoo.model.companions import save_with_companions
from zoo.model.exporting import export, torch_module
from zoo.model.folder import Stored, holds_model
from zoo.model.gluon import gluon_block
from zoo.model.grad_cam import GradCam
from zoo.model.outputs import ForNovelty, Output, Wanted, symbol_for
from zoo.model.scores import without_stale_scores
from zoo.model.targets import Options
from zoo.model.weights import as_float32, check_shapes, unusable_array
from zoo.runtime import Symbol, explained, mx
from zoo.scoring.batches import batches_of, only_picture
from zoo.scoring.evaluate import score
from zoo.scoring.heat_maps import Explainer, as_batch, over_image
from zoo.scoring.novelty import MOST_IMAGES, novelties, summarise, summary_in
from zoo.scoring.prediction import Forward, Predictions, classify, task_of
from zoo.scoring.report import check_report_path
from zoo.scoring.report.evaluation import write_report
from zoo.scoring.sampling import sampled_batches
from zoo.scoring.tables import check_csv_path, write_results
from zoo.system.storage import PathLike, user_path
from zoo.tasks.metrics import EvaluationBase

log = logging.getLogger(__name__)


class Model:
    """An image classifier: an MXNet symbol, its weights and its model card.

    Get one from ``zoo.get_model`` or ``zoo.import_model``.

    Args:
        symbol: The graph, which reads the variable "data" and ends in logits.
        params: The weights by name, BatchNorm's statistics included.
        card: The model card, which holds the name, the input shape, the classes and the preprocessing.

    Attributes:
        symbol: The graph.
        card: The model card.
    """

    _placement = Placement(FASTEST)

    def __init__(self, symbol: Symbol, params: Mapping[str, Any], card: Card) -> None:
        self.symbol = symbol
        self._watched = WatchedArrays({name: as_float32(array) for name, array in params.items()})
        self.card = card
        self._remembered = Remembered()
        self._check_params()

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        outputs = len(self.classes) or "features"
        return f"<Model {self.name}: {shape} -> {outputs}, {self.num_parameters:,} parameters>"

    @property
    def params(self) -> Arrays:
        """The weights and BatchNorm's statistics by name, as float32 NumPy arrays. Edits take effect."""
        return self._watched.hand_out()

    @params.setter
    def params(self, params: Arrays) -> None:
        self._watched, self._remembered = WatchedArrays(params), Remembered()

    @property
    def _params(self) -> Arrays:
        """The weights, for code that does not edit them."""
        return self._watched.arrays

    @property
    def name(self) -> str:
        """The name in the model card."""
        return self.card.name

    @property
    def input_shape(self) -> ImageShape:
        """The shape of one input image, as (channels, height, width)."""
        return self.card.input_shape

    @property
    def task(self) -> str:
        """What the outputs mean: "classification", "multi_label", or "features" if it has no head."""
        return self.card.task

    @property
    def stages(self) -> list[str]:
        """The names of the last feature map at each stride, for ``features``."""
        stages = Structure(self.symbol, self.input_shape).stages(self.card.origin)
        return [stage.node.name for stage in stages]

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the outputs.

        To rename them, assign a list, a dict between names and numbers, or the path of a file with a name on
        each line.
        """
        return list(self.card.classes)

    @classes.setter
    def classes(self, source: Sequence[str] | Mapping[Any, Any] | PathLike) -> None:
        names = class_names_from(source, len(self.card.classes))
        if len(names) != len(self.card.classes):
            raise ZooError(f"The model has {len(self.card.classes)} classes, but got {len(names)} names.")
        self.card = replace(self.card, classes=tuple(names))

    @property
    def preprocess(self) -> Preprocess:
        """How an image is resized, cropped and normalised. Assign a ``Preprocess`` to change it."""
        return self.card.preprocess

    @preprocess.setter
    def preprocess(self, preprocess: Preprocess) -> None:
        before, self.card = self.preprocess, replace(self.card, preprocess=preprocess)
        is_rescaled = (preprocess.mean, preprocess.std) != (before.mean, before.std)
        doubt = is_rescaled and doubt_about(preprocess)
        if doubt:
            log.warning(doubt)

    @property
    def thresholds(self) -> list[float] | None:
        """For a multi-label model, the probability from which each class is predicted. Otherwise None.

        Assign one number or a list to make a model multi-label.
        """
        return list(self.card.thresholds) if self.card.thresholds else None

    @thresholds.setter
    def thresholds(self, thresholds: Any) -> None:
        self.card = replace(self.card, thresholds=thresholds)

    @property
    def num_parameters(self) -> int:
        """The number of trainable parameters."""
        return sum(self._params[node.name].size for node in Graph(self.symbol).trainable())

    def to(self, device: str, precision: str = "float32") -> "Model":
        """Choose where calls, ``predict``, ``evaluate``, ``embed`` and ``features`` run.

        Args:
            device: "cpu", "gpu" or "gpu:1". "cpu" starts on MXNet, and moves to the fastest runtime that is
                installed once there is enough work. "mxnet", "onnxruntime" and "openvino" name one.
            precision: "float32", "bfloat16", "float16" on a GPU, or "auto" for the fastest that the device
                has. On the CPU, bfloat16 needs OpenVINO.

        Returns:
            The model. Inputs, outputs and ``params`` stay float32 NumPy arrays.

        Raises:
            ZooError: If the device or the precision is not available.
        """
        self._placement, self._remembered = placement_for(device, precision), Remembered()
        return self

    def __call__(self, batch: Any) -> NDArray[np.float32]:
        """Compute the logits of a batch.

        Args:
            batch: A preprocessed NCHW batch of floats, or images in any form that ``predict`` takes.

        Returns:
            The logits, as (N, classes). A model without a head returns its features.
        """
        return self._outputs(batch, [Output.OWN])[0]

    @out_of_memory("Pass fewer or smaller images.")
    def predict(self, images: Any, top_k: int | None = None) -> list[Predictions]:
        """Classify images, after resizing, cropping and normalising them as the model card says.

        Args:
            images: One image, a list, a batch or a folder. An image is a path, a file's bytes, an open file,
                a PIL image, or RGB or grey uint8 pixels as a NumPy, PyTorch or MXNet array.
            top_k: How many classes to return for each image. The default is five, or for a multi-label model
                all that reach their thresholds.

        Returns:
            For each image, a list of ``Prediction`` with the likeliest class first. The list also has the
            attributes ``novelty`` and ``is_foreign``, which are None and False unless the model has a summary
            of its training images.

        Raises:
            ZooError: If an image cannot be read, or the model has no head.
        """
        return [best for _, best in classify(predictor_of(self), self.card, images, top_k)]

    @out_of_memory("Pass fewer images at a time.")
    def prepare(self, images: Any) -> NDArray[np.float32]:
        """Preprocess images as ``model(images)`` does, to give them to ``to_torch`` or an exported file.

        Args:
            images: Whatever ``predict`` takes.

        Returns:
            The network's input, as one float32 NCHW batch.

        Raises:
            ZooError: If there is no image, or one cannot be read.
        """
        return np.concatenate(list(self._batches(images)))

    def embed(self, images: Any) -> NDArray[np.float32]:
        """Compute each image's embedding, which is the input of the model's head.

        Args:
            images: Whatever ``predict`` takes, or a preprocessed batch.

        Returns:
            The embeddings, as (N, D).
        """
        return self._outputs(images, [Output.EMBEDDING])[0]

    def novelty(self, images: Any) -> NDArray[np.float32]:
        """Score how unlike the training images each image is, to detect out-of-distribution images.

        Args:
            images: Whatever ``predict`` takes, or a preprocessed batch.

        Returns:
            A score from 0 to 1 for each image. Above 0.5, the image counts as foreign.

        Raises:
            ZooError: If the model has no summary of its training images. ``fit_novelty`` makes one.
        """
        summary = summary_in(self.card)
        return novelties(summary, self._outputs(images, [ForNovelty(summary.layer)])[0])

    @out_of_memory("Pass the images as files.")
    def fit_novelty(self, data: Any) -> None:
        """Store the summary that ``novelty`` needs in the model card. Training does so by itself.

        Args:
            data: At least 20 images of the kind that the model is meant for, in any form that ``predict`` or
                ``evaluate`` takes. At most 480 are read.
        """
        layer = layer_for_novelty(self.symbol, self.card)
        batches = sampled_batches(data, self.card, MOST_IMAGES)
        features = [row for batch in batches for row in self._outputs(batch, [ForNovelty(layer)])[0]]
        self.card = replace(self.card, novelty=summarise(np.array(features), layer=layer))

    @out_of_memory("Pass a smaller image.")
    def explain(self, image: Any, label: str | int | None = None) -> NDArray[np.float32]:
        """Compute a Grad-CAM heat map, which shows how much each pixel of an image supports a class.

        Args:
            image: One image, in any form that ``predict`` takes.
            label: A class's name or number. The default is the likeliest class.

        Returns:
            Values from 0 to 1, in the image's (height, width). What the model's crop cuts off is 0.

        Raises:
            ZooError: If the model has no head, or no such class.
        """
        task_of(self.card)  # It refuses a model that cannot classify.
        picture = only_picture(image, self.card)
        batch = as_batch([picture], self.card)
        number = int(self(batch).argmax()) if label is None else class_number(label, self.card)
        (grid,) = explainer_of(self)(batch, [number])
        return over_image(grid, picture.size, self.card, picture.size)

    @out_of_memory("Lower batch_size, or pass the images as files.")
    def evaluate(
        self,
        data: Any,
        batch_size: int = 32,
        *,
        csv: PathLike | None = None,
        report: PathLike | None = None,
        encoding: str | None = None,
        root: PathLike | None = None,
    ) -> EvaluationBase:
        """Score the model on labelled images.

        Args:
            data: Records, whatever ``zoo.data.pack`` takes, a data frame, a data set or ``(images, labels)``.
            batch_size: How many images the model gets at once.
            csv: A CSV file to write, with a row for each image.
            report: An HTML page to write, which shows where the model fails.
            encoding: The encoding of a table or a list of classes, if it is not UTF-8.
            root: The folder that a table's paths start from, if that is not the table's own.

        Returns:
            An ``Evaluation``, or for a multi-label model a ``MultiLabelEvaluation``.

        Raises:
            ZooError: If the data cannot be read, or has a class that the model lacks.
        """
        if csv is not None:
            check_csv_path(user_path(csv))
        if report is not None:
            check_report_path(user_path(report))
        folder = user_path(root) if root else None
        scored = score(forward_of(self), self.card, data, batch_size, encoding, folder)
        if csv is not None:
            write_results(user_path(csv), scored)
        if report is not None:
            write_report(user_path(report), scored, self._explainer_if_any())
        return scored.evaluation

    @overload
    def features(self, batch: Any, layer: str) -> NDArray[np.float32]: ...

    @overload
    def features(self, batch: Any, layer: list[str] | tuple[str, ...]) -> list[NDArray[np.float32]]: ...

    def features(self, batch: Any, layer: Any) -> Any:
        """Compute the feature maps of one or more layers, in one forward pass.

        Args:
            batch: Whatever the model can be called on.
            layer: A name from ``stages`` or ``summary()``, or a list of them.

        Returns:
            The layer's output, or a list of outputs for a list of layers.

        Raises:
            ZooError: If the model has no such layer.
        """
        if not isinstance(layer, list | tuple):
            return self._outputs(batch, [layer])[0]
        if not layer:
            raise ZooError(f"The list of layers is empty. Name some that summary() lists for {self.name}.")
        return self._outputs(batch, layer)

    def summary(self) -> Summary:
        """List the layers, with their output shapes, parameters and multiply-accumulates for one image.

        Returns:
            An object that prints as a table, and has the attributes ``layers``, ``parameters`` and ``macs``.
        """
        return summarize(self.symbol, self.input_shape)

    def state_dict(self) -> Arrays:
        """Copy the weights, under the names and in the shapes of the module that the model came from.

        Returns:
            NumPy arrays by name.
        """
        self._check_params()
        return state.state_dict(self._params, self.card.origin.get(state.STATE_KEY))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the weights with those of a state dict.

        Args:
            state_dict: NumPy arrays or tensors, with the names and shapes that ``state_dict()`` gives.

        Raises:
            ZooError: If a name or a shape differs.
        """
        arrays, record = state.with_state(state_dict, self._params, self.card.origin.get(state.STATE_KEY))
        self.params.update(arrays)
        self.card = replace(self.card.for_other_weights(), trained=True)
        if record:
            self.card = replace(self.card, origin=self.card.origin | {state.STATE_KEY: record})

    def to_gluon(self, ctx: Any = None) -> Any:
        """Convert the model to a Gluon block, ready to run or train.

        Args:
            ctx: The MXNet context for the weights. The default is the CPU.

        Returns:
            A hybridized ``gluon.SymbolBlock`` with a copy of the weights.
        """
        return gluon_block(stored(self), ctx or mx.cpu())

    def to_torch(self) -> Any:
        """Convert the model to a PyTorch module.

        Returns:
            A ``torch.nn.Module`` in evaluation mode, with a copy of the weights under the same names.

        Raises:
            ZooError: If PyTorch is not installed, or a layer cannot be converted.
        """
        self._check_params()
        return torch_module(self.symbol, self._params, self.card)

    def export(
        self,
        path: PathLike,
        *,
        preprocess: bool = False,
        opset: int | None = None,
        batch_size: int | None = None,
        half: bool = False,
        stages: bool = False,
        novelty: bool = False,
        stock_layers: bool = False,
        int8: Any = None,
        int8_budget: float | None = None,
        int8_symmetric: bool = False,
    ) -> None:
        """Write the model for another runtime, and check the file's outputs against the model's.

        Args:
            path: The file, whose suffix chooses the format: ``.onnx``, ``.pt`` (TorchScript), ``.pt2``
                (torch.export), ``.tflite`` (LiteRT), ``.param`` (ncnn), ``.prototxt`` (Caffe), ``.cfg``
                (Darknet), or ``.safetensors`` or ``.npz`` (the weights alone).
            preprocess: Make an ONNX or LiteRT graph take uint8 NHWC RGB images of the input's size.
            opset: ONNX's opset, from 11 to 21. The default is the lowest that the graph needs.
            batch_size: Fix the batch size of an ONNX, ``.pt2``, LiteRT or Caffe file.
            half: Store float16, for ONNX, LiteRT, ncnn or the weights alone. Inputs and outputs stay float32.
            stages: Have an ONNX or PyTorch file give the feature maps of ``stages``, in NCHW, and no logits.
            novelty: Have an ONNX or PyTorch file give each image's ``novelty`` as a second output.
            stock_layers: Use only the layers of BVLC's Caffe, and none of a fork.
            int8: Images on which to calibrate an INT8 ONNX or LiteRT file.
            int8_budget: The percentage points of accuracy that INT8 may lose. The default is 1.
            int8_symmetric: Use signed values without zero points, as TensorRT requires.

        Raises:
            ZooError: If the format lacks a layer or an option, or the outputs differ. Nothing is written.
        """
        require_usable(self)
        options = Options(
            preprocess=preprocess,
            opset=opset,
            batch_size=batch_size,
            half=half,
            stages=stages,
            novelty=novelty,
            stock_layers=stock_layers,
            int8=int8,
            int8_budget=int8_budget,
            int8_symmetric=int8_symmetric,
        )
        for note in export(stored(self), user_path(path), options).notes():
            log.info(note)

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint that plain MXNet loads, the model card and a README.

        One of timm's architectures also gets the files that ``timm.create_model("local-dir:...")`` reads.

        Args:
            folder: The folder, which is created if need be. A model in it is replaced, and other files stay.

        Raises:
            ZooError: If that would replace another tool's files, or replace a model with unusable weights.
        """
        contents = stored(self)
        problem = unusable_array(contents)
        if problem and holds_model(user_path(folder)):
            raise ZooError(
                f"In {self.name}, {problem}. Save it into another folder, to keep the model in {folder}."
            )
        save_with_companions(contents, user_path(folder))
        if problem:
            log.warning(f"In {self.name}, {problem}, so import_model will refuse {folder}.")

    def push_to_hub(self, repo: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload what ``save`` writes to the Hugging Face Hub, where "hf-hub:OWNER/NAME" names it.

        Args:
            repo: The repository, as "OWNER/NAME". It is created if need be.
            private: With False, anyone can download the model.
            token: A token that may write. The default is that of ``hf auth login`` or of HF_TOKEN.

        Returns:
            The address of the repository's page.

        Raises:
            ZooError: If the upload fails, or if the repository is public and ``private`` is True.
        """
        from zoo.model.pushing import push  # Imported late: the Hub's client is slow.

        require_usable(self)
        return push(stored(self), repo, private, token)

    @out_of_memory("Pass fewer or smaller images.")
    def _outputs(self, given: Any, outputs: Sequence[Wanted]) -> list[NDArray[np.float32]]:
        of_batches = list(map(self._runner(outputs), self._batches(given)))
        if len(of_batches) == 1:
            return of_batches[0]
        return [np.concatenate(parts) for parts in zip(*of_batches, strict=True)]

    def _batches(self, given: Any) -> Iterator[NDArray[np.float32]]:
        """Preprocess images batch by batch, and refuse an input without any."""
        is_empty = True
        for batch in batches_of(given, self.card):
            is_empty = False
            yield batch
        if is_empty:
            raise ZooError(f"{self.name} got no images. Pass at least one.")

    def _runner(self, outputs: Sequence[Wanted]) -> Runner:
        backend = self._backend(outputs)

        def run(batch: NDArray[np.float32]) -> list[NDArray[np.float32]]:
            with self._explained(batch):
                return backend(batch, self._params)

        return run

    def _settle(self, batch: NDArray[np.float32]) -> Placement:
        with self._explained(batch):
            return self._backend([Output.OWN]).settle(batch, self._params)

    def _backend(self, outputs: Sequence[Wanted]) -> Backend:
        def new_backend() -> Backend:
            require_usable(self)
            return Backend(symbol_for(self.symbol, self.card, outputs), self._placement)

        # The symbol comes as its handle, since comparing two symbols builds a third.
        key = self.symbol.handle, tuple(outputs), self._placement, self._watched.version()
        return self._remembered.get(key, new_backend)

    def _explained(self, batch: NDArray[np.float32]) -> AbstractContextManager[None]:
        remedy = f"Pass images of shape {self.input_shape}."
        return explained(f"{self.name} cannot run on a batch of shape {batch.shape}", remedy)

    def _explainer_if_any(self) -> Explainer | None:
        return explainer_of(self)

    def _check_params(self) -> None:
        self._params.update({name: as_float32(array) for name, array in self._params.items()})
        check_shapes(Stored(self.symbol, self._params, self.card))


def forward_of(model: Model) -> Forward:
    """Give a function that runs the model on preprocessed batches, and is set up once for all of them."""
    return _first(model._runner([Output.OWN]))


def settled_runtime(model: Model, batch: NDArray[np.float32]) -> Placement:
    """Move a model to the runtime that would serve many such batches, without waiting for them."""
    return model._settle(batch)


def placed(model: Model, placement: Placement) -> Model:
    """Give a model with the same weights that runs elsewhere."""
    twin = Model(*stored(model))
    twin._placement = placement
    return twin


def predictor_of(model: Model) -> Runner:
    """Give a function from a batch to its logits, and to the features for novelty if it can score that."""
    if model.card.novelty:
        return model._runner([Output.OWN, ForNovelty(model.card.novelty.layer)])
    return model._runner([Output.OWN])


def explainer_of(model: Model) -> Explainer:
    return GradCam(stored(model), lambda layer: _first(model._runner([layer])))


def _first(run: Runner) -> Forward:
    return lambda batch: run(batch)[0]


def stored(model: Model) -> Stored:
    """Give what is saved of a model."""
    model._check_params()
    return without_stale_scores(Stored(model.symbol, model._params, model.card))


def require_usable(model: Model) -> None:
    problem = unusable_array(stored(model))
    if problem:
        raise ZooError(f"In {model.name}, {problem}. Correct it, or take weights from before that happened.")
