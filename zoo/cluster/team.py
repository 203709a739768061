"""The workers of one job. They run the same code in step, and exchange values at the same places."""

import io
import json
import os
import socket
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError
from zoo.graph import Arrays
from zoo.system.text import counted

# Room for a step's figures, so that most exchanges take one round trip
_SLOT = np.dtype([("failed", "?"), ("length", "<i8"), ("start", "u1", 247)])


class TeammateError(ZooError):
    """Another process has failed, so there is nobody to tell."""


class Team:
    """A process that works alone."""

    rank, size = 0, 1
    # How many processes divide the compute threads of this one between them
    sharing_threads = 1
    # How many processes of the job run on the same processors
    sharing_cores = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Give every worker's value, by rank. They travel as JSON."""
        return [value]

    def gather_arrays(self, arrays: Arrays) -> list[Arrays]:
        return [arrays]

    def from_chief(self, value: Any) -> Any:
        return self.gather(value if self.is_chief else None)[0]

    def arrays_from_chief(self, arrays: Arrays) -> Arrays:
        return self.gather_arrays(arrays if self.is_chief else {})[0]

    def note_progress(self) -> None:
        """Note that a step has finished, so that the time allowed for the next one starts."""

    def leave(self) -> None:
        """Leave the cluster now, in a process that is about to end abruptly. Any other leaves as it exits."""


ALONE = Team()


class LinkedTeam(Team):
    """Workers joined by ``merge``, which sums an array of bytes over them. Each fills only its own part."""

    def __init__(self, rank: int, size: int, merge: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]) -> None:
        self.rank, self.size, self._merge = rank, size, merge
        self.hosts: list[str] = []
        # This worker's place among those on its machine
        self.local_rank = 0

    def describe(self) -> str:
        return f"{counted(self.size, 'worker')} on {counted(len(set(self.hosts)), 'machine')}"

    def meet(self, index: int | None) -> None:
        """Rank the workers as their launcher did, or else by host. MXNet's own ranks vary."""
        cores = hash(tuple(sorted(os.sched_getaffinity(0))))
        found = self.gather([index, socket.gethostname(), self.rank, cores])
        indexes = [one[0] for one in found]
        if None in indexes:
            found = [[0, *one[1:]] for one in found]
        elif sorted(indexes) != list(range(self.size)):
            raise ZooError(f"The workers have the indexes {sorted(indexes)}. Give each another, from 0.")
        own = found[self.rank]
        found.sort()
        neighbours = [one for one in found if one[1] == own[1]]
        self.rank, self.hosts = found.index(own), [one[1] for one in found]
        self.local_rank = neighbours.index(own)
        self.sharing_cores = sum(one[3] == cores for one in neighbours)

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(one) for one in self._exchange(json.dumps(value).encode())]

    def gather_arrays(self, arrays: Arrays) -> list[Arrays]:
        file = io.BytesIO()
        np.savez(file, *arrays.values())
        pairs = zip(self.gather(list(arrays)), self._exchange(file.getvalue()), strict=True)
        return [
            dict(zip(names, np.load(io.BytesIO(content), allow_pickle=False).values(), strict=True))
            for names, content in pairs
        ]

    def report_failure(self, message: str) -> None:
        """Tell the other workers of an error.

        Every exchange starts alike, so this answers whichever one they are in.
        """
        self._exchange(message.encode(errors="backslashreplace"), failed=True)

    def _exchange(self, content: bytes, failed: bool = False) -> list[bytes]:
        room, own = _SLOT["start"].shape[0], np.frombuffer(content, np.uint8)
        slots = np.zeros(self.size, _SLOT)
        slots["failed"][self.rank], slots["length"][self.rank] = failed, len(own)
        slots["start"][self.rank, : len(own)] = own[:room]
        slots = self._merge(slots.view(np.uint8)).view(_SLOT)
        lengths = slots["length"].tolist()
        if max(lengths) <= room:
            parts = [start[:length].tobytes() for start, length in zip(slots["start"], lengths, strict=True)]
        else:
            parts = self._exchange_long(own, lengths)
        if not failed and slots["failed"].any():
            culprit = int(slots["failed"].argmax())
            raise TeammateError(f"Worker {culprit} has failed: {parts[culprit].decode()}")
        return parts

    def _exchange_long(self, own: NDArray[np.uint8], lengths: list[int]) -> list[bytes]:
        whole, start = np.zeros(sum(lengths), np.uint8), sum(lengths[: self.rank])
        whole[start : start + len(own)] = own
        return [part.tobytes() for part in np.split(self._merge(whole), np.cumsum(lengths)[:-1])]
