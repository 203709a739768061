import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

import train
import zoo
from benchmarks.responsive import responsive
from tests import colours
from tests.support import builders, encoded, put, zoo_command
from zoo import mx
from zoo.card.novelty import of_length_one
from zoo.scoring.novelty import fit_gaussian, novelties, summarise

NAMES = ["red", "green"]


def correlated(count, width, seed=0):
    mixing = np.random.default_rng(0).standard_normal((width, width)) * np.geomspace(1, 0.05, width)[:, None]
    return (np.random.default_rng(seed).standard_normal((count, width)) @ mixing + 3).astype(np.float32)


@pytest.mark.parametrize(("count", "width"), [(200, 40), (60, 100)])
def test_the_gaussian_is_scikit_learns_pca(count, width):
    embeddings, others = correlated(count, width), correlated(9, width, seed=1)
    gaussian = fit_gaussian(embeddings)
    pca = PCA(len(gaussian.axes), svd_solver="full").fit(of_length_one(embeddings))
    rest = pca.noise_variance_ * (min(count, width) - pca.n_components) / (width - pca.n_components)
    covariance = (pca.components_.T * (pca.explained_variance_ - rest)) @ pca.components_ + rest * np.eye(
        width
    )
    density = multivariate_normal(pca.mean_, covariance * (count - 1) / count)
    expected = 2 * (density.logpdf(pca.mean_) - density.logpdf(of_length_one(others)))
    np.testing.assert_allclose(gaussian.distances(others), expected, rtol=1e-2)


@pytest.mark.parametrize("count", [30, 100, 400])
def test_few_unseen_images_of_the_same_kind_are_foreign(count):
    shares = [
        np.mean(novelties(summarise(correlated(count, 64, seed)), correlated(500, 64, seed + 9)) > 0.5)
        for seed in range(4)
    ]
    assert 0 < np.mean(shares) < 0.05


def test_the_summary_holds_no_single_image():
    embeddings = correlated(40, 300)
    mean, axes, *_ = summarise(embeddings).gaussian
    centred = of_length_one(embeddings) - mean
    rest = centred - centred @ axes.T @ axes
    assert (np.linalg.norm(rest, axis=1) / np.linalg.norm(centred, axis=1)).min() > 0.3


@pytest.fixture
def trained(register):
    model = colours.built(colours.residual, NAMES)
    train.fit(model, colours.images_of(NAMES, 50), val_fraction=0.2, run_dir="run", **colours.QUICK)
    return model


def test_a_trained_model_marks_foreign_images_wherever_it_goes(trained):
    own, foreign = colours.images_of(NAMES, 50, seed=1)[0], colours.images_of(["blue"], 20)[0]
    images = np.concatenate([own, foreign])
    scores = trained.novelty(images)
    assert roc_auc_score(np.arange(len(images)) >= len(own), scores) > 0.99
    assert np.mean(scores[: len(own)] > 0.5) <= 0.05
    assert [one.is_foreign for one in trained.predict(images)] == (scores > 0.5).tolist()
    np.testing.assert_allclose(zoo.import_model("run/checkpoints/last").novelty(images), scores, atol=1e-5)

    batch = trained.preprocess.normalize(images)
    trained.export("net.onnx", novelty=True, preprocess=True)
    logits, exported = onnxruntime.InferenceSession("net.onnx").run(["logits", "novelty"], {"images": images})
    np.testing.assert_allclose(logits, trained(batch), atol=1e-4)
    np.testing.assert_allclose(exported, scores, atol=1e-3)
    np.testing.assert_allclose(zoo.import_model("net.onnx").novelty(images), scores, atol=1e-3)
    trained.export("net.pt", novelty=True)
    np.testing.assert_allclose(
        torch.jit.load("net.pt")(torch.from_numpy(batch))[1].detach(), scores, atol=1e-3
    )

    files = [put("own.png", encoded(own[0])), put("other.png", encoded(foreign[0]))]
    assert zoo_command("predict", "run", *files).partition("other.png")[2].count("Foreign") == 1
    assert [one["foreign"] for one in zoo_command("predict", "run", *files, "--json")] == [False, True]
    zoo_command("predict", "run", *files, "--csv", "each.csv")
    assert [row["foreign"] for row in csv.DictReader(Path("each.csv").read_text().splitlines())] == [
        "no",
        "yes",
    ]


def test_a_summary_goes_with_its_weights(trained):
    blue = colours.images_of(["blue"], 40)[0]
    trained.save("saved")
    changed = [zoo.import_model("saved", num_classes=3), zoo.import_model("saved", input_shape=(3, 24, 24))]
    changed += [zoo.import_model("saved"), zoo.import_model("saved")]
    changed[2].load_state_dict(trained.state_dict())
    train.fit(changed[3], colours.images_of(NAMES, 12), novelty=False, **colours.QUICK)
    for model in changed:
        assert model.predict(blue[0])[0].novelty is None
        with pytest.raises(zoo.ZooError, match="fit_novelty"):
            model.novelty(blue)
    assert trained.novelty(blue).min() > 0.5
    trained.fit_novelty(blue)
    assert trained.novelty(blue).max() < 0.5
    with pytest.raises(zoo.ZooError, match="20 images or more, not 3"):
        trained.fit_novelty(blue[:3])

    card = json.loads(Path("saved/model.json").read_text())
    card["novelty"]["axes"][2] = card["novelty"]["axes"][2][:40]
    Path("saved/model.json").write_text(json.dumps(card))
    with pytest.raises(zoo.ZooError, match="not a valid model card"):
        zoo.import_model("saved")


def test_a_large_summary_keeps_no_export_from_being_written(digits):
    model = zoo.get_model("mlp", widths=[1500], seed=0)
    model.fit_novelty(digits[0][:200])
    for name in ("net.npz", "net.safetensors", "net.prototxt"):
        model.export(name)
    assert Path("net.prototxt").stat().st_size < 5000
    model.export("net.onnx", novelty=True, half=True, opset=11, batch_size=4)
    batch = model.preprocess.normalize(digits[0][-4:])
    exported = onnxruntime.InferenceSession("net.onnx").run(["novelty"], {"data": batch})[0]
    np.testing.assert_allclose(exported, model.novelty(batch), atol=0.01)
    with pytest.raises(zoo.ZooError, match="do not go together"):
        model.export("small.onnx", novelty=True, int8=digits)


def narrowed(data, num_classes):
    """Its last stage has one channel, so the direction of its embedding says nothing of the image."""
    x = zoo.conv_act_layer(zoo.conv_act_layer(data, "first", 8, stride=2), "second", 16, stride=2)
    x = zoo.conv_act_layer(x, "third", 1, stride=2, act_type="linear")
    pooled = mx.sym.Pooling(mx.sym.abs(x), name="pool", pool_type="avg", global_pool=True, kernel=(1, 1))
    return mx.sym.FullyConnected(mx.sym.flatten(pooled), name="fc", num_hidden=num_classes)


def test_foreign_images_are_marked_where_the_embedding_shows_only_the_classes(register):
    model = colours.built(narrowed, NAMES)
    train.fit(model, colours.images_of(NAMES, 50), val_fraction=0.2, run_dir="run", **colours.QUICK)
    own, foreign = colours.images_of(NAMES, 50, seed=1)[0], colours.images_of(["blue"], 20)[0]
    assert np.mean(model.novelty(own) > 0.5) <= 0.05
    assert model.novelty(foreign).min() > 0.5


@pytest.mark.thorough
@pytest.mark.parametrize("name", builders("resnet50", "darknet19", "mlp"))
def test_onnx_keeps_the_novelty_and_litert_drops_it(name):
    side = 224 if name.startswith("dinov2") else 64
    model = responsive(zoo.get_model(name, num_classes=3, input_shape=(3, side, side), seed=0))
    images = np.random.default_rng(0).integers(0, 256, (26, side, side, 3), np.uint8)
    images[-2:] //= 2
    model.fit_novelty(images[:22])
    scores = model.novelty(images[22:])
    model.export("net.onnx", novelty=True, preprocess=True)
    exported = onnxruntime.InferenceSession("net.onnx").run(["novelty"], {"images": images[22:]})[0]
    np.testing.assert_allclose(exported, scores, atol=0.01)
    model.export("plain.onnx")
    model.export("net.tflite")
    np.testing.assert_allclose(zoo.import_model("plain.onnx").novelty(images[22:]), scores, atol=0.01)
    assert zoo.import_model("net.tflite").predict(images[0])[0].novelty is None
