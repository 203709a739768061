"""Converts an exported program to a symbol and its weights, which keep the module's names."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from zoo.card import ImageShape
from zoo.errors import ZooError
from zoo.formats.aten.net import Net
from zoo.formats.aten.reader import ProgramReader
from zoo.formats.aten.tracing import first_line, quietly
from zoo.formats.layer import Tensor
from zoo.graph import INPUT, Arrays
from zoo.runtime import Symbol, mx


def images_of(program: ExportedProgram, source: str) -> Any:
    """Return the program's one input, as a tensor that has only a shape."""
    names, placeholders = program.graph_signature.user_inputs, program.graph.find_nodes(op="placeholder")
    inputs = [node.meta.get("val") for node in placeholders if node.name in names]
    if len(names) != 1 or not isinstance(inputs[0], torch.Tensor) or inputs[0].ndim != 4:
        raise ZooError(f"{source} does not take just one batch of (N, C, H, W). Export it for images alone.")
    return inputs[0]


def translate(
    program: ExportedProgram, batch: int, shape: ImageShape, source: str, no_decay: Collection[str] = ()
) -> tuple[Symbol, Arrays]:
    """Convert a program. ``no_decay`` has the names or wildcards of the parameters without weight decay."""
    program = _without_side_effects(program, source)
    net, traced_batch = Net(batch), images_of(program, source).shape[0]
    inputs = _inputs(program, net, Tensor(net.data, (batch, *shape)), no_decay)
    reader = ProgramReader(net, traced_batch if isinstance(traced_batch, int) else None)
    result = reader.read(program.graph, inputs, _output(program, source), source)
    names = result.symbol.list_inputs()
    if INPUT not in names or result.shape[:1] != (batch,):
        raise ZooError(f"{source} does not give one output for each image. Check its forward method.")
    symbol = result.symbol
    if symbol.name == INPUT:
        symbol = mx.sym.identity(symbol, name="output")
    return symbol, {name: net.arrays[name] for name in names if name != INPUT}


def run(program: ExportedProgram, images: torch.Tensor, source: str) -> torch.Tensor:
    """Run a program node by node, in the images' precision. Its ``module()`` would run code from the file."""
    stored = program.state_dict | program.constants
    inputs = [
        images if spec.kind == InputKind.USER_INPUT else _cpu_copy(stored[str(spec.target)], images.dtype)
        for spec in program.graph_signature.input_specs
    ]
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    interpreter.run(*inputs)
    return interpreter.env[_output(program, source)]


def _cpu_copy(value: Any, float_type: torch.dtype) -> Any:
    return value.detach().to("cpu", float_type if value.is_floating_point() else value.dtype, copy=True)


def _inputs(program: ExportedProgram, net: Net, images: Tensor, no_decay: Collection[str]) -> dict[str, Any]:
    """Return each placeholder's value. Tied parameters become one variable, under their first name."""
    stored, inputs = program.state_dict | program.constants, dict[str, Any]()
    parameters: dict[int, Tensor] = {}
    for spec in program.graph_signature.input_specs:
        name = str(spec.target)
        if spec.kind == InputKind.USER_INPUT:
            inputs[spec.arg.name] = images
        elif spec.kind == InputKind.PARAMETER:
            value = stored[name]
            if id(value) not in parameters:
                parameters[id(value)] = _parameter(net, name, value, no_decay)
            inputs[spec.arg.name] = parameters[id(value)]
        else:
            inputs[spec.arg.name] = constant = _cpu_copy(stored[name], torch.float32)
            net.buffer_names[id(constant)] = name
    return inputs


def _parameter(net: Net, name: str, value: torch.Tensor, no_decay: Collection[str]) -> Any:
    if not value.numel() or not value.is_floating_point():
        return value.detach()
    multipliers = {}
    if not value.requires_grad:
        multipliers["lr_mult"] = 0.0
    if any(fnmatchcase(name, pattern) for pattern in no_decay):
        multipliers["wd_mult"] = 0.0
    return Tensor(net.variable(name, value, **multipliers), tuple(value.shape))


def _output(program: ExportedProgram, source: str) -> Node:
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    returned = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [node for node in returned if isinstance(node, Node)]
    if len(outputs) != 1:
        raise ZooError(f"{source} gives {len(outputs)} outputs. Export it with its logits alone.")
    return outputs[0]


def _without_side_effects(program: ExportedProgram, source: str) -> ExportedProgram:
    """Have PyTorch rewrite a program that writes into a view or has nested graphs. That traces it again."""
    if not any(node.op == "get_attr" or _changes_another_value(node) for node in program.graph.nodes):
        return program
    try:
        with quietly():
            return program.run_decompositions({})
    except Exception as error:
        raise ZooError(
            f"{source} writes in place in a way that PyTorch cannot undo: {first_line(error)}."
        ) from error


def _changes_another_value(node: Node) -> bool:
    """Say whether a node works in place on memory that a value other than its result also has."""
    schema = getattr(node.target, "_schema", None)
    if not schema or not schema.is_mutable or not isinstance(node.args[0], Node):
        return False
    changed = node.args[0]
    return _may_be_view(changed) or any(_may_be_view(reader) for reader in changed.users if reader < node)


def _may_be_view(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if not schema:  # One of several results, as of a split
        return node.op == "call_function"
    return not schema.is_mutable and any(one.alias_info for one in schema.returns)
