"""The folders that transformers saves, and the licences of weights from each kind of source."""

import json
import logging
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import train
import zoo
from tests.support import noise, noisy, put, relative_error
from zoo.pretrained.processor import matching_input

LICENCE = "cc-by-nc-4.0"
README = f"---\nlicense: {LICENCE}\n---\n".encode()
NAMES = {0: "ant", 1: "bee", 2: "cat"}
TIMMS_INPUT = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": [0.3] * 3, "std": [0.4] * 3}


@pytest.fixture
def photo():
    return put("photo.png", noisy(0, (50, 70, 3), "PNG"))


@pytest.fixture
def on_the_hub(monkeypatch):
    """Serves the folder ``published`` as any repository. The cache gets only what is asked for."""

    def download(_repo_id, file, **_options):
        if not Path("published", file).is_file():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return put(f"cache/commit/{file}", Path("published", file).read_bytes())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def vit(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, initializer_range=0.3, **sizes, **options)
    return transformers.ViTForImageClassification(config).eval()


def wrapped(architecture, kind=transformers.TimmWrapperForImageClassification, **options):
    torch.manual_seed(0)
    stated = {"architecture": architecture, "pretrained_cfg": TIMMS_INPUT, "label_names": [*NAMES.values()]}
    return kind(transformers.TimmWrapperConfig.from_dict(stated | {"num_classes": 3} | options)).eval()


def assert_as_in_pipeline(model, module, processor, photo):
    pipeline = transformers.pipeline("image-classification", module, image_processor=processor, device="cpu")
    theirs = {one["label"]: one["score"] for one in pipeline(Image.open(photo))}
    ours = {one.label: one.probability for one in model.predict([photo], top_k=3)[0]}
    assert ours == pytest.approx(theirs, abs=2e-3)


@pytest.mark.parametrize(
    ("architecture", "shard_size", "options"),
    [
        ("mobilenetv3_small_050", "1MB", {"problem_type": "multi_label_classification"}),
        pytest.param("test_resnet", "1MB", {}, marks=pytest.mark.thorough),
        pytest.param("test_resnet", "1GB", {}, marks=pytest.mark.thorough),
    ],
)
def test_a_timm_model_that_transformers_saved(architecture, shard_size, options, photo):
    module = wrapped(architecture, **options)
    module.save_pretrained("net", max_shard_size=shard_size)
    assert json.loads(Path("net/config.json").read_text())["model_args"] is None
    assert Path("net/model.safetensors").exists() == (shard_size == "1GB")
    model, processor = zoo.import_model("net"), transformers.AutoImageProcessor.from_pretrained("net")
    assert_as_in_pipeline(model, module, processor, photo)
    assert matching_input(processor, 3)[1].crop_fraction == model.preprocess.crop_fraction == 0.8
    assert (
        relative_error(model(noise(model)), module(torch.tensor(noise(model))).logits.detach().numpy()) < 1e-4
    )


@pytest.mark.thorough
def test_a_timm_backbone_that_transformers_saved_gives_features():
    module = wrapped("test_resnet", transformers.TimmWrapperModel)
    module.save_pretrained("net")
    model = zoo.import_model("net")
    theirs = module(torch.from_numpy(noise(model))).pooler_output.detach().numpy()
    assert model.task == "features"
    assert relative_error(model(noise(model)), theirs) < 1e-4


@pytest.mark.usefixtures("on_the_hub")
def test_shards_without_a_processor_and_with_labels_from_1(photo, caplog):
    module = vit(id2label=NAMES)
    module.save_pretrained("published", max_shard_size="10KB")
    config = json.loads(Path("published/config.json").read_text())
    config |= {"id2label": {"3": "cat", "1": "ant", "2": "bee"}, "label2id": {"ant": 1, "bee": 2, "cat": 3}}
    put("published/config.json", json.dumps(config).encode())
    assert not Path("published/model.safetensors").exists()
    model = zoo.import_model("hf-hub:some/net")
    assert "without its image processor" in caplog.text
    assert_as_in_pipeline(model, module, transformers.ViTImageProcessor(size=32), photo)


@pytest.mark.thorough
def test_a_loaded_module_brings_the_processor_and_the_licence_of_its_folder(photo):
    processor = transformers.ViTImageProcessor(size=32, image_mean=0.2, image_std=0.1)
    vit(id2label=NAMES).save_pretrained("net")
    processor.save_pretrained("net")
    put("net/README.md", README)
    module = transformers.AutoModelForImageClassification.from_pretrained("net")
    model = zoo.import_model(module)
    assert_as_in_pipeline(model, module, processor, photo)
    assert model.card.licence == LICENCE


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"fc.weight": "lost.safetensors"}}, r"lost\.safetensors"),
        ({"weight_map": {"fc.weight": "other/part.safetensors"}}, "not an index of the shards beside it"),
        ([], "not an index of the shards beside it"),
    ],
)
def test_a_bad_index_of_shards_is_explained(index, message):
    put("net/config.json", b'{"architecture": "resnet18"}')
    put("net/model.safetensors.index.json", json.dumps(index).encode())
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model("net")


def from_timm_by_name(monkeypatch):
    save_file(timm.create_model("test_resnet").state_dict(), "net.safetensors")
    config = timm.models.get_pretrained_cfg("test_resnet")
    config.license, config.file, config.hf_hub_id, config.url = LICENCE, "net.safetensors", None, None
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "test_resnet.r160_in1k", config)
    return "timm:test_resnet.r160_in1k"


def from_timms_repository(_monkeypatch):
    module = timm.create_model("mobilenetv3_small_050", pretrained_cfg_overlay={"license": LICENCE})
    timm.models._hub.save_for_hf(module, "published", safe_serialization=True)
    return "hf-hub:some/net"


def from_transformers_repository(_monkeypatch):
    vit(id2label=NAMES).save_pretrained("published")
    put("published/README.md", README)
    return "hf-hub:some/net"


@pytest.mark.thorough
@pytest.mark.usefixtures("on_the_hub")
@pytest.mark.parametrize("source", [from_timm_by_name, from_timms_repository, from_transformers_repository])
def test_a_non_commercial_licence_is_shown_and_survives_training_and_exports(source, monkeypatch, caplog):
    def opened(name, **options):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "zoo"):  # As in a script that sets up no logging
            model = zoo.import_model(name, **options)
        assert f"{LICENCE}, which allows no commercial use" in caplog.text, name
        assert model.card.licence == LICENCE, name
        return model

    model = opened(source(monkeypatch), input_shape=(3, 32, 32), num_classes=2)
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    train.fit(model, (images, [0, 1, 0, 1]), epochs=1, engine="mxnet", run_dir="run")
    opened("run").save("saved")
    tuned = opened("saved")
    exports = {
        from_timm_by_name: ["net.pt2"],
        from_timms_repository: ["tuned.safetensors", "tuned.npz"],
        from_transformers_repository: ["net.onnx"],
    }
    for file in exports[source]:
        tuned.export(file)
        opened(file)
    if source is from_timm_by_name:
        tuned.export("net.prototxt")
        opened("net.prototxt", weights="net.caffemodel")
        tuned.export("net.cfg")
        opened("net.cfg", weights="net.weights")
