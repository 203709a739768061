"""The one place that loads MXNet.

Loading takes a second and fails where a system library is missing, so ``mx`` loads on first use:
``--help`` and the model list stay quick and always work.
"""

import ctypes
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from zoo.errors import OutOfMemoryError, RefusedError
from zoo.runtime.finding import prepare_on_import
from zoo.runtime.loading import load_mxnet
from zoo.system.memory import EXHAUSTED

# MXNet has no type annotations; these names say what a signature means.
Symbol: TypeAlias = Any
NDArray: TypeAlias = Any
Context: TypeAlias = Any


class _LazyMXNet:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__version__":
            raise AttributeError(name)  # Introspection by other tools must not load MXNet.
        value = getattr(load_mxnet(), name)
        setattr(self, name, value)
        return value


mx: Any = _LazyMXNet()
prepare_on_import()


@contextmanager
def explained(
    what: str, remedy: str, to_save_memory: str = "Use a smaller batch or input."
) -> Iterator[None]:
    """Turn an MXNet error into a ZooError that keeps its message and drops the C++ trace."""
    failure = mx.base.MXNetError
    try:
        yield
    except (failure, MemoryError) as error:
        if isinstance(error, MemoryError) or EXHAUSTED.search(str(error)):
            forget_queued_errors()
            raise OutOfMemoryError(f"{what}: out of memory. {to_save_memory}") from error
        raise RefusedError(f"{what}: {_without_trace(str(error))}.", remedy) from error


def forget_queued_errors() -> None:
    """Drop what an error has left in MXNet's queue, which would be raised by a later call or at exit."""
    with suppress(mx.base.MXNetError):
        mx.nd.waitall()


def json_of(symbol: Symbol) -> str:
    """Give a symbol's JSON.

    ``symbol.tojson()`` copies the graph to drop its AMP casts, and never frees the copy.
    """
    handle = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXSymbolRemoveAmpCast(symbol.handle, ctypes.byref(handle)))
    return str(mx.sym.Symbol(handle).tojson(remove_amp_cast=False))


def operator_named(namespace: Any, op: str) -> Any:
    """Find the function in ``mx.nd`` or ``mx.sym`` for an operator's name in a graph, or None."""
    for prefix in ("contrib", "image", "linalg", "random"):
        name = op.removeprefix(f"_{prefix}_")
        if name != op and hasattr(getattr(namespace, prefix), name):
            return getattr(getattr(namespace, prefix), name)
    found = getattr(namespace._internal if op.startswith("_") else namespace.op, op, None)
    return found if inspect.isfunction(found) else None


def _without_trace(message: str) -> str:
    noise = re.compile(r"\s*(Traceback \(|Stack trace|\[bt\]|File \"|$)")
    text = " ".join(line.strip() for line in message.splitlines() if not noise.match(line))
    return re.sub(r"MXNetError: |\[\d\d:\d\d:\d\d\] \S+:\d+: ", "", text).rstrip(". :")
