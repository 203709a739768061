"""``engine=auto`` on one CPU, where the model's layers decide."""

from train.config.settings import Settings
from train.engines.choice import DEFAULT_ENGINE, choose_engine
from train.plan.training_graph import BACKBONE
from zoo import Model, ZooError
from zoo.graph import Graph
from zoo.graph.node import Node
from zoo.runtime.frameworks import PYTORCH, Choice
from zoo.system import extras

_SLOW_ON_MXNET = {"LayerNorm": "LayerNorm", "batch_dot": "attention", "prelu": "PReLU"}


def engine_for(model: Model, settings: Settings, has_own_loss: bool, earlier: str | None) -> Choice:
    """Take PyTorch where the settings leave it open and it is faster. A resumed run keeps what it had."""
    choice = choose_engine(settings)
    if choice != DEFAULT_ENGINE or not _may_leave_mxnet(settings):
        return choice
    if earlier:
        return Choice(PYTORCH, "the run began on it") if earlier == PYTORCH else choice
    # A user's loss may hold any of MXNet's operators, and a frozen backbone has no backward pass.
    if has_own_loss or BACKBONE in settings.frozen_patterns:
        return choice
    graph = Graph(model.symbol, (2, *model.input_shape))
    slow = next(filter(None, map(_slow_on_mxnet, graph.operators)), None)
    if not slow and settings.freeze_bn and any(node.op == "BatchNorm" for node in graph.operators):
        slow = "BatchNorm with fixed statistics"
    if slow and _pytorch_can_run(graph):
        return Choice(PYTORCH, f"it trains {slow} faster than MXNet on the CPU")
    return choice


def _may_leave_mxnet(settings: Settings) -> bool:
    is_alone = settings.dist.name == "none" and settings.devices == 1
    is_plain = settings.hybridize and settings.precision != "float16"
    return is_alone and is_plain and extras.is_installed("torch")


def _slow_on_mxnet(node: Node) -> str | None:
    """Name the kind of a layer whose backward pass takes MXNet much longer."""
    if node.op == "elemwise_mul" and node.inputs[0] in node.input(1).inputs:
        return "SiLU and hard swish"
    return _SLOW_ON_MXNET.get(node.activation or node.op)


def _pytorch_can_run(graph: Graph) -> bool:
    try:
        from zoo.formats.torch.module import check_translatable

        check_translatable(graph)
    except (ImportError, OSError, ZooError):
        return False
    return True
