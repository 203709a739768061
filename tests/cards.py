"""Stand-ins for a machine's cards, driver and builds. The facts are NVIDIA's and PyTorch's release notes'."""

from zoo.runtime import builds, cuda
from zoo.runtime.builds import MXNetBuild, PyTorchBuild

CAPABILITIES = {
    "K80": (3, 7),
    "P100": (6, 0),
    "V100": (7, 0),
    "T4": (7, 5),
    "A100": (8, 0),
    "L4": (8, 9),
    "H100": (9, 0),
    "B200": (10, 0),
}
CUDA_OF_DRIVER = {470: (11, 4), 535: (12, 2), 570: (12, 8), 580: (13, 0)}
PYTORCH = {
    None: None,
    "cpu": PyTorchBuild("2.11.0+cpu", None),
    "cu126": PyTorchBuild("2.7.1", (12, 6), ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")),
    "cu128": PyTorchBuild(
        "2.10.0", (12, 8), ("sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
    ),
    "cu130": PyTorchBuild("2.11.0", (13, 0), ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")),
}


def pretend(monkeypatch, cards, driver=580, pytorch="cu130", mxnet="CPU"):
    """``cards`` are names with spaces between them."""
    monkeypatch.setattr(
        cuda, "visible_gpus", lambda: [cuda.Gpu(one, CAPABILITIES[one]) for one in cards.split()]
    )
    monkeypatch.setattr(cuda, "driver_version", lambda: CUDA_OF_DRIVER[driver])
    monkeypatch.setattr(builds, "pytorch_build", lambda: PYTORCH[pytorch])
    monkeypatch.setattr(builds, "mxnet_build", lambda: MXNetBuild[mxnet])
