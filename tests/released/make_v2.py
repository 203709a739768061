"""Writes a small file of each format that commit 247751d introduced or extended. Run it as `make.py`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import cases
import cases_v2
from make import command, draw_images, tiny, write_run

import zoo
from zoo import mx
from zoo.data import Records

SHAPES = ["ellipse", "line", "rectangle"]


def residual(data, num_classes):
    """Two residual units, the first with a projection on its shortcut."""
    x = zoo.conv_act_layer(data, "stem", 4, stride=2)
    for name, stride in (("first", 2), ("second", 1)):
        branch = zoo.conv_act_layer(x, f"{name}_a", 4, stride=stride)
        branch = zoo.conv_act_layer(branch, f"{name}_b", 4, act_type="linear")
        if stride == 2:
            x = zoo.conv_act_layer(x, f"{name}_shortcut", 4, kernel=1, pad=0, stride=2, act_type="linear")
        x = mx.sym.relu(x + branch)
    x = mx.sym.Pooling(x, name="pool", pool_type="avg", global_pool=True, kernel=(1, 1))
    return mx.sym.FullyConnected(x, name="fc", num_hidden=num_classes)


def two_heads(data, num_classes):
    x = zoo.conv_act_layer(zoo.conv_act_layer(data, "a", 4, stride=2), "b", 4, stride=2)
    heads = [mx.sym.FullyConnected(x, name=name, num_hidden=num_classes) for name in ("head", "head_dist")]
    return (heads[0] + heads[1]) / 2


def built(builder, classes):
    zoo.register_model(builder, input_shape=(3, 16, 16))
    model = zoo.get_model(builder.__name__, num_classes=len(classes), seed=0)
    model.classes = classes
    return model


def write_models():
    """Save a card of each version, and return each model's logits."""
    models = {name: built(tiny, SHAPES) for name in ("plain", "window", "thresholds", "letterbox")}
    models["window"].preprocess = zoo.Preprocess(window=(0, 4095))
    models["thresholds"].thresholds = [0.2, 0.5, 0.7]
    models["letterbox"].preprocess = replace(zoo.Preprocess(), resize="letterbox", crop_rounding="down")
    models["residual"] = built(residual, SHAPES)
    models["two_heads"] = built(two_heads, SHAPES)
    models["five_classes"] = built(residual, list("abcde"))
    for name, model in models.items():
        model.save(f"models/{name}")
    models["features"] = zoo.import_model("models/residual", output="pool")
    models["features"].save("models/features")
    return {name: model(cases.noise()).tolist() for name, model in models.items()}


def write_exports():
    model = zoo.import_model("models/thresholds")
    for name in cases_v2.EXPORTS:
        model.export(f"exports/{name}")
    model.export("exports/int8.onnx", int8="images", int8_budget=100)
    return zoo.import_model("exports/int8.onnx")(cases.noise()).tolist()


def write_packs():
    draw_images(Path("images"))
    zoo.data.pack("images", "pack/shapes", val_fraction=0.2)
    files = sorted(Path("images").glob("*/*.jpg"))
    rows = [f'{path},"{path.parent.name}{",even" * (int(path.stem) % 2 == 0)}"' for path in files]
    Path("tags.csv").write_text("\n".join(["file,labels", *rows]))
    arguments = ["pack", "tags.csv", "-o", "pack/tags", "--multi-label", "--val-fraction", "0.2"]
    subprocess.run([sys.executable, "-m", "zoo", *arguments], check=True)
    Path("tags.csv").unlink()
    for number in range(8):
        shutil.copy(f"images/line/{number}.jpg", f"images/line/{number + 8}.jpg")


def drop_own_paths():
    """A run notes the folder in which it began. That is of no use on another machine."""
    for path in [*Path("stopped").glob("*/*.*"), *Path("pack").glob("*.json")]:
        path.write_text(path.read_text().replace(str(Path.cwd()), "."))


def main(target):
    target.mkdir()
    os.chdir(target)
    os.environ["ZOO_HOME"] = "home"
    write_packs()
    expected = {
        "logits": write_models(),
        "int8_logits": write_exports(),
        "flags": Records("pack/tags_train.rec").labels.tolist(),
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for name, keys in cases_v2.COMMANDS.items():
        write_run(name, command(keys))
    for name in cases_v2.FITS:
        write_run(name, partial(cases_v2.fit, name))
    drop_own_paths()
    shutil.rmtree("home")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
