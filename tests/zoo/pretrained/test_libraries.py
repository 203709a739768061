"""The models of timm, torchvision and transformers, and the builders that have timm's names."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import train
import zoo
from tests.support import (
    ALL_WEIGHTS,
    but_the_slowest,
    class_folders,
    noise,
    put,
    python,
    relative_error,
    sample,
    train_command,
    unavailable,
)
from tests.translations import in_onnxruntime

REPOSITORIES = ["microsoft/resnet-50", "facebook/dinov2-small"]
if ALL_WEIGHTS:
    REPOSITORIES.append("google/vit-base-patch16-224")
# Twelve unlike families, each with what makes it small
FAMILIES = {
    "test_resnet": {},
    "test_vit": {"img_size": 64},
    "test_efficientnet_gn": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "ghostnet_050": {"drop_rate": 0},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "embed_dim": 24,
        "depths": (2, 2),
        "window_size": 4,
        "drop_path_rate": 0,
    },
    "mixer_s32_224": {"img_size": 64},
    "levit_128s": {"img_size": 64, "depth": (1, 1, 1)},
    "xcit_nano_12_p16_224": {"img_size": 64, "depth": 2},
    "beit_base_patch16_224": {"img_size": 64, "embed_dim": 48, "depth": 2},
}
# Our name, and timm's
BUILDERS = [
    ("mobilenetv3_small_050", "mobilenetv3_small_050"),
    ("mobilenetv3_large_100", "mobilenetv3_large_100"),
    ("efficientnet_b2", "efficientnet_b2"),
    ("convnext_atto", "convnext_atto"),
    ("vit_tiny_patch16_224", "vit_tiny_patch16_224"),
    ("cspdarknet53", "cspdarknet53"),
    ("darknet53", "darknet53"),
    ("resnet50_v2", "resnetv2_50"),
]
NATIVE_FILES = [
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_atto.d2_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
]


def census():
    """Imported late, since timm takes seconds to load."""
    from benchmarks import census

    return census


def load_into(module, model):
    module.load_state_dict(
        {name: torch.from_numpy(one) for name, one in model.state_dict().items()}, strict=True
    )
    return module.eval()


def error_against(module, model):
    with torch.no_grad():
        return relative_error(model(noise(model)), module(torch.from_numpy(noise(model))).numpy())


@pytest.fixture
def photos(reference_data):
    """All 200 for `make test-weights`."""
    return sorted((reference_data / "imagenet/images").iterdir())[:: 1 if ALL_WEIGHTS else 20]


def from_the_hub(repository):
    try:
        return zoo.import_model(f"hf-hub:{repository}")
    except zoo.ZooError as error:
        if "from Hugging Face" not in str(error):
            raise
        return unavailable(f"needs a download: {error}")


def assert_same_best(ours, theirs):
    same = int((np.array(ours) == np.array(theirs)).sum())
    print(f"the same class for {same} of {len(theirs)}")
    assert same >= len(theirs) - len(theirs) // 100


@pytest.mark.thorough
def test_a_sample_of_the_census():
    names = [
        "timm:test_byobnet",
        "timm:edgenext_xx_small",
        "timm:pit_ti_224",
        "torchvision:shufflenet_v2_x0_5",
    ]
    result = python("-m", "benchmarks.census", *names, env={"PYTHONPATH": str(Path(zoo.__file__).parents[1])})
    assert "timm: 3 of 3 exact" in result.stdout, result.stdout + result.stderr
    assert "torchvision: 1 of 1 exact" in result.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("name", but_the_slowest(FAMILIES, "ghostnet", "mixer", "levit"))
def test_the_gradients_on_both_engines_are_the_modules(name):
    module, _ = census().randomized(f"timm:{name}", num_classes=5, **FAMILIES[name])
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    model = zoo.import_model(module, input_shape=(3, 64, 64))
    batch, labels, start = noise(model, 8), np.arange(8) % 5, model.state_dict()
    logits = module.train().double()(torch.from_numpy(batch).double())
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    expected = {key: one.grad.numpy() for key, one in module.named_parameters() if one.grad is not None}
    largest = max(np.abs(one).max() for one in expected.values())
    for engine in ("mxnet", "torch"):
        model.load_state_dict(start)
        rate = 1000  # So that the step is far above the weights' rounding
        step = {"lr": rate, "momentum": 0, "weight_decay": 0, "schedule": "constant", "epochs": 1}
        train.fit(model, (batch, labels), engine=engine, run_dir=engine, **step)
        ours = {key: (start[key] - one) / rate for key, one in model.state_dict().items()}
        # An array whose true gradient is 0, such as a bias before BatchNorm, gets only rounding errors.
        worst = max(
            np.abs(ours[key] - one).max() / max(np.abs(one).max(), largest / 100)
            for key, one in expected.items()
        )
        print(f"{name} on {engine}: {worst:.1e}")
        assert worst < 1e-3


@pytest.mark.parametrize(("ours", "theirs"), sample(BUILDERS, *(name for name, _ in BUILDERS[1:])))
def test_a_builder_takes_timms_file_and_gives_it_back(ours, theirs):
    module, _ = census().randomized(f"timm:{theirs}", num_classes=7)
    save_file(module.state_dict(), "weights.safetensors")
    side = 224 if ours.startswith("vit") else 64
    model = zoo.get_model(ours, pretrained="weights.safetensors", input_shape=(3, side, side))
    assert model.card.origin["format"] == "timm"
    assert error_against(module, model) < 1e-4
    assert error_against(load_into(census().timm.create_model(theirs, num_classes=7), model), model) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("repository", NATIVE_FILES)
def test_timms_real_files_predict_as_in_timm_without_pytorch(repository, photos):
    timm, name = census().timm, repository.partition("/")[2]
    card = from_the_hub(repository).card
    script = f"""
import sys; sys.modules["torch"] = sys.modules["timm"] = None
import zoo
print([best[0].index for best in zoo.get_model({name!r}).predict(sys.argv[1:])])
"""
    ours = json.loads(python("-c", script, *photos).stdout)
    module = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=module))
    with torch.no_grad():
        assert_same_best(
            ours, [module(prepare(Image.open(one).convert("RGB"))[None]).argmax() for one in photos]
        )
    assert (card.classes[0], card.licence) == ("tench", "apache-2.0")


@pytest.mark.thorough
@pytest.mark.parametrize("repository", REPOSITORIES)
def test_the_real_files_of_transformers_predict_as_there(repository, photos):
    import transformers

    model, processor = from_the_hub(repository), transformers.AutoImageProcessor.from_pretrained(repository)
    kind = transformers.AutoModelForImageClassification if model.classes else transformers.AutoModel
    module = kind.from_pretrained(repository).eval()
    batches = [processor(Image.open(one).convert("RGB"), return_tensors="pt").pixel_values for one in photos]
    with torch.no_grad():
        results = [module(batch) for batch in batches]
    if model.classes:
        assert_same_best(
            [best[0].index for best in model.predict(photos)], [one.logits.argmax() for one in results]
        )
        return
    theirs = np.concatenate([one.pooler_output for one in results])
    on_pixels = relative_error(np.concatenate([model(batch) for batch in batches]), theirs)
    ours = model(photos)
    from_files = torch.cosine_similarity(torch.from_numpy(ours), torch.from_numpy(theirs)).min()
    print(f"features: {on_pixels:.1e} on the same pixels")
    print(f"from the files: {relative_error(ours, theirs):.1e}, and a cosine of {from_files:.5f}")
    assert on_pixels < 1e-4
    assert from_files > 0.999  # Pixels may differ by one level.


@pytest.mark.thorough
@pytest.mark.parametrize("prefix", ["", "timm:"])
def test_position_embeddings_are_resized_as_in_timm(prefix):
    from_the_hub(NATIVE_FILES[2])
    model = zoo.get_model(f"{prefix}vit_tiny_patch16_224", pretrained=True, input_shape=(3, 96, 128))
    module = census().timm.create_model("vit_tiny_patch16_224", pretrained=True, img_size=(96, 128)).eval()
    assert error_against(module, model) < 1e-4
    model.export("net.onnx")
    assert relative_error(in_onnxruntime("net.onnx", noise(model)), model(noise(model))) < 1e-4


@pytest.mark.thorough
def test_finetuning_from_the_command_line_loads_back_into_timm():
    from_the_hub(NATIVE_FILES[2])
    class_folders("pets", cat=6, dog=6)
    data = ["data=folder", "data.root=pets", "data.size=64", "epochs=1"]
    train_command("model=timm", "model.name=vit_tiny_patch16_224", "pretrained=true", *data)
    model = zoo.import_model("run")
    module = load_into(census().timm.create_model("vit_tiny_patch16_224", num_classes=2, img_size=64), model)
    assert list(model.classes) == ["cat", "dog"]
    assert error_against(module, model) < 1e-4


@pytest.mark.thorough
def test_torchvisions_models_bring_their_preprocessing_and_train(photographs):
    model = zoo.get_model("torchvision:squeezenet1_1", num_classes=3, seed=0)
    assert (model.input_shape, model.preprocess.crop_fraction, len(model.classes)) == (
        (3, 224, 224),
        0.875,
        3,
    )
    assert error_against(load_into(census().models.squeezenet1_1(num_classes=3), model), model) < 1e-4
    data = [f"data.train={photographs}", "data.size=64", "batch_size=8", "max_steps=2"]
    train_command("model=torchvision", "model.name=squeezenet1_1", *data)
    assert zoo.import_model("run").input_shape == (3, 64, 64)


def test_a_timm_model_by_name_with_other_classes_and_channels():
    model = zoo.get_model("timm:test_vit", num_classes=3, input_shape=(1, 32, 32), seed=0, depth=1)
    module = census().timm.create_model("test_vit", num_classes=3, in_chans=1, img_size=32, depth=1)
    assert error_against(load_into(module, model), model) < 1e-5
    with pytest.raises(zoo.ZooError, match=r"timm has no model named 'test_vitt'.*test_vit"):
        zoo.get_model("timm:test_vitt")


def test_a_backbone_of_transformers_gives_features_or_gets_a_head():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    module = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval()
    module.save_pretrained("backbone")
    model = zoo.import_model("backbone")
    theirs = module(torch.from_numpy(noise(model))).pooler_output.detach().numpy()
    assert not model.classes
    assert relative_error(model(noise(model)), theirs) < 1e-5
    assert zoo.import_model("backbone", num_classes=4)(noise(model)).shape == (2, 4)


def test_a_saved_model_of_transformers_crops_where_its_processor_does():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("backbone")
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}
    )
    processor.save_pretrained("backbone")
    zoo.import_model("backbone").save("saved")
    assert json.loads(Path("saved/model.json").read_text())["preprocess"]["crop_rounding"] == "down"
    model, generator = zoo.import_model("saved"), np.random.default_rng(0)
    for shape in [(32, 33), (32, 35), (35, 32), (39, 32)]:
        pixels = generator.integers(0, 256, (*shape, 3), np.uint8)
        theirs = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
        assert relative_error(model([Image.fromarray(pixels)]), model(theirs)) < 1e-4, shape


def test_a_repositorys_code_is_never_run():
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    put("theirs/config.json", json.dumps(config).encode())
    put("theirs/code.py", f"open({str(Path('ran').absolute())!r}, 'w')".encode())
    save_file({"weight": torch.ones(2)}, "theirs/model.safetensors")
    with pytest.raises(zoo.ZooError, match="own code is never run"):
        zoo.import_model("theirs")
    assert not Path("ran").exists()
