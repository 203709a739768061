"""Chooses whether DINOv2's head reads only its last block, or earlier ones too.

Earlier blocks keep the texture that tells materials and defects apart, but distract from kinds of objects.
One pass over the images gives the features for both.
"""

import logging
from functools import partial
from typing import Any

from train.plan.probing.views import View, Views
from zoo.builders.dinov2 import features_of_last_block

log = logging.getLogger(__name__)

_BLOCKS = 4
# A probe's time grows with the classes times the features, and the search has little to spare.
_MOST_CLASSES = 30


def widest_pooling(name: str) -> dict[str, Any]:
    """Give the builder's options with which to embed the images. Only DINOv2 has any."""
    return {"pooled_blocks": _BLOCKS} if name == "dinov2_small" else {}


def best_pooling(views: Views, plain: View, classes: int) -> tuple[dict[str, Any], Views]:
    """Give the builder's options under which a probe does best, and the views with those features."""
    of_last = views.with_features(plain, partial(features_of_last_block, pooled_blocks=_BLOCKS))
    if classes > _MOST_CLASSES:
        return {}, of_last
    on_all, on_last = views.trial(plain).loss, of_last.trial(plain).loss
    reason = (
        f"a loss of {on_all:.2f} on the features of {_BLOCKS} blocks, and {on_last:.2f} on the last alone"
    )
    if on_all < on_last:
        log.info(f"probe   pooled_blocks={_BLOCKS}: {reason}")
        return {"pooled_blocks": _BLOCKS}, views
    log.info(f"probe   pooled_blocks=1: {reason}")
    return {}, of_last
