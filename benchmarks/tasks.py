"""``python -m benchmarks.tasks``: multi-label and distillation, on Fashion-MNIST."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

import train
import zoo
from zoo.data import Augment, Loader
from zoo.data.records import mnist

_Set = tuple[NDArray[Any], NDArray[Any]]
_PARTS = ("multi-label", "distillation")
_SMALL_SET, _SEEDS = 2000, (0, 1, 2)
_SHIFTED = Augment(random_crop=False, pad=2)


@click.command()
@click.option(
    "--fashion", type=click.Path(exists=True, path_type=Path), help="The IDX files.  [default: download]"
)
@click.option("--only", type=click.Choice(_PARTS), multiple=True)
def main(fashion: Path | None, only: tuple[str, ...]) -> None:
    training, test = (_arrays(path) for path in mnist.packed("fashion_mnist", fashion))
    parts = only or _PARTS
    if "multi-label" in parts:
        _multi_label(training, test)
    if "distillation" in parts:
        teacher = _convnet((1, 28, 28), seed=0)
        teacher.classes = mnist.SETS["fashion_mnist"].classes
        accuracy = _fit(teacher, training, test, recipe="small_images", epochs=2)["val_top1"]
        print(f"The teacher, trained on all 60,000: {accuracy:.2%}")
        _distillation(teacher, training, test)


def collages(items: _Set, count: int, seed: int) -> _Set:
    """Put two to four items into random cells of a 2 x 2 grid, and flag their classes."""
    generator = np.random.default_rng(seed)
    pictures, flags = np.zeros((count, 56, 56, 1), np.uint8), np.zeros((count, 10), np.uint8)
    for picture, own_flags in zip(pictures, flags, strict=True):
        for cell in generator.permutation(4)[: generator.integers(2, 5)]:
            item, (top, left) = generator.integers(len(items[1])), np.multiply(divmod(cell, 2), 28)
            picture[top : top + 28, left : left + 28] = items[0][item]
            own_flags[items[1][item]] = 1
    return pictures, flags


def _multi_label(training: _Set, test: _Set) -> None:
    model, held_out = _convnet((1, 56, 56), seed=0), collages(test, 2000, seed=1)
    settings = {"optimizer": "adam", "lr": 0.004, "epochs": 3, "warmup_epochs": 0.3, "batch_size": 32}
    summary = _fit(model, collages(training, 40_000, seed=0), held_out, **settings)
    theirs = average_precision_score(held_out[1], model(held_out[0]))
    print(f"Multi-label: mAP {summary['val_map']:.6f}; scikit-learn makes it {theirs:.6f}")


def _distillation(teacher: zoo.Model, training: _Set, test: _Set) -> None:
    few = training[0][:_SMALL_SET], training[1][:_SMALL_SET]
    for title, chosen in (("alone", None), ("with the teacher", teacher)):
        accuracies = []
        for seed in _SEEDS:
            student = zoo.get_model("lenet", seed=seed)
            settings = {"optimizer": "adam", "lr": 0.002, "epochs": 20, "seed": seed, "augment": _SHIFTED}
            _fit(student, few, None, teacher=chosen, **settings)
            accuracies.append(float(np.mean(student(test[0]).argmax(axis=1) == test[1])))
        print(f"LeNet on {_SMALL_SET:,} images, {title}: {', '.join(f'{one:.2%}' for one in accuracies)}")


def _convnet(shape: tuple[int, int, int], seed: int) -> zoo.Model:
    return zoo.get_model("convnet9", input_shape=shape, filters=16, seed=seed)


def _arrays(path: Path) -> _Set:
    images, labels = next(iter(Loader(path, 60_000)))
    return np.array(images), labels


def _fit(model: zoo.Model, training: _Set, test: _Set | None, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        return train.fit(model, training, test, run_dir=scratch, **settings)


if __name__ == "__main__":
    main()
