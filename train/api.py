"""``train.fit``: the command's trainer, for a script."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from train.command.models import adopt_classes, open_teacher
from train.command.opening import as_labelled, open_sets
from train.config.checks import setting_problems
from train.config.recipes import implied_by, with_recipe
from train.config.settings import Settings, typed
from train.engines.choice import device_problems
from train.launch import start
from train.launch.membership import joined
from train.objective import Loss
from train.reporting.console import logging_to_console
from train.reporting.hooks import Event, Hooks, Metric
from train.run import Run
from train.run.data import Data
from train.run.folder import was_multi_label
from zoo import Model, ZooError
from zoo.card import imagenet
from zoo.data import Augment
from zoo.data.augment import SETTINGS, UNCHANGED
from zoo.data.datasets import small_shape
from zoo.data.records.cache import Packing, short_side_for
from zoo.data.samples import Dataset
from zoo.errors import out_of_memory, raise_together


@out_of_memory("Lower batch_size or workers, or pack the images.")
def fit(
    model: Model,
    train_data: Any,
    val_data: Any = None,
    *,
    recipe: str | None = None,
    augment: Augment | None = None,
    multi_label: bool | None = None,
    teacher: Any = None,
    loss: Loss | None = None,
    metrics: Mapping[str, Metric] | None = None,
    callbacks: Sequence[Callable[[Event], object]] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train ``model`` in place, and return the run's ``summary.json`` as a dict.

    Each data set is a ``.rec`` file, whatever ``zoo.data.pack`` takes, a data frame, a data set that gives
    (image, label), or an ``(images, labels)`` pair. ``settings`` are the keys of ``python -m train``, such
    as ``epochs``, ``lr``, ``gpus`` and ``run_dir``. They change the ``recipe``, such as "finetune", if one
    is named. ``augment`` replaces a recipe's augmentation. ``multi_label`` says that an image has any number
    of classes, where the data does not. ``teacher`` is a trained model, or its name or path, to distil from.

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
        opened_teacher = open_teacher(teacher)
        source, val = _sets_for(model, train_data, val_data, multi_label, own)
        data = Data(source, val, augment or UNCHANGED).fitted_to(model)
        if source.classes and len(source.classes) == len(model.classes):
            adopt_classes(model, tuple(map(imagenet.readable, source.classes)))
        shape = small_shape(data.train)
        if shape and shape[1:] == model.input_shape[1:] and not (augment and augment.random_crop):
            model.preprocess = replace(model.preprocess, crop_fraction=1)  # It trains on whole images.
        config = {
            "model": {"name": model.name},
            "teacher": opened_teacher and opened_teacher.name,
            "augment": augment and _recorded(augment),
            **asdict(checked),
        }
        is_trained = bool(model.card.trained)
        run = Run(
            model,
            data,
            own,
            config,
            loss,
            hooks,
            from_python=True,
            starts_trained=is_trained,
            teacher=opened_teacher,
        )
        return start(run, place)


def _sets_for(
    model: Model, train_data: Any, val_data: Any, multi_label: bool | None, settings: Settings
) -> tuple[Dataset, Dataset | None]:
    if multi_label is None:
        multi_label = True if model.thresholds else was_multi_label(settings)
    packing = Packing(
        short_side_for(max(model.input_shape[1:])), 0, model.preprocess.window, bool(multi_label)
    )
    train, val = open_sets(train_data, val_data, packing, settings.workers)
    return as_labelled(train, val, multi_label, len(model.classes))


def _recorded(augment: Augment) -> dict[str, Any]:
    record = {key: getattr(augment, key) for key in SETTINGS}
    if augment.function:
        record["function"] = getattr(augment.function, "__name__", type(augment.function).__name__)
    return record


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
    stated = {key: of_data[key] for key in SETTINGS if key in of_data}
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
