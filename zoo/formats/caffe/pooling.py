"""Caffe's pooling, exactly. It rounds up, and differs from MXNet's at the edges."""

from zoo.errors import ZooError
from zoo.formats.caffe.layer import CaffeLayer, kernel_stride_pad
from zoo.formats.protobuf_schema import enum_name
from zoo.graph import Shape
from zoo.graph.spatial import KernelGrid, global_pool
from zoo.runtime import Symbol, mx


def pooling(layer: CaffeLayer) -> Symbol:
    settings, x, name, sizes = layer.message.pooling_param, layer.input, layer.name, layer.map_shape[1:]
    kind = {"MAX": "max", "AVE": "avg"}.get(enum_name(settings, "pool"))
    if not kind:
        raise ZooError("stochastic pooling is not supported. Register a converter of your own.")
    if settings.global_pooling:
        return global_pool(x, kind, name)
    kernel, stride, pad = kernel_stride_pad(settings)
    grid = KernelGrid(sizes, kernel, stride, pad, pad)
    if grid.has_pad_as_large_as_kernel():
        raise ZooError(f"its pad of {pad} is not below its kernel of {kernel}. Correct them.")
    wanted = caffe_outputs(grid, settings.ceil_mode and enum_name(settings, "round_mode") == "CEIL")
    if min(wanted) < 1 or grid.without_empty(wanted) != wanted:
        raise ZooError(f"a kernel of {kernel} lies outside its {sizes} feature map. Use another input size.")
    grid = grid.fitted()
    if grid.fits_mxnet(wanted):
        return grid.pool(x, name=name, pool_type=kind)
    if kind == "max":
        pooled = grid.pool(x, rounds_up=True, name=name, pool_type=kind)
    else:
        # The divisor counts the padding, but not what hangs over it. MXNet's default does that going forward,
        # but oneDNN's gradient divides by the whole kernel. Padding first is right in both directions.
        options = {"pooling_convention": "full", "count_include_pad": False}
        pooled = grid.pad_and_pool(x, pad, kind, f"{name}_pad", name=name, **options)
    if grid.outputs(rounds_up=True) == wanted:
        return pooled
    return mx.sym.slice(pooled, name=f"{name}_clip", begin=(None,) * 4, end=(None, None, *wanted))


def caffe_outputs(grid: KernelGrid, rounds_up: bool = True) -> Shape:
    """Return a pool's output sizes in Caffe, which drops an empty last output only if there is padding."""
    if any(grid.before):
        return grid.without_empty(grid.outputs(rounds_up))
    return grid.outputs(rounds_up)
