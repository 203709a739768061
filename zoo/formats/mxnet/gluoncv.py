"""GluonCV's classifiers by name."""

from collections.abc import Callable
from typing import Any

from PIL import ImageFile

from zoo.card import ImageShape, Preprocess
from zoo.errors import ZooError, suggest
from zoo.runtime import Symbol, mx
from zoo.system.extras import hidden, how_to_install

PREFIX = "gluoncv:"
# The modules of gluoncv.model_zoo that hold image classifiers
_FAMILIES = {
    *("alexnet", "cifarresnet", "cifarresnext", "cifarwideresnet", "darknet", "densenet", "dla", "googlenet"),
    *("hrnet", "inception", "mobilenet", "mobilenetv3", "nasnet", "residual_attentionnet", "resnest"),
    *("resnet", "resnetv1b", "resnetv1b_pruned", "resnext", "se_resnet", "senet", "shufflenet"),
    *("squeezenet", "vgg", "xception"),
}
_SIZES = {"inceptionv3": 299, "xception": 299, "xception71": 299, "nasnet_6_4032": 331}
_SIZES |= {"resnest101": 256, "resnest200": 320, "resnest269": 416}
_CIFAR = Preprocess(mean=(125.307, 122.961, 113.8575), std=(51.5865, 50.847, 51.255))


def classifiers() -> dict[str, Callable[..., Any]]:
    return {
        name: build
        for name, build in _model_zoo().model_zoo._models.items()
        if build.__module__.rpartition(".")[2] in _FAMILIES and not name.endswith("_s")  # HRNets that segment
    }


def new_block(name: str, classes: int | None) -> Any:
    known = classifiers()
    if name not in known:
        raise ZooError(f"GluonCV has no image classifier named {name!r}. {suggest(name, known)}")
    with mx.name.NameManager():  # Numbers blocks from 0, so that the same name gives the same graph.
        block = known[name](pretrained=False, **({} if classes is None else {"classes": classes}))
    block.apply(_make_group_norm_traceable)
    return block


def _make_group_norm_traceable(block: Any) -> None:
    """Replace the forward pass of GluonCV's GroupNorm, which asks a symbol for its shape."""

    def forward(_namespace: Any, x: Symbol, gamma: Symbol, beta: Symbol) -> Symbol:
        groups = mx.sym.reshape(x, (0, block.ngroups, -1))
        centred = mx.sym.broadcast_sub(groups, mx.sym.mean(groups, axis=2, keepdims=True))
        variance = mx.sym.mean(mx.sym.square(centred), axis=2, keepdims=True)
        normalized = mx.sym.broadcast_div(centred, mx.sym.sqrt(variance + block._kwargs["eps"]))
        scaled = mx.sym.broadcast_mul(mx.sym.reshape_like(normalized, x), gamma.reshape((1, -1, 1, 1)))
        return mx.sym.broadcast_add(scaled, beta.reshape((1, -1, 1, 1)))

    if type(block).__module__ == "gluoncv.nn.gn":
        block.hybrid_forward = forward


def usual_input(name: str) -> tuple[ImageShape, Preprocess]:
    if name.startswith("cifar_"):
        return (3, 32, 32), _CIFAR
    size = _SIZES.get(name, 224)
    return (3, size, size), Preprocess.usual((3, size, size))


def _model_zoo() -> Any:
    """Import GluonCV without its side effects.

    It refuses to load beside PyTorch 2, though its MXNet models do not use it, and it tells Pillow to
    accept truncated images for the whole process.
    """
    mx.nd  # noqa: B018 - GluonCV would hide the reason why MXNet does not load.
    accepted = ImageFile.LOAD_TRUNCATED_IMAGES
    try:
        with hidden("torch"):
            import gluoncv.model_zoo
    except ImportError as error:
        remedy = "Run `apt-get install libgl1`." if "libGL" in str(error) else how_to_install("gluoncv")
        raise ZooError(f"GluonCV cannot be imported: {error}. {remedy}") from error
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = accepted
    return gluoncv.model_zoo
