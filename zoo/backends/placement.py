"""Where a model runs: from a name such as "gpu:1" to a GPU and the framework that drives it."""

import re
from typing import NamedTuple

from zoo.errors import ZooError
from zoo.runtime import frameworks
from zoo.system import extras


class Placement(NamedTuple):
    framework: str
    gpu: int | None


ONNXRUNTIME = "onnxruntime"
ON_CPU = Placement(frameworks.MXNET, None)


def placement_for(device: str) -> Placement:
    """Read a device's name, and check that it can be used."""
    if device == "cpu":
        return ON_CPU
    if device == ONNXRUNTIME:
        extras.require("onnx", f"The device {ONNXRUNTIME!r}")
        return Placement(ONNXRUNTIME, None)
    named = re.fullmatch(r"gpu(?::([0-9]{1,4}))?", str(device))
    if not named:
        raise ZooError(
            f"The device must be 'cpu', 'gpu', or a GPU's number as in 'gpu:1', not {device!r}. "
            f"{ONNXRUNTIME!r} runs it on the CPU in that runtime."
        )
    gpu = int(named[1] or 0)
    problem = frameworks.why_no_framework([gpu])
    if problem:
        raise ZooError(f"{problem}\nThe device 'cpu' needs nothing more.")
    return Placement(frameworks.framework_for([gpu]).name, gpu)
