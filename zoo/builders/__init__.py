"""The zoo's architectures, one file a family, and the layers they share."""

from zoo.builders.layers import conv_act_layer
from zoo.graph.blocks import channel_shuffle

__all__ = ["channel_shuffle", "conv_act_layer"]
