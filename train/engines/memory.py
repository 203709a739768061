"""Advice for a run that does not fit."""

import logging
import math

from train.config.settings import Settings
from zoo import Model
from zoo.errors import OutOfMemoryError
from zoo.graph import Graph
from zoo.system.memory import GB, free_memory, free_swap

log = logging.getLogger(__name__)

# The zoo's models peak at 0.7 to 1.6 times their layers' outputs, and at 2.2 with mish.
_PEAK_OVER_OUTPUTS = 1.6
# PReLU trains as several operators: see ``zoo.execution.repairs``.
_OUTPUTS: dict[str | None, int] = {"prelu": 6}


def advice_on_memory(settings: Settings) -> str:
    advice = (
        f"accumulate={2 * settings.accumulate} keeps the batch and halves the part in memory at once; "
        "batch_size=auto finds the largest that fits."
    )
    if settings.gpu_ids and settings.precision == "float32":
        advice += " precision=float16 saves about half."
    if settings.gpu_ids:
        advice += " `python -m zoo doctor` shows who else uses the GPUs."
    return advice


def check_room(model: Model, settings: Settings, samples: int, workers: int) -> None:
    """Refuse a run that cannot fit. Linux would grant the memory, and later kill it without a word."""
    if settings.gpu_ids:
        return
    at_once = math.ceil(min(settings.batch_size, samples) / (workers * settings.accumulate))
    least, likely = (at_once * size for size in _bytes_per_image(model))
    free = free_memory()
    figures = f"at least {least / GB:.1f} GB for {at_once:,} images at once, and {free / GB:.1f} GB is free"
    if least > free + free_swap():
        raise OutOfMemoryError(f"{model.name} needs {figures}. {advice_on_memory(settings)}")
    if likely > free:
        log.warning(
            f"The run may be killed for lack of memory: it needs {figures}. {advice_on_memory(settings)}"
        )


def _bytes_per_image(model: Model) -> tuple[float, float]:
    """Estimate what the backward pass cannot do without, and the most that a step is likely to take."""
    graph = Graph(model.symbol, (1, *model.input_shape))
    trainable = set(graph.trainable())
    kept = {node.input(0) for node in graph.operators if node.kind.is_layer and node.input(1) in trainable}
    outputs = sum(math.prod(node.shape) * _OUTPUTS.get(node.activation, 1) for node in graph.operators)
    return 4 * sum(math.prod(node.shape) for node in kept), 4 * outputs * _PEAK_OVER_OUTPUTS
