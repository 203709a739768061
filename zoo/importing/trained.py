"""Opens a model that is of no use without trained weights: to predict, to evaluate or to teach."""

from typing import Any

from zoo.errors import ZooError
from zoo.importing import import_model
from zoo.importing.pretrained import choose_source
from zoo.importing.spec import ModelName, has_weights, parse
from zoo.model import Model


def import_trained(definition: Any, weights: Any = None, **options: Any) -> Model:
    """Import a model, and refuse one without weights. A bare name means its default weights."""
    spec = parse(definition)
    if isinstance(spec, ModelName) and not weights:
        spec = choose_source(spec, pretrained=True, options={}).spec
    model = import_model(spec, weights, **options)
    if not weights and not has_weights(spec):
        raise ZooError(f"{definition} holds no weights. Pass them with --weights.")
    return model
