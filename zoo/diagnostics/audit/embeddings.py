"""Chooses the pretrained model that an audit compares images with, and runs it over them."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from zoo.card.novelty import Floats
from zoo.data.datasets import small_shape
from zoo.data.loader import numbered_batches
from zoo.data.samples import Dataset
from zoo.data.samples.subset import Subset
from zoo.data.samples.turns import Indices
from zoo.importing import get_model
from zoo.model import Model
from zoo.scoring.evaluate import loader_for
from zoo.scoring.prediction import require_finite

# The first finds more, and takes twelve times as long.
THOROUGH_MODEL, QUICK_MODEL = "dinov2_small", "mobilenetv3_small_100"
MOST_FOR_THOROUGH_MODEL = 5000
# Small images, such as digits, gain nothing from a larger input. Both models take this one.
_SMALL_SIDE = 112
_BATCH_SIZE = 32


def default_model(data: Dataset, is_on_gpu: bool) -> Model:
    """Give a backbone that sees the whole of each image, since a defect may lie at its edge."""
    name = THOROUGH_MODEL if is_on_gpu or len(data) <= MOST_FOR_THOROUGH_MODEL else QUICK_MODEL
    small = small_shape(data)
    shape = (3, _SMALL_SIDE, _SMALL_SIDE) if small and max(small[1:]) <= _SMALL_SIDE else None
    model = get_model(name, pretrained=True, num_classes=0, input_shape=shape)
    model.preprocess = replace(model.preprocess, resize="stretch", crop_fraction=1)
    return model


def embedded(
    model: Model, data: Dataset, samples: Indices, workers: int | None, unreadable: dict[str, str]
) -> Iterator[tuple[Indices, Floats]]:
    """Give batches of those samples with their embeddings. Any that cannot be read go into ``unreadable``."""
    with closing(loader_for(model.card, Subset(data, samples), _BATCH_SIZE, workers=workers)) as loader:
        for places, (images, _) in numbered_batches(loader):
            if len(places):
                embeddings = model.embed(model.preprocess.normalize(images))
                require_finite(embeddings, model.card)
                yield samples[places], embeddings
        unreadable |= loader.skipped
