"""From the ``data`` group of the config to the files or arrays that it names."""

from pathlib import Path
from typing import Any

import numpy as np

from train.config import DataConfig
from zoo import ZooError
from zoo.card import RESIZES, imagenet
from zoo.data.augment import value_problem
from zoo.data.datasets import PHOTO_SIZE, sources_to_pack
from zoo.data.records import cifar, mnist
from zoo.data.records.pack_files import find_records
from zoo.data.samples import Dataset
from zoo.data.samples.arrays import ArrayDataset
from zoo.data.samples.labels import Labels
from zoo.errors import suggest
from zoo.system.storage import cache_home, user_path

# Each kind of data, and the keys that say where it is
_LOCATION_KEYS = {
    "mnist_sample": (),
    "mnist": ("root", "urls"),
    "fashion_mnist": ("root", "urls"),
    "cifar10": ("root", "urls"),
    "cifar100": ("root", "urls"),
    "imagenet": ("root", "train", "val"),
    "records": ("root", "train", "val", "val_fraction", "group"),
    "folder": ("root", "val", "val_fraction", "group"),
    "synthetic": ("samples",),
}
_SYNTHETIC_BYTES = 8 << 30


def data_problems(data: DataConfig) -> list[str]:
    """Say what is wrong or missing, found without reading any data."""
    if data.name not in _LOCATION_KEYS:
        return [f"data.name cannot be {data.name!r}. {suggest(data.name, _LOCATION_KEYS)}"]
    problems = value_problems(data)
    for key in ("root", "train", "val", "urls", "samples", "val_fraction", "group"):
        if getattr(data, key) is not None and key not in _LOCATION_KEYS[data.name]:
            readers = " or ".join(f"data={name}" for name, keys in _LOCATION_KEYS.items() if key in keys)
            problems.append(f"data={data.name} does not read data.{key}. Use {readers}.")
    if "group" in _LOCATION_KEYS[data.name] and data.group and (data.val or not data.val_fraction):
        remedy = "Leave out data.val" if data.val else "Set data.val_fraction"
        problems.append(f"data.group keeps images on one side of a split, and none is made. {remedy}.")
    if data.name in ("imagenet", "records"):
        return problems + _missing_records(data)
    if data.name == "folder":
        return problems + _missing_folder(data)
    if data.root and "root" in _LOCATION_KEYS[data.name]:
        try:
            root = user_path(data.root)
            if data.name in cifar.SETS:
                cifar.find_files(data.name, root)
            else:
                mnist.find_files(root)
        except ZooError as error:
            problems.append(str(error))
    return problems


def sets_named_by(data: DataConfig) -> tuple[Any, Any]:
    """Give the training data and the validation data, downloading a published set if need be."""
    root = user_path(data.root) if data.root else None
    if data.name == "synthetic":
        return _synthetic(data, seed=0), _synthetic(data, seed=1)
    if data.name in mnist.SETS:
        return mnist.packed(data.name, root, data.urls)
    if data.name in cifar.SETS:
        return cifar.packed(data.name, root, data.urls)
    if data.name == "folder":
        return root, data.val
    paths = _record_paths(data)
    return paths["train"], paths.get("val")


def known_class_names(data: DataConfig) -> tuple[str, ...] | None:
    """Give the names of a published set's classes, whose records may have only their numbers."""
    if data.name in mnist.SETS:
        return mnist.SETS[data.name].classes
    return tuple(imagenet.names_by_synset()) if data.name == "imagenet" else None


def _is_size(value: Any) -> bool:
    sides = value if isinstance(value, list) else [value, value]
    return len(sides) == 2 and all(str(side).isdecimal() and int(side) >= 1 for side in sides)


def value_problems(data: DataConfig) -> list[str]:
    rules = {
        **dict.fromkeys(("samples", "num_classes"), ("at least 1", lambda value: value >= 1)),
        "size": ("at least 1, as 224 or as [height,width]", _is_size),
        "resize": ("cover, stretch or letterbox", lambda value: value in RESIZES),
        "crop_fraction": ("above 0 and at most 2", lambda value: 0 < value <= 2),
        "val_fraction": ("at least 0 and below 1", lambda value: 0 <= value < 1),
        "group": ("a column's title, or a pattern in quotes", lambda value: isinstance(value, str | int)),
        "window": ("two rising numbers, as [0,4095]", lambda value: len(value) == 2 and value[0] < value[1]),
        "channels": ("1 or 3", lambda value: value in (1, 3)),
    }
    stated = {key: value for key, value in vars(data).items() if value is not None}
    return [
        f"data.{key} must be {rule}, not {stated[key]}."
        for key, (rule, holds) in rules.items()
        if key in stated and not holds(stated[key])
    ] + [f"data.{problem}" for key, value in stated.items() if (problem := value_problem(key, value))]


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
        sets = _record_paths(data)
    except ZooError as error:
        return [str(error)]
    if data.name == "records" and data.val_fraction and "val" in sets:
        return [f"{sets['val'][0]} is the validation set already. Leave out data.val_fraction."]
    missing = [str(path) for paths in sets.values() for path in paths if not path.exists()]
    title = "ImageNet" if data.name == "imagenet" else "The data"
    return [f"{title} is missing: there is no {' and no '.join(missing)}.\n{remedy}"] if missing else []


def _missing_folder(data: DataConfig) -> list[str]:
    remedy = "Pass data.root=FOLDER, with one subfolder for each class, or anything else that `pack` takes."
    if not data.root:
        return [f"data=folder needs its images. {remedy}"]
    try:
        if sources_to_pack(data.root, prefer_folder=True):
            return []
    except ZooError as error:
        return [str(error)]
    if user_path(data.root).exists():
        return [f"{data.root} is packed already. Use data=records data.train={data.root}."]
    return [f"{data.root} is not a folder or a file. {remedy}"]


def _synthetic(data: DataConfig, seed: int) -> Dataset:
    """Noise with random labels, to try a model or time it without a disk."""
    generator = np.random.default_rng(seed)
    count, (height, width) = data.samples or 512, data.sides or (PHOTO_SIZE, PHOTO_SIZE)
    if count * height * width * 3 > _SYNTHETIC_BYTES:
        raise ZooError(
            f"{count:,} synthetic images of {max(height, width)} px need over 8 GB. Lower data.samples."
        )
    images = generator.integers(0, 256, (count, height, width, data.channels or 3), np.uint8)
    return ArrayDataset(images, Labels(generator.integers(0, data.num_classes or 1000, count)))
