"""MXNet's distributed kvstore, and each workaround for it."""

import ctypes
import os
import threading
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray as Array

from zoo.cluster.network import own_address_towards
from zoo.cluster.roles import SCHEDULER, SERVER, WORKER, Role
from zoo.cluster.team import TeammateError
from zoo.errors import ZooError
from zoo.execution import upload
from zoo.runtime import NDArray, explained, mx
from zoo.runtime.loading import load_library

_GROUPS = {SCHEDULER: 1, SERVER: 2, WORKER: 4}
# A heartbeat comes each second, and its time is cut to whole seconds.
SILENT_SECONDS = 2
# The servers keep two copies of each key for ever, so messages share keys of a few sizes.
_SMALLEST_MESSAGE, _LARGEST_MESSAGE = 1 << 8, 1 << 22
_NOT_BUILT = "This build of MXNet has no distributed kvstore. Its wheels for Linux on x86-64 do."
_CHECK_ADDRESS = "Check DMLC_NODE_HOST and DMLC_INTERFACE."
_REMEDIES = {SCHEDULER: "Check that no other job has taken its port.", SERVER: _CHECK_ADDRESS}
# The kinds of process whose heartbeats each service watches
_WATCHED = {SCHEDULER: (WORKER, SERVER), SERVER: (SCHEDULER,)}

# How many of each kind have missed their heartbeats, or None until the cluster is complete
Silent = dict[str, int] | None


def configure(role: Role, scheduler: str) -> None:
    """Describe the cluster in the environment, which is the only place where MXNet looks."""
    os.environ.update(
        DMLC_ROLE=role.kind,
        DMLC_NUM_WORKER=str(role.workers),
        DMLC_NUM_SERVER=str(role.servers),
        DMLC_PS_ROOT_URI=scheduler,
        DMLC_PS_ROOT_PORT=str(role.port),
        PS_HEARTBEAT_INTERVAL="1",
    )
    # With these, a node would keep a stale rank, or be replaced by one that lacks its state.
    for name in ("DMLC_RANK", "PS_HEARTBEAT_TIMEOUT", "PORT"):
        os.environ.pop(name, None)
    if role.kind == SCHEDULER or role.own_port:  # Hosting platforms set PORT for other purposes.
        os.environ["PORT"] = str(role.own_port or role.port)
    if not os.environ.get("DMLC_NODE_HOST") and not os.environ.get("DMLC_INTERFACE"):
        os.environ["DMLC_NODE_HOST"] = own_address_towards(scheduler)


class Service:
    """A server or the scheduler, on a thread, so that the main one can still take signals.

    MXNet's own server unpickles the commands that it is sent. This one ignores them: it only sums.
    """

    def __init__(self, kind: str) -> None:
        self._kind, self._library, self._handle = kind, load_library(), ctypes.c_void_p()
        self._library.MXGetLastError.restype = ctypes.c_char_p
        if self._library.MXKVStoreCreate(b"dist_sync", ctypes.byref(self._handle)):
            raise ZooError(_NOT_BUILT)
        self._files_before = _open_files()
        self._error: str | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def has_ended(self, seconds: float) -> bool:
        """Say whether the workers have finished, after waiting that long."""
        self._thread.join(seconds)
        if self._error:
            raise ZooError(f"MXNet's {self._kind} failed: {self._error}. {_REMEDIES[self._kind]}")
        return not self._thread.is_alive()

    def silent(self) -> Silent:
        # To ask before the transport exists would crash. Its sockets are the only sign of it.
        if _open_files() <= self._files_before + 1:
            return None
        silent = _silent(self._library, self._handle, _WATCHED[self._kind])
        # A short job can begin and end between two looks. MXNet sets this when it gets its rank.
        if silent is None and ctypes.CDLL(None).getenv(b"DMLC_RANK"):
            return {}
        return silent

    def _run(self) -> None:
        ignore = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)
        if self._library.MXKVStoreRunServer(self._handle, ignore, None):
            self._error = self._library.MXGetLastError().decode(errors="replace").splitlines()[0]


class Link:
    """A worker's connection. Every worker must make the same calls in the same order."""

    def __init__(self) -> None:
        """Wait until the cluster is complete."""
        if not mx.runtime.Features().is_enabled("DIST_KVSTORE"):
            raise ZooError(_NOT_BUILT)
        with explained("MXNet cannot join the cluster", _CHECK_ADDRESS):
            self._store = mx.kv.create("dist_sync")
        # Its destructor waits for every other process, which only `close` may do.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._store))
        self.rank: int = self._store.rank
        self._keys = count()
        self._message_keys: dict[int, list[int]] = {}

    def register(self, tensors: Sequence[NDArray]) -> list[int]:
        keys = [next(self._keys) for _ in tensors]
        self._store.init(keys, list(tensors))
        return keys

    def sum_into(self, keys: list[int], tensors: Sequence[NDArray], out: Sequence[Any]) -> None:
        """Queue a sum over all workers. No optimizer is ever sent, so the servers return plain sums."""
        self._store.pushpull(keys, list(tensors), out=list(out))

    def check_counts(self, role: Role) -> None:
        """Refuse counts that differ from the cluster's.

        It must come first: key 0 reaches the first server whatever the counts, and any other may abort it.
        """
        own = np.array([1, role.workers, role.servers], np.float32)
        tensor = upload(own, mx.cpu())
        self.sum_into(self.register([tensor]), [tensor], [tensor])
        if not np.array_equal(tensor.asnumpy(), own * role.workers):
            raise TeammateError(  # No message could reach the others.
                f"This worker expects {role.workers} workers and {role.servers} servers, and another process "
                "does not. Give every process the same counts."
            )

    def merge(self, message: Array[np.uint8]) -> Array[np.uint8]:
        """Sum all workers' bytes, which is exact where only one of them is not zero."""
        starts = range(0, len(message), _LARGEST_MESSAGE)
        return np.concatenate([self._merge(message[at : at + _LARGEST_MESSAGE]) for at in starts])

    def _merge(self, piece: Array[np.uint8]) -> Array[np.uint8]:
        padded = np.zeros(max(_SMALLEST_MESSAGE, 1 << (len(piece) - 1).bit_length()), np.uint8)
        padded[: len(piece)] = piece
        tensor = upload(padded.view("<u2"), mx.cpu())  # As float32, since a server aborts on integers
        if len(padded) not in self._message_keys:
            self._message_keys[len(padded)] = self.register([tensor])
        self.sum_into(self._message_keys[len(padded)], [tensor], [tensor])
        return tensor.asnumpy().astype("<u2").view(np.uint8)[: len(piece)]

    def silent(self) -> Silent:
        return _silent(mx.base._LIB, self._store.handle, (SCHEDULER,)) or {}

    def close(self) -> None:
        """Leave the cluster, which ends the servers and the scheduler too."""
        mx.base.check_call(mx.base._LIB.MXKVStoreFree(self._store.handle))


def _silent(library: Any, handle: Any, kinds: Sequence[str]) -> Silent:
    """Count the nodes that have stopped answering.

    The C library can count dead nodes, though MXNet's Python cannot.
    """

    def silent_for(kind: str, seconds: int) -> int:
        number = ctypes.c_int()
        library.MXKVStoreGetNumDeadNode(handle, _GROUPS[kind], ctypes.byref(number), seconds)
        return number.value

    if not silent_for(kinds[0], -60):  # That counts every node, but none of an incomplete cluster.
        return None
    counts = {kind: silent_for(kind, SILENT_SECONDS) for kind in kinds}
    return {kind: number for kind, number in counts.items() if number}


def _open_files() -> int:
    return len(list(Path("/proc/self/fd").iterdir()))
