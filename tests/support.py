import importlib
import inspect
import io
import json
import os
import subprocess
import sys
import zlib
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train.cli
import zoo
from zoo import mx
from zoo.cli import commands
from zoo.system.extras import hidden

REPOSITORY = Path(__file__).parents[1]


def unavailable(reason):
    """Skip for want of files or a download, except in CI, where every such test must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


# `make test-models` takes every model, and at its full size.
ALL_WEIGHTS = bool(os.environ.get("ZOO_ALL_WEIGHTS"))
IS_FULL = bool(os.environ.get("ZOO_ALL_MODELS"))


def but_the_slowest(cases, *slowest):
    """Leave the cases that hold one of these words to ``make test-models``."""
    return [case for case in cases if IS_FULL or not any(word in str(case) for word in slowest)]


def sample(cases, *left_out):
    """``make test`` leaves out the slowest of similar cases; ``make test-all`` runs them too."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert all(any(row[0] == name for row in rows) for name in left_out)
    return [pytest.param(*row, marks=[pytest.mark.thorough] * (row[0] in left_out)) for row in rows]


def builders(*left_out):
    """List each family's small builders, less those with one of these words. ``make test-models`` has all."""
    smallest = (
        *("mlp", "lenet", "convnet9", "darknet_tiny", "darknet_ref", "darknet19"),
        *("resnet18_v1b", "resnet18_v2", "resnet50_v2", "shufflenet_v1", "shufflenet_v2"),
        *("mobilenetv3_small_050", "efficientnet_b0", "convnext_atto", "vit_tiny_patch16_224"),
    )
    return zoo.list_models() if IS_FULL else but_the_slowest(smallest, *left_out)


def python(*arguments, env=None, timeout=600):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)


def _run_trainer(arguments):
    """Run `python -m train` in this process, and return its exit status, stdout and stderr."""
    status, stdout, stderr = 0, io.StringIO(), io.StringIO()
    as_typed = mock.patch.object(sys, "argv", ["train", *map(str, arguments)])
    with as_typed, mock.patch.dict(os.environ), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            train.cli.main()
        except SystemExit as end:
            status = end.code
    return status, stdout.getvalue(), stderr.getvalue()


def train_command(*arguments, run_dir="run"):
    """Run `python -m train`, and return its output and summary."""
    arguments = [f"run_dir={run_dir}", *map(str, arguments)]
    if any(one.startswith(("dist=", "imports=")) for one in arguments):  # Workers print, and imports stay.
        result = python("-m", "train", *arguments)
        status, stdout, stderr = result.returncode, result.stdout, result.stderr
    else:
        status, stdout, stderr = _run_trainer(arguments)
    assert not status, f"{status}{stdout}{stderr}"
    return stdout, json.loads(Path(run_dir, "summary.json").read_text())


def train_output(*arguments):
    """Run `python -m train` with flags that only print, such as --cfg."""
    status, stdout, stderr = _run_trainer(arguments)
    assert not status, stderr
    return stdout


def train_refusal(*arguments):
    """Run `python -m train`, which must fail, and return its message."""
    status, stdout, stderr = _run_trainer(arguments)
    assert status, stdout
    return stderr + (status if isinstance(status, str) else "")


def zoo_command(*arguments, code=0):
    """Run `python -m zoo` in this process, and return what it printed, or its ZooError."""
    has_one_stream = (
        "--json" in arguments and "mix_stderr" in inspect.signature(CliRunner).parameters
    )  # click 8.1
    result = CliRunner(**{"mix_stderr": False} if has_one_stream else {}).invoke(
        commands, list(map(str, arguments))
    )
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def gluoncv_zoo():
    """GluonCV refuses to load beside PyTorch 2."""
    with hidden("torch"):
        return importlib.import_module("gluoncv.model_zoo")


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def noisy(seed=0, shape=(24, 32, 3), format="JPEG", **options):
    return encoded(np.random.default_rng(seed).integers(0, 256, shape, np.uint8), format, **options)


def class_folders(root, **counts):
    """Different JPEGs, as {path: bytes}."""
    paths = [Path(root, name, f"{number}.jpg") for name, count in counts.items() for number in range(count)]
    return {path: put(path, noisy(zlib.crc32(bytes(path)))).read_bytes() for path in paths}


def read_with_mxnet(path):
    """{key: (label, image bytes)} in file order, through MXNet's own reader."""
    reader = mx.recordio.MXIndexedRecordIO(str(Path(path).with_suffix(".idx")), str(path), "r")
    records = {key: mx.recordio.unpack(reader.read_idx(key)) for key in reader.keys}
    assert all(header.id == key for key, (header, _) in records.items())
    return {key: (np.asarray(header.label).tolist(), image) for key, (header, image) in records.items()}


def metrics(run_dir, split):
    records = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["split"] == split]


def board(run_dir):
    return EventAccumulator(f"{run_dir}/tensorboard", {"scalars": 0}).Reload()


def normed_net(data, classes, dropout=0.3):
    """A quick builder with BatchNorm and dropout."""
    x = zoo.conv_act_layer(zoo.conv_act_layer(data, "a", 8, stride=2), "b", 8, stride=2)
    return mx.sym.FullyConnected(mx.sym.Dropout(x, p=dropout), name="fc", num_hidden=classes)


def fake_mxnet(source):
    put("fake/mxnet/__init__.py", source.encode())
    return {"PYTHONPATH": str(Path("fake").resolve())}


def first(data, count):
    return data[0][:count], data[1][:count]


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    assert np.ptp(theirs) > 0
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def cross_entropy(logits, labels):
    """The mean, in float64."""
    logits = logits.astype(np.float64)
    return float(np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]))


def largest_difference(one, other):
    return max(np.abs(one.params[name] - other.params[name]).max() for name in one.params)


def randomize(model, seed=0):
    """Make every vector non-trivial, so that a swapped or ignored one changes the output."""
    generator = np.random.default_rng(seed)
    for name, array in model.params.items():
        if array.ndim == 1 and name not in ("data_bn_gamma", "data_bn_beta"):
            low, high = (0.5, 1.1) if name.endswith(("_gamma", "_var", ".weight")) else (-0.1, 0.1)
            array[:] = generator.uniform(low, high, array.shape)
    return model


class _QuickHe(mx.init.Initializer):
    """MXNet's own generator takes a second for a ResNet."""

    def __init__(self):
        super().__init__()
        self._generator = np.random.default_rng(0)

    def _init_weight(self, _name, array):
        values = self._generator.random(array.shape, np.float32) - 0.5
        array[:] = values * np.float32(np.sqrt(20 * array.shape[0] / array.size))


def randomized(block, shape):
    mx.random.seed(0)
    block.initialize(_QuickHe())
    block(mx.nd.zeros((1, *shape)))
    for name, parameter in block.collect_params().items():
        if len(parameter.shape) == 1:
            low, high = (0.6, 1.1) if name.endswith(("gamma", "var")) else (-0.1, 0.1)
            parameter.set_data(mx.nd.random.uniform(low, high, parameter.shape))
    return block


def noise(model, count=2):
    return np.random.default_rng(1).standard_normal((count, *model.input_shape), np.float32)


def encoded(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, format, **options)
    return buffer.getvalue()


def write_with_mxnet(path, samples, keys=None):
    """Write (label, image bytes) pairs with MXNet's own writer."""
    path = Path(path)
    writer = mx.recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
    for key, (label, image) in zip(keys or range(len(samples)), samples, strict=True):
        writer.write_idx(key, mx.recordio.pack(mx.recordio.IRHeader(0, label, key, 0), image))
    writer.close()
    return path


def copy_into_gluon(model, block):
    """Pair the arrays by the order in which the two graphs read them."""
    parameters = block.collect_params()
    block.initialize(mx.init.Zero())
    block(mx.nd.zeros((1, *model.input_shape)))
    theirs = [name for name in block(mx.sym.var("data")).list_inputs() if name != "data"]
    ours = [name for name in model.symbol.list_inputs() if name != "data"]
    for our_name, their_name in zip(ours, theirs, strict=True):
        parameter = parameters[their_name]
        assert model.params[our_name].squeeze().shape == parameter.data().asnumpy().squeeze().shape
        parameter.set_data(mx.nd.array(model.params[our_name].reshape(parameter.shape)))
    return dict(zip(ours, theirs, strict=True))
