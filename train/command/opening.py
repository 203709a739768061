"""Opens the two sets of a run, from whatever holds them. Files that are no records are packed once."""

from typing import Any

from zoo.data.datasets import open_dataset, sources_to_pack, with_all_flags
from zoo.data.records.cache import Packing, packed_in_cache
from zoo.data.samples import Dataset


def open_sets(
    train_data: Any, val_data: Any, packing: Packing, workers: int | None, are_folders: bool = False
) -> tuple[Dataset, Dataset | None]:
    """Without ``val_data``, the validation set is the training data's own, or else the packing's share."""
    if val_data is not None:
        packing = packing._replace(val_fraction=0)
    train, *own_val = _parts(train_data, packing, workers, are_folders)
    if val_data is None:
        return train, next(iter(own_val), None)
    like_train = packing._replace(
        window=train.window, multi_label=packing.multi_label or train.is_multi_label
    )
    return train, numbered_like(_parts(val_data, like_train, workers, are_folders)[-1], train)


def as_labelled(
    train: Dataset, val: Dataset | None, multi_label: bool | None, num_classes: int | None
) -> tuple[Dataset, Dataset | None]:
    """Settle whether the sets are multi-label. With None, records that have a 0 or 1 for each class are."""
    if multi_label is None:
        train = with_all_flags(train, num_classes)
    if multi_label and not train.is_multi_label:
        train = train.as_multi_label(train.num_classes)
    if val and train.is_multi_label:
        val = with_all_flags(val, train.num_classes)
    return train, val


def numbered_like(val: Dataset, train: Dataset) -> Dataset:
    """Renumber a validation set's labels as the training set's.

    A validation set that was packed by itself may lack classes, and so number them differently.
    """
    if train.classes and not val.classes:
        val.check_labels(len(train.classes), f"Pack it with --classes {train.name}.")
    if not (val.classes and train.classes) or val.classes == train.classes:
        return val
    return val.relabelled(train.classes, train.name, "Pack both with one list of classes, using --classes.")


def _parts(data: Any, packing: Packing, workers: int | None, is_folder: bool) -> list[Dataset]:
    sources = sources_to_pack(data, prefer_folder=is_folder)
    if sources:
        return list(packed_in_cache(sources, packing, workers))
    return [open_dataset(data, packing.window, multi_label=packing.multi_label)]
