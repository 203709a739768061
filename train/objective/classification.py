"""One class for each image, by cross-entropy or by a loss of the user's."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.config.settings import Recipe
from train.objective import Loss, Objective
from train.objective.findings import ClassFindings
from zoo import Model, ZooError
from zoo.card.class_names import listed, positions
from zoo.data.sources import Source
from zoo.graph import Arrays, Graph
from zoo.runtime import Symbol, explained, mx
from zoo.scoring.evaluation import hits

# The slash keeps it apart from a model's own names.
_CLASS_WEIGHTS = "batch/class_weights"


@dataclass
class Classification(Objective):
    classes: int
    # Whether training's labels are shares of each class, as after mixup
    mixed: bool = False
    smoothing: float = 0
    class_weights: tuple[float, ...] = ()
    own_loss: Loss | None = None
    # Whether each class is a question of yes or no, and the share above which the answer is yes
    is_binary: bool = False
    threshold: float | None = None

    def __post_init__(self) -> None:
        self.best_by, self.titles = "top1", {"top1": "accuracy", "top5": "top-5"}
        self.label_shape = (self.classes,) if self.mixed else ()

    def loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        if self.own_loss:
            return self.own_loss(logits, labels)
        if not (self.mixed or self.smoothing or self.class_weights or self.is_binary):
            return self.validation_loss(logits, labels)
        targets = labels if self.mixed else mx.sym.one_hot(labels, self.classes)
        if self.smoothing:
            targets = targets * (1 - self.smoothing) + self.smoothing / self.classes
        if not self.is_binary:
            return -mx.sym.sum(mx.sym.log_softmax(logits) * mx.sym.BlockGrad(self._weighted(targets)), axis=1)
        if self.threshold is not None:
            targets = targets > self.threshold
        terms = mx.sym.Activation(logits, act_type="softrelu") - logits * mx.sym.BlockGrad(targets)
        return mx.sym.mean(self._weighted(terms), axis=1)

    def _weighted(self, by_class: Symbol) -> Symbol:
        if not self.class_weights:
            return by_class
        return mx.sym.broadcast_mul(by_class, mx.sym.var(_CLASS_WEIGHTS, shape=(1, self.classes), lr_mult=0))

    def validation_loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        """Build plain cross-entropy, which compares across recipes."""
        return mx.sym.negative(mx.sym.pick(mx.sym.log_softmax(logits), labels, keepdims=True))

    def constants(self) -> Arrays:
        return {_CLASS_WEIGHTS: np.array([self.class_weights])} if self.class_weights else {}

    def score(self, logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
        """Count the hits. A mixed image counts for its larger share, and logits that overflowed miss."""
        if labels.ndim == 2:
            labels = labels.argmax(axis=1)
        top1, top5 = hits(logits, labels)
        if not np.isfinite(logits).all():
            top1, top5 = (top1, top5) & np.isfinite(logits).all(axis=1)
        return {"top1": int(np.count_nonzero(top1)), "top5": int(np.count_nonzero(top5))}

    def new_findings(self) -> ClassFindings:
        return ClassFindings()

    def identity(self) -> str:
        if not self.own_loss:
            return "cross-entropy"
        # Without the names, which Gluon numbers anew for each block
        operators = Graph(_traced(self.own_loss)).operators
        structure = [(node.op, sorted(node.attrs.items())) for node in operators]
        return f"graph {hashlib.sha256(repr(structure).encode()).hexdigest()[:12]}"


def classification_for(
    model: Model, data: Source, recipe: Recipe, mixed: bool, loss: Loss | None
) -> Objective:
    weights = () if recipe.class_weights is None else _class_weights(recipe.class_weights, model, data)
    objective = Classification(
        len(model.classes),
        mixed,
        recipe.label_smoothing,
        weights,
        loss,
        recipe.binary_loss,
        recipe.binary_threshold,
    )
    if loss is not None:
        if objective.smoothing or weights or objective.is_binary:
            raise ZooError(
                "binary_loss, label_smoothing and class_weights belong to the built-in loss. Leave them out."
            )
        _check_loss(_traced(loss), objective)
    return objective


def _class_weights(given: object, model: Model, data: Source) -> tuple[float, ...]:
    count = len(model.classes)
    if isinstance(given, list):
        if len(given) != count:
            raise ZooError(f"class_weights has {len(given)} numbers for {count} classes. Give one for each.")
        return tuple(map(float, given))
    if isinstance(given, dict):
        weights = [1.0] * count
        places = positions([str(name) for name in given], model.classes)
        for (name, weight), place in zip(given.items(), places, strict=True):
            if place is None:
                raise ZooError(
                    f"class_weights names {name!r}, but the classes are {listed(model.classes, 10)}."
                )
            weights[place] = float(weight)
        return tuple(weights)
    sizes = np.bincount(data.labels, minlength=count)
    mean_size = len(data) / np.count_nonzero(sizes)
    return tuple(float(mean_size / size) if size else 0.0 for size in sizes)


def _traced(loss: Loss) -> Symbol:
    usage = "loss must take the symbols (logits, labels) and return a symbol, as Gluon's losses do"
    try:
        result = loss(mx.sym.var("logits"), mx.sym.var("labels"))
    except Exception as error:
        raise ZooError(f"{usage}, but it raised {error!r}. Write it with mx.sym.") from error
    if not isinstance(result, mx.sym.Symbol):
        raise ZooError(f"{usage}, not a {type(result).__name__}.")
    return result


def _check_loss(loss: Symbol, objective: Classification) -> None:
    if sorted(loss.list_inputs()) != ["labels", "logits"]:
        raise ZooError(
            f"loss must read logits and labels, and nothing else, not {listed(loss.list_inputs())}."
        )
    samples = objective.classes + 1
    labels = "shares of each class, because of mixup or CutMix" if objective.mixed else "class numbers"
    with explained("loss does not fit the logits and labels", f"The labels are {labels}."):
        _, shapes, _ = loss.infer_shape(
            logits=(samples, objective.classes), labels=(samples, *objective.label_shape)
        )
    if shapes not in ([(samples,)], [(samples, 1)]):
        raise ZooError("loss must give one value for each sample. Leave out the sum or mean over the batch.")
