"""Chooses the mistakes that a report shows: the most confident, and some of each class and listed pair."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from zoo.scoring.report.gallery import Figure, Line
from zoo.tasks.metrics import Metrics, Mistake

# The most confident mistakes are this share of the set, which is more than most sets have wrong labels.
_SHARE_SHOWN, _FEWEST_SHOWN, _MOST_SHOWN = 0.04, 48, 2000
# The filters share this many further pictures, but each gets at least one.
_FOR_ALL_FILTERS, _MOST_FOR_A_FILTER = 600, 12
_NAMES_SHOWN = 20


def missed_filter(label: int) -> str:
    return f"missed-{label}"


def added_filter(label: int) -> str:
    return f"added-{label}"


def pair_filter(truth: int, guess: int) -> str:
    return f"pair-{truth}-{guess}"


def figures_of_mistakes(
    metrics: Metrics, labels: set[int], pairs: Sequence[tuple[int, int]], name_of: Callable[[int], str]
) -> list[Figure]:
    """``labels`` and ``pairs`` are what the page links to. ``name_of`` gives a sample's file."""
    taken_for = defaultdict(set)
    for truth, guess in pairs:
        taken_for[truth].add(guess)
    of_missed, of_added = ({label: name(label) for label in labels} for name in (missed_filter, added_filter))
    # The filters that need more pictures
    lacking = {*of_missed.values(), *of_added.values(), *(pair_filter(*pair) for pair in pairs)}
    each = min(_MOST_FOR_A_FILTER, math.ceil(_FOR_ALL_FILTERS / len(lacking)))
    most_confident = min(_MOST_SHOWN, max(_FEWEST_SHOWN, math.ceil(_SHARE_SHOWN * len(metrics))))
    figures, shown = [], Counter[str]()
    for rank, mistake in enumerate(metrics.mistakes()):
        missed, added = mistake.missed, set(mistake.added)
        filters = [of_missed[label] for label in missed if label in labels]
        filters += [pair_filter(truth, guess) for truth in missed for guess in taken_for[truth] & added]
        filters += [of_added[label] for label in mistake.added if label in labels]
        if rank < most_confident or not lacking.isdisjoint(filters):
            shown.update(filters)
            lacking -= {one for one in filters if shown[one] >= each}
            figures.append(_figure(metrics, mistake, filters, name_of))
    return figures


def _figure(metrics: Metrics, mistake: Mistake, filters: list[str], name_of: Callable[[int], str]) -> Figure:
    sample, _, guesses = metrics.result(mistake.row)
    added = set(mistake.added)
    wrong = [one for one in guesses if one.index in added]
    of_missed, of_added = metrics.titles_of_mistakes
    lines = [
        Line("Found", [(one.label, one.probability) for one in guesses if one.index not in added]),
        Line(of_missed, [(metrics.card.classes[label], None) for label in mistake.missed]),
        Line(of_added, [(one.label, one.probability) for one in wrong], is_wrong=True),
    ]
    caption = [line._replace(names=_shortened(line.names)) for line in lines if line.names]
    explained = wrong[0].index if wrong else mistake.missed[0]
    return Figure(sample, name_of(sample), caption, filters, explained)


def _shortened(names: Sequence[tuple[str, float | None]]) -> Sequence[tuple[str, float | None]]:
    if len(names) <= _NAMES_SHOWN:
        return names
    return [*names[:_NAMES_SHOWN], (f"and {len(names) - _NAMES_SHOWN:,} more", None)]
