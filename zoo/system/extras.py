"""The optional packages. Nothing imports one before it is asked for."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from zoo.errors import ZooError

_PACKAGES = {
    "torch": ("torch",),
    "onnx": ("onnx", "onnxruntime"),
    "timm": ("timm", "torchvision"),
    "transformers": ("transformers", "torch"),
    "parquet": ("pyarrow",),
    "heic": ("pillow_heif",),
}
_TITLES = {
    "torch": "PyTorch",
    "onnx": "onnx and onnxruntime",
    "timm": "timm and torchvision",
    "transformers": "transformers and PyTorch",
    "parquet": "pyarrow",
    "heic": "pillow-heif",
}


def is_installed(extra: str) -> bool:
    return all(find_spec(package) for package in _PACKAGES[extra])


def how_to_install(extra: str) -> str:
    return f"In the environment that has Symbol Zoo, run: pip install 'symbol-zoo[{extra}]'"


def require(extra: str, purpose: str) -> None:
    if not is_installed(extra):
        raise ZooError(f"{purpose} needs {_TITLES[extra]}. {how_to_install(extra)}")
    try:
        importlib.import_module(_PACKAGES[extra][0])
    except (ImportError, OSError, RuntimeError) as error:  # The last, from a torchvision for another PyTorch
        if "nccl" in str(error).lower():
            raise ZooError(
                f"PyTorch does not load: {error}. MXNet's CUDA wheels overwrite its NCCL. Install it without "
                "the cu112 extra, in another environment."
            ) from error
        raise ZooError(
            f"{purpose} needs {extra}, which does not load: {error}. {how_to_install(extra)}"
        ) from error


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """Hide ``package`` from a library that would load it just because it is installed."""
    loaded = sys.modules.get(package)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        if loaded:
            sys.modules[package] = loaded
