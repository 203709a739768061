"""Puts together the objective that a run's task and settings call for."""

import logging
from collections.abc import Sequence
from typing import Any

from train.config.settings import Recipe
from train.objective import Loss, Objective
from train.objective.own_loss import check_loss
from train.objective.teacher import Distillation
from train.plan.inputs import TrainingSets
from zoo import Model, ZooError
from zoo.card import Card
from zoo.card.class_names import are_just_numbers, listed, positions
from zoo.data.samples import Dataset
from zoo.model import require_usable
from zoo.tasks import TASKS
from zoo.tasks.task import LossOptions

log = logging.getLogger(__name__)


def objective_for(
    card: Card, sets: TrainingSets, recipe: Recipe, loss: Loss | None, distillation: Distillation | None
) -> Objective:
    task = TASKS[card.task]
    options = LossOptions(
        classes=len(card.classes),
        mixed=sets.augment.mixes,
        smoothing=recipe.label_smoothing,
        binary=recipe.binary_loss,
        threshold=recipe.binary_threshold,
    )
    weights = _class_weights(recipe.class_weights, card, sets.train)
    if loss is not None:
        if options.smoothing or options.binary or weights:
            raise ZooError(
                "binary_loss, label_smoothing and class_weights belong to the built-in loss. Leave them out."
            )
        check_loss(loss, task, options)
    return Objective(options, task, tuple(weights), loss, distillation)


def distillation_from(
    teacher: Model | None, student: Card, train: Dataset, recipe: Recipe, trusts_order: bool
) -> Distillation | None:
    """Match a teacher to the student. With ``trusts_order``, classes without names match by position."""
    weight, temperature = recipe.teacher_weight, recipe.teacher_temperature
    if teacher is None:
        if (weight, temperature) != (Recipe.teacher_weight, Recipe.teacher_temperature):
            raise ZooError(
                "teacher_weight and teacher_temperature need teacher=MODEL. Name one, or leave them out."
            )
        return None
    require_usable(teacher)
    _check_teacher(teacher.card, student, train)
    return Distillation(teacher, _columns(teacher.card, student, trusts_order), weight, temperature)


def _class_weights(given: Any, card: Card, train: Dataset) -> list[float]:
    classes = len(card.classes)
    if given is None:
        return []
    if isinstance(given, dict):
        return _weights_by_name(given, card.classes)
    if not isinstance(given, list):
        return TASKS[card.task].balanced_weights(train.class_sizes(classes), len(train))
    if len(given) != classes:
        raise ZooError(f"class_weights has {len(given)} numbers for {classes} classes. Give one for each.")
    return list(map(float, given))


def _weights_by_name(given: dict[object, float], classes: Sequence[str]) -> list[float]:
    weights = [1.0] * len(classes)
    places = positions([str(name) for name in given], classes)
    for (name, weight), place in zip(given.items(), places, strict=True):
        if place is None:
            raise ZooError(f"class_weights names {name!r}, but the classes are {listed(classes, 10)}.")
        weights[place] = float(weight)
    return weights


def _check_teacher(teacher: Card, student: Card, train: Dataset) -> None:
    if not teacher.classes:
        raise ZooError(f"The teacher {teacher.name} does not end in logits. Give it a head, and train that.")
    if teacher.task != student.task:
        raise ZooError(
            f"The task of the teacher {teacher.name} is {teacher.task}, and that of the data is "
            f"{student.task}. Train the teacher on this data first, or if each of its outputs is a yes or "
            "no, give it thresholds: model.thresholds = 0.5."
        )
    if train.preprocessed and _input_of(teacher) != _input_of(student):
        raise ZooError(
            f"Float images are preprocessed for the student, and the teacher {teacher.name} takes another "
            "size or scale. Pass uint8 pixels."
        )


def _input_of(card: Card) -> tuple[object, ...]:
    return card.input_shape, card.preprocess.mean, card.preprocess.std, card.preprocess.channel_order


def _columns(teacher: Card, student: Card, trusts_order: bool) -> tuple[int | None, ...]:
    """Find each of the student's classes among the teacher's outputs."""
    remedy = "Fine-tune the teacher on this data first, or name the classes alike."
    is_unnamed = are_just_numbers(teacher.classes)
    if is_unnamed or are_just_numbers(student.classes):
        if len(student.classes) != len(teacher.classes):
            raise ZooError(
                f"The teacher {teacher.name} has {len(teacher.classes):,} classes, and the student "
                f"{len(student.classes):,}. {remedy}"
            )
        if not are_just_numbers(student.classes) and not trusts_order:
            raise ZooError(
                f"The teacher {teacher.name} has no class names, so nothing says which of its outputs are "
                f"{listed(student.classes)}. Assign teacher.classes, or save it with its names: "
                "python -m zoo convert TEACHER --classes FILE -o FOLDER"
            )
        return tuple(range(len(student.classes)))
    columns = positions(student.classes, teacher.classes)
    unknown = [name for name, column in zip(student.classes, columns, strict=True) if column is None]
    if unknown and len(columns) - len(unknown) < TASKS[student.task].fewest_classes:
        raise ZooError(
            f"The teacher {teacher.name} does not know {listed(unknown)}. Its classes are "
            f"{listed(teacher.classes)}. {remedy}"
        )
    if unknown:
        log.info(f"The teacher {teacher.name} does not know {listed(unknown)}. Only the labels teach those.")
    return tuple(columns)
