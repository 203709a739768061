"""The optional packages. Nothing imports one before it is asked for."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from zoo.errors import ZooError

# For each extra: its name in a message, and the packages that it installs
_EXTRAS = {
    "torch": ("PyTorch", ["torch"]),
    "onnx": ("onnx and onnxruntime", ["onnx", "onnxruntime"]),
    "timm": ("timm and torchvision", ["timm", "torchvision"]),
    "transformers": ("transformers and PyTorch", ["transformers", "torch"]),
    "parquet": ("pyarrow", ["pyarrow"]),
    "heic": ("pillow-heif", ["pillow_heif"]),
}


def is_installed(extra: str) -> bool:
    _, packages = _EXTRAS[extra]
    return all(map(find_spec, packages))


def how_to_install(extra: str) -> str:
    return f"In the environment that has Symbol Zoo, run: pip install 'symbol-zoo[{extra}]'"


def require(extra: str, purpose: str) -> None:
    title, packages = _EXTRAS[extra]
    if not is_installed(extra):
        raise ZooError(f"{purpose} needs {title}. {how_to_install(extra)}")
    try:
        importlib.import_module(packages[0])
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
