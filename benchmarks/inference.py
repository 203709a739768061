"""``model(batch)`` beside GluonCV, PyTorch and onnxruntime, from a NumPy array to a NumPy array."""

import sys
from functools import partial

import numpy as np

import zoo
from benchmarks.harness import TUNED_MALLOC, Case, Side, mxnet_peer, number_from, torch_peer
from benchmarks.inputs import Inputs
from benchmarks.timing import calls_per_second
from zoo.system.cores import usable_cores

_LIBRARIES = {"resnet50_v2": "timm", "shufflenet_v2": "torchvision"}


def cases(inputs: Inputs) -> list[Case]:
    for name in _LIBRARIES:
        zoo.get_model(name).export(inputs.scratch / f"{name}.onnx")
    return [_case(inputs, name, size) for name in _LIBRARIES for size in (16, 1)]


def _case(inputs: Inputs, name: str, size: int) -> Case:
    cores, in_child = str(usable_cores()), ["-m", "benchmarks.inference"]
    peers: dict[str, Side] = {
        "GluonCV, all cores": mxnet_peer("gluoncv_inference", name, size, "hybridize", OMP_NUM_THREADS=cores),
        "The same, optimize_for": mxnet_peer("gluoncv_inference", name, size, "fuse", OMP_NUM_THREADS=cores),
    }
    side = torch_peer(inputs.peer_python, "inference", name, size, **TUNED_MALLOC)
    peers[f"{_LIBRARIES[name]}, malloc tuned"] = side
    peers["onnxruntime, on our export"] = partial(
        number_from, [*in_child, inputs.scratch / f"{name}.onnx", size]
    )

    def ours() -> dict[str, float]:
        command = [*in_child, name, size]
        return {"": number_from(command), ", to onnxruntime": number_from([*command, "onnxruntime"])}

    return Case(f"Inference, {name}, batch {size}", ours, peers, 2 * zoo.get_model(name).summary().macs)


def _speed(source: str, size: int, device: str = "cpu") -> float:
    batch = np.random.default_rng(0).standard_normal((size, 3, 224, 224), np.float32)
    if not source.endswith(".onnx"):
        return size * calls_per_second(partial(zoo.get_model(source).to(device), batch))
    import onnxruntime

    session = onnxruntime.InferenceSession(source)
    return size * calls_per_second(partial(session.run, None, {session.get_inputs()[0].name: batch}))


if __name__ == "__main__":
    print(_speed(sys.argv[1], int(sys.argv[2]), *sys.argv[3:]))
