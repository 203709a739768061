"""What the fixtures hold. The script that writes them and the tests that read them both use it."""

import hashlib

import numpy as np

import train
import zoo
from zoo import mx
from zoo.data import Augment, Loader

# An epoch has five steps, so each run stops in the middle of its second.
STOPPED_AT, STEPS = 7, 15
_COMMON = ["data=records", "data.train=pack/shapes_train.rec", "data.val=pack/shapes_val.rec"]
_COMMON += ["data.size=16", "data.random_crop=true", "data.mirror=true", "batch_size=8", "epochs=3"]
_COMMON += ["keep_checkpoints=1", "threads=1"]
_SAVED = ["model=import", "model.path=model"]
COMMANDS = {
    "mxnet": [*_COMMON, *_SAVED, "engine=mxnet", "optimizer=nesterov", "ema_decay=0.9", "cpu_replicas=2"],
    "torch": [*_COMMON, *_SAVED, "engine=torch", "optimizer=adamw", "lr=0.003", "data.mixup=0.4"],
    "builder": [*_COMMON, "model=mlp", "model.widths=[4]", "optimizer=lars", "lr=1", "clip_norm=1"],
}
EXPORTS = {"net.onnx": False, "pixels.onnx": True, "net.pt": False, "net.pt2": False}
AUGMENTS = {
    "central": None,
    "crop": Augment(),
    "effects": Augment(pad=2, rand_augment=2, color_jitter=0.4, pca_noise=0.1, erase=0.5),
    "mixed": Augment(mixup=0.8, cutmix=1),
    "mixed_whole": Augment(random_crop=False, mixup=0.8, mix_probability=0.5),
}


def focal(logits, labels):
    log_p = mx.sym.pick(logits.log_softmax(), labels)
    return -((1 - log_p.exp()) ** 2) * log_p


def fit_with_own_loss(run_dir, **settings):
    model = zoo.import_model("model")
    data = "pack/shapes_train.rec", "pack/shapes_val.rec"
    recipe = {"batch_size": 8, "epochs": 3, "keep_checkpoints": 1, "threads": 1}
    return train.fit(model, *data, loss=focal, augment=Augment(), run_dir=run_dir, **recipe, **settings)


def noise():
    return np.random.RandomState(0).randint(0, 256, (2, 16, 16, 3)).astype(np.uint8)


def digest_of_batches(augment, **options):
    """Hash two epochs of the pack's images and labels."""
    loader = Loader("pack/shapes_train.rec", 7, shape=(3, 16, 20), shuffle=True, augment=augment, **options)
    digest = hashlib.sha256()
    for epoch in range(2):
        for images, labels in loader.epoch(epoch):
            digest.update(images.tobytes() + labels.tobytes())
    return digest.hexdigest()
