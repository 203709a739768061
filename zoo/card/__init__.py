"""The model card: everything about a model that is neither its graph nor its weights."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card.novelty import NoveltySummary
from zoo.card.pixels import Window, as_array, as_nhwc_pixels, as_window
from zoo.errors import ZooError
from zoo.system.private_paths import without_folders
from zoo.system.storage import parse_versioned_json

# Version 2 added the window, 3 thresholds and the letterbox, and 4 the task, heads, trained, licence,
# temperature, novelty, training, borders and resize_rounding.
FORMAT_VERSION = 4
# What the model card goes by in a file of another format
CARD_KEY = "symbol_zoo.card"
RESIZES = ("cover", "stretch", "letterbox")
CLASSIFICATION, MULTI_LABEL, FEATURES = "classification", "multi_label", "features"
USUAL_THRESHOLD = 0.5
PHOTO_CROP_FRACTION = 0.875
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "darknet")
ImageShape = tuple[int, int, int]


@dataclass(frozen=True)
class MeanImage:
    """A mean for every pixel, as Caffe has. ``np.asarray`` gives it as (channels, height, width)."""

    shape: tuple[int, ...]
    # Little-endian float32 in base64, which is also how the model card stores it
    values: str = field(repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.frombuffer(base64.b64decode(self.values), "<f4").reshape(self.shape).astype(dtype or "<f4")


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """How an image becomes the network's input.

    The image is resized and cropped at the centre. Its pixels, from 0 to 255 and in ``channel_order``, then
    become ``(pixel - mean) / std``.

    Attributes:
        mean: One value, one for each channel, or a mean image of (channels, height, width).
        std: One value, or one for each channel.
        channel_order: "rgb" or "bgr".
        crop_fraction: The share of the resized image that the central crop keeps. Above 1, the image is
            padded with black.
        resize: "cover" keeps the aspect ratio and crops what does not fit, and "stretch" resizes each side by
            itself. "letterbox" fits the image between black bars, and "border" pads it with the mean, as timm
            does.
        interpolation: "bilinear", "bicubic", "nearest", "lanczos", "box", "hamming" or "darknet".
        window: For images of more than 8 bits, the two values that become 0 and 255.
        crop_rounding: Where a crop starts whose corner falls between two pixels: on the "even" one, or
            "down".
        resize_rounding: How the resized image's other side is rounded: "down", or to the "nearest" pixel.
    """

    mean: tuple[float, ...] | MeanImage = (0.0,)
    std: tuple[float, ...] = (255.0,)
    channel_order: str = "rgb"
    crop_fraction: float = 1.0
    resize: str = "cover"
    interpolation: str = "bilinear"
    window: Window | None = None
    crop_rounding: str = "even"
    resize_rounding: str = "down"

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", _as_mean(self.mean))
        object.__setattr__(self, "std", tuple(map(float, np.ravel(self.std))))
        object.__setattr__(self, "window", as_window(self.window))
        has_border = self.crop_fraction > 1 or self.resize == "border"
        rules = {
            "mean must be finite": np.size(self.mean) and np.isfinite(self.mean).all(),
            "std must be positive": self.std and all(0 < value < np.inf for value in self.std),
            "channel_order must be rgb or bgr": self.channel_order in ("rgb", "bgr"),
            "crop_fraction must be above 0 and at most 2": 0 < self.crop_fraction <= 2,
            "darknet's interpolation adds no border": self.interpolation != "darknet" or not has_border,
            "resize must be cover or stretch, or letterbox or border": self.resize in (*RESIZES, "border"),
            f"interpolation must be one of {_INTERPOLATIONS}": self.interpolation in _INTERPOLATIONS,
            "crop_rounding must be even or down": self.crop_rounding in ("even", "down"),
            "resize_rounding must be down or nearest": self.resize_rounding in ("down", "nearest"),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ZooError(f"{rule}, in {self}.")

    @classmethod
    def usual(cls, shape: ImageShape) -> "Preprocess":
        """Choose the preprocessing for a model that states none.

        Args:
            shape: The input's (channels, height, width).

        Returns:
            ImageNet's mean and std for three channels, or else a division by 255. The central crop keeps
            0.875 of the image, or all of it for an input under 64 pixels.
        """
        crop_fraction = PHOTO_CROP_FRACTION if min(shape[1:]) >= 64 else 1.0
        if shape[0] != 3:
            return cls(crop_fraction=crop_fraction)
        return cls(mean=(123.68, 116.779, 103.939), std=(58.393, 57.12, 57.375), crop_fraction=crop_fraction)

    def mean_and_std(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Give the mean and the std as NumPy arrays.

        Returns:
            The pair (mean, std), shaped to broadcast over an NCHW batch.
        """
        mean, std = np.asarray(self.mean, np.float32), np.asarray(self.std, np.float32)
        return mean[None] if mean.ndim == 3 else mean.reshape(1, -1, 1, 1), std.reshape(1, -1, 1, 1)

    def normalize(self, images: Any) -> NDArray[np.float32]:
        """Normalise images that already have the input's size.

        Args:
            images: RGB pixels from 0 to 255, such as a ``Loader``'s batch.

        Returns:
            The float32 NCHW batch that ``model(batch)`` takes.

        Raises:
            ZooError: If the images do not fit the shape of the mean or the std.
        """
        given = as_array(images)
        if given.dtype.kind not in "biuf":
            raise ZooError("normalize takes an array of pixels. For image files, call model.prepare(images).")
        pixels = as_nhwc_pixels(given, self.window)
        planes = (pixels[..., ::-1] if self.channel_order == "bgr" else pixels).transpose(0, 3, 1, 2)
        mean, std = self.mean_and_std()
        both = np.broadcast_shapes(mean.shape, std.shape)
        if any(size not in (1, given) for size, given in zip(both, planes.shape, strict=True)):
            raise ZooError(f"Images of {planes.shape[1:]} do not fit a mean of {both[1:]}. Convert them.")
        values = planes.astype(np.float32, order="C")
        if mean.any():
            values -= mean
        values /= std
        return values


@dataclass(frozen=True)
class Head:
    """The classifier layer of a model, and whatever has weights after it."""

    # The name of the layer whose output it reads
    features: str
    # Each of its weights, with the axis that has an entry for each class. A temperature has none.
    weights: dict[str, int | None]


@dataclass(frozen=True)
class Training:
    """What a model was last trained on, and how it scored."""

    images: int
    validation_images: int
    # Only a public set has a name. That of a user's folder may be private.
    dataset: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    # A digest of the weights and the preprocessing that got those scores
    scored: str | None = None


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    input_shape: ImageShape
    classes: tuple[str, ...]
    preprocess: Preprocess
    # CLASSIFICATION, MULTI_LABEL or FEATURES. It follows the classes and thresholds, so they cannot disagree.
    task: str = field(init=False)
    # One, or in a distilled model several. It is empty if the graph has no head that can be told apart.
    heads: tuple[Head, ...] = field(default=(), repr=False)
    # It is None only in an older model card, until zoo.model.migration has seen the weights.
    trained: bool | None = False
    # Of the weights, if their publisher states one
    licence: str | None = None
    origin: dict[str, Any] = field(default_factory=dict, repr=False)
    # Only a multi-label model has them: for each class, the probability from which an image has it
    thresholds: tuple[float, ...] | None = field(default=None, repr=False)
    # What the logits must still be divided by. Only a checkpoint has one, which opening folds into its head.
    temperature: float = field(default=1.0, repr=False)
    # What the embeddings of the training images are like, if that is known
    novelty: NoveltySummary | None = field(default=None, repr=False)
    training: Training | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_shape", image_shape(self.input_shape))
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))
        object.__setattr__(self, "thresholds", _as_thresholds(self.thresholds, len(self.classes)))
        object.__setattr__(self, "task", self._fitting_task())
        if not isinstance(self.preprocess, Preprocess):
            raise ZooError(f"preprocess takes a zoo.Preprocess(...), not a {type(self.preprocess).__name__}.")
        if not 0 < self.temperature < np.inf:
            raise ZooError(f"temperature must be a number above 0, not {self.temperature}.")
        channels = self.input_shape[0]
        fitting = ((1, 1, 1), (channels, 1, 1), self.input_shape)
        if any(array.shape[1:] not in fitting for array in self.preprocess.mean_and_std()):
            raise ZooError(f"The mean and std need one value, or one for each of {channels} channels.")

    @property
    def class_axes(self) -> dict[str, int]:
        """The weights that have a row for each class, with the axis of those rows."""
        return {name: axis for head in self.heads for name, axis in head.weights.items() if axis is not None}

    def with_outputs(self, classes: Sequence[str], heads: tuple[Head, ...] = ()) -> "Card":
        """Describe the same model with a new head, or without classes, with none."""
        return replace(self, classes=tuple(classes), heads=heads, thresholds=None).for_other_weights()

    def for_other_weights(self) -> "Card":
        """Drop what was measured on the model, since it now computes something else."""
        return replace(self, novelty=None, training=None)

    def to_json(self) -> dict[str, Any]:
        """Give what is stored. Of a path, such as a builder's prototxt, that is only the file's name."""
        content: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        content["name"] = without_folders(self.name)
        for key, value in self.origin.get("options", {}).items():
            if isinstance(value, str):
                content["origin"]["options"][key] = without_folders(value)
        if not self.preprocess.window:
            del content["preprocess"]["window"]
        if self.preprocess.crop_rounding == "even":
            del content["preprocess"]["crop_rounding"]
        if self.preprocess.resize_rounding == "down":
            del content["preprocess"]["resize_rounding"]
        if not self.thresholds:
            del content["thresholds"]
        if self.temperature == 1:
            del content["temperature"]
        if not self.novelty:
            del content["novelty"]
        if not self.training:
            del content["training"]
        return content

    @classmethod
    def parse(cls, text: str | bytes, path: object) -> "Card":
        content = parse_versioned_json(text, FORMAT_VERSION, path)
        del content["format_version"]
        try:
            content["preprocess"] = Preprocess(**content["preprocess"])
            content["heads"] = tuple(Head(**head) for head in content.get("heads", ()))
            content.setdefault("trained", None)
            if content.get("novelty"):
                content["novelty"] = NoveltySummary(**content["novelty"])
            if content.get("training"):
                content["training"] = Training(**content["training"])
            task, card = content.pop("task", None), cls(**content)
            if task not in (None, card.task):
                raise ZooError(f"its task is {task!r}, but its classes and thresholds make it {card.task!r}")
            return card
        except (KeyError, TypeError, ValueError, ZooError) as error:
            raise ZooError(f"{path} is not a valid model card ({error}). Correct or restore it.") from error

    def _fitting_task(self) -> str:
        if not self.classes:
            return FEATURES
        return MULTI_LABEL if self.thresholds else CLASSIFICATION


def numbered(count: int) -> tuple[str, ...]:
    """Give the names of classes that have none."""
    return tuple(map(str, range(count)))


def fitted_mean(mean: NDArray[Any], shape: ImageShape) -> Any:
    """Crop a mean image as the images are cropped. One that is too small gives its channels' averages."""
    mean = mean[0] if mean.ndim == 4 else mean
    if mean.ndim != 3:
        return mean
    top, left = (mean.shape[1] - shape[1]) // 2, (mean.shape[2] - shape[2]) // 2
    if min(top, left) < 0:
        return mean.mean(axis=(1, 2))
    return mean[:, top : top + shape[1], left : left + shape[2]]


def _as_mean(mean: Any) -> tuple[float, ...] | MeanImage:
    values = np.asarray(MeanImage(tuple(mean["shape"]), mean["values"]) if isinstance(mean, dict) else mean)
    if values.ndim == 3 and values.shape[1:] != (1, 1):
        return MeanImage(values.shape, base64.b64encode(values.astype("<f4").tobytes()).decode())
    return tuple(map(float, values.ravel()))


def _as_thresholds(given: Any, classes: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        values = np.broadcast_to(np.asarray(given, np.float64), classes)
    except (TypeError, ValueError):
        values = np.array([np.nan])
    if not ((values >= 0) & (values <= 1)).all():
        raise ZooError(f"thresholds takes a probability from 0 to 1, or one for each of {classes} classes.")
    return tuple(values.tolist())


def storable(options: dict[str, Any]) -> dict[str, Any]:
    """Give a builder's options as a model card's origin stores them. NumPy's numbers stay numbers."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else str(value)

    return json.loads(json.dumps(options, default=plain))


def image_shape(shape: Any) -> ImageShape:
    sizes = tuple(shape) if isinstance(shape, list | tuple) else ()
    if len(sizes) != 3 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ZooError(f"An input shape is (channels, height, width), such as (3, 224, 224), not {shape!r}.")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])
