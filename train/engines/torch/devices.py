"""Copies to and from a device. On a GPU, none waits for the work that is queued there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import ClusterLostError, OutOfMemoryError, ZooError
from zoo.runtime.memory import EXHAUSTED


def torch_device(gpu: int | None) -> torch.device:
    return torch.device("cpu" if gpu is None else f"cuda:{gpu}")


class Device:
    def __init__(self, gpu: int | None) -> None:
        self.torch = torch_device(gpu)
        self._copies = None
        if gpu is not None:
            torch.cuda.set_device(gpu)
            torch.backends.cudnn.benchmark = True
            self._copies = torch.cuda.Stream()

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Through pinned memory and a stream of its own, so that it overlaps the previous backward pass."""
        tensor = torch.from_numpy(
            array if array.flags.writeable and min(array.strides) >= 0 else array.copy()
        )
        if not self._copies:
            return tensor
        with torch.cuda.stream(self._copies):
            tensor = tensor.pin_memory().to(self.torch, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copies)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """The result waits only for what was queued before this call."""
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
        torch.cuda.manual_seed(number) if self._copies else torch.default_generator.manual_seed(number)


def gpu_memory(ids: Sequence[int]) -> list[tuple[int, int]]:
    """The free and the total bytes of each."""
    with explained("Asking the GPUs for their memory", ""):
        return [torch.cuda.mem_get_info(gpu) for gpu in ids]


@contextmanager
def explained(what: str, to_save_memory: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        message = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, MemoryError) or EXHAUSTED.search(message) or "can't allocate memory" in message:
            raise OutOfMemoryError(f"{what}: out of memory. {to_save_memory}") from error
        if isinstance(error, torch.distributed.DistError) or "gloo" in message:
            raise ClusterLostError(
                f"{what}: another process of the job is gone, or cannot be reached ({message}). "
                "Once started again, a run continues with resume=true."
            ) from error
        raise ZooError(f"{what}: {message}. `python -m zoo doctor` checks the installation.") from error
