"""An exported program as a symbol and its arrays, which keep the names of the module's."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from zoo.card import ImageShape
from zoo.errors import ZooError
from zoo.formats.aten.net import Net, Tensor
from zoo.formats.aten.reader import ProgramReader
from zoo.formats.aten.tracing import first_line, quietly
from zoo.graph import INPUT, Arrays
from zoo.runtime import Symbol, mx


class Translated(NamedTuple):
    symbol: Symbol
    arrays: Arrays


def images_of(program: ExportedProgram, source: str) -> Any:
    """Give the program's one input, as a tensor without numbers."""
    names = program.graph_signature.user_inputs
    inputs = [
        node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names
    ]
    if len(names) != 1 or not isinstance(inputs[0], torch.Tensor) or inputs[0].ndim != 4:
        raise ZooError(f"{source} does not take just one batch of (N, C, H, W). Export it for images alone.")
    return inputs[0]


def translate(
    program: ExportedProgram, batch: int, shape: ImageShape, source: str, undecayed: Collection[str] = ()
) -> Translated:
    """Convert a program. ``undecayed`` has the names or wildcards of the parameters without weight decay."""
    program = _without_side_effects(program, source)
    net, traced_batch = Net(batch), images_of(program, source).shape[0]
    inputs = _inputs(program, net, Tensor(net.data, (batch, *shape)), undecayed)
    reader = ProgramReader(net, traced_batch if isinstance(traced_batch, int) else None)
    result = reader.read(program.graph, inputs, _output(program, source), source)
    names = result.symbol.list_inputs()
    if INPUT not in names or result.shape[:1] != (batch,):
        raise ZooError(f"{source} does not give one output for each image. Check its forward method.")
    is_bare = result.symbol.name == INPUT
    symbol = mx.sym.identity(result.symbol, name="output") if is_bare else result.symbol
    return Translated(symbol, {name: net.arrays[name] for name in names if name != INPUT})


def run(program: ExportedProgram, images: torch.Tensor, source: str) -> torch.Tensor:
    """Run a program node by node, in the images' precision. Its ``module()`` would run code from the file."""
    stored = program.state_dict | program.constants
    inputs = [
        images if spec.kind == InputKind.USER_INPUT else _like(stored[str(spec.target)], images)
        for spec in program.graph_signature.input_specs
    ]
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    interpreter.run(*inputs)
    return interpreter.env[_output(program, source)]


def _like(value: Any, images: torch.Tensor) -> Any:
    copied = value.detach().to("cpu", copy=True)
    return copied.to(images.dtype) if copied.is_floating_point() else copied


def _inputs(program: ExportedProgram, net: Net, images: Tensor, undecayed: Collection[str]) -> dict[str, Any]:
    """Give each placeholder's value. Tied parameters become one variable, under the first of their names."""
    stored, inputs = program.state_dict | program.constants, dict[str, Any]()
    parameters: dict[int, Tensor] = {}
    for spec in program.graph_signature.input_specs:
        name = str(spec.target)
        if spec.kind == InputKind.USER_INPUT:
            inputs[spec.arg.name] = images
        elif spec.kind == InputKind.PARAMETER:
            value = stored[name]
            if id(value) not in parameters:
                multipliers = {} if value.requires_grad else {"lr_mult": 0.0}
                if any(fnmatchcase(name, pattern) for pattern in undecayed):
                    multipliers["wd_mult"] = 0.0
                parameters[id(value)] = _parameter(net, name, value, multipliers)
            inputs[spec.arg.name] = parameters[id(value)]
        else:
            inputs[spec.arg.name] = constant = _like(stored[name], torch.zeros(()))
            net.buffer_names[id(constant)] = name
    return inputs


def _parameter(net: Net, name: str, value: torch.Tensor, multipliers: dict[str, float]) -> Any:
    if not value.numel() or not value.is_floating_point():
        return value.detach()
    return Tensor(net.variable(name, value, **multipliers), tuple(value.shape))


def _output(program: ExportedProgram, source: str) -> Node:
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    outputs = [
        node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
    ]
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
