"""Makes sure that a model trains on the values that it will later get from image files."""

import logging
from dataclasses import replace

import numpy as np

from zoo import Preprocess, ZooError
from zoo.data.samples import Dataset

log = logging.getLogger(__name__)

# No usual normalisation gives a value this large.
_RAW_PIXEL = 100


def refuse_unscaled_pixels(dataset: Dataset, preprocess: Preprocess, from_script: bool) -> None:
    """Refuse floats that are raw pixels, and images of 12 bits or so that lack their window."""
    if dataset.preprocessed:
        values = dataset.floats_to_check()
        if values.min() >= 0 and values.max() > _RAW_PIXEL and max(preprocess.std) > 1:
            raise ZooError(
                f"Float images count as preprocessed, but {dataset.title} run up to {values.max():g} like "
                "raw pixels. Pass them as uint8, or for a deeper range, give the model's preprocess a window."
            )
        return
    peak = dataset.low_bit_depth()
    if peak:
        white = 2 ** int(peak).bit_length() - 1
        remedy = f"Pass data.window=[0,{white}]"
        if from_script:
            remedy = f"Assign model.preprocess = dataclasses.replace(model.preprocess, window=(0, {white}))"
        raise ZooError(
            f"The images of {dataset.title} have 16 bits and reach only {peak:,}, so they come out nearly "
            f"black. {remedy}, with the values for black and white. A .rec file must be packed again, with "
            "--window. To train on them as they are, make that window 0 to 65535."
        )


def preprocess_of_floats(dataset: Dataset, preprocess: Preprocess) -> Preprocess:
    """Give the preprocessing that turns pixels into the set's floats, if those run from 0 to 1."""
    if not dataset.preprocessed or not np.any(preprocess.mean):
        return preprocess
    values = dataset.floats_to_check()
    if not 0 <= values.min() < values.max() <= 1:
        return preprocess
    log.warning(
        "The float images run from 0 to 1, so the model's preprocessing now only divides pixels by 255. "
        "To keep its own mean and std, which suit trained weights better, pass the images as uint8."
    )
    return replace(preprocess, mean=(0,), std=(255,))
