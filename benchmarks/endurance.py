"""``python -m benchmarks.endurance``: the memory of a run of 50,000 steps that uses most of the trainer."""

import contextlib
import os
import tempfile
from pathlib import Path

import train
import zoo
from zoo import mx
from zoo.data import Augment
from zoo.data.records import mnist
from zoo.runtime import Symbol
from zoo.system.memory import resident_memory

_STEPS, _EVERY = 50_000, 5_000


def _net(data: Symbol, classes: int) -> Symbol:
    x = zoo.conv_act_layer(data, "stem", 8, stride=2)
    return mx.sym.FullyConnected(mx.sym.Dropout(x, p=0.2), num_hidden=classes)


def main() -> None:
    sizes = {}

    def note(event: train.Event) -> None:
        if event.step % _EVERY == 0:
            sizes[event.step] = resident_memory()

    zoo.register_model(_net, name="net", input_shape=(1, 28, 28), num_classes=10)
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stdout(nowhere),
    ):
        train.fit(
            zoo.get_model("net", seed=0),
            *mnist.packed("mnist_sample"),
            augment=Augment(random_crop=False, mirror=False, pad=2),
            callbacks=[note],
            run_dir=folder,
            epochs=1000,
            max_steps=_STEPS,
            batch_size=16,
            lr=0.005,
            ema_decay=0.999,
            clip_norm=5,
            label_smoothing=0.1,
            checkpoint_interval=100,
        )
    for step, size in sizes.items():
        print(f"step {step:6,}  {size / 1e6:6.1f} MB")


if __name__ == "__main__":
    main()
