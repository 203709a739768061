"""Sums the gradients over a worker's devices, then over the workers."""

from train.config.settings import Settings
from zoo.cluster.team import Team
from zoo.cluster.worker import Worker
from zoo.runtime import NDArray, mx


class GradientSum:
    """Sums each device's buckets, in the order in which the backward pass fills them."""

    def __init__(self, of_each_device: list[list[NDArray]], settings: Settings, team: Team) -> None:
        self._first = of_each_device[0]
        self._copies = [list(copies) for copies in zip(*of_each_device, strict=True)]
        self._store = self._link = None
        # The kinds of kvstore in use, for the log
        self.stores: list[str] = []
        if len(of_each_device) > 1:
            kind = settings.kvstore
            if kind == "auto":
                kind = "device" if settings.gpu_ids else "local"
            self._store = mx.kv.create(kind)
            self._store.init(list(range(len(self._first))), self._first)
            self.stores.append(self._store.type)
        if isinstance(team, Worker):
            self._link = team.link
            self._keys = team.link.register(self._first)
            self.stores.append("dist_sync")

    def queue(self) -> None:
        if self._store:
            # NCCL's store makes one task of each call, which would wait for the whole backward pass.
            for key, copies in enumerate(self._copies):
                self._store.pushpull(key, copies)
        if self._link:
            self._link.sum_into(self._keys, self._first, self._copies)
