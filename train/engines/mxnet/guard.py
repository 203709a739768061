"""Judges a step's gradients on the device, so that the host need not wait for them."""

from collections.abc import Sequence
from typing import NamedTuple

from train.config.settings import Recipe
from train.engines.mxnet.optimizers import Parameters
from train.engines.mxnet.squares import Squares
from zoo.runtime import Context, NDArray, mx


class Verdict(NamedTuple):
    # Each gradient's sum of squares, as the backward pass left it
    squares: NDArray
    # 1 if all are finite, and else 0
    passed: NDArray
    # What to multiply the gradients by
    clip: NDArray | None
    # LARS's factor on each array's rate
    trust: NDArray | None

    def on(self, context: Context) -> "Verdict":
        """Copy to another device what the update there needs."""
        passed, clip, trust = (None if one is None else one.as_in_context(context) for one in self[1:])
        return Verdict(self.squares, passed, clip, trust)


class Guard:
    def __init__(self, recipe: Recipe, parameters: Parameters) -> None:
        self._recipe = recipe
        context, rules = parameters.context, parameters.rules.values()
        self._gradient_squares = Squares(list(parameters.gradients.named.values()), context)
        self._weight_squares = Squares(list(parameters.weights.named.values()), context)
        self._decays = mx.nd.array([rule.decay for rule in rules], context)
        self._is_matrix = mx.nd.array([rule.is_matrix for rule in rules], context)

    def judge(self, rescale: float) -> Verdict:
        """Queue the judging of gradients that have yet to be multiplied by ``rescale``."""
        squares = self._gradient_squares.queue()
        clip = trust = None
        clipped_squares = squares
        if self._recipe.clip_norm:
            norm = squares.sum().sqrt() * rescale
            clip = mx.nd.minimum(self._recipe.clip_norm / norm, 1)
            clipped_squares = squares * clip.square()
        if self._recipe.optimizer == "lars":
            trust = self._trust(clipped_squares, rescale)
        return Verdict(squares, mx.nd.all_finite(squares), clip, trust)

    def _trust(self, gradient_squares: NDArray, rescale: float) -> NDArray:
        """Make each layer's step proportional to its weights. Biases and norms get plain SGD."""
        weight_squares = self._weight_squares.queue() * self._is_matrix  # The operator gives 1 for a 0.
        options = {"eta": self._recipe.lars_trust, "eps": 0, "rescale_grad": rescale}
        ones = mx.nd.ones_like(weight_squares)
        return mx.nd.multi_lars(ones, weight_squares, gradient_squares, self._decays, **options)


class Rollback:
    """Takes back what a step did to some flat buffers, if the device finds that it overflowed."""

    def __init__(self, buffers: Sequence[NDArray]) -> None:
        # With one number as its condition, ``where`` chooses whole rows.
        rows = [buffer.reshape(1, -1) for buffer in buffers]
        self._pairs = [(row, row.copy()) for row in rows]

    def remember(self) -> None:
        for current, before in self._pairs:
            current.copyto(before)
            # A compiled pass declares only that it reads the statistics. This write makes it wait.
            mx.nd.identity(current, out=current)

    def undo_unless(self, passed: NDArray) -> None:
        for current, before in self._pairs:
            mx.nd.where(passed, current, before, out=current)
