"""PyTorch's devices and errors. Importing this loads PyTorch."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import ClusterLostError, OutOfMemoryError, ZooError
from zoo.system.memory import EXHAUSTED, lack_of_shared_memory

_START_OF_TRACE = "Exception raised from"
_LOST_PEER = re.compile(
    r"ncclRemoteError|remote process exited|Connection (closed|reset|refused)|communicator was aborted"
    r"|time(d )?out",
    re.IGNORECASE,
)


def torch_device(gpu: int | None) -> torch.device:
    return torch.device("cpu" if gpu is None else f"cuda:{gpu}")


class Device:
    """Copies to and from a device. On a GPU, none waits for the work that is queued there."""

    def __init__(self, gpu: int | None = None) -> None:
        self.torch = torch_device(gpu)
        self._copies = None
        if gpu is not None:
            torch.cuda.set_device(gpu)
            torch.backends.cudnn.benchmark = True
            self._copies = torch.cuda.Stream()

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy a batch to the device. Pinned memory and a stream let that overlap the last backward pass."""
        if not array.flags.writeable or min(array.strides) < 0:
            array = array.copy()
        tensor = torch.from_numpy(array)
        if not self._copies:
            return tensor
        with torch.cuda.stream(self._copies):
            tensor = tensor.pin_memory().to(self.torch, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copies)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Start to copy a tensor to the host. The result waits only for what was queued before this call."""
        if not self._copies:
            return tensor.detach().numpy
        copy, done = tensor.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        done.record()

        def fetch() -> NDArray[Any]:
            done.synchronize()
            return copy.numpy()

        return fetch

    def wait(self) -> None:
        if self._copies:
            torch.cuda.synchronize()

    def seed(self, number: int) -> None:
        if self._copies:
            torch.cuda.manual_seed(number)
        else:
            torch.default_generator.manual_seed(number)


def gpu_memory(ids: Sequence[int]) -> list[tuple[int, int]]:
    """Give the free and the total bytes of each GPU."""
    with explained("Asking the GPUs for their memory", ""):
        return [torch.cuda.mem_get_info(gpu) for gpu in ids]


@contextmanager
def explained(what: str, to_save_memory: str) -> Iterator[None]:
    """Turn a PyTorch error into a ZooError of the right kind. Only a lost peer is worth a restart."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        whole = str(error).partition(_START_OF_TRACE)[0].strip()
        if isinstance(error, MemoryError) or EXHAUSTED.search(whole):
            raise OutOfMemoryError(f"{what}: out of memory. {to_save_memory}") from error
        is_nccl = "nccl" in whole.lower()
        if is_nccl:  # It puts the cause on its last lines.
            whole = " ".join(whole.split())
        message = whole.partition("\n")[0].rstrip(".")
        if is_nccl and not _LOST_PEER.search(whole):
            remedy = lack_of_shared_memory() or "NCCL_DEBUG=INFO tells more."
            raise ZooError(f"{what}: {message}. {remedy}") from error
        if is_nccl or isinstance(error, torch.distributed.DistError) or "gloo" in message:
            raise ClusterLostError(
                f"{what}: another process of the job is gone, or cannot be reached ({message}). "
                "Once started again, a run continues with resume=true."
            ) from error
        raise ZooError(f"{what}: {message}. `python -m zoo doctor` checks the installation.") from error
