"""Opens a model that is of no use without trained weights: to predict, to evaluate or to teach."""

import os
from typing import Any

from zoo.errors import ZooError
from zoo.importing import import_model
from zoo.importing.resolver import holds_weights, names_a_model
from zoo.importing.sources import pretrained_source
from zoo.model import Model


def import_trained(definition: Any, weights: Any = None, **options: Any) -> Model:
    """Import a model, and refuse one without weights. A bare name means its default weights."""
    if not isinstance(definition, str | os.PathLike):
        return import_model(definition, weights, **options)
    default = names_a_model(definition) and not weights and pretrained_source(str(definition), True, {})
    source = default.definition if default else definition
    model = import_model(source, weights, **options)
    if isinstance(source, str | os.PathLike) and has_random_weights(source, weights):
        raise ZooError(f"{definition} holds no weights. Pass them with --weights.")
    return model


def has_random_weights(definition: Any, weights: Any) -> bool:
    return not weights and not holds_weights(definition)
