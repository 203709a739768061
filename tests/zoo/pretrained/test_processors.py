"""Each image processor that transformers has for a classifier is matched from the JPEG, or refused."""

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.auto import image_processing_auto, modeling_auto

import zoo
from tests.support import noisy, put
from zoo.data import Loader
from zoo.pretrained.processor import matching_input


def processor_of(model_type):
    classes = image_processing_auto.IMAGE_PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    return next(one for one in (classes.values() if isinstance(classes, dict) else classes) if one)()


@pytest.mark.thorough
def test_each_processor_is_matched_on_photographs_or_refused(reference_data):
    photos = sorted((reference_data / "imagenet/images").iterdir())[:40:10]
    with_processor = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.keys() - {"timm_wrapper"}
    model_types = with_processor & modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.keys()
    every = map(processor_of, sorted(model_types))
    processors = {type(one).__name__.removesuffix("Pil"): one for one in every}
    # As their publishers have set them
    processors["MobileViT at 288"] = transformers.MobileViTImageProcessor(size={"shortest_edge": 288})
    processors["ConvNeXt at 224"] = transformers.ConvNextImageProcessor(size={"shortest_edge": 224})
    processors["EfficientNet, nearest"] = transformers.EfficientNetImageProcessor(resample=0)
    refused = []
    for name, processor in processors.items():
        matched = matching_input(processor, channels=3)
        if not matched:
            refused.append(name)
            continue
        shape, preprocess = matched
        ((images, _),) = Loader((photos, [0] * 4), 4, shape=shape, preprocess=preprocess)
        opened = [Image.open(one).convert("RGB") for one in photos]
        theirs = processor(opened, return_tensors="np").pixel_values
        error = np.abs(preprocess.normalize(images) - theirs).mean() / theirs.std()
        print(name, f"{error:.4f}")
        assert error < 0.01, name
    print(f"{len(processors) - len(refused)} match; refused: {refused}")
    assert len(processors) - len(refused) >= 17
    assert not [name for name in refused if " " in name]


def saved_with(processor):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": 3}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained("model")
    processor.save_pretrained("model")
    return "model"


def test_efficientnets_second_division_by_the_std_is_kept():
    processor = transformers.EfficientNetImageProcessor(size={"height": 32, "width": 32}, include_top=True)
    model, photo = zoo.import_model(saved_with(processor)), put("a.png", noisy(0, (50, 70, 3), "PNG"))
    theirs = processor(Image.open(photo), return_tensors="np").pixel_values
    assert model(photo) == pytest.approx(model(theirs), rel=1e-2, abs=1e-3)


def test_a_processor_that_keeps_each_images_aspect_is_refused_with_a_remedy():
    folder = saved_with(transformers.BitImageProcessor(size={"shortest_edge": 32}, do_center_crop=False))
    with pytest.raises(zoo.ZooError, match="pass mean=, std= and input_shape="):
        zoo.import_model(folder)
    assert zoo.import_model(folder, mean=128, std=64, input_shape=(3, 32, 32)).preprocess.std == (64,)
