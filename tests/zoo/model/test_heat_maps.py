from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import zoo
from tests import colours
from tests.support import encoded, put, randomize, zoo_command
from zoo import mx
from zoo.data.augment.transforms import central_crop, seen_box
from zoo.data.decode.pictures import RawPicture


@pytest.fixture
def finder(register):
    """A model whose classes are the colours that it sees anywhere."""

    def finder(data, num_classes):
        cells = mx.sym.Pooling(data, kernel=(2, 2), stride=(2, 2), pool_type="avg")
        pooled = mx.sym.Pooling(cells, kernel=(1, 1), global_pool=True, pool_type="avg")
        return mx.sym.FullyConnected(mx.sym.Dropout(pooled), name="fc", num_hidden=num_classes)

    model = colours.built(finder, ["red", "green", "blue"])
    model.params["fc_weight"][:] = np.eye(3) - 1 / 3
    model.preprocess = zoo.Preprocess()
    return model


def spotted():
    image = np.zeros((60, 100, 3), np.uint8)
    image[12:22, 30:40, 0], image[38:46, 60:68, 2] = 255, 255
    return image


def peak(heat):
    return np.unravel_index(heat.argmax(), heat.shape)


@pytest.mark.parametrize(
    ("resize", "crop_fraction"), [("cover", 0.875), ("stretch", 1), ("letterbox", 1), ("border", 1)]
)
def test_the_peak_lies_on_the_class_in_the_images_own_pixels(finder, resize, crop_fraction):
    finder.preprocess = replace(finder.preprocess, resize=resize, crop_fraction=crop_fraction)
    heat = finder.explain(spotted())
    assert (heat.shape, heat.dtype, heat.min(), heat.max()) == ((60, 100), np.float32, 0, 1)
    np.testing.assert_allclose(peak(heat), (17, 35), atol=5)
    np.testing.assert_allclose(peak(finder.explain(encoded(spotted()), "blue")), (42, 64), atol=6)
    np.testing.assert_array_equal(finder.explain(spotted(), 2), finder.explain(spotted(), "Blue"))


@given(
    st.integers(40, 200),
    st.integers(40, 200),
    st.sampled_from(["cover", "stretch", "letterbox", "border"]),
    st.sampled_from([0.7, 0.875, 1, 1.15]),
)
def test_the_seen_box_is_what_the_crop_shows(width, height, resize, crop_fraction):
    across, down = np.meshgrid(np.arange(width), np.arange(height))
    picture = RawPicture(np.dstack([across, down, down]).astype(np.uint8))
    preprocess, shape = zoo.Preprocess(resize=resize, crop_fraction=crop_fraction), (3, 80, 100)
    left, top, right, bottom = seen_box(picture.size, shape, preprocess)
    expected = left + (right - left) * 0.555, top + (bottom - top) * 44.5 / 80
    np.testing.assert_allclose(central_crop(picture, shape, preprocess)[44, 55, :2] + 0.5, expected, atol=3)


def test_the_gradient_is_pytorchs(register):
    def flat_head(data, num_classes):
        maps = zoo.conv_act_layer(data, "a", 8, stride=4)
        hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(maps, num_hidden=9, name="hidden"), name="norm")
        return mx.sym.FullyConnected(mx.sym.tanh(hidden), name="fc", num_hidden=num_classes)

    model = randomize(colours.built(flat_head, ["red", "green"]))
    batch = model.preprocess.normalize(colours.images_of(["red"], 3)[0])
    maps = torch.tensor(model.features(batch, model.stages[-1]), requires_grad=True)
    weights = {name: torch.tensor(array) for name, array in model.params.items()}
    hidden = maps.flatten(1) @ weights["hidden_weight"].T + weights["hidden_bias"]
    normed = (hidden - weights["norm_moving_mean"]) / (weights["norm_moving_var"] + 1e-3).sqrt() + weights[
        "norm_beta"
    ]
    (normed.tanh() @ weights["fc_weight"][1]).sum().backward()
    expected = (maps.grad * (maps - maps.mean((2, 3), keepdim=True))).sum(1).relu().detach().numpy()
    ours = zoo.model.explainer_of(model)(batch, [1, 1, 1])
    np.testing.assert_allclose(ours, expected / expected.max(axis=(1, 2), keepdims=True), atol=1e-4)


def test_predict_draws_a_file_for_each_image_which_is_never_taken_for_data(finder):
    finder.save("model")
    for name in ("a/1.png", "b/1.png"):
        put(f"images/{name}", encoded(spotted()))
    for _ in range(2):
        assert len(zoo_command("predict", "model", "images", "--heatmaps", "images/maps", "--json")) == 2
    drawn = sorted(map(str, Path("images/maps").rglob("*.jpg")))
    assert drawn == ["images/maps/a/1.png.heatmap.jpg", "images/maps/b/1.png.heatmap.jpg"]
    green = np.array(Image.open(drawn[0]))[..., 1]
    assert green.shape == (60, 100)
    np.testing.assert_allclose(peak(green), (17, 35), atol=5)


def test_an_image_with_the_longest_name_gets_a_heat_map_too(finder):
    finder.save("model")
    zoo_command("predict", "model", put("x" * 251 + ".png", encoded(spotted())), "--heatmaps", "maps")
    assert len(list(Path("maps").glob("xxx*.heatmap.jpg"))) == 1


def test_what_cannot_be_explained_is_refused(finder):
    refusals = {
        "no class 'rde'": (spotted(), "rde"),
        "a number below 3": (spotted(), 3),
        "exactly one image": ([spotted()] * 2,),
        "Cannot decode": (encoded(spotted())[:80],),
    }
    for message, arguments in refusals.items():
        with pytest.raises(zoo.ZooError, match=message):
            finder.explain(*arguments)
    with pytest.raises(zoo.ZooError, match="gives features"):
        zoo.get_model("finder", num_classes=0).explain(spotted())


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["resnet18_v1b", "vit_tiny_patch16_224"])
def test_real_weights_point_at_the_animal_and_random_ones_do_not(name, reference_data, downloaded):
    downloaded(name)
    fish = Image.open(reference_data / "imagenet/images/n01440764_tench.JPEG").resize((96, 96))
    grass = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)).resize(
        (280, 224)
    )

    def hits(model):
        for left, top in [(40, 16), (144, 16), (40, 112), (144, 112)]:
            scene = grass.copy()
            scene.paste(fish, (left, top))
            row, column = peak(model.explain(scene, 0))
            yield top <= row < top + 96 and left <= column < left + 96

    assert all(hits(zoo.get_model(name, pretrained=True)))
    assert not all(hits(zoo.get_model(name, seed=0)))
