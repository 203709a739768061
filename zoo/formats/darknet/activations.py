"""Darknet's activations."""

from collections.abc import Callable

from zoo.graph.blocks import activation
from zoo.runtime import Symbol, mx


def _named(act_type: str) -> Callable[[Symbol], Symbol]:
    return lambda x: activation(x, f"{x.name}_{act_type}", act_type)


def _elu(x: Symbol, alpha: float) -> Symbol:
    return mx.sym.LeakyReLU(x, act_type="elu", slope=alpha)


def _three_slopes(x: Symbol, low: float, high: float, inside: float, outside: float) -> Symbol:
    clipped = mx.sym.clip(x, low, high)
    return clipped * inside + (x - clipped) * outside


def _stair(x: Symbol) -> Symbol:
    whole, half = mx.sym.floor(x), mx.sym.floor(x / 2)
    return half + (whole - 2 * half) * (x - whole)


ACTIVATIONS: dict[str, Callable[[Symbol], Symbol]] = {
    "linear": lambda x: x,
    "relu": _named("relu"),
    "leaky": _named("leaky"),
    "revleaky": _named("leaky"),
    "logistic": _named("sigmoid"),
    "tanh": _named("tanh"),
    "mish": _named("mish"),
    "loggy": lambda x: 2 * mx.sym.sigmoid(x) - 1,
    "relie": lambda x: mx.sym.LeakyReLU(x, act_type="leaky", slope=0.01),
    "ramp": lambda x: mx.sym.relu(x) + 0.1 * x,
    "elu": lambda x: _elu(x, 1),
    "selu": lambda x: 1.0507 * _elu(x, 1.6732),
    "hardtan": lambda x: mx.sym.clip(x, -1, 1),
    "relu6": lambda x: mx.sym.clip(x, 0, 6),
    "lhtan": lambda x: _three_slopes(x, 0, 1, inside=1, outside=0.001),
    "plse": lambda x: _three_slopes(x, -4, 4, inside=0.125, outside=0.01) + 0.5,
    "stair": _stair,
    "swish": lambda x: x * mx.sym.sigmoid(x),
    "hard_mish": lambda x: x * mx.sym.clip(x / 2 + 1, 0, 1),
    "gelu": lambda x: 0.5 * x * (1 + mx.sym.tanh(0.797885 * x + 0.035677 * x * x * x)),
}
