"""Stock MXNet and GluonCV, as their own examples use them. Prints samples per second.

This file never imports ``zoo``, which would change MXNet's number of threads.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

from benchmarks.timing import calls_per_second


def module_fit(arrays: str, epochs: str) -> float:
    """Whole epochs after the first, from float32 arrays in memory."""
    data = np.load(arrays)
    x = mx.sym.var("data")
    for width in (128, 64):
        x = mx.sym.Activation(mx.sym.FullyConnected(x, num_hidden=width), act_type="relu")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=10), name="softmax"))
    ends: list[float] = []
    module.fit(
        mx.io.NDArrayIter(data["images"] / np.float32(255), data["labels"], 64, shuffle=True),
        num_epoch=int(epochs),
        optimizer_params={"learning_rate": 0.05, "momentum": 0.9, "wd": 1e-4},
        initializer=mx.init.Xavier("gaussian", "in", 2),
        epoch_end_callback=lambda *_: ends.append(time.perf_counter()),
    )
    return len(data["labels"]) * (len(ends) - 1) / (ends[-1] - ends[0])


def gluoncv_loop(name: str, batch_size: str, steps: str) -> float:
    """Steps after the first, on one batch in memory: this side pays nothing for loading."""
    size, net = int(batch_size), _gluoncv_net(name)
    trainer = mx.gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9, "wd": 1e-4}
    )
    images, labels = mx.nd.random.normal(shape=(size, 3, 224, 224)), mx.nd.arange(size)
    criterion, ends = mx.gluon.loss.SoftmaxCrossEntropyLoss(), []
    for _ in range(int(steps)):
        with mx.autograd.record():
            loss = criterion(net(images), labels)
        loss.backward()
        trainer.step(size)
        mx.nd.waitall()
        ends.append(time.perf_counter())
    return size * (len(ends) - 1) / (ends[-1] - ends[0])


def gluoncv_inference(name: str, batch_size: str, mode: str) -> float:
    net, batch = _gluoncv_net(name), np.random.rand(int(batch_size), 3, 224, 224).astype(np.float32)
    if mode == "fuse":
        net(mx.nd.array(batch[:1]))
        net.optimize_for(mx.nd.array(batch), backend="MKLDNN", static_alloc=True, static_shape=True)
    return len(batch) * calls_per_second(lambda: net(mx.nd.array(batch)).asnumpy())


def record_iter(path: str, batch_size: str, parts: str) -> float:
    """Each takes at most half of the processors, whatever it is asked for."""

    def read(part: int) -> int:
        batches = mx.io.ImageRecordIter(
            path_imgrec=path,
            path_imgidx=str(Path(path).with_suffix(".idx")),
            data_shape=(3, 224, 224),
            batch_size=int(batch_size),
            dtype="uint8",
            shuffle=True,
            random_resized_crop=True,
            min_random_area=0.08,
            min_aspect_ratio=3 / 4,
            max_aspect_ratio=4 / 3,
            rand_mirror=True,
            preprocess_threads=64,
            num_parts=int(parts),
            part_index=part,
        )
        return sum(len(batch.label[0].asnumpy()) for batch in batches)

    start = time.perf_counter()
    with ThreadPoolExecutor(int(parts)) as pool:
        return sum(pool.map(read, range(int(parts)))) / (time.perf_counter() - start)


def gluon_loader(path: str, batch_size: str, workers: str) -> float:
    vision = mx.gluon.data.vision
    steps = [vision.transforms.RandomResizedCrop(224), vision.transforms.RandomFlipLeftRight()]
    images = vision.ImageRecordDataset(path).transform_first(vision.transforms.Compose(steps))
    loader = mx.gluon.data.DataLoader(images, int(batch_size), shuffle=True, num_workers=int(workers))
    start = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)


def _gluoncv_net(name: str) -> Any:
    sys.modules["torch"] = None  # type: ignore[assignment]  # GluonCV refuses to load beside PyTorch 2.
    from gluoncv.model_zoo import get_model

    net = get_model(name)
    net.initialize(mx.init.MSRAPrelu())
    net.hybridize(static_alloc=True, static_shape=True)
    return net


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
