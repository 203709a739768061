"""Chooses the objective that a run's data and settings call for."""

from collections.abc import Sequence

from train.config.settings import Recipe
from train.objective import Loss, Objective
from train.objective.class_weights import class_weights
from train.objective.classification import Classification
from train.objective.distillation import Distillation
from train.objective.multi_label import MultiLabel
from train.objective.own_loss import check_loss
from train.objective.teacher import Teacher
from zoo import ZooError
from zoo.data.samples import Dataset


def objective_for(
    classes: Sequence[str],
    data: Dataset,
    recipe: Recipe,
    mixed: bool,
    loss: Loss | None,
    teacher: Teacher | None,
) -> Objective:
    weights, smoothing = class_weights(recipe.class_weights, classes, data), recipe.label_smoothing
    if loss is not None and (smoothing or weights or recipe.binary_loss):
        raise ZooError(
            "binary_loss, label_smoothing and class_weights belong to the built-in loss. Leave them out."
        )
    task: Objective
    if data.is_multi_label:
        task = MultiLabel(len(classes), smoothing, weights, loss, recipe.binary_threshold)
        labels_are = "a 0 or 1 for each class"
    else:
        task = Classification(
            len(classes), mixed, smoothing, weights, loss, recipe.binary_loss, recipe.binary_threshold
        )
        labels_are = "shares of each class, because of mixup or CutMix" if mixed else "class numbers"
    if loss is not None:
        check_loss(loss, task, labels_are)
    if teacher:
        return Distillation(task, teacher, recipe.teacher_weight, recipe.teacher_temperature)
    if (recipe.teacher_weight, recipe.teacher_temperature) != (
        Recipe.teacher_weight,
        Recipe.teacher_temperature,
    ):
        raise ZooError(
            "teacher_weight and teacher_temperature need teacher=MODEL. Name one, or leave them out."
        )
    return task
