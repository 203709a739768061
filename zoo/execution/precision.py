"""Mixed precision as a graph rewrite.

MXNet's ``amp.convert_symbol`` fails on a spatial transformer, and ``tojson`` drops the casts it adds.
"""

from dataclasses import replace

from zoo.graph import Graph, Node
from zoo.runtime import Symbol, mx

_Entry = tuple[Node, int]

_GAIN_SPEED = {"Convolution", "Deconvolution", "FullyConnected"}
# These are safe in either type, so they take their input's. All others run in float32.
_FOLLOW = {
    *("Activation", "BatchNorm", "Dropout", "LeakyReLU", "Pooling", "clip", "relu", "sigmoid", "tanh"),
    *("Concat", "Flatten", "Pad", "Reshape", "SliceChannel", "SwapAxis", "slice", "slice_axis", "transpose"),
    *("elemwise_add", "elemwise_sub", "elemwise_mul", "broadcast_add", "broadcast_mul", "_copy"),
}


def in_float16(symbol: Symbol) -> Symbol:
    """Inputs, arrays and the output stay float32, so gradients arrive on float32 master weights."""
    halves: set[Node] = set()
    casts: dict[_Entry, _Entry] = {}

    def typed(entry: _Entry, half: bool) -> _Entry:
        if (entry[0] in halves) == half:
            return entry
        dtype = "float16" if half else "float32"
        cast = Node(f"{entry[0].name}_{dtype}", "Cast", {"dtype": dtype}, (entry,))
        return casts.setdefault(entry, (cast, 0))

    def convert(_original: Node, node: Node) -> Node:
        if node.is_variable:
            return node
        count = 1 if node.op == "BatchNorm" else len(node.inputs)  # Its four arrays must be float32.
        follows = node.op in _FOLLOW and node.attrs.get("act_type") != "softrelu"
        half = node.op in _GAIN_SPEED or (follows and any(one in halves for one, _ in node.inputs[:count]))
        inputs = (typed(entry, half and slot < count) for slot, entry in enumerate(node.inputs))
        node = replace(node, inputs=tuple(inputs))
        if half:
            halves.add(node)
        return node

    return mx.sym.cast(Graph(symbol).rewritten(convert), "float32", name="logits_float32")
