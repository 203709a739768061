"""Makes sure that a model trains on the values that it will later get from image files."""

import logging
from dataclasses import replace

import numpy as np

from train.config import DataConfig
from zoo import Preprocess, ZooError
from zoo.data.decode.bit_depth import window_of_same_bits
from zoo.data.records import Records
from zoo.data.samples import Dataset

log = logging.getLogger(__name__)

# No usual normalisation gives a value this large.
_RAW_PIXEL = 100


def window_for_bit_depth(train: Dataset, data: DataConfig) -> list[float] | None:
    """Choose a window for 16-bit images that use only 12 bits or so, unless they are packed already."""
    is_packed = isinstance(train, Records) and "sources" not in (train.address or {})
    peak = None if data.window or is_packed else train.low_bit_depth()
    if not peak:
        return None
    _, highest = window_of_same_bits(peak)
    log.info(f"The images have 16 bits and reach only {peak:,}, so they get data.window=[0,{highest}].")
    return [0, highest]


def refuse_unscaled_pixels(dataset: Dataset, preprocess: Preprocess, from_script: bool) -> None:
    """Refuse floats that are raw pixels, and images of 12 bits or so that lack their window."""
    if dataset.preprocessed:
        values, (mean, std) = dataset.floats_to_check(), preprocess.mean_and_std()
        white = ((255 - mean) / std).max()
        if values.min() >= 0 and values.max() > max(_RAW_PIXEL, white + 1):
            raise ZooError(
                f"Float images count as preprocessed, but {dataset.title} run up to {values.max():g} like "
                "raw pixels. Pass them as uint8, or for a deeper range, give the model's preprocess a window."
            )
        return
    peak = dataset.low_bit_depth()
    if peak:
        _, highest = window_of_same_bits(peak)
        remedy = f"Pass data.window=[0,{highest}]"
        if from_script:
            remedy = f"Assign model.preprocess = dataclasses.replace(model.preprocess, window=(0, {highest}))"
        raise ZooError(
            f"The images of {dataset.title} have 16 bits and reach only {peak:,}, so they come out nearly "
            f"black. {remedy}, with the values for black and white. A .rec file must be packed again, with "
            "--window. To train on them as they are, make that window 0 to 65535."
        )


def preprocess_of_floats(dataset: Dataset, preprocess: Preprocess) -> Preprocess:
    """Give the preprocessing that turns pixels into the set's floats, if those run from 0 to 1."""
    takes_raw_pixels = max(preprocess.std) == 1
    if not dataset.preprocessed or not (np.any(preprocess.mean) or takes_raw_pixels):
        return preprocess
    values = dataset.floats_to_check()
    if not 0 <= values.min() < values.max() <= 1:
        return preprocess
    if preprocess.channel_order == "bgr" and values.shape[1] == 3:
        raise ZooError(
            "The float images run from 0 to 1, and so are not preprocessed for this model, which takes BGR. "
            "Pass RGB images as uint8."
        )
    log.warning(
        "The float images run from 0 to 1, so the model's preprocessing now only divides pixels by 255. "
        "To keep its own mean and std, which suit trained weights better, pass the images as uint8."
    )
    return replace(preprocess, mean=(0,), std=(255,))
