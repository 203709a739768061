"""Image classifiers as MXNet symbols: build, download, run, save and load them."""

from zoo import data
from zoo.builders import channel_shuffle, conv_act_layer

# Importing a family registers its models.
from zoo.builders import convnext as _convnext  # noqa: F401
from zoo.builders import darknet as _darknet  # noqa: F401
from zoo.builders import dinov2 as _dinov2  # noqa: F401
from zoo.builders import efficientnet as _efficientnet  # noqa: F401
from zoo.builders import mobilenet as _mobilenet  # noqa: F401
from zoo.builders import resnet as _resnet  # noqa: F401
from zoo.builders import shufflenet as _shufflenet  # noqa: F401
from zoo.builders import small as _small  # noqa: F401
from zoo.builders import vit as _vit  # noqa: F401
from zoo.builders.registry import register_model
from zoo.card import Preprocess
from zoo.errors import ZooError
from zoo.formats.custom import register_layer
from zoo.importing import get_model, import_model
from zoo.importing.names import list_models
from zoo.model import Model
from zoo.runtime import mx
from zoo.tasks.classification import Evaluation
from zoo.tasks.metrics import Prediction
from zoo.tasks.multi_label import MultiLabelEvaluation

__all__ = [
    "Evaluation",
    "Model",
    "MultiLabelEvaluation",
    "Prediction",
    "Preprocess",
    "ZooError",
    "channel_shuffle",
    "conv_act_layer",
    "data",
    "get_model",
    "import_model",
    "list_models",
    "mx",
    "register_layer",
    "register_model",
]
