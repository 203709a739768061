"""The names of the models that there are."""

import fnmatch
import re

from zoo.builders.registry import registered_names
from zoo.formats.mxnet.gluoncv import PREFIX
from zoo.pretrained import libraries
from zoo.pretrained.catalog import catalog, published_for, split_tag
from zoo.pretrained.hub import HUB_PREFIXES
from zoo.pretrained.timm import DEFAULT_TAGS
from zoo.runtime import mx

# A missing darknet19.cfg is a wrong path, not a wrong tag.
_FILE_ENDINGS = ("cfg", "prototxt", "json", "params", "weights", "caffemodel", "safetensors", "npz", "onnx")


def list_models(pattern: str = "*", pretrained: bool = False) -> list[str]:
    """List the names that match a wildcard pattern. "gluoncv*" lists its pretrained models.

    "timm:*" and "torchvision:*" list those libraries' models.
    """
    if pattern.startswith(libraries.PREFIXES):
        return fnmatch.filter(libraries.names_in_library(pattern.partition(":")[0], pretrained), pattern)
    published = dict.fromkeys(weights.model for weights in catalog().values()) | DEFAULT_TAGS
    names = published if pattern.startswith(PREFIX[:-1]) else registered_names()
    return [
        name for name in names if fnmatch.fnmatchcase(name, pattern) and (name in published or not pretrained)
    ]


def is_model_name(name: str) -> bool:
    model, tag = split_tag(name)
    is_tagged = tag not in _FILE_ENDINGS and (bool(published_for(model)) or model in DEFAULT_TAGS)
    has_prefix = name.startswith((PREFIX, *HUB_PREFIXES, *libraries.PREFIXES))
    return has_prefix or is_tagged or name in list_models() or is_in_gluon(name)


def repository_of(model: str, tag: str | None) -> str | None:
    """Name timm's repository for a builder that has timm's name, unless the catalog has the weights."""
    if model not in DEFAULT_TAGS:
        return None
    name = f"{model}.{tag or DEFAULT_TAGS[model]}"
    return None if name in catalog() else f"{HUB_PREFIXES[0]}timm/{name}"


def is_in_gluon(name: str) -> bool:
    """Say whether it is one of MXNet's own models, which need no extra.

    "mobilenet0.25" is its function mobilenet0_25.
    """
    function = (
        name.replace("mobilenetv2", "mobilenet_v2").replace("inceptionv3", "inception_v3").replace(".", "_")
    )
    return bool(re.fullmatch(r"[a-z]+(\d.*|v\d.*|net)", name)) and hasattr(
        mx.gluon.model_zoo.vision, function
    )
