import math

import numpy as np
import pytest

import train
import zoo
from tests.support import (
    but_the_slowest,
    copy_into_gluon,
    cross_entropy,
    first,
    gluoncv_zoo,
    largest_difference,
    metrics,
    randomize,
)
from train.objective import Objective
from zoo import mx
from zoo.data import Augment, Loader
from zoo.execution.tuning.slow_paths import without_slow_paths
from zoo.graph import Graph
from zoo.tasks.task import LossOptions


def trained(name, data, val=None, options=None, **settings):
    model = zoo.get_model(name, num_classes=10, input_shape=(1, 28, 28), seed=0, **(options or {}))
    return model, train.fit(model, data, val, **{"epochs": 1, "schedule": "constant", **settings})


def gluon_loop(block, batches, preprocess, optimizer, **settings):
    trainer = mx.gluon.Trainer(block.collect_params(), optimizer, settings)
    losses = []
    for images, labels in batches:
        with mx.autograd.record():
            logits = block(mx.nd.array(preprocess.normalize(images)))
            loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, mx.nd.array(labels))
        loss.backward()
        trainer.step(len(labels))
        losses.append(loss.mean().asscalar())
    return losses


@pytest.mark.parametrize("name", ["mlp", "lenet"])
@pytest.mark.parametrize("last", [2, 7])
def test_four_replicas_reach_the_weights_of_one(name, last, digits):
    data = first(digits, 9 * 18 + last)
    (one, summary), (four, _) = (trained(name, data, batch_size=18, lr=0.02, cpu_replicas=n) for n in (1, 4))
    assert summary["steps"] == 10
    assert largest_difference(one, zoo.get_model(name, seed=0)) > 1e-2
    print(f"largest difference {largest_difference(one, four):.1e}")
    assert largest_difference(one, four) < 1e-5


@pytest.mark.thorough
def test_five_steps_of_resnet18_v2_follow_gluoncv(photographs):
    get_model = gluoncv_zoo().get_model

    model, reference = zoo.get_model("resnet18_v2", input_shape=(3, 96, 96), seed=0), get_model("resnet18_v2")
    copy_into_gluon(model, reference)
    loader = Loader(photographs, 8, shape=model.input_shape, shuffle=True, augment=Augment())
    batches = [batch for _ in range(3) for batch in loader][:5]
    expected = gluon_loop(
        reference, batches, model.preprocess, "sgd", learning_rate=0.02, momentum=0.9, wd=1e-4
    )
    settings = {"batch_size": 8, "lr": 0.02, "schedule": "constant", "max_steps": 5, "log_interval": 1}
    train.fit(model, photographs, augment=Augment(), run_dir="run", **settings)
    losses = [record["loss"] for record in metrics("run", "train")]
    print(losses, expected)
    assert expected[-1] < 0.9 * expected[0]
    assert losses == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("ours", "theirs", "extra"),
    [("sgd", "sgd", {"momentum": 0.9}), ("nesterov", "nag", {"momentum": 0.9}), ("adam", "adam", {})],
)
def test_each_optimizer_follows_gluons_trainer(ours, theirs, extra, digits):
    data, options, rate = first(digits, 100), {"spatial_transformer": True}, 0.01 if extra else 1e-4
    start = zoo.get_model("lenet", seed=0, **options)  # This one has multipliers on rate and decay.
    block = start.to_gluon()
    gluon_loop(
        block, Loader(data, 32, shuffle=True), start.preprocess, theirs, learning_rate=rate, wd=0.1, **extra
    )
    model, _ = trained(
        "lenet", data, options=options, batch_size=32, optimizer=ours, lr=rate, weight_decay=0.1
    )
    assert largest_difference(model, start) > 3e-4
    for name, parameter in block.collect_params().items():
        np.testing.assert_allclose(model.params[name], parameter.data().asnumpy(), atol=1e-5, err_msg=name)


def test_the_layout_rewrite_leaves_training_as_it_is(register):
    @register(input_shape=(3, 8, 8), num_classes=4)
    def grouped(data, classes):
        x = zoo.conv_act_layer(data, "a", 60, act_type="linear")
        x = mx.sym.Convolution(x, name="b", num_filter=240, num_group=3, kernel=(1, 1), no_bias=True)
        return mx.sym.FullyConnected(mx.sym.BatchNorm(x, name="b_bn", fix_gamma=False), num_hidden=classes)

    model = zoo.get_model("grouped", seed=0)
    assert "b_out" in without_slow_paths(Graph(model.symbol, (1, *model.input_shape))).symbol.tojson()
    data = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8), np.arange(8) % 4
    block = model.to_gluon()
    gluon_loop(block, [data], model.preprocess, "sgd", learning_rate=0.05, wd=1e-4)
    train.fit(model, data, epochs=1)
    for name, parameter in block.collect_params().items():
        np.testing.assert_allclose(model.params[name], parameter.data().asnumpy(), atol=1e-5, err_msg=name)


def test_imperative_and_float_input_train_like_the_fast_path(digits):
    data = first(digits, 96)
    fast, _ = trained("lenet", data, batch_size=32)
    imperative, _ = trained("lenet", data, batch_size=32, hybridize=False)
    floats, _ = trained("lenet", (data[0].reshape(96, 784) / 255, data[1]), batch_size=32)
    assert largest_difference(fast, imperative) < 1e-6
    assert largest_difference(fast, floats) < 1e-5


@pytest.mark.parametrize(("replicas", "hybridize"), [(1, True), (2, True), (1, False)])
@pytest.mark.thorough
def test_batchnorm_on_the_input_learns_its_statistics(replicas, hybridize, digits):
    data = first(digits, 16)
    model, _ = trained("resnet18_v2", data, epochs=2, lr=0, cpu_replicas=replicas, hybridize=hybridize)
    pixels, share = data[0] / 255, 1 - 0.9**2
    assert model.params["data_bn_moving_mean"] == pytest.approx(share * pixels.mean(), rel=1e-3)
    assert model.params["data_bn_moving_var"] == pytest.approx(1 - share + share * pixels.var(), rel=1e-3)


@pytest.mark.thorough
def test_validation_and_the_checkpoint_use_one_set_of_statistics(digits):
    images, labels = val = first(digits, 33)
    _, summary = trained(
        "darknet_tiny", first(digits, 162), val, batch_size=16, cpu_replicas=4, run_dir="run"
    )
    saved = zoo.import_model("run/checkpoints/best")
    logits = saved(saved.preprocess.normalize(images))
    assert summary["val_samples"] == 33
    assert (summary["val_loss"], summary["val_top1"]) == pytest.approx(
        (cross_entropy(logits, labels), np.mean(logits.argmax(axis=1) == labels)), 1e-4
    )


def test_validation_counts_each_sample_once_at_any_batch_size(digits):
    model, _ = trained("mlp", digits)
    images, labels = val = first(digits, 103)
    right = (model(model.preprocess.normalize(images)).argmax(axis=1) == labels).sum()
    assert 50 < right < 103
    for batch_size in (1, 10, 64, 200):
        summary = train.fit(model, val, val, lr=0, max_steps=1, batch_size=batch_size, last_batch="keep")
        assert (summary["val_samples"], summary["val_top1"]) == (103, right / 103)


def test_the_device_normalises_as_the_card_says():
    model = randomize(zoo.get_model("mlp", num_classes=3, input_shape=(3, 5, 4), seed=0))
    model.preprocess = zoo.Preprocess(mean=(10, 100, 200), std=(30, 60, 90), channel_order="bgr")
    images, labels = data = (
        np.random.default_rng(0).integers(0, 256, (9, 5, 4, 3), np.uint8),
        np.arange(9) % 3,
    )
    batch = ((images[..., ::-1] - np.array([10, 100, 200])) / [30, 60, 90]).transpose(0, 3, 1, 2)
    summary = train.fit(model, data, data, lr=0, epochs=1)
    assert summary["val_loss"] == pytest.approx(cross_entropy(model(batch), labels), rel=1e-5)
    assert summary["val_top5"] == 1


def test_fit_records_in_the_card_that_it_trained_on_whole_images():
    model = zoo.get_model("mlp", num_classes=2, input_shape=(3, 64, 64))
    assert model.preprocess.crop_fraction < 1
    train.fit(
        model, (np.zeros((2, 64, 64, 3), np.uint8), [0, 1]), epochs=2, lr=1, lr_steps=[1], run_dir="run"
    )
    assert zoo.import_model("run/checkpoints/last").preprocess.crop_fraction == 1
    assert metrics("run", "train")[-1]["lr"] == pytest.approx(0.1)


def test_scores_match_mxnets_metrics():
    generator = np.random.default_rng(0)
    logits, labels = generator.standard_normal((200, 12), np.float32), generator.integers(0, 12, 200)
    theirs = mx.metric.create([mx.metric.CrossEntropy(), "acc", mx.metric.TopKAccuracy(5)])
    theirs.update([mx.nd.array(labels)], [mx.nd.array(logits).softmax()])
    objective = Objective(LossOptions(12))
    loss = objective.loss(mx.sym.var("x"), mx.sym.var("y")).eval(x=mx.nd.array(logits), y=mx.nd.array(labels))
    sums = [loss[0].asnumpy().sum(), *objective.task.count_hits(logits, labels).values()]
    assert np.divide(sums, 200) == pytest.approx(theirs.get()[1], rel=1e-5)
    assert objective.task.count_hits(np.full((4, 3), np.nan, np.float32), np.zeros(4, int))["top1"] == 0


def test_labels_from_one_are_refused_before_anything_is_written(digits, tmp_path):
    with pytest.raises(zoo.ZooError, match="has label 10"):
        trained("mlp", (digits[0], digits[1] + 1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", but_the_slowest(["resnet50_v2", "darknet19", "shufflenet_v1", "shufflenet_v2"], "darknet19")
)
@pytest.mark.thorough
def test_each_family_trains_on_photographs_at_224(name, photographs):
    model = randomize(zoo.get_model(name, seed=0))
    before = {key: array.copy() for key, array in model.params.items()}
    summary = train.fit(
        model, photographs, augment=Augment(), batch_size=2, lr=0.001, weight_decay=0, max_steps=2
    )
    assert summary["train_loss"] == pytest.approx(math.log(1000), abs=1.5)
    unchanged = {key for key, array in model.params.items() if np.array_equal(array, before[key])}
    assert not {key for key in unchanged if not key.endswith(("_gamma", "_beta"))}


@pytest.mark.thorough
def test_a_small_model_memorises_photographs(photographs):
    model = zoo.get_model("darknet_tiny", input_shape=(3, 64, 64), seed=0)
    images, labels = next(iter(Loader(photographs, 16, shape=model.input_shape)))
    assert model.evaluate((images, labels)).top1 < 0.5
    repeated = np.tile(images, (35, 1, 1, 1)), np.tile(labels, 35)
    summary = train.fit(model, repeated, (images, labels), epochs=2, batch_size=16)
    assert summary["val_top1"] == 1


def test_a_stopped_fit_says_how_to_continue_in_python(digits, capsys):
    train.fit(zoo.get_model("mlp"), first(digits, 8), batch_size=2, max_steps=1, run_dir="my run")
    assert "without max_steps and with run_dir='my run', resume=True" in capsys.readouterr().out
