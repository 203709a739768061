"""Redmon's Darknet classifiers."""

from zoo.builders.layers import conv_act_layer, halve, head_weight, is_variant, pooled_classifier
from zoo.builders.registry import register_model
from zoo.graph.blocks import activation, global_average
from zoo.runtime import Symbol, mx

# A stage is a run of (filters, kernel size); a max pool separates the stages.
Stages = list[list[tuple[int, int]]]

TINY: Stages = [
    [(16, 3)],
    [(32, 3)],
    [(16, 1), (128, 3), (16, 1), (128, 3)],
    [(32, 1), (256, 3), (32, 1), (256, 3)],
    [(64, 1), (512, 3), (64, 1), (512, 3), (128, 1)],
]
REFERENCE: Stages = [[(filters, 3)] for filters in (16, 32, 64, 128, 256, 512, 1024)]
DARKNET19: Stages = [
    [(32, 3)],
    [(64, 3)],
    [(128, 3), (64, 1), (128, 3)],
    [(256, 3), (128, 1), (256, 3)],
    [(512, 3), (256, 1), (512, 3), (256, 1), (512, 3)],
    [(1024, 3), (512, 1), (1024, 3), (512, 1), (1024, 3)],
]
# (filters, residual units)
DARKNET53 = [(64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)]
_TIMMS_LEAKY = "leaky_relu"


@register_model
def darknet_tiny(data: Symbol, num_classes: int, *, act_type: str = "leaky") -> Symbol:
    return _plain_darknet(data, TINY, num_classes, act_type)


@register_model
def darknet_ref(
    data: Symbol, num_classes: int, *, act_type: str = "leaky", variant: str | None = None
) -> Symbol:
    if not is_variant(variant, "imgclsmob"):
        return _plain_darknet(data, REFERENCE, num_classes, act_type)
    x = _head(_stages(data, REFERENCE, act_type, keep_odd_row=False), num_classes)
    return mx.sym.flatten(global_average(activation(x, "fc_leaky", "leaky")), name="logits")


@register_model
def darknet19(data: Symbol, num_classes: int, *, act_type: str = "leaky") -> Symbol:
    return _plain_darknet(data, DARKNET19, num_classes, act_type)


@register_model
def darknet53(
    data: Symbol, num_classes: int, *, act_type: str = "leaky", variant: str | None = None
) -> Symbol:
    if is_variant(variant, "timm") and act_type == "leaky":
        act_type = _TIMMS_LEAKY
    x = _conv(data, "stem", 32, 3, act_type)
    for stage, (filters, units) in enumerate(DARKNET53, 1):
        x = _conv(x, f"stage{stage}_down", filters, 3, act_type, stride=2)
        x = _units(x, f"stage{stage}", units, filters // 2, filters, act_type)
    return pooled_classifier(x, num_classes)


def cspdarknet53(data: Symbol, num_classes: int, *, act_type: str = _TIMMS_LEAKY) -> Symbol:
    """Build Darknet-53 in which half of each stage's channels pass its units by (Wang et al., 2020)."""
    x = _conv(data, "stem", 32, 3, act_type)
    for stage, (filters, units) in enumerate(DARKNET53, 1):
        name = f"stage{stage}"
        half = filters if stage == 1 else filters // 2
        x = _conv(x, f"{name}_down", filters, 3, act_type, stride=2)
        x = _conv(x, f"{name}_expand", 2 * half, 1, act_type)
        passed, worked = mx.sym.split(x, 2, name=f"{name}_split")
        worked = _units(worked, name, units, filters // 2, half, act_type)
        worked = _conv(worked, f"{name}_close", half, 1, act_type)
        x = _conv(mx.sym.concat(passed, worked, name=f"{name}_concat"), f"{name}_join", filters, 1, act_type)
    return pooled_classifier(x, num_classes)


register_model(cspdarknet53, input_shape=(3, 256, 256))


def _units(x: Symbol, stage: str, count: int, inner: int, outer: int, act_type: str) -> Symbol:
    for unit in range(1, count + 1):
        name = f"{stage}_unit{unit}"
        branch = _conv(x, f"{name}_1", inner, 1, act_type)
        branch = _conv(branch, f"{name}_2", outer, 3, act_type)
        x = mx.sym.elemwise_add(branch, x, name=f"{name}_add")
    return x


def _plain_darknet(x: Symbol, stages: Stages, num_classes: int, act_type: str) -> Symbol:
    # Some cfgs pool after the linear head. Pooling first gives the same logits for less work.
    return mx.sym.flatten(_head(global_average(_stages(x, stages, act_type)), num_classes), name="logits")


def _stages(x: Symbol, stages: Stages, act_type: str, keep_odd_row: bool = True) -> Symbol:
    for stage, layers in enumerate(stages, 1):
        if stage > 1:
            x = halve(x, f"stage{stage}_pool", keep_odd_row)
        for index, (filters, size) in enumerate(layers, 1):
            x = _conv(x, f"stage{stage}_{index}", filters, size, act_type)
    return x


def _head(x: Symbol, num_classes: int) -> Symbol:
    return mx.sym.Convolution(x, head_weight("fc"), name="fc", num_filter=num_classes, kernel=(1, 1))


def _conv(x: Symbol, name: str, filters: int, size: int, act_type: str, stride: int = 1) -> Symbol:
    return conv_act_layer(x, name, filters, kernel=size, pad=size // 2, stride=stride, act_type=act_type)
