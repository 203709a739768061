"""Writes one page about where a model fails. It holds its pictures, and needs no network."""

import base64
import io
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from zoo.data.augment.transforms import coarsely
from zoo.data.decode.pictures import UndecodableError
from zoo.data.samples import Dataset
from zoo.errors import ZooError
from zoo.scoring.evaluate import ScoredSet
from zoo.scoring.tables import check_output
from zoo.system.atomic import atomic_file
from zoo.system.parallel import map_in_order
from zoo.system.private_paths import FileNames, without_folders
from zoo.system.storage import writing_to
from zoo.tasks import figures
from zoo.tasks.metrics import ImageResult

_TEMPLATE = Path(__file__).with_name("report.html")
_MARK = "Symbol Zoo report"
# The mistakes on the page are this share of the set, which is more than most sets have wrong labels.
_SHARE_SHOWN, _FEWEST_SHOWN, _MOST_SHOWN = 0.04, 48, 2000
_PAIRS_SHOWN, _GUESSES_SHOWN = 15, 20
_THUMBNAIL_SIDE = 144


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ZooError(f"A report is a web page, so end the name {path} in .html.")
    check_output(path, _MARK)


def write_report(path: Path, scored: ScoredSet) -> None:
    import jinja2  # It would slow the start of every command.

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}\N{NO-BREAK SPACE}%"
    environment.filters["thousands"] = lambda count: f"{count:,}"
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    with writing_to(path), atomic_file(path) as file:
        template.stream(_contents(scored)).dump(file, "utf-8", errors="backslashreplace")


def _contents(scored: ScoredSet) -> dict[str, Any]:
    dataset, metrics, result = scored
    names = metrics.card.classes
    right, bins = int(metrics.are_right().sum()), metrics.calibration()
    scores = {one.label: one for one in result.class_scores() if one.occurs}
    shown = min(_MOST_SHOWN, max(_FEWEST_SHOWN, math.ceil(_SHARE_SHOWN * result.samples)))
    mistakes = list(map(_shortened, metrics.most_confident_mistakes(shown)))
    pictures = map_in_order(lambda one: _thumbnail(dataset, one.sample), mistakes, None)
    root = scored.root()
    name_of = FileNames(root)
    return {
        "mark": _MARK,
        "model": without_folders(metrics.card.name),
        "data": without_folders(dataset.title),
        "unreadable": [without_folders(f"{name}: {why}", root) for name, why in result.unreadable.items()],
        "has_thresholds": bool(metrics.card.thresholds),
        "result": result,
        "right": right,
        "interval": figures.wilson_interval(right, result.samples),
        "mean_f1": figures.mean_of_known([one.f1 for one in scores.values()]),
        "classes": sorted(scores.values(), key=lambda one: (not one.images, one.f1)),
        "never_found": [one.name for one in scores.values() if one.images and not one.right],
        "pairs": [
            {
                "truth": names[truth],
                "guess": names[guess],
                "images": count,
                "share": count / scores[truth].images,
            }
            for (truth, guess), count in metrics.commonest_confusions(_PAIRS_SHOWN)
        ],
        "mistakes": [
            {"file": name_of(dataset.file_name(one.sample)), "picture": picture, **one._asdict()}
            for one, picture in zip(mistakes, pictures, strict=True)
        ],
        "first_shown": _FEWEST_SHOWN // 2,
        "guesses_shown": _GUESSES_SHOWN,
        "bins": bins,
        "calibration_error": figures.calibration_error(bins),
    }


def _shortened(result: ImageResult) -> ImageResult:
    """Keep the likeliest guesses, and one more to show that there are others. There may be thousands."""
    return result._replace(guesses=result.guesses[: _GUESSES_SHOWN + 1])


def _thumbnail(dataset: Dataset, sample: int) -> str | None:
    """Give a small copy of an image as a data address. Preprocessed floats are no picture."""
    if dataset.preprocessed:
        return None
    with suppress(UndecodableError):
        picture, file = dataset.picture(sample), io.BytesIO()
        image = coarsely(picture, picture.channels, max(picture.size) / _THUMBNAIL_SIDE)[0]
        image = image.convert("L" if picture.channels == 1 else "RGB")
        kind = "png" if max(image.size) < _THUMBNAIL_SIDE / 2 else "jpeg"
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
        image.info.clear()
        image.save(file, kind, quality=70)
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return None
