import hashlib
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors
import timm
import torch
from safetensors.numpy import load_file, save_file

import zoo
from tests.darknet_files import libdarknet, write_weights
from tests.support import (
    ALL_WEIGHTS,
    but_the_slowest,
    gluoncv_zoo,
    noise,
    put,
    python,
    randomized,
    relative_error,
    zoo_command,
)
from zoo import mx
from zoo.builders.registry import build_symbol
from zoo.card import imagenet
from zoo.graph.summary import summarize
from zoo.importing.pretrained import published_weights
from zoo.importing.spec import HubRepository, parse_name
from zoo.pretrained import catalog
from zoo.pretrained.timm_config import input_of
from zoo.system.extras import hidden

# `make test-weights` checks every entry. These cover each layout and each way to resize a head.
SOME = [
    "resnet18_v1b",
    "resnet18_v2",
    "resnet50_v2",
    "darknet_tiny",
    "darknet_ref",
]
SOME += [
    "shufflenet_v1",
    "shufflenet_v2",
    "gluoncv:mobilenetv3_small",
    "gluoncv:alexnet",
    "gluoncv:squeezenet1.1",
]
SOME += ["gluoncv:cifar_resnet20_v1", "gluoncv:resnet18_v1b_0.89"]
# Usual random weights saturate their gates, so that the last bit of a pixel changes GluonCV's own logits.
CHAOTIC = ["gluoncv:senet_154", "gluoncv:resnest101", "gluoncv:resnest200"]
GLUON_ENTRIES = [
    name
    for name, weights in catalog.catalog().items()
    if weights.file.endswith(".params") and (weights.model in SOME or ALL_WEIGHTS)
]


@pytest.fixture
def publish(server, monkeypatch):
    """Puts a file in the place of an entry's real one, under the same address on loopback."""

    def serve(weights, path):
        address = f"{server.url}/good/{weights.url.split('/', 3)[3]}"
        digest = weights.hash and hashlib.sha1(path.read_bytes()).hexdigest()
        monkeypatch.setitem(
            catalog.catalog(), weights.name, replace(weights, url=address, other_urls=(), hash=digest)
        )
        assert path.stat().st_size == pytest.approx(weights.bytes, rel=0.05)
        if address.endswith(".zip"):
            with zipfile.ZipFile(server.folder / Path(address).name, "w") as archive:
                archive.write(path, weights.file)
        else:
            path.rename(server.folder / path.name)

    yield serve
    for path in [*Path().rglob("*.params"), *Path().rglob("*.zip"), *Path().rglob("*.weights")]:
        path.unlink()  # They add up to gigabytes.


def publishers_block(weights):
    get_model = gluoncv_zoo().get_model
    from gluoncv2.model_provider import get_model as get_imgclsmob

    if weights.publisher == "imgclsmob":
        return get_imgclsmob(weights.file.partition("-")[0])
    return get_model(weights.model.removeprefix("gluoncv:"))


def assert_takes_new_classes_at_160_px(weights, model):
    tuned = zoo.get_model(weights.model, pretrained=weights.tag, num_classes=7, input_shape=(3, 160, 160))
    changed = [name for name, array in model.params.items() if not np.array_equal(array, tuned.params[name])]
    assert [len(tuned.params[name]) for name in changed] in ([7], [7, 7])
    logits = tuned(noise(tuned))
    assert (logits.shape, np.isfinite(logits).all()) == ((2, 7), True)


@pytest.mark.parametrize(
    "name",
    GLUON_ENTRIES,
)
@pytest.mark.thorough
def test_each_entry_matches_its_publishers_class(name, publish):
    weights = catalog.catalog()[name]
    block = randomized(publishers_block(weights), weights.input_shape)
    if weights.model in CHAOTIC:
        for gamma in block.collect_params(".*gamma").values():
            gamma.set_data(gamma.data() * 0.75)
    if "_0." in name and "resnet" in name:  # GluonCV reads its pruned ResNets' files by prefixed name.
        arrays = {
            key.replace(block.name, "resnetv1d"): one.data() for key, one in block.collect_params().items()
        }
        mx.nd.save("net.params", arrays)
    else:
        block.save_parameters("net.params")
    publish(weights, Path("net.params"))
    model = zoo.get_model(weights.model, pretrained=weights.tag)
    batch = noise(model, 1)
    error = relative_error(model(batch), block(mx.nd.array(batch)).asnumpy())
    print(f"error {error:.1e}")
    assert error < 1e-4
    assert (model.classes, model.preprocess) == (list(weights.classes), weights.preprocess)
    assert_takes_new_classes_at_160_px(weights, model)


@pytest.mark.parametrize("with_prefix", [True, False])
@pytest.mark.parametrize("model", but_the_slowest(["resnet18_v2", "resnet18_v1b", "darknet53"], "53"))
@pytest.mark.thorough
def test_older_files_that_go_by_prefixed_name(model, with_prefix, publish):
    weights = catalog.find(model, "gluon_in1k")
    block = randomized(publishers_block(weights), (3, 224, 224))
    block.collect_params().save("net.params", strip_prefix="" if with_prefix else block.prefix)
    publish(weights, Path("net.params"))
    ours = zoo.import_model(weights.name)
    batch = noise(ours, 1)
    assert relative_error(ours(batch), block(mx.nd.array(batch)).asnumpy()) < 1e-4


@pytest.mark.thorough
def test_darknet19_matches_libdarknet_in_the_usual_class_order(publish, reference_data, caplog):
    path, weights = reference_data / "darknet/darknet19.cfg", catalog.find("darknet19")
    arrays = zoo.import_model(path).params
    shapes = {int(name.split("_")[1]): array.shape for name, array in arrays.items() if array.ndim == 4}
    write_weights(path.read_text(), shapes, version=(0, 1, 0))
    image = np.random.default_rng(0).random((1, 3, 256, 256), np.float32)
    theirs = libdarknet(path.read_text().partition("[softmax]")[0], image, 1000)
    publish(weights, Path("net.weights").rename("darknet19.weights"))
    model = zoo.get_model("darknet19", pretrained=True)
    order = [one.devkit_id - 1 for one in imagenet.classes()]
    error = relative_error(model(image)[0], theirs[order])
    print(f"error {error:.1e}")
    assert error < 1e-4
    assert (order.index(0), model.classes[278], "only its size" in caplog.text) == (278, "kit fox", True)
    assert_takes_new_classes_at_160_px(weights, model)


@pytest.mark.parametrize("depth", [18, 50])
@pytest.mark.thorough
def test_timms_real_weights_give_timms_results(depth, reference_data, downloaded):
    downloaded(f"resnet{depth}_v1b")
    model, folder = zoo.get_model(f"resnet{depth}_v1b", pretrained=True), reference_data / "imagenet"
    (path,) = folder.glob(f"*resnet{depth}*.npz")
    theirs, batch = np.load(path), np.random.RandomState(0).standard_normal((2, 3, 224, 224))
    error = relative_error(model(batch), theirs["noise_logits"])
    paths = [
        folder / "images" / line.split("\t")[2] for line in (folder / "images.lst").read_text().splitlines()
    ]
    step = 1 if ALL_WEIGHTS else {18: 5, 50: 20}[depth]
    paths, expected = paths[::step], theirs["image_top5"][::step, 0]
    same = ([best[0].index for best in model.predict(paths)] == expected).sum()
    print(f"error {error:.1e}, the same class on {same} of {len(paths)}")
    assert error < 1e-4
    assert same >= len(paths) - len(paths) // 100


def test_a_repository_by_name_equals_its_catalog_entry(downloaded):
    downloaded("hf-hub:timm/resnet18.a1_in1k")
    entry, named = (
        zoo.get_model("resnet18_v1b", pretrained=one) for one in ("a1_in1k", "timm/resnet18.a1_in1k")
    )
    assert all(np.array_equal(array, named.params[name]) for name, array in entry.params.items())
    assert entry.classes == named.classes
    assert np.allclose(entry.preprocess.mean_and_std(), named.preprocess.mean_and_std())
    assert (named.preprocess.crop_fraction, named.preprocess.interpolation) == (0.95, "bicubic")


@pytest.fixture
def tuned_in_timm(downloaded):
    """A folder as timm saves a model with three classes."""
    arrays = load_file(downloaded("resnet18_v1b"))
    arrays |= {name: arrays[name][[5, 9, 2]] for name in ("fc.weight", "fc.bias")}
    config = {
        "architecture": "resnet18",
        "label_names": ["x", "y", "z"],
        "pretrained_cfg": {"input_size": [3, 64, 64]},
    }
    put("mine/config.json", json.dumps(config).encode())
    save_file(arrays, "mine/model.safetensors")
    return arrays


def test_a_local_safetensors_file_in_each_way_and_precision(tuned_in_timm):
    path, whole = "mine/model.safetensors", zoo.get_model("resnet18_v1b.a1_in1k", input_shape=(3, 64, 64))
    expected = whole(noise(whole))[:, [5, 9, 2]]
    for model in (
        zoo.import_model("mine"),
        zoo.import_model("resnet18_v1b", path),
        zoo.get_model("resnet18_v1b", pretrained=path),
    ):
        assert (model.classes, model.input_shape) == (["x", "y", "z"], (3, 64, 64))
        assert relative_error(model(noise(model)), expected) < 1e-6
    halves = {
        name: (one.astype("<f4").view("<u4") >> 16).astype("<u2")
        for name, one in tuned_in_timm.items()
        if one.ndim
    }
    content = safetensors.numpy.save(halves)
    size = int.from_bytes(content[:8], "little")
    header = content[8 : 8 + size].replace(b'"U16"', b'"BF16"')
    model = zoo.import_model(put(path, len(header).to_bytes(8, "little") + header + content[8 + size :]))
    assert np.allclose(model.params["fc_weight"], tuned_in_timm["fc.weight"], rtol=2**-7, atol=0)


def test_other_networks_are_refused_even_if_the_shapes_fit(tuned_in_timm):
    with pytest.raises(zoo.ZooError, match="holds a resnet18_v1b, not a resnet34_v1b"):
        zoo.get_model("resnet34_v1b", pretrained="mine")
    save_file(tuned_in_timm | {"layer1.0.se.fc1.weight": np.ones(2, "f4")}, "se.safetensors")
    with pytest.raises(zoo.ZooError, match=r"layer1\.0\.se\.fc1\.weight.*which the model lacks"):
        zoo.import_model("se.safetensors")
    with pytest.raises(zoo.ZooError, match="not a whole safetensors file"):
        zoo.import_model(put("cut.safetensors", Path("se.safetensors").read_bytes()[:-9]))
    for change in (
        {"architecture": "resnetblur18"},
        {"model_args": {"act_layer": "silu"}},
        {"global_pool": "max"},
    ):
        put("mine/config.json", json.dumps({"architecture": "resnet18", **change}).encode())
        with hidden("timm"), pytest.raises(zoo.ZooError, match=r"describes resnet.*does not build.*timm"):
            zoo.import_model("mine")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mlp", {}, "No weights are published for mlp. These models have them: convnext_atto.*shufflenet_v2"),
        ("gluoncv:shufflenet_v1", {}, "have them: gluoncv:"),
        ("resnet18", {}, "Did you mean resnet18_v"),
        ("resnet18_v1b", {"pretrained": "a1"}, "no weights tagged 'a1'.*a1_in1k"),
        ("resnet18_v1b", {"pretrained": "./gone.safetensors"}, "There is no ./gone"),
        ("resnet18_v1b.a1_in1k", {"pretrained": "gluon_in1k"}, "names its weights already"),
        ("resnet18_v1b", {"input_shape": (1, 28, 28)}, "take 3 channels"),
        ("shufflenet_v2", {"width": 0.5}, "trained without your width"),
        ("darknet19", {"act_type": "mish"}, "trained without your act_type"),
    ],
)
def test_what_cannot_be_pretrained_is_refused_before_any_download(name, options, message, server):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.get_model(name, **{"pretrained": True, **options})
    assert not Path("home").exists()


def test_listing_covers_every_imagenet_model_and_loads_nothing_heavy():
    assert set(zoo.list_models()) - set(zoo.list_models(pretrained=True)) == {"mlp", "lenet", "convnet9"}
    assert zoo.list_models("darknet5*", pretrained=True) == ["darknet53"]
    assert zoo.list_models("gluoncv:*v3_l*") == ["gluoncv:mobilenetv3_large"]
    assert zoo_command("list", "resnet50_v2", "--json")[0]["weights"][0]["publisher_top1"] == 77.11
    imported = python("-X", "importtime", "-m", "zoo", "list").stderr.split()
    assert {"zoo", "mxnet", "requests", "huggingface_hub"} & set(imported) == {"zoo"}


def test_the_list_sorts_and_filters():
    limits = ["--min-top1", 76, "--max-size", 50, "--max-params", 10, "--max-macs", 1]
    listed = zoo_command("list", "--sort", "top1", *limits, "--json")
    assert [one["name"] for one in listed] == [*(f"efficientnet_b{n}" for n in (1, 2, 0)), "convnext_femto"]
    for order, name in (
        ("macs", "mobilenetv3_small_050"),
        ("size", "darknet_tiny"),
        ("top5", "convnext_large"),
    ):
        assert zoo_command("list", "--sort", order).splitlines()[1].split()[0] == name
    assert "(a1h_in1k)" in zoo_command("list", "resnet50_v2", "--min-top1", 80)
    assert " - " not in zoo_command("list", "--pretrained").replace("\n", " ")
    with pytest.raises(zoo.ZooError, match="within these limits"):
        zoo_command("list", "--min-top1", 99)
    with pytest.raises(zoo.ZooError, match="no figures for 'timm:res"):
        zoo_command("list", "timm:res*", "--max-params", 6)


@pytest.mark.thorough
@pytest.mark.parametrize(("imported", "is_skipped"), [("json", True), ("triton", False)])
def test_the_last_collection_is_skipped_unless_triton_would_report_leaks(imported, is_skipped):
    pytest.importorskip(imported)
    report = "atexit.register(lambda: print(gc.get_freeze_count() > before))"
    script = f"import atexit, gc, {imported}; before = gc.get_freeze_count(); {report}"
    result = python("-c", f"{script}; from zoo.cli import main; main()", "list", "mlp")
    assert (result.stdout.split()[-1], result.stderr) == (str(is_skipped), "")


def test_timms_entries_say_what_timm_says():
    for weights in catalog.catalog().values():
        if weights.publisher != "timm":
            continue
        stated = timm.models.get_pretrained_cfg(weights.repository.removeprefix("timm/")).to_dict()
        shape, preprocess = input_of(stated, 3)
        assert weights.input_shape == shape
        if timm.__version__ != "1.0.15":  # That one, the oldest, states few.
            assert weights.licence.lower() == stated["license"]
        assert np.allclose(weights.preprocess.mean_and_std(), preprocess.mean_and_std())
        assert (
            replace(preprocess, mean=weights.preprocess.mean, std=weights.preprocess.std)
            == weights.preprocess
        )
        assert bool(weights.hash) == weights.checked_with_real_file
        assert weights.top1 < weights.top5


@pytest.mark.thorough
def test_the_catalog_counts_parameters_and_macs_as_the_builders_do():
    for weights in catalog.catalog().values():
        if not weights.is_gluoncv:
            symbol = build_symbol(weights.model, weights.input_shape, len(weights.classes), weights.variant)
            summary = summarize(symbol, weights.input_shape)
            assert (weights.parameters, weights.macs) == (summary.parameters, summary.macs), weights.name


def test_weights_without_a_known_hash_are_left_to_the_hubs_client():
    for name, repository in (
        ("convnext_femto", "convnext_femto.d1_in1k"),
        ("resnet50_v2.a1h_in1k", "resnetv2_50.a1h_in1k"),
    ):
        assert published_weights(parse_name(name)) == HubRepository(f"timm/{repository}")


def test_a_failed_download_names_a_second_source(monkeypatch):
    monkeypatch.setenv("ZOO_OFFLINE", "1")
    for name, other in (("darknet53", "darknet53.c2ns_in1k"), ("shufflenet_v2", "torchvision:shufflenet_v2")):
        with pytest.raises(zoo.ZooError, match=f"Or take {other}"):
            zoo.get_model(name, pretrained=True)


@pytest.mark.thorough
def test_weights_of_another_format_are_not_called_damaged_and_the_remedy_works():
    name = "mobilenetv3_small_050"
    module = timm.create_model(name)
    torch.save(module.state_dict(), "best.pth")
    with pytest.raises(zoo.ZooError, match=r"best.pth is a PyTorch file.*timm:NAME"):
        zoo.get_model(name, pretrained="best.pth")
    state = zoo.get_model(f"timm:{name}", pretrained="best.pth").state_dict()
    assert np.array_equal(state["classifier.weight"], module.classifier.weight.detach())
    zoo.get_model("mlp").export("whole.onnx")
    with pytest.raises(zoo.ZooError, match=r"whole.onnx is not an MXNet .params file.*imported by itself"):
        zoo.get_model(name, pretrained="whole.onnx")


def test_an_option_that_plain_weights_cannot_take_is_named(caplog):
    model = zoo.get_model("resnet18_v2", num_classes=2, input_shape=(3, 32, 32))
    np.savez("plain.npz", **model.params)
    zoo.get_model("resnet18_v2", pretrained="plain.npz")
    assert "cannot change" not in caplog.text
    zoo.get_model("resnet18_v2", pretrained="plain.npz", drop_path_rate=0.1)
    assert "drop_path_rate cannot change it. For stochastic depth, train with drop_path=" in caplog.text
