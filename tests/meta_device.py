"""A stand-in for a GPU: PyTorch's meta device, with a record of all that crosses to or from the host."""

from collections import Counter
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo.runtime import pytorch

aten = torch.ops.aten
# Each makes the host wait for a value.
READS = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero}


class Traffic(TorchDispatchMode):
    """Counts operators and waits. What is copied to the host arrives as ones."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits, self.misplaced = Counter(), [], []
        # The type and shape of each tensor that is copied to the device
        self.uploads = []

    @property
    def convolutions(self):
        return self.calls["convolution"] + self.calls["convolution_backward"]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        self.calls[name] += 1
        places = {one.device.type for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)}
        target = kwargs.get("device") if name == "_to_copy" else None
        crosses = target is not None and {target.type} != places
        if crosses and not kwargs.get("non_blocking"):
            self.waits.append(f"a blocking copy to {target.type}")
        if crosses and target.type == "meta":
            self.uploads.append((args[0].dtype, tuple(args[0].shape)))
        if crosses and target.type == "cpu":
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        if function.overloadpacket in READS and "meta" in places:
            self.waits.append(name)
            return 1.0
        if len(places) > 1:
            self.misplaced.append(name)
        if name in (
            "_fused_sgd_",
            "_foreach_copy_",
        ):  # They return nothing, and not every release has them on meta.
            return None
        return function(*args, **kwargs)


def stand_in_for_gpu(monkeypatch):
    """Have the engine take the meta device for GPU 0. Returns the record, which is still to be entered."""
    traffic = Traffic()

    class Stream:
        def wait_stream(self, _other):
            pass

    class Event:
        def record(self):
            self._convolutions = traffic.convolutions

        def synchronize(self):
            """The GPU stays busy if a pass has been queued behind the event."""
            if traffic.convolutions == self._convolutions:
                traffic.waits.append("an event with no work behind it")

    replaced = {
        "set_device": lambda _gpu: None,
        "manual_seed": lambda _seed: None,
        "synchronize": lambda: traffic.waits.append("synchronize"),
        "current_stream": Stream,
        "stream": lambda _stream: nullcontext(),
        "Stream": Stream,
        "Event": Event,
    }
    for name, value in replaced.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _tensor, _stream: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # So that it is put back
    monkeypatch.setattr(pytorch, "torch_device", lambda _gpu: torch.device("meta"))
    # Autocast does not know the meta device. It only adds casts, and the tests on the CPU cover it.
    monkeypatch.setattr(torch, "autocast", lambda _device, _dtype: nullcontext())
    return traffic
