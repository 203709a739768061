"""The builder of DINOv2, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import train
import zoo
from tests.support import class_folders, noise, python, relative_error, unavailable
from tests.translations import in_onnxruntime
from zoo.builders import dinov2, vit
from zoo.model import explainer_of

REPOSITORY = "facebook/dinov2-small"


@pytest.fixture
def two_narrow_blocks(monkeypatch):
    monkeypatch.setitem(vit.SIZES, "small", (16, 2, 2))


@pytest.fixture(scope="module")
def published():
    """Download the real file, and give transformers' module for it."""
    import transformers

    try:
        return transformers.Dinov2Model.from_pretrained(REPOSITORY).eval()
    except OSError as error:
        return unavailable(f"needs a download: {error}")


def features_of(module, batch):
    with torch.no_grad():
        tokens = module(torch.as_tensor(batch)).last_hidden_state.numpy()
    return np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)])


@given(side=st.integers(1, 37), rows=st.integers(1, 40), columns=st.integers(1, 40))
def test_positions_are_resampled_as_pytorch_does(side, rows, columns):
    positions = np.random.default_rng(side).standard_normal((1, 1 + side * side, 3), np.float32)
    grid = torch.from_numpy(positions[:, 1:]).reshape(1, side, side, 3).permute(0, 3, 1, 2)
    theirs = torch.nn.functional.interpolate(grid, (rows, columns), mode="bicubic").flatten(2).mT
    ours = dinov2.resized_positions(positions, (3, 14 * rows, 14 * columns))
    np.testing.assert_allclose(ours, np.hstack([positions[:, :1], theirs]), atol=1e-4)


def test_a_size_that_is_no_multiple_of_the_patch_is_refused():
    with pytest.raises(zoo.ZooError, match=r"cannot take 32x100.*multiples of 14, such as 28x98"):
        zoo.get_model("dinov2_small", input_shape=(3, 32, 100))


@pytest.mark.parametrize("count", [0, 5, 24, 2.0, "4"])
def test_blocks_that_cannot_be_evenly_spaced_are_refused(count):
    with pytest.raises(zoo.ZooError, match=r"pooled_blocks must divide.*\[1, 2, 3, 4, 6, 12\]"):
        zoo.get_model("dinov2_small", pooled_blocks=count)


def test_the_heat_map_and_the_stage_cover_all_pooled_blocks(two_narrow_blocks):
    model = zoo.get_model("dinov2_small", num_classes=3, input_shape=(3, 28, 42), pooled_blocks=2, seed=0)
    batch = noise(model, 1)
    (tokens,) = model.features(batch, model.stages)
    np.testing.assert_allclose(
        np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]), model.embed(batch), atol=1e-6
    )
    # The head is linear in the patches' mean, so each patch's share of a logit is known.
    weight = next(model.params[name] for name in model.card.class_axes if model.params[name].ndim == 2)
    shares = (tokens[0, 1:] @ weight[1, 32:]).reshape(2, 3)
    expected = gaussian_filter(shares - shares.mean(), 0.8).clip(0)
    np.testing.assert_allclose(explainer_of(model)(batch, [1])[0], expected / expected.max(), atol=1e-3)


@pytest.mark.thorough
def test_both_engines_take_the_same_step_and_onnx_gives_the_same_logits(two_narrow_blocks):
    models, options = {}, {"num_classes": 3, "input_shape": (3, 28, 42), "pooled_blocks": 2}
    for engine in ("mxnet", "torch"):
        models[engine] = model = zoo.get_model("dinov2_small", seed=0, **options)
        start, batch = model.state_dict(), noise(model, 6)
        train.fit(model, (batch, np.arange(6) % 3), engine=engine, run_dir=engine, epochs=1, lr=1)
    for name, before in start.items():
        step, other_step = (one.params[name] - before for one in models.values())
        assert step.any() or name.endswith("key.bias"), name  # Softmax ignores that one.
        np.testing.assert_allclose(step, other_step, rtol=1e-2, atol=1e-6, err_msg=name)
    model.export("model.onnx")
    assert relative_error(in_onnxruntime("model.onnx", batch), model(batch)) < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize("size", [(224, 224), (112, 168)])
def test_the_real_file_gives_the_features_of_transformers(published, size):
    model = zoo.get_model("dinov2_small", pretrained=True, input_shape=(3, *size))
    batch = noise(model, 1)
    assert (model.task, model.card.licence) == ("features", "Apache-2.0")
    error = relative_error(model(batch), features_of(published, batch))
    print(f"error {error:.1e}")
    assert error < 1e-4


@pytest.mark.thorough
def test_pooled_blocks_are_those_of_transformers_backbone(published):
    import transformers

    backbone = transformers.Dinov2Backbone.from_pretrained(
        REPOSITORY, out_indices=[3, 6, 9, 12], reshape_hidden_states=False
    )
    model = zoo.get_model("dinov2_small", pretrained=True, input_shape=(3, 56, 56), pooled_blocks=4)
    batch = noise(model, 2)
    with torch.no_grad():
        tokens = np.concatenate(backbone.eval()(torch.as_tensor(batch)).feature_maps[::-1], axis=2)
    features = model(batch)
    assert relative_error(features, np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)])) < 1e-4
    assert relative_error(dinov2.features_of_last_block(features, 4), features_of(published, batch)) < 1e-4


@pytest.mark.thorough
def test_options_are_saved_with_the_published_weights_and_cannot_change_a_saved_graph(published, caplog):
    options = {"pooled_blocks": np.int64(2), "drop_path_rate": np.float32(0.5)}
    zoo.get_model("dinov2_small", pretrained=True, input_shape=(3, 28, 28), **options).save("saved")
    model = zoo.get_model("dinov2_small", pretrained="saved", **options)
    assert model.card.origin["options"] == {"pooled_blocks": 2, "drop_path_rate": 0.5}
    assert "cannot change" not in caplog.text
    zoo.get_model("dinov2_small", pretrained="saved", pooled_blocks=4)
    assert "pooled_blocks cannot change it" in caplog.text


@pytest.mark.thorough
def test_images_are_prepared_as_by_its_processor(published):
    import transformers

    from zoo.pretrained import catalog
    from zoo.pretrained.processor import matching_input

    shape, theirs = matching_input(transformers.AutoImageProcessor.from_pretrained(REPOSITORY), 3)
    weights = catalog.find("dinov2_small")
    ours = weights.preprocess
    assert (*ours.mean, *ours.std) == pytest.approx((*theirs.mean, *theirs.std))
    assert (weights.input_shape, replace(ours, mean=theirs.mean, std=theirs.std)) == (shape, theirs)


@pytest.mark.thorough
def test_it_fine_tunes_without_pytorch_and_its_weights_open_again(published):
    class_folders("images", cat=4, dog=4)
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('train', run_name='__main__')"
    settings = "model=dinov2_small pretrained=true data=folder data.root=images data.size=28 epochs=1"
    result = python("-c", script, *settings.split(), "+model.pooled_blocks=4", "run_dir=run")
    assert not result.returncode, result.stderr
    model = zoo.import_model("run")
    assert [head.features for head in model.card.heads] == ["pool"]
    model.export("weights.safetensors")
    batch = noise(model)
    np.testing.assert_array_equal(zoo.import_model("weights.safetensors")(batch), model(batch))
