"""Reads a data frame of pandas or Polars, without importing either."""

from typing import Any

import numpy as np

from zoo.card.pixels import Window
from zoo.data.samples import Dataset
from zoo.data.samples.arrays import dataset_of_pair
from zoo.data.samples.labels import Labels
from zoo.data.sources.columns import image_and_label_columns, image_column, image_in, label_column, names_in

_REMEDY = 'Title them "image" and "label", or pass the pair (frame[IMAGES], frame[LABELS]).'


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "dtypes")


def dataset_of_frame(frame: Any, window: Window | None, multi_label: bool = False) -> Dataset:
    titles = list(frame.columns)
    image = image_column(titles)
    labels: Any = None if image is None or label_column(titles) is not None else _flag_columns(frame, image)
    if labels is None:
        image, label = image_and_label_columns(titles, "the data frame", _REMEDY)
        labels = frame[label].to_list()
        labels = list(map(_as_several, labels)) if multi_label else labels
    return dataset_of_pair(list(map(image_in, frame[image].to_list())), labels, window)


def _as_several(cell: Any) -> Any:
    """Read a cell as that of a multi-label CSV file, which has become NaN or None if it was empty."""
    if cell is None or (isinstance(cell, float) and np.isnan(cell)):
        return []
    return names_in(cell) if isinstance(cell, str) else cell


def _flag_columns(frame: Any, image: Any) -> Labels | None:
    """Read the other columns as one class each, if there are several and all hold only 0 and 1."""
    columns = {str(title): frame[title].to_numpy() for title in frame.columns if title != image}
    are_flags = all(one.dtype.kind in "biuf" and np.isin(one, (0, 1)).all() for one in columns.values())
    if len(columns) < 2 or not are_flags:
        return None
    return Labels(np.column_stack(list(columns.values())), tuple(columns))
