"""Runs Caffe and Darknet exports in OpenCV and libdarknet, apart from the code that `convert` checks with."""

import re
from pathlib import Path

import numpy as np

import zoo
from tests.caffe_files import opencv
from tests.darknet_files import libdarknet
from tests.support import relative_error

_CAFFE_SOFTMAX = r'layer \{\s+name: "prob\w*"\s+type: "Softmax"[^}]*\}\s*\Z'


def pixels_for(model, count=2):
    channels, height, width = model.input_shape
    return np.random.default_rng(0).integers(0, 256, (count, height, width, channels), np.uint8)


def as_darknet_reads(pixels):
    return (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)


def error_of(outputs, model, pixels):
    expected = model(model.preprocess.normalize(pixels))
    return relative_error(np.reshape(outputs, expected.shape), expected)


def error_in_opencv(model, pixels):
    """Of net.prototxt, before its softmax."""
    text = re.sub(_CAFFE_SOFTMAX, "", Path("net.prototxt").read_text())
    batch = model.preprocess.normalize(pixels)
    return error_of(opencv(text, batch, Path("net.caffemodel").read_bytes()), model, pixels)


def error_in_libdarknet(model, pixels):
    """Of net.cfg, before its softmax."""
    text = Path("net.cfg").read_text().removesuffix("[softmax]\ngroups=1\n")
    count = model(model.preprocess.normalize(pixels[:1])).size
    return error_of(libdarknet(text, as_darknet_reads(pixels)[0], count), model, pixels[:1])


def error_read_back(model, pixels, definition):
    weights = {"net.cfg": "net.weights", "net.prototxt": "net.caffemodel"}[definition]
    again = zoo.import_model(definition, weights)
    return error_of(again(again.preprocess.normalize(pixels)), model, pixels)
