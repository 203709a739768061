"""Gives MXNet what NumPy and Python have removed since its last release, without changing them for others."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from packaging.version import Version

# These read removed names inside their functions, and so after the import. Each has its own alias for NumPy.
_LATE_READERS = {
    "mxnet.gluon.contrib.estimator.event_handler": "np",
    "mxnet.ndarray.numpy._op": "_np",
    "mxnet.symbol.numpy._symbol": "_np",
    "mxnet.test_utils": "np",
}


@contextmanager
def as_in_2022() -> Iterator[None]:
    """Lend NumPy its removed names, and Python its distutils, while MXNet is being imported."""
    lent_names = _removed_names()
    lent_modules = _distutils()
    vars(np).update(lent_names)
    sys.modules.update(lent_modules)
    try:
        with warnings.catch_warnings():
            # They are of escapes in its docstrings, and of names that NumPy will remove.
            warnings.simplefilter("ignore")
            yield
    finally:
        for name in lent_names:
            del vars(np)[name]
        for name in lent_modules:
            del sys.modules[name]


def mend_imported_mxnet() -> None:
    """Give the few modules that still need the old NumPy a stand-in of their own."""
    old_numpy = _Overlay(np, compat=SimpleNamespace(long=int), int=int, **_removed_names())
    for name, alias in _LATE_READERS.items():
        if name in sys.modules:
            setattr(sys.modules[name], alias, old_numpy)
    if "mxnet.recordio" in sys.modules and not hasattr(np.ndarray, "tostring"):
        _restore_tostring(sys.modules["mxnet.recordio"])


def _removed_names() -> dict[str, Any]:
    """List what MXNet reads and this NumPy lacks."""
    names = {
        "bool": bool,
        "NAN": np.nan,
        "NaN": np.nan,
        "Inf": np.inf,
        "PINF": np.inf,
        "NINF": -np.inf,
        "PZERO": 0.0,
        "NZERO": -0.0,
        # MXNet keeps these as keys beside the functions that they equal, so each must be a new object.
        "alltrue": partial(np.all),
        "sometrue": partial(np.any),
        "product": partial(np.prod),
        "round_": partial(np.round),
        "msort": partial(np.sort, axis=0),
        "in1d": lambda values, *others, **options: np.isin(np.ravel(values), *others, **options),
        "trapz": vars(np).get("trapezoid"),
        **dict.fromkeys(("mirr", "npv", "pmt", "ppmt", "pv", "rate"), _financial),
    }
    return {name: value for name, value in names.items() if name not in vars(np)}


def _financial(*_arguments: Any, **_options: Any) -> NoReturn:
    raise RuntimeError("NumPy no longer has financial functions. Use numpy-financial.")


def _distutils() -> dict[str, ModuleType]:
    """Make the part that MXNet compares NumPy's version with."""
    if "distutils" in sys.modules:
        return {}
    version = ModuleType("distutils.version")
    vars(version).update(LooseVersion=Version, StrictVersion=Version)
    return {"distutils": ModuleType("distutils"), "distutils.version": version}


def _restore_tostring(recordio: Any) -> None:
    """Make ``pack`` and ``pack_img`` work on NumPy 2.3 and later, by handing them arrays that have it."""

    def asarray(*arguments: Any, **options: Any) -> _OldArray:
        return np.asarray(*arguments, **options).view(_OldArray)

    def imencode(*arguments: Any) -> tuple[bool, _OldArray]:
        succeeded, content = opencv.imencode(*arguments)
        return succeeded, asarray(content)

    opencv = recordio.cv2
    recordio.np = _Overlay(np, asarray=asarray)
    if opencv:
        recordio.cv2 = _Overlay(opencv, imencode=imencode)


class _OldArray(np.ndarray[Any, Any]):
    tostring = np.ndarray.tobytes


class _Overlay:
    """A module, with some names added or replaced."""

    def __init__(self, module: ModuleType, /, **names: Any) -> None:
        vars(self).update(names)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
