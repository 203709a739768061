"""Finds images that are unlike all the others."""

from collections.abc import Iterator

import numpy as np

from zoo.card.novelty import Floats
from zoo.data.samples.turns import Indices
from zoo.diagnostics.audit.findings import OUTLIER, Finding
from zoo.scoring.novelty import fit_gaussian, held_out_distances

# Outliers would hide each other, so the Gaussian is fitted to this share of the images, the most typical.
_TYPICAL_SHARE, _ROUNDS = 0.9, 2
# Tukey's fence, on the logarithms of the distances, and its least ratio to their median
_QUARTILE_RANGES, _LEAST_RATIO = 1, 2.2
_MOST_TO_FIT = 2000


class OutlierJudge:
    def __init__(self, embeddings: Floats) -> None:
        embeddings = embeddings[:_MOST_TO_FIT]
        self._held_out = held_out_distances(embeddings)
        for _ in range(_ROUNDS):
            is_typical = self._held_out <= np.quantile(self._held_out, _TYPICAL_SHARE)
            self._held_out = held_out_distances(embeddings, is_typical)
        self._gaussian = fit_gaussian(embeddings[is_typical])
        low, median, high = np.maximum(np.quantile(self._held_out, [0.25, 0.5, 0.75]), 1)
        self._limit = max(high * (high / low) ** _QUARTILE_RANGES, median * _LEAST_RATIO)

    def of_sample(self, samples: Indices, embeddings: Floats) -> Iterator[Finding]:
        """Judge the images that it was made from."""
        others = self._gaussian.distances(embeddings[_MOST_TO_FIT:])
        return self._findings(samples, np.concatenate([self._held_out, others]))

    def of_others(self, samples: Indices, embeddings: Floats) -> Iterator[Finding]:
        return self._findings(samples, self._gaussian.distances(embeddings))

    def _findings(self, samples: Indices, distances: Floats) -> Iterator[Finding]:
        for row in np.flatnonzero(distances > self._limit).tolist():
            yield Finding(int(samples[row]), OUTLIER, float(1 - self._limit / distances[row]))
