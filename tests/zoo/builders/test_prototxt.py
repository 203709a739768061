from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.caffe_files import caffemodel, opencv
from tests.support import REPOSITORY, noise, randomize, relative_error, sample
from zoo.builders.shufflenet import GENERATORS

PUBLIC = {
    "shufflenet_v1": "shufflenet_1x_g3_deploy.prototxt",
    "shufflenet_v2": "shufflenet_v2_1x_deploy.prototxt",
}
V2 = (REPOSITORY / "prototxt/shufflenet_v2.prototxt").read_text()


def _caffemodel(model):
    """The model's arrays under Caffe's layer names, in protobuf's wire format."""
    arrays, layers = model.params, {}
    for layer in model.summary().layers:
        name = layer.name
        if layer.op == "Convolution":
            layers[name] = [arrays[key] for key in (f"{name}_weight", f"{name}_bias") if key in arrays]
        elif layer.op == "BatchNorm":
            layers[name] = [arrays[f"{name}_moving_mean"], arrays[f"{name}_moving_var"], np.ones(1, "f")]
            layers[name.removesuffix("_bn") + "_scale"] = [arrays[f"{name}_gamma"], arrays[f"{name}_beta"]]

    return caffemodel(layers)


@pytest.mark.parametrize(("name", "file"), PUBLIC.items())
def test_our_weights_run_in_the_public_definition_in_opencv(name, file, reference_data):
    model = randomize(zoo.get_model(name, seed=0))
    public = (reference_data / "caffe" / file).read_text()
    batch = noise(model)
    assert relative_error(model(batch), opencv(public, batch, _caffemodel(model)).reshape(2, -1)) < 1e-4


@pytest.mark.parametrize(("name", "file"), PUBLIC.items())
def test_layer_names_and_shapes_are_the_public_ones(name, file, reference_data):
    public = zoo.get_model(name, prototxt=reference_data / "caffe" / file)
    assert zoo.get_model(name).summary() == public.summary()


@pytest.mark.parametrize("version", GENERATORS)
def test_shipped_files_are_the_generators_output(version):
    assert (REPOSITORY / f"prototxt/shufflenet_{version}.prototxt").read_text() == GENERATORS[version]()


def test_the_builder_reads_the_shipped_file(monkeypatch, tmp_path):
    edited = V2.replace("num_output: 1024", "num_output: 64").replace("num_output: 1000", "num_output: 5")
    (tmp_path / "shufflenet_v2.prototxt").write_text(edited.replace("dim: 224", "dim: 96"))
    monkeypatch.setattr("zoo.builders.shufflenet.shipped_folder", lambda *_: tmp_path)
    model = zoo.get_model("shufflenet_v2")
    assert model.params["fc1000_weight"].shape == (5, 64, 1, 1)
    assert model.input_shape == (3, 96, 96)


@pytest.mark.parametrize(("width", "count"), [(0.5, 1_366_792), (1.5, 3_503_624), (2, 7_393_996)])
def test_other_v2_widths_have_the_size_of_torchvisions(width, count):
    assert zoo.get_model("shufflenet_v2", width=width).num_parameters == count


@pytest.mark.parametrize(("groups", "channels"), sample([(1, 576), (2, 800), (4, 1088), (8, 1536)], 4, 8))
def test_other_v1_groups_and_widths(groups, channels):
    for width in (0.5, 1):
        model = zoo.get_model("shufflenet_v1", groups=groups, width=width, input_shape=(3, 64, 64))
        assert model.features(noise(model), "pool_ave").shape == (2, channels * width, 1, 1)


def test_files_as_windows_saves_them():
    text = f"# café {{\n{V2}".replace("\n", "\r\n").replace(" ", "\t")
    Path("é.PROTOTXT").write_bytes(text.encode("utf-8-sig"))
    assert zoo.get_model("shufflenet_v2", prototxt="é.PROTOTXT").num_parameters == 2_278_604
    for encoding in ("utf-16", "cp1252"):
        Path("é.PROTOTXT").write_bytes(text.encode(encoding))
        with pytest.raises(zoo.ZooError, match="not text in the encoding UTF-8"):
            zoo.get_model("shufflenet_v2", prototxt="é.PROTOTXT")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pool: MAX", "pool: MAX torch_pooling: true", r"line 7: .*torch_pooling"),
        ('type: "ReLU"', 'type: "Relu"', r"line 6: layer 'conv1_relu' \(Relu\) is not supported"),
        ('bottom: "pool1"', 'bottom: "pool_1"', "line 8: .*Did you mean pool1"),
        ("slice_point: 58", "slice_point: 200", "layer 'slice2'.*cannot cut 116"),
        ("group: 2", "group: 5", "layer 'shuffle1'.*must divide its 116"),
        ("stride: 2", "stride: 0", "line 3: .*stride"),
        ("stride: 1 pad: 1", "stride: 1", "layer 'concat2'.*do not fit"),
    ],
)
def test_a_bad_edit_is_refused_by_line(old, new, message):
    Path("net.prototxt").write_text(V2.replace(old, new, 1))
    with pytest.raises(zoo.ZooError, match=message):
        zoo.get_model("shufflenet_v2", prototxt="net.prototxt")


@given(st.data())
def test_a_damaged_file_gives_a_model_or_a_zoo_error(data):
    lines = V2.splitlines()
    tokens = " ".join([*lines[1:35], lines[-2].replace("conv5", "shuffle2"), lines[-1]]).split()
    place = data.draw(st.integers(0, len(tokens) - 1))
    tokens[place] = data.draw(st.sampled_from(["", "0", "1", "-1", "7", "{", "}", '"data"', '""', "top:"]))
    Path("net.prototxt").write_text(" ".join(tokens))
    try:
        outcome = zoo.get_model(
            "shufflenet_v2", prototxt="net.prototxt", input_shape=(3, 32, 32), num_classes=3
        )
    except zoo.ZooError as error:
        outcome = str(error)
    assert "net.prototxt" in outcome if isinstance(outcome, str) else outcome(noise(outcome)).shape == (2, 3)
