"""``python -m benchmarks.mistakes``: how well audit, novelty and heat maps show when a model is wrong."""

import csv
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

import zoo
from benchmarks.harness import python
from benchmarks.synthetic_sets import FASHION_MNIST
from zoo.data.datasets import open_dataset
from zoo.data.records import mnist
from zoo.data.records.recordio import image_record
from zoo.diagnostics.audit.embeddings import default_model
from zoo.scoring.heat_maps import in_colour

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True)
_CHANGED_SHARE, _SHARE_LOOKED_AT = 0.1, 0.16
_CANVAS, _ITEM = 224, 96


@click.group()
def main() -> None:
    """A SET is a folder with train/ and test/."""


@main.command()
@click.argument("folder", metavar="SET", type=_FOLDER)
@click.option("--model", default="mobilenetv3_small_100", show_default=True, help="To train with the labels.")
def labels(folder: Path, model: str) -> None:
    """Change a tenth of the labels, look for them, and train with and without the unedited suggestions."""
    with _scratch() as scratch:
        changed = _with_changed_labels(folder / "train", scratch / "train")
        files = sorted((scratch / "train").glob("*/*"))
        count = round(_SHARE_LOOKED_AT * len(files))
        python(["-m", "zoo", "audit", scratch / "train", "--csv", scratch / "audit.csv"])
        with (scratch / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
            ranked = [scratch / row["file"] for row in csv.DictReader(file)]
        for name, ranking in (("audit", ranked), ("cleanlab", _ranked_by_cleanlab(files))):
            print(f"{name}: {len(changed & set(ranking[:count]))} of {len(changed)} within the first {count}")
        runs = {
            "true labels": [f"data.root={folder / 'train'}"],
            "changed labels": [f"data.root={scratch / 'train'}"],
            "suggestions": [f"data.root={scratch / 'train'}", f"data.corrections={scratch / 'audit.csv'}"],
        }
        for number, (name, data) in enumerate(runs.items()):
            run = scratch / f"run{number}"
            python(
                ["-m", "train", f"model={model}", "pretrained=true", "data=folder", *data, f"run_dir={run}"]
            )
            print(
                f"{name}: {zoo.import_model(run).evaluate(folder / 'test')}".partition(", top5")[0],
                flush=True,
            )


@main.command()
@click.argument("run", type=_FOLDER)
@click.argument("own", type=_FOLDER)
@click.argument("foreign", type=_FOLDER)
def novelty(run: Path, own: Path, foreign: Path) -> None:
    """Tell a folder of FOREIGN images from one of unseen images of a RUN's OWN kind."""
    model = zoo.import_model(run)
    of_own, of_foreign = model.predict(own), model.predict(foreign)
    is_foreign = [False] * len(of_own) + [True] * len(of_foreign)
    by_novelty = roc_auc_score(is_foreign, [one.novelty for one in of_own + of_foreign])
    by_softmax = roc_auc_score(is_foreign, [-one[0].probability for one in of_own + of_foreign])
    marked = [np.mean([one.is_foreign for one in some]) for some in (of_own, of_foreign)]
    print(f"{model.name}: AUROC {by_novelty:.3f}, and of the softmax {by_softmax:.3f}.")
    print(f"It marks {marked[0]:.1%} of its own images, and {marked[1]:.1%} of the foreign ones.")


@main.command()
@click.argument("images", type=click.Path(exists=True, dir_okay=False, path_type=Path), metavar="IMAGES.lst")
@click.argument("names", nargs=-1, metavar="MODEL...")
@click.option("--count", default=100, show_default=True)
@click.option("--sheet", type=click.Path(path_type=Path), help="Draw the first eight of each model.")
def heat_maps(images: Path, names: tuple[str, ...], count: int, sheet: Path | None) -> None:
    """Paste ImageNet photographs on blurred others, and count how often their class's heat peaks on them.

    The photographs lie in images/ beside the list. Only those count that the model recognises at that size.
    """
    rows = [line.split("\t") for line in images.read_text().splitlines()]
    photos = [Image.open(images.parent / "images" / row[2]).convert("RGB") for row in rows]
    drawn = Image.new("RGB", (8 * _CANVAS, 2 * len(names) * _CANVAS))
    for number, name in enumerate(names):
        model, untrained = zoo.get_model(name, pretrained=True), zoo.get_model(name, seed=0)
        untrained.preprocess, generator = model.preprocess, np.random.default_rng(0)
        scenes = [
            (*_scene(photo, photos, generator), int(float(row[1])))
            for photo, row in zip(photos, rows, strict=True)
        ]
        guesses = model.predict([scene for scene, _, _ in scenes])
        known = [
            one
            for one, best in zip(scenes, guesses, strict=True)
            if one[2] in [guess.index for guess in best]
        ]
        for row, (title, one) in enumerate(
            {"trained": model, "random weights": untrained}.items(), 2 * number
        ):
            hits = []
            for column, (scene, corner, label) in enumerate(known[:count]):
                heat = one.explain(scene, label)
                offset = np.array(np.unravel_index(heat.argmax(), heat.shape))[::-1] - corner
                hits.append(((offset >= 0) & (offset < _ITEM)).all())
                place = column * _CANVAS, row * _CANVAS
                drawn.paste(Image.alpha_composite(scene.convert("RGBA"), in_colour(heat)), place)
            print(f"{name}, {title}: {sum(hits)} of {len(hits)}", flush=True)
    if sheet:
        drawn.save(sheet)


@main.command()
@click.argument("counts", nargs=-1, type=int, metavar="IMAGES...")
def scale(counts: tuple[int, ...]) -> None:
    """Audit so many images of Fashion-MNIST, from the fewest. Past its 60,000, they repeat upside down."""
    source = zoo.data.Records(mnist.packed("fashion_mnist", FASHION_MNIST)[0])
    for count in sorted(counts):
        with _scratch() as scratch:
            with (scratch / "set.rec").open("wb") as file:
                for key in range(count):
                    file.write(_record(source, key, scratch / "image.png"))
            start = time.monotonic()
            python(["-m", "zoo", "audit", scratch / "set.rec", "--csv", scratch / "audit.csv"])
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
            print(f"{count:,} images: {time.monotonic() - start:.0f} s, {peak / 1e6:.2f} GB", flush=True)


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def _with_changed_labels(source: Path, target: Path) -> set[Path]:
    shutil.copytree(source, target)
    files, generator = sorted(target.glob("*/*")), np.random.default_rng(0)
    classes, changed = sorted({file.parent for file in files}), set()
    for place in generator.choice(len(files), round(_CHANGED_SHARE * len(files)), replace=False):
        others = [folder for folder in classes if folder != files[place].parent]
        changed.add(
            files[place].rename(others[generator.integers(len(others))] / f"{place}_{files[place].name}")
        )
    return changed


def _ranked_by_cleanlab(files: list[Path]) -> list[Path]:
    """Rank the labels as cleanlab's tutorials do, on the embeddings that audit uses."""
    from cleanlab.rank import get_label_quality_scores

    numbers = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    embeddings = default_model(open_dataset((files, numbers)), is_on_gpu=False).embed(files)
    probabilities = cross_val_predict(
        LogisticRegression(max_iter=1000), embeddings, numbers, method="predict_proba"
    )
    return [files[place] for place in np.argsort(get_label_quality_scores(numbers, probabilities))]


def _scene(item: Image.Image, photos: list[Image.Image], generator: Any) -> tuple[Image.Image, NDArray[Any]]:
    background = photos[generator.integers(len(photos))].resize((_CANVAS, _CANVAS))
    scene, corner = (
        background.filter(ImageFilter.GaussianBlur(10)),
        generator.integers(14, _CANVAS - _ITEM - 14, 2),
    )
    scene.paste(item.resize((_ITEM, _ITEM)), tuple(corner.tolist()))
    return scene, corner


def _record(source: Any, key: int, scratch: Path) -> bytes:
    repeat, index = divmod(key, len(source))
    content = source.encoded(index)
    if repeat:
        source.picture(index).decode(1).rotate(180).save(scratch)
        content = scratch.read_bytes()
    return image_record(key, [int(source.labels[index])], content)


if __name__ == "__main__":
    main()
