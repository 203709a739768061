"""The names of the models that there are."""

import fnmatch

from zoo.builders.registry import registered_names
from zoo.formats.mxnet.gluoncv import PREFIX
from zoo.pretrained.catalog import catalog


def list_models(pattern: str = "*", pretrained: bool = False) -> list[str]:
    """The names that match a wildcard pattern. One that starts with "gluoncv" lists its pretrained models."""
    published = dict.fromkeys(weights.model for weights in catalog().values())
    names = published if pattern.startswith(PREFIX[:-1]) else registered_names()
    return [
        name for name in names if fnmatch.fnmatchcase(name, pattern) and (name in published or not pretrained)
    ]
