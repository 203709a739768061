"""Writes one small file of each stored format with a release, for later releases to open.

    git archive COMMIT | tar -x -C RELEASE     # and install its requirements, with ONNX and PyTorch
    PYTHONPATH=RELEASE python tests/released/make.py tests/released/v1

Never write a folder again once its release is out. A new format version gets a new folder.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import cases
import numpy as np
from PIL import Image, ImageDraw

import zoo
from zoo import mx
from zoo.data import Records


def draw_images(folder):
    generator = np.random.RandomState(0)
    for shape in ("ellipse", "rectangle", "line"):
        (folder / shape).mkdir(parents=True)
        for number in range(16):
            size = generator.randint(24, 48, 2).tolist()
            background, ink = (tuple(generator.randint(0, 256, 3).tolist()) for _ in range(2))
            image = Image.new("RGB", size, background)
            getattr(ImageDraw.Draw(image), shape)((4, 4, size[0] - 4, size[1] - 4), fill=ink)
            image.save(folder / shape / f"{number}.jpg", optimize=True)


def tiny(data, num_classes):
    x = zoo.conv_act_layer(data, "a", 4, stride=2)
    x = zoo.conv_act_layer(x, "b", 4, stride=2, act_type="leaky")
    return mx.sym.FullyConnected(x, name="fc", num_hidden=num_classes)


def write_model():
    zoo.register_model(tiny, input_shape=(3, 16, 16), num_classes=3)
    model = zoo.get_model("tiny", seed=0)
    model.classes = ["ellipse", "line", "rectangle"]
    model.preprocess = zoo.Preprocess(mean=(100, 110, 120), std=(50, 60, 70), channel_order="bgr")
    model.save("model")
    Path("exports").mkdir()
    for name, holds_preprocessing in cases.EXPORTS.items():
        model.export(f"exports/{name}", preprocess=holds_preprocessing)
    for name in ("net.pt", "net.pt2"):
        drop_source_paths(f"exports/{name}")
    return model(model.preprocess.normalize(cases.noise())).tolist()


def drop_source_paths(path):
    """PyTorch notes where on the writer's machine each operator was called. Loading does not need that."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            if name.endswith(".json"):
                archive.writestr(name, re.sub(rb"/[^\"]*/zoo/", b"zoo/", content))
            elif not name.endswith(".debug_pkl"):
                archive.writestr(name, content)


def write_index():
    """Only a large file's index is cached, so the threshold is lowered."""
    with mock.patch("zoo.data.record_index._CACHE_FROM_BYTES", 0):
        Records("pack/shapes_train.rec")
    (index,) = Path("home/indexes").iterdir()
    index.rename("index.npz")


def write_run(name, run):
    """Keep a stopped run, and the weights in which an unbroken one ends."""
    run(f"stopped/{name}", max_steps=cases.STOPPED_AT)
    run("whole", max_steps=cases.STEPS)
    np.savez(f"stopped/{name}.npz", **zoo.import_model("whole/checkpoints/last").params)
    shutil.rmtree("whole")
    shutil.rmtree(f"stopped/{name}/tensorboard")  # Its file's name holds the machine's.


def command(keys):
    def run(run_dir, max_steps):
        arguments = [*keys, f"run_dir={run_dir}", f"max_steps={max_steps}"]
        subprocess.run([sys.executable, "-m", "train", *arguments], check=True)

    return run


def main(target):
    target.mkdir()
    os.chdir(target)
    os.environ["ZOO_HOME"] = "home"
    draw_images(Path("images"))
    zoo.data.pack("images", "pack/shapes", val_fraction=0.2)
    expected = {
        "versions": {name: metadata.version(name) for name in ("numpy", "pillow", "torch", "onnx")},
        "logits": write_model(),
        "labels": Records("pack/shapes_train.rec").labels.tolist(),
        "batches": {name: cases.digest_of_batches(augment) for name, augment in cases.AUGMENTS.items()},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    write_index()
    for name, keys in cases.COMMANDS.items():
        write_run(name, command(keys))
    write_run("own_loss", cases.fit_with_own_loss)
    for folder in ("images", "home"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
