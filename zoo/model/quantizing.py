"""Makes as many of a model's layers INT8 as its accuracy allows."""

import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from numbers import Real
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from zoo.backends.on_onnxruntime import prepare_export
from zoo.card import Card
from zoo.card.class_names import listed
from zoo.errors import ZooError
from zoo.formats.onnx.exporter import add_preprocessing, fixed_batch_size, lowest_opset, to_onnx
from zoo.formats.onnx.quantizer import LOWEST_OPSET, Quantizer
from zoo.formats.onnx.running import full_batches
from zoo.model.folder import Stored
from zoo.model.targets import Options
from zoo.scoring.batches import Floats
from zoo.scoring.prediction import require_finite, task_of
from zoo.scoring.sampling import sampled
from zoo.system.progress import progress, with_progress

# In points of accuracy
USUAL_BUDGET = 1.0
_FEWEST_IMAGES, _CALIBRATING, _CHECKING, _RANKING = 20, 100, 400, 16
# Where there are few images to check on, each also comes shifted by these rows and columns.
_SHIFTS = ((0, 0), (1, 1), (-1, 0), (0, -1), (1, -1), (-1, 1), (0, 1), (1, 0))
# Shares of all weights
_MOST_IN_FLOAT, _LARGE_LAYER = 0.5, 0.02
_BATCH_SIZE, _TIMED_RUNS = 4, 15
# However close the call, a changed answer costs this much, since a model may be right and yet unsure.
_LEAST_COST = 0.1


@dataclass(frozen=True)
class Quantization:
    float_bytes: int
    int8_bytes: int
    # For one image in onnxruntime, on this machine
    float_ms: float
    int8_ms: float
    calibration_images: int
    held_out_images: int
    agreement: float
    # These three are in points of accuracy.
    expected_loss: float
    standard_error: float
    budget: float
    layers: int
    # The most sensitive first
    kept_in_float: list[str]

    def description(self) -> str:
        kept = listed(self.kept_in_float, self.layers) if self.kept_in_float else "none"
        slower = (
            " It is slower than float here, so only its size gains." if self.int8_ms > self.float_ms else ""
        )
        return (
            f"Size: {self.int8_bytes / 1e6:.2f} MB, against {self.float_bytes / 1e6:.2f} MB in float "
            f"({self.float_bytes / self.int8_bytes:.1f} x smaller).\n"
            f"Speed: {self.int8_ms:.2f} ms an image, against {self.float_ms:.2f} ms "
            f"({self.float_ms / self.int8_ms:.1f} x as fast).{slower}\n"
            f"Agreement with float: {self.agreement:.1%} on {self.held_out_images} images, after calibrating "
            f"on {self.calibration_images} others.\n"
            f"Expected loss of accuracy: {self.expected_loss:.2f} ± {self.standard_error:.2f} points, "
            f"of a budget of {self.budget:g}.\n"
            f"Layers kept in float, {len(self.kept_in_float)} of {self.layers}: {kept}."
        )


class Agreement(NamedTuple):
    """How far an approximation of a model strays from it. It needs no labels."""

    # Of the images that get the same answer
    share: float
    # The points in 100 of the model's right answers that are lost, if its own probabilities are true
    loss: float
    # The standard error of that
    margin: float

    def is_within(self, budget: float) -> bool:
        return self.loss + self.margin <= budget


def agreement(exact: Floats, approximate: Floats, card: Card, views: int = 1) -> Agreement:
    """Compare two sets of logits. A change between classes that are about as likely costs little.

    The rows are ``views`` runs through the same images.
    """
    is_changed, costs = task_of(card).changed_answers(exact, approximate, card)
    points = 100 * np.maximum(costs, _LEAST_COST * is_changed).reshape(views, -1).mean(axis=0)
    return Agreement(
        1 - float(is_changed.mean()), float(points.mean()), float(points.std() / len(points) ** 0.5)
    )


def write_int8(model: Stored, file: BinaryIO, options: Options) -> Quantization:
    """Write the INT8 graph, or raise if that would lose more than the budget."""
    budget, card = _checked_budget(options.int8_budget), model.card
    opset = options.opset or max(LOWEST_OPSET, lowest_opset(model.symbol))
    if opset < LOWEST_OPSET:
        raise ZooError(
            f"INT8 has a scale for each channel, which opset {opset} lacks. Ask for {LOWEST_OPSET} or later."
        )
    if not card.classes:
        raise ZooError(f"INT8 is for classifiers, and {card.name} gives features. Keep it in float.")
    task_of(card)  # It refuses a model that cannot classify.
    calibration, held_out = _split(sampled(options.int8, card, _CALIBRATING + _CHECKING))
    original = to_onnx(*model, opset=opset, batch_size=options.batch_size)
    views = _with_shifts(held_out)
    exact = _logits(original, views)
    require_finite(exact, card)
    batches = full_batches(calibration, options.batch_size or _BATCH_SIZE)
    quantizer = Quantizer(original, with_progress(batches, "Calibrating", "batches"), options.int8_symmetric)
    counts = quantizer.weight_counts()
    if not counts:
        raise ZooError(f"{card.name} has no convolution or dense layer to quantise. Export it in float.")

    @cache
    def trial(kept: tuple[str, ...]) -> Agreement:
        logits = _logits(quantizer.with_int8(counts.keys() - kept), views)
        return agreement(exact, logits, card, views=len(views) // len(held_out))

    def suffices(kept: tuple[str, ...]) -> bool:
        return trial(kept).is_within(budget)

    kept: tuple[str, ...] = ()
    if not suffices(kept):
        candidates = _affordable(_by_sensitivity(quantizer, original, calibration[:_RANKING]), counts)
        if not suffices(candidates):
            raise _past_budget(card.name, trial(candidates), budget, candidates)
        kept = _shortest_start(candidates, suffices)
        kept = _without_needless(kept, counts, suffices)
    result = quantizer.with_int8(counts.keys() - kept)
    float_ms, int8_ms = _milliseconds(original, views[:1]), _milliseconds(result, views[:1])
    if options.preprocess:
        add_preprocessing(result, card)
    return Quantization(
        float_bytes=original.ByteSize(),
        int8_bytes=file.write(result.SerializeToString()),
        float_ms=float_ms,
        int8_ms=int8_ms,
        calibration_images=len(calibration),
        held_out_images=len(held_out),
        agreement=trial(kept).share,
        expected_loss=trial(kept).loss,
        standard_error=trial(kept).margin,
        budget=budget,
        layers=len(counts),
        kept_in_float=list(kept),
    )


def _checked_budget(budget: Any) -> float:
    if budget is None:
        return USUAL_BUDGET
    if not isinstance(budget, Real) or not 0 <= float(budget) <= 100:
        raise ZooError(f"The budget is points of accuracy, from 0 to 100, not {budget!r}.")
    return float(budget)


def _split(images: Floats) -> tuple[Floats, Floats]:
    if len(images) < _FEWEST_IMAGES:
        raise ZooError(
            f"INT8 needs at least {_FEWEST_IMAGES} images, some to calibrate on and some to check with, and "
            f"got {len(images)}. Pass more: {_CALIBRATING + _CHECKING} are best, and in a folder they "
            "need no labels."
        )
    count = min(_CALIBRATING, max(_FEWEST_IMAGES // 2, len(images) // 3))
    return images[:count], images[count:]


def _with_shifts(images: Floats) -> Floats:
    shifts = _SHIFTS[: max(1, _CHECKING // len(images))]
    return np.concatenate([np.roll(images, shift, axis=(2, 3)) for shift in shifts])


def _logits(graph: Any, images: Floats) -> Floats:
    batches = full_batches(images, fixed_batch_size(graph) or _BATCH_SIZE)
    return np.concatenate(list(map(prepare_export(graph), batches)))[: len(images)]


def _by_sensitivity(quantizer: Quantizer, original: Any, images: Floats) -> list[str]:
    """Sort the layers by how much the logits change when that one alone is INT8, the worst first."""
    exact, layers, errors = _logits(original, images), quantizer.weight_counts(), {}
    with progress("Finding the sensitive layers", len(layers), "layers") as advance:
        for layer in layers:
            errors[layer] = float(np.square(_logits(quantizer.with_int8([layer]), images) - exact).mean())
            advance(1)
    return sorted(errors, key=lambda layer: -errors[layer])


def _affordable(layers: Sequence[str], counts: dict[str, int]) -> tuple[str, ...]:
    """Take the first layers, for as long as the file would still be worth calling INT8."""
    totals, most = accumulate(counts[layer] for layer in layers), _MOST_IN_FLOAT * sum(counts.values())
    return tuple(layer for layer, total in zip(layers, totals, strict=True) if total <= most)


def _shortest_start(layers: tuple[str, ...], suffices: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Bisect for a short start of the layers that suffices. All of them do, and none does not."""
    too_few, enough = 0, len(layers)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(layers[:middle]) else (middle, enough)
    return layers[:enough]


def _without_needless(
    layers: tuple[str, ...], counts: dict[str, int], suffices: Callable[[tuple[str, ...]], bool]
) -> tuple[str, ...]:
    """Try the largest of the layers in INT8 after all, since they decide the size of the file."""
    large = [layer for layer in layers if counts[layer] > _LARGE_LAYER * sum(counts.values())]
    for layer in sorted(large, key=lambda layer: -counts[layer]):
        others = tuple(one for one in layers if one != layer)
        if suffices(others):
            layers = others
    return layers


def _past_budget(name: str, best: Agreement, budget: float, kept: Sequence[str]) -> ZooError:
    return ZooError(
        f"In INT8, {name} agrees with float on {best.share:.1%} of the held-out images, and would lose "
        f"{best.loss:.2f} ± {best.margin:.2f} points of accuracy, where the budget is {budget:g}. That is "
        f"with {len(kept)} of its layers in float, and more would leave over half of its weights so. Nothing "
        "was written. Pass more images like its training set, raise --int8-budget, or keep it in float."
    )


def _milliseconds(graph: Any, image: Floats) -> float:
    """Time a graph in a session that then ends, since an idle session's threads spin."""
    seconds = timeit.repeat(partial(prepare_export(graph), image), number=1, repeat=_TIMED_RUNS)
    return 1000 * float(np.median(seconds)) / (fixed_batch_size(graph) or 1)
