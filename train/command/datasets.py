"""From the ``data`` group of the config to sources that the loader reads."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from train.config import DataConfig
from zoo import ZooError
from zoo.card import PHOTO_CROP_FRACTION, imagenet
from zoo.card.class_names import listed
from zoo.card.pixels import as_window
from zoo.data import Augment, Records, mnist
from zoo.data.augment import value_problem
from zoo.data.in_memory import ArraySource
from zoo.data.loader import PHOTO_SIZE, small_shape
from zoo.data.pack_files import find_records
from zoo.data.packing.api import IMAGENET_SHORT_SIDE
from zoo.data.packing.cached import packed_folder
from zoo.data.sources import Source
from zoo.errors import suggest
from zoo.system.storage import cache_home, user_path

log = logging.getLogger(__name__)

# Each kind of data, and the keys that say where it is
_LOCATION_KEYS = {
    "mnist_sample": (),
    "mnist": ("root", "urls"),
    "fashion_mnist": ("root", "urls"),
    "imagenet": ("root", "train", "val"),
    "records": ("root", "train", "val"),
    "folder": ("root", "val_fraction"),
    "synthetic": ("samples",),
}
_SYNTHETIC_BYTES = 8 << 30


def data_problems(data: DataConfig) -> list[str]:
    """Say what is wrong or missing, found without reading any data."""
    if data.name not in _LOCATION_KEYS:
        return [f"data.name cannot be {data.name!r}. {suggest(data.name, _LOCATION_KEYS)}"]
    problems = _value_problems(data)
    for key in ("root", "train", "val", "urls", "samples", "val_fraction"):
        if getattr(data, key) is not None and key not in _LOCATION_KEYS[data.name]:
            readers = " or ".join(f"data={name}" for name, keys in _LOCATION_KEYS.items() if key in keys)
            problems.append(f"data={data.name} does not read data.{key}. Use {readers}.")
    if data.name in ("imagenet", "records"):
        return problems + _missing_records(data)
    if data.name == "folder":
        return problems + _missing_folder(data)
    if data.root and "root" in _LOCATION_KEYS[data.name]:
        try:
            mnist.find_files(user_path(data.root))
        except ZooError as error:
            problems.append(str(error))
    return problems


def open_data(data: DataConfig, workers: int | None) -> tuple[Source, Source | None]:
    if data.name == "synthetic":
        return _synthetic(data, seed=0), _synthetic(data, seed=1)
    if data.name in mnist.SETS:
        train, test = mnist.packed(data.name, user_path(data.root) if data.root else None, data.urls)
        return Records(train), Records(test)
    if data.name == "folder":
        short_side = IMAGENET_SHORT_SIDE * max(data.size or 0, PHOTO_SIZE) // PHOTO_SIZE
        root = user_path(data.root or "")
        return packed_folder(root, short_side, data.val_fraction or 0, workers, as_window(data.window))
    paths = _record_paths(data)
    source = Records(paths["train"]).seen_through(as_window(data.window))
    if data.window and source.window != as_window(data.window):
        raise ZooError(f"{source.name} was packed with the window {source.window}. Leave data.window out.")
    return source, numbered_like(Records(paths["val"]), source) if "val" in paths else None


def numbered_like(val: Source, train: Source) -> Source:
    """Renumber a validation set's labels as the training set's.

    A validation set that was packed by itself may lack classes, and so number them differently.
    """
    if train.classes and not val.classes:
        val.check_labels(len(train.classes), f"Pack it with --classes {train.name}.")
    if not (val.classes and train.classes) or val.classes == train.classes:
        return val
    return val.relabelled(train.classes, train.name, "Pack both with one list of classes, using --classes.")


def augmentation(data: DataConfig) -> Augment:
    return Augment(**{one.name: getattr(data, one.name) for one in fields(Augment)})


def completed(data: DataConfig, train: Source, val: Source | None) -> tuple[DataConfig, tuple[int, int, int]]:
    """Fill in what the config leaves to the data, and give the input shape.

    Small images of one size, such as MNIST's or CIFAR's, are used as they are. Anything else gets
    the usual treatment of photographs.
    """
    small = None if data.name == "imagenet" else small_shape(train)
    channels, height, width = small or (3, PHOTO_SIZE, PHOTO_SIZE)
    usual: dict[str, Any] = {
        "channels": channels,
        "random_crop": not small,
        "mirror": not small,
        "crop_fraction": 1.0 if small else PHOTO_CROP_FRACTION,
        "num_classes": max(source.num_classes for source in (train, val) if source),
    }
    filled = replace(data, **{key: value for key, value in usual.items() if getattr(data, key) is None})
    if data.num_classes is None and not train.classes:  # Packing has warned of named ones.
        _warn_of_empty_classes(train, usual["num_classes"])
    return filled, (data.channels or channels, data.size or height, data.size or width)


def class_names(data: DataConfig, train: Source) -> tuple[str, ...] | None:
    names = mnist.SETS[data.name].classes if data.name in mnist.SETS else train.classes or ()
    if data.name == "imagenet" and not names:
        names = tuple(imagenet.names_by_synset())
    return tuple(map(imagenet.readable, names)) if len(names) == data.num_classes else None


def _value_problems(data: DataConfig) -> list[str]:
    rules = {
        **dict.fromkeys(("size", "samples", "num_classes"), ("at least 1", lambda value: value >= 1)),
        "crop_fraction": ("above 0 and at most 1", lambda value: 0 < value <= 1),
        "val_fraction": ("at least 0 and below 1", lambda value: 0 <= value < 1),
        "window": ("two rising numbers, as [0,4095]", lambda value: len(value) == 2 and value[0] < value[1]),
        "channels": ("1 or 3", lambda value: value in (1, 3)),
    }
    return [
        f"data.{key} must be {rule}, not {value}."
        for key, (rule, holds) in rules.items()
        if (value := getattr(data, key)) is not None and not holds(value)
    ] + [f"data.{problem}" for key, value in vars(data).items() if (problem := value_problem(key, value))]


def _record_paths(data: DataConfig) -> dict[str, list[Path]]:
    """Find the training and validation records.

    ``data.train`` and ``data.val`` count from ``data.root``, which alone means train.rec and val.rec.
    """
    is_usual_imagenet = data.name == "imagenet" and not data.train
    root = user_path(data.root or (_imagenet_home() if is_usual_imagenet else ""))
    paths = {"train": _files(root, data.train or "train.rec")}
    if data.val:
        paths["val"] = _files(root if data.root else Path(), data.val)
    elif is_usual_imagenet or (data.root and _files(root, "val.rec")[0].exists()):
        paths["val"] = _files(root, "val.rec")
    return paths


def _files(root: Path, names: Any) -> list[Path]:
    return find_records(
        [root / user_path(str(name)) for name in (names if isinstance(names, list) else [names])]
    )


def _imagenet_home() -> Path:
    return cache_home() / "datasets" / "imagenet"


def _missing_records(data: DataConfig) -> list[str]:
    remedy = (
        "Pass data.root=FOLDER with train.rec and val.rec, or data.train=FILE data.val=FILE. "
        "`python -m zoo pack` makes them; data=folder data.root=FOLDER takes images as they are.\n"
        "To try the model without them, add data=mnist_sample or data=synthetic."
    )
    if data.name == "records" and not (data.root or data.train):
        return [f"data=records needs its files.\n{remedy}"]
    try:
        missing = [str(path) for paths in _record_paths(data).values() for path in paths if not path.exists()]
    except ZooError as error:
        return [str(error)]
    title = "ImageNet" if data.name == "imagenet" else "The data"
    return [f"{title} is missing: there is no {' and no '.join(missing)}.\n{remedy}"] if missing else []


def _missing_folder(data: DataConfig) -> list[str]:
    if data.root and user_path(data.root).is_dir():
        return []
    state = f"{data.root} is not a folder" if data.root else "data=folder needs its images"
    return [f"{state}. Pass data.root=FOLDER, with one subfolder for each class."]


def _synthetic(data: DataConfig, seed: int) -> Source:
    """Noise with random labels, to try a model or time it without a disk."""
    generator = np.random.default_rng(seed)
    count, size = data.samples or 512, data.size or PHOTO_SIZE
    if count * size * size * 3 > _SYNTHETIC_BYTES:
        raise ZooError(f"{count:,} synthetic images of {size} px need over 8 GB. Lower data.samples.")
    images = generator.integers(0, 256, (count, size, size, data.channels or 3), np.uint8)
    return ArraySource(images, generator.integers(0, data.num_classes or 1000, count))


def _warn_of_empty_classes(train: Source, classes: int) -> None:
    empty = np.flatnonzero(np.bincount(train.labels, minlength=classes) == 0)
    if empty.size:
        log.warning(
            f"The labels go up to {classes - 1}, so the model gets {classes} classes, but {train.name} has "
            f"no sample of {empty.size} of them ({listed(empty.tolist())}). Labels count from 0."
        )
