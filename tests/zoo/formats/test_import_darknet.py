import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import zoo
from tests.darknet_files import libdarknet, write_weights
from tests.support import but_the_slowest, noise, relative_error, unavailable
from train.command.models import build_model
from train.config import Config
from train.plan.job import ModelNeeds
from zoo import mx
from zoo.formats.darknet import layers as darknet_layers

CONV = "[convolutional] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky"
HEAD = "[avgpool] [convolutional] filters=5 activation=linear [softmax]"


def cfg(layers, height=12, width=12, channels=3):
    return "\n".join(f"[net] height={height} width={width} channels={channels} {layers}".split()) + "\n"


def prepare(text, **options):
    """Write net.cfg and random net.weights for it, and return the number of floats."""
    Path("net.cfg").write_text(text)
    shapes = {}
    for name, array in zoo.import_model("net.cfg").params.items():
        if found := re.fullmatch(r"[a-z]+_(\d+)_weight|batchnorm_(\d+)_bn_gamma", name):
            shapes[int(found[1] or found[2])] = array.shape
    return write_weights(text, shapes, **options)


def imported(**options):
    return zoo.import_model("net.cfg", "net.weights", **options)


def assert_matches_libdarknet(text):
    model = imported(batchnorm="pjreddie_cpu")
    image = noise(model, 1)
    ours = model(image).ravel()
    if model.task == "multi_label":  # It ended in Darknet's default activation, the sigmoid.
        ours = 1 / (1 + np.exp(-ours))
    error = relative_error(ours, libdarknet(text.partition("[softmax]")[0], image, ours.size))
    print(f"error {error:.1e}")
    assert error < 1e-4


def opencv(text, batch):

    Path("reference.cfg").write_text(text.partition("[softmax]")[0])
    net = cv2.dnn.readNetFromDarknet("reference.cfg", "net.weights")
    net.enableWinograd(False)
    net.setInput(batch)
    return net.forward()


@pytest.mark.parametrize(
    ("name", "floats"),
    but_the_slowest(
        [
            ("tiny", 1_046_488),
            ("darknet", 7_323_480),
            ("darknet19", 20_856_776),
            ("darknet53", 41_645_640),
            ("densenet201", 17_206_440),
            ("resnet18", 11_523_496),
            ("vgg-16", 138_357_544),
        ],
        "vgg",
        "darknet53",
    ),
)
@pytest.mark.thorough
def test_public_cfgs_match_libdarknet(name, floats, reference_data):
    text = (reference_data / f"darknet/{name}.cfg").read_text()
    assert prepare(text) == floats
    assert_matches_libdarknet(text)
    Path("net.weights").unlink()


@pytest.mark.parametrize(
    ("name", "floats"), [("csdarknet53-omega", 27_677_512), ("efficientnet_b0", 4_890_040)]
)
@pytest.mark.thorough
def test_alexeyabs_public_cfgs_match_opencv(name, floats, reference_data):
    text = (reference_data / f"darknet/{name}.cfg").read_text()
    assert prepare(text, version=(0, 2, 5)) == floats
    model = imported()
    for key, array in model.params.items():
        array -= np.float32(9e-6 * key.endswith("_var"))  # OpenCV's epsilon is 1e-6, not Darknet's 1e-5.
    batch = noise(model, 1)
    error = relative_error(model(batch), opencv(text, batch).reshape(1, -1))
    print(f"error {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize(
    "layers",
    [
        *(
            f"[convolutional] filters=8 activation=linear [conv] filters=40 size=3 activation={name}"
            for name in "logistic loggy relu relie ramp elu selu hardtan lhtan plse stair tanh".split()  # noqa: SIM905
        ),
        "[conv] filters=6 size=2 stride=2 padding=1 [conv] filters=4 groups=2 size=3",
        "[conv] filters=2 size=2 flipped=1",
        f"{CONV} [connected] output=7 batch_normalize=1 activation=leaky [dropout] [conn] output=4",
        f"{CONV} [activation] activation=tanh",
        f"{CONV} [normalization] size=4 alpha=0.01 beta=0.6 kappa=2",
        "[crop] crop_height=7 crop_width=9 [conv] filters=2 [crop] crop_height=3 crop_width=3 noadjust=1",
        f"{CONV} [conv] filters=3 [route] layers=-1,0 [route] layers=-1",
        f"{CONV} [maxpool] size=2 stride=2 [conv] filters=12 [shortcut] from=0 alpha=0.5 beta=2",
        f"{CONV} [conv] filters=4 size=3 stride=2 [shortcut] from=-2 activation=leaky",
        f"{CONV} [conv] filters=4 size=3 stride=2 [route] layers=0 [shortcut] from=1 alpha=3",
        f"{CONV} [conv] filters=9 size=3 [shortcut] from=-2",
        f"{CONV} [soft] groups=2 temperature=3 [conn] output=3 [cost]",
    ],
)
@pytest.mark.thorough
def test_each_section_and_activation_matches_libdarknet(layers):
    text = cfg(layers)
    prepare(text)
    assert_matches_libdarknet(text)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("swish", lambda x: x / (1 + np.exp(-x))),
        ("mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("hard_mish", lambda x: np.select([x > 0, x > -2], [x, x + x * x / 2])),
        ("relu6", lambda x: x.clip(0, 6)),
        ("gelu", lambda x: 0.5 * x * (1 + np.tanh(0.797885 * x + 0.035677 * x**3))),
        ("revleaky", lambda x: np.maximum(x, 0.1 * x)),
        ("plse", lambda x: np.select([x < -4, x > 4], [0.01 * (x + 4), 0.01 * (x - 4) + 1], 0.125 * x + 0.5)),
    ],
)
def test_alexeyabs_activations_follow_their_formulas(name, formula):
    Path("net.cfg").write_text(cfg(f"[activation] activation={name}"))
    model = zoo.import_model("net.cfg")
    assert relative_error(model(noise(model) * 5), formula(noise(model) * 5)) < 1e-5


def test_alexeyabs_route_groups_and_gates_follow_their_rules():
    layers = "[empty] [route] layers=0,0 groups=2 group_id=1 [sam] from=0 [route] layers=0 groups=4 "
    Path("net.cfg").write_text(
        cfg(layers + "[scale_channels] from=2 scale_wh=1 [shortcut] from=0,1", channels=4)
    )
    model = zoo.import_model("net.cfg")
    x = noise(model)
    routed = x[:, [2, 3, 2, 3]]
    assert relative_error(model(x), routed * x * x[:, :1] + x + routed) < 1e-6


@pytest.mark.thorough
@settings(max_examples=200)
@given(
    sides=st.tuples(st.integers(1, 13), st.integers(1, 13)),
    strides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    size=st.integers(1, 5),
    padding=st.none() | st.integers(0, 4),
    kind=st.sampled_from(["maxpool", "local_avgpool"]),
)
def test_random_pooling_of_a_negative_map_follows_the_rule(sides, strides, size, padding, kind):
    total = size - 1 if padding is None else padding
    assume(total < size <= min(sides) + total)
    stated = "" if padding is None else f"padding={padding}"
    Path("net.cfg").write_text(
        cfg(f"[{kind}] size={size} stride_y={strides[0]} stride_x={strides[1]} {stated}", *sides)
    )
    model = zoo.import_model("net.cfg", output=0)
    x, reduce = -1 - abs(noise(model)), np.max if kind == "maxpool" else np.mean
    down, across = (
        [
            slice(max(0, start - total // 2), start - total // 2 + size)
            for start in range(0, side + total - size + 1, step)
        ]
        for side, step in zip(sides, strides, strict=True)
    )
    expected = np.array(
        [[reduce(x[:, :, rows, columns], axis=(2, 3)) for columns in across] for rows in down]
    )
    assert relative_error(model(x), expected.transpose(2, 3, 0, 1)) < 1e-5


@settings(max_examples=15)
@given(*[st.integers(5, 12)] * 2, st.integers(2, 5), st.integers(1, 3), st.integers(0, 2), st.integers(1, 3))
@pytest.mark.thorough
def test_random_convolutions_and_pools_match_libdarknet(height, width, size, stride, padding, pool):
    layers = f"[conv] filters=6 groups=3 size={size} stride={stride} padding={padding} activation=linear"
    text = cfg(f"{layers} [maxpool] size={pool} stride={stride}", height, width)
    prepare(text)
    assert_matches_libdarknet(text)


def test_dilation_equals_a_kernel_with_holes():
    prepare(cfg("[conv] filters=2 size=3 pad=1 dilation=2 activation=linear"))
    dilated = imported()
    Path("wide.cfg").write_text(cfg("[conv] filters=2 size=5 pad=1 activation=linear"))
    wide = zoo.import_model("wide.cfg")
    wide.params = {**dilated.params, "convolutional_0_weight": np.zeros((2, 3, 5, 5))}
    wide.params["convolutional_0_weight"][..., ::2, ::2] = dilated.params["convolutional_0_weight"]
    assert relative_error(dilated(noise(wide)), wide(noise(wide))) < 1e-5


def test_both_batchnorm_formulas_and_both_forks_batchnorm_sections():
    """Against the formulas: libdarknet crashes on this section."""
    for version in ((0, 2, 0), (0, 2, 5)):
        prepare(cfg("[batchnorm]"), version=version, variance=1e-5)
        stored = np.frombuffer(Path("net.weights").read_bytes()[20:], "<f4").reshape(-1, 3, 1, 1)
        beta, (gamma, mean, variance) = stored[0] * (len(stored) == 4), stored[-3:]
        x = noise(imported()) / 100
        for formula, divisor in {
            "standard": np.sqrt(variance + 1e-5),
            "pjreddie_cpu": np.sqrt(variance) + 1e-6,
        }.items():
            assert relative_error(imported(batchnorm=formula)(x), gamma * (x - mean) / divisor + beta) < 1e-5


def test_both_header_sizes_and_transposed_dense_weights():
    results = []
    for version in ((0, 2, 0), (0, 1, 0), (1001, 0, 0)):
        prepare(cfg("[conn] output=5"), version=version)
        results.append(imported().params["connected_0_weight"])
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[2], results[0].reshape(-1, 5).T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda content: content + bytes(4),
            "1,196 bytes, and the cfg needs 1,192: 4 are left after.* convolutional_2",
        ),
        (
            lambda content: content[:-4],
            "1,188 bytes, and the cfg needs 1,192: layer convolutional_2 .* 180 and 176",
        ),
        (lambda content: content[:-180], "backbone_only=True"),
        (lambda content: content[:7], "7 bytes"),
    ],
)
def test_a_file_of_another_size_is_refused_with_both(change, message):
    prepare(cfg(f"{CONV} {HEAD}"))
    Path("net.weights").write_bytes(change(Path("net.weights").read_bytes()))
    with pytest.raises(zoo.ZooError, match=message):
        imported()


def test_backbone_weights_on_request_and_a_backbone_out_of_a_detector(caplog):
    prepare(cfg(f"{CONV} {HEAD}"))
    expected = imported(output=0)
    Path("yolo.cfg").write_text(cfg(f"{CONV} [conv] filters=2 [upsample] stride=2 [yolo] mask=0,1"))
    with pytest.raises(zoo.ZooError, match=r"(?s)line 13: layer 2 \[upsample\].*line 15: layer 3 \[yolo\]"):
        zoo.import_model("yolo.cfg", "net.weights")
    cut = zoo.import_model("yolo.cfg", "net.weights", output=0)
    assert np.array_equal(cut(noise(cut)), expected(noise(cut)))
    assert cut(noise(cut)).shape == (2, 8, 12, 12)

    Path("net.weights").write_bytes(Path("net.weights").read_bytes()[:-180])
    partial = imported(backbone_only=True)
    assert all(np.array_equal(partial.params[name], array) for name, array in expected.params.items())
    assert "start afresh: convolutional_2_weight, convolutional_2_bias" in caplog.text


def test_imagenet_class_order_by_darknets_own_synset_list():
    synsets = Path("/usr/share/darknet/data/imagenet.labels.list")
    if not synsets.exists():
        unavailable("needs Debian's package darknet")
    prepare(cfg(f"{CONV} [conv] filters=1000 batch_normalize=1 activation=leaky [avgpool] [softmax]"))
    theirs, usual = imported(classes=synsets), imported(classes=synsets, class_order="imagenet")
    assert usual.classes == sorted(theirs.classes) != theirs.classes
    config = {"name": "import", "path": "net.cfg", "classes": str(synsets), "class_order": "imagenet"}
    needs = ModelNeeds((3, 12, 12), False, 1000, None)
    assert build_model(Config(model=config), needs).classes == usual.classes
    places = [theirs.classes.index(name) for name in usual.classes]
    assert relative_error(usual(noise(usual)), theirs(noise(usual))[:, places]) < 1e-6


def test_predict_resizes_and_scales_as_darknet_does():
    prepare(cfg("[conn] output=4 activation=linear [softmax] temperature=2", 3, 3))
    pixels = np.random.default_rng(0).integers(0, 256, (9, 15, 3), np.uint8)
    corners_aligned = pixels[::4, 3:12:4].transpose(2, 0, 1) / 255
    expected = libdarknet(Path("net.cfg").read_text(), corners_aligned, 4)
    (predictions,) = imported().predict([pixels])
    assert {one.index: one.probability for one in predictions} == pytest.approx(
        dict(enumerate(expected)), 1e-4
    )


def test_numbers_end_anywhere_and_the_first_key_wins(caplog):
    Path("net.cfg").write_text(
        cfg("") + "[ conv ] # first\n filters = 4 0 #32\nfilters=7\n; note\nsize=1.9\nrate=1\n"
    )
    assert zoo.import_model("net.cfg").params["convolutional_0_weight"].shape == (40, 3, 1, 1)
    assert "change nothing here: rate (section at line 5)" in caplog.text


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[conv] xnor=1", "line 5: .*uses xnor"),
        ("[conv] share_index=0", "uses share_index"),
        ("[softmax] tree=data/9k.tree", "uses tree"),
        ("[conv] activation=leaki", "Did you mean leaky"),
        ("[conv] activation=leaky#x", "runs relu"),
        ('[conv] filters="8"', "would read as 0"),
        ("[conv] stride=0", "stride must be"),
        ("[conv] filters=9999999 size=99 pad=1", "above the limit"),
        ("[route] layers=-1", "earlier layers"),
    ],
)
def test_what_cannot_be_exact_is_refused(layers, message):
    Path("net.cfg").write_text(cfg(layers))
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model("net.cfg")


def test_a_converter_for_a_section_of_ones_own(monkeypatch):
    monkeypatch.setitem(darknet_layers.CONVERTERS, "upsample", None)

    @zoo.register_layer("darknet", "upsample")
    def upsample(layer):
        return mx.sym.UpSampling(layer.input, scale=layer.section.integer("stride", 2), sample_type="nearest")

    text = cfg(f"{CONV} [upsample] stride=3")
    prepare(text)
    assert_matches_libdarknet(text)
