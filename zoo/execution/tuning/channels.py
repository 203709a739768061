"""Follows a layer's channels through the feature maps that hold them, and copies them only when needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, cycle
from typing import NamedTuple

import numpy as np

from zoo.graph import Arrays
from zoo.graph.node import Node, Port, operator, variable

# Padding fewer channels than this would multiply the work.
_FEWEST_TO_PAD = 9
_serial_numbers = count()


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """An NCHW value of the rewritten graph. The channels in ``padding`` are always zero."""

    port: Port
    width: int
    padding: tuple[int, ...] = ()
    age: int = field(default_factory=_serial_numbers.__next__)


class Channel(NamedTuple):
    """Where one of the model's channels lies."""

    feature_map: FeatureMap
    number: int


# Where each of a layer's channels is, in the model's order
Channels = tuple[Channel, ...]


def in_blocks(channels: int, block: int) -> int:
    """Round a number of channels up to whole blocks."""
    if channels < _FEWEST_TO_PAD:
        return channels
    return math.ceil(channels / block) * block


def is_on_channels(node: Node) -> bool:
    """Say whether it is the usual kind of BatchNorm."""
    return node.op == "BatchNorm" and node["axis"] == 1 and not node["output_mean_var"]


def laid_out(ports: Sequence[Port], widths: Sequence[int], places: Sequence[int]) -> Channels:
    """Describe channels that lie at these places in some feature maps.

    ``places`` count through all the feature maps, one after another.
    """
    slots: list[Channel] = []
    taken = set(places)
    for port, width in zip(ports, widths, strict=True):
        whole = FeatureMap(port, width, tuple(one for one in range(width) if len(slots) + one not in taken))
        slots += [Channel(whole, one) for one in range(width)]
    return tuple(slots[place] for place in places)


def feature_maps_of(channels: Sequence[Channel]) -> list[FeatureMap]:
    return list(dict.fromkeys(slot.feature_map for slot in channels))


def places_of(channels: Sequence[Channel]) -> list[int]:
    sources = feature_maps_of(channels)
    first = dict(zip(sources, accumulate((one.width for one in sources), initial=0), strict=False))
    return [first[slot.feature_map] + slot.number for slot in channels]


def fill_their_feature_maps(channels: Channels) -> bool:
    """Say whether the feature maps hold each of them once, and nothing else but padding."""
    room = sum(one.width - len(one.padding) for one in feature_maps_of(channels))
    return len(channels) == len(set(channels)) == room


class Gatherer:
    """Adds the operators that bring channels together. ``constants`` are the tensors that they read."""

    def __init__(self, batch: Node, block: int) -> None:
        self.nodes: list[Node] = []
        self.constants: Arrays = {}
        self._batch, self._block = batch, block
        self._gathered: dict[tuple[Channel | None, ...], Port] = {}
        self._plain: dict[Port, Port] = {}

    def in_order(self, channels: Channels) -> Port:
        """Gather exactly the feature map that the model defines."""
        return self._gather(channels)

    def in_groups(self, channels: Channels, groups: int) -> Channels:
        """Gather them into one feature map, in which each group fills whole blocks, in any order."""
        size = len(channels) // groups
        room, whole = in_blocks(size, self._block), channels[0].feature_map
        if len(feature_maps_of(channels)) == 1 and fill_their_feature_maps(channels):
            stays = all(slot.number // room == index // size for index, slot in enumerate(channels))
            if groups == 1 and whole.width == in_blocks(whole.width, self._block):
                return channels
            if groups > 1 and stays and whole.width == groups * room:
                return channels
        slots: list[Channel | None] = [None] * (groups * room)
        places = [0] * len(channels)
        order = sorted(
            range(len(channels)),
            key=lambda at: (at // size, channels[at].feature_map.age, channels[at].number),
        )
        for rank, index in enumerate(order):
            places[index] = rank // size * room + rank % size
            slots[places[index]] = channels[index]
        return laid_out([self._gather(tuple(slots))], [len(slots)], places)

    def like(self, channels: Channels, model: Channels) -> list[Port]:
        """Gather one feature map for each of ``model``'s, with the same channels in the same places."""
        ours = dict(zip(model, channels, strict=True))
        return [
            self._gather(tuple(ours.get(Channel(one, channel)) for channel in range(one.width)))
            for one in feature_maps_of(model)
        ]

    def _gather(self, wanted: tuple[Channel | None, ...]) -> Port:
        """Copy these channels into one feature map. None stands for a channel of zeros."""
        if wanted not in self._gathered:
            slots = self._with_zeros(wanted)
            sources, runs = feature_maps_of(slots), _runs(slots)
            if len(runs) <= len(sources) + 1:
                self._gathered[wanted] = self._joined([self._slice(*run) for run in runs])
            else:
                self._gathered[wanted] = self._picked(sources, slots)
        return self._gathered[wanted]

    def _with_zeros(self, wanted: tuple[Channel | None, ...]) -> list[Channel]:
        """Find a channel of zeros for each None.

        The newest feature map's padding comes first, since it often continues the last run of channels.
        """
        sources = sorted(
            {slot.feature_map for slot in wanted if slot}, key=lambda one: (bool(one.padding), one.age)
        )
        source = sources[-1]
        if None in wanted and not source.padding:
            source = FeatureMap(self._add("zeros_like", self._slice(source, 0, 1)), 1, (0,))
        zeros = cycle(source.padding)
        return [slot or Channel(source, next(zeros)) for slot in wanted]

    def _slice(self, source: FeatureMap, begin: int, end: int) -> Port:
        if end - begin == source.width:
            return source.port
        if source.port not in self._plain:  # Each slice would otherwise leave oneDNN's layout by itself.
            self._plain[source.port] = self._add("Reshape", source.port, shape=(-2,))
        return self._add("slice_axis", self._plain[source.port], axis=1, begin=begin, end=end)

    def _joined(self, parts: list[Port]) -> Port:
        return parts[0] if len(parts) == 1 else self._add("Concat", *parts, dim=1, num_args=len(parts))

    def _picked(self, sources: list[FeatureMap], slots: list[Channel]) -> Port:
        """Gather scattered channels by their indices.

        ``take`` is four times as fast on the first axis as on the second, and so is its gradient.
        """
        width = sum(one.width for one in sources)
        name = f"widened/channels{len(self.constants)}"
        self.constants[name] = np.array([places_of(slots)], np.float32)
        # Counting the samples of the input spares the feature map a gradient of zeros.
        samples = self._add(
            "Reshape", self._add("_contrib_arange_like", (self._batch, 0), axis=0), shape=(-1, 1)
        )
        wanted = variable(name, shape=(1, len(slots)), lr_mult=0)
        starts, channels = (self._add("Cast", one, dtype="int32") for one in (samples, (wanted, 0)))
        rows = self._add("broadcast_add", self._add("_mul_scalar", starts, scalar=width), channels)
        planes = self._add("Reshape", self._joined([one.port for one in sources]), shape=(-3, -2))
        return self._add("take", planes, rows)

    def _add(self, op: str, *inputs: Port, **settings: object) -> Port:
        self.nodes.append(operator(f"widened/{op}{len(self.nodes)}", op, *inputs, **settings))
        return self.nodes[-1], 0


def _runs(slots: list[Channel]) -> list[tuple[FeatureMap, int, int]]:
    """Join neighbouring channels into runs, as (feature map, begin, end)."""
    runs: list[tuple[FeatureMap, int, int]] = []
    for source, channel in slots:
        begin = channel
        if runs and runs[-1][0] is source and runs[-1][2] == channel:
            _, begin, _ = runs.pop()
        runs.append((source, begin, channel + 1))
    return runs
