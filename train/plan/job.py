"""What a user asks for, by the command or by ``fit``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from train.config import DataConfig
from train.config.settings import Settings
from train.objective import Loss
from train.reporting.hooks import Hooks
from zoo import Model
from zoo.card import ImageShape
from zoo.data import Augment


class ModelNeeds(NamedTuple):
    """What the data asks of a model that is yet to be built."""

    input_shape: ImageShape
    # Whether any image size would do, so that a trained model keeps its own
    is_size_open: bool
    num_classes: int
    class_names: tuple[str, ...] | None
    # Whether the size is only that of small images, which a pretrained model should get enlarged
    is_size_of_images: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    # A script's model, or a function that builds the command's
    model: Model | Callable[[ModelNeeds], Model]
    # Whatever open_training_sets takes
    train_data: Any
    val_data: Any
    # What is stated about the data. A None leaves the choice to the plan.
    data: DataConfig
    settings: Settings
    # What config.yaml is to say, before the plan fills in its choices
    config: dict[str, Any]
    # The names of the classes, for data that has only their numbers
    class_names: tuple[str, ...] | None = None
    # It replaces the augmentation that ``data`` describes.
    augment: Augment | None = None
    # A Model, or its name or path
    teacher: Any = None
    loss: Loss | None = None
    hooks: Hooks = field(default_factory=Hooks)
    # The folder of the sweep that the job belongs to
    sweep_dir: str | None = None
    # What model=auto has tried and chosen, for run.json, and the features that it has computed
    search: dict[str, Any] | None = None
    known_features: dict[Any, Any] = field(default_factory=dict)

    @property
    def is_from_script(self) -> bool:
        return isinstance(self.model, Model)
