"""``train.fit``: the command's trainer, for a script."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from typing import Any

from train.command.datasets import numbered_like
from train.command.models import adopt_classes
from train.config.checks import setting_problems
from train.config.recipes import implied_by, with_recipe
from train.config.settings import Settings, typed
from train.engines.choice import device_problems
from train.launch import start
from train.launch.membership import joined
from train.objective import Loss
from train.reporting.console import logging_to_console
from train.reporting.hooks import Event, Hooks, Metric
from train.run import Data, Run
from zoo import Model, ZooError
from zoo.card import imagenet
from zoo.data import Augment
from zoo.data.augment import UNCHANGED
from zoo.data.loader import open_source, small_shape
from zoo.errors import out_of_memory, raise_together


@out_of_memory("Lower batch_size or workers, or pack the images.")
def fit(
    model: Model,
    train_data: Any,
    val_data: Any = None,
    *,
    recipe: str | None = None,
    augment: Augment | None = None,
    loss: Loss | None = None,
    metrics: Mapping[str, Metric] | None = None,
    callbacks: Sequence[Callable[[Event], object]] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train ``model`` in place, and return the run's ``summary.json`` as a dict.

    Each data set is the path of a ``.rec`` file or an ``(images, labels)`` pair. ``settings`` are the
    keys of ``python -m train``, such as ``epochs``, ``lr``, ``gpus`` and ``run_dir``. They change
    the ``recipe``, such as "finetune", if one is named. ``augment`` replaces a recipe's augmentation.

    ``loss(logits, labels)`` builds a symbol with each sample's loss. Each of ``metrics`` takes the same
    as NumPy arrays. Each of ``callbacks`` gets an ``Event`` after every step and validation.
    """
    if not isinstance(model, Model):
        raise ZooError(f"fit takes a Model, as zoo.get_model returns, not a {type(model).__name__}.")
    if not isinstance(augment, Augment | None):
        raise ZooError(f"augment must be a zoo.data.Augment, not {augment!r}.")
    hooks = Hooks(metrics or {}, callbacks or ())
    settings |= implied_by(settings)
    if recipe is not None:
        settings, of_data = with_recipe(recipe, settings)
        augment = augment or _augmentation_in(of_data)
    checked = _settings_of_fit(settings)
    with logging_to_console(), joined(checked) as (place, own), _restored_after_errors(model):
        raise_together(device_problems(own))
        source = open_source(train_data, model.preprocess.window)
        val = None if val_data is None else numbered_like(open_source(val_data, source.window), source)
        data = Data(source, val, augment or UNCHANGED).fitted_to(model)
        if source.classes and len(source.classes) == len(model.classes):
            adopt_classes(model, tuple(map(imagenet.readable, source.classes)))
        shape = small_shape(data.train)
        if shape and shape[1:] == model.input_shape[1:] and not (augment and augment.random_crop):
            model.preprocess = replace(model.preprocess, crop_fraction=1)  # It trains on whole images.
        config = {"model": {"name": model.name}, "augment": augment and asdict(augment), **asdict(checked)}
        is_trained = bool(model.card.origin.get("weights") or model.card.origin.get("pretrained"))
        return start(
            Run(model, data, own, config, loss, hooks, from_python=True, starts_trained=is_trained), place
        )


@contextmanager
def _restored_after_errors(model: Model) -> Iterator[None]:
    """Leave the model as it was if the run fails. Its classes and head are changed before the run begins."""
    card, arrays = model.card, dict(model.params)
    try:
        yield
    except Exception:
        model.card = card
        model.params.update(arrays)
        raise


def _augmentation_in(of_data: dict[str, Any]) -> Augment | None:
    """Take a recipe's random changes. The size and the crop stay the model's."""
    stated = {field.name: of_data[field.name] for field in fields(Augment) if field.name in of_data}
    return Augment(**stated) if stated else None


def _settings_of_fit(given: dict[str, Any]) -> Settings:
    values = dict(given)
    if isinstance(values.get("dist"), str):
        values["dist"] = {"name": values["dist"]}
    settings = typed(Settings, values)
    if settings.dist.name == "local":
        raise ZooError(
            "fit cannot copy a running script into workers. Use gpus= or cpu_replicas=, or pass "
            'dist="cluster" and start the script with mpirun or srun.'
        )
    raise_together(
        setting_problems(settings) + (device_problems(settings) if settings.dist.name == "none" else [])
    )
    return settings
