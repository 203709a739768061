"""Follows bottoms and tops: which value is the output, and which layers lead to it."""

import logging
from dataclasses import dataclass

from zoo.errors import ZooError, suggest
from zoo.formats.caffe.prototxt import Definition, LayerEntry
from zoo.graph.node import ancestors

log = logging.getLogger(__name__)

# A layer and one of its tops; or None and the place of a top-level `input`.
Blob = tuple[LayerEntry | None, int]
# The bottoms of each layer
Reads = dict[LayerEntry | None, list[Blob]]
_SOFTMAXES = ("Softmax", "SoftmaxWithLoss")
_TO_PROBABILITIES = (*_SOFTMAXES, "SigmoidCrossEntropyLoss")
_RESHAPES = ("Flatten", "Reshape", "Split")


@dataclass(frozen=True)
class Wiring:
    """The layers that compute ``output`` from ``input``, in order, and what each reads."""

    layers: list[LayerEntry]
    reads: Reads
    input: Blob
    output: Blob
    # Whether a softmax or a sigmoid after ``output`` is left out
    drops_probabilities: bool


def wire(definition: Definition, output: str | None) -> Wiring:
    reads, latest = _connect(definition)
    if output:
        last, dropped = _named(definition, output, latest), set[str]()
    else:
        last, dropped = _classifier_output(definition, reads)
    needed = ancestors([last[0]], lambda entry: [source for source, _ in reads.get(entry, ())])
    layers = [entry for entry in definition.entries if entry in needed and reads[entry]]
    inputs = {blob for entry in layers for blob in reads[entry] if not reads.get(blob[0])}
    if len(inputs) != 1:
        names = ", ".join(sorted(_blob_name(definition, blob) for blob in inputs)) or "none"
        raise ZooError(
            f"{definition.source} must compute its output from one image input, but uses {names}. "
            "Check the bottoms, or name an earlier layer with output=."
        )
    return Wiring(layers, reads, inputs.pop(), last, not dropped.isdisjoint(_TO_PROBABILITIES))


def _connect(definition: Definition) -> tuple[Reads, dict[str, Blob]]:
    """Find what each layer reads. A bottom is the latest top of its name, so layers can work in place."""
    latest: dict[str, Blob] = {name: (None, place) for place, name in enumerate(definition.net.input)}
    reads: Reads = {}
    for entry in definition.entries:
        # A loss's further bottoms are labels, which a deploy net need not have.
        bottoms = entry.message.bottom
        for name in bottoms[:1] if _is_scoring(entry) else bottoms:
            if name not in latest:
                hint = suggest(name, latest) if latest else f'Declare the input, as input: "{name}".'
                raise ZooError(f"{definition.locate(entry)}: no earlier layer has the top {name!r}. {hint}")
        reads[entry] = [latest[name] for name in bottoms if name in latest]
        latest.update((name, (entry, place)) for place, name in enumerate(entry.message.top))
    return reads, latest


def _named(definition: Definition, name: str, latest: dict[str, Blob]) -> Blob:
    layers: dict[str, Blob] = {one.message.name: (one, 0) for one in definition.entries if one.message.top}
    known = latest | layers
    if name not in known:
        raise ZooError(f"{definition.source} has no layer or top {name!r}. {suggest(name, known)}")
    return known[name]


def _classifier_output(definition: Definition, reads: Reads) -> tuple[Blob, set[str]]:
    """Find the main head's logits, by the highest loss weight, and the types of the layers after them."""
    read = {blob for blobs in reads.values() for blob in blobs}
    scorers: dict[Blob, set[LayerEntry]] = {}
    for entry in definition.entries:
        tops = range(len(entry.message.top) or _is_scoring(entry))
        for blob in ((entry, place) for place in tops if reads[entry] and (entry, place) not in read):
            logits, layers = _before_scoring(blob, reads)
            scorers.setdefault(logits, set()).update(layers)
    weights = {blob: _weight_of_head(layers) for blob, layers in scorers.items()}
    best = [blob for blob, weight in weights.items() if weight == max(weights.values())]
    if len(best) != 1:
        names = ", ".join(_blob_name(definition, blob) for blob in best)
        raise ZooError(f"{definition.source} has {len(best)} outputs ({names}). Choose one with output=.")
    others = [_blob_name(definition, blob) for blob in scorers if blob != best[0]]
    if others:
        log.warning(
            f"{definition.source} has several outputs. Taking {_blob_name(definition, best[0])}, "
            f"and not {', '.join(others)}; output= chooses another."
        )
    return best[0], {entry.message.type for entry in scorers[best[0]]}


def _before_scoring(blob: Blob, reads: Reads) -> tuple[Blob, list[LayerEntry]]:
    """Find the scoring layers that end in ``blob``, also through reshapes after them, and their input."""
    logits, layers = blob, []
    while (entry := blob[0]) and reads[entry] and (_is_scoring(entry) or entry.message.type in _RESHAPES):
        blob = reads[entry][0]
        if _is_scoring(entry):
            logits = blob
            layers.append(entry)
    return logits, layers


def _weight_of_head(scorers: set[LayerEntry]) -> float:
    """Return the weight of a softmax head's losses, or 1 if it has none. Any other head has 0."""
    messages = [entry.message for entry in scorers]
    if not any(one.type in _SOFTMAXES for one in messages):
        return 0
    return max((next(iter(one.loss_weight), 1.0) for one in messages if one.type.endswith("Loss")), default=1)


def _is_scoring(entry: LayerEntry) -> bool:
    return entry.message.type in (*_SOFTMAXES, "Accuracy", "ArgMax") or entry.message.type.endswith("Loss")


def _blob_name(definition: Definition, blob: Blob) -> str:
    entry, place = blob
    return definition.net.input[place] if entry is None else entry.message.top[place]
