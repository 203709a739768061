"""The schema of the command's config: the settings, plus which model and data to use."""

from dataclasses import dataclass, field
from typing import Any

from train.config.settings import Settings
from zoo.data import Augment


@dataclass
class DataConfig:
    """None means that the data set decides."""

    name: str = "records"
    root: str | None = None
    # A path, a wildcard or a list of them
    train: Any = None
    val: Any = None
    val_fraction: float | None = None
    # A column, or a pattern on the path, that names the images which stay on one side of the split
    group: Any = None
    # A file of `zoo audit`, which relabels images or leaves them out
    corrections: str | None = None
    urls: list[str] | None = None
    samples: int | None = None
    num_classes: int | None = None
    # Whether an image has any number of classes
    multi_label: bool | None = None
    # One side, or [height, width]
    size: Any = None
    channels: int | None = None
    # "cover", "stretch" or "letterbox"
    resize: str | None = None
    crop_fraction: float | None = None
    # The values for black and white, in images of more than 8 bits
    window: list[float] | None = None
    # That of a table or a list of classes that is not in UTF-8
    encoding: str | None = None
    # The fields of zoo.data.Augment
    random_crop: bool | None = None
    min_area: float | None = None
    crop_aspect: float | None = None
    train_interpolation: str = Augment.train_interpolation
    pad: int = 0
    vertical_flip: bool | None = None
    rotate: float = 0
    blur: float = 0
    rand_augment: int = 0
    rand_magnitude: float = Augment.rand_magnitude
    rand_variant: str = Augment.rand_variant
    color_jitter: float = 0
    pca_noise: float = 0
    erase: float = 0
    erase_noise: str = Augment.erase_noise
    mirror: bool | None = None
    mixup: float = 0
    cutmix: float = 0
    mix_probability: float = Augment.mix_probability

    @property
    def sides(self) -> tuple[int, int] | None:
        """The height and width that ``size`` states."""
        if self.size is None:
            return None
        height, width = self.size if isinstance(self.size, list) else (self.size, self.size)
        return int(height), int(width)


@dataclass
class Config(Settings):
    # "name", and the options of that builder
    model: dict[str, Any] = field(default_factory=dict)
    # true, a tag, a Hugging Face repository or a safetensors file
    pretrained: Any = False
    # For model=auto: the time for the whole command, and that for one image on this CPU
    minutes: float | None = None
    max_latency_ms: float | None = None
    # Any trained model, to distil from
    teacher: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    # Measure the loader instead of training
    data_only: bool = False
    # Python files or modules that register builders
    imports: list[str] = field(default_factory=list)
