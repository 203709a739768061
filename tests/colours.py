"""A task that a tiny network learns in a few steps: which colour an image has most of."""

import numpy as np

import zoo
from tests.support import encoded, put
from zoo import mx

CHANNELS = {"red": [0], "green": [1], "blue": [2], "yellow": [0, 1]}
SHAPE = (3, 16, 16)
QUICK = {"epochs": 4, "batch_size": 8, "lr": 0.1, "threads": 1}


def images_of(names, each=8, seed=0):
    """Noisy uint8 images, and for each its colour's place in ``names``."""
    labels = np.tile(np.arange(len(names)), each)
    images = np.random.default_rng(seed).integers(0, 100, (len(labels), 16, 16, 3), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[..., CHANNELS[names[label]]] += 140
    return images, labels


def folder_of(root, names, each=8, seed=0):
    for number, (image, label) in enumerate(zip(*images_of(names, each, seed), strict=True)):
        put(f"{root}/{names[label]}/{number}.png", encoded(image))
    return root


def backbone(data):
    """Two residual units, of which the first has a projection on its shortcut."""
    x = zoo.conv_act_layer(data, "stem", 8, stride=2)
    for name, stride in (("first", 2), ("second", 1)):
        branch = zoo.conv_act_layer(x, f"{name}_a", 8, stride=stride)
        branch = zoo.conv_act_layer(branch, f"{name}_b", 8, act_type="linear")
        if stride == 2:
            x = zoo.conv_act_layer(x, f"{name}_shortcut", 8, kernel=1, pad=0, stride=2, act_type="linear")
        x = mx.sym.relu(x + branch)
    return mx.sym.flatten(mx.sym.Pooling(x, name="pool", pool_type="avg", global_pool=True, kernel=(1, 1)))


def residual(data, num_classes):
    return mx.sym.FullyConnected(backbone(data), name="fc", num_hidden=num_classes)


def built(builder, classes, seed=0):
    """A new model. The test must use the fixture ``register``, which undoes the registration."""
    if builder.__name__ not in zoo.list_models():
        zoo.register_model(builder, input_shape=SHAPE)
    model = zoo.get_model(builder.__name__, num_classes=len(classes), seed=seed)
    model.classes = list(classes)
    return model


def moved(before, after):
    """The names of the weights that differ between two models."""
    return {name for name, array in before.params.items() if not np.array_equal(array, after.params[name])}
