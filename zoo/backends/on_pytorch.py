"""Runs a model on a GPU that only PyTorch can drive."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from zoo.formats.torch.module import SymbolModule
from zoo.graph import INPUT, Arrays, Shape
from zoo.runtime import Symbol, pytorch


class OnPyTorch:
    """Runs a symbol, and sets it up again only for another size of image. Safe from any thread."""

    def __init__(self, symbol: Symbol, gpu: int | None) -> None:
        self._symbol, self._device = symbol, pytorch.torch_device(gpu)
        self._lock = threading.Lock()
        self._module: tuple[Shape, SymbolModule] | None = None

    def __call__(self, batch: NDArray[np.float32], params: Arrays) -> NDArray[np.float32]:
        """``params`` must hold the same values in every call."""
        failed = f"The model cannot run on a batch of shape {batch.shape}"
        with self._lock, pytorch.explained(failed, "Use a smaller batch."):
            if not self._module or self._module[0] != batch.shape[1:]:
                module = SymbolModule(self._symbol, params, {INPUT: (2, *batch.shape[1:])})
                self._module = batch.shape[1:], module.to(self._device).eval()
            images = torch.from_numpy(batch.copy()).to(self._device)
            with torch.no_grad(), _without_tf32():
                return self._module[1](images).cpu().numpy()


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding each convolution's inputs to ten bits, as it does by default."""
    owner: Any = torch.backends.cudnn
    name, exact = "allow_tf32", cast(Any, False)
    if hasattr(owner, "conv"):  # From PyTorch 2.9 on. It refuses the old switch once the new has been used.
        owner, name, exact = owner.conv, "fp32_precision", "ieee"
    before = getattr(owner, name)
    setattr(owner, name, exact)
    try:
        yield
    finally:
        setattr(owner, name, before)
