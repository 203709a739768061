"""A run's two sets, and their loaders."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from train.config.settings import Settings
from train.objective.teacher import TaughtLoader, Teacher
from zoo import Model, ZooError
from zoo.card import ImageShape
from zoo.cluster.team import Team
from zoo.data import Augment, Loader
from zoo.data.samples import Dataset
from zoo.system.parallel import default_workers


@dataclass(frozen=True)
class Data:
    train: Dataset
    val: Dataset | None
    augment: Augment

    def fitted_to(self, model: Model) -> "Data":
        """Have the model and both sets agree on the kind of labels, and on a window.

        That is the window of the training set, or else the model's.
        """
        window = self.train.window or model.preprocess.window
        model.preprocess = replace(model.preprocess, window=window)
        is_multi_label = any(source.is_multi_label for source in (self.train, self.val) if source)

        def fitted(source: Dataset) -> Dataset:
            source = source.with_window(window)
            return source.as_multi_label(len(model.classes)) if is_multi_label else source

        return Data(fitted(self.train), self.val and fitted(self.val), self.augment)

    def check(self, model: Model, settings: Settings) -> None:
        for source in filter(None, (self.train, self.val)):
            source.check_labels(len(model.classes))
            if source.preprocessed != self.train.preprocessed:
                raise ZooError(
                    "One data set holds pixels and the other preprocessed floats. Pass both alike."
                )
        if settings.patience and not self.val:
            raise ZooError("patience needs validation data to judge by. Give some, or leave patience out.")

    def validation_address(self) -> dict[str, Any] | None:
        """Give what ``zoo evaluate RUN`` needs to find the validation set, if that lies in files."""
        if not self.val or not self.val.address:
            return None
        return {"address": self.val.address, "samples": len(self.val)}


def training_loader(
    model: Model,
    data: Data,
    settings: Settings,
    team: Team,
    teacher: Teacher | None = None,
    shape: ImageShape | None = None,
) -> Loader:
    new_loader = partial(TaughtLoader, teacher=teacher) if teacher else Loader
    return new_loader(
        data.train,
        shape=shape or model.input_shape,
        shuffle=True,
        augment=data.augment,
        last_batch=settings.last_batch,
        balanced=settings.balanced,
        repeats=settings.repeats,
        bad_records="replace",
        max_bad_share=settings.max_bad_share,
        num_classes=len(model.classes),
        seed=settings.seed,
        **_of_both_sets(model, settings, team),
    )


def validation_loader(model: Model, data: Data, settings: Settings, team: Team) -> Loader | None:
    if not data.val:
        return None
    options = _of_both_sets(model, settings, team)
    return Loader(data.val, shape=model.input_shape, bad_records="omit", max_bad_share=1, **options)


def _of_both_sets(model: Model, settings: Settings, team: Team) -> dict[str, Any]:
    return {
        "batch_size": settings.batch_size,
        "preprocess": model.preprocess,
        "workers": settings.workers or default_workers(team.sharing_cores, len(settings.gpu_ids)),
        "part": (team.rank, team.size),
    }
