"""From a module to an exported program, on a copy, so that the user's module stays as it was."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from zoo.card import ImageShape
from zoo.errors import ZooError

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PRIMES = (251, 263, 269, 271, 277)
# Where transformers keeps a classifier's logits, or a backbone's features
_OUTPUT_KEYS = ("logits", "pooler_output", "last_hidden_state")


def is_stochastic_depth(class_name: str) -> bool:
    return class_name.endswith(("DropPath", "StochasticDepth"))


def plain_copy(module: nn.Module) -> nn.Module:
    """Copy a module to the CPU and to float32, without the wrappers of torch.compile and DataParallel."""
    while isinstance(module, _WRAPPERS) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    try:
        with quietly():
            return copy.deepcopy(module, _detached_results(module)).to("cpu", torch.float32)
    except Exception as error:
        if "ScriptFunction" in str(error):
            raise _torchscript_error(f"A function that the {type(module).__name__} holds") from error
        raise ZooError(f"Cannot copy the {type(module).__name__} to the CPU: {first_line(error)}.") from error


def working_copy(module: nn.Module) -> nn.Module:
    """Copy a module for tracing: in evaluation mode, and with one tensor as its output."""
    copied = plain_copy(module)
    copied.train()  # Some layers cache in evaluation mode what they work out from their parameters.
    copied.eval()
    if isinstance(copied, torch.jit.ScriptModule):
        raise _torchscript_error("The module")
    for layer in copied.modules():
        probability = getattr(layer, "drop_prob", getattr(layer, "p", None))
        if is_stochastic_depth(type(layer).__name__) and probability:
            # In evaluation mode it would leave no trace. A dropout does, with the layer's class.
            layer.forward = partial(torch.dropout, p=probability, train=False)
    copied.register_forward_hook(lambda _module, _inputs, output: _main_output(output))
    return copied


def stand_in_batch(tensors: Mapping[str, Any], shape: ImageShape) -> int:
    """Choose a batch size that no other axis is likely to be a multiple of."""
    sizes = {*shape, *(size for one in tensors.values() for size in getattr(one, "shape", ()))}
    return next((prime for prime in _PRIMES if all(size % prime or not size for size in sizes)), _PRIMES[0])


def export(module: nn.Module, batch_shape: tuple[int, ...], name: str) -> ExportedProgram:
    """Trace a module. No image is computed, so the batch's size costs nothing."""
    try:
        with quietly():
            return torch.export.export(module, (torch.empty(batch_shape),), strict=False)
    except ZooError:
        raise
    except Exception as error:
        for path, layer in module.named_modules():
            if isinstance(layer, torch.jit.ScriptModule) and layer.state_dict():  # Others can be traced.
                raise _torchscript_error(f"The submodule {path!r} of {name}") from error
        raise ZooError(
            f"torch.export cannot trace {name} on images of {batch_shape[1:]}: {first_line(error)}. Check "
            "input_shape, which is data.size in training. The module must take one batch, and never branch "
            "on a tensor's values."
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the warnings and partial graphs of PyTorch's tracer from the user."""
    with warnings.catch_warnings(), redirect_stderr(StringIO()):
        warnings.simplefilter("ignore")
        yield


def first_line(error: Exception) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:300].rstrip(".")


def _torchscript_error(what: str) -> ZooError:
    return ZooError(
        f"{what} is TorchScript, which torch.export cannot trace. Build it without torch.jit.script "
        "or torch.jit.trace; load_state_dict() moves any weights across."
    )


def _detached_results(module: nn.Module) -> dict[int, Any]:
    """Copy the tensors that layers keep from an earlier call, which ``deepcopy`` refuses."""
    values = [value for layer in module.modules() for value in vars(layer).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    results = [one for one in values if isinstance(one, torch.Tensor) and not one.is_leaf]
    return {id(one): one.detach().clone() for one in results}


def _main_output(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        key = next((key for key in _OUTPUT_KEYS if output.get(key) is not None), None)
        if key == "last_hidden_state" and output[key].ndim == 3:
            return output[key][:, 0]  # The class token
        output = output[key] if key else list(output.values())
    if isinstance(output, list | tuple):
        tensors = [one for one in output if one is not None]
        if len(tensors) != 1:
            raise ZooError(
                f"The module gives {len(tensors)} outputs. Wrap it in one that returns only its logits."
            )
        output = tensors[0]
    if not isinstance(output, torch.Tensor):
        raise ZooError(f"The module gives a {type(output).__name__}. Have it return a tensor of logits.")
    return output
