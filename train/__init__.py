"""The trainer: ``python -m train``, or ``train.fit`` from a script."""

from train.api import fit
from train.reporting.hooks import Event

__all__ = ["Event", "fit"]
