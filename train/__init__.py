"""The trainer: ``python -m train``, or ``train.fit`` and ``train.auto`` from a script."""

from train.api import auto, fit
from train.reporting.hooks import Event

__all__ = ["Event", "auto", "fit"]
