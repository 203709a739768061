"""The report of ``evaluate``: where a model fails."""

import logging
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.scoring.evaluate import ScoredSet
from zoo.scoring.heat_maps import Explainer
from zoo.scoring.report import mistakes, write_page
from zoo.scoring.report.gallery import Figure, add_heat_maps, add_pictures
from zoo.system.private_paths import FileNames, without_folders
from zoo.tasks import figures

log = logging.getLogger(__name__)

_PAIRS_SHOWN = 15
# Of more classes, only the weakest have their mistakes shown.
_MOST_CLASSES_WITH_PICTURES = 1000


def write_report(path: Path, scored: ScoredSet, explain: Explainer | None = None) -> None:
    dataset, metrics, result = scored
    names, root = metrics.card.classes, scored.root()
    name_of = FileNames(root)
    scores = {one.label: one for one in result.class_scores() if one.occurs}
    weakest_first = sorted(scores.values(), key=lambda one: (not one.images, one.f1))
    linked = {one.label for one in weakest_first[:_MOST_CLASSES_WITH_PICTURES]}

    confusions = metrics.confusions(_PAIRS_SHOWN).most_common()
    taken_for = {truth: (guess, count) for (truth, guess), count in reversed(confusions)}
    pairs = [pair for pair, _ in confusions[:_PAIRS_SHOWN]]
    pairs += [(truth, guess) for truth, (guess, _) in taken_for.items() if truth in linked]
    gallery = mistakes.figures_of_mistakes(
        metrics, linked, pairs, lambda one: name_of(dataset.file_name(one))
    )
    add_pictures(gallery, dataset)
    if explain:
        _try_heat_maps(gallery, scored, explain)

    right, bins = int(metrics.are_right().sum()), metrics.calibration()
    contents: dict[str, Any] = {
        "model": without_folders(metrics.card.name),
        "data": without_folders(dataset.title),
        "unreadable": [without_folders(f"{name}: {why}", root) for name, why in result.unreadable.items()],
        "has_thresholds": bool(metrics.card.thresholds),
        "result": result,
        "right": right,
        "interval": figures.wilson_interval(right, result.samples),
        "mean_f1": figures.mean_of_known([one.f1 for one in scores.values()]),
        "names": names,
        "scores": scores,
        "classes": weakest_first,
        "absent": [name for label, name in enumerate(names) if label not in scores],
        "never_found": [one.name for one in scores.values() if one.images and not one.right],
        "linked": linked,
        "filters": mistakes,
        "taken_for": taken_for,
        "pairs": confusions[:_PAIRS_SHOWN],
        "gallery": gallery,
        "bins": bins,
        "calibration_error": figures.calibration_error(bins),
        "confidence": figures.confidence(metrics.answers()),
    }
    write_page(path, "evaluation.html", contents)


def _try_heat_maps(gallery: list[Figure], scored: ScoredSet, explain: Explainer) -> None:
    try:
        add_heat_maps(gallery, scored.dataset, scored.metrics.card, explain)
    except ZooError as error:
        log.warning(f"The report is written without heat maps. {error}")
