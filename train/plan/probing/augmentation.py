"""Chooses the resize, the crop and the flips under which a linear probe still tells the classes apart."""

import logging
import statistics
from dataclasses import replace
from typing import Any

import numpy as np

from train.plan import Plan
from train.plan.inputs import resized_by
from train.plan.probing.views import View, Views
from zoo.card.class_names import listed
from zoo.data import Augment
from zoo.data.samples import Dataset
from zoo.scoring.probe import Matrix, Probe

log = logging.getLogger(__name__)

# The smallest shares of an image's area that a random crop may keep, from the boldest
_MIN_AREAS = (0.4, 0.7)
# A probe must save this share of the loss of guessing, before it can show that a change keeps the label.
LEAST_KNOWLEDGE = 0.15
# The share of that saving which must remain on the changed images
_KEPT_BY_FLIP, _KEPT_BY_CROP = 0.85, 0.8
# A class suffers if its loss rises by this much, and by this many standard errors.
_HARM, _STANDARD_ERRORS = 0.25, 2.5
_FEWEST_IMAGES = 8
_ROUNDING_ERROR = 1e-4


def choose_augmentation(plan: Plan, views: Views) -> dict[str, Any]:
    """Give a value for each key of ``data`` that the user has left open, and log the reasons."""
    chooser, left_open = _Chooser(plan, views), plan.left_open
    choices: dict[str, Any] = {}
    if "resize" in left_open:
        choices |= chooser.choose_resize()
    if "mirror" in left_open:
        choices["mirror"] = chooser.allows_flip("mirror", horizontal_flip=True)
    if "vertical_flip" in left_open:
        is_mirrored = choices.get("mirror", plan.sets.augment.mirror)
        choices["vertical_flip"] = is_mirrored and chooser.allows_flip("vertical_flip", vertical_flip=True)
    if "crop_aspect" in left_open and chooser.plain.preprocess.resize == "stretch":
        choices["crop_aspect"] = round(statistics.median(_aspects(plan.sets.train)), 3)
    if "min_area" in left_open:
        aspect = choices.get("crop_aspect", plan.sets.augment.crop_aspect)
        area = next((area for area in _MIN_AREAS if chooser.allows_crop(area, aspect)), None)
        choices["min_area"] = area or _MIN_AREAS[-1]
        if "random_crop" in left_open:
            choices["random_crop"] = bool(area)
    elif "random_crop" in left_open:  # The user has said how to crop.
        choices["random_crop"] = True
    return choices


class _Chooser:
    """Compares changed views with the plain one, by each image's loss in cross-validation."""

    def __init__(self, plan: Plan, views: Views) -> None:
        self._plan, self._views = plan, views
        self.plain = View(plan.model.preprocess)

    def choose_resize(self) -> dict[str, Any]:
        """Show the model the whole image, unless the central crop is better."""
        cropped = self.plain
        _, height, width = self._plan.model.input_shape
        if np.allclose(_aspects(self._plan.sets.train), width / height, rtol=0.05):
            self.plain = View(replace(cropped.preprocess, crop_fraction=1))
            if self.plain != cropped:
                _say("crop_fraction=1", "the images have the input's shape, so the model sees all of each")
            return {"crop_fraction": 1.0}
        whole = View(replace(resized_by(cropped.preprocess, "stretch"), crop_fraction=1))
        on_whole, on_cropped = self._views.trial(whole), self._views.trial(cropped)
        reason = f"a loss of {on_whole.loss:.2f} on whole images, and {on_cropped.loss:.2f} on central crops"
        gains = (on_whole.losses - on_cropped.losses) * on_whole.probe.importance
        if on_cropped.knowledge >= LEAST_KNOWLEDGE and _is_clearly_above(gains, 0, standard_errors=0.5):
            _say("resize=cover", reason)
            return {"resize": "cover"}
        _say("resize=stretch", reason)
        self.plain = whole
        return {"resize": "stretch", "crop_fraction": 1.0}

    def allows_flip(self, key: str, **flip: Any) -> bool:
        """Say whether a probe that has seen no flipped image gives those their labels all the same."""
        if self._knows_too_little(key):
            return False
        trial = self._views.trial(self.plain)
        plain, flipped = self._features(self.plain), self._features(self.plain._replace(**flip))
        logits = trial.probe.held_out([plain], flipped)
        return self._judge(key, logits, _KEPT_BY_FLIP, _mirror_images(trial.probe, plain, flipped))

    def allows_crop(self, min_area: float, aspect: float) -> bool:
        """Say whether random crops still show their labels. Things look larger, so the probe learns that."""
        setting = f"min_area={min_area}"
        if self._knows_too_little(setting):
            return False
        trial, crop = (
            self._views.trial(self.plain),
            Augment(min_area=min_area, crop_aspect=aspect, mirror=False),
        )
        probe, cropped = trial.probe, self._features(self.plain._replace(crop=crop))
        logits = probe.held_out([self._features(self.plain), cropped], cropped)
        # Calibrating anew would spread the harm to one class over all.
        as_calibrated = logits * probe.calibration_factor(trial.logits)
        rises = probe.task.log_loss(as_calibrated, probe.targets) - trial.losses
        harmed = [
            column for column, has_class in enumerate(probe.targets.T > 0) if _is_harm(rises[has_class])
        ]
        return self._judge(setting, logits, _KEPT_BY_CROP, harmed)

    def _features(self, view: View) -> Matrix:
        return self._views.of(view).values

    def _knows_too_little(self, setting: str) -> bool:
        if self._views.trial(self.plain).knowledge >= LEAST_KNOWLEDGE:
            return False
        _say(f"no {setting}", "the probe knows too little to show that this keeps the labels")
        return True

    def _judge(self, setting: str, logits: Matrix, least_kept: float, harmed: list[int]) -> bool:
        """Decide by the logits of the changed images, and the probe's columns of the classes that suffer."""
        trial = self._views.trial(self.plain)
        kept = trial.probe.knowledge(trial.probe.losses(logits)) / trial.knowledge
        reason = f"the probe keeps {np.clip(kept, 0, 1):.0%} of its skill"
        if harmed:
            names = [self._plan.model.classes[label] for label in trial.labels[harmed]]
            reason = f"it would confuse {listed(names)}"
        is_allowed = bool(kept >= least_kept and not harmed)
        _say(setting if is_allowed else f"no {setting}", reason)
        return is_allowed


def _mirror_images(probe: Probe, plain: Matrix, flipped: Matrix) -> list[int]:
    """Find the pairs of classes that differ by what a flip changes, and give their columns.

    A pretrained model has learnt to nearly ignore flips, so a plain probe may not tell left from right at
    all. Here the part of the features that a flip negates is enlarged to the size of the rest.
    """
    unchanged, negated = plain + flipped, plain - flipped
    negated *= unchanged.std(axis=0).mean() / max(negated.std(axis=0).mean(), _ROUNDING_ERROR)
    both = np.hstack([unchanged, negated])
    blind_logits = probe.held_out([unchanged], unchanged)
    rises = probe.losses(blind_logits) - probe.losses(probe.held_out([both], both))
    has_class, found = probe.targets.T > 0, set()
    for column, of_class in enumerate(has_class):
        likeness = blind_logits[of_class].mean(axis=0)
        likeness[column] = -np.inf
        rival = int(likeness.argmax())
        if _is_harm(rises[of_class | has_class[rival]]) and rises[of_class].mean() > _HARM:
            found.add(column)
    return sorted(found)


def _is_harm(rises: Matrix) -> bool:
    return len(rises) >= _FEWEST_IMAGES and _is_clearly_above(rises, _HARM, _STANDARD_ERRORS)


def _is_clearly_above(differences: Matrix, least: float, standard_errors: float) -> bool:
    standard_error = differences.std() / np.sqrt(len(differences))
    return bool(differences.mean() > max(least, standard_errors * standard_error))


def _aspects(train: Dataset) -> list[float]:
    return [picture.size[0] / picture.size[1] for picture in train.some_pictures(32)] or [1.0]


def _say(choice: str, reason: str) -> None:
    log.info(f"probe   {choice}: {reason}")
