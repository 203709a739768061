"""The fastest form of a graph for inference."""

from zoo.execution.precision import in_float16
from zoo.execution.repairs import tuned_for_cpu
from zoo.execution.tuning.fused_relu import with_fused_relu_for_inference
from zoo.execution.tuning.fusing import with_batch_norm_folded, with_layers_in_convolution
from zoo.execution.tuning.widening import widened
from zoo.graph import INPUT, Arrays, Shape
from zoo.runtime import Symbol
from zoo.runtime.devices import onednn_block


def for_inference(
    symbol: Symbol, params: Arrays, input_shape: Shape, on_cpu: bool = True, float16: bool = False
) -> tuple[Symbol, Arrays]:
    """The same function for inputs of this shape, with arrays of its own."""
    if on_cpu and not float16 and onednn_block():
        symbol, params = with_batch_norm_folded(symbol, params)
        wide = widened(symbol, input_shape, onednn_block())
        symbol = with_fused_relu_for_inference(tuned_for_cpu(wide.symbol, input_shape), input_shape)
        symbol = with_layers_in_convolution(symbol, onednn_block())
        params = wide.with_pieces(wide.arrays(params))
    arrays = {name: params[name] for name in symbol.list_inputs() if name != INPUT}
    return in_float16(symbol) if float16 else symbol, arrays
