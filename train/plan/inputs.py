"""Opens a job's data, and makes the model and the data fit each other."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from train.config import DataConfig
from train.plan import migration
from train.plan.classes import labelled_for, name_as_checkpoint, with_classes
from train.plan.job import Job, ModelNeeds
from train.plan.pixel_range import preprocess_of_floats, refuse_unscaled_pixels, window_for_bit_depth
from train.plan.stopped_run import StoppedRun
from zoo import Model, Preprocess, ZooError
from zoo.card import ImageShape, imagenet
from zoo.card.class_names import are_just_numbers, listed
from zoo.card.pixels import as_window
from zoo.data import Augment
from zoo.data.augment import SETTINGS
from zoo.data.corrections import corrected
from zoo.data.datasets import PHOTO_SIZE, open_training_sets, small_shape
from zoo.data.records.cache import Packing, short_side_for
from zoo.data.samples import Dataset
from zoo.data.sources.groups import as_group
from zoo.scoring.evaluate import numbered_for
from zoo.system.storage import user_path
from zoo.tasks import TASKS

log = logging.getLogger(__name__)

_WHOLE_IMAGE_RESIZES = ("stretch", "letterbox")
_IF_ONLY_IN_VALIDATION = "Add training images of those classes, or leave them out of the validation set."


@dataclass(frozen=True)
class TrainingSets:
    """Their labels are the numbers of the model's outputs."""

    train: Dataset
    val: Dataset | None
    augment: Augment


def model_and_data(job: Job, stopped: StoppedRun | None) -> tuple[Model, TrainingSets, DataConfig]:
    """Give the model that the run starts with, its data, and the ``data`` group with the plan's choices."""
    old_run = stopped if stopped and migration.began_in_version(stopped) == 1 else None
    job = replace(job, data=replace(job.data, multi_label=_stated_multi_label(job, stopped)))
    train, val = _open_sets(job, keeps_copies_together=not old_run)
    window = None if old_run else window_for_bit_depth(train, job.data)
    if window:
        job = replace(job, data=replace(job.data, window=window))
        train, val = _open_sets(job, keeps_copies_together=True)
    # Small images of one size, such as MNIST's or CIFAR's, are used as they are. Others are photographs.
    small = None if job.data.name == "imagenet" else small_shape(train)
    needs = _needs(job, train, val, small, old_run)
    given = job.model if isinstance(job.model, Model) else job.model(needs)

    names = needs.class_names
    model = with_classes(given, names, needs.num_classes, job.is_from_script, job.settings.seed)
    if old_run:
        model = migration.model_as_begun(old_run, given, model, names)
    if stopped and not names:
        name_as_checkpoint(model, stopped.card)
    model.card = TASKS[train.task].untuned(model.card)

    augment = job.augment or _augmentation(job.data, small)
    if old_run and job.is_from_script and not job.augment:
        augment = migration.augmentation_as_begun(old_run, augment)
    preprocess = _preprocess(job, model, train, small, augment)
    if old_run:
        preprocess = replace(preprocess, interpolation=old_run.card.preprocess.interpolation)
    if val:  # As evaluate will number it for the trained model
        val = numbered_for(model.card, val, _IF_ONLY_IN_VALIDATION)
        val = labelled_for(model.card, val, names=None).with_window(preprocess.window)
    train = labelled_for(model.card, train, names).with_window(preprocess.window)
    if not old_run:
        preprocess = preprocess_of_floats(train, preprocess)
        for dataset in filter(None, (train, val)):
            refuse_unscaled_pixels(dataset, preprocess, job.is_from_script)
    model.card = replace(model.card, preprocess=preprocess)

    data = replace(
        job.data,
        **{key: getattr(augment, key) for key in SETTINGS},
        channels=needs.input_shape[0],
        crop_fraction=preprocess.crop_fraction,
        num_classes=needs.num_classes,
    )
    return model, TrainingSets(train, val, augment), data


def _stated_multi_label(job: Job, stopped: StoppedRun | None) -> bool | None:
    """Say whether the data is to be read as multi-label. None leaves that to its labels."""
    if job.data.multi_label is not None:
        return job.data.multi_label
    if stopped:
        return stopped.decisions["multi_label"]
    return True if isinstance(job.model, Model) and job.model.thresholds else None


def _open_sets(job: Job, keeps_copies_together: bool) -> tuple[Dataset, Dataset | None]:
    data = job.data
    packing = Packing(
        short_side=short_side_for(max(data.sides or (0,))),
        val_fraction=data.val_fraction or 0,
        window=as_window(data.window),
        multi_label=data.multi_label,
        encoding=data.encoding,
        group=as_group(data.group),
        known=_names_to_recognise(job),
        keeps_copies_together=keeps_copies_together,
    )
    train, val = open_training_sets(
        job.train_data,
        job.val_data,
        packing,
        job.settings.workers,
        are_folders=data.name == "folder",
        num_classes=data.num_classes,
    )
    if data.corrections:
        train, *others = corrected(
            [train, val] if val else [train], user_path(data.corrections), data.encoding
        )
        val = next(iter(others), None)
    if packing.window and train.window != packing.window and not job.is_from_script:
        raise ZooError(f"{train.name} was packed with the window {train.window}. Leave data.window out.")
    if val and val.preprocessed != train.preprocessed:
        raise ZooError("One data set holds pixels and the other preprocessed floats. Pass both alike.")
    return train, val


def _names_to_recognise(job: Job) -> tuple[str, ...]:
    """Give the classes of a script's model, if any could be taken for a number or a list."""
    names = job.model.card.classes if isinstance(job.model, Model) else ()
    is_ambiguous = any(re.search(r"^[-+.\d]+$|[,;|\[({]", name) for name in names)
    return names if is_ambiguous and not are_just_numbers(names) else ()


def _needs(
    job: Job, train: Dataset, val: Dataset | None, small: ImageShape | None, old_run: StoppedRun | None
) -> ModelNeeds:
    data = job.data
    count = data.num_classes
    if count is None and train.classes:
        count = len(train.classes)
    elif count is None:
        count = max(dataset.num_classes for dataset in (train, val) if dataset)
        _warn_of_empty_classes(train, count)
    names = tuple(map(imagenet.readable, train.classes or job.class_names or ()))
    if len(names) != count and not job.is_from_script:
        names = ()
    channels, height, width = small or (3, PHOTO_SIZE, PHOTO_SIZE)
    sides = data.sides
    if old_run and not sides:
        sides = old_run.card.input_shape[1:]
    is_cropped_as_photograph = not small or data.crop_fraction not in (None, 1)
    return ModelNeeds(
        input_shape=(data.channels or channels, *(sides or (height, width))),
        is_size_open=is_cropped_as_photograph and not sides,
        is_size_of_images=not (is_cropped_as_photograph or sides or train.preprocessed),
        num_classes=count,
        class_names=names or None,
    )


def _augmentation(data: DataConfig, small: ImageShape | None) -> Augment:
    """Take what the config states, and otherwise crop and flip photographs."""
    usual: dict[str, Any] = {
        "random_crop": not small and data.resize not in _WHOLE_IMAGE_RESIZES,
        "mirror": not small,
        "crop_aspect": 1.0,
    }
    if data.sides and data.resize != "stretch":
        height, width = data.sides
        usual["crop_aspect"] = width / height
    stated = {key: getattr(data, key) for key in SETTINGS if getattr(data, key) is not None}
    return Augment(**(usual | stated))


def _preprocess(
    job: Job, model: Model, train: Dataset, small: ImageShape | None, augment: Augment
) -> Preprocess:
    """Adapt the model's preprocessing to the images that it trains on."""
    own, data = model.preprocess, job.data
    if job.is_from_script:  # Its model keeps the crop, unless it trains on whole images of its own size.
        sees_whole_images = (
            small is not None and small[1:] == model.input_shape[1:] and not augment.random_crop
        )
    else:
        sees_whole_images = bool(small) or data.resize in _WHOLE_IMAGE_RESIZES
    crop_fraction = 1.0 if sees_whole_images else own.crop_fraction
    if augment.train_interpolation != "bilinear" and not job.is_from_script:  # As timm's and DeiT's validate
        own = replace(own, interpolation="bicubic")
    if data.resize:
        own = resized_by(own, data.resize)
    return replace(own, crop_fraction=data.crop_fraction or crop_fraction, window=train.window or own.window)


def resized_by(preprocess: Preprocess, resize: str) -> Preprocess:
    if resize == "stretch" and preprocess.interpolation == "darknet":  # Darknet's filter always crops.
        return replace(preprocess, resize=resize, interpolation="bilinear")
    return replace(preprocess, resize=resize)


def left_open(job: Job, model: Model, train: Dataset) -> frozenset[str]:
    """Name the keys of ``data`` that a probe may choose, since the user has not."""
    if job.augment or train.preprocessed:
        return frozenset()
    keys = {"mirror", "vertical_flip"}
    if job.data.random_crop is not False:
        keys |= {"random_crop", "min_area", "crop_aspect"}
    if model.preprocess.resize == "cover" and not job.data.resize and not job.data.crop_fraction:
        keys |= {"resize", "crop_fraction"}
    return frozenset(key for key in keys if getattr(job.data, key) is None)


def _warn_of_empty_classes(train: Dataset, classes: int) -> None:
    empty = np.flatnonzero(train.class_sizes(classes) == 0)
    if empty.size:
        log.warning(
            f"The labels go up to {classes - 1}, so the model gets {classes} classes, but {train.name} has "
            f"no sample of {empty.size} of them ({listed(empty.tolist())}). Labels count from 0."
        )
