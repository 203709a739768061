"""Checks a loss that a script has written, and names it."""

import hashlib
from collections.abc import Callable

from zoo import ZooError
from zoo.card.class_names import listed
from zoo.graph import Graph
from zoo.runtime import Symbol, explained, mx
from zoo.tasks.task import LossOptions, Task

# From the logits and the labels to each sample's loss
Loss = Callable[[Symbol, Symbol], Symbol]


def digest_of(loss: Loss) -> str:
    # Without the names, which Gluon numbers anew for each block
    operators = Graph(_traced(loss)).operators
    structure = [(node.op, sorted(node.attrs.items())) for node in operators]
    return hashlib.sha256(repr(structure).encode()).hexdigest()[:12]


def check_loss(loss: Loss, task: Task, options: LossOptions) -> None:
    symbol = _traced(loss)
    if sorted(symbol.list_inputs()) != ["labels", "logits"]:
        raise ZooError(
            f"loss must read logits and labels, and nothing else, not {listed(symbol.list_inputs())}."
        )
    samples = options.classes + 1
    with explained(
        "loss does not fit the logits and labels", f"The labels are {task.describe_labels(options)}."
    ):
        _, shapes, _ = symbol.infer_shape(
            logits=(samples, options.classes), labels=(samples, *task.label_shape(options))
        )
    if shapes not in ([(samples,)], [(samples, 1)]):
        raise ZooError("loss must give one value for each sample. Leave out the sum or mean over the batch.")


def _traced(loss: Loss) -> Symbol:
    usage = "loss must take the symbols (logits, labels) and return a symbol, as Gluon's losses do"
    try:
        result = loss(mx.sym.var("logits"), mx.sym.var("labels"))
    except Exception as error:
        raise ZooError(f"{usage}, but it raised {error!r}. Write it with mx.sym.") from error
    if not isinstance(result, mx.sym.Symbol):
        raise ZooError(f"{usage}, not a {type(result).__name__}.")
    return result
