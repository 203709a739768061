"""The census of preprocessing: each setting of three libraries, from JPEG files, against their own code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torchvision import models
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import zoo
from zoo.card import ImageShape, Preprocess
from zoo.data import Loader
from zoo.pretrained import from_timm, from_torchvision, timm_config
from zoo.pretrained.from_transformers import default_processor
from zoo.pretrained.probing import Transform, require_equal, unequal_error
from zoo.pretrained.processor import matching_input, processed

# An input matches if, in each photograph, it is off by at most so many levels of 255 on average.
LEVELS = 1
# A real model matches if none of its probabilities is off by more.
PROBABILITY = 0.02
# Each with the size to run it at. 288 is timm's test size.
REAL_MODELS = (
    ("hf-hub:microsoft/resnet-50", 224),
    ("hf-hub:google/vit-base-patch16-224", 224),
    ("hf-hub:timm/resnet18.a1_in1k", 224),
    ("hf-hub:timm/resnet18.a1_in1k", 288),
    ("timm:resnet18.a1_in1k", 224),
    ("resnet18_v1b.a1_in1k", 288),
)
Result = dict[str, Any]


class Setting(NamedTuple):
    name: str
    # Reads it as an import does, or raises a ZooError
    ours: Callable[[], tuple[ImageShape, Preprocess]]
    theirs: Transform


def timms_settings() -> Iterator[Setting]:
    """Give each distinct setting of the pretrained configs, also at their test sizes."""
    seen = set()
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name).to_dict()  # type: ignore[union-attr]
        for at_test_size in (False, True):
            resolved = resolve_data_config(pretrained_cfg=config, use_test_size=at_test_size)
            is_of_no_size = at_test_size and resolved["input_size"] == tuple(config["input_size"])
            if not is_of_no_size and str(resolved) not in seen:
                seen.add(str(resolved))
                yield timms_setting(name, config, at_test_size)


def timms_setting(name: str, config: dict[str, Any], at_test_size: bool = False) -> Setting:
    resolved = resolve_data_config(pretrained_cfg=config, use_test_size=at_test_size)
    shape = resolved["input_size"]

    def ours() -> tuple[ImageShape, Preprocess]:
        from_timm.check_input(config, shape, name)
        return shape, timm_config.input_of(config, shape[0], shape)[1]

    return Setting(f"timm:{name}@{shape[1]}", ours, create_transform(**resolved))


def torchvisions_settings() -> Iterator[Setting]:
    def ours(transform: Any, name: str) -> tuple[ImageShape, Preprocess]:
        shape, preprocess = from_torchvision.input_of(transform)
        require_equal(preprocess, shape, transform, name)
        return shape, preprocess

    distinct: dict[str, Setting] = {}
    for model in models.list_models(models):
        for weights in models.get_model_weights(model):
            name, transform = f"torchvision:{model}.{weights.name}", weights.transforms()
            distinct.setdefault(repr(transform), Setting(name, partial(ours, transform, name), transform))
    yield from distinct.values()


def transformers_settings() -> Iterator[Setting]:
    """Give each image processor that a classifier has, with its defaults."""
    model_types = [
        one
        for one in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.keys() - {"timm_wrapper"}
        if transformers.CONFIG_MAPPING[one] in transformers.IMAGE_PROCESSOR_MAPPING
    ]
    distinct = {type(one).__name__: one for one in map(default_processor, sorted(model_types))}
    for name, processor in sorted(distinct.items()):
        yield transformers_setting(name, processor)


def transformers_setting(name: str, processor: Any) -> Setting:
    def ours() -> tuple[ImageShape, Preprocess]:
        matched = matching_input(processor, channels=3)
        if not matched:
            raise unequal_error(name)
        return matched

    return Setting(f"transformers:{name}", ours, partial(processed, processor))


def examine_setting(setting: Setting, photos: Sequence[Path]) -> Result:
    try:
        shape, preprocess = setting.ours()
    except zoo.ZooError:
        return {"name": setting.name, "outcome": "refused"}
    ((images, _),) = Loader((photos, [0] * len(photos)), len(photos), shape=shape, preprocess=preprocess)
    theirs = np.stack([setting.theirs(_opened(photo)) for photo in photos])
    levels = np.abs(preprocess.normalize(images) - theirs) * preprocess.mean_and_std()[1]
    error = float(levels.mean(axis=(1, 2, 3)).max())
    return {"name": setting.name, "outcome": "match" if error <= LEVELS else "WRONG", "error": error}


def examine_real_model(source: str, side: int, photos: Sequence[Path]) -> Result:
    """Compare the probabilities that ``predict`` gives for the files with those of the library's pipeline."""
    name = f"real:{source}@{side}"
    try:
        model = zoo.import_model(source, input_shape=(3, side, side))
    except zoo.ZooError as error:
        return {"name": name, "outcome": "refused", "reason": str(error)}
    rows = model.predict(photos, top_k=len(model.classes))
    ours = np.array([[one.probability for one in sorted(row, key=lambda one: one.index)] for row in rows])
    if "resnet18" in source:
        theirs = _timms_probabilities("resnet18.a1_in1k", side, photos)
    else:
        theirs = _pipelines_probabilities(source.removeprefix("hf-hub:"), photos)
    difference = float(np.abs(ours - theirs).max())
    return {
        "name": name,
        "outcome": "match" if difference <= PROBABILITY else "WRONG",
        "error": difference,
        "same_class": f"{(ours.argmax(1) == theirs.argmax(1)).sum()}/{len(photos)}",
    }


def examine_inputs(photos: Sequence[Path]) -> Iterator[Result]:
    for setting in (*transformers_settings(), *timms_settings(), *torchvisions_settings()):
        yield examine_setting(setting, photos)
    for source, side in REAL_MODELS:
        yield examine_real_model(source, side, photos)


def summary(results: Sequence[Result]) -> Iterator[str]:
    yield f"An input matches within {LEVELS} level of 255, on average over each photograph."
    yield f"A real model matches within {PROBABILITY} of each probability."
    for group in ("transformers", "timm", "torchvision", "real"):
        own = [one for one in results if one["name"].startswith(f"{group}:")]
        errors = [one["error"] for one in own if one["outcome"] == "match"]
        yield f"{group}: {len(errors)} of {len(own)} match, by {max(errors, default=0):.2g} at worst"
        for outcome in ("refused", "WRONG"):
            names = [one["name"].partition(":")[2] for one in own if one["outcome"] == outcome]
            yield f"  {outcome}: {', '.join(names) or 'none'}"


def _timms_probabilities(name: str, side: int, photos: Sequence[Path]) -> Any:
    module: Any = timm.create_model(name, pretrained=True).eval()
    at_test_size = side != module.pretrained_cfg["input_size"][1]
    settings = resolve_data_config(model=module, use_test_size=at_test_size)
    transform = create_transform(**settings)
    with torch.no_grad():
        return np.concatenate([module(transform(_opened(photo))[None]).softmax(1) for photo in photos])


def _pipelines_probabilities(repository: str, photos: Sequence[Path]) -> Any:
    pipeline = transformers.pipeline("image-classification", repository, device="cpu")
    config: Any = pipeline.model.config
    config.id2label = {number: str(number) for number in config.id2label}  # Two classes are called "crane".
    rows = pipeline([str(photo) for photo in photos], top_k=config.num_labels)
    return np.array(
        [[one["score"] for one in sorted(row, key=lambda one: int(one["label"]))] for row in rows]
    )


def _opened(photo: Path) -> Image.Image:
    with Image.open(photo) as image:
        return image.convert("RGB")
