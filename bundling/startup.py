"""Holds Symbol Zoo's copy of MXNet, and lets a plain ``import mxnet`` reach it when no other is installed.

Python imports this as it starts, through ``_zoo_mxnet.pth``, so it must stay light.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder


class Fallback:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "dmlc_tracker":  # MXNet's launch.py imports it.
            return PathFinder.find_spec(name) or PathFinder.find_spec(name, sys.modules[__name__].__path__)
        if name != "mxnet":
            return None
        installed = PathFinder.find_spec(name)
        if installed and installed.origin:
            return None
        from zoo.runtime.finding import prepared_mxnet

        return prepared_mxnet()


sys.meta_path.insert(0, Fallback())
