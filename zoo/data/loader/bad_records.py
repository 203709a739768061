"""What a loader does about images that cannot be decoded, and its account of them."""

import logging
from collections.abc import Iterable

import numpy as np

from zoo.data.samples import Dataset
from zoo.errors import ZooError, suggest

log = logging.getLogger(__name__)

_OUTCOMES = {"stop": "", "replace": "Another image takes its place.", "omit": "It is left out."}
_REMEDY = "`python -m zoo inspect` lists all bad records. Pack the set again without them"

# A sample's index, and what is wrong with it
Failure = tuple[int, str]


class BadRecords:
    def __init__(self, source: Dataset, policy: str, max_share: float) -> None:
        if policy not in _OUTCOMES:
            raise ZooError(f"bad_records cannot be {policy!r}. {suggest(str(policy), _OUTCOMES)}")
        if not isinstance(max_share, int | float | np.floating) or not 0 <= max_share <= 1:
            raise ZooError(f"max_bad_share must be a number from 0 to 1, not {max_share!r}.")
        self._source, self._policy, self._max_share = source, policy, max_share
        self.reasons: dict[int, str] = {}

    def note(self, failures: Iterable[Failure]) -> None:
        """Name each bad record once, and raise if there are now too many."""
        for index, reason in failures:
            problem = f"Cannot decode {self._source.describe(index)}: {reason}."
            if self._policy == "stop":
                raise ZooError(f"{problem} {_REMEDY}.")
            is_new = index not in self.reasons
            self.reasons[index] = reason
            self._check_share(problem)
            if is_new:
                log.warning(f"{problem} {_OUTCOMES[self._policy]}")

    def give_up(self) -> ZooError:
        return ZooError(f"Hardly an image of {self._source.name} can be decoded. {_REMEDY}.")

    def _check_share(self, problem: str) -> None:
        count, total = len(self.reasons), len(self._source)
        if count == total:
            raise ZooError(f"{problem} No image of the set can be decoded. Copy or pack it again.")
        if count / total > self._max_share:
            raise ZooError(
                f"{problem} That makes {count:,} of {total:,} images, more than "
                f"max_bad_share={self._max_share:g} allows. {_REMEDY}, or raise max_bad_share."
            )
