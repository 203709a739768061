"""What the fixtures of commit 247751d hold. The script that writes them and the tests both use it."""

import train
import zoo

STOPPED_AT, STEPS = 7, 15
_COMMON = ["model=import", "batch_size=8", "epochs=3", "keep_checkpoints=1", "threads=1", "engine=mxnet"]
_RECORDS = ["data=records", "data.train=pack/shapes_train.rec", "data.val=pack/shapes_val.rec"]
_TAGS = ["data=records", "data.train=pack/tags_train.rec", "data.val=pack/tags_val.rec"]
_SMALL = ["data.size=16", "data.random_crop=true", "data.mirror=true"]
_RESIDUAL = [*_COMMON, "model.path=models/residual", *_SMALL]
_A1 = ["recipe=a1", "warmup_epochs=0", "lr=0.02", "drop_path=0.5"]
COMMANDS = {
    "multi_label": [*_RESIDUAL, *_TAGS, "lr=0.05"],
    "cached_features": [*_RESIDUAL, *_RECORDS, "freeze=backbone", "lr=0.05"],
    "sizes": [*_RESIDUAL, *_RECORDS, "sizes=[12,16]", "lr=0.05"],
    "teacher": [*_RESIDUAL, *_RECORDS, "teacher=models/plain", "lr=0.05"],
    "a1": [*_RESIDUAL, *_RECORDS, *_A1],
    # The folder has byte-identical copies, and that release put some on both sides of the split.
    "folder": [*_RESIDUAL, "data=folder", "data.root=images", "data.val_fraction=0.2", "lr=0.05"],
    # That release trained a saved model of 16 px at 224 px.
    "enlarged": [*_COMMON, "model.path=models/residual", *_RECORDS, "lr=0.05"],
    # That release ignored head_lr for a model with two heads.
    "two_heads": [*_COMMON, "model.path=models/two_heads", *_SMALL, *_RECORDS, "lr=0.01", "head_lr=0.1"],
}
# The model, the data and the arguments of each call of fit
FITS = {
    # That release did not augment here.
    "fit_finetune": ("models/residual", "images", {"recipe": "finetune", "lr": 0.003}),
    # That release kept the five outputs and their names.
    "fit_other_classes": ("models/five_classes", "pack/shapes_train.rec", {}),
}
EXPORTS = ("net.prototxt", "net.cfg", "net.safetensors", "net.npz")


def fit(name, run_dir, **settings):
    model, data, own = FITS[name]
    recipe = {"batch_size": 10 if data == "images" else 8, "epochs": 3, "keep_checkpoints": 1, "threads": 1}
    val = "pack/shapes_val.rec"
    return train.fit(zoo.import_model(model), data, val, run_dir=run_dir, **recipe, **own, **settings)
