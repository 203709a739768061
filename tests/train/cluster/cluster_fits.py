"""Runs to compare between a cluster and one process. As a script, it plays one role in the cluster."""

import json
import pickle
from pathlib import Path

import numpy as np

import train
import zoo
from zoo import mx
from zoo.cluster import worker
from zoo.data import Augment, Loader
from zoo.data.records import mnist


def convolutions(data, classes, batchnorm=False):
    x = mx.sym.Convolution(data, name="conv", num_filter=16, kernel=(5, 5), stride=(3, 3))
    x = mx.sym.BatchNorm(x, name="bn", fix_gamma=False) if batchnorm else x
    x = mx.sym.Convolution(x.tanh(), name="conv2", num_filter=16, kernel=(3, 3), stride=(2, 2))
    return mx.sym.FullyConnected(x.tanh(), name="fc", num_hidden=classes)


def stop_at_three(event):
    Path(f"called-at-{event.step}").touch()
    event.model().save("copy")
    if event.step == 3:
        event.stop()


def margin(logits, labels):
    return logits[np.arange(len(labels)), labels] - logits.mean(axis=1)


# 130 digits leave a last batch of 2, and 129 one of 1, so that some devices and workers get none.
CASES = {
    "plain": {"samples": 640, "batch_size": 64, "epochs": 2},
    "adam": {
        "samples": 129,
        "optimizer": "adam",
        "lr": 0.001,
        "clip_norm": 0.5,
        "metrics": {"margin": margin},
    },
    "mixed": {"samples": 129, "augment": Augment(mixup=0.4, cutmix=1, erase=0.5), "label_smoothing": 0.1},
    "devices": {"samples": 130, "cpu_replicas": 2, "accumulate": 2},
    "batchnorm": {"samples": 130, "batchnorm": True},
    "averaged": {"samples": 130, "batchnorm": True, "ema_decay": 0.9},
    "callback": {"samples": 130, "callbacks": [stop_at_three]},
    "rate_to_0": {
        "samples": 128,
        "lr_steps": [1],
        "lr_factor": 0,
        "momentum": 0,
        "checkpoint_interval": 4,
        "epochs": 3,
    },
    "unequal": {"records": "../unequal.rec", "batch_size": 16},
}


def fit(name, seed=0, **more):
    settings = {"batch_size": 32, "epochs": 2, "lr": 0.02, "log_interval": 1} | CASES[name] | more
    images, labels = next(iter(Loader(mnist.packed("mnist_sample")[1], 1000)))
    count = settings.pop("samples", 0)
    data = settings.pop("records", (images[:count], labels[:count]))
    model = zoo.get_model("convolutions", seed=seed, batchnorm=settings.pop("batchnorm", False))
    return model, train.fit(model, data, (images[-97:], labels[-97:]), run_dir=name, **settings)


class _Trap:
    def __reduce__(self):
        return Path.touch, (Path("../unpickled").resolve(),)


if __name__ == "__main__":
    zoo.register_model(convolutions, input_shape=(1, 28, 28), num_classes=10)
    for case in CASES:
        # Only the chief's starting weights may count.
        trained, result = fit(case, seed=int(Path.cwd().name != "worker0"), dist="cluster")
        trained.save(f"{case}.model")
        Path(f"{case}.json").write_text(json.dumps(result))
    # This is how an optimizer reaches a server.
    worker._joined[0].link._store._send_command_to_servers(0, pickle.dumps(_Trap(), 0).decode())
